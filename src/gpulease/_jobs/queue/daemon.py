"""The queue's two processes, `guardian FOLDER LOCK` and `engine FOLDER`. `wake FOLDER` starts them."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from gpulease._jobs.queue import home
from gpulease._jobs.store.database import FILE, StorageError
from gpulease._model.errors import GPULeaseError
from gpulease._model.lease import QUEUE_MAIN

TOLD_TO_END = 3  # An exit status of the engine
_FIRST_PAUSE, _LONGEST_PAUSE, _POLL = 0.25, 60, 0.25


def guard(folder: Path, lock: int) -> None:
    if os.fork():  # Whoever started us need not stay to collect our end.
        return
    pause = _FIRST_PAUSE
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while _is_wanted(folder):
        began = time.monotonic()
        with suppress(OSError):
            os.truncate(folder / home.LOG, 0)
        command = [sys.executable, "-P", "-m", QUEUE_MAIN, "engine", str(folder)]
        with subprocess.Popen(command, env=os.environ | {home.MARK: str(folder)}, pass_fds=(lock,)) as engine:
            try:
                code = engine.wait()
            finally:
                engine.terminate()
        if code == TOLD_TO_END:
            return
        is_stuck = code > 0 and time.monotonic() - began < _LONGEST_PAUSE
        pause = min(2 * pause, _LONGEST_PAUSE) if is_stuck else _FIRST_PAUSE
        again_at = time.monotonic() + pause
        while time.monotonic() < again_at and _is_wanted(folder):
            time.sleep(_POLL)
    os.close(lock)
    if _is_wanted(folder):  # A job came just now, and its submitter saw our lock.
        home.Queue(folder).start()


def _is_wanted(folder: Path) -> bool:
    if not (folder / FILE).exists():
        return False
    try:
        with closing(home.Queue(folder).database) as database:
            return bool(database.note(home.IS_WANTED) and not database.note(home.IS_ASLEEP))
    except GPULeaseError as error:
        return isinstance(error, StorageError)


if __name__ == "__main__":
    if sys.argv[1] == "guardian":
        guard(Path(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1] == "wake":
        home.Queue(Path(sys.argv[2])).start()
    else:
        from gpulease._jobs.queue.serve import serve

        sys.exit(TOLD_TO_END if serve(Path(sys.argv[2])) else 0)
