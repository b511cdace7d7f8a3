"""Leads a trial's process group, and ends the group when the tuner stops it or dies.

Run as `python guard.py TUNER_PID GRACE_SECONDS COMMAND...`. It needs only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

_POLL_SECONDS = 0.05


def main(tuner: int, grace_seconds: float, command: list[str]) -> int:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 127
    while not stop.is_set() and os.getppid() == tuner:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = child.wait(_POLL_SECONDS)
            return status if status >= 0 else 128 - status
    # The driver goes first, so that it can hand its devices back to the cluster.
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(grace_seconds)
    os.killpg(os.getpid(), signal.SIGKILL)
    return 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
