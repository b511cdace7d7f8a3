"""Replays measured sweeps through the product's sampler, beside other ways to choose trials.

Usage: python benchmarks/search.py [SWEEP] [--seed S] [--max-trials N] [--stop] [--json]

SWEEP is a CSV file of pre-training runs or files from record_sweep.py, by default the folder in
tests/data. With --json it prints the rows tried for each workload; without, it compares.
"""

import argparse
import json
import re
import sys
from itertools import islice
from pathlib import Path

from search_replay import autotune, read_sweeps

from autotune.core.errors import AutotuneError

RECORDED = Path(__file__).parents[1] / "tests/data/rl_sweeps"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", type=Path, default=RECORDED)
    parser.add_argument("--seed", type=int, default=0, help="the first, where several are used")
    parser.add_argument("--seeds", type=int, default=3, help="how many the comparison uses")
    parser.add_argument("--max-trials", type=int, help="for each workload; default: all its plans")
    parser.add_argument("--stop", action="store_true", help="with --json: use the stopping rule")
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--only", type=re.compile, default="", help="workloads matching this regex"
    )
    parser.add_argument(
        "--fit-on",
        nargs="*",
        type=Path,
        metavar="OTHER",
        help="score with constants fitted on these sweeps alone; with none, on physics alone",
    )
    parser.add_argument("--plot", type=Path, help="write speed against trials to this HTML file")
    parser.add_argument(
        "--timing", action="store_true", help="time choices in large spaces instead"
    )
    arguments = parser.parse_args()
    if arguments.seed < 0 or arguments.seeds < 1 or (arguments.max_trials or 0) < 0:
        parser.error("--seed and --max-trials cannot be negative, and --seeds is at least 1")
    if arguments.sweep.resolve() in (path.resolve() for path in arguments.fit_on or ()):
        parser.error(f"--fit-on names {arguments.sweep}, which is the sweep being scored")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.timing:
        from search_timing import show_timing

        show_timing()
        return
    sweeps = [sweep for sweep in read_sweeps(arguments.sweep) if arguments.only.search(sweep.name)]
    if arguments.fit_on is not None:
        from calibrate import fit

        calibration = fit([read_sweeps(path) for path in arguments.fit_on])
        sweeps = [sweep.under(calibration) for sweep in sweeps]
    if arguments.json:
        rows = {}
        for sweep in sweeps:
            tried = islice(autotune(sweep, arguments.seed, arguments.stop), arguments.max_trials)
            rows[sweep.name] = [sweep.runs[position].row for position in tried]
        print(json.dumps(rows))
    else:
        from search_figures import compare

        seeds = range(arguments.seed, arguments.seed + arguments.seeds)
        compare(sweeps, seeds, arguments.max_trials, arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except AutotuneError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
