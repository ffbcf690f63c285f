"""Nothing runs without its lease, takes a GPU on a guess, or hangs in silence."""

import functools

import dask
import dask.array as da
import distributed
import joblib
import pytest
import work
from conftest import until_warned

import gpulease
from gpulease import command, task
from gpulease._dask.private.finder import Finder


def test_work_that_an_ordinary_task_hands_to_dask_is_leased(shared, gate):
    hold = task(lambda n: work.hold(gate, n))

    def fan_out():
        return work.visible(), dask.compute(*[dask.delayed(hold)(n) for n in range(4)])

    def helper(function):
        with distributed.worker_client() as client:
            return client.submit(function, "handed").result()

    future = shared.submit(fan_out)
    gate.expect_count(4)
    gate.open()
    seen, gpus = future.result()
    assert (seen, sorted(gpus)) == ([], [[0], [1], [2], [3]])
    assert len(shared.submit(lambda: helper(hold)).result()) == 1
    assert shared.submit(lambda: (hold.__name__, work.visible())).result() == ("lambda", [])


def test_arguments_that_raise_when_they_are_searched(shared):
    for awkward in (work.LazyDict(a=1), work.LazyProxy()):
        arguments = [0, 1, 2, awkward, 4, 5]
        futures = shared.map(lambda _: len(work.open_gpus()), arguments, resources={"GPU": 1}, pure=False)
        assert shared.gather(futures) == [1] * 6


def test_a_task_that_cannot_be_read_fails_with_the_cause(shared, monkeypatch):
    monkeypatch.setattr(Finder, "find", lambda *_: 1 / 0)
    with pytest.raises(gpulease.GPULeaseError, match=r"could not tell what the task.*ZeroDivisionError"):
        shared.submit(work.open_gpus, resources={"GPU": 1}, pure=False).result(60)


@pytest.mark.parametrize("method", ["decide", "submit"])
def test_a_fault_of_the_broker_fails_the_waiting_tasks_and_is_told(shared, gate, method):
    running = shared.submit(task(work.hold), gate, "running")
    gate.expect("running")
    ledger = shared.cluster.scheduler.plugins["gpulease"].ledger
    with pytest.MonkeyPatch.context() as patch, pytest.warns(gpulease.GPULeaseWarning, match="of its own") as heard:
        patch.setattr(ledger, method, lambda *_: {}[method])
        with pytest.raises(gpulease.ClusterError, match=f"KeyError..{method}"):
            shared.submit(task(work.open_gpus), pure=False).result(60)
        until_warned(heard)
    gate.open()
    assert len(running.result()) == 1
    assert shared.submit(task(work.open_gpus, gpus=4), pure=False).result() == [0, 1, 2, 3]


def test_an_ordinary_task_can_wait_for_an_exclusive_one(shared):
    alone = task(work.open_gpus, exclusive=True)

    def parent():
        with distributed.worker_client() as client:
            return client.submit(alone, pure=False).result()

    assert len(shared.submit(parent).result(60)) == 1


def test_joblib_uses_all_gpus_whatever_the_threads(start_here, gate):
    def hold(n):
        gate.arrive(n)
        gate.expect_count(8)
        return gpulease.current_lease().gpus[0].index

    with joblib.parallel_config(backend="dask", client=start_here(simulate=8, threads=1)):
        gpus = joblib.Parallel(n_jobs=8)(joblib.delayed(task(hold, timeout=60))(n) for n in range(8))
    assert sorted(gpus) == list(range(8))


def test_mapping_command_itself_says_what_to_write(shared):
    for function in (command, functools.partial(command, gpus=2)):
        with pytest.raises(ValueError, match=r"client\.submit\(gpulease\.command\(line\)\) for line in"):
            shared.gather(shared.map(function, ["true", "false"]))


def test_actors_and_persisted_collections_are_refused_for_what_they_are(shared):
    actor = shared.submit(work.Gate, "/tmp", actor=True)
    with pytest.raises(gpulease.GPULeaseError, match="An actor cannot be an argument of a leased task"):
        shared.submit(task(id), actor).result()
    array = shared.persist(da.ones(4, chunks=2))
    with pytest.raises(gpulease.GPULeaseError, match="computes collections in its own process"):
        shared.submit(task(lambda: array.sum().compute())).result()
