"""A queue and a logout, under the real systemd."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import logind
import pytest
import queues
from work import wait_for

GPULEASE = Path(sys.executable).with_name("gpulease")
USER = "daemon"
JOB = "touch begun; until [ -e go ]; do sleep 0.05; done; touch ended"


@pytest.fixture
def home(scratch):
    if os.geteuid() or not (logind.SYSTEMD.exists() and shutil.which("dbus-daemon") and logind.cgroup_root()):
        pytest.skip("this needs root, systemd, dbus and a cgroup2 tree")
    scratch.chmod(0o777)
    return scratch


def shell(home, line):
    return f"cd {home}; export HOME={home} TMPDIR={home} PATH={GPULEASE.parent}:$PATH; {line}"


def submit(host, home):
    line = f"gpulease submit --gpus 0 '{JOB}'; until [ -e begun ]; do sleep 0.05; done"
    return host.log_in_and_out(USER, shell(home, line))


def ours(home):
    return queues.pids(queues.folder_in(home / ".local/state", 1), "guardian", "engine", "parent")


def jobs(host, home):
    done = host.log_in_and_out(USER, shell(home, "gpulease wait; gpulease jobs --json > jobs"))
    assert done.returncode == 0, done
    return json.loads((home / "jobs").read_text())


@pytest.mark.parametrize(("kills", "lingers"), [(True, True), (False, False)])
def test_it_outlives_a_logout(home, kills, lingers):
    with logind.booted(home, kills=kills) as host:
        if lingers:
            host.run("loginctl", "enable-linger", USER)
        assert "Warning" not in submit(host, home).stderr
        if kills:
            wait_for(lambda: "session-" not in host.run("systemctl", "list-units", "session-*").stdout)
        assert len(ours(home)) == 3
        (home / "go").touch()
        wait_for((home / "ended").exists)
        assert [(job["state"], job["tries"]) for job in jobs(host, home)] == [("succeeded", 1)]


def test_it_says_what_to_do_and_that_is_enough(home):
    with logind.booted(home, kills=True) as host:
        assert "run `loginctl enable-linger` once" in submit(host, home).stderr
        wait_for(lambda: not ours(home))

        (home / "begun").unlink()
        line = "gpulease jobs; until [ -e begun -a -e lingers ]; do sleep 0.05; done"
        with ThreadPoolExecutor() as threads:
            session = threads.submit(host.log_in_and_out, USER, shell(home, line))
            wait_for((home / "begun").exists)
            host.run("loginctl", "enable-linger", USER)
            (home / "lingers").touch()
            assert "enable-linger" in session.result().stderr
        wait_for(lambda: "session-" not in host.run("systemctl", "list-units", "session-*").stdout)
        (home / "go").touch()
        wait_for((home / "ended").exists)
        (job,) = jobs(host, home)
        assert [restart["cause"] for restart in job["restarts"]] == ["its parent process got SIGTERM, as at a shutdown"]
