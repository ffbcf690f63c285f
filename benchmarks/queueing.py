"""The queue, `exec` and turns, under the stand-in driver. Commands are timed whole, as a shell sees them."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import standin
import users
import work

GPULEASE = str(Path(sys.executable).with_name("gpulease"))


def seconds(*words, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([GPULEASE, *words], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def queue_commands(_):
    folder = Path.cwd()
    os.environ.update(standin.Driver(folder / "gpus", standin.build(folder)).add(4).env, XDG_STATE_HOME=str(folder))
    figures = {"exec true, s": seconds("exec", "true", repeats=21)}
    try:
        seconds("queue", "start")
        figures["submit, s"] = seconds("submit", "true", repeats=21)
        seconds("wait")
        figures["exec true beside an idle queue, s"] = seconds("exec", "true", repeats=21)
        figures["submit of 100,000 jobs, s"] = seconds("submit", "--param", "n=1..100000", "sleep 1000; : {n}")
        time.sleep(5)  # For the first to start
        figures["submit behind 100,000 jobs, s"] = seconds("submit", "true", repeats=21)
        for flags in ((), ("--all",), ("--json",)):
            figures[f"{' '.join(('jobs', *flags))} with 100,000 jobs, s"] = seconds("jobs", *flags, repeats=5)
    finally:
        seconds("queue", "stop")
    return figures


def searching_logs(_):
    """Each log has 10 MB of progress lines, and its score 100 lines before its end. It needs 10 GB of disk."""
    os.environ["XDG_STATE_HOME"] = os.getcwd()
    try:
        seconds("queue", "start", "--simulate", "4")
        seconds("submit", "--param", "n=1..1000", "true {n}")
        seconds("wait")
    finally:
        seconds("queue", "stop")
    lines = [f"step {step:7} loss 0.{step:07} lr 0.001 speed 1234.5/s\n" for step in range(200_000)]
    text = "".join([*lines[:-100], "val_acc: 0.93\n", *lines[-100:]]).encode()
    for log in Path("gpulease").glob("*/logs/*.log"):
        with open(log, "wb") as file:
            file.write(text)
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    search = ("jobs", "--grep", r"acc=val_acc: ([\d.]+)", "--grep", r"loss=loss (\S+)", "--sort", "-acc")
    return {f"jobs --grep over 1,000 logs, {state}, s": seconds(*search) for state in ("not cached", "cached")}


def snapshots(_):
    """2,000 sources of 10 kB. One is edited before each `submit`, so that each stores a new snapshot."""
    os.environ["XDG_STATE_HOME"] = os.getcwd()
    for number in range(2000):
        path = Path(f"project/package{number % 100}/module{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"x = {number:5}\n" * 1000)
    os.chdir("project")
    figures = {}
    try:
        seconds("queue", "start", "--simulate", "4")
        seconds("queue", "pause")
        for kind in ("without git", "with git"):
            added = []
            for number in range(7):
                Path("train.py").write_text(f"# {kind} {number}")
                added.append(
                    seconds("submit", "--snapshot", "python", "train.py") - seconds("submit", "python", "train.py")
                )
            figures[f"What a snapshot of 2,000 files adds to submit, {kind}, s"] = statistics.median(added)
            subprocess.run(
                "git init -q; git add .; git -c user.name=n -c user.email=n@localhost commit -qm n", shell=True
            )
    finally:
        seconds("queue", "stop")
    return figures


def quiet_queue(_):
    """All of the queue's processes, without its job's, over 30 s from 10 s after that job's start."""

    def processes():
        found = []
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                if each.name() != "sleep" and each.cwd().startswith(f"{folder}/gpulease"):
                    found.append(each)
        return found

    def cpu_time():
        return sum(sum(each.cpu_times()[:2]) for each in ours)

    folder = Path.cwd()
    os.environ.update(standin.Driver(folder / "gpus", standin.build(folder)).add(4).env, XDG_STATE_HOME=str(folder))
    try:
        seconds("submit", "sleep", "1000")
        time.sleep(10)
        ours = processes()
        before = cpu_time()
        time.sleep(30)
        figures = {"Queue with one long job: % of a core": (cpu_time() - before) / 30 * 100}
        for kind in ("pss", "rss"):
            size = sum(getattr(each.memory_full_info(), kind) for each in ours)
            figures[f"Queue with one long job: {kind.upper()}, MB"] = size / 1e6
        seconds("cancel", "1")
        start = time.perf_counter()
        work.wait_for(lambda: not processes())
        figures["Queue with no job: s until it has no process"] = time.perf_counter() - start
    finally:
        seconds("queue", "stop")
    return figures


def behind_a_colleague(_):
    """From the last line of one of their jobs to the first of mine. It needs root, to be two users."""
    folder = Path.cwd()
    (libraries := folder / "built").mkdir()
    theirs, mine = users.Host(folder, standin.build(libraries), 2).users
    holding = f"{work.COMMAND} 1 {folder}/gate {{n}}; date +%s.%N > {folder}/freed"
    noting, started = f"date +%s.%N > {folder}/started", folder / "started"
    figures = {}
    try:
        theirs.run(GPULEASE, "submit", "--param", "n=1..1000", holding)
        mine.run(GPULEASE, "queue", "start")
        for number, name in enumerate(("submit", "exec"), 1):
            work.wait_for((folder / f"gate/at-{number + 1}").exists)
            with subprocess.Popen([*mine.prefix, GPULEASE, name, noting], env=os.environ | mine.env):
                time.sleep(3)
                (folder / f"gate/open-{number}").touch()
                start = float(work.wait_for(lambda: started.exists() and started.read_text()))
            figures[f"Start of my {name} behind 1,000 jobs, s"] = start - float((folder / "freed").read_text())
            started.unlink()
    finally:
        for user in (theirs, mine):
            user.run(GPULEASE, "queue", "stop")
    return figures
