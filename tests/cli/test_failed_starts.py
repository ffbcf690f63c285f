"""Whatever keeps a worker from starting reaches the user, however it was started."""

import os

import pytest
import work
from conftest import FILE, HERE, SUPPORT
from standin import CRASH
from work import wait_for

import gpulease

CAUSE = "OSError: [Errno 28] No space left on device"
NO_ROOM = {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(SUPPORT / "programs/no_room.py")])}
CLUSTER = """
import gpulease
try:
    gpulease.LocalCluster()
except gpulease.ClusterError as error:
    print(error)
"""


@pytest.mark.oldest
def test_in_python(driver, script):
    driver.add(1)
    assert script(CLUSTER, **NO_ROOM) == f"The worker could not start: {CAUSE}\n"
    assert "No module named 'nowhere'" in script(CLUSTER, DASK_DISTRIBUTED__NANNY__PRELOAD="['nowhere']")
    driver.fail("nvmlEventSetCreate", CRASH)
    assert "could not start: its process was killed by SIGSEGV" in script(CLUSTER)


@pytest.mark.parametrize("words", [("run", "jobs.txt"), ("doctor",), ("scheduler", *HERE, "--with-worker")])
def test_in_a_command(driver, cli, words):
    driver.add(1)
    cli.file("true")
    done = cli(*words, env=NO_ROOM)
    assert done.returncode
    assert CAUSE in done.stdout + done.stderr


def test_in_the_queue(driver, queue):
    driver.add(1)
    queue("submit", "true", env=NO_ROOM)
    wait_for(lambda: CAUSE in str(queue("status")))


def test_a_worker_tells_its_user_and_the_clients(driver, cli):
    driver.add(1)
    cli.serve("scheduler", *HERE, until="On each machine")
    done = cli("worker", *FILE, env=NO_ROOM)
    assert (done.returncode, CAUSE in done.stderr) == (2, True)
    with pytest.warns(gpulease.GPULeaseWarning, match="does not join: OSError.* No space left"):
        gpulease.connect(cli.folder / "cluster.json").close()


@pytest.mark.oldest
def test_a_worker_that_cannot_start_again_fails_its_tasks_with_the_cause(driver, start):
    driver.add(1)
    client = start()
    (pid,) = client.run(os.getpid).values()
    driver.fail("nvmlEventSetCreate", CRASH)
    os.kill(pid, 9)
    with pytest.raises(gpulease.ClusterError, match="could not start: its process was killed by SIGSEGV"):
        client.submit(gpulease.task(work.open_gpus)).result()
