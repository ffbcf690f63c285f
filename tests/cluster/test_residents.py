"""Models that stay loaded, on a cluster."""

import functools
import itertools
import subprocess
import sys
import time
import traceback

import pytest
import work
from work import Model, is_alive, loads, wait_for

import gpulease
from gpulease import task


def pid_of(client, model):
    return int(client.submit(model.run, pure=False).result().split(":")[1])


def test_methods_and_equal_recipes_share_a_copy_and_two_models_a_gpu(shared, tmp_path):
    pinned = Model.options(pin=3)
    a, b = pinned(tmp_path, "a"), pinned(tmp_path, name="b")
    futures = [shared.submit(each.run, pure=False) for each in (a, b, pinned(tmp_path, name="a")) * 10]
    assert len(set(shared.gather(futures))) == 2 and shared.gather(shared.map(a, range(3))) == [10, 11, 12]
    assert sorted(loads(tmp_path)) == ["a", "b"]
    name = repr(a).split("resident ")[1].partition(": ")[0]
    wait_for(lambda: any(each["name"] == name and each["loads"] for each in gpulease.status(shared)["models"]))
    status = gpulease.status(shared)
    assert [(each["state"], each["memory"]) for each in status["gpus"][3]["loaded"] if each["memory"]] == [
        ("idle", 15 * work.GB)
    ] * 2
    row = next(each for each in status["models"] if each["name"] == name)
    assert (row["copies"], row["loads"], row["calls"]) == (1, 1, 23) and row["loading_seconds"] > 0
    older, newer = pid_of(shared, b), pid_of(shared, a)
    assert shared.submit(task(work.open_gpus, pin=3, gpu_memory="24GB"), 23, pure=False).result() == [3]
    assert (is_alive(older), is_alive(newer)) == (False, True)


def test_more_models_than_gpus_all_answer(shared, tmp_path):
    models = [Model.options(gpu_memory=None)(tmp_path, name) for name in "abcdef"]
    answers = shared.gather([shared.submit(each.run, pure=False) for each in models * 5])
    assert [each[0] for each in answers] == list("abcdef" * 5) and shared.driver.double_bookings() == []


def test_an_exception_keeps_the_copy_and_a_crash_or_timeout_ends_it(shared, tmp_path):
    model = Model.options(timeout=2)(tmp_path)
    with pytest.raises(ZeroDivisionError):
        shared.submit(model.run, lambda: 1 / 0).result()
    pid_of(shared, model)
    assert len(loads(tmp_path)) == 1
    with pytest.raises(gpulease.TaskTimeoutError, match="timeout of 2"):
        shared.submit(model.run, lambda: time.sleep(600)).result()
    crashes_once = shared.submit(model.run, lambda: gpulease.current_lease().restarts or work.segfault(), retries=1)
    assert crashes_once.result() == "m:1" and len(loads(tmp_path)) == 3


def test_cancelling_a_short_call_or_one_that_loads_keeps_the_copy_and_a_long_one_ends_it(shared, tmp_path, gate):
    def cancel_at(name):
        future = shared.submit(model.run, functools.partial(gate.hold, name), pure=False)
        gate.expect(name)
        future.cancel()
        wait_for(lambda: future.key not in shared.cluster.scheduler.tasks)

    model = Model.options(replicas=1)(tmp_path, before=functools.partial(gate.hold, "load"))
    for name in ("load", "short"):
        cancel_at(name)
        gate.open(name)
        assert pid_of(shared, model) == gate.pid("load")
    assert len(loads(tmp_path)) == 1
    cancel_at("long")
    wait_for(lambda: not is_alive(gate.pid("long")))


def test_a_load_that_hangs_ends_with_its_map_or_once_its_gpu_is_wanted(shared, tmp_path, gate):
    def model(name):
        return Model.options(pin=0, gpus=1)(tmp_path, before=functools.partial(gate.hold, name))

    def items():
        yield from itertools.takewhile(lambda _: "map" not in gate.arrived(), itertools.repeat(0))
        raise KeyError

    with pytest.raises(KeyError):
        gpulease.map(model("map"), (time.sleep(0.1) for _ in items()), client=shared)
    assert not is_alive(gate.pid("map"))
    future = shared.submit(model("future"), 0)
    pid = gate.pid("future")
    future.cancel()
    assert shared.submit(task(is_alive, pin=0), pid).result() is False


def test_loading_has_a_timeout_of_its_own(shared, tmp_path):
    assert shared.submit(Model.options(timeout=1)(tmp_path, before=lambda: time.sleep(1.5)), 1).result() == 11
    stuck = Model.options(load_timeout=1)(tmp_path, "stuck", lambda: time.sleep(600))
    for future in shared.map(stuck, range(5)):
        with pytest.raises(gpulease.TaskTimeoutError, match=r"(?s)did not load within its load_timeout.*in __init__"):
            future.result()
    assert loads(tmp_path).count("stuck") <= 1


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda: {}["no weights"], KeyError),
        (work.segfault, gpulease.TaskCrashedError),
        (sys.exit, gpulease.TaskCrashedError),
    ],
)
def test_a_constructor_fails_once_for_all_that_wait_and_is_tried_again_later(shared, tmp_path, gate, fail, error):
    def check_weights(mended=tmp_path / "mended"):
        gate.hold("load")
        return mended.exists() or fail()

    model, late = Model(tmp_path, before=check_weights), work.Gate(tmp_path / "late")
    futures = [*shared.map(model, range(20)), shared.submit(model, shared.submit(lambda: late.hold("a") or 0))]
    wait_for(lambda: late.arrived() and gate.arrived() and gpulease.status(shared)["waiting"] == 19)
    status = gpulease.status(shared)
    assert status["queue"][0]["reason"].endswith(" to load")
    assert "loading" in [each["state"] for gpu in status["gpus"] for each in gpu["loaded"]]
    gate.open()
    wait_for(lambda: all(future.done() for future in futures[:20]))
    late.open()
    for future in futures:
        with pytest.raises(error) as raised:
            future.result()
        text = "".join(traceback.format_exception(raised.value))
        assert "check_weights" in text and "Model(" in text
    assert loads(tmp_path) == ["m"]
    (tmp_path / "mended").touch()
    futures[5].retry()
    assert shared.gather([futures[5], shared.submit(model, 30)]) == [15, 40]


def test_calls_with_retries_outlast_a_constructor_that_fails_at_first(shared, tmp_path):
    model = Model.options(replicas=1)(tmp_path, before=lambda: 1 / (len(work.loads(tmp_path)) - 1))
    assert shared.gather(shared.map(model, range(9), retries=1)) == list(range(10, 19))
    assert len(loads(tmp_path)) == 2


def test_a_copy_keeps_its_processes_and_leaves_with_them_after_keep_warm(shared, tmp_path):
    def start_engine():
        work.calls.append(subprocess.Popen(["sleep", "600"]))

    kept = Model(tmp_path, "kept", start_engine)
    assert pid_of(shared, kept) == pid_of(shared, kept)
    brief = Model.options(keep_warm=0.2)(tmp_path, "brief", start_engine)
    engine = int(shared.submit(brief.run, lambda: work.calls[-1].pid).result().split(":")[1])
    wait_for(lambda: not is_alive(engine) and "brief" not in str(gpulease.status(shared)["gpus"]))
    assert loads(tmp_path) == ["kept", "brief"]


def test_a_function_that_calls_two_residents_leases_room_for_both(shared, tmp_path):
    first, second = Model(tmp_path, "a"), Model(tmp_path, "b")

    def both(x):
        return second(first(x)), gpulease.current_lease().gpu_memory

    assert [shared.submit(both, x).result() for x in (0, 1)] == [(20, 30 * work.GB), (21, 30 * work.GB)]
    assert loads(tmp_path) == ["a", "b"]


@pytest.mark.slow
def test_a_model_makes_way_for_another_run_only_when_that_needs_its_gpu(driver, start_here, cli, tmp_path):
    driver.add(2)
    pid = pid_of(client := start_here(), Model(tmp_path))
    assert cli("run", cli.file(f"{work.COMMAND} 35")).returncode == 0 and is_alive(pid)
    assert cli("run", cli.file(f"{work.COMMAND} 35"), "--pin", 0).returncode == 0 and not is_alive(pid)
    assert pid_of(client, Model(tmp_path)) != pid and driver.double_bookings() == []


SCRIPT = """
import functools, os, dask.array, gpulease, work
from distributed import Client

_model, NAME = None, "first"

@gpulease.task
def embed(x):
    global _model
    if _model is None:
        _model = work.note_load(".", NAME, 25)
    return _model

@functools.cache
def cached(name):
    return work.note_load(".", name, 25)

large = gpulease.task(lambda x: x + len(cached("large")))

with gpulease.LocalCluster(gpus=1, dashboard_address=None) as cluster, Client(cluster) as client:
    def run(count):
        return set(client.gather([client.submit(embed, 1, pure=False) for _ in range(count)]))

    assert len(run(10)) == 1
    NAME = "second"
    assert [name for name, _ in run(3)] == ["second"]
    assert dask.array.zeros(12, chunks=2).map_blocks(large, dtype=float).sum().compute() == 24
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert {embed(1)} == run(1) == {("second", os.getpid())}
"""


def test_a_function_of_a_script_keeps_its_model_and_never_gets_a_stale_one(driver, script, tmp_path):
    driver.add(1)
    script(SCRIPT)
    assert loads(tmp_path) == ["first", "second", "large", "second"]
    assert driver.double_bookings() == []
