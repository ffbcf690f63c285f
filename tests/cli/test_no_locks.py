"""A run's folder on a file system that has no locks."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest
import standin
from conftest import wait_for

from gpulease import GPULeaseError, InputError
from gpulease._host.child.shell import COMMANDS_BYTE
from gpulease._host.file_locks import hold_lock
from gpulease._jobs.run.folder import RunFolder
from gpulease._jobs.store.database import Database
from gpulease._jobs.store.journal import Journal

OUT = f"no-locks-{errno.ENOSYS}"
RUN = ("run", "jobs.txt", "--simulate", 1, "--run-dir", OUT)
OPEN = "import os, pathlib, sys; from gpulease._jobs.store.database import Database\n"
OPEN += "database = Database(pathlib.Path(sys.argv[1]), durable=False)\n"


@pytest.fixture(autouse=True)
def no_locks(tmp_path, monkeypatch):
    """Locks fail only in new processes."""
    monkeypatch.setenv("LD_PRELOAD", str(standin.compile_library("no_locks.c", tmp_path / "no_locks.so", "-ldl")))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / OUT / "lock.holders").mkdir(parents=True)
    return tmp_path / OUT


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_each_way_to_refuse_locks_is_known(tmp_path, code):
    source = "import pathlib, sys; from gpulease._host.file_locks import *; create_lock_file(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", source, tmp_path / f"no-locks-{code}"], check=True)
    assert (tmp_path / f"no-locks-{code}.holders").is_dir()


def test_a_run_is_alone_in_its_folder_and_can_be_managed(cli, tmp_path):
    cli.file(f"echo begun; {until('go')}", "echo 2 >> ran", "echo 3 >> ran", "echo 4 >> ran")
    run = cli.start(*RUN)
    wait_for(lambda: "begun" in cli("logs", 1, "--run-dir", OUT).stdout)
    assert "Another gpulease run is using" in cli(*RUN, "--resume").stderr
    assert cli("cancel", 3, "--run-dir", OUT).stdout == "Cancelled 1 job.\n"
    assert cli("priority", 4, 9, "--run-dir", OUT).returncode == 0
    waiting = cli.start("wait", 1, 2, 4, "--run-dir", OUT)
    (tmp_path / "go").touch()
    assert waiting.wait() == 0
    run.communicate()
    assert (tmp_path / "ran").read_text().split() == ["4", "2"]
    jobs = json.loads(cli("jobs", "--json", "--run-dir", OUT).stdout)
    assert [job["state"] for job in jobs] == ["succeeded", "succeeded", "cancelled", "succeeded"]
    assert list((tmp_path / OUT / "lock.holders").iterdir()) == []


def test_a_resumed_run_waits_for_the_commands_of_a_killed_one(cli, tmp_path):
    cli.file("echo once >> ran", f"trap '' TERM; touch begun; echo start >> ran; {until('go')}; echo end >> ran")
    killed = cli.start(*RUN, "--grace", "60s")
    wait_for((tmp_path / "begun").exists)
    wait_for(lambda: b"succeeded" in (tmp_path / OUT / "journal").read_bytes())
    killed.kill()
    resumed = cli.serve(*RUN, "--resume", until="Waiting for the commands of the earlier run")
    (tmp_path / "go").touch()
    assert resumed.wait() == 0
    assert (tmp_path / "ran").read_text().split() == ["once", "start", "end", "start", "end"]


def test_another_hosts_run_and_commands_count_until_they_fall_silent(folder):
    owner, command = (folder / f"lock.holders/{byte}_elsewhere_1_1_0" for byte in (0, COMMANDS_BYTE))
    owner.touch()
    command.touch()
    with pytest.raises(InputError, match="Another gpulease run"):
        RunFolder(folder, resume=True, notify=print)
    long_ago = (time.time() - 60,) * 2
    os.utime(owner, long_ago)
    RunFolder(folder, resume=True, notify=lambda message: os.utime(command, long_ago)).close()
    assert list(owner.parent.iterdir()) == []


def test_a_holder_keeps_its_marker_fresh(folder):
    with hold_lock(folder / "lock", 0):
        (marker,) = (folder / "lock.holders").iterdir()
        os.utime(marker, (0, 0))
        wait_for(lambda: marker.stat().st_mtime)


def test_a_run_that_was_taken_for_dead_leaves_the_journal_alone(folder):
    with closing(Journal(folder / "journal")) as suspended, closing(Journal(folder / "journal")) as resumed:
        resumed.append([{"event": "started"}])
        with pytest.raises(GPULeaseError, match="Another run has written"):
            suspended.append([{"event": "succeeded"}])


def test_writers_take_turns_at_the_database(folder):
    source = OPEN + "for _ in range(100):\n with database.transaction(): "
    source += "database.set_note('count', database.note('count', 0) + 1)"
    writers = [subprocess.Popen([sys.executable, "-c", source, folder]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    with closing(Database(folder)) as database:
        assert database.note("count") == 400


def test_the_half_written_change_of_a_killed_writer_is_undone(folder):
    with closing(Database(folder)) as database:
        database.many("INSERT INTO history VALUES (0, ?)", [["old" * 1000]] * 100)
        source = OPEN + "database.rows('PRAGMA cache_size = 1')\nwith database.transaction():\n"
        source += " database.rows('UPDATE history SET record = ?', 'new' * 1000); os.kill(os.getpid(), 9)"
        assert subprocess.run([sys.executable, "-c", source, folder]).returncode == -signal.SIGKILL
        assert b"newnew" in (folder / "jobs.sqlite").read_bytes()
        with closing(Database(folder)) as other:
            assert other.rows("SELECT DISTINCT record FROM history") == [("old" * 1000,)]


@pytest.mark.parametrize("name", [OUT, "with-locks"])
def test_one_task_of_srun_does_the_work_while_the_others_wait(tmp_path, name):
    source = "import pathlib, sys; from gpulease._cli.run_in_slurm import once_for_all_tasks\n"
    source += "with once_for_all_tasks(pathlib.Path(sys.argv[1])) as works: print(works, flush=True); sys.stdin.read()"

    def start(number, stdin):
        step = {"JOB_ID": "1", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "NTASKS": "2", "PROCID": str(number)}
        env = os.environ | {f"SLURM_{key}": value for key, value in step.items()}
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", source, tmp_path / name], env=env, text=True, **pipes)

    with start(1, subprocess.PIPE) as first:
        assert first.stdout.readline() == "True\n"
        second = start(0, subprocess.DEVNULL)
        assert "Task 1 runs it for all" in second.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(0.5)
    assert second.communicate()[0] == "False\n"


@pytest.mark.parametrize("name", [OUT, "with-locks"])
def test_the_claims_of_slurm_jobs_that_have_ended_are_removed(tmp_path, name):
    source = "import pathlib, sys; from gpulease._cli.run_in_slurm import once_for_all_tasks\n"
    source += "with once_for_all_tasks(pathlib.Path(sys.argv[1])): pass"
    (tmp_path / "squeue").write_text("#!/bin/sh\necho '2|RUNNING|main|1:00|None|'")
    (tmp_path / "squeue").chmod(0o755)
    for job in "123":
        step = {"JOB_ID": job, "STEP_ID": "0", "STEP_NUM_TASKS": "2", "NTASKS": "2", "PROCID": "0"}
        env = os.environ | {f"SLURM_{key}": value for key, value in step.items()} | {"PATH": str(tmp_path)}
        subprocess.run([sys.executable, "-c", source, tmp_path / name], env=env, check=True)
    assert {path.name[:7] for path in (tmp_path / name).glob(".*")} == {".srun-2", ".srun-3"}
