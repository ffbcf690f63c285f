"""What a cluster leaves on the disk, and keeps in its tables."""

import os
import signal

import psutil
from conftest import HERE
from work import is_alive, wait_for

from gpulease._dask.deploy.ssh import cluster as ssh


def test_the_next_cluster_removes_the_folders_of_one_that_was_killed(cli, script, scratch):
    env = {"TMPDIR": str(scratch)}
    scheduler = cli.serve("scheduler", *HERE, "--with-worker", "--simulate", 1, env=env, until="On each machine")
    family = [scheduler.pid, *(each.pid for each in psutil.Process(scheduler.pid).children(recursive=True))]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none can clear up
        for pid in family:
            os.kill(pid, number)
    scheduler.wait()
    wait_for(lambda: not any(map(is_alive, family)))
    assert list(scratch.iterdir())
    script("import gpulease; gpulease.map(abs, [1], simulate=1)", **env)
    assert list(scratch.iterdir()) == []


def test_hosts_forget_the_folders_that_no_job_needs(monkeypatch, tmp_path):
    monkeypatch.setattr(ssh, "_FOLDER_MEMORY", -1)
    folders = [str(tmp_path / str(number)) for number in range(5)]
    with ssh.HostsCluster(["localhost"], pool={"simulate": 1}, folder="", remedy="") as cluster:
        (host,) = cluster.workers.values()

        async def name(folder):
            note_folder(folder)

        note_folder = cluster.check_folders()
        for folder in folders:
            cluster.sync(name, folder)
            wait_for(lambda folder=folder: host.lacks(folder))
        assert list(filter(host.lacks, folders)) == folders[-2:]
