import pytest

from support.engine import open_ranks


@pytest.fixture(scope="module")
def ranks():
    with open_ranks() as opened:
        yield opened
