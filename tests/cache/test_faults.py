"""The short form of benchmarks/faults.py."""

import json
import subprocess
import sys

from support.commands import ROOT


def benchmark(*arguments):
    command = [sys.executable, ROOT / "benchmarks" / "faults.py", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_nothing_is_lost_on_sqlite():
    found = benchmark("--kills", "8")
    assert (found["kills"]["kills"], found["kills"]["lost"]) == (8, 0)
    assert (found["crowd"]["processes"], found["crowd"]["errors"]) == (16, 0)


def test_processes_create_and_share_a_postgres_database(postgres_url):
    found = benchmark("--cache", postgres_url, "--processes", "4")
    assert (found["crowd"]["studies"], found["crowd"]["errors"]) == (2, 0)
