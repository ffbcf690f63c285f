"""What the engine stores, for the events that a pool gives it."""

import asyncio
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from gpulease._host.child.shell import BatchJob, ShellCommand
from gpulease._jobs.engine import Engine
from gpulease._jobs.feed import Feed, Item
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.store.database import Database
from gpulease._jobs.store.jobs import Jobs, NewJob
from gpulease._jobs.terms import Terms
from gpulease._model.errors import GPULeaseError
from gpulease._model.events import Blame, Finished, Setback, Started, Stopped


class OneJob(Feed):
    is_over = limit = record_history = _pass_check = _job_of_key = _tell = None

    def _terms(self, row):
        return Terms()

    def _item(self, row):
        return Item(
            row.id, "key", ShellCommand("", batch=BatchJob()), CommandOptions({"retries": "1"}), 0, row.round, row.tries
        )


@pytest.fixture
def hear(tmp_path):
    """Gives the events to an engine that has submitted a job with one retry, and returns that job."""
    with closing(Database(tmp_path, durable=False)) as database:
        jobs = Jobs(database)
        jobs.add([NewJob("a", kind="any")])
        feed = OneJob(jobs, remote=False)
        engine = Engine(SimpleNamespace(submit=lambda *_: None), feed)

        def hear(*events):
            while batch := feed.take():
                engine._submit(batch)
            for event in events:
                engine._hear(event)
                engine._record_events()
            return jobs.get(1)

        yield hear


def failing(blame, restarts=0):
    return Started("key", 1, [], restarts), Stopped("key", 2, Setback(blame, blame.name))


FAILED = Finished("key", has_failed=True, error=GPULeaseError("it is so"))


def test_a_try_that_never_began_is_not_counted(hear):
    assert hear(Started("key", 1, [], 0))["tries"] == 1
    job = hear(Stopped("key", has_begun=False))
    assert (job["state"], job["tries"], job["restarts"]) == ("waiting", 0, [])


def test_only_a_failure_of_its_own_uses_a_retry(hear):
    assert hear(*failing(Blame.CUT_OFF), FAILED)["state"] == "waiting"
    assert hear(*failing(Blame.STOPPED), *failing(Blame.FAILED, 1))["state"] == "waiting"
    job = hear(*failing(Blame.FAILED, 2), FAILED)
    assert (job["state"], job["tries"], job["ended"]) == ("failed", 4, 2)
    assert [each["cause"] for each in job["restarts"]] == ["CUT_OFF", "STOPPED", "FAILED"]


def test_a_job_that_is_refused_after_a_stop_fails(hear):
    assert hear(*failing(Blame.STOPPED), FAILED)["reason"] == "it is so"


class ThreeJobs(OneJob):
    def is_over(self, last_asked):
        return False

    def _terms(self, row):
        return Terms(range(1, 4), str(self.jobs.database.folder / "watch"), max_failures=1)

    def _item(self, row):
        return Item(row.id, str(row.id), ShellCommand("true", batch=BatchJob()), CommandOptions({}), 0)


@pytest.mark.parametrize("setback", [None, Setback(Blame.FAILED, "it is so")])
def test_too_many_failures_cancel_no_job_whose_result_is_on_its_way(tmp_path, setback):
    with closing(Database(tmp_path, durable=False)) as database:
        jobs, pool = Jobs(database), AsyncMock(submit=Mock())
        jobs.add([NewJob(name, kind="any") for name in "abc"])
        engine = Engine(pool, ThreeJobs(jobs, remote=False))
        asyncio.run(engine._step())
        for event in (Started("1", 1, [], 0), Stopped("1", 2, setback), Started("2", 2, [], 0), Stopped("2", 3)):
            engine._hear(event)
        engine._hear(FAILED._replace(key="2"))
        asyncio.run(engine._step())
        pool.cancel.assert_called_once_with(["3"])
