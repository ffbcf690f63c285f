"""Clusters that gpulease did not start, and the life cycle of those that it did."""

import asyncio
import os
import sys
from contextlib import contextmanager

import dask.array as da
import dask.config
import distributed
import pytest
import work
from work import wait_for

import gpulease
from gpulease import task


@contextmanager
def plain_cluster(**options):
    options |= {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def test_three_workers_share_two_gpus(driver, gate):
    driver.add(2)
    with plain_cluster(n_workers=2, resources={"GPU": 1}) as client:
        with pytest.raises(gpulease.NoLeaseError, match=r"gpulease\.attach"):
            client.submit(task(gate.arrive), "never").result()
        with pytest.raises(gpulease.GPULeaseError, match="3 GPUs asked for"):
            gpulease.attach(client, gpus=3)
        with dask.config.set({"gpulease.lock-file": "/no/such"}), pytest.raises(gpulease.GPULeaseError, match="lock"):
            gpulease.attach(client)
        gpulease.attach(client)
        gpulease.attach(client)
        client.cluster.scale(3)
        client.wait_for_workers(3)
        futures = [client.submit(task(work.open_gpus), workers=[n % 3], pure=False) for n in range(12)]
        futures += [client.submit(work.open_gpus, resources={"GPU": 1 + n % 2}, pure=False) for n in range(40)]
        assert all(client.gather(futures))
        assert list(client.run(work.visible).values()) == [[]] * 3

        leaving = client.who_has(futures[:1])[futures[0].key]
        client.retire_workers(list(leaving))
        assert all(client.gather(futures))
        assert client.submit(task(work.open_gpus, gpus=2)).result() == [0, 1]
    assert gate.arrived() == set()
    assert driver.double_bookings() == []


def test_workers_that_lack_the_package_or_have_opened_a_gpu_are_named(driver):
    def lose_the_package_or_open_a_gpu(dask_worker):
        if dask_worker.name == 0:
            sys.modules["gpulease"] = None
        else:
            __import__("ctypes").CDLL("libcuda.so.1").cuInit(0)

    driver.add(1)
    with plain_cluster(n_workers=2) as client:
        client.run(lose_the_package_or_open_a_gpu)
        with pytest.warns(gpulease.GPULeaseWarning) as heard:
            gpulease.attach(client)
        first, second = sorted(str(warning.message) for warning in heard)
        assert first.startswith("The worker 0 (") and f"has no gpulease. Install it for {sys.executable}" in first
        assert second.startswith("The worker 1 (") and "has already opened a GPU" in second
        assert client.submit(task(work.open_gpus)).result() == [0]


def test_workers_in_the_users_own_process_leave_its_environment_alone():
    async def main():
        options = {"processes": False, "n_workers": 2, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
        async with distributed.Client(asynchronous=True, protocol="tcp", **options) as client:
            await gpulease.attach(client, simulate=1)
            future = client.submit(task(lambda: os.environ["CUDA_VISIBLE_DEVICES"]))
            return await future, await gpulease.usage(future)

    before = dict(os.environ)
    mask, usage = asyncio.run(main())
    assert mask == "0" and usage.wall_time > 0 and dict(os.environ) == before


def test_restart(driver, start, gate):
    driver.add(1)
    client = start()
    gpulease.attach(client)  # Harmless here too
    futures = client.map(task(lambda name: work.hold(gate, name)), "ab")
    pid = gate.pid("a")
    client.restart()
    assert client.submit(task(work.open_gpus), 39).result() == [0]
    wait_for(lambda: all(future.cancelled() for future in futures))
    assert not work.is_alive(pid) and gate.arrived() == {"a"}


def test_without_a_cluster_dask_is_asked_to_name_the_type(gate):
    step = task(lambda block: gate.arrive("called") or block)
    with pytest.raises(ValueError, match="dtype= or meta="):
        da.ones(2).map_blocks(step)
    result = da.ones(2).map_blocks(step, dtype=float)
    assert gate.arrived() == set()
    assert result.compute(scheduler="sync").tolist() == [1, 1]


def test_tasks_from_before_attach_get_leases(driver, gate):
    driver.add(2)
    with plain_cluster(n_workers=1, resources={"GPU": 1}) as client:
        running = client.submit(gate.hold, "running")
        wait_for(lambda: any(ws.executing for ws in client.cluster.scheduler.workers.values()))
        futures = [client.submit(work.open_gpus, resources={"GPU": n}, pure=False) for n in (1, 1, 2)]
        futures += client.map(task(lambda _: work.open_gpus()), [*range(8), running])
        wait_for(lambda: len(client.cluster.scheduler.tasks) == 13)
        gpulease.attach(client)
        gate.open()
        assert [len(gpus) for gpus in client.gather(futures)] == [1, 1, 2, *[1] * 9]
    assert driver.double_bookings() == []


def test_a_plain_client_in_another_process_sends_its_state_too(script, tmp_path):
    (tmp_path / "settings.py").write_text("SIZE = 1\ndef size(): return SIZE")
    with plain_cluster(n_workers=1) as client:
        gpulease.attach(client, simulate=1)
        source = f"""import distributed, gpulease, settings
leased = gpulease.task(settings.size)
with distributed.Client({client.scheduler.address!r}) as client:
    for settings.SIZE in (2, 3):
        print(client.submit(leased, pure=False).result())"""
        assert script(source).split() == ["2", "3"]
