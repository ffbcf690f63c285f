"""A queue that never sleeps keeps nothing in memory for the jobs that have ended."""

import json
import os
import signal

import pytest
import queues
from work import wait_for

pytestmark = pytest.mark.slow

# Python imports this as it starts. Most dicts and tuples are not tracked, so they are found through their holders.
COUNTER = """
import collections, functools, gc, json, os, signal, sys

def count(*_):
    for each in gc.get_objects():  # A cache with a bound takes too long to fill.
        if isinstance(each, functools._lru_cache_wrapper) and each.cache_info().maxsize:
            each.cache_clear()
    gc.collect()
    found = {}
    todo = gc.get_objects()
    while todo:
        each = todo.pop()
        if id(each) not in found and each is not found and each is not todo:
            found[id(each)] = each
            todo += gc.get_referents(each)
            todo += each.keys() if type(each) is dict else ()
    with open("objects.new", "w") as file:
        json.dump(collections.Counter(type(each).__name__ for each in found.values()), file)
    os.rename("objects.new", "objects.json")

if "engine" in sys.orig_argv:
    signal.signal(signal.SIGUSR2, count)
"""
JOBS = 150  # More than the 100 cancelled timers that asyncio may keep


def objects_of_engine(queue):
    path = queue.folder / "objects.json"
    path.unlink(missing_ok=True)
    queue.here("status")  # Once it answers, it has finished with the last result.
    queues.send(queues.pids(queue.folder, "engine"), signal.SIGUSR2)
    wait_for(path.exists)
    counts = json.loads(path.read_text())
    del counts["ReferenceType"]  # sqlite3 drops those to its dead cursors only now and then.
    return counts


def test_the_engine_keeps_no_object_for_a_job_that_has_ended(queue, pool, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text(COUNTER)
    path = os.pathsep.join(filter(None, [str(tmp_path / "lib"), os.environ.get("PYTHONPATH")]))
    settings = {"DASK_GPULEASE__HISTORY": "10"}
    queue("queue", "start", "--simulate", 4, env={"PYTHONPATH": path, **settings})
    queue.here("submit", "--gpus", 0, "sleep 1000")
    (tmp_path / "train").symlink_to("/bin/true")

    def work(round):
        """Run jobs that name ports, follow others and count their failures."""
        first = 20_000 + JOBS * round
        sweep = ("--param", f"port={first}..{first + JOBS - 1}", "--max-failures", 1)
        ids = queue.here("submit", *sweep, "--", "./train", "--port", "{port}").stdout.split()
        ids += queue.here("submit", *sweep, "--after", ids[-1], "--", "./train", "{port}").stdout.split()
        assert queue("wait", *ids).returncode == 0
        return objects_of_engine(queue)

    work(0)
    before = work(1)
    after = work(2)
    growth = {name: count - before.get(name, 0) for name, count in after.items() if count != before.get(name)}
    assert max(growth.values(), default=0) < JOBS - 20, json.dumps(growth)
