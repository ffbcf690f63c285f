"""Schedulers and launchers that are killed, and come back."""

import json
import shutil
import sys

import psutil
import work
from conftest import FILE, HERE, SUPPORT
from work import own, wait_for


def test_workers_rejoin_with_their_drains_and_quarantines_and_a_run_resumes(network, cli, gate, tmp_path):
    head, near, far = network.host("head"), network.host("near", 2), network.host("far", 2)
    home, file = tmp_path / "home", ("--cluster-file", tmp_path / "cluster.json")
    (home / "project").mkdir(parents=True)
    far.hide(home)

    def start_scheduler():
        return cli.serve("scheduler", *file, "--host", head.address, on=head, until="On each machine")

    def health():
        status = json.loads(cli("status", *file, "--json", on=head).stdout)
        return [gpu["health"].split(":")[0] for gpu in status["gpus"]]

    scheduler = start_scheduler()
    shutil.copy(file[1], tmp_path / "copy.json")
    workers = [
        cli.serve("worker", *file, "--name", "near", "--stay", on=near, until="Joined"),
        cli.serve("worker", "--cluster-file", "copy.json", "--wait", "1m", on=far, until="Joined"),
    ]
    far.driver.xid(1, 79)
    assert cli("drain", "far:0", *file, on=head).returncode == 0
    wait_for(lambda: health() == ["drained", "quarantined", "ok", "ok"])

    (home / "project/jobs").write_text(f"{sys.executable} {SUPPORT}/programs/checkpointing.py {gate.folder} a 1")
    arguments = "run", "jobs", *file, "--run-dir", "out", "--grace", "20s"
    run = cli.start(*arguments, on=head, cwd=home / "project")
    gate.expect("a-0")
    far.cut_off()  # As when the scheduler's host crashes, this worker hears of no end.
    scheduler.kill()
    stderr = run.communicate()[1]
    assert (run.returncode, "has gone away: its scheduler" in stderr, "--resume" in stderr) == (1, True, True), stderr
    assert f"there is no folder {home}/project on far" in stderr
    scheduler = start_scheduler()
    far.reconnect()
    assert cli(*arguments, "--resume", on=head, cwd=home / "project").returncode == 0
    logs = sorted((home / "project/out/logs").iterdir())
    assert [own(log.read_text()) for log in logs] == ["step 1, restarts 0\n", "step 0, restarts 0\nsaved 1\n"]
    wait_for(lambda: health() == ["drained", "quarantined", "ok", "ok"])
    for log in (each.log.read_text() for each in workers):
        assert "has stopped its tasks" in log, log
        assert "Traceback" not in log, log

    assert cli("undrain", "far:0,1", *file, on=head).returncode == 0
    assert not list(tmp_path.glob("cluster.json.*"))
    assert cli("drain", "near:1", *file, on=head).returncode == 0
    scheduler.terminate()
    scheduler.wait()
    start_scheduler()
    wait_for(lambda: health() == ["ok", "drained"])


def test_a_queue_carries_on_when_its_scheduler_and_then_a_launcher_are_killed(driver, cli, queue, gate):
    driver.add(1)
    scheduler = cli.serve("scheduler", *HERE, until="On each machine")
    worker = cli.serve("worker", *HERE, "--name", "a", until="Joined")
    assert queue("queue", "start", *FILE).returncode == 0
    queue("submit", f"{work.COMMAND} 1 {gate.folder} try-$GPULEASE_RESTARTS")
    gate.expect("try-0")
    wait_for(lambda: queue.states()[1] == "running")
    scheduler.kill()
    scheduler.wait()
    cli.serve("scheduler", *HERE, until="On each machine")
    gate.expect("try-1")
    (launcher,) = psutil.Process(worker.pid).children()
    launcher.kill()
    gate.expect("try-2")
    gate.open()
    assert queue("wait").returncode == 0 and driver.double_bookings() == []
    assert queue("logs", 1).stdout.count("next try") <= 2
    assert "launcher was killed by SIGKILL" in worker.log.read_text() and "Traceback" not in worker.log.read_text()
