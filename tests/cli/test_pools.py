"""What both pools must do alike, and what only the local one promises."""

import json
import sys
import urllib.request
from pathlib import Path

import pytest
import work
from work import is_alive, own, wait_for


def hold(gate, name, gigabytes=1):
    return f"{work.COMMAND} {gigabytes} {gate.folder} {name}"


def status_of(cli, *flags):
    return json.loads(cli.here("status", "--json", *flags).stdout)


def test_ranks_and_files(cli, pool, tmp_path):
    (tmp_path / "data").write_text("in\n")
    file = cli.file(
        "#gpulease --ranks 2",
        "echo $RANK of $WORLD_SIZE on $CUDA_VISIBLE_DEVICES",
        "#gpulease --inputs data --outputs made",
        "(cat data; pwd) > made; touch litter",
        "#gpulease --ranks 2 --retries 1",
        "[ $RANK$GPULEASE_RESTARTS != 10 ]",
    )
    done = cli("run", file, "--simulate", 2, "--run-dir", "out")
    assert done.returncode == 0, done
    ranks = sorted(own((tmp_path / "out/logs/line-0002.log").read_text()).splitlines())
    assert [line.split("] ")[1][:6] for line in ranks] == ["0 of 2", "1 of 2"]
    content, scratch = (tmp_path / "made").read_text().split()
    assert content == "in"
    assert not (tmp_path / "litter").exists()
    assert not Path(scratch).exists()


def test_a_higher_priority_pre_empts(queue, pool, driver, gate, monkeypatch):
    monkeypatch.setenv("DASK_GPULEASE__LEAST_RUN", "0")
    driver.add(1)
    queue("submit", "--preemptible", hold(gate, "filler-$GPULEASE_RESTARTS"))
    gate.expect("filler-0")
    queue("submit", "--priority", 1, hold(gate, "urgent"))
    gate.expect("urgent")
    assert not is_alive(gate.pid("filler-0"))
    wait_for(lambda: queue.states() == {1: "waiting", 2: "running"})
    gate.open()
    assert queue("wait").returncode == 0
    assert [job["tries"] for job in queue.jobs().values()] == [2, 1]
    assert not driver.double_bookings()


def test_a_job_that_outgrows_its_share_gets_more(cli, pool, driver):
    driver.add(1)
    done = cli("run", cli.file(f"{work.COMMAND} 6; sleep 0.6"), "--gpu-memory", "5GB", "--grow-on-oom")
    assert done.returncode == 0, done


def test_a_retried_job_never_runs_beside_its_cancelled_try(queue, pool, gate):
    queue("queue", "start", "--simulate", 2)
    line = f"flock -n lock sh -c \"trap '' TERM; {hold(gate, 'try-$GPULEASE_RESTARTS', 'none')}\""
    queue("submit", "--grace", 1, line)
    gate.expect("try-0")
    queue.here("cancel", 1)
    queue.here("retry", 1)
    gate.expect("try-1")
    gate.open()
    assert queue("wait").returncode == 0


def test_a_run_explains_what_a_line_waits_for(cli, pool, gate):
    script = cli.file("#!/bin/bash", hold(gate, "first", "none"), "sh -c true")
    run = cli.start("run", script, "--simulate", 2, "--run-dir", "out")
    gate.expect("first")
    assert cli.here("explain", 3, "--run-dir", "out").stdout.startswith("It comes after line 2.")
    assert cli.here("explain", 2, "--run-dir", "out").stdout.startswith("It is running on")
    gate.open()
    assert run.wait() == 0


def test_wait_shows_failures_as_a_run_does(queue):
    queue("queue", "start", "--simulate", 1)
    queue("submit", "--param", "n=1..3", "echo no data; exit 3; : {n}")
    said = queue("wait").stderr
    assert said.startswith("Job 1 (n=1) failed: echo no data; exit 3; : 1\n  It exited with status 3\n  | no data\n")
    assert "2 more jobs failed in the same way: 2 (n=2), 3 (n=3)" in said


def test_the_live_page_and_the_metrics(cli, pool, gate):
    run = cli.start("run", cli.file(f"echo half way; {hold(gate, 'job', 'none')}"), "--simulate", 2, "--run-dir", "out")
    gate.expect("job")
    base = status_of(cli, "out")["dashboard"].removesuffix("gpus")
    running = wait_for(lambda: json.load(urllib.request.urlopen(f"{base}gpus.json"))["running"])
    assert "half way" in running[0]["output"]
    assert 'state="running"} 1.0' in urllib.request.urlopen(f"{base}metrics").read().decode()
    assert urllib.request.urlopen(f"{base}health").read() == b"ok"
    gate.open()
    assert run.wait() == 0


def test_no_process_of_a_local_run_or_queue_imports_dask(queue, cli, driver, tmp_path):
    driver.add(2)
    for name in ("dask", "distributed"):
        (tmp_path / f"blocked/{name}").mkdir(parents=True)
        (tmp_path / f"blocked/{name}/__init__.py").write_text("raise SystemError('Dask was imported')")
    env = {"PYTHONPATH": str(tmp_path / "blocked")}
    file = cli.file("#!/bin/bash", "#gpulease --ranks 2 --inputs jobs.txt --timeout 1h --memory 1GB", "sh -c true")
    commands = [("run", file), ("exec", "true"), ("submit", "true"), ("wait",), ("status",), ("explain", 1)]
    for command in (*commands, ("drain", 0), ("report",), ("devices",)):
        assert queue(*command, env=env).returncode == 0, command


def test_a_killed_run_leaves_no_scratch_folder(cli, gate, scratch):
    file = cli.file(hold(gate, "job", "none"))
    run = cli.start("run", file, "--simulate", 1, "--inputs", file, env={"TMPDIR": str(scratch)})
    gate.expect("job")
    assert list(scratch.iterdir())
    run.kill()
    wait_for(lambda: not list(scratch.iterdir()))


@pytest.mark.slow
def test_a_queue_with_no_job_sleeps_and_wakes_as_it_was(queue, driver, gate):
    driver.add(3)
    queue("queue", "start", "--devices", "1,2")
    queue("drain", 1)
    page = status_of(queue)["dashboard"]
    wait_for(lambda: not queue.processes())
    assert queue("jobs").stderr == ""
    assert queue.processes() == []
    assert queue("submit", "echo $CUDA_VISIBLE_DEVICES").stderr == ""
    assert queue("wait").returncode == 0
    assert own(queue("logs", 1).stdout) == "2\n"
    wait_for(lambda: not queue.processes())
    status = status_of(queue)
    assert [(gpu["index"], gpu["health"]) for gpu in status["gpus"]] == [(1, "drained"), (2, "ok")]
    assert status["dashboard"] == page
    queue("queue", "stop")
    queue("queue", "start")
    assert {gpu["health"] for gpu in status_of(queue)["gpus"]} == {"ok"}


@pytest.mark.slow
def test_a_task_wakes_the_queue_and_its_job_outlives_that_task(queue, cli, gate):
    queue("queue", "start", "--simulate", 1)
    wait_for(lambda: not queue.processes())
    file = cli.file(f"{sys.executable} -m gpulease submit {hold(gate, 'queued', 'none')}")
    assert cli("run", file, "--simulate", 1).returncode == 0
    gate.expect("queued")
    gate.open()
    assert queue("wait").returncode == 0
    assert queue.jobs()[1]["tries"] == 1


@pytest.mark.slow
def test_only_the_monitor_wakes_while_a_job_runs_quietly(queue, gate):
    """The count of a process's voluntary switches stands still only while nothing wakes it."""
    queue("queue", "start", "--simulate", 1)
    queue("submit", f"touch {gate.folder}/at-job; exec sleep 600")
    gate.expect("job")
    engine = next(each for each in queue.processes() if "engine" in each.cmdline())
    others = [each for each in queue.processes() if each != engine]
    assert len(others) == 4  # The guardian, the template, the parent and the job

    def stand_still_for_three_looks():
        before = [each.num_ctx_switches() for each in others]
        looks = engine.num_ctx_switches().voluntary
        wait_for(lambda: engine.num_ctx_switches().voluntary > looks + 12)
        return before == [each.num_ctx_switches() for each in others]

    wait_for(stand_still_for_three_looks)
