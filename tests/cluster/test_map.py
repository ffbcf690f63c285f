"""`gpulease.map`."""

import functools
import itertools
import os
import signal
import time
from pathlib import Path

import distributed
import numpy
import pytest
import work
from work import wait_for

import gpulease
from gpulease import task

QUICK = 3000  # Calls, so that the last ones surely travel in batches


def assert_nothing_is_left(client):
    wait_for(lambda: not (status := gpulease.status(client))["running"] and not status["waiting"])


@pytest.mark.oldest
def test_functions_tasks_residents_and_commands(shared, tmp_path):
    def run(function, *iterables, **options):
        return gpulease.map(function, *iterables, client=shared, **options)

    def count(*_):
        return len(work.visible())

    async def later(x):
        return -x

    wide, model = task(count, gpus=2), work.Model(tmp_path)
    assert run(pow, [2, 3, 4], itertools.repeat(2)) == [4, 9, 16] and run(abs, []) == [] and run(later, [1]) == [-1]
    assert run(count, "ab") == [1, 1] and run(wide, "a") == [2] and run(wide, "a", gpus=3) == [3]
    assert run(lambda x: wide(x), "a") == [2] and run(functools.partial(wide, 0), "a", timeout=60) == [2]
    assert run(model, range(500)) == list(range(10, 510)) and len(work.loads(tmp_path)) <= 8
    assert run(model.run, [lambda: os.environ["A"]], env={"A": 1}) == ["m:1"]
    assert [each.stdout for each in run(gpulease.command, ["echo a", "echo b"], gpus=0)] == ["a\n", "b\n"]
    assert run(len, [shared.scatter(b"abc"), "a", [shared.submit(abs, -1)] * 2]) == [3, 1, 2]
    assert run(lambda each: each(), [wide], timeout=60) == [2]


def test_short_calls_share_leases_and_nothing_else(shared):
    def items():
        same, nested = numpy.zeros(1), []
        for number in range(QUICK):
            same[0] = number
            yield same, nested

    def call(item, out=numpy.zeros(1)):  # noqa: B008
        item[1].append(0)
        out[:] = item[0] + len(item[1])
        return out, gpulease.current_lease().id

    results = gpulease.map(call, items(), client=shared)
    assert [out[0] for out, _ in results] == list(range(1, QUICK + 1))
    assert len({lease for _, lease in results}) < QUICK / 4


@pytest.mark.parametrize("options", [{"fresh": True}, {"retries": 1}, {"memory": "1GB"}, {"grow_on_oom": True}])
def test_options_about_one_calls_process_or_tries_keep_calls_apart(shared, options):
    assert len(set(gpulease.map(lambda _: gpulease.current_lease().id, range(100), client=shared, **options))) == 100


@pytest.mark.parametrize(
    ("fate", "kind"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: (each for each in "ab"), gpulease.TransferError),
        (work.segfault, gpulease.TaskCrashedError),
        (lambda: exit(3), gpulease.TaskCrashedError),
        (lambda: time.sleep(200), gpulease.TaskTimeoutError),
    ],
)
def test_a_failure_in_a_batch_is_that_calls_own_and_cancels_the_rest(shared, fate, kind):
    with pytest.raises(kind) as caught:
        gpulease.map(lambda x: fate() if x == QUICK else x, itertools.count(), client=shared, timeout=2)
    assert caught.value.__notes__ == [f"gpulease.map: this was the call of lambda for item {QUICK}, counted from 0."]
    assert_nothing_is_left(shared)


def test_long_calls_after_short_ones_run_side_by_side_and_once(shared, gate, tmp_path):
    def call(x):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(f"{x}\n")
        if QUICK <= x < QUICK + 4:
            gate.arrive(x)
            gate.expect_count(4)
        return x

    everything = list(range(QUICK + 100))
    assert gpulease.map(call, everything, client=shared) == everything
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == everything


@pytest.mark.slow
def test_a_call_in_a_batch_that_is_preempted_knows_of_its_earlier_try(start, gate):
    client = start({"least-run": 0}, simulate=1)

    def call(x):
        if x == QUICK and not gpulease.current_lease().restarts:
            gate.hold("long")
        return gpulease.current_lease().restarts

    urgent = client.submit(task(abs), client.submit(lambda: gate.pid("long")), priority=1)
    restarts = gpulease.map(call, range(QUICK + 50), client=client, preemptible=True)
    assert urgent.result() and restarts[QUICK] == 1 and len(restarts) == QUICK + 50


def test_only_so_many_are_in_flight_and_an_interrupt_cancels_them(shared, gate, request):
    taken = []

    def items():
        for number in itertools.count():
            taken.append(number)
            yield number

    def interrupt(pid):
        gate.expect_count(4)
        os.kill(pid, signal.SIGINT)

    request.addfinalizer(functools.partial(signal.signal, 2, signal.signal(2, signal.default_int_handler)))
    interrupting = shared.submit(interrupt, os.getpid())
    with pytest.raises(KeyboardInterrupt):
        gpulease.map(gate.hold, items(), client=shared)
    assert_nothing_is_left(shared)
    assert interrupting.result() is None and len(taken) <= 72 and len(gate.arrived()) == 4


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((abs,), {}, "takes a function and its items"),
        (([1], abs), {}, "takes a function, not"),
        ((work.Model, [1]), {}, r"Write Model\(\.\.\.\)"),
        ((abs, [1]), {"gpu": 1}, "Did you mean gpus"),
        ((abs, [1]), {"client": "here"}, "takes a distributed.Client"),
    ],
)
def test_mistakes_are_named_before_a_cluster_starts(arguments, options, message):
    with pytest.raises(gpulease.InputError, match=message):
        gpulease.map(*arguments, **options)


def test_which_cluster_it_uses(shared):
    assert "map" not in gpulease.__all__
    with shared.as_current(), pytest.warns(gpulease.GPULeaseWarning, match="simulate=2 has no effect"):
        assert gpulease.map(lambda _: len(work.open_gpus()), [0], simulate=2) == [1]
    with pytest.raises(gpulease.UnsatisfiableRequestError):
        gpulease.map(abs, [0], client=shared, gpus=5)
    with pytest.raises(gpulease.TransferError, match="Item 1 cannot be pickled"):
        gpulease.map(id, [0, (each for each in "ab")], client=shared)
    plain = distributed.Client(processes=False, dashboard_address="127.0.0.1:0", set_as_default=False)
    with plain, pytest.raises(gpulease.ClusterError, match="attach"):
        gpulease.map(abs, [0], client=plain)


def test_a_direct_call_beside_a_client_warns_once(shared, tmp_path, recwarn):
    @task
    def train():
        return os.getpid()

    @gpulease.resident
    class Model:
        def __call__(self):
            return Path.cwd()

    for _ in range(2):
        assert train() == train.options(gpus=2)() == os.getpid() and Model()() and task(abs, gpus=0)(-1)
    said = [(str(each.message).split()[0], each.filename) for each in recwarn if "no lease" in str(each.message)]
    assert said == [("train", __file__), ("Model()", __file__)]


@pytest.mark.oldest
def test_what_cancel_all_has_ended_can_be_submitted_again(shared, gate):
    old = shared.map(task(gate.hold), range(5))
    gate.expect_count(4)
    assert gpulease.cancel_all(shared) == 5 and all(each.cancelled() for each in old)
    new = shared.map(task(gate.hold), range(5))
    del old
    gate.open()
    assert shared.gather(new) == [None] * 5
