"""The lasting queue, and the same commands on a foreground run."""

import json
import os
import random
import subprocess
import threading
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import work
from conftest import FILE, HERE
from work import is_alive, own, wait_for


def hold(gate, name):
    return f"{work.COMMAND} 1 {gate.folder} {name}"


def test_a_days_work(queue, pool, driver, gate, tmp_path):
    driver.add(1)
    first = queue("submit", "--name", "first", "--retries", 3, "--", hold(gate, "first"), env={"ONLY_FIRST": "1"})
    assert (first.stdout, "Started your queue" in first.stderr) == ("1\n", pool == "local")
    (elsewhere := tmp_path / "else where").mkdir()
    line = 'echo "$PWD|$MINE|${ONLY_FIRST-}|$CUDA_VISIBLE_DEVICES|$GPULEASE_JOB_ID|$(umask)"'
    assert queue("submit", line, cwd=elsewhere, env={"MINE": "a\nb"}, umask=0o027).stdout == "2\n"
    assert queue("submit", "--param", "n=3..5", "--", "echo {n} >> order").stdout == "3\n4\n5\n"
    assert queue("submit", "--after", "1,2", "touch after").stdout == "6\n"
    assert queue("submit", "test -e mended").stdout == "7\n"
    wait_for(lambda: queue.states()[1] == "running")
    assert "It comes after job 1" in queue.here("explain", 6).stdout
    wait_for(lambda: "its turn, behind 3 tasks" in queue.here("explain", 5).stdout)
    status = json.loads(queue.here("status", "--json").stdout)
    assert (status["running"], status["waiting"]) == (1, 6 if pool == "local" else 5)  # A cluster has only some.
    assert b"first" in urllib.request.urlopen(status["dashboard"] + ".json").read()

    assert (queue.here("priority", 5, 9).returncode, queue.here("priority", 3, -1).returncode) == (0, 0)
    following = queue.start("logs", "-f", 2)
    assert queue.here("cancel", 1).returncode == 0
    ended = queue.here("wait")
    assert (ended.returncode, "Job 6 was skipped: job 1 did not succeed." in ended.stderr) == (1, True)
    assert not is_alive(gate.pid("first")) and (tmp_path / "order").read_text().split() == ["5", "4", "3"]
    assert own(following.communicate()[0]) == f"{elsewhere}|a\nb||0|2|0027\n" == own(queue("logs", 2).stdout)
    assert list(queue.states().values()) == ["cancelled", *["succeeded"] * 4, "skipped", "failed"]
    assert queue.here("wait", "2-5").returncode == 0 and "failed (exit 1)" in queue("jobs").stdout

    (tmp_path / "mended").touch()
    gate.open()
    assert (queue.here("retry", "--failed").returncode, queue.here("wait", 7).returncode) == (0, 0)
    assert (queue.states()[1], queue.jobs()[1]["tries"]) == ("cancelled", 1)
    assert (queue.here("retry", 1).returncode, queue.here("wait").returncode) == (0, 0)
    assert (tmp_path / "after").exists() and not driver.double_bookings()

    assert (queue("exec", *work.COMMAND.split(), 1).returncode, driver.holders()) == (0, set())  # It holds nothing.
    wait_for(lambda: "test -e mended" in Path(queue.here("report").stdout.strip()).read_text())
    assert "Cleared 0 jobs" in queue.here("queue", "clear", "--older-than", "1h").stdout
    assert "Cleared 7 jobs" in queue.here("queue", "clear").stdout and not list(queue.folder.glob("logs/*"))
    assert {path.stat().st_mode & 0o077 for path in (queue.folder, queue.folder / "jobs.sqlite")} == {0}
    queue("queue", "stop")
    wait_for(lambda: not queue.processes())


@pytest.mark.slow
def test_pause_drain_stop_and_start(queue, driver, gate):
    driver.add(3)
    assert "on 2 GPUs" in queue("queue", "start", "--devices", "1,2").stdout
    assert "runs already, with --devices 1,2" in queue.here("queue", "start", "--gpus", 1).stderr
    assert "The whole queue has --devices 1,2" in queue.here("submit", "--gpus", 3, "true").stderr
    assert "was started without it" in queue.here("submit", "true", env={"CUDA_VISIBLE_DEVICES": "1"}).stderr
    queue.here("drain", 1)
    queue("submit", hold(gate, "try-$GPULEASE_RESTARTS"))
    queue("submit", "true")
    wait_for(lambda: queue.states() == {1: "running", 2: "waiting"})
    queue.here("queue", "pause")
    queue.here("undrain", 1)
    assert "paused" in queue("submit", "true").stderr and "paused" in queue.here("explain", 2).stdout
    assert (json.loads(queue.here("status", "--json").stdout)["running"], queue.jobs()[1]["gpus"][0][-1]) == (1, "2")
    queue.here("queue", "resume")
    assert queue.here("wait", 2, 3).returncode == 0

    running = gate.pid("try-0")
    assert "1 unfinished job for `gpulease queue start --devices 1,2`" in queue("queue", "stop").stdout
    assert not is_alive(running)
    stopped = queue.here("wait")
    assert (stopped.returncode, "The queue is stopped" in stopped.stderr, queue.states()[1]) == (1, True, "waiting")
    assert "with --devices 1,2" in queue("submit", "true").stderr
    gate.expect("try-1")
    gate.open()
    assert queue.here("wait").returncode == 0


@pytest.mark.slow
def test_short_jobs_show_where_they_ran_and_ranges_may_have_gaps(queue, pool, driver):
    driver.add(2)
    queue("submit", "--param", "n=1..20", "--", ":", "{n}")
    assert queue.here("wait", "1-100").returncode == 0
    assert all(job["started"] and len(job["gpus"]) == 1 for job in queue.jobs().values())
    queue.here("queue", "clear")
    queue("submit", "--param", "n=1..2", "sleep 100{n}")
    assert "There is no job 1" in queue.here("cancel", "1-20").stderr
    assert queue.here("cancel", "1-100").stdout == "Cancelled 2 jobs.\n"


def test_status_shows_its_warnings_until_it_is_cleared(queue, pool, driver):
    driver.add(1)
    queue("submit", "sleep 1")
    wait_for(lambda: "The task sleep 1 never opened" in queue.here("status", "--json").stdout)
    queue.here("queue", "clear")
    assert "The task sleep 1" not in queue.here("status", "--json").stdout


@pytest.mark.slow
def test_a_detached_script_keeps_its_order(queue, cli, tmp_path):
    script = cli.file(
        "export KIND=$1",
        "note() { sh -c 'echo $KIND-$0 >> notes' $1; }",
        "for n in 1 2; do",
        "    sh -c 'test $0 = 1 -o -e mended' $n",
        "    note $n",
        "done",
        "CUDA_VISIBLE_DEVICES=0,1 sh -c 'echo $CUDA_VISIBLE_DEVICES >> notes'",
    )
    assert queue("run", "--detach", "--simulate", 2, script, "a").stdout.split() == list("12345")
    assert queue.here("wait").returncode == 1
    assert list(queue.states().values()) == ["succeeded", "succeeded", "failed", "skipped", "skipped"]
    assert queue.jobs()[3]["name"] == "jobs.txt line 4 (n=2)"
    (tmp_path / "mended").touch()
    assert (queue.here("retry", "--failed").returncode, queue.here("wait").returncode) == (0, 0)
    assert (tmp_path / "notes").read_text().split() == ["a-1", "a-2", "0,1"]

    (tmp_path / "list").write_text("old")
    script = cli.file("for n in 1; do sh -c 'echo new > list'; done", "name=$(cat list)", "sh -c 'touch $0' $name")
    ids = queue("run", "--detach", script).stdout.split()
    assert queue.here("wait", *ids).returncode == 0
    assert [(tmp_path / name).exists() for name in ("old", "new")] == [False, True]

    odd = os.fsdecode(b"\xff \x1b[2J $(touch no)")
    [id] = queue("submit", "--name", odd, "--ranks", 2, "--", "touch", odd).stdout.split()
    assert (queue.here("wait", id).returncode, (tmp_path / odd).exists(), (tmp_path / "no").exists()) == (
        0,
        True,
        False,
    )
    assert "\x1b" not in queue("jobs").stdout and len(queue.jobs()[int(id)]["gpus"]) == 2


@pytest.mark.slow
def test_the_same_commands_on_a_foreground_run(cli, pool, driver, gate, tmp_path):
    driver.add(1)
    lines = [hold(gate, "first"), *(f"sh -c 'echo {n} | tee -a order'" for n in (2, 3, 4)), "wait", "sh -c true"]
    run, of_run = (
        cli.start("run", cli.file(*lines), "--run-dir", "out", "--retries", 2, "--unordered"),
        ("--run-dir", "out"),
    )

    def states():
        return [job["state"] for job in json.loads(cli.here("jobs", "--json", *of_run).stdout)]

    gate.expect("first")
    wait_for(lambda: states() == ["running", *["waiting"] * 4])
    waiting = cli.start("wait", 4, *of_run)
    for command in (("priority", 4, 1), ("cancel", 3), ("cancel", 1)):
        assert cli.here(*command, *of_run).returncode == 0
    assert (run.wait(), waiting.wait(), "It was cancelled" in run.stdout.read()) == (1, 0, True)
    assert states() == ["cancelled", "succeeded", "cancelled", "succeeded", "skipped"]
    assert ((tmp_path / "order").read_text(), len(driver.records())) == ("4\n2\n", 2)
    assert (own(cli.here("logs", 4, *of_run).stdout), cli.here("wait", *of_run).returncode) == ("4\n", 1)
    gate.open()
    assert cli.here("run", "jobs.txt", "--resume", *of_run).returncode == 0
    assert (own(cli.here("logs", 4, *of_run).stdout), cli.here("wait", *of_run).returncode) == ("4\n", 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("submit", "true"), "gpulease queue start --simulate 4"),
        (("submit", "--gpus", 0, "--after", 9, "true"), "There is no job 9"),
        (("submit", "--gpus", 0, "--after", "", "true"), "is not a job's id"),
        (("submit", "--gpus", 0, "--priority", "high", "true"), "--priority"),
        (("submit", "--gpus", 0, "--env", "CUDA_VISIBLE_DEVICES=1", "true"), "the lease sets"),
        pytest.param(("submit", "x" * 200_000), "longer than Linux allows", id="long"),
        (("submit", "--after", 3, 4, "--", "true"), "as in --after 3,4"),
        (("submit", "--param", "n=1", "pyhton", "{n}"), "There is no command 'pyhton'"),
        (("submit", "python ./a.py", "--gpus", 2), "must be the only word"),
        (("submit", "echo 'open"), "bash cannot read this line: unexpected EOF"),
        (("submit", "jobs.txt"), "`bash jobs.txt`"),
        (("queue", "clear", "--older-than", 7), "as in 7d"),
        (("priority", 1, "high"), "The priority"),
        (("queue", "start", "--gpus", 2), "2 GPUs asked for"),
        (("run", "--detach", "--resume", "x"), "Leave out --resume"),
        (("logs", 1), "You have no queue"),
        (("cancel",), "Give the ids"),
        (("retry", 1, "--failed"), "or else --failed"),
        (("jobs", "--run-dir", "nowhere"), "has no list of jobs"),
    ],
)
def test_bad_input_starts_nothing(queue, cli, driver, arguments, message):
    cli.file("true")
    done = queue.here(*arguments)
    assert (done.returncode, message in done.stderr, done.stdout) == (2, True, ""), done.stderr
    assert (queue.jobs(), queue.processes()) == ({}, [])


def test_the_folder_is_a_setting_with_a_part_for_each_host(cli, tmp_path):
    (tmp_path / "dask.yaml").write_text(f"gpulease:\n  queue-dir: {tmp_path}/by-file\n")
    for env in ({"DASK_CONFIG": f"{tmp_path}/dask.yaml"}, {"DASK_GPULEASE__QUEUE_DIR": f"{tmp_path}/by-variable"}):
        assert cli("queue", "pause", env=env).returncode == 0
    assert [path.name.startswith(os.uname().nodename) for path in tmp_path.glob("by-*/*")] == [True, True]


@pytest.mark.slow
def test_it_drives_a_cluster_and_outlasts_its_scheduler(queue, gate, tmp_path):
    assert "cannot start: Cannot read the cluster file" in queue("queue", "start", *FILE).stderr
    serve = ("scheduler", *HERE, "--with-worker", "--simulate", 1)
    scheduler = queue.serve(*serve, until="On each machine")
    queue("queue", "start", *FILE)
    queue("submit", f"echo $MINE $PWD; {work.COMMAND} none {gate.folder} try-$GPULEASE_RESTARTS", env={"MINE": "mine"})
    first = gate.pid("try-0")
    wait_for(lambda: queue.states()[1] == "running")
    assert "its running jobs would end with it" in queue("queue", "restart").stderr
    queue("queue", "stop")
    assert not is_alive(first)
    queue("queue", "start", *FILE)
    gate.expect("try-1")
    wait_for(lambda: queue.jobs()[1]["tries"] == 2)
    scheduler.terminate()
    scheduler.wait()
    queue.serve(*serve, until="On each machine")
    gate.expect("try-2")
    gate.open()
    assert (queue("wait").returncode, f"mine {tmp_path}\n" in queue("logs", 1).stdout) == (0, True)
    assert [restart["try"] for restart in queue.jobs()[1]["restarts"]] == [1, 2]
    assert "has restarted" in queue("queue", "restart").stdout


def test_it_ends_when_its_folder_is_removed(queue):
    queue("queue", "start", "--simulate", 1)
    subprocess.run(["rm", "-r", queue.folder], check=True)
    wait_for(lambda: not queue.processes())
    assert not queue.folder.exists()


@pytest.mark.slow
def test_kill_9_amid_submissions(queue, driver, tmp_path):
    """Each job notes its start, and any other try of itself that it finds alive."""
    chance, printed, enough = random.Random(1), [], threading.Event()
    driver.add(3)
    alone = f"flock -n lock-$GPULEASE_JOB_ID sh -c '{work.COMMAND} 1; sleep 0.5'"
    job = f"echo $GPULEASE_JOB_ID >> starts; {alone} || echo $? >> odd"

    def shell():
        while not enough.is_set():
            printed.extend(map(int, queue("submit", job).stdout.split()))
            wait_for(lambda: enough.is_set() or len(printed) < len(starts()) + 8)

    def starts():
        return Counter(map(int, (tmp_path / "starts").read_text().split()))

    def is_the_queues(process):
        with suppress(psutil.Error):
            return "GPULEASE_JOB_ID" not in process.environ()

    (tmp_path / "starts").touch()
    shells, done = [threading.Thread(target=shell) for _ in range(3)], {}
    for each in shells:
        each.start()
    try:
        for share in chance.sample([1, 1, 0.5, 0.5, 0.2], 5):
            goal = starts().total() + chance.randint(1, 6)
            wait_for(lambda goal=goal: queue.jobs() and starts().total() >= goal)
            succeeded = [id for id, state in queue.states().items() if state == "succeeded"]
            done = {id: starts()[id] for id in succeeded} | done
            ours = list(filter(is_the_queues, queue.processes()))
            for process in chance.sample(ours, max(1, round(share * len(ours)))):
                with suppress(psutil.Error):
                    process.kill()
    finally:
        enough.set()
        for each in shells:
            each.join()
    ended = queue("wait")
    assert (ended.returncode, sorted(printed)) == (0, sorted(queue.jobs())), ended.stderr
    assert done and {id: starts()[id] for id in done} == done and starts().total() > len(printed)
    assert "1" not in ((tmp_path / "odd").read_text().split() if (tmp_path / "odd").exists() else [])
    assert not driver.double_bookings()
    queue("queue", "stop")
    wait_for(lambda: not queue.processes())
