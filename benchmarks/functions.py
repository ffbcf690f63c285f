"""Python functions that sleep or do nothing, so that the scheduler's own costs show."""

import os
import random
import statistics
import sys
import time
from subprocess import check_call

from systems import GB, memory_in_use, started, timed


def nothing(value):
    return value


def nap(seconds):
    import time

    start = time.monotonic()
    time.sleep(seconds)
    return start, time.monotonic()


def small_tasks(name):
    with started(name) as system:
        no_op, sleeper = system.wrap(nothing), system.wrap(nap)
        system.gather(system.map(sleeper, [0.05] * 8))
        spans = system.gather(system.map(sleeper, [0.05] * 400))
        busy = sum(end - start for start, end in spans) / 4 / (max(end for _, end in spans) - min(spans)[0])
        rate = 3000 / timed(lambda: system.gather(system.map(no_op, range(3000))))
        time.sleep(1)  # For the results above to be released
        trips = [timed(lambda: system.gather([system.submit(no_op, 0)])) for _ in range(200)]
    return {
        "GPU idle on 50 ms tasks, %": 100 * (1 - busy),
        "No-op GPU tasks/s": rate,
        "Round trip, ms": 1000 * statistics.median(trips),
    }


def map_of_two(name):
    """A whole program, from the start of its Python to its exit."""
    program = "import gpulease; assert gpulease.map(abs, [-1, -2], simulate=2, progress=False) == [1, 2]"
    if name != "gpulease":
        program = f"import systems\nwith systems.started({name!r}) as ray:\n"
        program += "    assert ray.gather(ray.map(ray.wrap(lambda x: abs(x)), [-1, -2])) == [1, 2]"
    return {"A map of two items, start and end included, s": timed(lambda: check_call([sys.executable, "-c", program]))}


def mapped(name):
    """No-op calls, on a cluster that has run some already. Each map finds its size of batch anew."""

    def each_of(values):
        return [nothing(value) for value in values]

    def in_batches(values):
        batches = [list(values[start : start + 256]) for start in range(0, len(values), 256)]
        return [value for batch in system.gather(system.map(batched, batches)) for value in batch]

    def rate(run, count):
        assert run(range(3000)) == list(range(3000))
        return count / timed(lambda: run(range(count)))

    with started(name) as system:
        if name == "gpulease":
            import gpulease

            ways = {"gpulease.map": lambda values: gpulease.map(nothing, values)}
        else:
            single, batched = system.wrap(nothing), system.wrap(each_of)
            ways = {"Single calls": lambda values: system.gather(system.map(single, values))}
            ways["Batches of 256, made by hand"] = in_batches
        return {f"{way}, 30,000 calls, per s": rate(run, 30_000) for way, run in ways.items()}


def fresh_torch(name):
    def imports_torch(_):
        import torch

        return int(torch.ones(1))

    count = 200 if name == "gpulease" else 24
    with started(name) as system:
        wrapped = system.wrap(imports_torch, fresh=True)
        return {
            "Fresh tasks that import torch/s": count / timed(lambda: system.gather(system.map(wrapped, range(count))))
        }


def mix(name):
    """Shares by memory, and 1, 2 and 4 whole GPUs, on four cards of 80 GB and four of 40."""
    rng, sizes = random.Random(int(os.environ["BENCHMARK_ROUND"])), (80,) * 4 + (40,) * 4
    kinds = rng.choices([(0, 10), (0, 20), (1, 0), (2, 0), (4, 0)], [25, 20, 35, 15, 5], k=1000)
    lengths = [rng.uniform(0.05, 0.45) for _ in kinds]
    with started(name, sizes, threads=32 if name == "dask" else None) as system:
        if name == "gpulease":
            options = {kind: {"gpus": kind[0]} if kind[0] else {"gpu_memory": kind[1] * GB} for kind in kinds}
        else:  # The peers know no sizes, so a share must be a fraction that is safe on the smaller card.
            options = {kind: {"gpus": kind[0] or kind[1] / 40} for kind in kinds}
        wrapped = {kind: system.wrap(nap, **each) for kind, each in options.items()}
        system.gather(system.map(system.wrap(nap, gpus=1), [0.2] * 8))
        start = time.monotonic()
        spans = system.gather([system.submit(wrapped[k], t) for k, t in zip(kinds, lengths, strict=True)])
        total = max(end for _, end in spans) - start
    # No schedule beats all shares packed perfectly on the large cards, with no GPU ever idle.
    bound = sum(length * (gpus or memory / 80) for (gpus, memory), length in zip(kinds, lengths, strict=True)) / 8
    return {"Mix of 1,000 tasks, times the lower bound": total / bound}


def endurance(name):
    """400,000 tasks in submissions of 50. The bounded histories are full after the first half."""
    figures = {}
    with started(name) as system:
        no_op = system.wrap(nothing)
        for done in range(50, 400_001, 50):
            system.gather(system.map(no_op, range(50)))
            if done % 100_000 == 0:
                figures[f"Memory after {done:,} tasks, MB"] = memory_in_use() / 10**6
    return figures


def long_queue(name):
    def wait_for_file(path):
        while not os.path.exists(path):
            time.sleep(0.05)

    def tasks_known():
        if name == "dask":  # It sends them all to its worker.
            return max(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())
        return len(client.cluster.scheduler.tasks)

    with started(name) as system:
        client, futures = system.client, [system.submit(system.wrap(wait_for_file, gpus=4), "gate")]
        time.sleep(1)
        futures += system.map(system.wrap(nothing), range(100_000))
        while tasks_known() < len(futures):
            time.sleep(0.5)
        client.nthreads()  # Answered once the scheduler has taken the tasks in
        memory = memory_in_use()
        open("gate", "w").close()
    return {"Memory with 100,000 tasks queued, MB": memory / 10**6}
