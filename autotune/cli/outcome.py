"""A study on the terminal: while it runs, and its result."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from statistics import geometric_mean

from rich import progress

from autotune.cli.output import err, print_table, say
from autotune.core.measurement import PHASES, Measurement, Phase
from autotune.core.study import Study, Winner
from autotune.core.text import describe_plan, printable
from autotune.launchers.session import Session
from autotune.report.history import figure
from autotune.tuning.outcome import Outcome
from autotune.tuning.progress import Progress


class LiveProgress(Progress):
    """On stderr, so that stdout holds only the result."""

    def note(self, text: str) -> None:
        say(text, console=err)

    def working(self, text: str) -> AbstractContextManager[object]:
        spinner = progress.Progress(
            progress.SpinnerColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=err,
            transient=True,
            disable=not err.is_terminal,
            refresh_per_second=2,  # CPU ranks share the cores with this.
        )
        spinner.add_task(printable(text), total=None)
        return spinner


def print_outcome(outcome: Outcome, session: Session) -> None:
    study, winner, plan = outcome.study, outcome.winner, outcome.plan
    if winner and plan:
        if outcome.source == "cache":
            say(f"From the cache: study {study.name}. No trial was run.")
        say()
        _print_phases(study, winner)
        say()
        say(f"{_verdict(winner)}: {describe_plan(plan)}", "bold")
        for note in outcome.notes:
            say(f"Note: {note}.", "yellow")
        repaid = f", repaid after {n:,} training steps" if (n := outcome.steps_to_repay) else ""
        say(f"Study {study.name} took {study.device_hours:.2g} device-hours{repaid}.")
        if winner.weights_copy:
            say(f"It needs the converted weights in {winner.weights_copy.path}.")
        say("Start training with ++auto_parallel=true, or paste these overrides:")
        say(shlex.join(session.overrides(plan)))
    if other := outcome.provisional:
        gain = f" {other.gain:.2f}x as fast as your plan" if other.gain else ""
        say()
        say(f"Another layout ran{gain} on random weights (provisional):", "bold")
        say(describe_plan(other.plan))
        say("Set autotune.convert to a new folder to have it converted and confirmed, or run:")
        say(other.conversion_command)


def _verdict(winner: Winner) -> str:
    if winner.trials == winner.baseline_trials:
        return "Your plan stays"
    return f"{winner.gain:.2f}x as fast as your plan" if winner.gain else "Best plan"


def _print_phases(study: Study, winner: Winner) -> None:
    own, best = (
        [study.trials[number].measurement for number in numbers]
        for numbers in (winner.baseline_trials, winner.trials)
    )
    figures: dict[str, Callable[[Measurement], float | None]] = {
        f"{phase.replace('_', '-')} (s)": _phase(phase) for phase in PHASES
    }
    figures["step (s)"] = lambda measurement: measurement.step_seconds
    figures["tokens/s"] = lambda measurement: measurement.tokens_per_second
    figures["peak (GiB)"] = lambda measurement: max(measurement.peak_gib.values(), default=None)
    print_table(
        ["measured", ">your plan", ">winner"],
        ([name, _mean(read, own), _mean(read, best)] for name, read in figures.items()),
    )


def _phase(phase: Phase) -> Callable[[Measurement], float | None]:
    return lambda measurement: measurement.phase_seconds.get(phase)


def _mean(read: Callable[[Measurement], float | None], trials: Sequence[Measurement]) -> str:
    values = [value for trial in trials if (value := read(trial))]
    return figure(geometric_mean(values) if values else None)
