"""Of jobs that reach for one path at the same moment, all but one ask first."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from work import wait_for

from gpulease._host.child.site import gpulease_table as table
from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.logs import JobLog

JOB = """import sys, time
from gpulease._host.child.site import gpulease_watch as watch
sleep = time.sleep
time.sleep = lambda seconds: print("waits", flush=True) or sleep(seconds)
watch.Recorder(watch.Terms(sys.argv[1])).write(sys.argv[2])
"""


class Jobs:
    """Passes of one loop that write the same file. The test is their engine."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.path = folder, stack, f"{folder}/model"

    def recorder(self, id):
        return self.stack.enter_context(closing(watch.Recorder(watch.Terms(f"0 {id} 1-4 {self.folder}/{id}"))))

    def start(self, id):
        """Return once the job waits or has ended."""
        words = [sys.executable, "-c", JOB, f"0 {id} 1-4 {self.folder}/{id}", self.path]
        job = self.stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
        self.stack.callback(job.kill)
        job.stdout.readline()
        return job

    def log(self, id):
        return JobLog(str(self.folder), str(id), id)

    def questions(self, id):
        return [each.is_asked for each in self.log(id) if each.path == self.path]

    def let_go(self, id):
        self.log(id).answer(str(self.log(id).read(0)[1]))


@pytest.fixture
def jobs(tmp_path):
    with ExitStack() as stack:
        yield Jobs(tmp_path, stack)


@pytest.mark.parametrize("step", ["pwrite", "write"], ids=["table", "log"])
def test_a_job_that_comes_just_before_anothers_entry_asks_after_it(jobs, monkeypatch, step):
    def after_the_second_has_come(*arguments):
        monkeypatch.undo()
        jobs.start(2)
        assert jobs.questions(2) == []
        return getattr(os, step)(*arguments)

    monkeypatch.setattr(os, step, after_the_second_has_come)
    jobs.recorder(1).write(jobs.path)
    assert wait_for(lambda: jobs.questions(2)) == [True]


def test_of_two_that_are_let_go_the_second_asks_again(jobs):
    jobs.recorder(1).write(jobs.path)
    second, _ = jobs.start(2), jobs.start(3)
    jobs.let_go(2)
    assert second.wait() == 0
    jobs.let_go(3)
    wait_for(lambda: len(jobs.questions(3)) == 2)
    assert (jobs.questions(2), jobs.questions(3)) == ([True, False], [True, True])


@pytest.mark.parametrize("number", [errno.EAGAIN, errno.ENOLCK, errno.ENOSYS], ids=errno.errorcode.get)
def test_a_job_is_recorded_though_it_gets_no_lock(jobs, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(table, "_PATIENCE", 0.01)
    jobs.recorder(1).write(jobs.path)
    assert [(each.kind, each.path) for each in jobs.log(1)][1:] == [(watch.CREATED, jobs.path)]
