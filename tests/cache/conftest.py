import secrets

import pytest

from autotune.cache.store import Cache
from support.postgres import find_programs, postgres_server


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    if not find_programs():
        pytest.skip("PostgreSQL's server is not installed")
    with postgres_server() as url:
        yield url


@pytest.fixture
def postgres_url(postgres):
    import psycopg

    name = f"db{secrets.token_hex(4)}"
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, cache_path):
    return cache_path if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def any_cache(location):
    return Cache(location, write=True)


@pytest.fixture
def store():
    return Cache(write=True)
