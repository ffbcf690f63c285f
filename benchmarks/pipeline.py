"""Read, infer, write over 3,000 chunks of 1 MB. Reading waits 10 ms, and the GPU's step 50 ms."""

import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy
from systems import memory_in_use, on_stand_in, started

CHUNKS, GPUS = 3000, 4


def read(number):
    time.sleep(0.01)
    return numpy.full(125_000, float(number))


def infer(chunk):
    start = time.monotonic()
    time.sleep(0.05)
    return numpy.array([chunk[0], start, time.monotonic()])


def write(result, folder):
    numpy.save(Path(folder, str(int(result[0]))), result)


def with_gpulease(folder):
    import dask

    import gpulease

    steps = dask.delayed(read), dask.delayed(gpulease.task(infer)), dask.delayed(write)
    with on_stand_in(GPUS):
        dask.compute(*(steps[2](steps[1](steps[0](n)), folder) for n in range(CHUNKS)))


def with_dask(folder):
    """Each worker has a second thread, to read while its GPU works."""
    import dask

    with started("dask-per-gpu", threads=2):
        chunks = [dask.delayed(read)(n) for n in range(CHUNKS)]
        with dask.annotate(resources={"GPU": 1}):
            results = [dask.delayed(infer)(chunk) for chunk in chunks]
        dask.compute(*(dask.delayed(write)(result, folder) for result in results), optimize_graph=False)


def with_ray_data(folder):
    """With the two cores that there are, and blocks of 5 or 50 chunks, it was slower."""
    import ray.data

    class Infer:
        def __call__(self, row):
            return {"result": infer(row["chunk"])}

    def write_row(row):
        write(row["result"], folder)
        return {"done": True}

    with started("ray", threads=4):
        ray.data.DataContext.get_current().enable_progress_bars = False
        chunks = ray.data.range(CHUNKS, override_num_blocks=CHUNKS // 25).map(lambda row: {"chunk": read(row["id"])})
        results = chunks.map(Infer, compute=ray.data.ActorPoolStrategy(size=GPUS), num_gpus=1, num_cpus=0)
        results.map(write_row).materialize()


@contextmanager
def sampled_memory():
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(2):
            samples.append(memory_in_use())

    threading.Thread(target=sample, daemon=True).start()
    yield samples
    done.set()


def pipeline(system):
    os.mkdir(folder := os.path.abspath("results"))
    with sampled_memory() as samples:
        {"gpulease": with_gpulease, "dask-per-gpu": with_dask, "ray-data": with_ray_data}[system](folder)
    _, starts, ends = numpy.array([numpy.load(f"{folder}/{n}.npy") for n in range(CHUNKS)]).T
    return {
        "Read, infer, write: GPUs busy, %": 100 * (ends - starts).sum() / GPUS / (ends.max() - starts.min()),
        "Read, infer, write: peak memory, MB": max(samples) / 10**6,
    }
