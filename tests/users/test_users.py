"""Two real Unix users on one host."""

import json
import os
import signal
import sys
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import queues
import users
import work
from work import Gate, wait_for

import gpulease


@pytest.fixture
def host(cli, scratch, libraries):
    if os.geteuid():
        pytest.skip("acting as other users needs root")
    made = users.Host(scratch, libraries, 2)
    made.gate = Gate(scratch / "gate")
    made.env["DASK_GPULEASE__LEAST_RUN"] = "0"
    for user in made.users:
        user.env |= made.env
        user.gpulease = partial(cli, on=user)
    yield made
    made.gate.open()
    for user in made.users:
        user.gpulease("queue", "stop")
    assert not made.driver.double_bookings()


def hold(host, name):
    return f"{work.COMMAND} 1 {host.gate.folder} {name}"


def status(user):
    return json.loads(user.gpulease("status", "--json").stdout)


def is_seen_waiting(user, by):
    return user.name in [each["user"] for each in status(by)["others_waiting"]]


def test_turns_and_a_wide_job_behind_a_thousand_jobs(host, cli):
    (hog, me), gate = host.users, host.gate
    hog.gpulease("submit", "--priority", 99, "--param", "n=1..1000", hold(host, "hog-{n}"))
    gate.expect("hog-1", "hog-2")
    seen = status(me)
    assert [(gpu["held_by"]["user"], gpu["held_by"]["seconds"] > 0) for gpu in seen["gpus"]] == [(hog.name, True)] * 2
    assert os.stat(f"/proc/{seen['gpus'][0]['held_by']['pid']}").st_uid == hog.home.stat().st_uid
    wait_for(lambda: is_seen_waiting(hog, me))

    me.gpulease("submit", "--param", "n=1..2", hold(host, "me-{n}"))
    wait_for(lambda: is_seen_waiting(me, hog))
    assert f"({hog.name}, pid " in me.gpulease("explain", 1).stdout
    gate.open("hog-1")
    gate.expect("me-1")
    assert gate.arrived() == {"hog-1", "hog-2", "me-1"}
    gate.open("hog-2")  # Now I hold more.
    gate.expect("hog-3")
    gate.open("me-1")
    gate.expect("me-2")

    me.gpulease("submit", "--gpus", 2, hold(host, "wide"))
    wait_for(lambda: [each["gpus"] for each in status(hog)["others_waiting"]] == [2])
    gate.open("me-2")
    wait_for(lambda: f"kept for another gpulease run ({me.name}" in hog.gpulease("explain", 4).stdout)
    gate.open("hog-3")
    gate.expect("wide")
    assert "hog-4" not in gate.arrived()
    gate.open("wide")
    gate.expect("hog-4", "hog-5")


def test_preemptible_work_gives_way_to_another_users_turn(host, cli):
    (filler, me), gate = host.users, host.gate
    line = hold(host, "fill-{n}-$GPULEASE_RESTARTS")
    filler.gpulease("submit", "--preemptible", "--priority", 5, "--param", "n=1..2", line)
    gate.expect("fill-1-0", "fill-2-0")
    mine = cli.start("exec", hold(host, "mine"), on=me)
    gate.expect("mine")
    assert sum(work.is_alive(gate.pid(f"fill-{n}-0")) for n in (1, 2)) == 1
    gate.open("mine")
    gate.expect_count(4)
    gate.open()
    assert (mine.wait(), filler.gpulease("wait").returncode) == (0, 0)
    assert sorted(job["tries"] for job in json.loads(filler.gpulease("jobs", "--json").stdout)) == [1, 2]


def test_what_a_wide_job_collects_is_lent_to_short_jobs_until_it_waits_only_for_those(host, cli):
    (long, wide), gate = host.users, host.gate
    long.gpulease("submit", hold(host, "long"))
    gate.expect("long")
    wide.gpulease("submit", "--gpus", 2, hold(host, "wide"))
    wait_for(lambda: is_seen_waiting(wide, long))
    cli.serve("exec", "--timeout", "1h", hold(host, "hour"), on=long, until="whose turn it is")
    assert long.gpulease("exec", "--timeout", "5m", "true").returncode == 0
    long.gpulease("submit", "--timeout", "5m", "--param", "n=1..2", hold(host, "short-{n}"))
    gate.expect("short-1")
    gate.open("long")
    wait_for(lambda: f"kept for another gpulease run ({wide.name}" in long.gpulease("explain", 3).stdout)
    gate.open("short-1")
    gate.expect("wide")
    assert gate.arrived() == {"long", "short-1", "wide"}


def test_jobs_go_on_while_the_home_is_unreadable(host, cli):
    me, gate = host.users[0], host.gate
    folder = queues.folder_in(me.home / "state", me.home.stat().st_uid)
    me.gpulease("submit", "--param", "n=1..3", f"{hold(host, 'job-{n}')}; echo end")
    gate.expect("job-1", "job-2")
    me.gpulease("queue", "pause")
    waiting = cli.start("wait", on=me)
    assert "paused" in waiting.stderr.readline()
    with queues.unreadable(me.home):
        gate.open("job-1")
        wait_for(lambda: len(queues.pids(folder, "parent")) == 1)
        queues.kill(folder, "engine")
        assert "Still waiting" in waiting.stderr.readline()
    wait_for(lambda: queues.pids(folder, "engine"))
    me.gpulease("queue", "resume")
    gate.open()
    assert waiting.wait() == 0
    assert [job["tries"] for job in json.loads(me.gpulease("jobs", "--json").stdout)] == [1, 1, 1]
    assert work.own(me.gpulease("logs", 1).stdout).endswith("\nend\n")


def test_each_job_has_its_own_submitters_cores_nice_and_ulimit(host):
    me = host.users[0]
    gpulease = Path(sys.executable).with_name("gpulease")
    show = "echo $(nproc) $(nice) $(ulimit -Sn) $(ulimit -Hn) $(ulimit -Sv) $(ulimit -Ht)"
    shells = ["ulimit -n 100 -t 500; taskset -c 0 nice -n 10", "", "ulimit -Sv 4000000; nice -n 3", "taskset -c 0"]
    for id, shell in enumerate(shells, 1):
        me.run("bash", "-c", f'{shell} "$@"', "bash", gpulease, "submit", f"{show}; {hold(host, id)} >/dev/null")
        host.gate.expect(id)
        if id > 1:
            host.gate.open(id)
    host.gate.open()
    assert me.gpulease("wait").returncode == 0
    in_bash = [me.run("bash", "-c", f'{shell} "$@"', "bash", "bash", "-c", show).stdout for shell in shells]
    assert [work.own(me.gpulease("logs", id).stdout) for id in range(1, 5)] == in_bash
    assert len(set(in_bash)) == 4 or len(os.sched_getaffinity(0)) == 1


def test_a_suspended_run_blocks_nobodys_turn(host, cli):
    (sleeper, me), gate = host.users, host.gate
    cli.start("exec", hold(host, "long"), on=me)
    gate.expect("long")
    (sleeper.home / "wide.txt").write_text("sh -c true\n")
    run = cli.start("run", "wide.txt", "--gpus-per-task", 2, on=sleeper)
    wait_for(lambda: is_seen_waiting(sleeper, me))
    cli.serve("exec", hold(host, "next"), on=me, until=f"({sleeper.name}, pid {run.pid}), whose turn it is")
    run.send_signal(signal.SIGSTOP)
    gate.expect("next")
    run.send_signal(signal.SIGCONT)
    gate.open()
    assert run.wait() == 0


def test_nobody_reads_adds_or_cancels_anothers_jobs(host, cli):
    (owner, other), gate = host.users, host.gate
    owner.gpulease("submit", f"echo SECRET; {hold(host, 'queued')}", env={"TOKEN": "SECRET"})
    (owner.home / "jobs.txt").write_text(f"{hold(host, 'run')} # SECRET\n")
    run = cli.start("run", "jobs.txt", on=owner)
    gate.expect("queued", "run")
    (other.home / "gpulease-runs").symlink_to(owner.home / "gpulease-runs")

    seen = other.gpulease("status", "--json")
    assert ([gpu["held_by"]["user"] for gpu in json.loads(seen.stdout)["gpus"]], "SECRET" in seen.stdout) == (
        [owner.name] * 2,
        False,
    )
    same_place = {"DASK_GPULEASE__QUEUE_DIR": f"{owner.home}/state/gpulease"}
    for arguments in (
        ("submit", "true"),
        ("cancel", 1),
        ("logs", 1),
        ("cancel", 1, "--run-dir", "gpulease-runs/jobs-1"),
    ):
        done = other.gpulease(*arguments, env=same_place)
        assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert other.run("grep", "-rl", "SECRET", owner.home / "state").stdout == ""

    fetch = (sys.executable, "-c", "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read())")
    assert "403" in other.run(*fetch, status(owner)["dashboard"]).stderr  # The run's
    gate.open("run")
    assert run.wait() == 0
    assert other.run("grep", "-rl", "SECRET", owner.home / "gpulease-runs").stdout == ""
    assert other.gpulease("report", "gpulease-runs/jobs-1").returncode == 2
    page = status(owner)["dashboard"]
    assert "SECRET" in owner.run(*fetch, f"{page}.json").stdout
    for address in (f"{page}.json", page.replace("/gpus", "/info/main/workers.html")):
        assert "403" in other.run(*fetch, address).stderr


def test_the_pages_of_a_cluster_from_python_are_for_its_owner_alone(host, start):
    page = gpulease.status(start(simulate=1, dashboard_address="127.0.0.1:0"))["dashboard"]
    fetch = (sys.executable, "-c", "import sys, urllib.request as u; u.urlopen(sys.argv[1])")
    for address in (f"{page}.json", page.replace("/gpus", "/info/main/workers.html")):
        assert urllib.request.urlopen(address).status == 200
        assert "403" in host.users[0].run(*fetch, address).stderr
