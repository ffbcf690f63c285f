"""`gpulease.imap`, and the options `errors`, `batch_size` and `prepare`."""

import functools
import gc
import itertools
import os
import signal
import threading
import time
from collections import Counter, namedtuple

import numpy
import pytest
import work
from work import wait_for

import gpulease
from gpulease._host.child.batch import Batch

QUICK = 2000  # Calls, so that the last ones surely travel in batches
FATES = {
    "exception": (lambda: 1 / 0, ZeroDivisionError),
    "cuda error": (lambda: exec("raise RuntimeError('CUDA error: device-side assert triggered')"), RuntimeError),
    "no pickle": (lambda: (each for each in "ab"), gpulease.TransferError),
    "crash": (work.segfault, gpulease.TaskCrashedError),
    "timeout": (lambda: time.sleep(200), gpulease.TaskTimeoutError),
}


def is_idle(client):
    status = gpulease.status(client)
    return not status["running"] and not status["waiting"]


def note(path, value):
    with open(path, "a") as file:
        file.write(f"{value}\n")


def noted(path):
    return Counter(map(int, path.read_text().split()))


def failures(results):
    return {index: (type(each), each.item_index) for index, each in enumerate(results) if isinstance(each, Exception)}


@pytest.mark.oldest
def test_results_come_in_order_or_as_calls_end(shared, gate):
    def call(x):
        if x == 0:
            gate.hold("first")
        return -x

    unordered = gpulease.imap(call, range(5), ordered=False, client=shared)
    assert sorted(itertools.islice(unordered, 4)) == [(x, -x) for x in range(1, 5)]
    gate.open()
    assert list(unordered) == [(0, 0)]
    assert list(gpulease.imap(pow, range(QUICK), itertools.repeat(2), client=shared)) == [x**2 for x in range(QUICK)]
    assert list(gpulease.imap(abs, [])) == []


@pytest.mark.parametrize("options", [{}, {"ordered": False}, {"batch_size": 2, "prepare": abs}])
def test_it_reads_only_a_bounded_way_ahead_of_its_consumer(shared, options, monkeypatch):
    def large(x):
        return [bytes(10**5)] * len(x) if "batch_size" in options else bytes(10**5)

    monkeypatch.setattr("gpulease._dask.maps.cluster._MOST_CALLS", 2)
    monkeypatch.setattr("gpulease._dask.maps.cluster._SPARE_CALLS", 16)
    items = itertools.count()
    results = gpulease.imap(large, items, client=shared, **options)
    for _ in range(50):
        next(results)
        wait_for(lambda: is_idle(shared))
    assert next(items) < 400


def test_results_behind_a_slow_call_are_bounded_too_but_a_list_goes_on(shared, gate, monkeypatch):
    monkeypatch.setattr("gpulease._dask.maps.stream._MOST_HELD", 10**6)

    def call(x, last):
        if x == 0:
            gate.hold("first")
        if x == last:
            gate.open()
        return bytes(10**5)

    assert len(gpulease.map(call, range(1000), itertools.repeat(999), client=shared)) == 1000
    (gate.folder / "open").unlink()
    items = itertools.count()
    read = []

    def open_once_stalled():
        wait_for(lambda: (status := gpulease.status(shared))["running"] == 1 and not status["waiting"] and read)
        gate.open()

    opener = threading.Thread(target=open_once_stalled)
    opener.start()
    next(gpulease.imap(call, (read.append(x) or x for x in items), itertools.repeat(-1), client=shared))
    opener.join()
    assert len(read) < 500


def test_no_arguments_stay_behind_on_the_cluster(shared):
    gpulease.map(abs, range(QUICK), client=shared)
    wait_for(lambda: gc.collect() >= 0 and sum(type(each) is Batch for each in gc.get_objects()) < 5)


def test_a_failure_comes_after_the_results_before_it(shared, gate):
    def call(x):
        if x == 0:
            gate.expect("failing")
        elif x == 2:
            gate.arrive("failing")
            raise KeyError(x)
        elif x > 2:
            gate.hold(x)
        return x

    def items():
        yield from range(3)
        raise OSError("The listing failed.")

    seen = []
    with pytest.raises(KeyError) as caught:
        seen.extend(gpulease.imap(call, itertools.count(), client=shared))
    assert seen == [0, 1]
    assert caught.value.item_index == 2
    assert not gpulease.status(shared)["running"]
    with pytest.raises(OSError, match="The listing failed"):
        seen.extend(gpulease.imap(list, items(), batch_size=2, client=shared))
    assert seen == [0, 1, 0, 1, 2]
    with pytest.raises(RuntimeError, match="StopIteration"):  # Not taken for the end of the results
        list(gpulease.imap(lambda _: next(iter(())), [0], client=shared))


@pytest.mark.parametrize("way", ["break", "close", "cycle"])
def test_an_abandoned_iterator_ends_its_calls(shared, gate, way):
    holder = [gpulease.imap(lambda x: x and gate.hold(x), itertools.count(), client=shared)]
    next(holder[0])
    pid = gate.pid(1)
    if way == "close":
        holder[0].close()
    elif way == "break":
        for _ in [holder.pop()]:
            break
        del _
    else:
        holder.append(holder)
        del holder
        shared.sync(lambda: _collect())  # In the client's own thread, which must not wait for itself
        wait_for(lambda: not work.is_alive(pid))
    assert not work.is_alive(pid)
    wait_for(lambda: is_idle(shared))


async def _collect():
    gc.collect()


@pytest.mark.slow
def test_its_own_cluster_is_shared_while_maps_overlap_and_ends_with_them(script):
    output = script("""
import itertools, os, psutil, gpulease

os.dup2(1, 2)

def worker(_):
    return psutil.Process().parent().parent().ppid()

def inner():
    return gpulease.imap(worker, itertools.count(), simulate=2, prepare=abs)

for first, second in gpulease.imap(lambda x: (x, worker(x)), inner(), simulate=2):
    break
print(first == second, psutil.pid_exists(first))
left_open = inner()
print(next(left_open))
""")
    *facts, worker = output.split()
    assert facts == ["True", "False"], output
    assert not work.is_alive(int(worker))


@pytest.mark.parametrize("fate", FATES)
def test_a_failure_costs_only_its_item_and_no_other_runs_twice(shared, tmp_path, fate):
    fail, kind = FATES[fate]
    bad = (0, QUICK, QUICK + 30)

    def call(x):
        note(tmp_path / "calls", x)
        return fail() if x in bad else x

    results = gpulease.map(call, range(QUICK + 60), client=shared, errors="return", timeout=2)
    assert failures(results) == {x: (kind, x) for x in bad}
    assert [each for each in results if type(each) is int] == [x for x in range(QUICK + 60) if x not in bad]
    assert results[QUICK].__notes__ == [f"gpulease.map: this was the call of call for item {QUICK}, counted from 0."]
    assert noted(tmp_path / "calls") == Counter(range(QUICK + 60))


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("where", ["function", "prepare"])
def test_with_batch_size_too_a_failure_costs_only_its_item(shared, fate, where):
    fail, kind = FATES[fate]

    def step(place, x):
        return fail() if x == 13 and place == where else x

    results = gpulease.map(
        lambda batch: [step("function", x) for x in batch],
        range(40),
        prepare=functools.partial(step, "prepare"),
        batch_size=8,
        errors="return",
        timeout=2,
        client=shared,
    )
    assert failures(results) == {13: (kind, 13)}
    assert results[:13] + results[14:] == [*range(13), *range(14, 40)]


def test_prepare_has_the_functions_own_timeout_and_variables(shared):
    function = gpulease.task(str, timeout=1, env={"A": "set"})
    results = gpulease.map(
        function, [0, 200], prepare=lambda x: time.sleep(x) or os.environ["A"], errors="return", client=shared
    )
    assert (results[0], type(results[1])) == ("set", gpulease.TaskTimeoutError)


def test_named_tuples_of_a_script_are_no_change_to_it(shared, recwarn):
    pair = namedtuple("pair", "a b")
    assert gpulease.map(lambda x: pair(x.b, x.a), [pair(1, 2)] * 3, client=shared) == [(2, 1)] * 3
    assert [each for each in recwarn if "changes" in str(each.message)] == []


def test_items_commands_and_futures_can_fail_too(shared):
    items = [-1, (each for each in "ab"), shared.submit(int, "x"), shared.submit(int, "-2")]
    results = gpulease.map(abs, items, client=shared, errors="return")
    assert failures(results) == {1: (gpulease.TransferError, 1), 2: (ValueError, 2)}
    assert (results[0], results[3]) == (1, 2)
    results = gpulease.map(gpulease.command, ["exit 3", "", "echo a"], client=shared, errors="return")
    assert failures(results) == {0: (gpulease.CommandFailedError, 0), 1: (gpulease.InputError, 1)}
    assert results[2].stdout == "a\n"


@pytest.mark.parametrize("fate", ["exception", "crash", "timeout"])
def test_a_failing_constructor_or_an_impossible_request_still_ends_the_map(shared, fate):
    fail, kind = FATES[fate]

    @gpulease.resident(load_timeout=2)
    class Model:
        def __init__(self):
            fail()

        def __call__(self, batch):
            return batch

    with pytest.raises(kind):
        gpulease.map(Model(), itertools.count(), client=shared, errors="return", batch_size=4)
    with pytest.raises(gpulease.UnsatisfiableRequestError):
        list(gpulease.imap(abs, itertools.count(), client=shared, errors="return", gpus=5))


@pytest.mark.oldest
def test_batches_of_functions_tasks_and_residents(shared, tmp_path):
    def run(function, *iterables, **options):
        return gpulease.map(function, *iterables, client=shared, batch_size=3, **options)

    def lazily(batch):
        yield from (gpulease.current_lease().fraction for _ in batch)

    assert run(lambda batch: [batch] * len(batch), range(4)) == [[0, 1, 2]] * 3 + [[3]]
    assert run(numpy.add, range(QUICK), range(QUICK)) == list(range(0, 2 * QUICK, 2))
    assert run(gpulease.task(lazily, gpus=0.5), "abcd") == [0.5] * 4
    assert run(work.Model(tmp_path), [1, 2], prepare=abs, errors="return")[0].item_index == 0
    assert run(list, [shared.scatter(7), 1, [shared.submit(abs, -2)]]) == [7, 1, [2]]
    assert run(functools.partial(numpy.multiply, shared.scatter(2)), [1, 2], [3, 4], prepare=max) == [6, 8]
    with pytest.raises(ZeroDivisionError) as caught:
        run(lambda batch: [1 / (x - 4) for x in batch], range(9))
    assert "for items 3 to 5" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ([1], "1"),
        (None, "a NoneType"),
        ("ab", "a str"),
        ({"a": [1, 2], "b": [1, 2]}, "a dict"),
        (([1, 2], [3, 4]), "a tuple .*"),
    ],
)
def test_a_batch_without_one_result_for_each_item_ends_the_map(shared, result, said):
    with pytest.raises(gpulease.InputError, match=f"For 2 it returned {said}\\."):
        gpulease.map(lambda _: result, range(2), client=shared, batch_size=2, errors="return")


@pytest.mark.oldest
def test_prepare_has_no_gpu_and_its_results_do_not_pass_through_the_client(shared, monkeypatch):
    def prepare(number, size):
        with pytest.raises(gpulease.NoLeaseError):
            gpulease.current_lease()
        return numpy.full(size, number), work.visible()

    def infer(prepared):
        return int(prepared[0].sum()), prepared[1], len(work.visible())

    gathered = []
    gather = shared.gather

    async def noting(*args, **options):
        gathered.append(await gather(*args, **options))
        return gathered[-1]

    monkeypatch.setattr(shared, "gather", noting)
    sizes = [1, 20_000] * 50
    results = gpulease.map(infer, range(100), sizes, prepare=prepare, client=shared)
    assert results == [(number * size, [], 1) for number, size in enumerate(sizes)]
    assert len(repr(gathered)) < 200_000


def test_calls_have_the_same_random_streams_with_and_without_prepare(shared):
    def draw(*_):
        return numpy.random.random()

    def run(**options):
        numpy.random.seed(1)
        return gpulease.map(draw, range(300), client=shared, **options)

    plain = run()
    assert len(set(plain)) == 300
    assert run(prepare=lambda _: bytes(10**4)) == plain


@pytest.mark.slow
def test_what_was_prepared_on_a_lost_worker_is_prepared_again(start, gate):
    client = start(simulate=1)

    def infer(data):
        if data[0] == 200 and not (gate.folder / "open").exists():
            gate.open()
            os.kill(worker, signal.SIGKILL)
            time.sleep(200)
        time.sleep(0.01)
        return int(data[0])

    (worker,) = client.run(os.getpid).values()
    assert gpulease.map(infer, range(400), prepare=functools.partial(numpy.full, 1000), client=client) == [*range(400)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"errors": "ignore"}, "must be 'raise' or 'return'"),
        ({"batch_size": 0}, "batch_size"),
        ({"batchsize": 2}, "Did you mean batch_size"),
        ({"resume": True}, "must name a folder"),
        ({"prepare": 3}, "prepare takes a function"),
        ({"prepare": gpulease.task(abs)}, "Give it gpus=0"),
        ({"ordered": "no"}, "must be True or False"),
    ],
)
def test_mistakes_are_named_at_the_call(options, message):
    with pytest.raises(gpulease.InputError, match=message):
        gpulease.imap(abs, [1], **options)


@pytest.mark.slow
def test_the_progress_bar_counts_failures(terminal, tmp_path):
    (tmp_path / "job.py").write_text(
        "import gpulease\ngpulease.map(lambda x: 1 / x, [0, 1, 2], errors='return', simulate=1, resume='out')"
    )
    terminal.type("TERM=xterm python job.py\n", expect="3/3 done, 1 failed, ")
    terminal.type("echo $((6 * 7))x\n", expect="42x")
    terminal.type("TERM=xterm python job.py\n", expect="3/3 done, 1 failed, 2 from before")
