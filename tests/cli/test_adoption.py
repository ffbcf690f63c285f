"""A queued job goes on without its engine, and the next one adopts it."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import queues
import work
from work import is_alive, own, wait_for

from gpulease._host.turns.locks import HostLocks

DAEMONS = ("guardian", "engine", "template")


def hold(gate, name, gigabytes=1):
    return f"{work.COMMAND} {gigabytes} {gate.folder} {name}-$GPULEASE_RESTARTS"


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def python(source):
    return f"PYTHONPATH=$PYTHONPATH:{Path(work.__file__).parent} {sys.executable} -c {shlex.quote(source)}"


def is_locked(driver, gpu=0):
    locks = HostLocks("/dev/full", "a test")
    try:
        return locks.claimed_by_another(driver.uuids[gpu])
    finally:
        locks.close()


def causes(job):
    return [restart["cause"] for restart in job["restarts"]]


def test_a_job_goes_on_through_a_kill_a_signal_a_freeze_and_a_restart(queue, driver, gate):
    driver.add(1)
    queue("submit", f"echo before; {hold(gate, 'first')}; echo after; exit 7")
    queue("submit", hold(gate, "second"))
    gate.expect("first-0")
    started = wait_for(lambda: queue.jobs()[1]["started"])

    def is_adopted():
        return [gpu["leased_fraction"] for gpu in json.loads(queue.here("status", "--json").stdout)["gpus"]] == [1]

    queues.kill(queue.folder, "engine")
    assert is_adopted()
    queues.kill(queue.folder, *DAEMONS)
    assert is_locked(driver)
    assert is_adopted()
    queues.send(queues.pids(queue.folder, "guardian"), signal.SIGTERM)
    wait_for(lambda: not queues.pids(queue.folder, *DAEMONS))
    assert is_adopted()
    with queues.frozen(queue.folder, "guardian", "engine") as frozen:
        restarted = queue("queue", "restart", env={"DASK_GPULEASE__HISTORY": "77"})
        assert "with 1 running job" in restarted.stdout
        assert not any(map(is_alive, frozen))
    (engine,) = queues.pids(queue.folder, "engine")
    assert psutil.Process(engine).environ()["DASK_GPULEASE__HISTORY"] == "77"
    assert queue.jobs()[1]["started"] == pytest.approx(started, abs=5)
    assert json.loads(queue.here("status", "--json").stdout)["gpus"][0]["health"] == "ok"

    gate.open()
    assert queue.here("wait").returncode == 1
    job = queue.jobs()[1]
    assert (job["reason"], job["tries"], job["restarts"]) == ("exited with status 7", 1, [])
    assert own(queue("logs", 1).stdout) == "before\n0\nafter\n"
    assert gate.arrived() == {"first-0", "second-0"}
    assert not driver.double_bookings()


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["killed", "frozen"])
def test_ends_and_limits_need_no_engine(queue, driver, gate, tmp_path, harm):
    driver.add(5)
    greedy = "import time, work; work.Gate('gate').hold('{}'); held = {}; time.sleep(200)"
    queue("submit", f"touch 1; {until('go')}; seq 100000")
    queue("submit", "--retries", 1, f"touch 2; {until('go')}; exit $((3 + GPULEASE_RESTARTS))")
    queue("submit", "--memory", "200MB", python(greedy.format("ram", "b'x' * 400_000_000")))
    queue("submit", "--gpu-memory", "5GB", python(greedy.format("gpu", "work.open_gpus(20)")))
    gate.expect("ram", "gpu")
    queue("submit", "--timeout", "4s", "touch 5; sleep 200")
    wait_for(lambda: all((tmp_path / name).exists() for name in "125"))

    with queues.frozen(queue.folder, *DAEMONS):
        if harm == "killed":
            queues.kill(queue.folder, *DAEMONS)
        (tmp_path / "go").touch()
        gate.open()
        wait_for(lambda: not queues.pids(queue.folder, "parent"))
        assert not any(is_locked(driver, gpu) for gpu in range(5))
        ends = {each["job"]: each["time"] for each in queues.tries(queue.folder)}

    assert queue("wait").returncode == 1
    jobs = queue.jobs()
    assert (jobs[1]["state"], jobs[1]["tries"]) == ("succeeded", 1)
    assert jobs[1]["ended"] == pytest.approx(ends[1], abs=0.1)
    assert own(queue("logs", 1).stdout).split() == [str(n) for n in range(1, 100001)]
    assert (jobs[2]["reason"], causes(jobs[2])) == ("exited with status 4", ["it exited with status 3"])
    assert "of RAM, and asked for 200 MB" in jobs[3]["reason"]
    assert "of GPU memory, and its share is 5 GB" in jobs[4]["reason"]
    assert "at its timeout of 4 s" in jobs[5]["reason"]
    wait_for(lambda: not list(queue.folder.glob("running/*")))


@pytest.mark.slow
def test_shares_ranks_and_outputs_are_adopted(queue, driver, gate, scratch, tmp_path):
    driver.add(4)
    env = {"TMPDIR": str(scratch)}
    (tmp_path / "input").write_text("data")
    queue("queue", "start", "--gpus", 3, env=env)
    queue("submit", "--gpu-memory", "15GB", hold(gate, "share", 10))
    queue("submit", "--ranks", 2, hold(gate, "rank-$RANK"))
    queue("submit", "--gpus", 0, "--inputs", "input", "--outputs", "output", f"{hold(gate, 'files')}; cp input output")
    gate.expect("share-0", "rank-0-0", "rank-1-0", "files-0")
    (tmp_path / "input").unlink()
    queues.kill(queue.folder, *DAEMONS)
    gate.open("rank-1-0")
    gate.open("files-0")
    wait_for(lambda: len(queues.pids(queue.folder, "parent")) == 2)

    queue("submit", "--gpu-memory", "15GB", hold(gate, "second", 10))
    gate.expect("second-0")
    wait_for(lambda: queue.states() == {1: "running", 2: "running", 3: "succeeded", 4: "running"})
    assert queue.jobs()[4]["gpus"] == queue.jobs()[1]["gpus"]
    gate.open()
    assert queue("wait").returncode == 0
    assert [job["tries"] for job in queue.jobs().values()] == [1] * 4
    assert (tmp_path / "output").read_text() == "data"
    queue("queue", "stop")
    wait_for(lambda: not list(scratch.iterdir()))


@pytest.mark.slow
def test_cancel_and_stop_reach_jobs_that_no_engine_has(queue, driver, gate):
    driver.add(3)
    queue("submit", "--param", "n=1..3", hold(gate, "job{n}"))
    pids = [gate.pid(f"job{n}-0") for n in (1, 2, 3)]
    with queues.frozen(queue.folder, "guardian"):
        queues.kill(queue.folder, "engine")
        cancelling = queue.start("cancel", 1)
        wait_for(lambda: queue.states()[1] == "cancelled")
    cancelling.wait()
    wait_for(lambda: not is_alive(pids[0]))

    queues.kill(queue.folder, *DAEMONS)
    assert "runs already" in queue.here("queue", "start", "--simulate", 1).stderr
    gate.open("job2-0")
    wait_for(lambda: len(queues.pids(queue.folder, "parent")) == 1)
    assert "1 unfinished job" in queue("queue", "stop").stdout
    assert not is_alive(pids[2])
    assert queue.states() == {1: "cancelled", 2: "succeeded", 3: "waiting"}
    assert causes(queue.jobs()[3]) == ["the queue was stopped"]
    assert "is stopped" in queue.here("queue", "restart").stderr


@pytest.mark.slow
def test_stop_ends_the_jobs_even_if_no_engine_can_start(queue, driver, gate):
    driver.add(1)
    queue("submit", hold(gate, "job"))
    pid = gate.pid("job-0")
    queues.kill(queue.folder, *DAEMONS)
    driver.fail("nvmlInitWithFlags", 18)
    assert queue("queue", "stop").returncode == 0
    assert not is_alive(pid)
    assert queue.states() == {1: "waiting"}


def test_a_suspended_queue_says_so(queue):
    queue("queue", "start", "--simulate", 1)
    with ExitStack() as stack:
        with queues.locked(queue.folder):  # So that it is not frozen with that lock
            (engine,) = stack.enter_context(queues.frozen(queue.folder, "engine"))
            wait_for(lambda: psutil.Process(engine).status() == psutil.STATUS_STOPPED)
        for command in (("submit", "true"), ("jobs",), ("status",)):
            assert "is suspended. Running jobs go on" in queue.here(*command).stderr


@pytest.mark.slow
@pytest.mark.parametrize("others", [(), DAEMONS])
def test_a_job_that_prints_all_the_time_still_saves_after_its_parent_is_killed(queue, gate, tmp_path, others):
    source = """
import os, signal, work
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
work.Gate("gate").arrive("job")
while not stop and not os.path.exists("saved"):
    print("step")
open("saved", "a").write(f"{len(stop)}")
"""
    queue("queue", "start", "--simulate", 1)
    queue("submit", "--grace", "100s", python(source))
    gate.expect("job")
    queues.kill(queue.folder, *others, "parent")
    assert queue("wait").returncode == 0
    assert (tmp_path / "saved").read_text() == "10"


HIDING = """
import ctypes, os, signal, subprocess, sys, time, work
if not sys.argv[1:]:  # Its child has a session of its own and no descriptor above 2, and outlives it.
    subprocess.Popen([sys.executable, __file__, "child"], start_new_session=True).wait()
    sys.exit()
name = "try-" + os.environ["GPULEASE_RESTARTS"]
work.open_gpus()
start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[47:49])
ctypes.memset(start, 0, end - start)  # As setproctitle does
def save(*_):
    print("saving", flush=True)
    work.Gate("gate").hold("saving")
    sys.exit()
signal.signal(signal.SIGTERM, save)
work.Gate("gate").hold(name)
"""


@pytest.mark.slow
def test_if_all_our_processes_are_killed_the_gpu_stays_locked_and_no_second_try_starts(queue, driver, gate, tmp_path):
    driver.add(2)
    (tmp_path / "hiding.py").write_text(HIDING)
    queue(
        "submit", "--grace", "100s", f"{sys.executable} hiding.py", env={"PYTHONPATH": str(Path(work.__file__).parent)}
    )
    child = gate.pid("try-0")
    launcher = int(Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[1])
    queues.kill(queue.folder, *DAEMONS, "parent")
    os.kill(launcher, signal.SIGKILL)
    wait_for(lambda: not is_alive(launcher))
    assert is_locked(driver)
    waiting = queue.serve("exec", "--pin", 0, hold(gate, "other"), until="in use by another gpulease run")

    assert queue.states() == {1: "running"}
    gate.expect("saving")
    wait_for(lambda: "saving" in queue("logs", 1).stdout)
    assert gate.arrived() == {"try-0", "saving"}
    gate.open()
    assert (queue("wait").returncode, waiting.wait()) == (0, 0)
    assert not driver.double_bookings()
    assert causes(queue.jobs()[1]) == ["its parent process was killed"]
    assert "1 (its parent process was killed)" in queue("jobs").stdout
    assert "because its parent process was killed." in queue.here("explain", 1).stdout


@pytest.mark.slow
def test_jobs_that_kill_our_processes_end_and_the_next_runs(queue, tmp_path):
    queue("queue", "start", "--simulate", 1)
    engine = "$(ps -o ppid= $(ps -o ppid= $PPID))"
    queue("submit", f"kill -9 {engine}; echo ran >> first; exit 5")
    queue("submit", "--retries", 2, f"echo ran >> second; kill -9 {engine} $PPID")
    queue("submit", "true")
    assert queue("wait").returncode == 1
    jobs = queue.jobs()
    assert (jobs[1]["reason"], (tmp_path / "first").read_text()) == ("exited with status 5", "ran\n")
    assert jobs[2]["reason"] == "gave no result in 10 tries, the last because its parent process was killed."
    assert (tmp_path / "second").read_text() == "ran\n" * 10
    assert jobs[3]["state"] == "succeeded"


@pytest.mark.slow
def test_used_retries_stay_used(queue, pool, driver, gate):
    driver.add(1)
    queue("submit", "--retries", 1, f"{hold(gate, 'try')}; exit 3")
    gate.open("try-0")
    gate.expect("try-1")
    wait_for(lambda: queue.jobs()[1]["tries"] == 2)
    queue("queue", "stop")
    gate.open()
    queue("submit", "true")
    assert queue("wait", 1).returncode == 1
    assert gate.arrived() == {"try-0", "try-1", "try-2"}
    assert causes(queue.jobs()[1]) == ["it exited with status 3", "the queue was stopped"]


@pytest.mark.slow
def test_a_job_that_saves_at_a_shutdown_is_unfinished_and_a_reboot_is_named(queue, driver, gate):
    driver.add(1)
    queue("submit", f"trap 'exit 0' TERM; {hold(gate, 'try')} & wait")
    gate.expect("try-0")
    queues.send([process.pid for process in queue.processes()], signal.SIGTERM)
    wait_for(lambda: not queue.processes())
    queue("jobs")

    gate.expect("try-1")
    queues.kill(queue.folder, *DAEMONS, "parent")
    queues.send([process.pid for process in queue.processes()], signal.SIGKILL)
    wait_for(lambda: not queue.processes())
    (record,) = queue.folder.glob("running/*")
    record.write_text(
        record.read_text().replace(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "earlier")
    )
    gate.open()
    assert queue("wait").returncode == 0
    assert causes(queue.jobs()[1]) == ["its parent process got SIGTERM, as at a shutdown", "the host was restarted"]


@pytest.mark.slow
def test_while_the_list_is_locked_only_new_work_waits(queue, driver, gate):
    driver.add(2)
    queue("submit", "--param", "n=1..3", hold(gate, "job{n}"))
    gate.expect("job1-0", "job2-0")
    engine = queues.pids(queue.folder, "engine")
    with queues.locked(queue.folder):
        gate.open("job1-0")
        wait_for(lambda: not is_alive(gate.pid("job1-0")))
        other = queue.serve("exec", "--gpus", 2, "true", until="waiting for")  # The engine still takes its turns.
        assert is_alive(gate.pid("job2-0"))
    gate.open()
    assert (queue("wait").returncode, other.wait()) == (0, 0)
    assert gate.arrived() == {"job1-0", "job2-0", "job3-0"}
    assert queues.pids(queue.folder, "engine") in (engine, [])


@pytest.mark.slow
def test_a_folder_that_is_away_for_a_while_stops_no_job_and_one_that_is_removed_does(queue, driver, gate, tmp_path):
    driver.add(2)
    queue("submit", "--param", "n=1..2", hold(gate, "job{n}"))
    gate.expect("job1-0", "job2-0")
    (tmp_path / "state").rename(tmp_path / "away")
    gate.open("job1-0")
    wait_for(lambda: len(queues.pids(queue.folder, "parent")) == 1)
    (tmp_path / "away").rename(tmp_path / "state")
    assert queue("wait", 1).returncode == 0
    assert is_alive(gate.pid("job2-0"))
    wait_for(lambda: not subprocess.call(["rm", "-r", queue.folder]))  # SQLite may make its journal again.
    wait_for(lambda: not queue.processes())


def test_a_job_and_not_its_parent_is_offered_to_the_oom_killer_and_it_ignores_no_signal(queue, gate):
    ignoring = SimpleNamespace(prefix=["sh", "-c", 'trap "" INT QUIT HUP; exec "$@"', "sh"], env={})
    queue("queue", "start", "--simulate", 1, on=ignoring)
    queue("submit", f"grep SigIgn /proc/self/status; {work.COMMAND} none {gate.folder} job; true")
    scores = [Path(f"/proc/{pid}/oom_score_adj") for pid in (gate.pid("job"), *queues.pids(queue.folder, "parent"))]
    assert [path.read_text() for path in scores] == ["500\n", Path("/proc/self/oom_score_adj").read_text()]
    assert int(queue("logs", 1).stdout.split()[1], 16) & 0xFFFF == 0


def test_a_killed_run_takes_its_jobs_with_it(cli, driver, gate):
    driver.add(1)
    run = cli.start("run", cli.file(hold(gate, "job")))
    pid = gate.pid("job-0")
    run.kill()
    wait_for(lambda: not is_alive(pid))
    wait_for(lambda: not is_locked(driver))
