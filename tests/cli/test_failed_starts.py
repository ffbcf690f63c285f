"""Whatever keeps a worker from starting reaches the user, however it was started."""

import os
import subprocess
import sys
from contextlib import nullcontext

import dask.config
import pytest
import work
from conftest import FILE, HERE, SUPPORT
from standin import CRASH
from work import wait_for

import gpulease
from gpulease._model.settings import load_settings

CAUSE = "OSError: [Errno 28] No space left on device"
NO_ROOM = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(SUPPORT / "programs/no_room.py")])}
CLUSTER = """
import gpulease
try:
    gpulease.LocalCluster()
except gpulease.ClusterError as error:
    print(error)
"""


@pytest.mark.slow
def test_in_python(driver, script):
    driver.add(1)
    assert script(CLUSTER, **NO_ROOM).startswith(f"The worker could not start: {CAUSE}. Make room in /")
    assert "No module named 'nowhere'" in script(CLUSTER, DASK_DISTRIBUTED__NANNY__PRELOAD="['nowhere']")
    driver.fail("nvmlEventSetCreate", CRASH)
    assert "could not start: its process was killed by SIGSEGV" in script(CLUSTER)


@pytest.mark.parametrize("words", [("doctor",), ("scheduler", *HERE, "--with-worker")])
def test_in_a_command(driver, cli, words):
    driver.add(1)
    done = cli(*words, env=NO_ROOM)
    assert done.returncode
    assert CAUSE in done.stdout + done.stderr


def test_a_driver_that_crashes_is_named(driver, cli):
    driver.add(1).fail("nvmlDeviceGetUUID", CRASH)
    assert "in nvmlDeviceGetUUID" in cli("exec", "true").stderr


@pytest.mark.parametrize(
    ("name", "value", "is_bad"),
    [
        ("comm.timeouts.connect", "soon", True),
        ("comm.timeouts.connect", "2 minutes", False),
        ("worker.memory.target", "4GB", True),
        ("scheduler.worker-saturation", "inf", False),
        ("scheduler.bandwidth", "1 GB", False),
        ("worker.multiprocessing-method", "fork", False),
    ],
)
def test_a_setting_that_dask_cannot_read_is_named(name, value, is_bad):
    refusal = pytest.raises(gpulease.InputError, match=f"{name}='{value}' cannot be read")
    with dask.config.set({f"distributed.{name}": value}), refusal if is_bad else nullcontext():
        load_settings()


@pytest.mark.skipif(os.getuid(), reason="It mounts.")
@pytest.mark.parametrize(
    ("mount", "cause"),
    [("-o ro none /dev/shm", "a lock in /dev/shm: Read-only"), ("-o size=4k none $TMPDIR", "Make room in")],
)
def test_a_folder_that_cannot_be_written_is_named(driver, cli, scratch, mount, cause):
    driver.add(1)

    def under_the_mount(*words):
        line = f"mount -t tmpfs {mount} && exec {sys.executable} -m gpulease {' '.join(map(str, words))}"
        env = os.environ | {"TMPDIR": str(scratch)}
        command = ["unshare", "--mount", "sh", "-c", line]
        return subprocess.run(command, cwd=cli.folder, env=env, capture_output=True, text=True)

    done = under_the_mount("scheduler", *HERE, "--with-worker")
    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False), done
    assert under_the_mount("run", cli.file("true")).returncode == 0  # It needs neither folder.


def test_in_the_queue(driver, queue):
    driver.add(1)
    queue("submit", "true", env={"DASK_GPULEASE__LOCK_FILE": "/nowhere/lock"})
    wait_for(lambda: "Cannot use the lock file /nowhere/lock" in str(queue("status")))


def test_a_worker_tells_its_user_and_the_clients(driver, cli):
    driver.add(1)
    cli.serve("scheduler", *HERE, until="On each machine")
    done = cli("worker", *FILE, env=NO_ROOM)
    assert (done.returncode, CAUSE in done.stderr) == (2, True)
    with pytest.warns(gpulease.GPULeaseWarning, match="does not join: OSError.* No space left"):
        gpulease.connect(cli.folder / "cluster.json").close()


@pytest.mark.oldest
@pytest.mark.slow
def test_a_worker_that_cannot_start_again_fails_its_tasks_with_the_cause(driver, start):
    driver.add(1)
    client = start()
    (pid,) = client.run(os.getpid).values()
    driver.fail("nvmlEventSetCreate", CRASH)
    os.kill(pid, 9)
    with pytest.raises(gpulease.ClusterError, match="could not start: its process was killed by SIGSEGV"):
        client.submit(gpulease.task(work.open_gpus)).result()
