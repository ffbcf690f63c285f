"""The stored list of jobs, and their ids."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from gpulease import InputError
from gpulease._cli.flags import parse_ids
from gpulease._jobs.store.database import FILE, Database, StorageError
from gpulease._jobs.store.jobs import Ending, Jobs, JobState, NewJob, Running
from gpulease._jobs.store.restarts import Restart, used_in
from gpulease._model.events import Blame, Setback


@pytest.fixture
def jobs(tmp_path):
    with closing(Database(tmp_path, durable=False)) as database:
        yield Jobs(database)


def states(jobs):
    return "".join(job["state"][:2] + " " for job in jobs.listed("true ORDER BY id")).strip()


def ready(jobs):
    return [id for (id,) in jobs.database.rows("SELECT id FROM jobs WHERE is_ready ORDER BY id")]


def end(jobs, id, state=JobState.SUCCEEDED):
    jobs.record([], [Ending(id, jobs.database.value("SELECT round FROM jobs WHERE id = ?", id), state)])


def test_what_follows_a_failure_is_skipped_and_comes_back_with_a_retry(jobs):
    assert jobs.add([NewJob("a"), NewJob("b"), NewJob(None, after=[0, 1]), NewJob("c", after=[2])]) == [1, 2, 3]
    assert jobs.add([NewJob("d")], after=[3]) == [4]
    assert (ready(jobs), sorted(jobs.awaited_by(3))) == ([1, 2], [1, 2])
    end(jobs, 1)
    end(jobs, 2, JobState.FAILED)
    assert (states(jobs), jobs.get(4)["reason"]) == ("su fa sk sk", "job 2 did not succeed")
    with pytest.raises(InputError, match="Job 4 would be skipped: job 2"):
        jobs.retry([4])
    jobs.cancel([4])
    jobs.retry([2])
    assert (states(jobs), ready(jobs)) == ("su wa wa ca", [2])
    end(jobs, 2)
    assert ready(jobs) == [3]


def test_a_result_from_before_a_cancel_or_retry_does_not_count(jobs):
    jobs.add([NewJob("a")])
    jobs.record([running := Running(1, 0, time.time(), ["host:0"], 1)], [])
    jobs.cancel([1])
    jobs.record([running], [Ending(1, 0, JobState.SUCCEEDED)])
    assert (states(jobs), jobs.any_going_on(), jobs.clear(time.time())) == ("ca", True, 0)
    jobs.retry([1])
    jobs.record([], [Ending(1, 0, JobState.FAILED)])
    assert (states(jobs), ready(jobs), jobs.get(1)["tries"]) == ("wa", [1], 1)


def test_clearing_keeps_what_is_unfinished_and_never_reuses_an_id(jobs, tmp_path):
    (tmp_path / "logs").mkdir()
    jobs.add([NewJob("a", context=jobs.context_id({"secret": 1})), NewJob("b"), NewJob("c", after=[0, 1])])
    (tmp_path / "logs/1.log").touch()
    end(jobs, 1)
    assert (jobs.clear(time.time() - 60), jobs.clear(time.time() + 1)) == (0, 1)
    assert not list(tmp_path.glob("logs/*")) and not jobs.database.rows("SELECT * FROM contexts")
    end(jobs, 2)
    assert ready(jobs) == [3]
    end(jobs, 3)
    assert (jobs.clear(time.time() + 1), jobs.add([NewJob("d")])) == (2, [4])
    with pytest.raises(InputError, match="There is no job 3"):
        jobs.add([NewJob("e")], after=[4, 3])
    assert states(jobs) == "wa"


@pytest.mark.parametrize("seed", range(10))
def test_a_job_is_ready_exactly_when_all_that_it_follows_have_succeeded(jobs, seed):
    chance, after = random.Random(seed), {}
    for _ in range(300):
        now = {job["id"]: JobState(job["state"]) for job in jobs.listed("true")}
        for id, state in now.items():
            before = {now[each] for each in after[id]}
            if state in (JobState.WAITING, JobState.SKIPPED):
                assert (state is JobState.SKIPPED) == bool(before - {JobState.WAITING, JobState.SUCCEEDED})
                assert (id in ready(jobs)) == (before <= {JobState.SUCCEEDED})
        action, bad = chance.random(), [id for id in now if now[id] in (JobState.FAILED, JobState.CANCELLED)]
        if action < 0.15 or not now:
            earlier = chance.sample(list(now), min(len(now), chance.randint(0, 3)))
            after[jobs.add([NewJob("x")], earlier)[0]] = earlier
        elif action < 0.25:
            jobs.cancel([chance.choice(list(now))])
        elif action < 0.45 and bad:
            jobs.retry(bad)
        elif ids := ready(jobs):
            end(jobs, chance.choice(ids), chance.choice([JobState.SUCCEEDED, JobState.SUCCEEDED, JobState.FAILED]))


def test_a_job_is_not_cleared_while_one_that_stays_was_skipped_because_of_it(jobs):
    jobs.add([NewJob("a"), NewJob(None, after=[0]), NewJob("b", after=[1]), NewJob("unrelated")])
    end(jobs, 1, JobState.FAILED)
    end(jobs, 3, JobState.FAILED)
    moment = time.time()
    jobs.add([NewJob("c")], after=[2])
    assert jobs.clear(moment) == 1
    jobs.retry([1])
    assert (states(jobs), ready(jobs)) == ("wa wa wa", [1])


def test_a_job_can_be_retried_if_an_earlier_version_has_cleared_the_one_that_it_came_after(jobs):
    jobs.add([NewJob("a"), NewJob("b", after=[0])])
    end(jobs, 1, JobState.FAILED)
    jobs.database.rows("DELETE FROM jobs WHERE id = 1")
    jobs.retry([2])
    assert ready(jobs) == [2]


def test_each_restart_is_counted_once_and_a_retry_counts_anew(jobs):
    def used(round):
        return used_in(json.loads(jobs.database.value("SELECT details FROM jobs")), round)

    jobs.add([NewJob("a")])
    setbacks = [Setback(blame, blame.name) for blame in (Blame.FAILED, Blame.STOPPED, Blame.CUT_OFF, Blame.CUT_OFF)]
    restarts = [Restart(1, 0, number, 5, setback) for number, setback in enumerate(setbacks, 1)]
    jobs.record([], [], restarts[:3])
    jobs.record([], [], restarts)
    assert used(0) == (1, 2)
    assert jobs.get(1)["restarts"][:2] == [
        {"try": 1, "time": 5, "cause": "FAILED"},
        {"try": 2, "time": 5, "cause": "STOPPED"},
    ]
    end(jobs, 1, JobState.FAILED)
    jobs.retry([1])
    assert (used(1), len(jobs.get(1)["restarts"])) == ((0, 0), 4)


def test_ctrl_z_takes_effect_only_once_a_change_is_stored(jobs, tmp_path):
    source = """
import os, pathlib, signal, sys
from gpulease._jobs.store.database import Database
database = Database(pathlib.Path(sys.argv[1]))
with database.transaction():
    database.set_note("note", "stored")
    os.kill(os.getpid(), signal.SIGTSTP)
"""
    with subprocess.Popen([sys.executable, "-c", source, tmp_path], process_group=0) as writer:
        try:
            assert os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
            assert jobs.database.note("note") == "stored"
        finally:
            writer.kill()


def test_a_full_disk_stores_nothing_of_a_change(jobs):
    jobs.add([NewJob("kept")])
    jobs.database.rows(f"PRAGMA max_page_count = {jobs.database.value('PRAGMA page_count')}")
    with pytest.raises(StorageError, match="make room"):
        jobs.add([NewJob("x" * 1000)] * 100)
    assert jobs.add([NewJob("next")]) == [2]


def test_another_version_and_a_damaged_file_are_named_and_left(tmp_path):
    Database(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / FILE)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match=r"has format version 2.* Upgrade"):
        Database(tmp_path)
    (tmp_path / FILE).write_text("my notes" * 100)
    with pytest.raises(InputError, match="is damaged"):
        Database(tmp_path)
    assert (tmp_path / FILE).read_text() == "my notes" * 100


def test_ids():
    assert parse_ids(["3,4", "7\n8\n", "10-12", "3"]) == [3, 4, 7, 8, 10, 11, 12]
    for bad in ("", "x", "-1", "3-", "5-3", "1-9999999", "9" * 30, "٣"):
        with pytest.raises(InputError):
            parse_ids([bad])
