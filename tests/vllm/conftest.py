import pytest

from autotune.core.plan import Placement
from autotune.core.settings import Settings
from autotune.launchers.discovery import open_launcher


@pytest.fixture(scope="module")
def launcher():
    """Its workers stay warm, so the tests of a module also switch plans in live processes."""
    launcher = open_launcher(Settings(device="cpu"), 4)
    with launcher.claim(4, "the vLLM tests"):
        yield launcher


@pytest.fixture
def run_ranks(launcher):
    def run(task, ranks):
        return launcher.run_ranks(task, launcher.bind(Placement(), ranks), ranks, 600)

    return run
