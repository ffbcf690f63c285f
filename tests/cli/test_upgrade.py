"""Upgrading gpulease under a queue that has work, with pip, in an environment of its own."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv

import pytest
import queues
from conftest import ROOT
from work import is_alive, own, wait_for

import gpulease

pytestmark = pytest.mark.slow
RELEASE = "37d957c"


class Environment:
    """It has a gpulease of its own, and the tests' other packages."""

    def __init__(self, folder):
        self.folder, self.cwd = folder, folder.parent
        venv.create(folder, symlinks=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "others.pth").write_text(sysconfig.get_path("purelib"))

    def install(self, source):
        options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--force-reinstall"]
        subprocess.run([self.folder / "bin/python", "-m", "pip", "install", *options, source], check=True)

    def __call__(self, *arguments):
        command = [self.folder / "bin/gpulease", *map(str, arguments)]
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.cwd, env=env, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def jobs(self):
        return json.loads(self("jobs", "--json").stdout)


@pytest.fixture
def installed(tmp_path, queue):
    return Environment(tmp_path / "environment")


def this_version(folder):
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")):
        shutil.copy(path, folder)
    return folder


def released(folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit {RELEASE}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def job(name):
    """It needs no gpulease, which is missing for a moment."""
    return f"echo {name} >> starts; until [ -e open-{name} ]; do sleep 0.05; done; echo $MINE {name}"


def starts(folder):
    return (folder / "starts").read_text().split() if (folder / "starts").exists() else []


@pytest.mark.parametrize("loses_engine", [False, True])
def test_work_queued_with_the_release_finishes(installed, queue, driver, tmp_path, monkeypatch, loses_engine):
    driver.add(1)
    monkeypatch.setenv("MINE", "mine")
    installed.install(released(tmp_path / "released"))
    assert installed("--version").stdout == "gpulease 0.1.0\n"
    installed("submit", job("a"))
    installed("submit", "--after", 1, job("b"))
    installed("submit", "--param", "n=3..4", "--priority", -1, "echo {n}")
    wait_for(lambda: starts(tmp_path) == ["a"])
    old = queues.pids(queue.folder, "guardian", "engine")

    installed.install(this_version(tmp_path / "new"))
    submitted = installed("submit", "--after", 2, "echo new")
    assert (submitted.stdout, "is run by an earlier version" in submitted.stderr) == ("5\n", True)
    assert "would end with it" in installed("queue", "restart").stderr
    if loses_engine:  # Its guardian can start no other.
        queues.kill(queue.folder, "engine")
        wait_for(lambda: installed.jobs()[0]["tries"] == 2)
    for name in "ab":
        (tmp_path / f"open-{name}").touch()
    assert installed("wait").returncode == 0
    assert starts(tmp_path) == ["a", *["a"] * loses_engine, "b"]
    assert [own(installed("logs", id).stdout) for id in range(2, 6)] == ["mine b\n", "3\n", "4\n", "new\n"]
    assert installed("submit", "true").stdout == "6\n"
    assert installed("wait").returncode == 0
    assert not any(map(is_alive, old))
    assert not driver.double_bookings()


def test_the_next_build_takes_over_under_a_running_job(installed, queue, driver, tmp_path):
    driver.add(1)
    source = this_version(tmp_path / "source")
    installed.install(source)
    installed("submit", f"{job('a')}; exit 4")
    installed("submit", job("b"))
    wait_for(lambda: starts(tmp_path) == ["a"])
    old = queues.pids(queue.folder, "guardian", "engine", "template")

    # The same version, in which nothing that is pickled has its name any more.
    for path in source.rglob("*.py*"):
        text = path.read_text().replace("ShellCommand", "Command2").replace("Assignment", "Assignment2")
        path.write_text(text.replace('PROTOCOL = "', 'PROTOCOL = "next ').replace("It is running", "It works"))
    installed.install(source)
    explained = installed("explain", 1)
    assert f"Restarting your queue with the gpulease that is installed now ({gpulease.__version__})" in explained.stderr
    assert explained.stdout.startswith("It works on ")
    wait_for(lambda: not any(map(is_alive, old)))
    assert installed("jobs").stderr == ""

    for name in "ab":
        (tmp_path / f"open-{name}").touch()
    assert installed("wait").returncode == 1
    assert [(job["reason"], job["tries"]) for job in installed.jobs()] == [("exited with status 4", 1), ("", 1)]
    assert starts(tmp_path) == ["a", "b"]


def test_a_job_fails_once_though_gpulease_was_moved_away(queue, gate, tmp_path):
    env = queues.install(tmp_path / "lib")
    queue("queue", "start", "--simulate", 1, env=env)
    queue("submit", f"{job('a')}; exit 1", env=env)
    queue("submit", f"{job('b')}; exit 1", env=env)
    wait_for(lambda: starts(tmp_path) == ["a"])
    (tmp_path / "lib").rename(tmp_path / "away")
    for name in "ab":
        (tmp_path / f"open-{name}").touch()
    wait_for(lambda: not queues.pids(queue.folder, "guardian", "engine"))
    assert [(job["reason"], job["tries"]) for job in queue.jobs().values()] == [("exited with status 1", 1)] * 2


def test_of_two_installations_the_newer_keeps_the_queue(queue, tmp_path):
    newer = queues.install(tmp_path / "lib")
    (tmp_path / "lib/gpulease/__init__.py").touch()
    queue("queue", "start", "--simulate", 1)
    queue("submit", job("a"))
    assert "Restarting" in queue("jobs", env=newer).stderr
    assert [queue("status", env=env).stderr for env in ({}, newer)] == ["", ""]
