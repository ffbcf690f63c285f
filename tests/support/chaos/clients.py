"""One client's work: runs of like tasks, with each ending checked against the task's own arguments."""

import itertools
import time
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import NamedTuple

from distributed import Future

import gpulease
from chaos import tasks

GPUS, IN_FLIGHT, PATIENCE = 8, 100, 400
# How often each happens, and the error that it must end with
FATES = {
    "work": (87, None),
    "raise": (4, KeyError),
    "hang": (1, gpulease.TaskTimeoutError),
    "segfault": (2, gpulease.TaskCrashedError),
    "exit": (1, gpulease.TaskCrashedError),
    "daemon": (0.7, None),
    "daemon and segfault": (0.3, gpulease.TaskCrashedError),
    "cancel": (4, CancelledError),
}


class Expected(NamedTuple):
    kind: str
    token: str
    future: Future
    error: type | None
    is_right: Callable  # Takes the result
    give_up: float


def gave(token, result, *, count=1, data=b"", pin=None):
    answer, checksum, gpus = result
    return (answer, checksum, len(set(gpus))) == (token, zlib.crc32(data), count) and (pin is None or gpus == [pin])


class User:
    def __init__(self, client, name, rng, folder, uuids):
        self.client, self.rng, self.folder, self.uuids = client, rng, folder, uuids
        self.tokens = (f"{name}-{number}" for number in itertools.count())
        self.kinds, self.endings, self.unfinished, self.chores = Counter(), Counter(), [], []

    def run(self, count):
        # With how often a run of each begins, and its greatest length
        kinds = {self.whole: (4, 40), self.wide: (2, 12), self.share: (3, 40), self.pinned: (1, 12)}
        kinds |= {self.resident: (3, 40), self.fed: (1, 20), self.command: (1, 20), self.mapped: (0.3, 60)}
        kinds |= {self.group: (2, 1), self.preempted: (0.1, 1)}  # That holds its GPU for its least run.
        first = list(kinds)
        while (left := count - self.kinds.total()) or self.unfinished:
            if left and len(self.unfinished) < IN_FLIGHT:
                kind = first.pop() if first else self.rng.choices(list(kinds), [w for w, _ in kinds.values()])[0]
                kind([next(self.tokens) for _ in range(min(left, self.rng.randint(1, kinds[kind][1])))])
            else:
                time.sleep(0.02)
            self.catch_up()

    def catch_up(self):
        self.chores = [chore for chore in self.chores if not chore()]
        self.unfinished = [each for each in self.unfinished if not self.has_ended(each)]

    def has_ended(self, expected):
        kind, token, future, error, is_right, give_up = expected
        if future.status in ("pending", "lost"):
            assert time.monotonic() < give_up, f"{kind} {token} has not ended: {gpulease.status(self.client)}"
            return False
        try:
            result = future.result(PATIENCE)
        except Exception as raised:
            is_its_own = error is not KeyError or raised.args == (token,)
            assert error and isinstance(raised, error) and is_its_own, f"{kind} {token} raised {raised!r}"
        else:
            assert not error and is_right(result), f"{kind} {token} gave {result!r}"
        future.release()  # Dask keeps a raised error, whose traceback would keep the future.
        self.endings[error.__name__ if error else "result"] += 1
        return True

    def expect(self, kind, token, future, error, is_right):
        self.kinds[kind] += 1
        self.unfinished.append(Expected(kind, token, future, error, is_right, time.monotonic() + PATIENCE))
        if error is CancelledError:  # Some have started by then, and some have not.
            moment = time.monotonic() + self.rng.uniform(0, 1)
            self.chores.append(lambda: time.monotonic() > moment and not future.cancel())

    def fate(self, *, but=()):
        fates = [fate for fate in FATES if not any(each in fate for each in but)]
        return self.rng.choices(fates, [FATES[fate][0] for fate in fates])[0]

    def act(self, kind, token, options, *arguments, **expected):
        fate = self.fate()
        task = gpulease.task(tasks.act, fresh="daemon" in fate, timeout=0.2 if fate == "hang" else None, **options)
        future = self.client.submit(task, fate, token, *arguments)
        self.expect(kind, token, future, FATES[fate][1], partial(gave, token, **expected))

    def whole(self, tokens):
        for token in tokens:
            self.act("whole", token, {})

    def wide(self, tokens):
        count = self.rng.choice([2, 3])
        for token in tokens:
            self.act("wide", token, {"gpus": count}, count=count)

    def share(self, tokens):
        options = self.rng.choice([{"gpus": 0.25}, {"gpu_memory": "10GB"}])
        for token in tokens:
            self.act("share", token, options)

    def pinned(self, tokens):
        gpu = self.rng.randrange(GPUS)
        for token in tokens:
            self.act("pinned", token, {"pin": self.uuids[gpu]}, pin=gpu)

    def fed(self, tokens):
        """By an ordinary task, whose result may have to move between workers."""
        for token in tokens:
            size = self.rng.choice([100, 50_000, 2_000_000])
            self.act(
                "fed", token, {}, self.client.submit(tasks.make_data, token, size), data=tasks.make_data(token, size)
            )

    def resident(self, tokens):
        name = self.rng.choice("ABCD")
        model = tasks.Model.options(gpu_memory="10GB" if name in "AB" else None)(name)
        for token in tokens:
            fate = self.fate(but=["daemon", "hang"])
            future = self.client.submit(model, fate, token)
            self.expect("resident", token, future, FATES[fate][1], partial(gave, name + token))

    def command(self, tokens):
        for token in tokens:
            status = self.rng.choices([0, 3], [9, 1])[0]
            future = self.client.submit(gpulease.command(f"echo {token}; exit {status}"))
            error = gpulease.CommandFailedError if status else None
            self.expect("command", token, future, error, lambda result, token=token: result.stdout == f"{token}\n")

    def mapped(self, tokens):
        while self.chores:  # Those that it has yet to cancel could hold every GPU.
            time.sleep(0.02)
            self.catch_up()
        results = gpulease.map(partial(tasks.act, "work"), tokens, client=self.client, progress=False)
        assert all(itertools.starmap(gave, zip(tokens, results, strict=True))), f"map of {tokens} gave {results}"
        self.kinds["mapped"] += len(tokens)
        self.endings["result"] += len(tokens)

    def group(self, tokens):
        def is_right(results):
            gpus = {gpu for _, (*_, gpus) in results for gpu in gpus}
            ranks = [number for number, result in results if gave(token, result)]
            return ranks == list(range(size)) and len(gpus) == size

        token, size, fate = tokens[0], self.rng.choice([2, 4]), self.fate(but=["daemon", "hang"])
        retries = 20 if fate == "work" else 0  # A lost worker fails a group.
        future = gpulease.run_group(self.client, tasks.rank, fate, token, size=size, visible="own", retries=retries)
        error = FATES[fate][1] if fate in ("work", "cancel") else gpulease.GroupFailedError
        self.expect("group", token, future, error, is_right)

    def preempted(self, tokens):
        """It can only end by giving way to an urgent task, or by losing its worker or GPU."""

        def push_it_aside():
            if future.done() or marker.exists():
                urgent.append(self.client.submit(gpulease.task(tasks.act, pin=pin), "work", token, priority=1))
            return bool(urgent)

        def is_right(result):
            marker.unlink(missing_ok=True)
            return gave(token, result, pin=gpu) and all(gave(token, each.result(PATIENCE), pin=gpu) for each in urgent)

        token, gpu, urgent = tokens[0], self.rng.randrange(GPUS), []
        marker, pin = self.folder / token, self.uuids[gpu]
        future = self.client.submit(gpulease.task(tasks.give_way, pin=pin, preemptible=True), token, marker)
        self.chores.append(push_it_aside)
        self.expect("pre-empted", token, future, None, is_right)
