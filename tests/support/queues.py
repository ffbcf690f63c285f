"""Finding a queue's processes and harming it, from outside."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from work import is_alive, wait_for

SOURCE = Path(__file__).parents[2] / "src"


def folder_in(state, user=None):
    return Path(state, "gpulease", f"{os.uname().nodename}-{os.geteuid() if user is None else user}")


def pids(folder, *roles):
    """Of the queue's "guardian", "engine", "template" or "parent" processes."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if _role(process, str(folder)) in roles:
                found.append(process.pid)
    return found


def _role(process, folder):
    words = process.cmdline()
    if folder in words and words[3].endswith("queue.daemon"):
        return words[4]
    if "parent.parent" in " ".join(words[:4]) and process.environ().get("GPULEASE_QUEUE") == folder:
        # A parent is a fork of the template, and looks just like it for a moment.
        return "template" if psutil.Process(process.ppid()).cmdline()[-2:] == ["engine", folder] else "parent"
    return None


def send(processes, number):
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def kill(folder, *roles):
    """Kill them as if in one instant."""
    chosen = pids(folder, *roles)
    send(chosen, signal.SIGSTOP)
    send(chosen, signal.SIGKILL)
    wait_for(lambda: not any(map(is_alive, chosen)))
    return chosen


def tries(folder):
    """The lines of each record, merged."""
    found = []
    for path in folder.glob("running/*.json"):
        with suppress(FileNotFoundError, ValueError):
            lines = path.read_text().strip().splitlines()
            found.append({name: value for line in lines for name, value in json.loads(line).items()})
    return list(filter(None, found))  # One may be empty still.


@contextmanager
def frozen(folder, *roles):
    chosen = pids(folder, *roles)
    send(chosen, signal.SIGSTOP)
    try:
        yield chosen
    finally:
        send(chosen, signal.SIGCONT)


@contextmanager
def locked(folder):
    """As by a command that was suspended in the middle of a change."""
    with closing(sqlite3.connect(folder / "jobs.sqlite", timeout=60, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = PERSIST")
        connection.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def unreadable(folder):
    mode = folder.stat().st_mode
    folder.chmod(0)
    try:
        yield
    finally:
        folder.chmod(mode)


@contextmanager
def small_disk(folder, size, owner=0):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},uid={owner},mode=700", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def full(disk):
    with suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))
    try:
        yield
    finally:
        (disk / "filler").unlink()


def install(folder):
    """Copy the package, for PYTHONPATH, so that a test may change or remove it."""
    shutil.copytree(SOURCE / "gpulease", folder / "gpulease")
    return {"PYTHONPATH": str(folder)}
