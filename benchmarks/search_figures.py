"""The tables and the plot of search.py."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import log
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from search_baselines import BASELINES, Strategy
from search_replay import MIN_TIMED_PLANS, NEAR_BEST, Sweep, autotune

from autotune.core.errors import InputError

CURVE_TRIALS = 12
SHOWN_AFTER = (1, 2, 3, 5, 8, 12)

Speeds = list[list[np.ndarray]]
"""For each workload and seed, the speed of every trial in turn."""


def compare(
    sweeps: Sequence[Sweep], seeds: Sequence[int], max_trials: int | None, plot: Path | None
) -> None:
    sweeps = [sweep for sweep in sweeps if np.count_nonzero(sweep.speeds) >= MIN_TIMED_PLANS]
    if not sweeps:
        raise InputError(
            f"no workload has {MIN_TIMED_PLANS} timed plans to compare on; --json replays any"
        )
    strategies: dict[str, Strategy] = {"autotune": autotune}
    if sweeps[0].problem.job.workload.max_response_tokens:
        strategies["autotune, step totals only"] = lambda s, seed: autotune(s.totals_only(), seed)
    strategies |= BASELINES
    if any(sweep.probes for sweep in sweeps):
        for name in ("autotune", "model ranking"):
            strategies[f"{name}, no probes"] = _without_probes(strategies[name])
    speeds = {
        name: [
            [_speeds(sweep, strategy(sweep, seed), max_trials) for seed in seeds]
            for sweep in sweeps
        ]
        for name, strategy in strategies.items()
    }
    stopped = [
        [list(islice(autotune(s, seed, stop=True), max_trials)) for seed in seeds] for s in sweeps
    ]
    found = np.array(
        [[s.speeds[run].max() for run in runs] for s, runs in zip(sweeps, stopped, strict=True)]
    )
    spent = np.array([[len(run) for run in runs] for runs in stopped])

    console = Console(width=170)
    console.print(_by_workload(sweeps, speeds, spent, found), _summary(speeds))
    console.print(
        f"With the stopping rule: {spent.mean():.2f} trials, {found.mean():.3f} of the best."
    )
    if starts := list(_warm_and_cold(sweeps, seeds, max_trials)):
        warm, cold = np.mean(starts, axis=0)
        console.print(
            f"Warm from the same model at the nearest other device count ({len(starts)} runs): "
            f"{warm:.2f} trials against {cold:.2f} cold, a ratio of {warm / cold:.2f}."
        )
    if plot:
        _plot(speeds, plot)
        console.print(f"Wrote {escape(str(plot))}")


def trials_to_near_best(speeds: np.ndarray) -> int:
    """One more than were run, if none came near."""
    return int(np.append(speeds >= 1 / NEAR_BEST, True).argmax()) + 1


def _without_probes(strategy: Strategy) -> Strategy:
    return lambda sweep, seed: strategy(replace(sweep, probes=()), seed)


def _speeds(sweep: Sweep, positions: Iterator[int], max_trials: int | None) -> np.ndarray:
    speeds: list[float] = []
    for position in islice(positions, max_trials):
        speeds.append(sweep.speeds[position])
        if len(speeds) >= CURVE_TRIALS and max(speeds) >= 1 / NEAR_BEST:
            break
    return np.array(speeds)


def _trials(speeds: Speeds) -> np.ndarray:
    return np.array([[trials_to_near_best(run) for run in runs] for runs in speeds])


def _curve(speeds: Speeds) -> list[float]:
    """The mean of the best speed so far, after each trial."""
    runs = [run for runs in speeds for run in runs]
    return [np.mean([run[:n].max(initial=0) for run in runs]) for n in range(1, CURVE_TRIALS + 1)]


def _by_workload(
    sweeps: Sequence[Sweep], speeds: dict[str, Speeds], spent: np.ndarray, found: np.ndarray
) -> Table:
    title = "Mean trials until a plan within 3% of the best has run"
    table = Table("Workload", "Plans", *speeds, "stops after", "at speed", title=title)
    table.columns[0].no_wrap = True
    means = np.array([_trials(one).mean(axis=1) for one in speeds.values()]).T
    for index, sweep in enumerate(sweeps):
        cells = [f"{mean:.1f}" for mean in (*means[index], spent[index].mean())]
        table.add_row(
            escape(sweep.name), str(len(sweep.runs)), *cells, f"{found[index].mean():.3f}"
        )
    return table


def _summary(speeds: dict[str, Speeds]) -> Table:
    headings = (f"speed after {trials}" for trials in SHOWN_AFTER)
    table = Table("Strategy", "mean trials", "median", "worst", *headings)
    for name, one in speeds.items():
        trials, curve = _trials(one), _curve(one)
        counts = (f"{trials.mean():.2f}", f"{np.median(trials):g}", str(trials.max()))
        table.add_row(name, *counts, *(f"{curve[after - 1]:.3f}" for after in SHOWN_AFTER))
    return table


def _warm_and_cold(
    sweeps: Sequence[Sweep], seeds: Sequence[int], max_trials: int | None
) -> Iterator[tuple[int, int]]:
    """The earlier study is what a cold search, with its stopping rule, would have stored."""
    for sweep in sweeps:
        job = sweep.problem.job
        others = [
            other
            for other in sweeps
            if other.problem.job.model == job.model and other.problem.job.devices != job.devices
        ]
        if not others:
            continue
        others.sort(key=lambda other: other.problem.job.devices)
        donor = min(
            others, key=lambda other: round(abs(log(other.problem.job.devices / job.devices)), 6)
        )
        for seed in seeds:
            earlier = [donor.as_study(list(autotune(donor, seed, stop=True)))]
            warm = _speeds(sweep, autotune(sweep, seed, earlier=earlier), max_trials)
            cold = _speeds(sweep, autotune(sweep, seed), max_trials)
            yield trials_to_near_best(warm), trials_to_near_best(cold)


def _plot(speeds: dict[str, Speeds], path: Path) -> None:
    from plotly import graph_objects

    figure = graph_objects.Figure()
    for name, one in speeds.items():
        figure.add_scatter(x=list(range(1, CURVE_TRIALS + 1)), y=_curve(one), name=name)
    figure.update_layout(
        xaxis_title="Trials, failed ones included",
        yaxis_title="Speed found, as a share of the best",
        template="plotly_white",
    )
    figure.write_html(path)
