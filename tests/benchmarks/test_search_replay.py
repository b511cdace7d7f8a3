import csv
import json
import subprocess
import sys
from itertools import product

import pytest

from support.commands import ROOT

RL_SWEEP = ROOT / "tests" / "data" / "rl_sweep.json"


def benchmark(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def write_sweep(path, seconds):
    """Two workloads on a device that no catalogue knows, with most cells empty."""
    rows = []
    for devices, tp, pp, size in product((16, 32), (1, 2, 4), (1, 2), (1, 2, 4)):
        overflows = size > 2 * tp
        rows.append({
            "workload": f"on {devices}", "device": "Unheard-of X1", "device_memory_gib": "",
            "devices": devices, "layers": 24, "hidden": 2048, "heads": 16, "vocab": "",
            "seq_len": 2048, "global_batch": 256, "tp": tp, "pp": pp, "micro_batch": size,
            "flash_attention": "", "status": "oom" if overflows else "ok",
            "step_seconds": "" if overflows else seconds(len(rows), tp, pp, size) / devices,
        })  # fmt: skip
    rows += [rows[0], rows[1] | {"flash_attention": 0}]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def plausible(row, tp, pp, size):
    return 40 * (1 + 0.15 * tp + 0.05 * pp * size + 0.2 / size)


def test_tries_every_row_once_and_sees_no_outcome_early(tmp_path):
    path = write_sweep(tmp_path / "sweep.csv", plausible)
    tried = json.loads(benchmark("search.py", path, "--seed", "1", "--json").stdout)
    assert sorted(tried["on 16"]) == [*range(18), 36, 37]
    assert sorted(tried["on 32"]) == list(range(18, 36))

    seen = {row for rows in tried.values() for row in rows[:3]}
    write_sweep(path, lambda row, *plan: plausible(row, *plan) if row in seen else 1)
    again = benchmark("search.py", path, "--seed", "1", "--max-trials", "4", "--json").stdout
    assert json.loads(again) == {name: rows[:4] for name, rows in tried.items()}


def test_compares_with_every_baseline_and_plots(tmp_path):
    path, plot = write_sweep(tmp_path / "sweep.csv", plausible), tmp_path / "plot.html"
    shown = benchmark(
        "search.py", path, "--seeds", "1", "--max-trials", "5", "--plot", plot
    ).stdout
    for words in ("TPE", "pruned grid", "smallest that fits", "stopping rule", "a ratio of"):
        assert words in shown
    assert "model ranking" in plot.read_text()
    scores = json.loads(benchmark("time_model.py", path, "--json").stdout)["sweep.csv"]
    assert scores["on 32"]["spearman"] > 0.3


def test_stops_early_on_the_recorded_rl_sweep():
    assert len(json.loads(RL_SWEEP.read_text())["runs"]) >= 60
    tried = json.loads(benchmark("search.py", "--stop", "--json").stdout)["rl_sweep"]
    assert 0 < len(set(tried)) == len(tried) < 30


@pytest.mark.parametrize("name", ["missing.csv", "missing.json"])
def test_an_unreadable_file_gets_one_message(tmp_path, name):
    done = benchmark("search.py", tmp_path / name)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("cannot read")
