"""Back-pressure: CPU steps that feed GPU steps stay only a little ahead of them."""

import operator

import dask
import dask.array as da
import pytest
import work
from work import wait_for

import gpulease
from gpulease import task

THREADS, GPUS, CHUNKS = 2, 2, 60
WINDOW = 2 * (THREADS + GPUS)


@pytest.fixture
def client(start_here):
    return start_here(simulate=GPUS, threads=THREADS)


def steps(gate):
    def read(number):
        gate.arrive(f"read-{number}")
        return number

    def infer(chunk, *_):
        gate.hold("infer")
        return chunk

    return read, task(infer)


def reads_once_still(client, gate):
    """When the GPUs are taken, and Dask has nothing else under way."""

    def is_still(dask_scheduler):
        leases = dask_scheduler.plugins["gpulease"].table.leases
        running = [ts for ts in dask_scheduler.tasks.values() if ts.state in ("processing", "queued")]
        return bool(leases) and len(running) == len(leases)

    gate.expect("infer")
    wait_for(lambda: client.run_on_scheduler(is_still))
    return len(gate.arrived()) - 1


def with_delayed(read, infer):
    return dask.delayed(sum)([dask.delayed(infer)(dask.delayed(abs)(dask.delayed(read)(n))) for n in range(CHUNKS)])


def from_one_source(read, infer):
    source = dask.delayed(list)(range(CHUNKS))
    return dask.delayed(sum)([dask.delayed(infer)(dask.delayed(read)(source[n])) for n in range(CHUNKS)])


def with_arrays(read, infer):
    chunks = da.arange(CHUNKS, chunks=1).map_blocks(lambda block: block * 0 + read(block[0]), meta=da.arange(1)._meta)
    return (2 * chunks - chunks.map_blocks(infer, dtype=int)).sum()


def in_a_chain(read, infer):
    total = 0
    for n in range(CHUNKS):
        total = dask.delayed(task(lambda a, b: infer(a + b)))(total, dask.delayed(read)(n))
    return total


@pytest.mark.parametrize("graph", [with_delayed, from_one_source, with_arrays, in_a_chain])
def test_few_chunks_wait_for_the_gpus(client, gate, graph):
    future = client.compute(graph(*steps(gate)))
    assert 1 <= reads_once_still(client, gate) <= WINDOW
    gate.open()
    assert future.result() == sum(range(CHUNKS))


def test_futures_that_were_dropped_are_held_back_too(client, gate, tmp_path):
    (read, infer), threads = steps(gate), work.Gate(tmp_path / "threads")
    busy = client.map(threads.hold, range(2 * THREADS), priority=1)
    futures = client.map(infer, client.map(read, range(CHUNKS)))
    wait_for(lambda: len(client.cluster.scheduler.plugins["gpulease"].dask.graph.held) >= CHUNKS - WINDOW)
    threads.open()
    assert reads_once_still(client, gate) <= WINDOW
    gate.open()
    assert client.gather([*futures, *busy])[:CHUNKS] == list(range(CHUNKS))


def test_what_needs_no_gpu_is_never_held_back(client, gate):
    read, infer = steps(gate)
    chunks = [dask.delayed(read)(n) for n in range(CHUNKS)]
    inferred = client.compute([dask.delayed(infer)(each) for each in chunks])
    assert reads_once_still(client, gate) == WINDOW
    held = next(iter(client.cluster.scheduler.plugins["gpulease"].dask.graph.held))
    assert "held back" in client.sync(client.scheduler.gpulease_explain, name=held)["verdict"]
    assert client.compute(next(each for each in chunks if each.key == held)).result() in range(CHUNKS)
    assert client.compute(dask.delayed(sum)(chunks)).result() == sum(range(CHUNKS))
    gate.open()
    assert client.gather(inferred) == list(range(CHUNKS))


def test_tasks_that_wait_for_something_slow_keep_no_others_from_being_fed(client, gate):
    slow, add = dask.delayed(gate.hold)("slow"), dask.delayed(task(lambda chunk, _: chunk))
    stuck = client.compute([add(dask.delayed(abs)(n), slow) for n in range(CHUNKS)])
    assert client.compute(add(dask.delayed(operator.neg)(1), None)).result() == -1
    gate.open()
    assert client.gather(stuck) == list(range(CHUNKS))


def test_a_higher_priority_is_fed_at_once(client, gate):
    read, infer = steps(gate)
    future = client.compute(with_delayed(read, infer))
    reads_once_still(client, gate)
    urgent = client.compute(dask.delayed(infer)(dask.delayed(read)(-1)), priority=1)
    gate.expect("read--1")
    gate.open()
    assert client.gather([future, urgent]) == [sum(range(CHUNKS)), -1]


def test_failures_and_cancelling_leave_nothing_held(client, gate):
    read, infer = steps(gate)
    invert = dask.delayed(lambda n: 1 // (n % 2))
    futures = client.compute([dask.delayed(infer)(invert(dask.delayed(read)(n))) for n in range(CHUNKS)])
    gate.expect("infer")
    client.cancel(futures[20:40])
    gate.open()
    kept = futures[:20] + futures[40:]
    assert [type(each.exception()) for each in kept] == [ZeroDivisionError, type(None)] * 20
    feeder = client.cluster.scheduler.plugins["gpulease"]._feeder
    wait_for(lambda: not (feeder._held or feeder._closed or feeder._blocking or feeder._window_of or feeder._windows))


def test_a_resident_that_is_fed_still_gets_all_gpus(client):
    @gpulease.resident
    class Slow:
        def __init__(self):
            work.time.sleep(0.5)

        def __call__(self, _):
            work.time.sleep(0.05)
            return gpulease.current_lease().gpus[0].index

    calls = [dask.delayed(Slow())(dask.delayed(abs)(n)) for n in range(100)]
    assert set(client.gather(client.compute(calls))) == {0, 1}
