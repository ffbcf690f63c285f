"""The broker and its table of leases. The test plays Dask's scheduler and the agents."""

import asyncio
import pickle
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from dask._task_spec import Task as DaskTask

from gpulease import ClusterError, UnsatisfiableRequestError, task
from gpulease._dask.broker import broker as module
from gpulease._dask.private import handshake
from gpulease._dask.private.scheduled import Graph
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LONGEST_STORY, LeaseState
from gpulease._model.errors import EndCause
from gpulease._model.gpu import GPU, Offer
from gpulease._model.lease import Rerun, StopReason, Usage
from gpulease._model.messages import Depart, Granted, Join, LeaseEnded, Ping, Pong, Question, Revoke, WillLeave
from gpulease._model.settings import Settings

GB = 10**9


class Stage:
    def __init__(self, loop, patch):
        self.loop, self.tasks, self.sent, self.failed, self.answers, self.now = loop, {}, [], {}, {}, 0
        self.dask = dask = create_autospec(DaskScheduler, instance=True, validates=True)
        dask.graph = create_autospec(
            Graph, instance=True, held={}, **{"inputs.return_value": [], "users.return_value": []}
        )
        dask.task.side_effect, dask.task_keys.return_value = self.tasks.get, self.tasks.keys()
        dask.is_held.side_effect = lambda key: self.tasks[key].state == "no-worker"
        dask.dispatch.side_effect = lambda key, *_: self.move(key, "processing")
        dask.fail.side_effect = lambda key, error: (self.failed.update({key: error}), self.move(key, "erred"))
        dask.send.side_effect = lambda _, message: self.sent.append(message)
        dask.answer.side_effect, dask.welcome_worker.return_value = self.answers.update, (set(), {})
        patch.setattr(module, "DaskScheduler", lambda _: dask)
        for name in (
            "_dask.broker.broker",
            *(f"_ledger.broker.{each}" for each in ("broker", "dispatcher", "roster")),
        ):
            patch.setattr(f"gpulease.{name}.now_ms", lambda: self.now)
        self.broker = module.Broker(Settings(), workers_may_join=False)
        loop.run_until_complete(self.broker.start(None))
        self.table = self.broker.table

    def do(self, action, *args, **kwargs):
        async def act():
            action(*args, **kwargs)
            for _ in range(3):
                await asyncio.sleep(0)

        self.loop.run_until_complete(act())

    def say(self, message, worker="a", **plain):
        self.do(self.broker._receive, worker, pickle.dumps(message), **plain)

    def join(self, worker="a", **identity):
        offer = Offer("", worker, (GPU(0, f"GPU-{worker}", "A100", 40 * GB, worker),))
        self.say(Join(offer, None), worker, identity=handshake.identity() | identity)

    def move(self, key, state):
        before, self.tasks[key].state = self.tasks[key].state, state
        self.broker.transition(key, before, state)

    def submit(self, key, client="me", **options):
        function = task(abs, **options)
        self.tasks[key] = SimpleNamespace(
            **dict.fromkeys(("workers", "inputs", "missing_inputs", "hold", "clear_suspicion"), frozenset),
            key=key,
            prefix=key,
            state="released",
            priority=(0, 0),
            resources={},
            actor=False,
            function=function,
            node=DaskTask(key, function),
        )
        self.broker.update_graph(None, client=client, tasks=[key])
        self.do(self.move, key, "no-worker")

    def lease(self, key):
        return [each for each in self.table.leases.values() if each.task.key == key][-1]

    def end(self, key, result="succeeded", seconds=5, **more):
        self.say(LeaseEnded(self.lease(key).grant.lease, result, Usage(seconds, 0, 0), **more))

    def granted(self):
        return [message.key for message in self.sent if isinstance(message, Granted)]

    def story(self, key):
        return [entry["event"] for entry in self.answers[Question.EXPLAIN](key)["story"]]


@pytest.fixture
def stage(monkeypatch):
    with asyncio.Runner() as runner:
        made = Stage(runner.get_loop(), monkeypatch)
        made.join()
        yield made
        runner.run(made.broker.close())
    assert not any(isinstance(error, ClusterError) for error in made.failed.values())


def test_a_cancelled_tasks_gpu_is_handed_on_only_when_its_agent_says_so(stage):
    stage.submit("first", client="you")
    stage.submit("second")
    lease = stage.lease("first")
    assert (lease.state, lease.owner, lease.reason) == (LeaseState.RUNNING, "you", None)
    stage.do(stage.move, "first", "released")
    assert (lease.state, lease.reason) == (LeaseState.LEAVING, StopReason.CANCELLED)
    assert stage.sent[-1] == Revoke(lease.grant.lease, StopReason.CANCELLED) and stage.granted() == ["first"]
    stage.end("first", "stopped")
    assert stage.granted() == ["first", "second"]
    assert stage.story("first") == ["queued", "leased a:0", "stopped: its task was cancelled"]


def test_a_lease_that_is_sent_ahead_runs_when_the_one_before_it_ends(stage):
    for key in "abc":
        stage.submit(key)
    stage.end("a", seconds=0.05)
    assert [stage.lease(key).state for key in "bc"] == [LeaseState.RUNNING, LeaseState.GRANTED]
    stage.end("b", seconds=0.05)
    assert stage.lease("c").state is LeaseState.RUNNING and stage.story("c") == ["queued", "next in line on a:0"]


def test_a_lease_that_passes_the_one_before_it_is_still_said_to_have_started(stage):
    for key in "abc":
        stage.submit(key)
    stage.end("a", seconds=0.05)
    started = []
    stage.table.observer = SimpleNamespace(lease_started=started.append, lease_closed=id, lease_opened=id)
    stage.end("c", seconds=0.05)
    assert [lease.task.key for lease in started] == ["c"]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_try_counts_once_it_has_begun_even_if_its_worker_has_no_usage_for_it(stage, has_begun):
    stage.submit("task")
    lease = stage.lease("task")
    stage.say(LeaseEnded(lease.grant.lease, "stopped", has_begun=has_begun))
    assert (lease.task.restarts, bool(lease.task.setback)) == (has_begun, has_begun)


def test_a_lost_workers_task_rests_for_its_grace(stage):
    stage.submit("task", grace=10)
    stage.join("b")
    stage.do(stage.broker.remove_worker, None, "a")
    stage.do(stage.move, "task", "no-worker")
    for stage.now, tries in ((10_000, 1), (11_000, 2)):
        stage.do(stage.broker._tick)
        assert len(stage.granted()) == tries
    assert stage.sent[-1].restarts == 1
    assert stage.story("task")[2:] == ["stopped: its worker was lost", "queued", "leased b:0"]


@pytest.mark.parametrize(("silence", "rest"), [(4, 10), (30, 590)])
def test_a_silent_worker_that_dask_gives_up_on_has_its_own_time_to_stop_its_task(stage, silence, rest):
    stage.submit("task", grace=10)
    stage.join("b")
    stage.say(Ping(timeout=600))
    stage.do(stage.broker.membership.tick, silence)
    stage.do(stage.broker.remove_worker, None, "a")
    stage.do(stage.move, "task", "no-worker")
    for stage.now, tries in ((1000 * rest - 1000, 1), (1000 * rest + 1000, 2)):
        stage.do(stage.broker._tick)
        assert len(stage.granted()) == tries


def test_a_task_grows_and_its_story_stays_short(stage):
    stage.submit("task", gpu_memory="3GB", grow_on_oom=True)
    stage.end("task", "failed", stop=StopReason.GPU_MEMORY, rerun=Rerun.LARGER)
    assert stage.story("task")[2:] == [
        "failed: it outgrew its share",
        "ran out of GPU memory, and now asks for 6 GB of one GPU",
    ]
    for _ in range(LONGEST_STORY):
        stage.do(stage.move, "task", "no-worker")
        stage.end("task", "failed")
    assert len(stage.story("task")) == LONGEST_STORY and stage.sent[-1].gpu_memory == 6 * GB


def test_what_can_never_run_fails_and_another_version_is_not_listened_to(stage):
    stage.submit("wide", gpus=2)
    assert isinstance(stage.failed["wide"], UnsatisfiableRequestError)
    stage.join("old", protocol="1")
    stage.do(stage.broker._receive, "old", b"no pickle")
    assert [type(each) for each in stage.sent] == [Pong, Pong]
    assert list(stage.broker.ledger.nodes) == ["a"] and "protocol 1" in stage.broker.membership.refusals[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda ledger, booking: setattr(booking.devices[0].state, "booked", 1),
        lambda ledger, booking: setattr(booking.node.counters["cpus"], "used", 0),
        lambda ledger, booking: setattr(booking.queue, "booking_count", 2),
        lambda ledger, booking: ledger.waiting.heads.clear(),
        lambda ledger, booking: booking.leases.clear(),
    ],
)
def test_books_that_do_not_add_up_are_noticed(stage, damage):
    for key in "ab":
        stage.submit(key, cpus=1)
    ledger = stage.broker.ledger
    ledger.validate()
    damage(ledger, *ledger.bookings.values())
    with pytest.raises(AssertionError):
        ledger.validate()


def test_a_task_stops_when_only_its_grace_is_left_and_a_useless_worker_leaves(stage):
    stage.submit("long", grace=100)
    stage.say(WillLeave("7", 150, EndCause.TIME_LIMIT))
    for stage.now, reason in ((49_000, None), (50_000, StopReason.JOB_ENDING)):
        stage.do(stage.broker._tick)
        assert stage.lease("long").reason is reason
    assert stage.dask.warn.call_args.args[1].startswith("Slurm job 7 is at its time limit. The task long")
    stage.end("long", "stopped")
    stage.do(stage.move, "long", "no-worker")
    stage.do(stage.broker._tick)
    assert (stage.granted(), stage.sent[-1]) == (["long"], Depart())


def test_only_tries_that_had_most_of_their_job_count_towards_the_bound(stage):
    def cut_off(worker):
        stage.say(WillLeave("7", 0, None), worker)
        stage.say(LeaseEnded(stage.lease("k").grant.lease, "stopped", Usage(1, 0, 0)), worker)
        stage.do(stage.move, "k", "no-worker")

    stage.submit("k")
    for worker in "bcdefghijklm":
        stage.join(worker)
        stage.say(WillLeave("7", 1000, EndCause.TIME_LIMIT), worker)
    for _ in range(13):
        stage.now += 1000 + stage.now // 10
        cut_off(stage.lease("k").grant.worker)
    assert not stage.failed and stage.table.tasks["k"].job_ends == 2
    for worker in "nopqrstu":
        stage.join(worker)
        cut_off(worker)
    assert "end of 10 Slurm jobs" in str(stage.failed["k"])
