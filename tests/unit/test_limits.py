"""A limit on GPUs, in the ledger alone."""

import random

import pytest
from test_ledger import Desk, offer

from gpulease._ledger.ledger import wants_on
from gpulease._ledger.quota import Quota
from gpulease._ledger.records import Demand, GroupGrant, Ticket
from gpulease._model.options import group_request, parse_request, parse_roles


class Limited(Desk):
    def __init__(self, most, **settings):
        super().__init__(offer("a", *[40] * 4), offer("b", *[40] * 4), **settings)
        self.quota = Quota(most)

    def ask(self, key, **options):
        self.ledger.submit(Ticket((0, next(self.serial)), key), Demand(parse_request(options), quota=self.quota))
        return self.decide()

    def held(self):
        return {gpu.uuid for grant in self.running.values() for gpu in grant.gpus}


def test_shares_of_one_gpu_count_once_and_other_clients_not_at_all():
    desk = Limited(1)
    assert [desk.ask(key, gpus=0.5) for key in "abc"] == [["a"], ["b"], []]
    assert desk.ask("cpu", gpus=0) == ["cpu"]
    assert desk.submit("theirs", gpus=4) == ["theirs"]
    assert list(wants_on(desk.ledger, desk.ledger.nodes["a"], lambda _: 0)) == []
    desk.ledger.set_limit(desk.quota, 2)
    assert desk.decide() == ["c"]


def test_narrow_tasks_do_not_starve_a_wide_one_beside_free_gpus():
    desk = Limited(2, most_passes=2)
    desk.ask("first")
    desk.ask("wide", gpus=2)
    for key in range(9):
        desk.ask(key)
    started = []
    while "wide" not in desk.running:
        started += desk.end(next(iter(desk.running)))
    assert started == [1, "wide"]


def test_a_task_beyond_a_lowered_limit_waits_and_holds_up_no_other():
    desk = Limited(1, most_passes=0)
    assert desk.ask("wide", gpus=2) == []
    assert desk.ask("narrow") == ["narrow"]
    desk.ledger.set_limit(desk.quota, 3)
    assert desk.decide() == ["wide"]


def test_all_ranks_of_a_group_count():
    desk = Limited(6)
    desk.ask("one")
    roles = parse_roles(6, None, {})
    desk.ledger.submit(Ticket((0, 99), "group"), Demand(group_request(roles), roles=roles, quota=desk.quota))
    assert desk.ledger.decide(0) == []
    desk.ledger.end(desk.running["one"].lease, 0)
    assert [len(each.ranks) for each in desk.ledger.decide(0) if isinstance(each, GroupGrant)] == [6]
    assert desk.quota.room == 0


@pytest.mark.parametrize("seed", range(20))
def test_a_random_history_keeps_the_limit_and_runs_all(seed):
    rng = random.Random(seed)
    desk = Limited(3, most_passes=rng.choice([0, 2, 8]))
    for key in range(100):
        before = len(desk.held())
        if rng.random() < 0.1:
            desk.ledger.set_limit(desk.quota, rng.randint(0, 6))
        desk.ask(key, gpus=rng.choice([0.25, 0.5, 1, 1, 2, 3]))
        if desk.running and rng.random() < 0.6:
            desk.end(rng.choice(list(desk.running)))
        assert len(desk.held()) <= max(before, desk.quota.most)
    desk.ledger.set_limit(desk.quota, 3)
    desk.decide()
    while desk.running:
        desk.end(rng.choice(list(desk.running)))
    assert not desk.ledger.waiting.tickets
    assert not desk.quota.held
