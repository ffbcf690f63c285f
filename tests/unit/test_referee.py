"""Whom the referee dooms, for records in an order that real jobs only have by chance."""

import time
from contextlib import closing

import pytest

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.store.database import Database
from gpulease._jobs.store.jobs import Jobs, NewJob, Running
from gpulease._jobs.terms import Lane, Terms
from gpulease._jobs.watch.referee import Referee


@pytest.fixture
def doomed_after(tmp_path):
    """Two passes run. It adds a record of port 5 to one, and returns the doomed jobs."""
    with closing(Database(tmp_path, durable=False)) as database:
        jobs = Jobs(database)
        jobs.add([NewJob("a"), NewJob("b")])
        referee = Referee(str(tmp_path / "watch"), jobs.progress, len, remote=False)
        running = [Running(id, 0, time.time(), [], 1) for id in (1, 2)]
        for id in (1, 2):
            referee.take(id, Terms(range(1, 3), key=str(id), lanes=(Lane(1, 1, id, id + 1, 3),)))

        def doomed_after(id, kind):
            with open(tmp_path / f"watch/{id}{watch.LOG}", "ab") as log:
                log.write(watch.encode(kind, "port 5 of here"))
            referee.review(running, {}, [])
            return set(referee.books.doomed)

        yield doomed_after
        referee.close()


def test_a_job_runs_again_if_a_doomed_one_may_have_taken_its_port(doomed_after):
    assert doomed_after(1, watch.BOUND) == set()
    assert doomed_after(2, watch.CONNECTED) == {2}
    assert doomed_after(2, watch.BOUND) == {1, 2}
