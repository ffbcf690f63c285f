"""Two Unix users submit to their queues, which are harmed at random. Every job must still give its true result."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import queues
import users
from work import GB, own, wait_for

GPUS = 8
GPULEASE = Path(sys.executable).with_name("gpulease")
JOB = f"{sys.executable} -I -S -u {Path(__file__).with_name('job.py')}"
DAEMONS = ("guardian", "engine", "template")
MOST_WAITING = 60
WHOLE = 28 * GB


class Kind(NamedTuple):
    name: str
    weight: float
    flags: str = ""
    seconds: float = 0.05
    lines: int = 5
    ending: str = "0"
    reason: str = ""  # Part of it, if it must fail
    tries: int = 1


KINDS = (
    Kind("short", 45),
    Kind("loud", 5, lines=2000, seconds=0),
    Kind("long", 5, seconds=3, lines=600),
    Kind("failing", 10, ending="7", reason="exited with status 7"),
    Kind("retried", 5, "--retries 1", ending="3", reason="exited with status 3", tries=2),
    Kind("share", 15, "--gpu-memory 16GB", seconds=0.2),
    Kind("wide", 4, "--gpus 2"),
    Kind("ranks", 4, "--ranks 2", seconds=0.2),
    Kind("outputs", 4, ending="deliver"),
    Kind("timeout", 1.5, "--timeout 3s", ending="hang", reason="at its timeout"),
    Kind("memory", 1.5, "--memory 100MB", ending="grow", reason="of RAM"),
)


class Findings(NamedTuple):
    kinds: Counter
    harms: Counter
    orphaned: int  # Jobs whose parent was killed
    gaps: int  # Logs that lost lines to a full disk


class User:
    def __init__(self, user, files, chance):
        self.user, self.files, self._chance = user, files, chance
        self.disk = user.home / "state"
        self.folder = queues.folder_in(self.disk, user.home.stat().st_uid)
        self.submitted = {}  # The name and kind of each id that was printed
        self.orphaned = set()
        self.had_full_disk = self.must_stop = False
        self._serial = 0

    def __call__(self, *arguments):
        done = self.user.run(GPULEASE, *arguments)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def submit_all(self, count):
        kinds = list(KINDS)  # Each at least once
        while (kinds or len(self.submitted) < count) and not self.must_stop:
            kind = kinds[-1] if kinds else self._chance.choices(KINDS, [each.weight for each in KINDS])[0]
            size = 1 if kinds or kind.name == "outputs" or kind.weight < 5 else self._chance.choice([1, 5, 20])
            if self._submit(kind, max(1, min(size, count - len(self.submitted)))) and kinds:
                kinds.pop()
            wait_for(self._has_few_waiting, 600)

    def _has_few_waiting(self):
        name, kind = self.submitted.get(len(self.submitted) - MOST_WAITING, ("", None))
        return self.must_stop or not kind or (self.files / (f"{name}0" if kind.name == "ranks" else name)).exists()

    def _submit(self, kind, size):
        """A submission may be refused during a harm. Then it must have stored nothing."""
        names = [f"{self.user.name}-{self._serial + n}-" for n in range(size)]
        self._serial += size
        flags = [*kind.flags.split(), *(["--outputs", f"{names[0]}.out"] if kind.ending == "deliver" else [])]
        flags += ["--param", f"name={','.join(names)}"] if size > 1 else []
        line = f"{JOB} {self.files}/{'{name}' if size > 1 else names[0]} {kind.seconds} {kind.lines} {kind.ending}"
        done = self("submit", *flags, line)
        assert bool(done.returncode) != bool(done.stdout), done
        self.submitted |= {int(id): (name, kind) for id, name in zip(done.stdout.split(), names, strict=False)}
        return not done.returncode

    def judge(self):
        """Return how many logs have lost lines."""
        jobs = {job["id"]: job for job in json.loads(self("jobs", "--json").stdout)}
        assert jobs.keys() == self.submitted.keys()
        gaps, wrong = 0, []
        for id, job in jobs.items():
            try:
                gaps += self._judge(job, *self.submitted[id])
            except AssertionError as error:
                wrong.append(error)
        if wrong:
            raise ExceptionGroup(f"{len(wrong)} jobs have gone wrong", wrong)
        return gaps

    def _judge(self, job, name, kind):
        ranks = "01" if kind.name == "ranks" else [""]
        paths = [self.files / f"{name}{rank}" for rank in ranks]
        notes = [path.read_text().split() if path.exists() else [] for path in paths]
        log = Path(job["log"]).read_text() if os.path.exists(job["log"]) else ""
        story = self.user.name, kind, job, notes, log[-500:]
        assert job["state"] == ("failed" if kind.reason else "succeeded"), story
        assert kind.reason in job["reason"], story
        assert job["tries"] == len(job["restarts"]) + 1, story
        if kind.ending == "deliver":
            assert (self.user.home / f"{name}.out").read_text() == str(paths[0]), story
        if job["id"] in self.orphaned:
            return False
        is_killed = kind.ending in ("hang", "grow")
        assert notes == [(["start"] if is_killed else ["start", "end"]) * kind.tries] * len(ranks), story
        if "gpulease: the log has lost " in log:
            assert self.had_full_disk, story
            return True
        for rank in ranks:
            label = f"[rank {rank}] " if rank else ""
            lines = [line for line in own(log).splitlines() if line.startswith(f"{label}line")]
            assert lines == [f"{label}line {n}" for n in range(kind.lines)] * kind.tries, story
        return False


class Harms:
    """Each public method is one, and takes the user who suffers it."""

    def __init__(self, library, chance):
        self._library, self._chance = library, chance

    def _linger(self):
        time.sleep(self._chance.uniform(0.2, 2.5))

    def kill_engine(self, user):
        queues.kill(user.folder, "engine")

    def kill_template(self, user):
        queues.kill(user.folder, "template")

    def kill_all_but_the_parents(self, user):
        queues.kill(user.folder, *DAEMONS)
        self._linger()
        user("jobs")

    def terminate_engine(self, user):
        queues.send(queues.pids(user.folder, "engine"), signal.SIGTERM)
        self._linger()
        user("jobs")

    def freeze_engine(self, user):
        with queues.frozen(user.folder, "engine"):
            self._linger()
            self._linger()

    def restart(self, user):
        done = user("queue", "restart")
        assert done.returncode == 0, done

    def upgrade(self, user):
        with open(self._library / "gpulease/__main__.py", "a") as file:
            file.write("# The next build\n")
        user("jobs")

    def hide_folder(self, user):
        with queues.unreadable(user.disk):
            self._linger()

    def lock_list(self, user):
        with queues.locked(user.folder):
            self._linger()

    def fill_disk(self, user):
        user.had_full_disk = True
        with queues.full(user.disk):
            self._linger()

    def kill_a_parent(self, user):
        begun = [each for each in queues.tries(user.folder) if each.get("event") == "began"]
        for each in self._chance.sample(begun, min(1, len(begun))):
            user.orphaned.add(each["job"])
            queues.send({each["pid"]}.intersection(queues.pids(user.folder, "parent")), signal.SIGKILL)

    def kill_everything_of_ours(self, user):
        with queues.frozen(user.folder, *DAEMONS), queues.frozen(user.folder, "parent") as parents:
            user.orphaned.update(each["job"] for each in queues.tries(user.folder) if each.get("event") != "ended")
            queues.send(parents, signal.SIGKILL)
            queues.kill(user.folder, *DAEMONS)
        self._linger()
        user("jobs")


def run(jobs, seed, folder, libraries, pause, show=len):
    """There are about `pause` seconds between two harms. Each kind is done at least once."""
    chance = random.Random(seed)
    (files := folder / "files").mkdir()
    library = queues.install(folder / "lib")
    host = users.Host(folder, libraries, GPUS)
    harms, done = Harms(folder / "lib", chance), Counter()
    kinds = [name for name in vars(Harms) if not name.startswith("_")]
    everyone = [User(user, files, random.Random(f"{seed} {user.name}")) for user in host.users]
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(everyone)))
        for user in everyone:
            user.user.env |= library
            stack.enter_context(queues.small_disk(user.disk, f"{20 + jobs // 100}m", user.user.home.stat().st_uid))
            stack.callback(user, "queue", "stop")
            stack.callback(setattr, user, "must_stop", True)
            assert user("queue", "start").returncode == 0
        working = []
        while len(done) < len(kinds) or not all(each.done() for each in working):
            for name in chance.sample(kinds, len(kinds)):
                if all(each.done() for each in working):
                    for each in working:
                        each.result()
                    if len(done) == len(kinds):
                        break
                    more = [max(jobs // len(everyone), len(user.submitted) + 20) for user in everyone]
                    working = [threads.submit(user.submit_all, n) for user, n in zip(everyone, more, strict=True)]
                time.sleep(chance.uniform(0, 2 * pause))
                getattr(harms, name)(chance.choice(everyone))
                done[name] += 1
            show(f"{sum(len(user.submitted) for user in everyone):,} jobs have been submitted.")
        for each in working:
            each.result()
        for user in everyone:
            user("wait")
        gaps = sum(user.judge() for user in everyone)
        for user in everyone:
            wait_for(lambda user=user: not queues.pids(user.folder, *DAEMONS, "parent"))
            assert not list(user.folder.glob("running/*"))
            assert not (left := [*user.user.home.glob("gpulease-*"), *user.user.home.glob(".gpulease-*")]), left
    # A job with a whole GPU met another process there, or the driver had no room for what a job had leased.
    wrong = [each for each in host.driver.records() if each.event == "refused" or (each.others and each.held >= WHOLE)]
    assert not wrong, wrong
    assert not host.driver.holders()
    ran = Counter(kind.name for user in everyone for _, kind in user.submitted.values())
    return Findings(ran, done, sum(len(user.orphaned) for user in everyone), gaps)


if __name__ == "__main__":
    import argparse
    import shutil
    import tempfile

    import standin

    parser = argparse.ArgumentParser(prog="chaos.queue")
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=1, help="seconds between two harms")
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("Acting as two other users needs root.")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    scratch, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"If it fails, the jobs' files stay in {scratch}.")
    (scratch / "built").mkdir()
    built = standin.build(scratch / "built")
    found = run(options.jobs, options.seed, scratch, built, options.pause, lambda text: print(text, flush=True))
    for title, counts in (("Jobs", found.kinds), ("Harms", found.harms)):
        print(f"{title}:", ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.most_common()))
    print(f"{found.kinds.total():,} jobs in {time.monotonic() - started:.0f} s, each with its true result.")
    print(f"{found.orphaned:,} lost their parent, and {found.gaps:,} logs say that they lost lines to a full disk.")
    shutil.rmtree(scratch)
