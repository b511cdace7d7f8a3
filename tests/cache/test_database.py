import os
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from autotune.cache import database, migrations, schema
from autotune.cache.location import locate
from autotune.cache.store import Cache
from autotune.core.errors import CacheError
from support.postgres import PASSWORD
from support.studies import make_subject, store_study


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_the_migrations_make_the_declared_tables(any_cache):
    def ours(name, kind, _):
        return kind != "table" or name in schema.metadata.tables

    with any_cache.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": ours})
        assert compare_metadata(context, schema.metadata) == []
    assert ScriptDirectory(migrations.__path__[0]).get_current_head() == schema.REVISION


def test_optuna_shares_the_file_and_the_journal_is_safe_on_nfs(store, cache_path):
    optuna.create_study(storage=store.optuna_storage(), study_name="shared")
    assert optuna.get_all_study_names(f"sqlite:///{cache_path}") == ["shared"]
    assert execute(cache_path, "PRAGMA journal_mode") == [("delete",)]
    assert list(cache_path.parent.iterdir()) == [cache_path]


def test_where_the_cache_is(monkeypatch, tmp_path, cache_path):
    assert locate(tmp_path / "given.db").path == tmp_path / "given.db"
    assert locate(f"sqlite:///{tmp_path}/url.db").path == tmp_path / "url.db"
    assert locate().path == cache_path
    monkeypatch.delenv("AUTOTUNE_CACHE")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert locate().path == tmp_path / "autotune" / "cache.db"


def test_any_file_name_will_do(tmp_path):
    path = tmp_path / "new folder" / "50%?#é@:.db"
    cache = Cache(path, write=True)
    optuna.create_study(storage=cache.optuna_storage(), study_name=store_study(cache).name)
    assert list(path.parent.iterdir()) == [path]
    assert Cache(path).lookup(make_subject()).hits


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2 // 4096 * 4096],
        lambda data: data[:-100],
        lambda data: data[:1],
        lambda data: b"model: qwen\n" * 100,
    ],
)
def test_a_damaged_file_is_reported_and_left_untouched(store, cache_path, spoil, write):
    store_study(store)
    damaged = spoil(cache_path.read_bytes())
    cache_path.write_bytes(damaged)
    with pytest.raises(CacheError, match=r"damaged .* left untouched"):
        Cache(write=write).lookup(make_subject())
    assert cache_path.read_bytes() == damaged


def test_a_writer_finds_damage_that_a_lookup_would_not_meet(store, cache_path):
    store_study(store)
    ((page,),) = execute(cache_path, "SELECT rootpage FROM sqlite_master WHERE name = 'trials'")
    with cache_path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    with pytest.raises(CacheError, match="damaged"):
        Cache(write=True)


def test_an_unreadable_record_is_damage(store, cache_path):
    store_study(store)
    execute(cache_path, "UPDATE autotune_studies SET record = '{\"name\": 1}'")
    with pytest.raises(CacheError, match="a record of a study cannot be read"):
        Cache().lookup(make_subject())


@pytest.mark.parametrize("write", [False, True])
def test_a_newer_release_is_reported_and_left_untouched(store, cache_path, write):
    execute(cache_path, "UPDATE autotune_version SET version_num = '0999'")
    before = cache_path.read_bytes()
    with pytest.raises(CacheError, match="newer release"):
        Cache(write=write)
    assert cache_path.read_bytes() == before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{folder}", "is a folder"),
        ("{folder}/file/cache.db", "cannot be"),
        ("sqlite://", "names no plain file"),
        ("nosuchdb://host/db", "needs a database driver"),
    ],
)
def test_a_wrong_location_is_explained(tmp_path, given, message):
    (tmp_path / "file").touch()
    with pytest.raises(CacheError, match=message):
        Cache(given.format(folder=tmp_path), write=True)


def test_a_read_only_cache_serves_lookups():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = Path(folder, "cache.db")
        store_study(Cache(path, write=True))
        Cache(path).lookup(make_subject())  # imports all that is needed, while we still may
        before, user = path.read_bytes(), os.geteuid()
        path.chmod(0o444)
        path.parent.chmod(0o555)
        os.seteuid(user or 65534)  # root ignores permissions
        try:
            assert Cache(path).lookup(make_subject()).hits
            with pytest.raises(CacheError, match="cannot be written"):
                store_study(Cache(path, write=True))
        finally:
            os.seteuid(user)
        assert path.read_bytes() == before


def test_a_reader_recovers_from_a_writer_killed_in_mid_transaction(store, cache_path):
    store_study(store)
    script = (
        "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]);"
        "c.execute('PRAGMA cache_size = 1');"
        "c.execute('UPDATE autotune_studies SET record = zeroblob(1000000)');"
        "os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, cache_path])
    assert Path(f"{cache_path}-journal").exists()
    assert Cache().lookup(make_subject()).hits


def test_readers_pass_a_writer_and_a_second_writer_gives_up(any_cache, location, monkeypatch):
    store_study(any_cache)
    monkeypatch.setattr(database, "WRITER_WAIT_SECONDS", 0.1)
    with any_cache.database.writing():
        assert Cache(location).lookup(make_subject()).hits
        with pytest.raises(CacheError, match="stayed locked"):
            store_study(Cache(location, write=True))


def test_a_failure_inside_optuna_is_a_cache_error(store, cache_path):
    storage = store.optuna_storage()
    cache_path.write_bytes(b"spoilt" * 1000)
    with pytest.raises(CacheError, match="damaged"), store.explaining_failures():
        optuna.create_study(storage=storage)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("tuner:", "nobody:"),
        lambda url: url + "-missing",
        lambda url: url.replace(f":{PASSWORD}", "") + f"x?password={PASSWORD}",
        lambda url: url.replace(PASSWORD, f"x@{PASSWORD}"),
        lambda url: url.replace("@127.0.0.1:", "@127.0.0.1:port"),
        lambda url: url.replace("://", ":/"),
        lambda url: url.replace("postgresql", "postgresql+nodriver"),
    ],
)
def test_no_failure_shows_the_password(postgres, spoil):
    url = spoil(f"{postgres}/postgres")
    with pytest.raises(CacheError) as caught:
        Cache(url, write=True)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_the_shown_url_has_no_password(postgres_url):
    cache = Cache(postgres_url)
    assert cache.shown == postgres_url.replace(PASSWORD, "***")
    assert PASSWORD not in repr(cache.database.location)
    assert not cache.exists
