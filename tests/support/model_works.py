"""Works that call several models on four GPUs, the least time that each can take, and simulated peers.

Each model takes a whole GPU. Times are milliseconds. None of the peers here is the real program.
"""

import functools
import heapq
import itertools
import math
import random
from collections import Counter, deque
from typing import NamedTuple

LOAD_MS, CALL_MS, CALLS, GPUS = 2000, 50, 1200, 4
LOADS_MS, CALLS_MS = (500, 2000, 20_000), (5, 50, 500)
WORKS = "3 models", "6 models", "stream", "changing mix"
WAY_MS = 3  # From whoever decides to a GPU that is idle
_NAMES = "ABCDEF"


class Call(NamedTuple):
    name: str  # Of its model
    at: int
    ms: int
    load: int


def even(load=LOAD_MS, ms=CALL_MS):
    """Return the time of a call and of a load, by model."""
    return dict.fromkeys(_NAMES, (ms, load))


def uneven(seed):
    """Return times in which the first three models, and the last three, have each load and each call once."""
    rng = random.Random(seed)
    calls = rng.sample(CALLS_MS, 3) + rng.sample(CALLS_MS, 3)
    loads = rng.sample(LOADS_MS, 3) + rng.sample(LOADS_MS, 3)
    return dict(zip(_NAMES, zip(calls, loads, strict=True), strict=True))


def calls_of(work, seed, times):
    """Return the work's calls. The last two works come at 70% of what the GPUs can do, and the others at once."""
    rng = random.Random(seed)
    halving = rng.choices(_NAMES, [32, 16, 8, 4, 2, 1], k=CALLS)
    gaps = [rng.expovariate(0.7 * GPUS) for _ in halving]
    shuffled = rng.sample("ABC" * (CALLS // 3), CALLS)
    changing = rng.choices("ABC", [4, 1, 1], k=CALLS // 2) + rng.choices("ABC", [1, 1, 4], k=CALLS // 2)
    names = dict(zip(WORKS, [shuffled, halving, halving, changing], strict=True))[work]
    mean_ms = sum(times[name][0] for name in names) / CALLS if work in WORKS[2:] else 0
    arrivals = itertools.accumulate(gap * mean_ms for gap in gaps)
    return [Call(name, round(at), *times[name]) for name, at in zip(names, arrivals, strict=True)]


def grid(work):
    """Yield the times of each cell in words, with its calls for each seed."""
    seeds = range(1 if work == "3 models" else 3)  # Its counts are the same for all.
    for load, ms in itertools.product(LOADS_MS, CALLS_MS):
        yield f"{load / 1000:g} s, {ms} ms", [calls_of(work, seed, even(load, ms)) for seed in seeds]
    yield "uneven", [calls_of(work, seed, uneven(seed)) for seed in range(6)]


# The lower bound


def lower_bound(calls):
    """Return a time that no schedule beats, even one that knows all calls and loads models before they come."""
    last_calls = {call.name: number for number, call in enumerate(calls)}
    starts = {*last_calls.values(), *range(0, len(calls), 100)}
    rests = [calls[start:] for start in starts if calls[start].at]
    from_then_on = [rest[0].at + _least_time(rest, are_loaded=True) for rest in rests]
    return max(_least_time(calls, are_loaded=False), *from_then_on, *(call.at + call.ms for call in calls))


def _least_time(calls, *, are_loaded):
    """Return the least time for calls that are all there. If models `are_loaded`, each GPU's first load is free.

    Any schedule falls into groups of models and GPUs, which are linked by who runs what. This tries all groupings.
    Linking a group takes a load for each model, and one for each GPU but the first. A further load would close a
    ring, round which work can be shifted at no cost until one link is gone.
    """
    works = frozenset((call.name, call.ms * count, call.load) for call, count in _counted(calls).items())

    @functools.cache
    def best(models, gpus):
        if not (models and gpus):
            return math.inf if models else 0
        first, *others = sorted(models)
        companions = (each for size in range(len(models)) for each in itertools.combinations(others, size))
        groups = [frozenset([first, *each]) for each in companions]
        return min(max(of_group(each, n), best(models - each, gpus - n)) for each in groups for n in range(1, gpus + 1))

    @functools.cache
    def of_group(models, gpus):
        loads = sorted(load for _, _, load in models)
        work = sum(work for _, work, _ in models)
        if are_loaded:
            certain = loads[:-gpus]
            return (work + sum(certain) + (len(models) - 1 - len(certain)) * loads[0]) / gpus

        def with_further(copies):
            spread = (work + sum(loads) + sum(load for _, _, load in copies)) / gpus
            return max(spread, *(each[2] + each[1] / (1 + copies.count(each)) for each in models))

        return min(map(with_further, itertools.combinations_with_replacement(models, gpus - 1)))

    return best(works, GPUS)


def _counted(calls):
    return Counter(call._replace(at=0) for call in calls)


# What the peers decide, here and in the benchmark with real ones


def pools_for(calls):
    """Return each model's GPUs. The spare ones go to the models with the most work."""
    works = {call.name: call.ms * count for call, count in _counted(calls).items()}
    pools = {name: deque([gpu]) for gpu, name in enumerate(works)}
    for gpu in range(len(pools), GPUS):
        pools[max(works, key=lambda name: works[name] / len(pools[name]))].append(gpu)
    return pools


def sorted_runs(calls):
    """Return a run of the sorted calls for each GPU, cut by one who knows how long a load and a call take."""
    calls = sorted(calls)

    def cut(most):
        runs, left = [], 0
        for call in calls:
            left -= call.ms + call.load * bool(runs and runs[-1][-1].name != call.name)
            if left < 0:
                runs.append([])
                left = most - call.load - call.ms
            runs[-1].append(call)
        return runs

    low, high = max(call.load + call.ms for call in calls), sum(call.load + call.ms for call in calls)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if len(cut(middle)) > GPUS else (low, middle)
    return cut(low)


def next_model(waiting, loaded, gpu):
    """A GPU keeps its model while calls of it wait. Then it takes one that no GPU has, or that is a load behind."""
    if waiting.get(loaded[gpu]):
        return loaded[gpu]
    copies = Counter(loaded)
    works = {name: len(calls) * calls[0].ms for name, calls in waiting.items() if calls}
    worthwhile = [name for name, work in works.items() if work > waiting[name][0].load * copies[name]]
    return max(worthwhile, key=lambda name: works[name] / (copies[name] + 1), default=None)


# Simulated peers. Each returns when its last call ends.


class _Gpus:
    """A process on each GPU, which holds one model and runs what it is sent in order."""

    def __init__(self, calls):
        self.loaded = [None] * GPUS  # Once it has run all that it was sent
        self.free_at = [0] * GPUS
        self._ends = [deque() for _ in range(GPUS)]
        self._moments = [call.at for call in calls]
        self._coming = deque(calls)

    def send(self, gpu, call, now):
        load = call.load * (self.loaded[gpu] != call.name)
        self.free_at[gpu] = max(self.free_at[gpu], now + WAY_MS) + load + call.ms
        self.loaded[gpu] = call.name
        self._ends[gpu].append(self.free_at[gpu])
        self.wake_at(self.free_at[gpu])

    def in_flight(self, gpu):
        return len(self._ends[gpu])

    def wake_at(self, moment):
        heapq.heappush(self._moments, moment)

    def moments(self):
        """Yield each time at which something happens, with the calls that arrive then."""
        while self._moments:
            now = heapq.heappop(self._moments)
            for ends in self._ends:
                while ends and ends[0] <= now:
                    ends.popleft()
            arrived = []
            while self._coming and self._coming[0].at <= now:
                arrived.append(self._coming.popleft())
            yield now, arrived


def sorted_peer(calls):
    """The schedule that benchmarks/models.py writes for Ray."""
    gpus = _Gpus(calls)
    if not calls[-1].at:
        for gpu, run in enumerate(sorted_runs(calls)):
            for call in run:
                gpus.send(gpu, call, 0)
        return max(gpus.free_at)
    waiting = {call.name: deque() for call in calls}
    for now, arrived in gpus.moments():
        for call in arrived:
            waiting[call.name].append(call)
        for depth, gpu in itertools.product((0, 1), range(GPUS)):  # The second hides the way there and back.
            name = next_model(waiting, gpus.loaded, gpu) if gpus.in_flight(gpu) == depth else None
            if name and (name == gpus.loaded[gpu] or not depth):
                gpus.send(gpu, waiting[name].popleft(), now)
    assert not any(waiting.values())
    return max(gpus.free_at)


def unsorted_peer(calls):
    """Ray's pool for each model where those fit, and else Ray Serve's multiplexing."""
    if len({call.name for call in calls}) > GPUS:
        return _multiplexed(calls)
    gpus, pools = _Gpus(calls), pools_for(calls)
    for call in calls:
        pools[call.name].rotate()
        gpus.send(pools[call.name][0], call, call.at)
    return max(gpus.free_at)


def _multiplexed(calls):
    """With Serve's defaults: five calls in flight on a replica, and the oldest eight being routed.

    A call goes to a replica with its model. If there is none, or none has had room for 1 s, it goes to any: the
    least busy, and of those the least recently used. The real router gives up sooner, and so loads more often.
    """
    gpus, waiting, routing = _Gpus(calls), deque(), []

    def route(call, since, now):
        with_room = [gpu for gpu in range(GPUS) if gpus.in_flight(gpu) < 5]
        chosen = [gpu for gpu in with_room if gpus.loaded[gpu] == call.name]
        if not chosen and (call.name not in gpus.loaded or now - since >= 1000):
            chosen = with_room
        if chosen:
            gpus.send(min(chosen, key=lambda gpu: (gpus.in_flight(gpu), gpus.free_at[gpu])), call, now)
        return bool(chosen)

    for now, arrived in gpus.moments():
        waiting += arrived
        routing = [each for each in routing if not route(*each, now)]
        while waiting and len(routing) < 2 * GPUS:
            call = waiting.popleft()
            if not route(call, now, now):
                routing.append((call, now))
                gpus.wake_at(now + 1000)
    assert not (waiting or routing)
    return max(gpus.free_at)
