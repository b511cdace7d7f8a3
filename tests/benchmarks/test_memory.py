import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.commands import ROOT

ONE_RANK = ROOT / "tests" / "data" / "one_rank_h100.csv"
OUTCOMES = ("status", "params", "peak_allocated_gib", "peak_reserved_gib")


def benchmark(*arguments):
    command = [sys.executable, ROOT / "benchmarks" / "memory.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def errors(path, predicted_from=None):
    predicted = json.loads(benchmark(predicted_from or path, "--json").stdout)
    pairs = zip(predicted, read(path), strict=True)
    return np.array([gib / float(row[OUTCOMES[2]]) - 1 for gib, row in pairs if row[OUTCOMES[2]]])


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_h100_peaks_are_predicted_from_shapes_alone(tmp_path):
    rows, blind = read(ONE_RANK), tmp_path / "rows.csv"
    with blind.open("w", newline="") as file:
        shapes = [column for column in rows[0] if column not in (*OUTCOMES, "model")]
        writer = csv.DictWriter(file, shapes, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    found = errors(ONE_RANK, predicted_from=blind)
    assert abs(found).mean() <= 0.01 and found.min() >= -0.05


def test_the_tables_show_errors_and_verdicts():
    text = benchmark(ONE_RANK).stdout
    assert "qwen25_7b" in text and "121 rows ran and 6 ran out of memory" in text


def test_a_file_of_another_format_is_refused(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    result = benchmark(path)
    assert result.returncode == 2 and "row 0" in result.stderr


@pytest.mark.skipif("AUTOTUNE_SWEEPS" not in os.environ, reason="needs the public sweeps")
def test_b200_peaks_with_fused_kernels():
    found = errors(Path(os.environ["AUTOTUNE_SWEEPS"], "simumax_b200.csv"))
    assert abs(found).mean() <= 0.03
