"""Times every pair of some training and rollout plans on the built-in engine.

Usage: python benchmarks/record_sweep.py [CONFIG [OVERRIDE...]] [-o FILE]

The plans are drawn at random from the job's space, evenly over its layouts, so no model of time
has a say in them. benchmarks/search.py replays the file.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import product, zip_longest
from pathlib import Path
from random import Random
from typing import TypeVar

from search_replay import Recording, Run

from autotune.core.codec import encode
from autotune.core.errors import AutotuneError, InputError, SetupError
from autotune.core.measurement import Measurement, TrialRequest
from autotune.core.plan import Plan
from autotune.core.topology import Node
from autotune.launchers.session import Session, open_session
from autotune.planner.space import Space, build_space
from autotune.trials.builtin import run_trial

ROOT = Path(__file__).parents[1]
MAX_ROLLOUTS = 6
T = TypeVar("T")


def spread(plans: Sequence[T], layouts: Sequence[int], count: int, rng: Random) -> list[T]:
    """One plan of each layout, then a second of each, and so on."""
    groups: dict[int, list[T]] = {}
    for index in rng.sample(range(len(plans)), len(plans)):
        groups.setdefault(layouts[index], []).append(plans[index])
    return [plan for turn in zip_longest(*groups.values()) for plan in turn if plan][:count]


def pairs(space: Space, count: int, rng: Random) -> list[Plan]:
    """Up to six rollout plans, each beside as many training plans as make up the count."""
    rollout = spread(space.rollout, space.rollout_layout, MAX_ROLLOUTS, rng)
    allowed = space.compatible()[:, [space.rollout.index(plan) for plan in rollout]].all(axis=1)
    usable = [plan for plan, ok in zip(space.train, allowed, strict=True) if ok]
    train = spread(usable, space.train_layout[allowed], -(-count // max(1, len(rollout))), rng)
    if len(train) * len(rollout) < count:
        raise InputError(
            f"the job has {len(train)} training and {len(rollout)} rollout plans that all go "
            f"together, which is fewer than {count} pairs; lower --pairs"
        )
    return [space.plan(*pair) for pair in product(train, rollout)]


def record(session: Session, plans: list[Plan], rounds: int, steps: int, rng: Random) -> list[Run]:
    """Each round takes the pairs in a new order, so a slow spell favours none of them."""
    job, launcher = session.job, session.launcher
    results: dict[Plan, Measurement] = {}
    order = [plan for _ in range(rounds) for plan in rng.sample(plans, len(plans))]
    with launcher.claim(job.devices, "a recorded sweep"):
        for done, plan in enumerate(order, start=1):
            bound = replace(plan, placement=launcher.bind(plan.placement.shape(), job.devices))
            found = run_trial(job, TrialRequest(bound, steps=steps), launcher)
            if found.status in ("broken_setup", "node_lost"):
                raise SetupError(f"the sweep cannot go on: {found.reason}")
            before = results[plan].steps if plan in results else ()
            results[plan] = Measurement(
                found.status,
                before + found.steps,
                found.peak_gib,
                found.wall_seconds,
                found.failed_phase,
            )
            print(f"{done}/{len(order)} {found.status} {found.step_seconds}", file=sys.stderr)
    return [Run(row, plan.shape(), results[plan]) for row, plan in enumerate(plans)]


def save(session: Session, runs: list[Run], path: Path) -> None:
    """Without the names of hosts or folders."""
    job, topology = session.job, session.problem.topology
    job = replace(job, settings=type(job.settings)(), model_name="model")
    nodes = (
        Node(str(n), node.devices, node.devices, node.rack)
        for n, node in enumerate(topology.nodes)
    )
    recording = Recording(
        job, replace(topology, nodes=tuple(nodes)), session.problem.choices, tuple(runs)
    )
    rounded = json.loads(
        json.dumps(encode(recording)), parse_float=lambda text: float(f"{float(text):.5g}")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps(rounded, separators=(",", ":")).replace('{"row"', '\n{"row"') + "\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="*", default=[str(ROOT / "examples/quickstart.yaml")])
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "tests/data/rl_sweep.json")
    parser.add_argument("--pairs", type=int, default=60, help="the least number of plan pairs")
    parser.add_argument("--rounds", type=int, default=3, help="times that each pair is started")
    parser.add_argument("--steps", type=int, default=1, help="counted steps in each round")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if min(arguments.pairs, arguments.rounds, arguments.steps) < 1:
        parser.error("--pairs, --rounds and --steps must be at least 1")
    rng = Random(arguments.seed)
    try:
        session = open_session([*arguments.config, "++autotune.trainer=builtin"])
        plans = pairs(build_space(session.problem), arguments.pairs, rng)
        runs = record(session, plans, arguments.rounds, arguments.steps, rng)
    except AutotuneError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    save(session, runs, arguments.output)
    print(f"Recorded {len(runs)} pairs in {arguments.output}")


if __name__ == "__main__":
    main()
