"""The plan that works and differs least from the user's own."""

from collections.abc import Sequence
from dataclasses import fields, replace
from math import log2
from typing import Any

import numpy as np

from autotune.core.codec import Value
from autotune.core.plan import Plan
from autotune.planner import rules
from autotune.planner.margins import safe_gib
from autotune.planner.memory_activations import Floats
from autotune.planner.ranking import Scorer, plan_memory
from autotune.planner.space import Space
from autotune.planner.space_train import role_peak_gib

# Settings that change together, and what changing them costs the user. The first of each part
# are its layout, which for training may mean converting the weights.
_COSTS: dict[str, dict[tuple[str, ...], float]] = {
    "train": {
        ("tp", "pp", "ep", "etp", "ep_spans_tp", "vpp", "stage_layers", "noop_layers"): 4,
        ("cp", "cp_algorithm", "sp"): 2,
        ("micro_batch", "token_budget"): 1,
        ("recompute", "recompute_layers"): 1,
        ("forward_micro_batch", "forward_token_budget"): 0.1,
        ("offload_params", "offload_grads", "offload_optimizer"): 0.3,
    },
    "rollout": {
        ("tp", "ep", "engine_dp", "expert_parallel", "dcp"): 2,
        ("gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"): 0.1,
    },
}
_DERIVED = ("train.dp", "rollout.dp", "reference.dp", "reward.dp")
_SPEED = 0.1  # the cost of a step twice as long


def nearest_plan(space: Space) -> Plan | None:
    """The closest candidate that fits, with every setting put back that need not change."""
    if not space.train or not space.rollout:
        return None
    problem, own = space.problem, space.problem.job.configured
    scorer = Scorer(problem, space)
    train = _distances(space.train, own.train, _COSTS["train"])
    rollout = _distances(space.rollout, own.rollout, _COSTS["rollout"])
    least, plan = np.inf, None
    for rows in space.blocks():
        costs = train[rows, None] + rollout + _SPEED * np.log2(scorer.seconds(rows))
        row, column = np.unravel_index(costs.argmin(), costs.shape)
        if costs[row, column] < least:
            least = costs[row, column]
            plan = space.plan(space.train[rows][row], space.rollout[column])
    return plan and _put_back(space, plan)


def changes(own: Plan, plan: Plan) -> dict[str, tuple[Value, Value]]:
    was, now = own.settings(), plan.settings()
    return {
        name: (was[name], now[name])
        for name in was
        if was[name] != now[name] and name not in _DERIVED
    }


def _distances(plans: Sequence[Any], own: Any, costs: dict[tuple[str, ...], float]) -> Floats:
    def apart(one: Value, other: Value) -> float:
        if one == other:
            return 0
        if isinstance(one, int | float) and isinstance(other, int | float) and min(one, other) > 0:
            return 1 + abs(log2(one / other)) / 4
        return 1

    held = [(name, getattr(own, name), cost) for names, cost in costs.items() for name in names]
    return np.array(
        [sum(cost * apart(getattr(plan, name), was) for name, was, cost in held) for plan in plans]
    )


def _put_back(space: Space, plan: Plan) -> Plan:
    problem, own = space.problem, space.problem.job.configured.settings()

    def works(candidate: Plan) -> bool:
        train = candidate.train
        if bool(train.token_budget) != bool(train.forward_token_budget):
            return False
        if not candidate.obeys(problem.job.scope.fixed) or rules.violations(problem, candidate):
            return False
        for role in rules.ROLES:
            view = (part := getattr(candidate, role)) and rules.role_problem(problem, role)
            if view and role_peak_gib(view, [part])[0] > safe_gib(problem):
                return False
        return bool(plan_memory(problem, [candidate]).fits[0])

    parts = [part for part in ("train", "rollout", *rules.ROLES) if getattr(plan, part)]
    steps = [[f"{part}.{field.name}" for field in fields(getattr(plan, part))] for part in parts]
    steps += [[f"train.{name}" for name in names] for names in list(_COSTS["train"])[2:]]
    steps += [[f"rollout.{name}"] for name in list(_COSTS["rollout"])[1]]
    for names in steps:
        candidate = plan.with_settings({name: own[name] for name in names})
        if candidate != plan and works(candidate):
            plan = candidate
    return replace(plan, placement=space.plan(plan.train, plan.rollout).placement)
