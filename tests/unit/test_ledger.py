"""The ledger alone: worked cases, and seeded random histories judged by a model that shares no code with it."""

import gc
import heapq
import itertools
import random
from collections import Counter, defaultdict

import pytest

from gpulease._ledger.ledger import Ledger
from gpulease._ledger.models import CallTiming, Models
from gpulease._ledger.records import Demand, Grant, Recall, Refusal, Ticket
from gpulease._model.gpu import GPU, Cause, Condition, Offer, OutOfService
from gpulease._model.lease import Kept
from gpulease._model.options import parse_request
from gpulease._model.request import ModelSpec, Request, Role

GB = 10**9


def offer(host, *sizes, worker=None, **extra):
    gpus = tuple(GPU(n, f"GPU-{host}-{n:02}", f"M{size}", size and size * GB, host) for n, size in enumerate(sizes))
    return Offer(worker or host, host, gpus, **{"cpus": 8, "memory": 64 * GB, "slots": 2} | extra)


class Desk:
    """A ledger, with what it has granted."""

    def __init__(self, *offers, **settings):
        self.ledger, self.now, self.serial = Ledger(**settings), 0, itertools.count()
        self.running, self.refused, self.recalled, self.models = {}, {}, [], Models()
        for each in offers:
            self.ledger.add_worker(each)

    def submit(self, key, priority=0, function_id=None, near=(), **options):
        request, function_id = parse_request(options), function_id or str(key)
        model = self.models.get(ModelSpec(function_id), request)
        ticket = Ticket((-priority, next(self.serial)), key, function_id, frozenset(near), model)
        self.ledger.submit(ticket, Demand(request))
        return self.decide()

    def end(self, key, ran_ms=1000):
        self.ledger.end(self.running.pop(key).lease, self.now, CallTiming(ran_ms), Kept.PROCESS)
        return self.decide()

    def decide(self):
        started, decisions = [], self.ledger.decide(self.now)
        self.ledger.validate()
        for decision in decisions:
            if isinstance(decision, Grant):
                self.running[decision.key] = decision
                started.append(decision.key)
            elif isinstance(decision, Refusal):
                self.refused |= dict.fromkeys(decision.keys, decision.message)
            else:
                self.recalled.append(decision.lease)
        return started

    def gpus(self, key):
        return [gpu.index for gpu in self.running[key].gpus]


def objects_in(root):
    seen, found = set(), [root]
    while found:
        each = found.pop()
        if id(each) not in seen and gc.is_tracked(each) and not callable(each):
            seen.add(id(each))
            found += gc.get_referents(each)
    return len(seen)


def test_nothing_stays_of_workers_tasks_and_models_that_have_gone():
    def come_and_go(numbers):
        for number in numbers:
            host = f"host{number}"
            desk.ledger.add_worker(offer(host, 16, 16))
            desk.submit(f"done{number}", function_id="f", gpu_memory=f"{number + 1}MB")
            desk.end(f"done{number}", ran_ms=10)
            desk.submit(f"lost{number}", priority=number)
            desk.submit(f"withdrawn{number}", gpus=2)
            desk.ledger.withdraw(f"withdrawn{number}")
            desk.ledger.remove_worker(host)
            desk.decide()
        gc.collect()
        return objects_in(desk.ledger)

    desk = Desk(workers_may_join=True)
    desk.submit("waits", model="h100")
    assert come_and_go(range(10)) == come_and_go(range(10, 50))


def test_a_gpu_stays_out_of_service_while_its_worker_is_away():
    desk = Desk(offer("a", 16, 16))
    desk.ledger.set_drained("GPU-a-00", True)
    desk.ledger.remove_worker("a")
    assert desk.ledger.out_of_service() == {"GPU-a-00": OutOfService(drained=True, fault="")}
    desk.ledger.add_worker(offer("a", 16, 16))
    assert [desk.submit(key) for key in "xy"] == [["x"], []]


def test_priority_then_age():
    desk = Desk(offer("a", 16))
    for key, priority in (("first", 0), ("old", 0), ("young", 0), ("urgent", 5), ("low", -1)):
        desk.submit(key, priority)
    assert [desk.end(key) for key in ("first", "urgent", "old", "young")] == [["urgent"], ["old"], ["young"], ["low"]]


@pytest.mark.parametrize("most_passes", [0, 1, 8])
def test_a_wide_task_is_passed_exactly_as_often_as_allowed(most_passes):
    desk = Desk(offer("a", 16, 16, 16, 16), most_passes=most_passes)
    for key in range(4):
        desk.submit(key)
    desk.submit("wide", gpus=4)
    for key in range(4, 100):
        desk.submit(key)
    started = []
    while "wide" not in desk.running:
        started += desk.end(min(desk.running))
    assert started == [*range(4, 4 + most_passes), "wide"]


def test_each_of_several_wide_tasks_may_be_passed_in_its_turn():
    desk = Desk(offer("a", 16, 16), offer("b", 16, 16), most_passes=2)
    for key in (0, 1, 2, 3, "wide", "wide too", *range(4, 20)):
        desk.submit(key, gpus=1 if isinstance(key, int) else 2)
    started = []
    while "wide too" not in desk.running:
        started += desk.end(min(key for key in desk.running if isinstance(key, int)))
    assert started == [4, 5, "wide", 6, 7, "wide too"]


def test_passing_brings_a_mix_close_to_its_lower_bound():
    def total_by_bound(seed, most_passes):
        rng, desk = random.Random(seed), Desk(offer("a", *[80] * 4, *[40] * 4), most_passes=most_passes)
        kinds = rng.choices([(0, 10), (0, 20), (1, 0), (2, 0), (4, 0)], [25, 20, 35, 15, 5], k=1000)
        lengths, ends = [rng.randrange(1000, 9000) for _ in kinds], []
        for key, (gpus, size) in enumerate(kinds):
            started = desk.submit(key, **{"gpus": gpus} if gpus else {"gpu_memory": size * GB})
            ends += ((lengths[each], each) for each in started)
        while ends:
            ends.remove(first := min(ends))
            desk.now = first[0]
            ends += ((desk.now + lengths[each], each) for each in desk.end(first[1]))
        return desk.now / sum(time * (gpus or size / 80) / 8 for (gpus, size), time in zip(kinds, lengths, strict=True))

    with_passing, without = (sum(total_by_bound(seed, passes) for seed in range(4)) / 4 for passes in (8, 0))
    assert with_passing < min(1.08, without - 0.01)


def test_nothing_passes_a_higher_priority():
    desk = Desk(offer("a", 16, 16))
    desk.submit("running")
    desk.submit("wide", priority=1, gpus=2)
    assert desk.submit("small") == []
    assert desk.end("running") == ["wide"]


def test_only_a_timeout_proves_a_task_harmless_to_a_reservation():
    desk = Desk(offer("a", 16, 16), most_passes=0)
    desk.submit("running", timeout=100)
    desk.submit("wide", gpus=2)
    assert desk.submit("unbounded") == desk.submit("long", timeout=101) == []
    assert desk.submit("short", timeout=99) == ["short"]
    assert [o.cause for o in desk.ledger.explain("wide", 0).obstacles] == [Cause.LEASED] * 2


def test_a_cancelled_task_gives_up_its_reservation():
    desk = Desk(offer("a", 16, 16), most_passes=0)
    desk.submit("running")
    desk.submit("wide", gpus=2)
    assert desk.submit("small") == []
    assert [o.cause for o in desk.ledger.explain("small", 0).obstacles] == [Cause.LEASED, Cause.RESERVED]
    desk.ledger.withdraw("wide")
    assert desk.decide() == ["small"]


def test_one_wide_task_drains_one_host_only():
    desk = Desk(offer("a", 16, 16), offer("b", 16, 16), most_passes=0)
    desk.submit("on a", host="a")
    desk.submit("on b", host="b")
    desk.submit("wide", gpus=2)
    assert desk.submit(1) + desk.submit(2) == [1]


def test_no_gpu_idles_for_a_task_that_waits_on_outsiders():
    desk = Desk(offer("a", 16, 16), most_passes=0)
    desk.ledger.set_condition("a", "GPU-a-00", Condition(15 * GB, outside_work=True))
    desk.submit("wide", gpus=2)
    assert desk.submit("small") == ["small"]


def test_shares_are_packed_and_large_gpus_are_kept_free():
    desk = Desk(offer("a", 80, 16, 16))
    for key, options in {"a": {"gpu_memory": "6GB"}, "b": {"gpus": 0.5}, "c": {}, "d": {"gpu_memory": "70GB"}}.items():
        desk.submit(key, **options)
    assert [desk.gpus(key) for key in "abcd"] == [[1], [1], [2], [0]]


def test_two_halves_fit_beside_a_desktop():
    desk = Desk(offer("a", 16))
    desk.ledger.set_condition("a", "GPU-a-00", Condition(outside_memory=GB // 2))
    assert desk.submit(1, gpus=0.5) + desk.submit(2, gpus=0.5) == [1, 2]
    assert desk.running[1].gpu_memory == 7_750_000_000


def test_inputs_come_before_a_warm_process():
    desk = Desk(offer("a", 16, 16), offer("b", 16, 16))
    desk.submit("first", function_id="f", host="b", pin=1)
    desk.end("first")
    desk.submit("near", function_id="f", near=["a"])
    desk.submit("warm", function_id="f")
    assert (desk.running["near"].worker, desk.running["warm"].worker, desk.gpus("warm")) == ("a", "b", [1])


def test_an_index_on_several_hosts_needs_a_host():
    desk = Desk(offer("a", 16), offer("b", 16), workers_may_join=True)
    desk.submit("vague", pin=0)
    assert "Add host=" in desk.refused["vague"]
    assert desk.submit("exact", pin=0, host="B") == ["exact"]


def test_a_task_waits_for_a_worker_that_may_yet_join():
    desk = Desk(offer("a", 16), workers_may_join=True)
    assert desk.submit("wide", gpus=2) == []
    desk.ledger.add_worker(offer("b", 16, 16))
    assert desk.decide() == ["wide"]


def test_tasks_are_sent_ahead_only_behind_short_ones_and_recalled_for_a_higher_priority():
    desk = Desk(offer("a", 16))
    for key in range(5):
        desk.submit(key, function_id="f")
    assert list(desk.running) == [0]
    assert desk.end(0, ran_ms=5000) == [1]
    desk = Desk(offer("a", 16))
    for key in range(5):
        desk.submit(key, function_id="f")
    assert desk.end(0, ran_ms=50) == [1, 2]
    assert desk.running[1].booking == desk.running[2].booking
    desk.submit("urgent", priority=1)
    assert desk.recalled == [desk.running[2].lease]


def test_behind_a_longer_task_of_steady_length_one_is_sent_ahead_shortly_before_its_end():
    desk = Desk(offer("a", 16))
    for key in range(6):
        desk.submit(key, function_id="f")
    assert desk.end(0, ran_ms=1000) == [1]
    assert desk.end(1, ran_ms=1020) == [2]
    assert desk.ledger.depends_on_time()
    began = desk.ledger.bookings[desk.running[2].lease].since
    assert desk.ledger.decide(began + 800) == []
    assert [grant.key for grant in desk.ledger.decide(began + 900)] == [3]


def random_options(rng):
    wholes = [{}, {}, {"gpus": 2}, {"gpus": 4}, {"gpus": 0}, {"gpus": 1, "gpu_memory": 20 * GB}]
    shares = [{"gpus": rng.choice([0.2, 1 / 3, 0.6])}, {"gpu_memory": rng.choice([5, 10, 30]) * GB}]
    options = rng.choice([*wholes, *shares, {"model": "m16"}, {"pin": rng.randrange(3), "host": "h0"}])
    extras = {"cpus": rng.randint(1, 9), "memory": 40 * GB, "exclusive": True, "timeout": rng.choice([1, 5])}
    return options | {name: value for name, value in extras.items() if rng.random() < 0.12}


class Model:
    """What is true, worked out from the grants alone."""

    def __init__(self, offers):
        self.offers = {each.worker: each for each in offers}
        self.requests, self.grants, self.outside = {}, {}, defaultdict(int)

    def bookings(self):
        return list({grant.booking: grant for grant in self.grants.values()}.values())

    def size(self, request, gpu):
        return gpu.memory if request.gpus else max(request.gpu_memory, gpu.memory * request.fraction // 10_000)

    def on(self, gpu):
        return [grant for grant in self.bookings() if gpu in grant.gpus]

    def check_not_overbooked(self):
        for each in self.offers.values():
            for gpu in each.gpus:
                assert sum(self.size(self.requests[grant.key], gpu) for grant in self.on(gpu)) <= gpu.memory
                assert len({grant.worker for grant in self.on(gpu)}) <= 1
            here = [self.requests[g.key] for g in self.bookings() if g.worker == each.worker]
            host = [self.requests[g.key] for g in self.bookings() if self.offers[g.worker].host == each.host]
            assert sum(r.cpus for r in host) <= each.cpus
            assert sum(r.memory for r in host) <= each.memory
            assert len(here) == 1 or not any(r.exclusive for r in here)

    def suitable(self, request, each):
        if request.host not in ("", each.host) or request.cpus > each.cpus:
            return None
        gpus = [
            gpu
            for gpu in each.gpus
            if (not request.pin or gpu.index in request.pin)
            and (not request.model or gpu.model.lower() in request.model)
            and gpu.memory >= request.gpu_memory
        ]
        return gpus if len(gpus) >= request.gpu_count else None

    def fits_now(self, request, each):
        gpus = self.suitable(request, each)
        here = [self.requests[g.key] for g in self.bookings() if g.worker == each.worker]
        host = [self.requests[g.key] for g in self.bookings() if self.offers[g.worker].host == each.host]
        if gpus is None or (here and any(r.exclusive for r in [request, *here])):
            return False
        if sum(r.cpus for r in [request, *host]) > each.cpus or sum(r.memory for r in [request, *host]) > each.memory:
            return False
        if not request.gpu_count and not request.cpus:
            return sum(not r.gpu_count and not r.cpus for r in here) < each.slots

        def has_room(gpu):
            taken = self.outside[gpu.uuid] + sum(self.size(self.requests[g.key], gpu) for g in self.on(gpu))
            ours = all(grant.worker == each.worker for grant in self.on(gpu))
            return ours and taken + self.size(request, gpu) <= gpu.memory

        return sum(map(has_room, gpus)) >= request.gpu_count


@pytest.mark.parametrize("seed", range(100))
def test_random_histories(seed):
    rng = random.Random(seed)
    offers = []
    for host in range(rng.randint(1, 3)):
        sizes = [rng.choice([16, 16, 40]) for _ in range(rng.choice([1, 2, 4, 8]))]
        offers += [offer(f"h{host}", *sizes, worker=f"h{host}w{n}") for n in range(rng.choice([1, 1, 2]))]
    may_pass_freely = seed % 3 == 0  # Then nothing is ever reserved, so whatever fits must start.
    ledger, model = Ledger(most_passes=10**6 if may_pass_freely else rng.choice([0, 2, 8])), Model(offers)
    for each in offers:
        ledger.add_worker(each)
    waiting, tickets, endings, now = set(), {}, Counter(), 0

    def enqueue(key):
        waiting.add(key)
        ledger.submit(tickets[key], Demand(model.requests[key]))

    def finish(lease, ran):
        grant = model.grants.pop(lease)
        ledger.end(lease, now, CallTiming(rng.choice([2, 60, 3000])) if ran else None)
        endings.update([grant.key]) if ran else enqueue(grant.key)

    def set_outside(gpu, size):
        model.outside[gpu.uuid] = size
        for each in offers:
            if gpu in each.gpus:
                ledger.set_condition(each.worker, gpu.uuid, Condition(size, outside_work=bool(size)))

    def settle():
        while decisions := ledger.decide(now):
            for decision in decisions:
                if isinstance(decision, Grant):
                    waiting.remove(decision.key)
                    request = model.requests[decision.key]
                    assert len(decision.gpus) == request.gpu_count
                    assert set(decision.gpus) <= set(model.suitable(request, model.offers[decision.worker]))
                    if all(grant.booking != decision.booking for grant in model.grants.values()):
                        assert model.fits_now(request, model.offers[decision.worker])
                    model.grants[decision.lease] = decision
                elif isinstance(decision, Refusal):
                    for key in decision.keys:
                        assert all(model.suitable(model.requests[key], each) is None for each in offers)
                        waiting.remove(key)
                        endings[key] += 1
            for decision in decisions:
                if isinstance(decision, Recall) and decision.lease in model.grants:
                    finish(decision.lease, ran=False)
        ledger.validate()
        model.check_not_overbooked()
        reserved = {site.offer.host for queue in ledger.waiting.queues.values() for site in queue.reserved_on}
        assert not (may_pass_freely and reserved)
        for place, key in enumerate(sorted(waiting, key=tickets.get)):
            hosts = {each.host for each in offers if model.fits_now(model.requests[key], each)}
            assert hosts <= (reserved if place else set()), f"task {key} fits, but waits"

    for key in range(120):
        now += rng.randrange(100)
        model.requests[key] = parse_request(random_options(rng))
        tickets[key] = Ticket((0 if may_pass_freely else rng.choice([0, 0, 0, -1]), key), key, rng.choice("fg"))
        enqueue(key)
        for _ in range(rng.randrange(3)):
            event = rng.random()
            if event < 0.75 and model.grants:
                finish(rng.choice(list(model.grants)), ran=rng.random() < 0.9)
            elif event < 0.85 and waiting:
                cancelled = rng.choice(sorted(waiting))
                ledger.withdraw(cancelled)
                waiting.remove(cancelled)
                endings[cancelled] += 1
            elif event < 0.95:
                set_outside(rng.choice(rng.choice(offers).gpus), rng.choice([0, 8 * GB]))
            else:
                lost = rng.choice(offers)
                ledger.remove_worker(lost.worker)
                ledger.add_worker(lost)
                for gpu in lost.gpus:
                    set_outside(gpu, model.outside[gpu.uuid])
                for lease in [lease for lease, grant in model.grants.items() if grant.worker == lost.worker]:
                    enqueue(model.grants.pop(lease).key)
        settle()
    for gpu in {gpu for each in offers for gpu in each.gpus}:
        set_outside(gpu, 0)
    settle()
    while model.grants:
        finish(min(model.grants), ran=True)
        settle()

    assert endings == Counter(range(120))
    assert not (ledger.bookings or ledger.waiting.queues or ledger.waiting.tickets or ledger.waiting.heads)
    for node in ledger.nodes.values():
        assert not any(device.state.booked or device.state.bookings for device in node.devices)
        assert not any(counter.used for counter in node.counters.values())


@pytest.mark.parametrize("seed", range(40))
def test_no_task_starves_in_an_endless_stream(seed):
    rng = random.Random(seed)
    desk = Desk(offer("h0", 16, 16, 40, 40), most_passes=rng.choice([0, 8]))
    ends, victim = [], rng.choice([{"gpus": 4}, {"cpus": 8}, {"exclusive": True}, {"gpu_memory": "39GB"}, {"pin": 1}])

    def note(started):
        for key in started:
            heapq.heappush(ends, (desk.now + rng.randint(300, 1000), str(key), key))

    for step in range(400):
        if step == 30:
            note(desk.submit("victim", **victim))
        for n in range(2):
            small = rng.choice([{"gpus": 0.2}, {"gpus": 0.3, "cpus": 1}, {"gpus": 0, "cpus": 1}, {"timeout": 1}])
            note(desk.submit((step, n), **small))
        if "victim" in desk.running:
            return
        desk.now, _, key = heapq.heappop(ends)
        note(desk.end(key))
    pytest.fail("it never started")


@pytest.mark.parametrize("seed", range(30))
def test_groups_among_single_tasks_are_never_overbooked_and_all_run(seed):
    rng, ledger = random.Random(seed), Ledger(most_passes=seed % 3)
    offers = [offer(host, *[16] * rng.choice([2, 4])) for host in "abc"]
    for each in offers:
        ledger.add_worker(each)
    running, started = {}, Counter()

    def settle():
        for decision in ledger.decide(0):
            started[decision.key] += 1
            running.update((grant.lease, grant) for grant in getattr(decision, "ranks", [decision]))
        ledger.validate()
        booked = Counter()
        for grant in running.values():
            booked.update({gpu.uuid: grant.fraction for gpu in grant.gpus})
        assert max(booked.values(), default=0) <= 10_000

    def end_one():
        ledger.end(running.pop(rng.choice(list(running))).lease, 0, CallTiming(1000))
        settle()

    for key in range(80):
        request = parse_request({"gpus": rng.choice([1, 1, 0.5, 2])})
        roles = (Role("worker", rng.randint(1, 3), request), Role("ps", 1, parse_request({"gpus": 0})))
        ledger.submit(Ticket((0, key), key), Demand(request) if rng.random() < 0.7 else Demand(Request(), roles=roles))
        settle()
        if running and rng.random() < 0.8:
            end_one()
    while running:
        end_one()
    assert started == Counter(range(80)) and not ledger.waiting.queues


def test_a_group_takes_few_hosts_and_well_connected_gpus():
    links = {(f"GPU-b-{x:02}", f"GPU-b-{y:02}"): 0 for x, y in ((1, 3), (3, 1))}
    ledger = Desk(offer("a", 16), offer("b", 16, 16, 16, 16, distances=links), offer("c", 16)).ledger
    ledger.submit(Ticket((0, 0), "group"), Demand(Request(), roles=(Role("worker", 2, parse_request({})),)))
    (group,) = ledger.decide(0)
    assert [grant.gpus[0].uuid for grant in group.ranks] == ["GPU-b-03", "GPU-b-01"]


@pytest.mark.parametrize("amount", ["timeout", "gpu_memory", "memory"])
def test_requests_that_differ_only_in_an_amount_are_few_to_a_decision_and_run_by_age(amount):
    desk, rng = Desk(offer("a", 16)), random.Random(0)
    for key in range(300):
        desk.submit(key, gpus=1, **{amount: rng.randrange(10**6, 10**7)})
        assert len(desk.ledger.waiting.heads) <= 5
    assert [desk.end(key) for key in range(299)] == [[key] for key in range(1, 300)]


@pytest.mark.parametrize(
    ("running", "large", "small"),
    [
        ({"gpu_memory": "10GB"}, lambda n: {"gpu_memory": (7 + n / 100) * GB}, {"gpu_memory": "5GB"}),
        ({"memory": "40GB"}, lambda n: {"memory": (30 + n / 100) * GB}, {"memory": "5GB"}),
    ],
)
def test_a_small_request_is_found_behind_many_larger_ones(running, large, small):
    desk = Desk(offer("a", *[16] * (1 + ("memory" in running))))
    desk.submit("running", **running)
    assert not [key for n in range(100) for key in desk.submit(n, **large(n))]
    assert desk.submit("small", **small) == ["small"]


def test_requests_that_no_worker_can_meet_hide_no_others():
    desk = Desk(offer("a", 16), workers_may_join=True)
    desk.submit("running")
    for n in range(20):
        desk.submit(n, gpus=1, gpu_memory=(20 + n) * GB)
    for key, size in (("older", 15), ("smaller", 10)):
        desk.submit(key, gpus=1, gpu_memory=size * GB)
    assert desk.end("running") == ["older"]
    desk.ledger.add_worker(offer("b", 80, 80))
    assert desk.decide() == [0, 1]


@pytest.mark.parametrize("options", [{}, {"gpus": 2}, {"gpus": 0.5}])
def test_an_empty_card_comes_before_one_that_a_colleague_has_a_little_of(options):
    desk = Desk(offer("a", 16, 16, 16))
    desk.ledger.set_condition("a", "GPU-a-00", Condition(outside_memory=8 * GB // 10))
    desk.submit("task", **options)
    assert 0 not in desk.gpus("task")


def test_a_tiny_share_books_room_for_its_context():
    desk = Desk(offer("a", 6, context_memory=GB))
    assert [key for key in range(6) if desk.submit(key, gpu_memory="1GB")] == [0, 1, 2, 3]
    assert desk.running[0].gpu_memory == 1.5 * GB


@pytest.mark.parametrize(("gpus", "count"), [("all", 3), ("up to 8", 3), ("up to 2", 2)])
def test_a_launcher_takes_no_more_than_the_largest_worker_has(gpus, count):
    desk = Desk(offer("a", 16), offer("b", 16, 16, 16))
    assert desk.ledger.fitted(Demand(parse_request({"gpus": gpus}))).request.gpus == count
