"""From the search's favourites to a winner that can be trusted for a whole run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.core.job import WeightsCopy
from autotune.core.measurement import SOUND, Measurement, TrialRequest
from autotune.core.plan import Plan
from autotune.core.problem import Problem
from autotune.core.study import Trial, Winner
from autotune.planner.margins import safe_gib
from autotune.trials import judge
from autotune.tuning.bench import Bench

CONFIRMING_TRIALS = 4  # at most, for one finalist: itself twice, the baseline, the longest
MAX_FINALISTS = 3


@dataclass(frozen=True)
class Measured:
    """A plan with two or more sound timings at full size."""

    request: TrialRequest
    trials: tuple[Trial, ...]

    @property
    def measurements(self) -> list[Measurement]:
        return [trial.measurement for trial in self.trials]


def measure_baseline(bench: Bench, after: int = -1) -> Trial | None:
    """A sound full-size trial of the user's plan, with log-probs. None if the plan fails."""
    if bench.baseline is None:
        return None
    request = replace(bench.request(bench.baseline), purpose="confirm")
    trial = bench.once(request)
    if trial.measurement.status == "ok":
        trial = bench.once(request, after=after)
    return trial if trial.measurement.status == "ok" else None


def choose_winner(bench: Bench, problem: Problem, finalists: Sequence[Plan]) -> Winner | None:
    """`finalists` is best first. The user's plan stays unless one clearly beats it."""
    may_stay = bench.baseline is not None and bench.baseline.obeys(problem.job.scope.fixed)
    failures = 0
    for plan in finalists:
        if plan == bench.baseline:
            if may_stay and (kept := _keep_baseline(bench)):
                return kept
            may_stay = False
            continue
        if measured := measure_twice(bench, bench.request(plan)):
            if may_stay and not _beats_baseline(bench, measured):
                if kept := _keep_baseline(bench):
                    return kept
                may_stay = False
            if fits_whole_run(bench, measured.request, safe_gib(problem)):
                return as_winner(bench, measured)
        failures += 1
        if failures == MAX_FINALISTS:
            break
    return _keep_baseline(bench) if may_stay else None


def confirming_trial(bench: Bench, request: TrialRequest, after: int = -1) -> Trial:
    """At full size. It fails if the plan computes something else than the baseline."""
    reference = _latest_baseline(bench)

    def check(measurement: Measurement) -> str | None:
        if reference and not bench.ran_just_now(reference):
            return None  # The baseline that follows this trial decides.
        return _disagreement(bench, measurement, reference)

    return bench.once(replace(request, purpose="confirm"), check, after)


def measure_twice(bench: Bench, request: TrialRequest) -> Measured | None:
    """Once more than the search did, beside a fresh trial of the baseline on the same nodes."""
    trial = confirming_trial(bench, request)
    if trial.measurement.status != "ok":
        return None
    baseline = measure_baseline(bench, after=trial.number) or _latest_baseline(bench)

    def sound() -> bool:
        found = trial.measurement
        return found.status == "ok" and not _disagreement(bench, found, baseline)

    if len(_timings(bench, request)) < 2 or (baseline and _moved(trial, baseline)) or not sound():
        trial = confirming_trial(bench, request, after=trial.number)
    return Measured(request, _timings(bench, request)) if sound() else None


def fits_whole_run(bench: Bench, request: TrialRequest, limit_gib: float) -> bool:
    trial = bench.once(replace(request, purpose="longest", steps=1))
    peak_gib = max(trial.measurement.peak_gib.values(), default=0.0)
    if trial.measurement.status == "ok" and peak_gib > limit_gib:
        bench.progress.note(
            f"That leaves too little headroom: {peak_gib:.3g} GiB is above {limit_gib:.3g} GiB."
        )
    return trial.measurement.status == "ok" and peak_gib <= limit_gib


def as_winner(bench: Bench, measured: Measured, copy: WeightsCopy | None = None) -> Winner:
    baseline = _baseline_timings(bench)
    plan = measured.request.plan
    return Winner(
        plan=plan,
        overrides=bench.overrides(plan),
        trials=tuple(trial.number for trial in measured.trials),
        baseline_trials=tuple(trial.number for trial in baseline),
        tokens_per_second=judge.speed(measured.measurements),
        baseline_tokens_per_second=(
            judge.speed([trial.measurement for trial in baseline]) if baseline else None
        ),
        weights_copy=copy,
    )


def other_rack_layouts(bench: Bench, winner: Winner) -> list[Winner]:
    """The winner's settings wherever else they ran, for days when its own layout is not free."""
    failed = [t.request.plan for t in bench.trials if t.measurement.status not in SOUND]
    plans = dict.fromkeys(t.request.plan for t in bench.trials if t.request.plan not in failed)
    requests = [
        bench.request(plan)
        for plan in plans
        if plan != winner.plan and replace(plan, placement=winner.plan.placement) == winner.plan
    ]
    measured = [Measured(request, _timings(bench, request)) for request in requests]
    others = [as_winner(bench, each) for each in measured if each.trials]
    return sorted(others, key=lambda other: -other.tokens_per_second)


def _beats_baseline(bench: Bench, measured: Measured) -> bool:
    baseline = _baseline_timings(bench)
    if not baseline:
        return True
    result = judge.compare(measured.measurements, [trial.measurement for trial in baseline])
    verdict = "" if result.clear else ", so your plan stays"
    bench.progress.note(
        f"Measured against your plan: {result.gain:+.1%}, with {result.noise:.1%} noise{verdict}."
    )
    return result.clear


def _keep_baseline(bench: Bench) -> Winner | None:
    first = measure_baseline(bench)
    if first is None or measure_baseline(bench, after=first.number) is None:
        return None
    # Headroom binds only the plans that we propose.
    if not fits_whole_run(bench, first.request, limit_gib=float("inf")):
        return None
    return as_winner(bench, Measured(first.request, _timings(bench, first.request)))


def _latest_baseline(bench: Bench) -> Trial | None:
    timings = _baseline_timings(bench)
    return timings[-1] if timings else None


def _disagreement(bench: Bench, measurement: Measurement, baseline: Trial | None) -> str | None:
    reference = baseline.measurement if baseline else None
    return judge.disagreement(measurement, reference, bench.session.job.model.precision)


def _baseline_timings(bench: Bench) -> tuple[Trial, ...]:
    return _timings(bench, bench.request(bench.baseline)) if bench.baseline else ()


def _timings(bench: Bench, request: TrialRequest) -> tuple[Trial, ...]:
    trials = bench.like(request, ["screen", "confirm"])
    return tuple(trial for trial in trials if trial.measurement.status == "ok")


def _moved(trial: Trial, baseline: Trial) -> bool:
    """Whether a lost or busy node came between two trials that should have shared their nodes."""
    same_layout = trial.request.plan.placement == baseline.request.plan.placement
    return same_layout and set(trial.measurement.nodes) != set(baseline.measurement.nodes)
