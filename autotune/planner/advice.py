"""Judging the user's own plan, and saying what would work when it, or every plan, does not."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from autotune.core.codec import Value
from autotune.core.job import Scope
from autotune.core.measurement import Phase, Prediction
from autotune.core.plan import Plan
from autotune.core.problem import Problem
from autotune.core.text import describe_rollout, describe_train
from autotune.core.topology import Node
from autotune.planner import rules
from autotune.planner.margins import safe_gib, size_text
from autotune.planner.memory import pair_memory
from autotune.planner.nearest import changes, nearest_plan
from autotune.planner.ranking import plan_memory, predict, rank
from autotune.planner.space import Space, build_space
from autotune.planner.space_train import role_peak_gib

State = Literal["fits", "tight", "overflows", "invalid"]

PHASE_NAMES: dict[Phase, str] = {
    "rollout": "rollout",
    "reshard": "resharding",
    "log_probs": "log-probs",
    "update": "update",
}

_DEVICE_FACTORS = (1, 2, 4, 8, 16, 32)
_MOST_DEVICES = 8192
_REWEIGHTING = ("train.micro_batch", "train.token_budget")


@dataclass(frozen=True)
class Nearest:
    plan: Plan
    prediction: Prediction
    changes: dict[str, tuple[Value, Value]]  # the config's value, then this plan's
    caveats: list[str]  # pins and checkpoint settings that it breaks


@dataclass(frozen=True)
class Verdict:
    state: State
    violations: list[str]
    warnings: list[str]
    overflows: list[str] = field(default_factory=list)  # one for each phase that does
    prediction: Prediction | None = None  # None for a plan that cannot be built
    nearest: Nearest | None = None
    remedies: list[str] = field(default_factory=list)  # when no plan at all works

    @property
    def valid(self) -> bool:
        return not self.violations

    @property
    def fits(self) -> bool:
        return not self.overflows


def check(problem: Problem) -> Verdict:
    own = problem.job.configured
    verdict = Verdict("invalid", rules.configured_violations(problem), rules.warnings(problem))
    if not rules.structural_violations(problem, own):
        overflows, tight = _overflows(problem, own)
        state: State = "overflows" if overflows else "tight" if tight else "fits"
        verdict = replace(
            verdict,
            state=state if verdict.valid else "invalid",
            overflows=overflows,
            prediction=predict(problem, own),
        )
    if verdict.state in ("fits", "tight") or rules.job_violations(problem):
        return verdict
    for scope in _looser_scopes(problem.job.scope):
        if plan := nearest_plan(build_space(_within(problem, scope))):
            found = Nearest(
                plan, predict(problem, plan), changes(own, plan), _caveats(problem, plan)
            )
            return replace(verdict, nearest=found)
    return replace(verdict, remedies=remedies(problem, build_space(problem)))


def remedies(problem: Problem, space: Space) -> list[str]:
    """Why no plan of the space fits, then what would make one fit."""
    if broken := rules.job_violations(problem):
        return broken
    lines = _obstacles(problem, space)
    for scope in _looser_scopes(problem.job.scope)[1:]:
        if plan := nearest_plan(build_space(_within(problem, scope))):
            needs = "; ".join(_caveats(problem, plan))
            return [*lines, f"{_described(plan)} would fit, but {needs}"]
    ways = [next(_other_device_counts(problem), None), next(_shorter_responses(problem), None)]
    fallback = "use devices with more memory, or a smaller model or batch"
    return lines + (list(filter(None, ways)) or [fallback])


def _overflows(problem: Problem, plan: Plan) -> tuple[list[str], bool]:
    """What overflows beyond the model's error, and whether anything eats into the headroom."""
    memory, topology = plan_memory(problem, [plan]), problem.topology
    capacity, error = topology.capacity_gib, float(memory.error[0])
    peaks = {
        f"the {PHASE_NAMES[phase]} phase": float(gib[0]) for phase, gib in memory.peak.items()
    }
    doubt = {f"the {PHASE_NAMES[phase]} phase": error for phase in ("log_probs", "update")}
    for role in rules.ROLES:
        if own := getattr(plan, role):
            gib = role_peak_gib(rules.role_problem(problem, role), [own])
            peaks[f"the {role} model"] = float(gib[0])
    found = [
        f"{name} needs {size_text(gib)} on a device that has {size_text(capacity)}"
        for name, gib in peaks.items()
        if gib - doubt.get(name, 0) > capacity
    ]
    if topology.host_memory_gib and memory.host[0] > topology.host_memory_gib:
        found.append(
            f"offload needs {size_text(memory.host[0])} of host RAM on a node that has "
            f"{size_text(topology.host_memory_gib)}"
        )
    return found, max(peaks.values()) > safe_gib(problem)


def _obstacles(problem: Problem, space: Space) -> list[str]:
    usable = f"{size_text(safe_gib(problem))} of {size_text(problem.topology.capacity_gib)}"
    leanest: tuple[float, str] | None = None
    for rows in space.blocks() if space.rollout else ():
        memory = pair_memory(problem, space.train_memory[rows, None], space.rollout_memory)
        peaks = np.where(space.compatible(rows), memory.highest, np.inf)
        row, column = np.unravel_index(peaks.argmin(), peaks.shape)
        if np.isfinite(peak := peaks[row, column]) and (not leanest or peak < leanest[0]):
            phase = max(memory.peak, key=lambda phase: memory.peak[phase][row, column])
            plan = Plan(space.train[rows][row], space.rollout[column])
            needs = f"{size_text(peak)} in the {PHASE_NAMES[phase]} phase, and may take {usable}"
            if peak <= safe_gib(problem):
                needs = f"{size_text(memory.host[row, column])} of host RAM on each node"
            leanest = peak, f"the leanest valid plan, {_described(plan)}, needs {needs}"
    if leanest:
        return [leanest[1]]

    # The last rule to remove a candidate of some kind stopped those that came furthest.
    starved: set[str] = {part for part in rules.ROLES if getattr(problem.job.configured, part)}
    starved -= space.roles.keys()
    lists = {"training": space.train, "rollout": space.rollout}
    starved = starved or {name for name, plans in lists.items() if not plans} or {"pairs"}
    last = {removed.candidates.split()[0]: removed for removed in space.funnel}
    return [
        f"no {name.replace('pairs', 'whole')} plan is left: {last[name].example}"
        + (f", and may take {usable}" if last[name].rule == "device_memory" else "")
        for name in sorted(starved & last.keys())
    ]


def _looser_scopes(scope: Scope) -> list[Scope]:
    """Gives up first what is cheapest to change."""
    loss = _loss_pins(scope)
    ladder = [scope, replace(scope, pins=loss), replace(scope, pins={})]
    ladder += [replace(scope, pins=loss, layout={}), replace(scope, pins={}, layout={})]
    return [one for index, one in enumerate(ladder) if one not in ladder[:index]]


def _loss_pins(scope: Scope) -> dict[str, Value]:
    return {name: value for name, value in scope.pins.items() if name in _REWEIGHTING}


def _caveats(problem: Problem, plan: Plan) -> list[str]:
    job, settings = problem.job, plan.settings()

    def broken(held: dict[str, Value]) -> str:
        return ", ".join(f"{name}={was}" for name, was in held.items() if settings[name] != was)

    caveats = []
    if pins := broken(job.scope.pins):
        caveats.append(
            f"it gives up {pins}, held by autotune.pin, the command line, an untuned part or "
            "the loss"
        )
    if layout := broken(job.scope.layout):
        move = "a resumed run cannot change" if job.resuming else "have to be converted from"
        caveats.append(f"{'' if job.resuming else 'the weights on disk '}{move} {layout}")
    return caveats


def _other_device_counts(problem: Problem) -> Iterator[str]:
    job, topology = problem.job, problem.topology
    per_node = topology.devices_per_node
    pins = _loss_pins(job.scope)
    # Batches and heads mostly divide by powers of two, so even fewer devices may help.
    power = 1 << (job.devices.bit_length() - 1)
    counts = {base * factor for base in (power, job.devices) for factor in _DEVICE_FACTORS}
    for devices in sorted(counts - {job.devices}):
        if devices > _MOST_DEVICES:
            return
        count = topology.nodes_for(rules.devices_needed(problem) - job.devices + devices)
        nodes = tuple(Node(str(node), per_node, per_node) for node in range(count))
        resized = replace(job, devices=devices, scope=Scope(job.scope.parts, pins))
        if plan := _fastest(
            replace(problem, job=resized, topology=replace(topology, nodes=nodes))
        ):
            yield f"on {devices} devices instead of {job.devices}, {_described(plan)} would fit"


def _shorter_responses(problem: Problem) -> Iterator[str]:
    workload = problem.job.workload
    for tokens in (workload.max_response_tokens // factor for factor in (2, 4, 8)):
        if not tokens:
            return
        limit = min(workload.max_model_len, workload.max_prompt_tokens + tokens)
        shorter = replace(
            workload, max_response_tokens=tokens, max_model_len=limit, given_response_lengths=()
        )
        if plan := _fastest(replace(problem, job=replace(problem.job, workload=shorter))):
            yield (
                f"with responses of at most {tokens} tokens instead of "
                f"{workload.max_response_tokens} and max_model_len={limit}, {_described(plan)} "
                "would fit; that changes what is learned"
            )


def _fastest(problem: Problem) -> Plan | None:
    return next((one.plan for one in rank(problem, build_space(problem), top=1).plans), None)


def _within(problem: Problem, scope: Scope) -> Problem:
    return replace(problem, job=replace(problem.job, scope=scope))


def _described(plan: Plan) -> str:
    return (
        f"training [{describe_train(plan.train)}] with rollout [{describe_rollout(plan.rollout)}]"
    )
