import os
import shutil
import tempfile

import pytest

from support.ray_cluster import STAY_ON_LOOPBACK

# Ray reads these when it is imported. Without them it swaps 127.0.0.1 for the host's own address.
os.environ.update(STAY_ON_LOOPBACK)


@pytest.fixture(scope="session", autouse=True)
def own_machine():
    """Keeps device locks and scratch files apart from any real tuner's."""
    folder = tempfile.mkdtemp(prefix="t")  # Short, as Ray puts sockets under it.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        patch.setenv("AUTOTUNE_CACHE", f"{folder}/cache.db")
        patch.setenv("XDG_STATE_HOME", folder)
        for name in ("RAY_ADDRESS", "NPU_MEMORY_GB"):
            patch.delenv(name, raising=False)
        yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def cache_path(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("cache") / "autotune.db"
    monkeypatch.setenv("AUTOTUNE_CACHE", str(path))
    return path
