"""Seeded chaos on the stand-in driver: `python tests/support/chaos.py --tasks 10000`."""

import argparse
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import CancelledError
from pathlib import Path

import dask
import psutil
import standin
import work
from distributed import Client

import gpulease

BATCH, PATIENCE = 100, 120
# How often each happens, and the errors that it may end with
FATES = {
    "work": (80, ()),
    "raise": (4, (ZeroDivisionError,)),
    "hang": (2, (gpulease.TaskTimeoutError,)),
    "segfault": (3, (gpulease.TaskCrashedError,)),
    "exit": (2, (gpulease.TaskCrashedError,)),
    "daemon": (2, ()),
    "daemon and segfault": (1, (gpulease.TaskCrashedError,)),
    "cancel": (6, (CancelledError,)),
}


def await_result(client, future, doomed):
    """Later tasks that run until they are cancelled may have passed it, and taken the GPUs."""
    give_up = time.monotonic() + PATIENCE
    while time.monotonic() < give_up:
        try:
            return future.result(timeout=1)
        except TimeoutError as error:
            if isinstance(error, gpulease.TaskTimeoutError):
                raise
        running = set().union(*client.processing().values())
        client.cancel([each for each in doomed if each.key in running])
    raise AssertionError(f"{future.key} has not ended")


def run_batch(client, rng, count, harm):
    fates = rng.choices(list(FATES), [weight for weight, _ in FATES.values()], k=count)
    futures = []
    for fate in fates:
        action = gpulease.task(work.act, gpus=rng.choice([1, 1, 1, 2, 3]), fresh="daemon" in fate)
        futures.append(client.submit(action.options(timeout=0.3) if fate == "hang" else action, fate, pure=False))
    harm_at, endings = rng.randrange(count), Counter()
    doomed = [future for fate, future in zip(fates, futures, strict=True) if fate == "cancel"]
    for position, (fate, future) in enumerate(zip(fates, futures, strict=True)):
        if position == harm_at:
            harm()
        for later in range(position, min(position + 4, count)):  # Some have started by now, some have not.
            if fates[later] == "cancel":
                futures[later].cancel()
        try:
            await_result(client, future, doomed)
            assert not FATES[fate][1], f"{fate} succeeded"
            endings["result"] += 1
        except FATES[fate][1] as error:
            endings["cancelled" if fate == "cancel" else type(error).__name__] += 1
        future.release()
    return endings


def run(tasks, seed, driver, scratch):
    """Returns how the futures ended, and what was done to the cluster. Raises if any promise was broken."""
    rng, endings, harms = random.Random(seed), Counter(), Counter()
    driver.add(8)
    healthy = list(range(8))
    batches = -(-tasks // BATCH)
    failures = set(rng.sample(range(batches), min(3, batches)))
    me = psutil.Process()
    config = {"gpulease.grace": 0.05, "distributed.scheduler.allowed-failures": 100, "temporary-directory": scratch}
    config["distributed.scheduler.validate"] = True
    processes = {child.pid for child in me.children(recursive=True)}

    def harm(batch):
        if batch in failures:
            gpu = healthy.pop(rng.randrange(len(healthy)))
            driver.xid(gpu, 79) if rng.random() < 0.5 else driver.set(gpu, lost=1)
            harms["GPUs failed"] += 1
        elif batch % 5 == 0 or not harms["workers killed"]:
            client.wait_for_workers(1)
            os.kill(*client.run(os.getpid).values(), signal.SIGKILL)
            harms["workers killed"] += 1

    def worker_descriptors():
        """Sockets to the scheduler come and go; those to runners, pipes and files must not pile up."""
        return max(client.run(lambda: psutil.Process().num_fds() - len(psutil.Process().net_connections())).values())

    with dask.config.set(config), warnings.catch_warnings():
        warnings.simplefilter("ignore", gpulease.GPULeaseWarning)
        with dask.config.set({"gpulease.idle-timeout": 1}):
            cluster = gpulease.LocalCluster(threads=1, dashboard_address=None, silence_logs=50)
        with cluster, Client(cluster, set_as_default=False) as client:
            descriptors = worker_descriptors()
            for batch in range(batches):
                endings += run_batch(client, rng, min(BATCH, tasks - batch * BATCH), lambda n=batch: harm(n))
            client.wait_for_workers(1)
            work.wait_for(lambda: not driver.holders())
            work.wait_for(lambda: worker_descriptors() <= descriptors)
            family = me.children(recursive=True)
    assert sum(endings.values()) == tasks
    assert driver.double_bookings() == [], driver.double_bookings()
    work.wait_for(lambda: not any(work.is_alive(each.pid) for each in family if each.pid not in processes))
    assert not [pid for pid in {record.pid for record in driver.records()} if is_ours(pid, driver)]
    assert driver.holders() == set()
    assert os.listdir(scratch) == []
    return dict(endings), dict(harms)


def is_ours(pid, driver):
    """Process ids are reused in a long run, so look at what the process is."""
    try:
        return psutil.Process(pid).environ().get("STANDIN_GPUS") == str(driver.folder)
    except psutil.Error:
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stand_in = standin.Driver(folder / "gpus", standin.build(folder))
        (folder / "scratch").mkdir()
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(stand_in.env, TMPDIR=str(folder / "scratch"))
        started = time.monotonic()
        print(*run(arguments.tasks, arguments.seed, stand_in, str(folder / "scratch")), sep="\n")
        print(f"{len(stand_in.records()):,} driver records, no double booking, nothing left")
        print(f"{time.monotonic() - started:.0f} s")
