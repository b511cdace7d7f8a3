"""Whether a stored plan can be used for this job, here and now."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.cache.lookup import Hit
from autotune.cache.store import Cache
from autotune.core.plan import Plan
from autotune.launchers.session import Session
from autotune.planner import racks
from autotune.planner.rules import violations


@dataclass(frozen=True)
class Stored:
    hit: Hit
    plan: Plan  # on named racks, and on nodes if enough are free
    notes: tuple[str, ...] = ()

    def describe(self) -> str:
        winner = self.hit.winner
        gain = f", {winner.gain:.2f}x the plan that it was tuned against" if winner.gain else ""
        speed = f"{winner.tokens_per_second:,.0f} tokens/s{gain} (measured)"
        return "; ".join([f"the plan of study {self.hit.study}: {speed}", *self.notes])


@dataclass(frozen=True)
class Answer:
    stored: Stored | None
    stale: Stored | None = None  # measured with other versions of the software
    nearest: str | None = None
    differences: tuple[str, ...] = ()  # why there is no stored plan

    def document(self, session: Session) -> dict[str, Any]:
        stored, stale = self.stored, self.stale
        winner = stored and stored.hit.winner
        return {
            "hit": stored is not None,
            "study": stored and stored.hit.study,
            "plan": stored and session.document(stored.plan),
            "tokens_per_second": winner and winner.tokens_per_second,
            "baseline_tokens_per_second": winner and winner.baseline_tokens_per_second,
            "weights_copy": winner and winner.weights_copy and winner.weights_copy.path,
            "notes": list(stored.notes) if stored else [],
            "nearest": self.nearest,
            "differences": list(self.differences),
            "stale": stale and {"study": stale.hit.study, "plan": session.document(stale.plan)},
        }


def find_stored(session: Session, cache: Cache) -> Answer:
    found = cache.lookup(session.subject)
    stored, objections = _best_usable(session, found.hits)
    if stored:
        return Answer(stored)
    stale, _ = _best_usable(session, found.stale)
    if found.hits:
        return Answer(None, stale, found.hits[0].study, objections)
    return Answer(None, stale, found.nearest, found.differences)


def _best_usable(session: Session, hits: Sequence[Hit]) -> tuple[Stored | None, tuple[str, ...]]:
    topology, devices = session.problem.topology, session.job.devices
    usable: list[Hit] = []
    objections: list[str] = []
    for hit in hits:
        if objection := _objection(session, hit):
            objections.append(f"a plan of {hit.study} cannot be used: {objection}")
            continue
        plan = hit.winner.plan
        if placement := racks.bind(topology, plan.placement, devices):
            if usable:
                objections.append(
                    "no free nodes have the best plan's rack layout, "
                    "so this is the best stored plan that can be placed"
                )
            return Stored(hit, replace(plan, placement=placement), tuple(objections)), ()
        usable.append(hit)
    if not usable:
        return None, tuple(objections)
    plan = usable[0].winner.plan
    for layout in racks.layouts(topology, devices, plan.train):
        if placement := racks.bind(topology, layout, devices):
            note = "no free nodes have a measured rack layout, so the best plan takes another"
            return Stored(usable[0], replace(plan, placement=placement), (*objections, note)), ()
    free = sum(node.free_devices for node in topology.nodes)
    note = f"it cannot be placed just now: {free} devices are free, and it needs {devices}"
    return Stored(usable[0], plan, (*objections, note)), ()


def _objection(session: Session, hit: Hit) -> str | None:
    plan, copy = hit.winner.plan, hit.winner.weights_copy
    if broken := violations(session.problem, plan):
        return broken[0]
    if copy is None:
        return None
    converter, job = session.trainer.converter, session.job
    if converter is None or not job.settings.convert:
        return f"it loads the copy in {copy.path}, and autotune.convert is not set"
    if job.resuming and not plan.obeys(job.scope.layout):
        return "a resumed run keeps its layout"
    return converter.objection(copy, plan)
