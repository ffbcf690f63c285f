"""Dask's client features inside a leased task."""

import logging
import sys
import time

import dask
import dask.array as da
import distributed
import pytest
import work
from distributed import Event, Lock, Queue, Variable, as_completed, get_client, wait, worker_client
from work import wait_for

import gpulease
from gpulease import task


def test_clients_and_what_they_coordinate_with(shared):
    def use(queue, variable, event, lock):
        with lock:
            queue.put(variable.get() + Variable("other").get())
            event.wait()
        distributed.secede()
        child = get_client().submit(task(work.open_gpus), pure=False).result()
        distributed.rejoin()
        with worker_client() as client:
            return work.open_gpus(), child, client.gather(client.map(abs, [-1, -2]))

    with shared.as_current():
        queue, variable, event, lock = Queue(), Variable(), Event(), Lock()
        variable.set(1)
        Variable("other").set(2)
        future = shared.submit(task(use), queue, variable, event, lock)
        assert queue.get(timeout=90) == 3 and not lock.acquire(timeout=0.01)
        event.set()
    own, childs, results = future.result()
    assert len({*own, *childs}) == 2 and results == [1, 2]


def test_collections_stay_under_the_lease_except_inside_worker_client(shared):
    def compute(persisted):
        def where():
            return len(dask.delayed(work.visible)().compute())

        before, _, after = where(), get_client(), where()
        with worker_client():
            return before, after, where(), persisted[0].sum().compute()

    persisted = shared.persist(da.ones(4, chunks=2))
    assert shared.submit(task(compute), [persisted]).result() == (1, 1, 0, 4)


def test_other_tasks_pay_nothing(shared):
    def look():
        return {"dask", "distributed"} & sys.modules.keys()

    assert shared.submit(task(look, fresh=True)).result() == set()


def test_print_warn_and_logging_reach_the_client(start, caplog):
    def talk():
        distributed.print("x" * 200_000, 1)
        distributed.warn("careful")

    def log():
        logging.getLogger("training").warning("loss %d", 3, extra={"where": object()})
        return "distributed" in sys.modules

    client = start(simulate=1)
    with pytest.warns(UserWarning, match="careful") as heard:
        client.submit(task(talk)).result()
        wait_for(lambda: len(heard))
    assert [event["args"] for _, event in client.get_events("print")] == [("x" * 200_000, "1")]
    client.forward_logging("training")
    assert client.submit(task(log, fresh=True)).result() is False
    wait_for(lambda: "loss 3" in caplog.messages)


def test_call_stack_even_of_code_that_holds_the_gil(shared, gate):
    spinning, waiting = (
        shared.submit(task(each), gate, each.__name__) for each in (work.spin_holding_the_gil, work.hold)
    )
    gate.expect_count(2)
    wait_for(lambda: "sum(range(10**15))" in str(shared.call_stack(spinning)))
    (stacks,) = shared.call_stack(waiting).values()
    assert list(stacks) == [waiting.key] and stacks[waiting.key][0].endswith("in hold\n\tgate.hold(name)\n")
    gate.open()
    assert len(waiting.result()) == 1


def test_call_stack_does_no_harm_to_code_that_is_all_calls(shared, gate):
    def recurse():
        def fibonacci(n):
            return sum(map(fibonacci, (n - each for each in (1, 2)))) if n > 1 else 1

        gate.arrive("busy")
        while not (gate.folder / "open").exists():
            fibonacci(15)

    future = shared.submit(task(recurse))
    gate.expect("busy")
    assert all("in recurse" in str(shared.call_stack(future)) for _ in range(100))
    gate.open()
    assert future.result() is None


WAYS_TO_WAIT = {
    "result": lambda client, child: client.submit(child, -1).result(),
    "gather": lambda client, child: client.gather([client.submit(abs, client.submit(child, -1))]),
    "wait": lambda client, child: wait(client.map(child, [-1, -2])),
    "as_completed": lambda client, child: list(as_completed([client.submit(child, -1)])),
    "map": lambda client, child: gpulease.map(child, [-1]),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_a_task_that_holds_what_it_waits_for_fails_with_that_reason(shared, way):
    parent = task(lambda how: how(get_client(), task(abs)), gpus=4)
    with pytest.raises(gpulease.DeadlockError, match=r"it waits for abs-.*, which asks for 1 GPU\. All that could"):
        shared.submit(parent, WAYS_TO_WAIT[way], retries=1).result()


def test_of_several_that_wait_only_one_fails(shared, gate):
    def parent(name):
        gate.arrive(name)
        gate.expect_count(2)
        return get_client().submit(task(abs), -name).result()

    parents = shared.map(task(parent, gpus=2), [1, 2])
    assert sorted(type(each.exception()).__name__ for each in parents) == ["DeadlockError", "NoneType"]


def test_waits_that_can_end_are_left_alone(shared, gate):
    def patient():
        child = get_client().submit(task(abs, gpus=2), -1)
        gate.arrive("patient")
        return child.result()

    def with_a_timeout():
        child = get_client().submit(task(abs, gpus=4), -2)
        with pytest.raises(TimeoutError):
            child.result(timeout=3)
        get_client().submit(time.sleep, 2).result()

    busy = shared.submit(task(work.hold, gpus=2), gate, "busy")
    gate.expect("busy")
    waiting = shared.submit(task(patient))
    gate.expect("patient")
    shared.submit(task(with_a_timeout)).result()
    gate.open()
    assert waiting.result() == 1 and busy.result()


@pytest.mark.slow
def test_a_wait_at_an_event_for_its_own_child_is_warned_of_and_then_ended(start):
    def parent():
        child = get_client().submit(task(lambda: Event("done").set()))
        return Event("done").wait(), child.key

    client = start(simulate=1)
    with pytest.warns(gpulease.GPULeaseWarning, match="wait for ever"), pytest.raises(gpulease.DeadlockError):
        client.submit(task(parent)).result()
