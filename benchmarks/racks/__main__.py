"""Our rack layouts against every other order of nodes, and the time that choosing takes.

    python benchmarks/racks [--only choosing|one-rack|two-racks] [--mbit N] [--json]

The two jobs time real GRPO steps on four Ray nodes in two racks, which a throttled link joins.
It needs Linux, `unshare`, `nsenter`, `ip` and `tc`, and either root or user namespaces.
Its network has no route to any other, and ends with the run.
"""

import argparse
import os
import sys

import choosing
import network
import steps

from autotune.cli.output import print_json


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["choosing", *steps.JOBS])
    parser.add_argument("--mbit", type=int, default=100, help="between the racks, each way")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only != "choosing" and not options.isolated:
        os.execvp(network.ISOLATE[0], [*network.ISOLATE, *sys.orig_argv, "--isolated"])

    results = {}
    if options.only in (None, "choosing"):
        results["choosing"] = choosing.measure()
    if options.only != "choosing":
        with network.two_racks(options.mbit):
            jobs = [steps.measure(job) for job in steps.JOBS if options.only in (None, job)]
            results["steps"] = {"throttle_mbit": options.mbit, "jobs": jobs}
    if options.json:
        print_json(results)
        return
    for name, result in results.items():
        {"choosing": choosing, "steps": steps}[name].show(result)


main()
