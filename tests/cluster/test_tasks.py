"""Python tasks and commands on a LocalCluster."""

import io
import os
import random
import signal
import subprocess
import sys
import threading
import traceback

import dask
import numpy as np
import psutil
import pytest
import work
from conftest import SUPPORT, assert_strangers_are_refused

import gpulease
from gpulease import command, task


@pytest.mark.oldest
def test_a_task_sees_the_gpus_of_its_lease_and_an_ordinary_task_none(shared):
    def look():
        return gpulease.current_lease().gpus, work.open_gpus()

    gpus, opened = shared.submit(task(look, gpus=2)).result()
    assert [gpu.index for gpu in gpus] == opened
    assert [gpu.uuid for gpu in gpus] == [shared.driver.uuids[n] for n in opened]
    assert (len(gpus), gpus[0].model, gpus[0].memory, gpus[0].host) == (2, "NVIDIA A100", 40 * 10**9, os.uname()[1])
    assert shared.submit(work.visible).result() == shared.submit(task(work.visible, gpus=0)).result() == []


@pytest.mark.parametrize(("resources", "count"), [({"GPU": 1}, 1), ({"gpu": 3}, 3), ({"GPU": 0.5}, 1), ({"GPU": 0}, 0)])
@pytest.mark.oldest
def test_dasks_own_spelling_gets_a_lease(shared, resources, count):
    assert len(shared.submit(work.open_gpus, resources=resources, pure=False).result()) == count


@pytest.mark.oldest
def test_an_impossible_request_fails_at_once_with_its_dependents(shared):
    for future in (shared.submit(task(abs, gpus=5), 1), shared.submit(abs, 2, resources={"GPU": 5})):
        with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"(?s)5 GPUs.*has 4 GPUs"):
            shared.submit(str, future).result()
    with pytest.raises(ValueError, match=r"gpus=1\.5"):
        shared.submit(abs, 3, resources={"GPU": 1.5}).result()


@pytest.mark.parametrize("first", ["cpu", "gpu"])
@pytest.mark.oldest
def test_four_gpu_tasks_and_two_cpu_tasks_run_at_once_on_two_threads(shared, gate, first):
    futures = []
    for kind in (first, {"cpu": "gpu", "gpu": "cpu"}[first]):
        names = [f"{kind}{n}" for n in range(6)]
        before = len(gate.arrived())
        futures += shared.map(task(gate.hold) if kind == "gpu" else gate.hold, names, pure=False)
        gate.expect_count(before + (4 if kind == "gpu" else 2))
    assert sorted(name[:3] for name in gate.arrived()) == ["cpu"] * 2 + ["gpu"] * 4
    gate.open()
    shared.gather(futures)


@pytest.mark.oldest
def test_priority_then_age(shared, gate, tmp_path):
    def note(name):
        with open(tmp_path / "order", "a") as file:
            file.write(name)

    blocker = shared.submit(task(gate.hold, gpus=4), "blocker")
    gate.expect("blocker")
    wide = task(note, gpus=4)
    futures = [*shared.map(wide, "ab"), shared.submit(wide, "c"), shared.submit(wide, "!", priority=1)]
    work.wait_for(lambda: len(shared.cluster.scheduler.unrunnable) == 4)
    gate.open()
    shared.gather([blocker, *futures])
    assert (tmp_path / "order").read_text() == "!abc"


@pytest.mark.oldest
def test_a_task_sent_ahead_does_not_wait_behind_one_that_turns_out_long(shared, gate):
    sometimes_long = task(lambda n: gate.hold(n) if n == 100 else n)
    futures = shared.map(sometimes_long, range(200))
    assert shared.gather(futures[101:]) == list(range(101, 200))
    gate.open()
    assert futures[100].result() is None


@pytest.mark.slow
def test_800_tasks_of_1_to_3_gpus_never_share_one(driver, start):
    driver.add(8)
    client = start()
    rng = random.Random(0)
    widths = [rng.randint(1, 3) for _ in range(800)]
    tasks = {width: task(work.open_gpus, gpus=width) for width in (1, 2, 3)}
    leased = client.compute([dask.delayed(tasks[width])() for width in widths])
    ordinary = [client.submit(work.open_gpus, pure=False) for _ in range(100)]
    assert [len(gpus) for gpus in client.gather(leased)] == widths
    assert not any(client.gather(ordinary))
    assert len(driver.records()) == sum(widths)
    assert {record.gpu for record in driver.records()} == set(range(8))
    assert driver.double_bookings() == []


def test_a_decorated_function_keeps_its_modules_state_between_calls(shared):
    pinned = work.count_calls.options(pin=1)
    (pid, first, same), second = (shared.submit(pinned, pure=False).result() for _ in range(2))
    assert same
    assert second == (pid, first + 1, True)


@pytest.mark.oldest
def test_arguments_and_large_results(shared):
    data = shared.scatter(np.arange(3_000_000))

    def change(pair, *, by):
        pair["data"][0] += by
        return pair["data"], pair["extra"]

    array, extra = shared.submit(task(change), {"data": data, "extra": [shared.submit(abs, -7)]}, by=5).result()
    assert (array[0], array[-1], extra) == (5, 2_999_999, [7])
    assert data.result()[0] == 0


def test_an_argument_that_refers_to_itself(shared):
    class Tangle:
        def __init__(self):
            self.links = [[] for _ in range(7)]
            for node in self.links:
                node += self.links

        def __call__(self):
            return len(self.links)

    assert shared.submit(task(lambda tangle: tangle()), Tangle(), pure=False).result() == 7


def test_a_coroutine_function_is_awaited(shared):
    async def later():
        return len(work.visible())

    assert shared.submit(task(later)).result() == 1


@pytest.mark.oldest
def test_an_exception_arrives_as_itself_with_its_traceback(shared):
    def fail():
        raise work.NeedsTwoArguments("this", "that") from KeyError("why")

    with pytest.raises(work.NeedsTwoArguments, match="this and that") as caught:
        shared.submit(task(fail)).result()
    assert (caught.value.first, repr(caught.value.__cause__)) == ("this", "KeyError('why')")
    assert 'raise work.NeedsTwoArguments("this"' in "".join(traceback.format_exception(caught.value))
    assert isinstance(shared.submit(task(lambda: next(iter(())))).exception(), StopIteration)


@pytest.mark.oldest
def test_what_cannot_be_pickled_fails_that_task_alone(shared):
    def raise_with(value):
        raise ValueError("the real problem", value)

    lock, unloadable = threading.Lock(), work.LoadsOnlyOutsideLeases()
    cases = {
        "result .lock. could not be pickled": shared.submit(task(lambda: threading.Lock())),
        "result could not be unpickled": shared.submit(task(lambda: work.LoadsOnlyInLeases())),
        "arguments could not be unpickled": shared.submit(task(id), unloadable),
        "function or arguments could not be unpickled": shared.submit(task(lambda: id(unloadable))),
        "arguments could not be pickled": shared.submit(task(id), shared.submit(lambda: threading.Lock())),
        "(?s)could not be pickled.*the real problem": shared.submit(task(lambda: raise_with(threading.Lock()))),
        "(?s)not be unpickled.*the real problem": shared.submit(task(lambda: raise_with(work.LoadsOnlyInLeases()))),
    }
    for message, future in cases.items():
        with pytest.raises(gpulease.GPULeaseError, match=message):
            future.result()
    with pytest.raises(gpulease.GPULeaseError, match="cannot be pickled"):
        shared.submit(task(lambda: lock))
    assert shared.submit(task(abs), -1).result() == 1


@pytest.mark.oldest
def test_a_module_that_the_worker_cannot_import_fails_only_an_ordinary_task(shared, tmp_path, monkeypatch):
    (tmp_path / "added_late.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    thing, workers = __import__("added_late").Thing(), shared.nthreads()
    with pytest.raises(gpulease.GPULeaseError, match="No module named 'added_late'"):
        shared.submit(id, thing).result()
    assert type(shared.submit(task(lambda same: same), thing).result()) is type(thing)
    assert shared.submit(task(abs), -2).result() == 2 and shared.nthreads() == workers


def test_commands(shared, tmp_path):
    result = shared.submit(command(f"{work.COMMAND} 0; echo $X >&2; pwd", gpus=2, env={"X": 1}, cwd=tmp_path)).result()
    gpus, folder = result.stdout.splitlines()
    assert (result.returncode, len(gpus.split()), folder, result.stderr) == (0, 2, str(tmp_path), "1\n")
    assert result.usage.wall_time > 0 and result.usage.cpu_time > 0 and result.usage.peak_memory > 10**6
    assert shared.submit(command(["echo", "$HOME; *", tmp_path])).result().stdout == f"$HOME; * {tmp_path}\n"
    masked = command(f"{work.COMMAND} 0", env={"CUDA_VISIBLE_DEVICES": "0,1,2"}, pin=3)
    assert shared.submit(masked).result().stdout == "3\n"


def test_equal_commands_all_run(shared, tmp_path):
    line = f"echo x >> {tmp_path}/count"
    same = command(line)
    shared.gather([shared.submit(each) for each in (same, same, command(line))])
    assert (tmp_path / "count").read_text() == "x\n" * 3


def test_failed_commands(shared):
    error = shared.submit(command("echo out; echo problem >&2; exit 3")).exception()
    assert isinstance(error, gpulease.CommandFailedError)
    assert (error.returncode, error.stdout, error.stderr) == (3, "out\n", "problem\n")
    assert "status 3" in str(error) and error.usage.wall_time > 0
    assert shared.submit(command(["no-such-program"])).exception().returncode == 127
    assert "SIGTERM" in str(shared.submit(command("kill 0")).exception())


def test_a_commands_result_keeps_the_end_of_endless_output(shared):
    stdout = shared.submit(command("head -c 100000000 /dev/zero; printf 'end\\xff'")).result().stdout
    assert stdout.startswith("[earlier output dropped]") and stdout.endswith("end\ufffd")
    assert len(stdout) < 17 << 20


@pytest.mark.oldest
def test_only_tls_on_loopback(shared):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    pids = {process.pid for process in processes}
    listening = [c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
    assert len(listening) >= 4 and set(listening) == {"127.0.0.1"}
    assert all(address.startswith("tls://") for address in [shared.scheduler.address, *shared.nthreads()])
    assert_strangers_are_refused(shared.scheduler.address, shared.security)


NVML_FIELDS = "UUID Name MemoryInfo MemoryInfo_v2 ComputeMode MigMode UtilizationRates ComputeRunningProcesses_v3"


@pytest.mark.oldest
def test_a_driver_that_gives_no_field_or_is_broken_stops_nothing(driver, script):
    driver.add(2)
    for name in [*NVML_FIELDS.split(), "P2PStatus", "TopologyCommonAncestor"]:
        # A card that answers "unknown error" even about its UUID, its memory and its processes is lost.
        driver.fail(f"nvmlDeviceGet{name}", 3 if name.startswith(("UUID", "MemoryInfo", "ComputeRunning")) else 999)
    driver.fail("nvmlEventSetCreate", 3)
    source = """
import gpulease, work, distributed, os, pathlib
broken = pathlib.Path(os.environ["STANDIN_GPUS"], "fail/nvmlInitWithFlags")
broken.write_text("18")
with gpulease.LocalCluster(gpus=0) as cluster, distributed.Client(cluster) as client:
    print(client.submit(abs, -1).result())
broken.unlink()
with gpulease.LocalCluster() as cluster, distributed.Client(cluster) as client:
    for options in ({"gpus": 2}, {"gpus": 0.5, "pin": 1}):
        print(client.submit(gpulease.task(work.open_gpus, **options)).result())
    print(client.submit(gpulease.task(work.open_gpus, gpu_memory="1GB")).exception())
"""
    output = script(source)
    assert output.startswith("1\n[0, 1]\n[1]\n") and "gives no memory size" in output


def test_a_users_script(driver, script, tmp_path, scratch):
    """It has no `__main__` guard, opens CUDA first, and has a module that reads the mask on import."""
    driver.add(3)
    (tmp_path / "mine.py").write_text("import work\nSEEN = work.visible()\ndef seen(): return len(SEEN)\n")
    source = """
import multiprocessing, os, dask.config, gpulease, mine, work
from concurrent.futures import ProcessPoolExecutor
from distributed import Client

print("script runs", work.open_gpus())
before, SCALE, cache = dict(os.environ), 2, []

class Box:
    def __init__(self, value): self.value = value

def scaled(box):
    return Box(box.value * SCALE + gpulease.current_lease().gpus[0].index)

@gpulease.task(pin=0)
def load(method):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        boxes = list(pool.map(scaled, [Box(1), Box(2)]))
    print("printed in", method, os.environ.get("OMP_NUM_THREADS"))
    return boxes[-1]

@gpulease.task(pin=0)
def remember(value):
    cache.append(value)
    return cache

@gpulease.task
def factorial(n):
    return n * factorial(n - 1) if n else 1

with gpulease.LocalCluster(dashboard_address=None) as cluster, Client(cluster) as client:
    for method in ("fork", "spawn", "forkserver"):
        box = client.submit(load, method).result()
        assert isinstance(box, Box) and box.value == 4
    assert client.submit(gpulease.task(mine.seen)).result() == 1
    assert client.submit(gpulease.task(work.open_gpus, gpus=3)).result() == [0, 1, 2]
    assert [client.submit(remember, n).result() for n in (1, 2)] == [[1], [1, 2]]
    assert client.submit(factorial, 5).result() == 120
    assert dict(os.environ) == before
assert dict(os.environ) == before and dask.config.get("distributed.diagnostics.nvml")
"""
    output = script(source, TMPDIR=str(scratch))
    assert output.count("script runs [0, 1, 2]") == 1
    threads = os.environ.get("OMP_NUM_THREADS")
    for method in ("fork", "spawn", "forkserver"):
        assert f"printed in {method} {threads}" in output
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("gpus", [0, 4])
@pytest.mark.parametrize("trace", ["mask", "variable", "thread", "closed output", "other output", "alarm", "handler"])
def test_what_a_task_leaves_in_its_process_reaches_no_other_function(shared, trace, gpus):
    def leave():
        match trace:
            case "mask":
                os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
            case "variable":
                os.environ["LEFT"] = "1"
            case "thread":
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            case "closed output":
                sys.stdout.close()
            case "other output":
                sys.stdout = io.StringIO()
            case "alarm":
                signal.alarm(100)
            case "handler":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return os.getpid()

    def look():
        print("Hello")
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_IGN
        found = os.environ.get("LEFT"), threading.active_count(), signal.alarm(0), sys.stdout is sys.__stdout__
        return len(work.visible()), *found

    first, second = (shared.submit(task(leave, gpus=gpus), pure=False).result() for _ in range(2))
    assert (first == second) == (trace not in ("mask", "closed output"))
    assert shared.submit(task(look, gpus=gpus), pure=False).result() == (gpus, None, 1, 0, True)
    assert not (gpus and trace == "thread" and work.is_alive(second))


@pytest.mark.slow
def test_256_tasks_at_once_within_the_usual_limit_on_open_files(script, gate):
    source = f"""
import fcntl, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import distributed, gpulease, work
gate = work.Gate("{gate.folder}")
with gpulease.LocalCluster(simulate=256) as cluster, distributed.Client(cluster) as client:
    lock = open(gate.folder / "lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    line = "touch {gate.folder}/at-$$; exec flock --shared {gate.folder}/lock true"
    futures = [client.submit(gpulease.command(line)) for _ in range(256)]
    work.wait_for(lambda: len(gate.arrived()) == 256 or any(future.done() for future in futures))
    lock.close()
    print(len(client.gather(futures)))
"""
    assert script(source) == "256\n"


def test_a_worker_with_more_than_1024_open_files(driver, script):
    driver.add(1)
    source = """
import distributed, gpulease, os, resource, work
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
loopback = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "protocol": "tcp://"}
with distributed.Client(processes=False, **loopback) as client:
    files = [os.open("/dev/null", os.O_RDONLY) for _ in range(1100)]
    gpulease.attach(client)
    print(client.submit(gpulease.task(work.open_gpus)).result(60))
"""
    assert script(source) == "[0]\n"


@pytest.mark.oldest
def test_closing_a_cluster_with_running_tasks_is_quiet(driver, gate):
    driver.add(2)
    source = f"""
import distributed, gpulease, work
gate = work.Gate("{gate.folder}")
with gpulease.LocalCluster() as cluster, distributed.Client(cluster) as client:
    futures = client.map(gpulease.task(work.spin_holding_the_gil), [gate] * 2, "ab")
    gate.expect("a", "b")
"""
    done = subprocess.run([sys.executable, "-c", source], cwd=SUPPORT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_env_reaches_functions_commands_and_ranks_and_no_other_task(shared):
    read = task(lambda _=None: (os.environ.get("SEED"), os.environ.get("OMP_NUM_THREADS")), pin=0)
    seeds = ["1", "é $HOME", "1"]
    futures = [shared.submit(read.options(env={"SEED": seed}), n) for n, seed in enumerate(seeds * 5)]
    assert [seed for seed, _ in shared.gather(futures)] == seeds * 5
    assert shared.submit(read).result()[0] is None
    assert shared.submit(read.options(cpus=1, env={"OMP_NUM_THREADS": 3})).result() == (None, "3")
    assert gpulease.run_group(shared, read, size=1, env={"SEED": 7}).result()[0][0] == "7"
    line = command("echo $A $PYTHONPATH", env={"A": 1}).options(env={"PYTHONPATH": "/mine"}, gpus=0.5)
    assert shared.submit(line).result().stdout.endswith(":/mine\n")
    with pytest.raises(gpulease.NoLeaseError, match="asks for a value of SEED"):
        shared.submit(task(lambda: read.options(env={"SEED": 1})(), pin=0, env={"SEED": 9})).result()
    with pytest.raises(gpulease.InputError, match="PYTHONPATH is read when Python starts"):
        shared.submit(read.options(env={"PYTHONPATH": "/mine"})).result()


def test_a_device_number_beyond_the_lease_is_explained(shared):
    def fail():
        raise RuntimeError("CUDA error: invalid device ordinal")

    for each in (task(fail), command("echo CUDA error: invalid device ordinal >&2; false")):
        with pytest.raises(Exception, match=r"(?s)invalid device ordinal.*has 1 GPU, and a lease's GPUs count from 0"):
            shared.submit(each).result()
