"""Timeouts, cancelling, crashes, and what is left afterwards."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import work
from conftest import SUPPORT, until_warned
from distributed import Client, fire_and_forget
from standin import CONTEXT, GB
from work import is_alive, wait_for

import gpulease
from gpulease import command, task


@pytest.fixture(autouse=True)
def no_double_booking(request):
    yield
    for name, driver_of in (("shared", lambda client: client.driver), ("driver", lambda driver: driver)):
        if name in request.fixturenames:
            assert driver_of(request.node.funcargs[name]).double_bookings() == []


@pytest.mark.parametrize("gpus", [1, 0])
def test_a_timeout_kills_c_code_that_holds_the_gil_and_says_where(shared, gate, gpus):
    neighbour = shared.submit(task(work.hold), gate, "neighbour")
    stuck = shared.submit(task(work.spin_holding_the_gil, gpus=gpus, timeout=2), gate, "stuck")
    with pytest.raises(TimeoutError, match=r'(?s)timeout of 2 s.*work\.py", line \d+ in spin_holding') as caught:
        stuck.result()
    assert isinstance(caught.value, gpulease.TaskTimeoutError)
    assert not is_alive(gate.pid("stuck"))
    gate.open()
    assert len(neighbour.result()) == 1


def test_waiting_does_not_count_towards_the_timeout(shared, gate):
    blocker = shared.submit(task(gate.hold, gpus=4, timeout=3), "blocker")
    gate.expect("blocker")
    waiter = shared.submit(task(abs, timeout=2), -1)
    assert (waiter.result(), type(blocker.exception())) == (1, gpulease.TaskTimeoutError)


def test_there_is_time_to_write_a_checkpoint(start_here, gate, tmp_path):
    client = start_here({"grace": "60s"}, simulate=2)

    def train():
        def save(*_):
            gate.hold("saving")
            (tmp_path / "function").touch()
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        gate.hold("training")

    save = f"echo saving; until [ -e {gate.folder}/open ]; do sleep 0.1; done; echo saved; touch {tmp_path}/command"
    inner = f'trap "{save}; exit" TERM; touch {gate.folder}/at-command; while :; do sleep 0.1; done'
    futures = [client.submit(task(train)), client.submit(command(f"bash -c '{inner}'; true"))]
    gate.expect("training", "command")
    client.cancel(futures)
    gate.expect("saving")
    following = client.submit(task(lambda: sorted(path.name for path in tmp_path.iterdir()), gpus=2))
    gate.open()
    assert following.result() == ["command", "function", "gate"]


@pytest.mark.parametrize("how", ["cancel", "drop", "close"])
@pytest.mark.oldest
def test_a_task_that_nobody_wants_is_killed_with_its_daemon(shared, gate, how):
    def stubborn():
        subprocess.run(["sh", "-c", f"trap '' TERM; setsid sleep 600 & echo $! > {gate.folder}/at-daemon"])
        work.spin_holding_the_gil(gate, "task")

    with Client(shared.cluster, set_as_default=False) as client:
        future = client.submit(task(stubborn, gpus=4))
        pids = gate.pid("task"), gate.pid("daemon")
        following = shared.submit(task(lambda: (work.open_gpus(), [is_alive(pid) for pid in pids])[1]))
        if how == "cancel":
            future.cancel()
        elif how == "close":
            client.close()
        del future
        assert following.result() == [False, False]


@pytest.mark.oldest
def test_fire_and_forget_runs_on(shared, gate):
    with Client(shared.cluster, set_as_default=False) as client:
        fire_and_forget(client.submit(task(lambda: (gate.hold("first"), gate.arrive("second")))))
        gate.expect("first")
    wait_for(lambda: client.id not in shared.cluster.scheduler.clients)
    gate.open()
    assert gate.pid("second") == gate.pid("first")


@pytest.mark.parametrize(
    ("crash", "message"),
    [
        (work.segfault, r"SIGSEGV.*in segfault"),
        (lambda: os._exit(3), "status 3"),
        (lambda: sys.exit("giving up"), "status 1.*giving up"),
        (lambda: sys.exit(0), "status 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"SIGKILL \(signal 9\)\.\n"),
    ],
)
def test_a_crash_fails_that_task_alone_and_once(shared, gate, crash, message):
    def doomed():
        gate.arrive(os.getpid())
        print("last words")
        crash()

    neighbour = shared.submit(task(work.hold), gate, "neighbour")
    gate.expect("neighbour")
    with pytest.raises(gpulease.TaskCrashedError, match=f"(?s){message}") as caught:
        shared.submit(task(doomed)).result()
    assert "last words" in str(caught.value)
    assert len(gate.arrived()) == 2
    gate.open()
    assert len(neighbour.result()) == 1


@pytest.mark.parametrize("ending", ["segfault", "return", "command", "keeper"])
def test_a_daemon_is_gone_before_its_gpu_is_handed_on(shared, gate, ending):
    def careless():
        work.start_daemon(gate, "daemon", 30)
        if ending == "segfault":
            work.segfault()
        if ending == "keeper":
            os.kill(os.getppid(), signal.SIGKILL)
            gate.hold("orphan")

    line = f"(trap '' TERM; setsid {work.COMMAND} 30 {gate.folder} daemon &); until [ -e {gate.folder}/at-daemon ]"
    first = command(f"{line}; do sleep 0.01; done", pin=0) if ending == "command" else task(careless, pin=0)
    futures = [shared.submit(first), shared.submit(task(work.open_gpus, pin=0), 39, pure=False)]
    assert futures[1].result() == [0]
    assert not is_alive(gate.pid("daemon"))
    assert isinstance(futures[0].exception(), gpulease.TaskCrashedError) == (ending in ("segfault", "keeper"))


@pytest.mark.oldest
def test_each_retry_has_a_new_lease(shared, gate):
    def flaky():
        gate.arrive(gpulease.current_lease().id)
        return [work.segfault, lambda: 1 / 0, lambda: "done"][len(gate.arrived()) - 1]()

    assert shared.submit(task(flaky), retries=2).result() == "done"
    assert len(gate.arrived()) == 3


@pytest.mark.oldest
def test_a_lost_workers_tasks_die_and_run_again(driver, start, gate):
    driver.add(1)
    client = start()

    def first_try_hangs():
        if not gate.arrived():
            work.start_daemon(gate, "daemon")
            gate.hold("task")
        return work.open_gpus(39)

    future = client.submit(task(first_try_hangs))
    pids = gate.pid("task"), gate.pid("daemon")
    os.kill(*client.run(os.getpid).values(), signal.SIGKILL)
    assert future.result() == [0]
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_script_that_holds_the_scheduler(driver, gate, scratch, number):
    driver.add(1)
    source = f"""
import distributed, gpulease, work
gate = work.Gate({str(gate.folder)!r})
client = distributed.Client(gpulease.LocalCluster(dashboard_address=None))
client.submit(gpulease.task(lambda: (work.start_daemon(gate, "daemon"), gate.hold("task")))).result()
"""
    env = os.environ | {"TMPDIR": str(scratch), "DASK_GPULEASE__GRACE": "0.2"}
    with subprocess.Popen([sys.executable, "-c", source], cwd=SUPPORT, env=env) as process:
        gate.expect("task")
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    assert gate.pid("daemon") in [member.pid for member in family]
    wait_for(lambda: not any(is_alive(member.pid) for member in family))
    assert driver.holders() == set()
    assert list(scratch.iterdir()) == []


def test_a_process_that_cannot_be_killed_takes_its_gpu_out_of_service(driver, start_here, gate):
    driver.add(2)
    client = start_here({"kill-timeout": "0.5s"})
    future = client.submit(task(lambda: (gate.hold("task"), work.segfault()), pin=0))
    pid = gate.pid("task")
    # Nobody can reap a process while its tracer neglects it, so to us it never goes.
    assert ctypes.CDLL(None).ptrace(0x4206, pid, None, None) == 0  # PTRACE_SEIZE
    with pytest.warns(gpulease.GPULeaseWarning, match=f"GPU 0.*out of service: process {pid}") as heard:
        future.cancel()
        until_warned(heard)
    pinned = client.submit(task(work.open_gpus, pin=0))
    assert client.gather([client.submit(task(work.open_gpus), pure=False) for _ in range(3)]) == [[1]] * 3
    assert not pinned.done()
    os.waitpid(pid, 0x40000000)  # __WALL
    assert pinned.result() == [0]


def test_an_idle_process_never_keeps_memory_from_another_task(shared):
    def keep_model():
        if not work.calls:
            work.calls.append(work.open_gpus(20))
        return os.getpid()

    pids = [shared.submit(task(keep_model, pin=2), pure=False).result() for _ in range(3)]
    assert len(set(pids)) == 1
    assert shared.submit(task(work.open_gpus, pin=[2, 3]), 39, pure=False).result() == [2, 3]
    assert not is_alive(pids[0])


def test_what_earlier_calls_left_behind_does_not_fail_a_later_one(shared):
    leaky = task(lambda _: work.open_gpus(25), pin=2)
    assert shared.gather(shared.map(leaky, range(5))) == [[2]] * 5


@pytest.mark.parametrize(
    ("error", "retired"),
    [("CUDA out of memory", True), ("CUDA error: an illegal memory access", True), ("bad input", False)],
)
def test_a_process_is_retired_after_a_gpu_error(shared, error, retired):
    def run(message):
        if message:
            raise RuntimeError(message)
        return os.getpid()

    before = shared.submit(task(run, pin=1), "", pure=False).result()
    assert error in str(shared.submit(task(run, pin=1), error).exception())
    after = shared.submit(task(run, pin=1), "", pure=False).result()
    assert (before != after) == retired


def test_usage(shared):
    def use(gigabytes):
        work.open_gpus(gigabytes)
        block = b"x" * (200 * 10**6 * gigabytes)
        until = time.process_time() + 0.2 * gigabytes
        wait_for(lambda: sum(range(10**5)) and time.process_time() > until)
        return len(block)

    heavy, light = (shared.submit(task(use, pin=3), gigabytes) for gigabytes in (2, 0))
    shared.gather([heavy, light])
    used = gpulease.usage(heavy)
    assert used.wall_time >= used.cpu_time * 0.9 and used.cpu_time >= 0.4
    assert used.peak_memory >= 400 * 10**6 > gpulease.usage(light).peak_memory
    assert used.peak_gpu_memory == 2 * GB + CONTEXT
    assert gpulease.usage(shared.submit(abs, 1)) is None


def test_memory_is_enforced_on_the_whole_tree(shared, gate):
    hog = f"{sys.executable} -c 'import time; block = b\"x\" * 300_000_000; time.sleep(600)'"
    for greedy in (command(f"{hog} & {hog}", memory="500MB"), task(lambda: os.system(hog), memory="200MB")):
        with pytest.raises(gpulease.MemoryLimitError, match=r"used [\d.]+ MB of RAM, and asked for [25]00 MB"):
            shared.submit(greedy).result()


def test_a_failing_gpu_is_quarantined_and_its_task_runs_elsewhere(driver, start_here, gate):
    reason = r"Xid 79 \(fallen off the bus\)"
    driver.add(2)
    client = start_here()

    def hang_on_gpu_0():
        (gpu,) = work.open_gpus()
        return gate.hold("victim") if gpu == 0 else gpu

    victim = client.submit(task(hang_on_gpu_0))
    gate.expect("victim")
    wide = client.submit(task(work.open_gpus, gpus=2))
    with pytest.warns(gpulease.GPULeaseWarning, match=f"GPU 0.*quarantined: {reason}"):
        driver.xid(0, 79)
        assert victim.result() == 1
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=f"quarantined: {reason}"):
        wide.result()
