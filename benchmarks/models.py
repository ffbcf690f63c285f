"""Loaded models and back-pressure, under the stand-in driver. A load is a wait that takes most of a GPU's memory."""

import functools
import os
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

SUPPORT = str(Path(__file__).resolve().parents[1] / "tests/support")
sys.path.append(SUPPORT)

LOAD, CALL = 2, 0.05


@contextmanager
def cluster(gpus, threads=2):
    import standin
    from distributed import Client

    import gpulease

    folder = Path(f"driver-{time.time()}").resolve()
    folder.mkdir()
    driver = standin.Driver(folder / "gpus", standin.build(folder)).add(gpus)
    os.environ.update(driver.env, PYTHONPATH=os.pathsep.join([SUPPORT, os.environ["PYTHONPATH"]]))
    with gpulease.LocalCluster(threads=threads) as made, Client(made) as client:
        client.submit(gpulease.task(abs, gpus=0), 0).result()  # Its worker has started up.
        yield client


def load(name):
    import work

    work.open_gpus(30)
    time.sleep(LOAD)
    return name, os.getpid()


class Model:
    def __init__(self, name):
        self.copy = load(name)

    def __call__(self):
        time.sleep(CALL)
        return self.copy, time.monotonic()


cached = functools.cache(load)


def plain(name):
    copy = cached(name)
    time.sleep(CALL)
    return copy, time.monotonic()


def run(form, calls, gpus):
    """The seconds from the first submission to the last call's end, the loads, and the longest wait."""
    import gpulease

    make = (
        gpulease.resident(Model) if form == "residents" else lambda name: gpulease.task(functools.partial(plain, name))
    )
    tasks, futures = {name: make(name) for name, _ in calls}, []
    with cluster(gpus) as client:
        start = time.monotonic()
        for name, at in calls:
            time.sleep(max(0, start + at / 1000 - time.monotonic()))
            futures.append(client.submit(tasks[name], pure=False))
        results = client.gather(futures)
    assert [name for (name, _), _ in results] == [name for name, _ in calls]
    waits = [end - start - at / 1000 for (_, end), (_, at) in zip(results, calls, strict=True)]
    return max(end for _, end in results) - start, len({copy for copy, _ in results}), max(waits)


def loaded_models(_):
    from simulation import GPUS, lower_bound, three_works

    figures = {}
    for work, calls in three_works(random.randrange(1000)).items():
        for form in ("residents", "functions"):
            seconds, loads, wait = run(form, calls, GPUS)
            figures[f"{work}, as {form}: times the lower bound"] = 1000 * seconds / lower_bound(calls)
            figures[f"{work}, as {form}: loads"] = loads
            if work == "stream":
                figures[f"{work}, as {form}: times the stream's own length"] = 1000 * seconds / calls[-1][1]
                figures[f"{work}, as {form}: longest wait, s"] = wait
    return figures


def two_models_on_one_gpu(_):
    """Each has more work than fits in one turn."""
    figures, calls = {}, [(name, 0) for name in "AB" * 500]
    for form in ("residents", "functions"):
        seconds, loads, _ = run(form, calls, 1)
        figures[f"Two models on one GPU, as {form}: times the lower bound"] = seconds / (len(calls) * CALL + 2 * LOAD)
        figures[f"Two models on one GPU, as {form}: loads"] = loads
    return figures


def read(_):
    time.sleep(0.002)
    return time.monotonic(), bytes(10**5)


def infer(chunk):
    start = time.monotonic()
    time.sleep(CALL)
    return chunk[0], start, time.monotonic()


def feeding(_):
    """A chunk is counted from its reading until its GPU step has ended."""
    import dask

    import gpulease

    figures = {}
    with cluster(4, threads=2) as client:
        step = gpulease.task(infer)
        client.gather(client.map(step, [(n, b"") for n in range(16)]))
        for count in (300, 3000):
            spans = dask.compute(*(dask.delayed(step)(dask.delayed(read)(n)) for n in range(count)))
            changes, held, most = Counter(), 0, 0
            for made, _, end in spans:
                changes.update({made: 1, end: -1})
            for moment in sorted(changes):
                most = max(most, held := held + changes[moment])
            length = max(end for *_, end in spans) - min(start for _, start, _ in spans)
            figures[f"{count:,} chunks: most at once"] = most
            figures[f"{count:,} chunks: GPUs busy, %"] = 100 * sum(end - start for _, start, end in spans) / 4 / length
    return figures


def distinct_requests(_):
    import gpulease

    widths, seconds = random.Random(0).choices([1, 2, 3], k=2000), {}
    kinds = {
        "nothing": lambda n: {"timeout": 100, "gpu_memory": 10**9, "memory": 10**9},
        "timeout": lambda n: {"timeout": 100 + n},
        "gpu_memory": lambda n: {"gpu_memory": 10**9 + n * 10**6},
        "memory": lambda n: {"memory": 10**9 + n * 10**6},
    }
    with cluster(8) as client:
        for kind in ("nothing", *kinds):  # The first round only starts the processes.
            order = random.Random(0).sample(range(2000), 2000)
            tasks = [
                gpulease.task(abs, gpus=n, **kinds["nothing"](0) | kinds[kind](m))
                for n, m in zip(widths, order, strict=True)
            ]
            start = time.monotonic()
            client.gather([client.submit(task, 0, pure=False) for task in tasks])
            seconds[kind] = time.monotonic() - start
            time.sleep(1)  # For the results to be released
    equal = seconds.pop("nothing")
    return {"2,000 equal requests, s": equal} | {
        f"Each with its own {kind}, times that": s / equal for kind, s in seconds.items()
    }
