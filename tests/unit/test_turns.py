"""The rule for turns, the board on which runs show their entries, and pre-emption within one ledger."""

import itertools
import json
import math
import os
import random
import socket
import uuid
from contextlib import ExitStack, closing

import pytest
from test_ledger import Desk, offer
from work import wait_for

from gpulease._host.turns import board as boards
from gpulease._host.turns import turns as turn_taking
from gpulease._host.turns.board import Board
from gpulease._host.turns.locks import HostLocks, QueueLocks
from gpulease._ledger.leases import LeaseTable, TaskRecord
from gpulease._ledger.ledger import Ledger, wants_on
from gpulease._ledger.preemption import to_preempt
from gpulease._ledger.records import Adopted, Demand, Grant, Ticket
from gpulease._model.gpu import Condition, Other, Standing
from gpulease._model.lease import StopReason
from gpulease._model.options import parse_request
from gpulease._model.request import SHORT, ModelSpec
from gpulease._model.turns import Entry, Hold, TurnAssignment, Want, fewest

NOW, ALL = 1000, "abcd"


def run(name, user, held=(), *wants, priority=0, yields_at=math.inf, **more):
    """`held` has a text for each task, with a letter for each of its GPUs."""
    holds = tuple(Hold(n, tuple(gpus), n, priority, yields_at) for n, gpus in enumerate(held))
    return Entry(name, user, 1, tuple(ALL), holds=holds, wants=wants, **more)


def want(needs=1, tasks=1, since=500, gpus=ALL, **more):
    return Want(tuple(gpus), needs, tasks, since, **more)


def kept(*entries, served=None, **more):
    return {gpu: entry.run for gpu, entry in TurnAssignment(entries, NOW, served or {}, **more).kept.items()}


def stopped(*entries):
    return sorted("".join(each.hold.gpus) for each in TurnAssignment(entries, NOW, {}).to_stop)


def test_the_user_who_holds_the_fewest_is_next_whatever_the_priority():
    hog = run("hog", 1, "abc", want(tasks=1000, since=0, priority=99))
    assert kept(hog, run("me", 2, (), want())) == {"d": "me"}
    hog = run("hog", 1, "a", want(tasks=1000, since=0))
    assert sorted(kept(hog, run("me", 2, (), want(tasks=9))).values()) == ["hog", "me", "me"]


def test_more_runs_give_a_user_no_more_turns():
    many = [run(f"exec-{n}", 1, (), want(since=n)) for n in range(9)]
    assert kept(*many, run("held", 1, "abc"), run("me", 2, (), want())) == {"d": "me"}
    one = [each._replace(wants=(want(since=0, gpus="a"),)) for each in many]
    assert kept(*one, run("me", 2, (), want(gpus="a")), served={1: 600}) == {"a": "me"}


def test_among_one_users_runs_priority_counts_and_then_who_holds_the_fewest():
    queue = run("queue", 1, "abc", want(tasks=1000, since=0))
    assert kept(queue, run("exec", 1, (), want())) == {"d": "exec"}
    assert kept(queue, run("exec", 1, (), want(priority=-1))) == {"d": "queue"}


def test_nothing_is_kept_for_a_frozen_run_nor_for_a_task_that_waits_for_a_lost_gpu():
    hog = run("hog", 1, "ab", want(tasks=9))
    assert kept(hog, run("wide", 2, (), want(4))) == {"c": "wide", "d": "wide"}
    assert kept(hog, run("wide", 2, (), want(4), is_frozen=True)) == {"c": "hog", "d": "hog"}
    assert kept(hog, run("wide", 2, (), want(4)), locked="c", lost="c") == {"d": "hog"}
    assert kept(hog, run("pinned", 2, (), want(gpus="a"))) == {"c": "hog", "d": "hog"}


@pytest.mark.parametrize("seed", range(20))
def test_no_wide_task_starves_among_streams_and_all_agree(seed):
    chance = random.Random(seed)
    widths = {user: chance.randint(1, 4) for user in range(chance.randint(2, 6))}
    holds, served, starts = {user: [] for user in widths}, {}, []
    for now in range(1, 400):
        entries = [
            Entry(str(user), user, 1, holds=tuple(holds[user]), wants=(want(widths[user], 99, 0),)) for user in widths
        ]
        deal = TurnAssignment(entries, now, served)
        assert TurnAssignment(chance.sample(entries, len(entries)), now, served).kept == deal.kept
        for user, width in widths.items():
            if len(gpus := [gpu for gpu, entry in deal.kept.items() if entry.user == user]) >= width:
                holds[user].append(Hold(now, tuple(gpus[:width]), now))
                served[user] = now
                starts.append(user)
        if chance.random() < 0.7 and (running := [(user, hold) for user in holds for hold in holds[user]]):
            user, hold = chance.choice(running)
            holds[user].remove(hold)
            served[user] = now + 0.5
    assert len(starts) > 100 and all(set(starts[at : at + 40]) == set(widths) for at in range(len(starts) - 40))


def test_preemptible_work_gives_way_to_a_turn_with_as_few_tasks_as_will_do():
    filler = run("filler", 1, ["a", "b", "cd"], yields_at=0)
    assert stopped(filler, run("me", 2, (), want())) == ["cd"]  # The youngest
    assert stopped(filler, run("me", 2, (), want(2))) == ["cd"]
    assert len(stopped(filler, run("me", 2, (), want(3)))) == 2
    assert stopped(run("filler", 1, ALL, yields_at=0), run("me", 2, (), want(tasks=99))) == ["c", "d"]
    assert stopped(run("filler", 1, "abc", yields_at=0), run("me", 2, (), want())) == []  # One is free.
    assert stopped(run("filler", 1, "abc", yields_at=0), run("firm", 3, "d"), run("me", 2, (), want(4))) == []
    assert stopped(run("filler", 1, ALL, yields_at=NOW + 1), run("me", 2, (), want())) == []
    leaving = run("filler", 1, ALL, yields_at=0)
    leaving = leaving._replace(holds=(leaving.holds[0]._replace(is_leaving=True), *leaving.holds[1:]))
    assert stopped(leaving, run("me", 2, (), want())) == []


def test_preemptible_work_does_not_swap_for_ever():
    filler = run("filler", 1, "a", yields_at=0)
    assert stopped(filler, run("me", 2, (), want(gpus="a"))) == ["a"]
    assert stopped(filler, run("me", 2, (), want(gpus="a", preemptible=True))) == []
    assert stopped(run("filler", 1, ALL, yields_at=0), run("me", 2, (), want(tasks=9, preemptible=True))) == ["c", "d"]
    assert stopped(filler, run("mine", 1, (), want(gpus="a"))) == []
    assert stopped(filler, run("mine", 1, (), want(gpus="a", priority=1))) == ["a"]


def test_gpus_are_lent_only_while_the_wide_task_waits_for_work_that_cannot_be_stopped():
    wide = run("wide", 2, (), want(4))
    assert TurnAssignment([run("firm", 1, "a"), wide], NOW, {}).lent == set("bcd")
    assert TurnAssignment([run("filler", 1, "a", yields_at=NOW + 1), wide], NOW, {}).lent == set()


@pytest.mark.parametrize(("ends_in", "lent"), [(math.inf, "cd"), (SHORT + 1, "cd"), (SHORT, "")])
def test_short_tasks_borrow_only_while_the_wide_task_waits_for_a_longer_one(ends_in, lent):
    holder = run("holder", 1)._replace(holds=(Hold(0, ("a",), 0, ends_at=NOW + ends_in),))
    borrower = run("borrower", 3)._replace(holds=(Hold(0, ("b",), 0, ends_at=NOW + 60),))
    assert TurnAssignment([holder, borrower, run("wide", 2, (), want(4))], NOW, {}).lent_briefly == set(lent)


def test_an_entry_is_the_same_to_versions_that_know_no_timeouts():
    entry = run("run", 1, "a")._replace(holds=(Hold(7, ("a",), 5, ends_at=60),))
    *_, holds, _, _ = fields = json.loads(boards._pack(entry))
    assert (len(fields), holds) == (8, [[7, ["a"], 5, 0, math.inf, False]])
    assert boards._parse(boards._pack(entry), 1) == entry
    assert boards._parse(json.dumps([fields[0], 1, *fields[2:]]).encode(), 1).holds[0].ends_at == math.inf


def test_a_queues_jobs_share_a_claim_that_lasts_as_long_as_any_of_their_descriptors(tmp_path):
    (tmp_path / "locks").touch()
    gpu = uuid.uuid4().hex
    with ExitStack() as stack:
        ours, theirs, run = (
            stack.enter_context(closing(kind(str(tmp_path / "locks"), name)))
            for kind, name in ((QueueLocks, "ours"), (QueueLocks, "theirs"), (HostLocks, "run"))
        )
        fds = []
        for tag in random.sample(range(1 << 60), 2):
            assert ours.claim(gpu)
            fds += ours.hand_over(tag, [gpu])
            assert not theirs.claim(gpu)
            assert not run.claim(gpu)
        for fd in fds:
            assert not ours.claimed_by_another_run(gpu)
            assert theirs.claimed_by_another_run(gpu)
            assert run.marked_by_another(gpu)
            os.close(fd)
        assert theirs.claim(gpu)
        assert not ours.claim(gpu)


@pytest.mark.parametrize("count", [6, 60])
def test_fewest(count):
    sizes = [[1] for _ in range(count)] + [[3]]
    chosen = fewest(sizes, lambda some: sum(size for (size,) in some) >= 5)
    assert sum(size for (size,) in chosen) == 5 and (count > 6 or len(chosen) == 3)
    assert fewest(sizes, lambda _: False) is None and fewest(sizes, lambda _: True) == []


def test_nothing_is_stopped_for_a_waiter_that_may_just_have_locked_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "lock").touch()
    with ExitStack() as stack:
        locks = [stack.enter_context(closing(HostLocks(str(tmp_path / "lock"), name))) for name in ("ours", "theirs")]
        ours, theirs = (turn_taking.Turns(each, str(n), "ab", n) for n, each in enumerate(locks))
        stack.callback(ours.board.close)
        stack.callback(theirs.board.close)

        def must_stop():
            theirs.update([], [want(gpus="ab", priority=1)])
            ours.update([Hold(7, ("a",), 0, yields_at=0)], [])
            return ours.must_stop

        wait_for(lambda: not must_stop() and ours.rivals)
        monkeypatch.setattr(turn_taking, "_UNLISTED_PATIENCE", math.inf)
        assert locks[1].claim("b") and not must_stop()
        monkeypatch.setattr(turn_taking, "_UNLISTED_PATIENCE", 0)  # No entry has owned up to the lock.
        assert must_stop() == {7}


def test_the_board_gives_the_kernels_user_and_forgets_a_run_that_has_gone(monkeypatch):
    scope = uuid.uuid4().hex
    with ExitStack() as stack:
        first, second = (stack.enter_context(closing(Board(scope))) for _ in range(2))
        stranger = stack.enter_context(closing(Board("other " + scope)))
        first.receive()
        first.show(entry := run("first", os.geteuid() + 1, "a", want()))
        second.receive()
        stranger.receive()
        assert (second.entries(), stranger.entries()) == ([entry._replace(user=os.geteuid())], [])
        monkeypatch.setattr(boards, "FROZEN_AFTER", 0)
        assert second.entries()[0].is_frozen
        first.close()
        second.receive()
        assert second.entries() == []


@pytest.mark.parametrize(
    "data", [b"\xff", b"{}", b"[" * 50_000, json.dumps(["r", 0, "x", [], 0, [[1]], [], 0]).encode()]
)
def test_what_is_not_an_entry_is_ignored(data):
    scope = uuid.uuid4().hex
    with closing(Board(scope)) as board, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.connect(f"\0gpulease/turns-{boards.VERSION}/{scope}/0")
        other.send(data)
        wait_for(lambda: board.receive() or not board.unheard())
        board.receive()
        assert board.entries() == []


# In the ledger

THEM = Other("them", 1)


def test_a_gpu_that_is_kept_for_another_run_gets_only_preemptible_work_and_only_if_lent():
    desk = Desk(offer("a", 16))
    desk.ledger.set_condition("a", "GPU-a-00", Condition(standing=Standing(kept_for=THEM)))
    assert desk.submit("firm") + desk.submit("filler", preemptible=True) == []
    assert "(them, pid 1), whose turn it is" in desk.ledger.explain("firm", 0).describe()
    desk.ledger.set_condition("a", "GPU-a-00", Condition(standing=Standing(kept_for=THEM, is_lent=True)))
    assert desk.decide() == ["filler"]


@pytest.mark.parametrize(("holder", "passes"), [(THEM, 2), (THEM._replace(is_frozen=True), 9), (None, 9)])
def test_our_narrow_tasks_do_not_use_up_the_turns_of_our_wide_one(holder, passes):
    desk = Desk(offer("a", 16, 16), most_passes=2)
    desk.ledger.set_condition("a", "GPU-a-01", Condition(other_run=True, standing=Standing(holder)))
    started = desk.submit("wide", gpus=2) + [key for n in range(9) for key in desk.submit(n)]
    for key in started:
        started += desk.end(key)
    assert len(started) == passes


def test_only_tasks_that_gpus_keep_waiting_are_shown_to_others():
    desk = Desk(offer("a", 16, 16, 16))
    desk.submit("cores", cpus=8)
    desk.submit("more cores", cpus=8)
    desk.submit("none", gpus=0, cpus=8)
    for n in range(3):
        desk.submit(n, priority=n > 0, gpus=3)
    [wanted] = wants_on(desk.ledger, desk.ledger.nodes["a"], lambda _: 0)
    assert (wanted.needs, wanted.tasks, wanted.priority) == (3, 2, 1)


def test_preemptible_work_fills_what_a_wide_task_has_reserved():
    desk = Desk(offer("a", 16, 16))
    assert desk.submit("long") + desk.submit("wide", 1, gpus=2) + desk.submit("firm") == ["long"]
    assert desk.submit("filler", preemptible=True) + desk.submit("next", preemptible=True) == ["filler"]
    assert desk.end("long") == []
    assert desk.end("filler") == ["wide"]


def test_short_tasks_use_what_a_wide_task_has_reserved_until_it_waits_only_for_them():
    desk = Desk(offer("a", 16, 16, 16))
    assert desk.submit("long") + desk.submit("wide", 1, gpus=3) == ["long"]
    assert desk.submit("hour", timeout="1h") + desk.submit("slow to stop", timeout="5m", grace="1h") == []
    assert [key for n in range(9) for key in desk.submit(n, timeout="5m")] == [0, 1]
    desk.now += 1000
    assert desk.end(0) == [2]
    desk.now += 1000
    assert desk.end("long") + desk.end(1) == []
    assert desk.end(2) == ["wide"]


@pytest.mark.parametrize("is_lent", [False, True])
@pytest.mark.parametrize("whose", ["theirs", "ours"])
def test_short_tasks_borrow_what_is_collected_from_another_run_only_if_it_is_lent(whose, is_lent):
    desk = Desk(offer("a", 16, 16))
    desk.ledger.set_condition("a", "GPU-a-00", Condition(other_run=True, standing=Standing(THEM)))
    free = Standing(kept_for=THEM if whose == "theirs" else None, is_lent_briefly=is_lent)
    desk.ledger.set_condition("a", "GPU-a-01", Condition(standing=free))
    if whose == "ours":
        desk.submit("wide", 1, gpus=2)
    assert desk.submit("long") + desk.submit("short", timeout="5m") == ["short"] * is_lent


def test_an_adopted_task_holds_what_it_had_as_far_as_that_is_still_there():
    desk = Desk(offer("a", 16, 16))

    def adopt(key, *gpus, has_ended=False, **options):
        part = Adopted(gpus, 10_000, 0, has_ended)
        ticket, demand = Ticket((0, next(desk.serial)), key), Demand(parse_request(options))
        (desk.running[key],) = desk.ledger.adopt(ticket, demand, desk.ledger.nodes["a"], [part], 0)
        assert desk.decide() == []

    adopt("live", "GPU-a-01", "GPU-gone", gpus=2, cpus=100)
    adopt("ended", "GPU-a-01", has_ended=True, cpus=8)
    assert desk.gpus("live") == desk.gpus("ended") == [1]
    assert desk.submit("first") + desk.submit("second") + desk.end("ended") == ["first"]
    assert desk.end("live") == ["second"]


class Table:
    def __init__(self, *sizes):
        self.table, self.now = LeaseTable(Ledger()), itertools.count()
        self.table.ledger.add_worker(offer("a", *sizes))

    def submit(self, key, priority=0, **options):
        demand, now = Demand(parse_request(options)), next(self.now)
        task = TaskRecord(key, "me", key, key, key, demand, demand, ModelSpec(key), order=(-priority, now))
        self.table.add(task)
        self.table.enqueue(task, now)
        for decision in self.table.ledger.decide(now):
            if isinstance(decision, Grant):
                self.table.open(decision, now)

    def victims(self, least_run=0):
        tasks = to_preempt(self.table, 100, least_run)
        self.table.validate()
        for task in tasks:
            self.table.stop(self.table.leases[task.leases[0]], StopReason.PREEMPTED)
        return sorted(task.key for task in tasks)


def test_within_a_cluster_only_a_higher_priority_preempts_and_only_what_it_needs():
    table = Table(16, 16, 16, 16)
    table.submit("firm")
    for key, priority in (("lowest", -2), ("old", -1), ("young", -1)):
        table.submit(key, priority, preemptible=True)
    table.submit("equal", -2)
    table.submit("hopeless", -1, gpus=4)
    assert table.victims() == []
    table.submit("first")
    assert table.victims(least_run=101) == []
    assert (table.victims(), table.victims()) == (["lowest"], [])
    table.submit("second")
    assert table.victims() == ["young"]


def test_shares_and_cores_are_preempted_too():
    table = Table(16, 16)
    for key in "abcd":
        table.submit(key, gpus=0.25, preemptible=True)
    table.submit("whole", preemptible=True, cpus=8)
    table.submit("half", 1, gpus=0.5, pin=0)
    assert table.victims() == ["c", "d"]
    table.submit("cores", 1, gpus=0, cpus=1)
    assert table.victims() == ["whole"]
