"""The supervisor and its monitor, with real processes and the stand-in driver, and no Dask."""

import asyncio
import functools
import inspect
import itertools
import os
import pickle
import signal
import sys
from contextlib import asynccontextmanager

import numpy
import pytest
import work
from standin import GB

from gpulease._host.child import pickling, wire
from gpulease._host.child.state.packing import pack_received_function
from gpulease._host.devices.discovery import discover
from gpulease._host.supervisor.attempt import Attempt, AttemptState
from gpulease._host.supervisor.process import Surroundings, Templates
from gpulease._host.supervisor.runner import KeptRunner
from gpulease._host.supervisor.supervisor import Supervisor
from gpulease._model.lease import Lease, StopReason
from gpulease._model.messages import ConditionChanged, Granted, Launch, Order
from gpulease._model.options import parse_request
from gpulease._model.request import ModelSpec
from gpulease._model.settings import Settings


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    run.__signature__ = inspect.signature(test)
    return run


async def until(condition):
    await asyncio.to_thread(work.wait_for, condition)


class Bench:
    def __init__(self, settings):
        self.inventory, self.conditions, self._ids = discover(settings), {}, itertools.count(1)
        self.supervisor = Supervisor(self.inventory, settings, os.environ, print, self._hear, Surroundings("test", 600))

    def _hear(self, message):
        if isinstance(message, ConditionChanged):
            index = next(gpu.index for gpu in self.inventory.gpus if gpu.uuid == message.uuid)
            self.conditions[index] = message.condition

    def start(self, function, *args, gpu=0, booking=None, **options):
        number, gpus, packed = next(self._ids), (self.inventory.gpus[gpu],), pack_received_function(function)
        request, function_id, copy = parse_request(options), str(hash(packed)), hash((packed, gpu))
        grant = Granted(
            number,
            number,
            booking or number,
            [gpus[0].uuid],
            10_000,
            0,
            request,
            function_id,
            ModelSpec(function_id),
            copy,
        )
        attempt = Attempt(grant, Lease(number, gpus), "The task")
        return attempt, asyncio.create_task(self.supervisor.run(attempt, packed, [pickle.dumps((args, {}))]))

    async def run(self, function, *args, **options):
        return await self.start(function, *args, **options)[1]

    async def result(self, function, *args, **options):
        return wire.load((await self.run(function, *args, **options)).buffers)


@asynccontextmanager
async def bench(**settings):
    made = Bench(Settings(**{"grace": 0.3, "poll_interval": 0.05} | settings))
    await made.supervisor.start()
    try:
        yield made
    finally:
        await made.supervisor.close()


@pytest.mark.parametrize("reason", [StopReason.CANCELLED, StopReason.WORKER_CLOSING])
@in_a_loop
async def test_an_attempt_goes_through_its_states_and_keeps_its_reason(driver, gate, reason):
    driver.add(1)
    async with bench() as worker:
        first, running = worker.start(work.hold, gate, "first", booking=1)
        await until(gate.arrived)
        second, waiting = worker.start(work.hold, gate, "second", booking=1)
        await asyncio.sleep(0)
        assert (first.state, second.state) == (AttemptState.RUNNING, AttemptState.WAITING)
        worker.supervisor.recall(first)
        assert ((await waiting).stop, first.stop) == (StopReason.RECALLED, None)  # It had waited too long.
        worker.supervisor.stop(first, reason)
        outcome = await running
        assert (outcome.stop, outcome.failed, first.state) == (reason, False, AttemptState.ENDED)
        assert gate.arrived() == {"first"} and not work.is_alive(gate.pid("first"))


@pytest.mark.parametrize("size", [10, 10**6])
@in_a_loop
async def test_the_next_call_lies_ready_for_the_runner_whatever_its_size(driver, gate, size):
    def hold_and_count(data):
        gate.hold("a")
        return os.getpid(), sum(data), len(os.listdir("/proc/self/fd"))

    driver.add(1)
    async with bench() as worker:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("gpulease._host.supervisor.supervisor._BOOKING_PATIENCE", 600)
            _, first = worker.start(hold_and_count, b"", booking=1)
            await until(gate.arrived)
            attempt, second = worker.start(hold_and_count, b"\1" * size, booking=1)
            await until(lambda: attempt.posted_to)
        gate.open()
        pid, _, descriptors = wire.load((await first).buffers)
        assert wire.load((await second).buffers) == (pid, size, descriptors)


@in_a_loop
async def test_ram_is_blamed_only_if_the_kernel_has_killed_for_it(driver, tmp_path):
    driver.add(1)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/vmstat").write_text("oom_kill 7\n")

    def die(kills):
        (tmp_path / "proc/vmstat").write_text(f"oom_kill {kills}\n")
        os.kill(os.getpid(), signal.SIGKILL)

    async with bench(system_root=str(tmp_path)) as worker:
        assert ["RAM" in str((await worker.run(die, kills)).error) for kills in (7, 8)] == [False, True]


@in_a_loop
async def test_fresh_and_long_idle_processes(driver):
    driver.add(1)
    async with bench(idle_timeout=0.3) as worker:
        assert len({await worker.result(os.getpid, fresh=True) for _ in range(30)}) == 30
        assert await worker.result(work.open_gpus, 1) == [0]
        await until(lambda: not driver.holders())


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda driver: driver.xid(0, 79), "Xid 79 (fallen off the bus)"),
        (lambda driver: driver.event(0, 2), "double-bit ECC error"),
        (lambda driver: driver.set(0, lost=1), "the driver has lost it"),
    ],
)
@in_a_loop
async def test_a_failing_gpu_is_reported_and_its_task_stopped_without_blame(driver, gate, harm, fault):
    driver.add(2)
    async with bench() as worker:
        _, running = worker.start(work.hold, gate, "victim")
        await until(gate.arrived)
        harm(driver)
        outcome = await running
        assert (outcome.stop, outcome.failed, worker.conditions[0].fault) == (StopReason.GPU_FAULT, False, fault)
        assert (await worker.run(abs, 1)).stop is StopReason.GPU_TAKEN
        assert await worker.result(work.open_gpus, gpu=1) == [1]


@in_a_loop
async def test_a_task_that_meets_the_fault_first_is_not_blamed_and_its_own_errors_harm_no_gpu(driver):
    def fail(xid):
        work.open_gpus()
        driver.xid(0, xid)
        raise RuntimeError("CUDA error: unspecified launch failure")

    driver.add(1)
    async with bench(poll_interval=3600) as worker:
        for xid in (13, 31, 43, 45, 68, 109):
            assert "launch failure" in (await worker.run(fail, xid)).account
        outcome = await worker.run(fail, 48)
        assert (outcome.stop, outcome.failed) == (StopReason.GPU_FAULT, False)
        assert worker.conditions[0].fault.startswith("Xid 48")


@pytest.mark.parametrize(("utilisation", "is_work"), [(90, True), (0, False)])
@in_a_loop
async def test_a_small_outside_process_is_work_only_if_it_computes(driver, outsider, utilisation, is_work):
    driver.add(1).set(0, utilisation=utilisation)
    outsider(0, 0)
    async with bench() as worker:
        assert worker.conditions[0].outside_work == is_work
        assert ((await worker.run(abs, 1)).stop is StopReason.GPU_TAKEN) == is_work


@in_a_loop
async def test_in_a_container_a_tasks_gpu_memory_is_unknown(driver, gate):
    driver.add(1, pid_offset=5_000_000)
    async with bench() as worker:
        _, running = worker.start(work.hold, gate, "a", 1)
        await until(lambda: any((each.used or 0) > GB for each in worker.supervisor.monitor.readings.values()))
        gate.open()
        assert (await running).usage.peak_gpu_memory is None


def test_a_process_that_its_keeper_has_not_yet_named_may_hold_gpu_memory():
    async def ask_at_once():
        with open(os.devnull) as lock:
            templates = Templates(os.environ, lock.fileno(), Surroundings("test"))
        launch = Launch({}, sys.path, "/", grace=0, silence=600, label=b"")
        runner = KeptRunner(templates.plain(), launch, frozenset(["GPU-0"]))
        answer = runner.may_hold_gpu_memory()
        runner.end(Order.KILL)
        await runner.gone
        runner.close()
        await templates.close(wait=True)
        return answer

    assert asyncio.run(ask_at_once())


def test_a_parcel_is_used_in_place_but_arguments_that_are_kept_hold_only_one():
    def opened(number):
        buffers = pickling.dump([b"small", numpy.full(wire.LARGE + 1, number, "u1"), numpy.ones(wire.LARGE)])[0]
        with wire.make_parcel("head", buffers) as parcel:
            head, buffers = wire._open_parcel(os.dup(parcel.fileno()))
        return head, *wire.load(buffers)

    before = len(os.listdir("/proc/self/fd"))
    kept = [opened(number) for number in range(5)]
    assert len(os.listdir("/proc/self/fd")) == before + 1
    for number, (head, small, first, second) in enumerate(kept):
        first += 1
        assert (head, small, set(first), set(second)) == ("head", b"small", {number + 1}, {1})
        assert second.flags.aligned
