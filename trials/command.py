"""Runs a trainer's own command as a trial: read as it runs, stopped when we have seen enough."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autotune.core.measurement import Measurement
from autotune.core.trainer import IN_TRIAL
from autotune.trials.failures import Failure, classify, without_colour

How = Literal["stopped", "exited", "deadline", "silent"]

_GUARD = Path(__file__).with_name("guard.py")
_GRACE_SECONDS = 20.0
_POLL_SECONDS = 0.02
_TAIL_CHARACTERS = 8000
_CLASSIFIED_BYTES = 8 * 2**20

_READABLE_OUTPUT = {
    "PYTHONUNBUFFERED": "1",
    "HYDRA_FULL_ERROR": "1",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}


@dataclass(frozen=True)
class Ending:
    how: How  # "stopped": `on_line` asked for it
    exit_status: int
    wall_seconds: float
    log: Path

    def failed(self) -> Measurement:
        """The run as a failed trial, by its first cause."""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _CLASSIFIED_BYTES))
            text = without_colour(file.read().decode(errors="replace"))
        failure = self._explain(classify(text))
        return Measurement(
            failure.status,
            wall_seconds=self.wall_seconds,
            failed_phase=failure.phase,
            reason=failure.reason,
            log_tail=text[-_TAIL_CHARACTERS:],
        )

    def _explain(self, failure: Failure) -> Failure:
        if self.how in ("deadline", "silent"):
            # A set-up error that the run outlived was not fatal.
            if failure.status not in ("crashed", "broken_setup") or failure.phase:
                return failure
            limit = "passed its deadline" if self.how == "deadline" else "went silent"
            last_error = f"; its last error was {failure.reason}" if failure.reason else ""
            reason = f"the run {limit} and was stopped after {self.wall_seconds:.0f} s{last_error}"
            return Failure("hang", reason)
        if failure.reason:
            return failure
        if self.exit_status == 128 + signal.SIGKILL:
            return Failure("host_oom", "the run was killed by SIGKILL, as when host RAM runs out")
        return Failure("crashed", f"the run ended early, with exit status {self.exit_status}")


def run_command(
    command: Sequence[str],
    *,
    log: Path,
    on_line: Callable[[str], bool],
    deadline_seconds: float,
    silence_seconds: float | None = None,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> Ending:
    """Passes each line of output to `on_line`, until that returns True or the command ends.

    The command has a process group of its own, and nothing else is ever signalled. The group is
    gone when this returns or raises, and soon after this process dies. `environment` is added to
    ours. Both output streams are kept in `log`.
    """
    started = time.monotonic()
    guard = [sys.executable, "-I", "-S", str(_GUARD), str(os.getpid()), str(_GRACE_SECONDS)]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*guard, *command],
            cwd=folder,
            env={**os.environ, **_READABLE_OUTPUT, IN_TRIAL: "1", **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        how = _follow(process, log, on_line, started + deadline_seconds, silence_seconds)
    finally:
        _end_group(process)
    return Ending(how, process.returncode, time.monotonic() - started, log)


def _follow(
    process: "subprocess.Popen[bytes]",
    log: Path,
    on_line: Callable[[str], bool],
    deadline: float,
    silence_seconds: float | None,
) -> How:
    heard = time.monotonic()
    unfinished = b""
    with log.open("rb") as file:
        while True:
            exited = process.poll() is not None
            if chunk := file.read():
                heard = time.monotonic()
            *lines, unfinished = (unfinished + chunk + (b"\n" if exited else b"")).split(b"\n")
            for line in lines:
                if line and on_line(without_colour(line.decode(errors="replace"))):
                    return "stopped"
            if exited:
                return "exited"
            if time.monotonic() > deadline:
                return "deadline"
            if silence_seconds and time.monotonic() - heard > silence_seconds:
                return "silent"
            time.sleep(_POLL_SECONDS)


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2 * _GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
