"""The queue's two processes, `guardian FOLDER LOCK` and `engine FOLDER`. `wake FOLDER` starts them.

`on-end FOLDER ID` runs one command of `--on-end`.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from gpulease._host.child.process_limits import lift_limits
from gpulease._jobs.queue import home
from gpulease._jobs.store.database import FILE, LOCK_FILE, Database, StorageError
from gpulease._model.errors import GPULeaseError
from gpulease._model.lease import QUEUE_MAIN

_FIRST_PAUSE, _LONGEST_PAUSE, _POLL = 0.25, 60, 0.25


def guard(folder: Path, lock: int) -> None:
    """Start the engine, and again whenever it dies. It starts once even after `queue stop`, to collect what is left."""
    if os.fork():  # Whoever started us need not stay to collect our end.
        return
    if "SLURM_JOB_ID" not in os.environ:
        lift_limits()
    pause = _FIRST_PAUSE
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    while True:
        began = time.monotonic()
        code = _run_engine(folder, lock)
        if code == home.TOLD_TO_END or _is_uninstalled():
            return
        is_stuck = code > 0 and time.monotonic() - began < _LONGEST_PAUSE
        pause = min(2 * pause, _LONGEST_PAUSE) if is_stuck else _FIRST_PAUSE
        again_at = time.monotonic() + pause
        while (is_wanted := _is_wanted(folder)) and time.monotonic() < again_at:
            time.sleep(_POLL)
        if not is_wanted or _was_replaced(folder, lock):
            break
    os.close(lock)
    if _is_wanted(folder):  # A job came just now, and its submitter saw our lock.
        home.Queue(folder).start()


def _run_engine(folder: Path, lock: int) -> int:
    with suppress(OSError):
        os.truncate(folder / home.LOG, 0)
    command = [sys.executable, "-P", "-m", QUEUE_MAIN, "engine", str(folder)]
    try:
        with subprocess.Popen(command, env=os.environ | {home.MARK: str(folder)}, pass_fds=(lock,)) as engine:
            try:
                return engine.wait()
            finally:
                engine.terminate()
    except OSError:
        return 1


def _is_uninstalled() -> bool:
    """Return whether no engine can be started from here any more. Then a command of another installation must."""
    try:
        os.stat(__file__)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _was_replaced(folder: Path, lock: int) -> bool:
    with suppress(OSError):
        return not os.path.samestat(os.fstat(lock), os.stat(folder / LOCK_FILE))
    return False


def _is_wanted(folder: Path) -> bool:
    """Return whether the queue is to run. This waits for as long as the folder cannot be read."""
    while not home.was_removed():
        try:
            os.stat(folder / FILE)
            with closing(Database(folder)) as database:
                return bool(database.note(home.IS_WANTED) and not database.note(home.IS_ASLEEP))
        except (OSError, StorageError):
            time.sleep(_POLL)
        except GPULeaseError:
            break
    return False


if __name__ == "__main__":
    if sys.argv[1] == "guardian":
        guard(Path(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1] == "on-end":
        from gpulease._jobs.queue import on_end

        on_end.run(Path(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1] == "wake":
        home.Queue(Path(sys.argv[2])).start()
    else:
        from gpulease._jobs.queue.serve import serve

        sys.exit(serve(Path(sys.argv[2])))
