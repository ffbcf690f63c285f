"""gpulease and its peers behind one interface, each set up as its own documentation advises."""

import logging
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

GB = 10**9
FOUR_GPUS = (16,) * 4


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def memory_in_use():
    """By this process and all that it has started. Pages that they share count once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


class Dask:
    def __init__(self, client):
        self.client = client

    def wrap(self, function, gpus=1):
        return function, {"resources": {"GPU": gpus}}

    def submit(self, wrapped, argument):
        return self.client.submit(wrapped[0], argument, pure=False, **wrapped[1])

    def map(self, wrapped, arguments):
        return self.client.map(wrapped[0], arguments, pure=False, **wrapped[1])

    def gather(self, futures):
        return self.client.gather(futures)


class GPULease(Dask):
    def wrap(self, function, **options):
        import gpulease

        return gpulease.task(function, **options), {}


class Ray:
    def __init__(self, **options):
        self.options = options

    def wrap(self, function, gpus=1, fresh=False, **options):
        import ray

        return ray.remote(num_gpus=gpus, num_cpus=0, **self.options, **options)(function)

    def submit(self, wrapped, argument):
        return wrapped.remote(argument)

    def map(self, wrapped, arguments):
        return [self.submit(wrapped, argument) for argument in arguments]

    def gather(self, futures):
        import ray

        return ray.get(futures)


class Parsl(Ray):
    def wrap(self, function):
        import parsl

        return parsl.python_app(function)

    def submit(self, wrapped, argument):
        return wrapped(argument)

    def gather(self, futures):
        return [future.result() for future in futures]


@contextmanager
def on_stand_in(gpus):
    """A client of gpulease, under the tests' stand-in driver. Unlike simulated GPUs, its GPUs have memory to fill."""
    import standin
    from distributed import Client

    import gpulease

    os.environ.update(standin.Driver(Path.cwd() / "gpus", standin.build(Path.cwd())).add(gpus).env)
    with gpulease.LocalCluster(threads=2, dashboard_address=None) as cluster, Client(cluster) as client:
        client.submit(gpulease.task(abs, gpus=0), 0).result()  # Its worker has started up.
        yield client


@contextmanager
def started(name, sizes=FOUR_GPUS, threads=None):
    """`sizes` are those of the pretend GPUs, in GB."""
    if name == "gpulease":
        from distributed import Client

        import gpulease

        spec = ",".join(f"1xCard{size}:{size}GB" for size in sizes)
        with gpulease.LocalCluster(simulate=spec, dashboard_address=None) as cluster, Client(cluster) as client:
            yield GPULease(client)
    elif name.startswith("dask"):
        from distributed import Client, LocalCluster

        # A worker for each GPU, or one for all with a thread for each. Both count GPUs as a resource.
        workers = len(sizes) if name == "dask-per-gpu" else 1
        options = {"threads_per_worker": threads or len(sizes), "resources": {"GPU": len(sizes) // workers}}
        cluster = LocalCluster(n_workers=workers, dashboard_address=None, silence_logs=logging.ERROR, **options)
        with cluster, Client(cluster) as client:
            yield Dask(client)
    elif name.startswith("ray"):
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": folder}
            ray.init(num_gpus=len(sizes), num_cpus=threads, **local)
            try:
                yield Ray(max_calls=0) if name == "ray-warm" else Ray()
            finally:
                ray.shutdown()
    else:
        import parsl

        executor = parsl.HighThroughputExecutor(
            address="127.0.0.1", available_accelerators=len(sizes), cores_per_worker=0.1, encrypted=False
        )
        with parsl.load(parsl.Config([executor], usage_tracking=0, initialize_logging=False)):
            yield Parsl()
