"""The search's loop: propose, probe, run, and stop when the budget or the sampler says so."""

from dataclasses import replace

from autotune.core.plan import Plan
from autotune.core.problem import Problem
from autotune.core.study import Trial
from autotune.search.search import Search
from autotune.trials.judge import MIN_GAIN
from autotune.tuning import screening
from autotune.tuning.bench import Bench
from autotune.tuning.confirm import CONFIRMING_TRIALS, confirming_trial, measure_baseline
from autotune.tuning.outcome import TIME_SPENT, TRIALS_SPENT
from autotune.tuning.probing import Prober

RIVALS = 8
MAX_PROBES_IN_A_ROW = 64


def run_search(
    bench: Bench, prober: Prober, search: Search, problem: Problem, max_trials: int
) -> str:
    """The user's plan runs first. Returns why the search stopped."""
    measure_baseline(bench)
    for trial in searched(bench):
        search.observe(trial)
    good = [trial.measurement.step_seconds for trial in searched(bench) if trial.baseline]
    step_seconds = next(filter(None, good), 0.0)
    prompts = screening.screening_prompts(problem, search.ranked(RIVALS), step_seconds)
    if prompts:
        bench.progress.note(f"Screening on {prompts} prompts a step; finalists run at full size.")
    while not (reason := budget_spent(bench, max_trials) or search.stop_reason()):
        plan = next_plan(search, prober, bench)
        if plan is None:
            return "no plan that could fit is left to try"
        smaller = prompts if prompts and screening.accepts(problem, plan, prompts) else None
        cutoff_seconds = search.cutoff_seconds(plan, smaller)
        request = replace(bench.request(plan), prompts=smaller, cutoff_seconds=cutoff_seconds)
        search.observe(bench.run(request, search.predict(plan), sampled=True))
    return reason


def next_plan(search: Search, prober: Prober, bench: Bench) -> Plan | None:
    """The sampler's choice, once a probe of it no longer changes its mind."""
    exact = bench.session.trainer.probes_are_exact
    for _ in range(MAX_PROBES_IN_A_ROW):
        if (plan := search.propose()) is None:
            return None
        probes = prober.probe(plan, lambda: search.ranked(RIVALS))
        if not probes:
            return None if prober.objection(plan) else plan
        for probe in probes:
            search.observe_probe(probe, exact)
    return None


def finalists(bench: Bench, search: Search) -> list[Plan]:
    """Plans that ran, best first. The best training and rollout plans get to run as a pair."""
    trials = searched(bench)
    timed = [trial.request.plan for trial in trials if trial.measurement.timed]
    for best in search.ranked(1):
        parts_ran = any(plan.train == best.train for plan in timed) and any(
            plan.rollout == best.rollout for plan in timed
        )
        if parts_ran and all(trial.request.plan != best for trial in trials):
            trials.append(confirming_trial(bench, bench.request(best)))
            search.observe(trials[-1])
    pins = bench.session.job.scope.fixed
    sound = (t.request.plan for t in trials if t.measurement.timed)
    plans = [plan for plan in dict.fromkeys(sound) if plan.obeys(pins)]

    def seconds(plan: Plan) -> float:
        # A gain too small to confirm is not worth the confirming trials.
        return search.predict(plan).step_seconds / (1 + MIN_GAIN * (plan == bench.baseline))

    only_the_baseline_ran = all(trial.baseline for trial in trials)
    return sorted(plans, key=seconds) or (search.ranked(1) if only_the_baseline_ran else [])


def searched(bench: Bench) -> list[Trial]:
    """The search's own trials. Leaving the rest out lets a resumed study decide as before."""
    own = [trial for trial in bench.trials if trial.baseline]
    first_baseline = ([trial for trial in own if trial.measurement.timed] or own)[:1]
    screens = [trial for trial in bench.trials if trial.request.purpose == "screen"]
    return first_baseline + [trial for trial in screens if not trial.request.random_weights]


def budget_spent(bench: Bench, max_trials: int) -> str | None:
    settings, trials = bench.session.job.settings, searched(bench)
    if len(trials) >= max_trials:
        return f"{TRIALS_SPENT} (max_trials: {settings.max_trials})"
    return time_spent(bench, trials_ahead=1 + CONFIRMING_TRIALS)


def time_spent(bench: Bench, trials_ahead: int) -> str | None:
    minutes = bench.session.job.settings.max_minutes
    good = [trial.measurement.wall_seconds for trial in bench.trials if trial.measurement.timed]
    if bench.trials and bench.spent_seconds + trials_ahead * max(good, default=0) > minutes * 60:
        return f"{TIME_SPENT}, but for the confirming trials (max_minutes: {minutes:g})"
    return None
