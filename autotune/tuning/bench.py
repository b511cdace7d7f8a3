"""Runs a study's trials and probes, and stores each as it ends."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import platformdirs

from autotune.cache.recorder import Recorder
from autotune.cache.store import Cache
from autotune.core.errors import SetupError
from autotune.core.measurement import Measurement, Prediction, TrialRequest
from autotune.core.overrides import format_overrides
from autotune.core.plan import Plan
from autotune.core.study import Trial
from autotune.core.text import describe_plan
from autotune.launchers.session import Session
from autotune.launchers.trainers import writes
from autotune.search.optuna_study import TrialLog
from autotune.search.search import Search
from autotune.tuning.progress import Progress

ATTEMPTS_AFTER_LOST_NODES = 3
MAY_BE_CHANCE = ("communication_timeout", "hang", "crashed")
START_UP_ALLOWANCE_SECONDS = 300
SLOWDOWN_ALLOWED = {"screen": 5, "confirm": 5, "longest": 30}  # over the slowest good trial

Check = Callable[[Measurement], str | None]


class Bench:
    def __init__(
        self,
        session: Session,
        cache: Cache,
        recorder: Recorder,
        baseline: Plan | None,
        progress: Progress,
    ) -> None:
        self.session = session
        self.recorder = recorder
        self.baseline = baseline  # the user's own plan as a shape, if it is worth running
        self.progress = progress
        self.trials_run = 0  # by this process
        self._cache = cache

    def sample_with(self, search: Search) -> None:
        """Opens the Optuna study, which every trial from here on goes through."""
        with self._cache.explaining_failures():
            self._optuna = TrialLog(self._cache.optuna_storage(), self.recorder.study.name, search)
            self._optuna.sync(self.recorder.study.trials)

    @property
    def trials(self) -> list[Trial]:
        """Those that say something about their plan."""
        unrelated = ("node_lost", "broken_setup")
        return [t for t in self.recorder.study.trials if t.measurement.status not in unrelated]

    @property
    def spent_seconds(self) -> float:
        """Over every sitting of the study, so that resuming does not renew the budget."""
        study = self.recorder.study
        probing = sum(probe.wall_seconds for probe in study.probes) / self.session.job.devices
        return probing + sum(trial.measurement.wall_seconds for trial in study.trials)

    def request(self, plan: Plan) -> TrialRequest:
        return TrialRequest(plan.shape(), steps=self.session.job.settings.steps)

    def like(self, request: TrialRequest, purposes: Sequence[str]) -> list[Trial]:
        """Earlier trials of the same plan on the same weights and batch."""
        return [
            trial
            for trial in self.trials
            if trial.request.purpose in purposes and _work(trial.request) == _work(request)
        ]

    def once(self, request: TrialRequest, check: Check | None = None, after: int = -1) -> Trial:
        """Runs the request, unless a trial numbered above `after` already did."""
        done = [trial for trial in self.like(request, [request.purpose]) if trial.number > after]
        trial = done[0] if done else self.run(request, check=check)
        # Every verdict rests on the user's plan, so a failure that may be chance is tried again.
        if trial.baseline and trial.measurement.status in MAY_BE_CHANCE:
            return done[1] if done[1:] else self.run(request, check=check)
        return trial

    def ran_just_now(self, trial: Trial) -> bool:
        """Whether this process ran it. The weights may have changed since an earlier sitting."""
        return trial.number >= len(self.recorder.study.trials) - self.trials_run

    def overrides(self, plan: Plan) -> tuple[str, ...]:
        """As stored, for display: only the keys that are a plan's own."""
        values = self.session.trainer.overrides(plan)
        name = self.session.job.trainer
        return format_overrides({key: values[key] for key in values if writes(name, key)})

    def run(
        self,
        request: TrialRequest,
        predicted: Prediction | None = None,
        check: Check | None = None,
        sampled: bool = False,
    ) -> Trial:
        """A `sampled` plan is the sampler's own choice. Any other is put in its queue."""
        request = replace(request, deadline_seconds=self._deadline_seconds(request))
        for _ in range(ATTEMPTS_AFTER_LOST_NODES):
            with self._cache.explaining_failures():
                self._optuna.ask(None if sampled else request.plan)
            measurement = self._measure(request)
            if check and measurement.status == "ok" and (reason := check(measurement)):
                measurement = replace(measurement, status="wrong_result", reason=reason)
            is_baseline = request.plan == self.baseline
            if not is_baseline and self._keeps_failing(request, measurement):
                measurement = replace(measurement, status="crashed")
            trial = self.recorder.add_trial(
                Trial(
                    0, request, measurement, predicted, is_baseline, self.overrides(request.plan)
                )
            )
            with self._cache.explaining_failures():
                self._optuna.tell(trial)
            if measurement.status == "broken_setup":
                raise SetupError(
                    f"no plan can run until this is mended: {measurement.reason}\n"
                    f"{_last_lines(measurement.log_tail)}".strip()
                )
            self.trials_run += 1
            self.progress.finished(trial)
            if measurement.status != "node_lost":
                return trial
        raise SetupError(
            f"a node was lost in {ATTEMPTS_AFTER_LOST_NODES} trials running "
            f"({measurement.reason}); mend the cluster, and the same command resumes"
        )

    def _keeps_failing(self, request: TrialRequest, measurement: Measurement) -> bool:
        """A fault that comes back for one plan, where others run, is that plan's after all."""
        allowed = {"broken_setup": 1, "node_lost": ATTEMPTS_AFTER_LOST_NODES - 1}
        trials, status = self.recorder.study.trials, measurement.status
        if status not in allowed or not any(trial.measurement.timed for trial in trials):
            return False
        same = [
            t for t in trials if (t.request.plan, t.measurement.status) == (request.plan, status)
        ]
        return len(same) >= allowed[status]

    def _measure(self, request: TrialRequest) -> Measurement:
        session, study = self.session, self.recorder.study
        placement = session.launcher.bind(request.plan.placement, session.job.devices)
        bound = replace(request, plan=replace(request.plan, placement=placement))
        label = f"trial {len(study.trials)} ({request.purpose}): {describe_plan(request.plan)}"
        with self.progress.working(label), tempfile.TemporaryDirectory(prefix="autotune-") as name:
            measurement = session.trainer.run_trial(bound, session.launcher, Path(name))
            if not measurement.timed:
                self._keep_logs(Path(name), f"{study.name}-trial-{len(study.trials)}")
        return measurement

    def _keep_logs(self, scratch: Path, name: str) -> None:
        """The cache holds only a log's end, and the first cause may lie far above it."""
        for log in scratch.glob("*.log"):
            try:
                folder = platformdirs.user_log_path("autotune", ensure_exists=True)
                kept = shutil.copy(log, folder / f"{name}-{log.name}")
                self.progress.note(f"The whole log is in {kept}")
            except OSError as error:
                self.progress.note(f"The whole log could not be kept: {error}")

    def _deadline_seconds(self, request: TrialRequest) -> float:
        good = [t.measurement.wall_seconds for t in self.trials if t.measurement.timed]
        if not good:
            return max(request.deadline_seconds, self.session.job.settings.max_minutes * 60)
        return START_UP_ALLOWANCE_SECONDS + SLOWDOWN_ALLOWED[request.purpose] * max(good)


def _work(request: TrialRequest) -> tuple[object, ...]:
    return request.plan, request.prompts, request.random_weights, request.weights_copy


def _last_lines(log: str) -> str:
    """The error itself, without the frames of its traceback."""
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith("  ")]
    return "\n".join(line for line in lines[-5:] if not line.startswith("Traceback"))
