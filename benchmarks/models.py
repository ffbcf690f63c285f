"""Calls of several models on four GPUs. A load waits 2 s and takes most of a GPU's memory; a call waits 50 ms."""

import functools
import itertools
import os
import threading
import time
from collections import Counter, deque

from simulation import CALL_MS, GPUS, LOAD_MS, lower_bound, model_works
from systems import on_stand_in, started

LOAD, CALL = LOAD_MS / 1000, CALL_MS / 1000


def arriving(calls, start):
    for name, at in calls:
        time.sleep(max(0, start + at / 1000 - time.monotonic()))
        yield name


# gpulease gets the calls as they come.


def load(name):
    import work

    work.open_gpus(30)
    time.sleep(LOAD)
    return name, os.getpid()


def infer(copy):
    time.sleep(CALL)
    return copy, time.monotonic()


class Model:
    def __init__(self, name):
        self.copy = load(name)

    def __call__(self):
        return infer(self.copy)


cached = functools.cache(load)


def plain(name):
    return infer(cached(name))


def with_gpulease(calls, *, as_residents):
    import gpulease

    make = gpulease.resident(Model) if as_residents else lambda name: gpulease.task(functools.partial(plain, name))
    tasks = {name: make(name) for name in dict(calls)}
    with on_stand_in(GPUS) as client:
        start = time.monotonic()
        return start, client.gather([client.submit(tasks[name], pure=False) for name in arriving(calls, start)])


# A peer has a process for each GPU, already started, and its user chooses one for each call.


class Swapper:
    copy = None, 0

    def call(self, name):
        if self.copy[0] != name:
            time.sleep(LOAD)
            self.copy = name, time.monotonic()
        return infer(self.copy)


def call_on_worker(name):
    from distributed import get_worker

    return vars(get_worker()).setdefault("swapper", Swapper()).call(name)


def process_for_each_gpu(peer, system):
    """For each, a function that submits a call to it."""
    if peer == "dask-per-gpu":
        turns = itertools.count()

        def submit(name, worker):  # With no priority, a worker takes the latest first.
            return system.client.submit(call_on_worker, name, workers=worker, priority=-next(turns), pure=False)

        return [functools.partial(submit, worker=worker) for worker in system.client.nthreads()]
    import ray

    return [ray.remote(num_gpus=1, num_cpus=0)(Swapper).remote().call.remote for _ in range(GPUS)]


def in_pools(calls, start, gpus, gather):
    """Each model keeps its GPUs. The spare ones go to the models with the most calls."""
    counts = Counter(name for name, _ in calls)
    pools = {name: deque([gpus.pop()]) for name in counts}
    while gpus:
        pools[max(counts, key=lambda name: counts[name] / len(pools[name]))].append(gpus.pop())
    futures = []
    for name in arriving(calls, start):
        pools[name].rotate()
        futures.append(pools[name][0](name))
    return gather(futures)


def cut(names, seconds):
    """Into runs that each take a GPU no longer than that."""
    runs, left = [], 0
    for name in names:
        left -= CALL + LOAD * bool(runs and runs[-1][-1] != name)
        if left < 0:
            runs.append([])
            left = seconds - LOAD - CALL
        runs[-1].append(name)
    return runs


def sorted_by_hand(calls, start, gpus, gather):
    """All calls are known, and so are the times of a load and a call. Each GPU gets one run of the sorted list."""
    names, seconds = sorted(name for name, _ in calls), len(calls) * CALL / GPUS
    while len(runs := cut(names, seconds)) > GPUS:
        seconds += CALL
    turns = sorted((turn, gpu, name) for gpu, run in enumerate(runs) for turn, name in enumerate(run))
    return gather([gpus[gpu](name) for _, gpu, name in turns])


def sorted_as_they_come(calls, start, gpus, gather):
    """A GPU keeps its model while calls of it wait. Then it takes one that no GPU has, or that is a load behind."""
    waiting, loaded, results, news = Counter(), dict.fromkeys(gpus), [], threading.Condition()

    def choose(gpu):
        copies = Counter(loaded.values())
        worthwhile = [name for name in +waiting if waiting[name] * CALL > LOAD * copies[name]]
        if waiting[loaded[gpu]]:
            return loaded[gpu]
        return max(worthwhile, key=lambda name: waiting[name] / (copies[name] + 1), default=None)

    def feed(gpu):
        sent = deque()
        while True:
            with news:
                news.wait_for(lambda: sent or choose(gpu))
                name = choose(gpu)
                if name and (name == loaded[gpu] or not sent):
                    waiting[name] -= 1
                    loaded[gpu] = name
                    sent.append(gpu(name))
                    if len(sent) < 2:  # The second hides the way there and back.
                        continue
            results.extend(gather([sent.popleft()]))

    for gpu in gpus:
        threading.Thread(target=feed, args=[gpu], daemon=True).start()
    for name in arriving(calls, start):
        with news:
            waiting[name] += 1
            news.notify_all()
    while len(results) < len(calls):
        time.sleep(0.1)
    return results


def with_peer(peer, calls, way):
    with started(peer, threads=1 if peer == "dask-per-gpu" else None) as system:
        gpus = process_for_each_gpu(peer, system)
        system.gather([gpu(None) for gpu in gpus])
        start = time.monotonic()
        return start, way(calls, start, gpus, system.gather)


def measure(work, system):
    calls = model_works(int(os.environ["BENCHMARK_ROUND"]))[work]
    if system.startswith("gpulease"):
        start, results = with_gpulease(calls, as_residents=system == "gpulease")
    elif system == "ray-pools":
        start, results = with_peer("ray", calls, in_pools)
    else:
        start, results = with_peer(system, calls, sorted_as_they_come if calls[-1][1] else sorted_by_hand)
    assert Counter(name for (name, _), _ in results) == Counter(name for name, _ in calls)
    seconds = max(end for _, end in results) - start
    return {
        f"{work}: useful GPU time, %": 100 * len(calls) * CALL / GPUS / seconds,
        f"{work}: times the lower bound": 1000 * seconds / lower_bound(calls),
        f"{work}: loads": len({copy for copy, _ in results}),
    }


def three_models(system):
    return measure("3 models", system)


def six_models(system):
    return measure("6 models", system)


def stream(system):
    return measure("stream", system)


def changing_mix(system):
    return measure("changing mix", system)
