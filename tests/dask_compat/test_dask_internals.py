"""One test for each assumption about Dask in `_dask`."""

import asyncio
import os
import signal
from importlib.metadata import requires
from types import SimpleNamespace

import dask
import distributed
import pytest
import work
from conftest import until_warned
from dask._task_spec import List, Task, TaskRef
from distributed.batched import BatchedSend
from packaging.requirements import Requirement
from packaging.version import Version
from work import wait_for

import gpulease
from gpulease import task
from gpulease._dask.private import streams
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.worker import call_of


def test_this_dask_is_an_end_of_the_supported_range():
    (wanted,) = (each for each in map(Requirement, requires("gpulease")) if each.name == "distributed")
    bounds = {each.operator: Version(each.version) for each in wanted.specifier}
    tested = Version(distributed.__version__)
    assert dask.__version__ in wanted.specifier
    if f"dask-{bounds['>=']}" in os.environ.get("PYTHONPATH", ""):  # make test-oldest
        assert tested == bounds[">="]
    else:  # The range ends with the month of the version that is tested.
        assert divmod(tested.major * 12 + tested.minor, 12) == (bounds["<"].major, bounds["<"].minor - 1)


def test_a_client_can_join_just_as_another_cancels(shared):
    class CancelsAtOnce(distributed.SchedulerPlugin):
        def add_client(self, scheduler, client):
            asyncio.get_running_loop().call_soon(scheduler.stimulus_cancel, ["any"], shared.id, False, "", "")

    scheduler = shared.cluster.scheduler
    scheduler.add_plugin(CancelsAtOnce(), name="cancels")
    try:
        with distributed.Client(shared.cluster, set_as_default=False) as joined:
            assert joined.submit(task(abs), -1).result() == 1
    finally:
        scheduler.remove_plugin("cancels")


def test_held_tasks_rest_in_no_worker_and_leased_ones_take_no_thread(shared, gate):
    futures = shared.map(task(gate.hold, gpus=4), "ab", workers=["nowhere"], allow_other_workers=True)
    gate.expect("a")
    scheduler = shared.cluster.scheduler
    running, held = (scheduler.tasks[future.key] for future in futures)
    assert (held.state, running in running.processing_on.long_running) == ("no-worker", True)
    assert running not in scheduler.extensions["stealing"].key_stealable
    states = shared.run(lambda dask_worker: (len(dask_worker.state.executing), len(dask_worker.state.long_running)))
    assert list(states.values()) == [(0, 1)]
    gate.open()
    shared.gather(futures)


def test_a_paused_worker_is_granted_nothing(shared):
    def set_status(name, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False
        dask_worker.status = distributed.Status[name]

    shared.run(set_status, "paused")
    wait_for(lambda: not shared.cluster.scheduler.running)
    with pytest.warns(gpulease.GPULeaseWarning, match="paused") as heard:
        future = shared.submit(task(abs), -4)
        until_warned(heard)
    shared.run(set_status, "running")
    assert future.result() == 4


def test_waiting_for_a_gpu_is_not_a_no_workers_timeout(start_here, gate):
    with dask.config.set({"distributed.scheduler.no-workers-timeout": "0.1s"}):
        client = start_here(simulate=1)
    futures = client.map(task(gate.hold), "ab")
    gate.expect("a")
    assert "NoValidWorker" in repr(client.submit(abs, 1, resources={"other": 1}).exception())
    gate.open()
    assert client.gather(futures) == [None, None]


def test_other_resources_are_counted_without_threads_or_idle_gpus(start_here, gate):
    client = start_here(simulate=2, threads=1, resources={"licence": 1})
    futures = [client.submit(gate.hold, "thread")]
    gate.expect("thread")
    futures += client.map(task(gate.hold), "ab", resources={"licence": 1})
    futures.append(client.submit(task(gate.hold), "c"))
    gate.expect("a", "c")
    assert "b" not in gate.arrived()
    gate.open()
    client.gather(futures)
    assert list(client.run(lambda dask_worker: dask_worker.state.available_resources).values()) == [{"licence": 1}]


def test_a_task_may_ask_to_be_rescheduled(shared, gate):
    def twice():
        gate.arrive(gpulease.current_lease().id)
        if len(gate.arrived()) < 2:
            raise distributed.Reschedule
        return os.getpid()

    assert shared.submit(task(twice)).result() and len(gate.arrived()) == 2


def test_only_plain_data_is_evaluated_outside_the_runner():
    plain = Task("key", work.square, List(TaskRef("x"), 2), y=3)
    assert call_of(plain, {"x": 1}) == (work.square, ([1, 2],), {"y": 3})
    function, args, _ = call_of(Task("key", abs, Task(None, work.square, TaskRef("x"))), {"x": 3})
    assert isinstance(args[0], Task) and function(*args) == 9


def test_exclusive_waits_for_ordinary_tasks_and_keeps_all_others_out(shared, gate):
    def worker_has(key):
        return any(shared.run(lambda dask_worker: key in dask_worker.state.tasks).values())

    before = shared.submit(gate.hold, "before")
    gate.expect("before")
    alone = shared.submit(task(gate.hold, exclusive=True), "alone")
    wait_for(lambda: worker_has(alone.key))
    later = [shared.submit(gate.arrive, "cpu"), shared.submit(task(gate.arrive), "gpu")]
    wait_for(lambda: worker_has(later[0].key))
    assert gate.arrived() == {"before"}
    gate.open("before")
    gate.expect("alone")
    assert gate.arrived() == {"before", "alone"}
    gate.open()
    shared.gather([before, alone, *later])


def test_a_client_connects_though_something_is_announced_in_that_instant(shared, monkeypatch):
    scheduler, send = shared.cluster.scheduler, BatchedSend.send

    def send_and_announce(stream, *messages):
        send(stream, *messages)
        if messages[0]["op"] == "stream-start":
            scheduler.plugins["gpulease"].membership.announce("A GPU has failed.")

    monkeypatch.setattr(BatchedSend, "send", send_and_announce)
    with (
        pytest.warns(gpulease.GPULeaseWarning) as heard,
        distributed.Client(shared.cluster, set_as_default=False) as client,
    ):
        assert client.submit(task(abs), -1).result() == 1
        until_warned(heard)


def test_all_four_streams_are_prompt(shared):
    shared.submit(task(abs), 0).result()
    scheduler = shared.cluster.scheduler
    ends = [shared.scheduler_comm, scheduler.client_comms[shared.id], *scheduler.stream_comms.values()]
    names = shared.run(lambda dask_worker: type(dask_worker.batched_stream).__name__)
    assert [*names.values(), *(type(each).__name__ for each in ends)] == ["_PromptSend"] * 4


def test_a_prompt_stream_pauses_only_while_many_messages_come():
    async def deadlines():
        written, stream = asyncio.Queue(), BatchedSend(interval="1h")

        async def write(batch, **_):
            written.put_nowait(batch)
            return 0

        streams.PromptStreams(Patches()).add(stream)
        stream.start(SimpleNamespace(write=write, closed=lambda: False))
        paused = []
        for size in (1, 8, 50):
            stream.send(*range(size))
            assert len(await written.get()) == size
            paused.append(stream.next_deadline is not None)
        return paused

    assert asyncio.run(deadlines()) == [False, False, True]


def test_many_futures_are_cancelled_in_linear_time(shared, gate, monkeypatch):
    scheduler, released = shared.cluster.scheduler, []
    futures = shared.map(task(gate.hold, gpus=4), range(2000))
    gate.expect("0")
    release = scheduler.client_releases_keys

    def count_and_release(keys, **options):
        released.append(len(keys))
        release(keys=keys, **options)

    monkeypatch.setattr(scheduler, "client_releases_keys", count_and_release)
    shared.cancel(futures)
    wait_for(lambda: not any(future.key in scheduler.tasks for future in futures))
    assert all(future.cancelled() for future in futures) and sum(released) <= 100 * len(futures)


def test_a_worker_that_restarts_is_not_closed_as_lost(start):
    client = start(simulate=1)
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "0s"}):
        (before,) = client.run(os.getpid).values()
        os.kill(before, signal.SIGKILL)
        assert client.submit(task(abs), -1).result() == 1
    (worker,) = client.cluster.workers.values()
    client.retire_workers(list(client.nthreads()), close_workers=True)
    wait_for(lambda: worker.has_exited)
    client.cluster.scale(1)
    client.wait_for_workers(1)
    assert client.submit(task(abs), -2).result() == 2


def test_a_lost_connection_is_logged_without_a_traceback_and_not_while_closing(script):
    source = """
import logging, sys, distributed.comm
from gpulease._dask.private.logs import shorten_lost_connections
logger = logging.getLogger("distributed")
logger.handlers[0].setStream(sys.stdout)
shorten_lost_connections(lambda: is_closing)
for is_closing in (False, True):
    for error in (distributed.comm.CommClosedError("hidden"), KeyError("shown")):
        logger.error("It failed", exc_info=error)"""
    output = script(source)
    assert (output.count("It failed"), "hidden" in output, "shown" in output) == (3, False, True)


def test_a_peer_that_leaves_during_the_tls_handshake_is_not_logged_but_a_wrong_one_is(script):
    source = """
import contextlib, os, socket, distributed, gpulease
from distributed.comm import get_address_host_port
os.dup2(1, 2)
with gpulease.LocalCluster(simulate=1) as cluster, distributed.Client(cluster) as client:
    ((worker, about),) = client.scheduler_info()["workers"].items()
    for address in (cluster.scheduler_address, worker, about["nanny"]):
        for greeting in (b"", b"GET / HTTP/1.1"):
            with socket.create_connection(get_address_host_port(address)) as peer:
                peer.sendall(greeting)
                with contextlib.suppress(OSError):  # The server may have reset the connection already.
                    peer.shutdown(socket.SHUT_WR)
                    peer.makefile("rb").read()
    client.run(int), client.run(int, nanny=True)  # Each has logged by now."""
    failures = [line for line in script(source).splitlines() if "TLS handshake failed" in line]
    assert ["HTTP_REQUEST" in line for line in failures] == [True] * 3, failures


@pytest.mark.parametrize("form", ["task", "group", "failure"])
def test_a_key_that_is_submitted_anew_during_its_grace_gives_the_new_result(shared, gate, form):
    def train(lr):
        if lr == 0.1:
            signal.signal(signal.SIGTERM, lambda *_: gate.arrive("told"))
            gate.hold("old")
            assert form != "failure"
        return lr

    def submit(lr):
        if form == "group":
            return gpulease.run_group(shared, train, lr, size=1, key=form, grace="1m")
        return shared.submit(task(train, grace="1m"), lr, key=form)

    old, scheduler = submit(0.1), shared.cluster.scheduler
    gate.expect("old")
    old.cancel()
    del old
    gate.expect("told")
    wait_for(lambda: form not in scheduler.tasks and form not in shared.futures)
    shared.submit(abs, 1, pure=False).result()  # Else Dask's late word of the cancelling could hit the new future.
    new = submit(0.5)
    wait_for(lambda: form in scheduler.tasks and scheduler.tasks[form].state in ("processing", "memory"))
    shared.submit(abs, 1, pure=False).result()  # By now the worker has the new call too.
    gate.open()
    assert new.result() == ([0.5] if form == "group" else 0.5)


def test_a_task_can_be_cancelled_and_submitted_again_at_once(shared, gate):
    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gate.hold(os.getpid())
        return os.getpid()

    first = shared.submit(task(stubborn, fresh=True), key="again")
    gate.expect_count(1)
    (old,) = gate.arrived()
    first.cancel()
    del first
    wait_for(lambda: "again" not in shared.cluster.scheduler.tasks and "again" not in shared.futures)
    shared.submit(abs, 1, pure=False).result()  # Else Dask's late word of the cancelling could hit the new future.
    second = shared.submit(task(stubborn, fresh=True), key="again")
    gate.expect_count(2)
    gate.open()
    assert second.result() != int(old)
