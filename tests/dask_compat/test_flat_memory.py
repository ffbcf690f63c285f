"""Nothing grows with the number of tasks, once the bounded histories are full."""

import os

import dask
import psutil
import pytest
from distributed import Client, span
from work import wait_for

import gpulease
from gpulease._dask.broker import outputs
from gpulease._dask.private import records
from gpulease._ledger.broker.history import History
from gpulease._model.events import Try

SHORT_LOGS = {
    "distributed.admin.low-level-log-length": 5,
    "distributed.diagnostics.computations.max-history": 5,
}


@pytest.fixture
def client(start_here, monkeypatch):
    for name in ("_MOST_SPANS", "_MOST_ENTRIES", "_MOST_SPLIT_KEYS"):
        monkeypatch.setattr(records, name, 5)
    monkeypatch.setattr(records, "_INTERVAL_MS", 50)
    with dask.config.set(SHORT_LOGS):
        return start_here(simulate=2)


async def sizes(client):
    scheduler, (worker,) = client.cluster.scheduler, client.cluster.workers.values()
    spans = scheduler.extensions["spans"]
    tables = [spans.spans, spans.root_spans, spans.spans_search_by_name, spans.spans_search_by_tag]
    tables += [scheduler.task_prefixes, scheduler.cumulative_worker_metrics, scheduler.computations[-1].groups]
    for each in list(spans.spans.values()):
        submissions = each.metadata["collections"] if each.metadata else ()
        tables += [each.groups, each.children, each._cumulative_worker_metrics, submissions]
    tables += [topic.subscribers for topic in scheduler._broker._topics.values()]
    tables += scheduler.extensions["stealing"].unknown_durations.values()
    tables += [worker.digests_total, worker.digests_max, worker.state.task_counter.cumulative_elapsed()]
    return [len(table) for table in tables]


def word(number):
    return "".join("ghijklmnop"[int(digit)] for digit in str(number))


@pytest.mark.parametrize("cluster_is", ["idle between tasks", "always busy"])
def test_dasks_records_of_finished_work_are_bounded(client, gate, cluster_is):
    busy = client.submit(gpulease.task(gate.hold), "busy") if cluster_is == "always busy" else None
    for number in range(60):
        assert client.submit(gpulease.task(abs), -number, key=f"plain{word(number)}").result() == number
    with span("service"):
        for number in range(60):
            with span(f"request {number}"):
                assert client.submit(gpulease.task(abs), -number, key=f"named{word(number)}").result() == number
    wait_for(lambda: max(client.sync(sizes, client)) < 30)
    assert client.cluster.scheduler.extensions["spans"].merge_all().cumulative_worker_metrics  # As the dashboard asks
    gate.open()
    assert not busy or not busy.exception()


def test_clients_that_have_left_and_tasks_that_never_succeed_are_forgotten(client):
    for number in range(40):
        with Client(client.cluster, set_as_default=False) as visitor:
            assert visitor.submit(gpulease.task(divmod), number, 0).exception()
    wait_for(lambda: max(client.sync(sizes, client)) < 30)


def test_a_worker_that_has_left_is_forgotten(client):
    scheduler = client.cluster.scheduler
    stealing, (worker,) = scheduler.extensions["stealing"], scheduler.workers.values()
    stealing.in_flight_occupancy[worker] = stealing.in_flight_tasks[worker] = 0  # As each round of stealing does
    client.retire_workers([worker.address])
    wait_for(lambda: not (stealing.in_flight_occupancy or stealing.in_flight_tasks))


def test_only_the_latest_released_tasks_keep_their_output(start_here, monkeypatch):
    monkeypatch.setattr(outputs, "_MOST_FORGOTTEN", 5)
    client = start_here(simulate=2)
    held = client.submit(gpulease.task(print), "held")
    for number in range(60):
        assert not client.submit(gpulease.task(print), number).exception()
    assert len(client.cluster.scheduler.plugins["gpulease"]._outputs._kept) < 30
    assert gpulease.logs(held) == "held\n"


def test_holes_in_the_heap_go_back_to_the_system(script):
    source = """
import psutil
from gpulease._dask.private.records import trim_heap
blocks = [b"x" * 50_000 for _ in range(2000)]
del blocks[:-1]
before = psutil.Process().memory_info().rss
trim_heap()
print(before - psutil.Process().memory_info().rss)
"""
    assert int(script(source)) > 50 * 10**6


def test_ended_orphans_do_not_pile_up_in_a_warm_process(client):
    def leave_one(_):
        os.system("true &")
        wait_for(lambda: all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.Process().children()))
        return len(psutil.Process().children())

    assert max(client.gather(client.map(gpulease.task(leave_one, gpus=2), range(40)))) < 30


def test_a_runner_keeps_no_copy_of_its_earlier_leases(script):
    source = """
import os, psutil, subprocess
from gpulease._host.child.current import enter_lease
before = psutil.Process().memory_info().rss
for number in range(100_000):
    enter_lease(f"{number:0300}")
print(psutil.Process().memory_info().rss - before, int(os.environ["GPULEASE_LEASE"]))
print(int(subprocess.check_output(["printenv", "GPULEASE_LEASE"])))
"""
    grown, *seen = map(int, script(source).split())
    assert grown < 5 * 10**6
    assert seen == [99_999] * 2


def test_a_worker_that_reports_on_a_pruned_span_stays(client):
    (worker,) = client.cluster.workers.values()
    worker.digest_metric(("execute", "a span that is gone", "train", "other", "seconds"), 1)
    client.sync(worker.heartbeat)
    assert client.submit(gpulease.task(abs), -1).result() == 1


def test_a_long_history_gives_the_latest_tries_whole():
    history = History(2345)
    tries = [Try(f"task-{n}", ("GPU-0",), n, n, n + 1, "failed" if n % 700 == 0 else "succeeded") for n in range(5000)]
    for number, made in enumerate(tries):
        history.add(f"client {number % 2}", made, "an error" * (made.result == "failed"))
    tries = [made._replace(detail="an error" * (made.result == "failed")) for made in tries]
    assert history.after(0) == tries[-2345:]
    assert history.after(3000, "client 1") == tries[3001::2]
    assert history.after(5000) == []
    assert history.since(3501, most=9999) == tries[3500:]
    assert history.since(0, most=3) == tries[-3:]
