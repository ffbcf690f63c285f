"""`gpulease.inline`, as users' own tests would use it."""

import functools
import itertools
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

import gpulease


def load(name):
    raise AssertionError("The real model was loaded.")


@gpulease.resident(gpu_memory="4GB")
class Model:
    def __init__(self, name):
        self.model = load(name)

    def __call__(self, batch):
        return self.model(batch)

    def close(self):
        self.model.close()


@gpulease.task(gpus=2, env={"STAGE": "train"})
def train(lr):
    if lr > 1:
        warnings.warn("too high", UserWarning, stacklevel=1)
    print("training")
    return os.getpid(), len(gpulease.current_lease().gpus), os.environ["STAGE"]


@pytest.fixture(autouse=True)
def inline():
    with gpulease.inline():
        yield


def test_tasks_run_here_under_a_lease_with_their_warnings_and_output(capsys):
    with pytest.warns(UserWarning, match="too high"):
        assert [train(0), *gpulease.map(train, [2])] == [(os.getpid(), 2, "train")] * 2
    assert capsys.readouterr().out == "training\n" * 2
    assert "STAGE" not in os.environ
    assert len(set(gpulease.map(lambda _: gpulease.current_lease().id, "abc"))) == 3
    with pytest.raises(gpulease.NoLeaseError):
        gpulease.current_lease()
    with pytest.raises(gpulease.NoLeaseError, match="does not cover"):
        gpulease.task(lambda: train(0))()
    assert gpulease.map(lambda lr: train(lr)[1], [0]) == [2]
    assert [each.stdout for each in gpulease.map(gpulease.command, ["echo a"])] == ["a\n"]


def test_mocks_reach_residents_which_load_once_for_each_block_and_are_closed(monkeypatch):
    loader = mock.Mock(return_value=mock.Mock(side_effect=lambda batch: [-x for x in batch]))
    monkeypatch.setattr(sys.modules[__name__], "load", loader)
    model = Model("small")
    for blocks in (1, 2):
        with gpulease.inline():
            assert gpulease.map(model, "123", prepare=int, batch_size=2, timeout=1) == [-1, -2, -3]
            assert Model("small")([4]) == [-4]
        assert loader.call_count == loader.return_value.close.call_count == blocks
    assert Model(mock.Mock())([1]) == [-1]


@pytest.mark.parametrize("name", ["__init__", "__call__", "close"])
def test_a_residents_methods_can_be_patched_and_come_back(name):
    before = dict(vars(Model.__wrapped__))
    for patch in (mock.patch.object, lambda *arguments: patched(pytest.MonkeyPatch(), *arguments)):
        calls = []
        with (
            mock.patch(f"{__name__}.load", mock.MagicMock()),
            patch(Model, name, lambda self, *_, calls=calls: calls.append(vars(self).update(model=mock.Mock()))),
            gpulease.inline(),
        ):
            Model("small")([1])
        assert len(calls) == 1
        assert dict(vars(Model.__wrapped__)) == before


def test_nested_patches_are_undone_one_by_one():
    real = Model.__call__
    with mock.patch.object(Model, "__call__") as outer:
        with mock.patch.object(Model, "__call__"):
            assert Model.__call__ is not outer
        assert Model.__call__ is outer
    assert Model.__call__ is real


@contextmanager
def patched(monkeypatch, *arguments):
    monkeypatch.setattr(*arguments)
    yield
    monkeypatch.undo()


def test_a_failed_batch_runs_again_from_unchanged_items_and_each_item_has_its_own_error():
    def call(batch):
        for each in batch:
            each.append(1 / each[0])
        return batch

    assert gpulease.map(call, [[1], [0]], batch_size=2, errors="return")[0] == [1, 1]
    errors = gpulease.map(mock.Mock(side_effect=OSError(), __name__="call"), "ab", errors="return")
    assert [(each.item_index, len(each.__notes__)) for each in errors] == [(0, 1), (1, 1)]


def test_errors_are_the_same_objects_and_a_failing_constructor_ends_the_map():
    error = KeyError("bad")
    function = mock.Mock(side_effect=[1, error, 3], __name__="function")
    assert gpulease.map(function, "abc", errors="return") == [1, error, 3]
    assert error.item_index == 1
    results = gpulease.map(lambda batch: [1 / x for x in batch], [1, 0, 2, 4], batch_size=4, errors="return")
    assert [results[0], type(results[1]), *results[2:]] == [1, ZeroDivisionError, 0.5, 0.25]
    assert gpulease.map(lambda _: 1 / gpulease.current_lease().restarts, "a", retries=1) == [1]
    with pytest.raises(AssertionError, match="The real model"):
        gpulease.map(Model("small"), [1], errors="return")


def test_imap_is_as_lazy_as_a_loop():
    events = []
    for each in gpulease.imap(lambda x: events.append(f"call {x}") or x, itertools.count()):
        events.append(f"got {each}")
        if each:
            break
    assert events == ["call 0", "got 0", "call 1", "got 1"]


def test_threads_take_turns_but_those_of_a_task_share_its_lease():
    inside = []

    @gpulease.task
    def inner(_):
        return gpulease.current_lease().id

    @gpulease.task
    def outer(_):
        inside.append(threading.get_ident())
        with ThreadPoolExecutor(2) as pool:
            leases = set(pool.map(inner, range(4)))
        return leases == {gpulease.current_lease().id} and inside.pop() == threading.get_ident() and not inside

    together = threading.Barrier(4)
    with ThreadPoolExecutor(4, initializer=together.wait) as pool:
        assert all(pool.map(outer, range(40)))


def test_a_clients_submit_and_map_run_tasks_here_too(shared):
    async def later(x):
        return os.getpid(), x

    assert shared.submit(train, shared.submit(abs, 0), priority=1).result() == (os.getpid(), 2, "train")
    assert shared.gather(shared.map(gpulease.task(later), [1])) == [(os.getpid(), 1)]
    assert type(shared.submit(functools.partial(train, None)).exception()) is TypeError
    assert shared.submit(os.getpid).result() != os.getpid()


def test_breakpoint_stops_in_the_function_and_no_process_starts(tmp_path):
    (tmp_path / "debug.py").write_text("""
import gpulease, psutil

def function(item):
    breakpoint()
    return item

with gpulease.inline():
    print(gpulease.map(function, [20]), len(psutil.Process().children()))
""")
    typed = "p item + 1\ncontinue\n"
    done = subprocess.run([sys.executable, "debug.py"], cwd=tmp_path, input=typed, capture_output=True, text=True)
    assert done.stdout.endswith("(Pdb) 21\n(Pdb) [20] 0\n")
