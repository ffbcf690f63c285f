"""Running a script under bash and under gpulease, with stub programs that record their calls."""

import os
import random
import shlex
import subprocess
import tempfile
import time
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

from gpulease._host.child.site import gpulease_hook
from gpulease._jobs.code import snapshot
from gpulease._jobs.feed import Result
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.pools.pool import Choice
from gpulease._jobs.run.folder import RunFlags, RunFolder
from gpulease._jobs.run.resume import find_done
from gpulease._jobs.run.run import Run
from gpulease._jobs.run.source import read_plan
from gpulease._jobs.store.jobs import Running
from gpulease._model.errors import CommandFailedError

STUBS = ("python", "train", "score", "torchrun")
# What it prints, and writes to --out, depends on its arguments and on what it reads, so a wrong order shows.
STUB = r"""#!/bin/bash
hidden() { printf "$(sed 's/x$//; s/../\\x&/g' <<<"$word")"; }
read_in= previous= out= status=0
for word; do
    case $previous in
    --in) read_in+=$(cat -- "$word" 2>&1) ;;
    --out | --alias) out=$word ;;
    --get) read_in+=$(cat -- "$(hidden)" 2>&1) ;;
    --put) out=$(hidden) ;;
    --status) status=$word ;;
    esac
    previous=$word
done
[ -t 0 ] || read_in+=$(cat)
made="${0##*/} ${*@Q} <$read_in>"
own='^(_|SHLVL|BASH_ENV|OLDPWD|PYTHONUNBUFFERED|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPULEASE_[A-Z_]*|STUB_CALLS)='
PYTHONPATH=$(sed -E "s#^${GPULEASE_HOOK:-^}:?##" <<<"$PYTHONPATH") && [ -n "$PYTHONPATH" ] || unset PYTHONPATH
printf '%s\n' "$made" "$PWD" "$(umask)" "$(env | grep -Ev "$own" | sort)" >"$(mktemp -p "$STUB_CALLS")"
[ -z "$out" ] || echo "$made" >"$out"
echo "$made"
exit "$status"
"""


def plan_of(text, *arguments, ordered=True, name="run.sh", show=len, **flags):
    text = text if isinstance(text, bytes) else text.encode()
    return read_plan(text, name, CommandOptions(flags), arguments, ordered=ordered, show=show)


class Player:
    """Plays the engine and the pool of a run."""

    def __init__(self, run, plan):
        self.run, self._plan, self._items, self._started = run, plan, {}, {}

    def take(self):
        """All jobs that may start now."""
        new = {self._plan.jobs[item.id - 1]: item for batch in iter(self.run.take, None) for item in batch.items}
        if not (new or self._items) and self.run.tally.left:  # It waits for the next second.
            time.sleep(self.run.longest_sleep())
            self.run.record([], [])
            return self.take()
        self._items |= new
        return list(new)

    def end(self, job, *, succeeded):
        result = Result(self._items.pop(job), None if succeeded else CommandFailedError("It failed."))
        self.run.record(
            [each for id, each in self._started.items() if self._plan.jobs[id - 1] in self._items], [result]
        )

    def start_all(self):
        self._started = {item.id: Running(item.id, 0, time.time(), (), 1) for item in self._items.values()}
        self.run.record(list(self._started.values()), [])


@contextmanager
def playing(plan, when_done=lambda job: 0):
    with tempfile.TemporaryDirectory() as path, closing(RunFolder(Path(path), resume=False, notify=print)) as folder:
        pool = Choice("", None, False, None)
        yield Player(Run(plan, find_done(plan, when_done), folder, pool, RunFlags({}, {}, [], False)), plan)


def waves_of(plan, failing="", done=()):
    """What runs side by side, if all jobs take equally long."""
    with playing(plan, lambda job: job.text in done) as player:
        while wave := player.take():
            yield sorted(wave, key=lambda job: job.number)
            for job in wave:
                player.end(job, succeeded=job.text != failing)


def in_a_random_order(plan, rng):
    """One job at a time, in any order that the plan allows. Returns the jobs that failed."""
    ready, failed = [], []
    with playing(plan) as player:
        while ready := ready + player.take():
            job = ready.pop(rng.choice([-1, rng.randrange(len(ready))]))
            try:
                job.to_run()()
            except CommandFailedError:
                failed.append(job)
            player.end(job, succeeded=job not in failed)
        return failed


class Bench:
    """Each run starts from the same files, in the same folder."""

    def __init__(self, folder, text, files=(), arguments=()):
        self.root, self.work, self.arguments = folder, folder / "work", arguments
        self._files = {"run.sh": text, **dict(files)}
        (folder / "bin").mkdir(exist_ok=True)
        for name in STUBS:
            (folder / "bin" / name).write_text(STUB)
            (folder / "bin" / name).chmod(0o755)
        self.env = {"PATH": f"{folder / 'bin'}:/usr/bin:/bin", "STUB_CALLS": str(folder / "calls")}
        self.env |= {"HOME": str(self.work), "PWD": str(self.work), "LANG": "C.UTF-8", "INHERITED": "from outside"}

    def outcome(self, run):
        """The calls, and the files that are left."""
        subprocess.run(["rm", "-rf", self.work, self.root / "calls"], check=True)
        (self.root / "calls").mkdir()
        for name, text in self._files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        run()
        calls = sorted(path.read_text() for path in (self.root / "calls").iterdir())
        return calls, {str(path): _lines(path) for path in self.work.rglob("*")}

    def under_bash(self):
        # This pipe closes only when the work in the background has ended too.
        command = ["bash", "-c", 'exec bash run.sh "$@" 9>&1 >/dev/null 2>&1', "", *self.arguments]
        options = {"cwd": self.work, "env": self.env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        return self.outcome(lambda: subprocess.run(command, **options))

    def from_a_snapshot(self):
        """Whole, as one job, after the script has been emptied."""

        def run():
            line = f"exec bash run.sh {shlex.join(self.arguments)} 9>&1 >/dev/null 2>&1"
            contents = snapshot.take(str(self.work), [snapshot.Command(line, str(self.work), {})])
            env = self.env | contents.store(self.root / "snapshots").variables({})
            (self.work / "run.sh").write_text("")
            command = [env["GPULEASE_SNAPSHOT_HELPER"], "job", "bash", "-c", line]
            subprocess.run(command, cwd=self.work, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            (self.work / "run.sh").write_text(self._files["run.sh"])

        with mock.patch.dict(self.env, GPULEASE_HOOK=os.path.dirname(gpulease_hook.__file__)):
            return self.outcome(run)

    def under_gpulease(self, seed=0):
        def run():
            with chdir(self.work), mock.patch.dict(os.environ, self.env, clear=True):
                self.plan = plan_of(self._files["run.sh"], *self.arguments)
                self.failed = in_a_random_order(self.plan, random.Random(seed))

        return self.outcome(run)


def _lines(path: Path):
    """Passes that append to one file may do so in any order."""
    with suppress(IsADirectoryError):
        lines = path.read_text().splitlines()
        return sorted(lines) if path.suffix == ".all" else lines
    return None
