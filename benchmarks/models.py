"""Calls of several models on four GPUs. A load waits 2 s and takes most of a GPU's memory; a call waits 50 ms."""

import functools
import itertools
import os
import threading
import time
from collections import Counter, defaultdict, deque

from model_works import CALL_MS, GPUS, LOAD_MS, calls_of, even, lower_bound, next_model, pools_for, sorted_runs
from systems import on_stand_in, started

LOAD, CALL = LOAD_MS / 1000, CALL_MS / 1000


def arriving(calls, start):
    for call in calls:
        time.sleep(max(0, start + call.at / 1000 - time.monotonic()))
        yield call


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
    tasks = {name: make(name) for name in {call.name for call in calls}}
    with on_stand_in(GPUS) as client:
        start = time.monotonic()
        return start, client.gather([client.submit(tasks[call.name], pure=False) for call in arriving(calls, start)])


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
    """Each model keeps its GPUs."""
    pools = pools_for(calls)
    futures = []
    for call in arriving(calls, start):
        pools[call.name].rotate()
        futures.append(gpus[pools[call.name][0]](call.name))
    return gather(futures)


def sorted_by_hand(calls, start, gpus, gather):
    """All calls are known, and so are the times of a load and a call. Each GPU gets one run of the sorted list."""
    turns = sorted((turn, gpu, call) for gpu, run in enumerate(sorted_runs(calls)) for turn, call in enumerate(run))
    return gather([gpus[gpu](call.name) for _, gpu, call in turns])


def sorted_as_they_come(calls, start, gpus, gather):
    waiting, loaded, results, news = defaultdict(deque), [None] * GPUS, [], threading.Condition()

    def feed(gpu):
        sent = deque()
        while True:
            with news:
                news.wait_for(lambda: sent or next_model(waiting, loaded, gpu))
                name = next_model(waiting, loaded, gpu)
                if name and (name == loaded[gpu] or not sent):
                    waiting[name].popleft()
                    loaded[gpu] = name
                    sent.append(gpus[gpu](name))
                    if len(sent) < 2:  # The second hides the way there and back.
                        continue
            results.extend(gather([sent.popleft()]))

    for gpu in range(GPUS):
        threading.Thread(target=feed, args=[gpu], daemon=True).start()
    for call in arriving(calls, start):
        with news:
            waiting[call.name].append(call)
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
    calls = calls_of(work, int(os.environ["BENCHMARK_ROUND"]), even())
    if system.startswith("gpulease"):
        start, results = with_gpulease(calls, as_residents=system == "gpulease")
    elif system == "ray-pools":
        start, results = with_peer("ray", calls, in_pools)
    else:
        start, results = with_peer(system, calls, sorted_as_they_come if calls[-1].at else sorted_by_hand)
    assert Counter(name for (name, _), _ in results) == Counter(call.name for call in calls)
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
