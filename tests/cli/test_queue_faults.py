"""The queue on a full disk, with its files removed, and waited for in odd ways."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import queues
import standin
import work
from work import is_alive, own, wait_for

GPULEASE = Path(sys.executable).with_name("gpulease")


def hold(gate, name):
    return f"{work.COMMAND} none {gate.folder} {name} >/dev/null"


@pytest.fixture
def disk(queue):
    if os.geteuid():
        pytest.skip("mounting a small disk needs root")
    with queues.small_disk(queue.folder.parent, "30m") as made:
        yield made
        queue("queue", "stop")


@pytest.mark.slow
def test_a_full_disk_costs_lines_of_the_log_and_no_job(queue, pool, disk, gate, tmp_path):
    queue("queue", "start", "--simulate", 2)
    queue("submit", f"{hold(gate, 'ends')}; seq 100000; echo ran >> ends")
    queue("submit", f"echo first; {hold(gate, 'goes-on')}; seq 100000; {hold(gate, 'later')}; echo last")
    queue("submit", "--after", "1,2", "echo whole")
    gate.expect("ends", "goes-on")
    wait_for(lambda: "first" in queue("logs", 2).stdout)
    with queues.full(disk):
        refused = queue("submit", "--param", "n=1..20000", "true {n}")
        assert (refused.returncode, refused.stdout, "make room" in refused.stderr) == (2, "", True)
        gate.open("ends")
        gate.open("goes-on")
        gate.expect("later")
        wait_for(lambda: queue.states()[1] == "succeeded")
        assert "is full" in queue("jobs").stderr
        if pool == "dask":  # There, a log follows its job by up to a second.
            wait_for(lambda: (queue.folder / "logs/2.log").stat().st_size > len("first\n"))
    gate.open()
    assert queue("wait").returncode == 0
    assert [job["tries"] for job in queue.jobs().values()] == [1, 1, 1]
    assert (tmp_path / "ends").read_text() == "ran\n"
    for id in (1, 2):
        assert "gpulease: the log has lost " in queue("logs", id).stdout
    first, *_, last = own(queue("logs", 2).stdout).split()
    assert (first, last) == ("first", "last")
    assert own(queue("logs", 3).stdout) == "whole\n"


@pytest.mark.slow
def test_a_job_that_finds_no_room_to_start_has_had_no_try(queue, disk, gate):
    queue("queue", "start", "--simulate", 1)
    queue("submit", hold(gate, "first"))
    queue("submit", "echo $GPULEASE_RESTARTS")
    gate.expect("first")
    os.link(next(queue.folder.glob("running/*")), disk / "kept")  # So that its end makes no room
    with queues.full(disk):
        gate.open()
        wait_for(lambda: queue.states() == {1: "succeeded", 2: "waiting"})
        queue("queue", "restart")
    assert queue("wait").returncode == 0
    assert (work.own(queue("logs", 2).stdout), queue.jobs()[2]["tries"]) == ("0\n", 1)


@pytest.mark.slow
def test_cancel_restart_stop_and_clear_work_while_a_job_fills_the_disk(queue, disk):
    queue("queue", "start", "--simulate", 2)
    queue("queue", "pause")
    queue("submit", "--param", "n=1..2", "yes warning {n}")
    queue("submit", "--param", "n=1..20000", "sleep 1000; : {n}")
    queue("queue", "resume")
    wait_for(lambda: shutil.disk_usage(disk).free == 0)
    assert queue("cancel", "3-20002").stdout == "Cancelled 20,000 jobs.\n"
    assert "with 2 running jobs" in queue("queue", "restart").stdout
    assert queue("cancel", 1).returncode == 0
    assert "1 unfinished job" in queue("queue", "stop").stdout
    assert "Cleared 20,001 jobs" in queue("queue", "clear").stdout
    assert sum(path.stat().st_size for path in queue.folder.glob("jobs.sqlite*")) < 3e6
    assert (queue.states(), queue.jobs()[2]["tries"]) == ({2: "waiting"}, 1)


def test_later_jobs_run_after_the_logs_and_temporary_files_are_removed(queue, gate, scratch, tmp_path):
    (tmp_path / "input").write_text("data\n")
    queue("queue", "start", "--simulate", 2, env={"TMPDIR": str(scratch)})
    queue("submit", f"{hold(gate, 'long')}; echo later")
    queue("submit", "--inputs", "input", "cat input")
    assert queue.here("wait", 2).returncode == 0
    wait_for(lambda: len(list(scratch.iterdir())) == 1)
    for folder in (queue.folder / "logs", *scratch.iterdir()):
        shutil.rmtree(folder)
    queue("submit", "--inputs", "input", "cat input")
    gate.open()
    assert queue.here("wait").returncode == 0
    assert [own(queue("logs", id).stdout) for id in (1, 3)] == ["later\n", "data\n"]


@pytest.mark.parametrize("ids", [("1", "2"), ()])
def test_wait_knows_of_a_failure_that_is_cleared_meanwhile(queue, gate, ids):
    queue("queue", "start", "--simulate", 2)
    queue("submit", f"{hold(gate, 'fails')}; false")
    queue("submit", hold(gate, "succeeds"))
    gate.expect("fails", "succeeds")
    queue.here("queue", "pause")
    waiting = queue.start("wait", *ids)
    assert "paused" in waiting.stderr.readline()
    gate.open("fails")
    wait_for(lambda: "Cleared 1 job" in queue.here("queue", "clear").stdout)
    gate.open()
    assert waiting.wait() == 1
    assert "Job 1 did not succeed (failed), and has been cleared." in waiting.stderr.read()
    assert queue.here("wait").returncode == 0


@pytest.mark.slow
def test_wait_inside_a_job_waits_for_neither_itself_nor_its_own_gpu(queue, gate, tmp_path):
    queue("queue", "start", "--simulate", 2)
    queue("submit", f"{hold(gate, 'first')}; echo first >> order")
    queue("submit", f"{hold(gate, 'second')}; touch waits; {GPULEASE} wait && echo second >> order")
    queue("submit", "--after", 2, f"echo third >> order; {GPULEASE} wait 3")
    gate.open("second")
    wait_for((tmp_path / "waits").exists)
    gate.open()
    assert queue("wait").returncode == 1
    assert (tmp_path / "order").read_text().split() == ["first", "second", "third"]
    assert "It cannot wait for itself" in queue("logs", 3).stdout

    queue("submit", "--gpus", 2, f"{GPULEASE} wait $({GPULEASE} submit true)")
    assert "Job 4 would wait for ever" in queue("wait", 4).stderr
    assert queue("wait", 5).returncode == 0


@pytest.mark.slow
def test_a_job_may_submit_while_no_engine_runs(queue, gate, tmp_path):
    queue("queue", "start", "--simulate", 1)
    queue("submit", f"{hold(gate, 'first')}; {GPULEASE} submit 'touch second'")
    pid = gate.pid("first")
    queues.kill(queue.folder, "guardian", "engine")
    gate.open()
    wait_for(lambda: not is_alive(pid) and not queues.pids(queue.folder, "parent"))
    assert queue("wait").returncode == 0
    assert (tmp_path / "second").exists()


def test_a_deleted_folder_is_named(queue, tmp_path):
    (tmp_path / "gone").mkdir()
    in_it = SimpleNamespace(prefix=["sh", "-c", 'cd gone; rmdir ../gone; exec "$@"', "sh"], env={})
    done = queue("submit", "--gpus", 0, "true", on=in_it)
    assert done.returncode == 2
    assert "The folder that you are in has been deleted" in done.stderr


def test_a_home_with_no_locks_is_named(cli, tmp_path):
    env = {"LD_PRELOAD": str(standin.compile_library("no_locks.c", tmp_path / "no_locks.so", "-ldl"))}
    done = cli("submit", "--gpus", 0, "true", env=env | {"XDG_STATE_HOME": f"{tmp_path}/no-locks-{errno.ENOLCK}"})
    assert done.returncode == 2
    assert "its file system has no locks. Set gpulease.queue-dir" in done.stderr


def test_a_record_of_a_later_version_is_named_and_left(queue):
    queue("queue", "pause")
    (queue.folder / "running").mkdir()
    (record := queue.folder / "running/1-1.json").write_text(json.dumps({"format": "gpulease-try", "version": 2}))
    assert "has format version 2" in queue("queue", "start", "--simulate", 1).stderr
    record.unlink()
