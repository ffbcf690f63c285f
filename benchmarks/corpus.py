"""`imap` over a corpus: how busy it keeps the GPUs, its memory, and how quickly it resumes."""

import os
import time

import numpy
from pipeline import CHUNKS, GPUS, read, sampled_memory, write
from systems import memory_in_use, on_stand_in, started, timed

BATCH = int(os.environ.get("BENCHMARK_BATCH", 8))


class Infer:
    def __call__(self, chunks):
        start = time.monotonic()
        time.sleep(0.05 * len(chunks))
        end = time.monotonic()
        return [numpy.array([chunk[0], start, end, len(chunks)]) for chunk in chunks]


def with_gpulease(folder):
    import gpulease

    with on_stand_in(GPUS):
        infer = gpulease.resident(Infer)()
        for result in gpulease.imap(infer, range(CHUNKS), prepare=read, batch_size=BATCH, resume="stored"):
            write(result, folder)


def with_ray_data(folder):
    """It stores nothing from which it could resume."""
    import ray.data

    class InferBatch(Infer):
        def __call__(self, batch):
            return {"result": super().__call__(batch["chunk"])}

    with started("ray", threads=4):
        ray.data.DataContext.get_current().enable_progress_bars = False
        chunks = ray.data.range(CHUNKS, override_num_blocks=CHUNKS // 24).map(lambda row: {"chunk": read(row["id"])})
        pool = ray.data.ActorPoolStrategy(size=GPUS)
        for row in chunks.map_batches(InferBatch, batch_size=BATCH, compute=pool, num_gpus=1, num_cpus=0).iter_rows():
            write(row["result"], folder)


def corpus(system):
    os.mkdir(folder := os.path.abspath("results"))
    with sampled_memory() as samples:
        {"gpulease": with_gpulease, "ray-data": with_ray_data}[system](folder)
    _, starts, ends, sizes = numpy.array([numpy.load(f"{folder}/{n}.npy") for n in range(CHUNKS)]).T
    busy = ((ends - starts) / sizes).sum()
    return {
        "In batches, resumable: GPUs busy, %": 100 * busy / GPUS / (ends.max() - starts.min()),
        "In batches, resumable: peak memory, MB": max(samples) / 10**6,
    }


def peak_with_slow_consumer(count):
    """Results have 10 kB. The consumer takes 0.5 ms for each, which is several times what a call takes."""
    import gpulease

    peak = 0
    with on_stand_in(GPUS):
        results = gpulease.imap(lambda n: os.urandom(10_000), range(count), resume=f"stored-{count}")
        for number, _ in enumerate(results, 1):
            time.sleep(0.0005)
            if number % 1000 == 0:
                peak = max(peak, memory_in_use())
    return peak / 10**6


def slow_consumer_of_10_000(system):
    return {"Peak memory with a slow consumer of 10,000 items, MB": peak_with_slow_consumer(10_000)}


def slow_consumer_of_100_000(system):
    return {"Peak memory with a slow consumer of 100,000 items, MB": peak_with_slow_consumer(100_000)}


def resuming(system):
    import gpulease

    def run(**options):
        return timed(lambda: gpulease.map(abs, range(10**6), **options))

    with started("gpulease"):
        return {
            "A million empty calls, s": run(),
            "The same, stored, s": run(resume="stored"),
            "The same, resumed, s": run(resume="stored"),
        }
