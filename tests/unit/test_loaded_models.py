"""Where models stay and which call goes next: the ledger on a simulated clock, with 2 s loads and 50 ms calls."""

import random

import pytest
from model_works import CALL_MS, LOAD_MS, WORKS, Call, calls_of, even, grid, lower_bound, sorted_peer, unsorted_peer
from simulation import Simulation, time_for

from gpulease._model.gpu import Condition
from gpulease._model.request import ModelKind

TURN = 10 * LOAD_MS
LATER = 100_000
both_kinds = pytest.mark.parametrize("kind", [ModelKind.RESIDENT, ModelKind.MIXED])


def one_a_millisecond(calls):
    """As fast as a client submits them."""
    return [call._replace(at=call.at or number) for number, call in enumerate(calls)]


def measured(names, gpus=4, kind=ModelKind.RESIDENT, **options):
    """Each model has been loaded once and called twice, in this order."""
    made = Simulation(gpus, kind)
    for number, name in enumerate(names):
        made.submit(name, 10_000 * number, **options)
        made.submit(name, 10_000 * number + 5000, **options)
    made.run()
    assert made.loads == dict.fromkeys(names, 1)
    return made


@both_kinds
@pytest.mark.parametrize("work", WORKS)
@pytest.mark.parametrize("seed", range(2))
def test_four_works_come_close_to_their_lower_bounds(kind, work, seed):
    calls = calls_of(work, seed, even())
    assert 1 <= time_for(one_a_millisecond(calls), kind) / lower_bound(calls) <= 1.17


@both_kinds
def test_when_another_model_becomes_popular_one_gpu_changes_over_and_the_others_stay(kind):
    made = Simulation(kind=kind, validate=False)
    for call in calls_of("changing mix", 0, even()):
        made.submit(call.name, call.at)
    made.run()
    assert made.loads == {"A": 2, "B": 1, "C": 2}


@pytest.mark.parametrize("work", WORKS)
def test_a_functions_slow_first_call_is_taken_for_a_load(work):
    calls = calls_of(work, 0, even())
    assert time_for(one_a_millisecond(calls), ModelKind.FUNCTION) / lower_bound(calls) <= 1.2


# The cells that miss a target, with the times over the lower bound that they do reach
MISSES = {
    # A first copy loads alone, while a GPU idles.
    ("3 models", "0.5 s, 5 ms"): 1.07,
    ("3 models", "2 s, 50 ms"): 1.04,
    ("3 models", "20 s, 500 ms"): 1.04,
    # And until such a load of 20 s has ended, nothing says that the model's calls are long.
    ("3 models", "uneven"): 1.13,
    ("6 models", "uneven"): 1.09,
    ("stream", "uneven"): 1.52,
    ("changing mix", "uneven"): 1.3,
    # Models take turns, where the sorted schedule lets some wait to the end.
    ("6 models", "0.5 s, 50 ms"): 1.03,
    ("6 models", "2 s, 500 ms"): 1.035,
    # The bound and the pools know which calls will come.
    ("stream", "0.5 s, 5 ms"): 1.27,
    ("changing mix", "0.5 s, 5 ms"): 1.27,
    ("changing mix", "2 s, 5 ms"): 1.06,
    ("changing mix", "20 s, 50 ms"): 1.06,
    # A copy that is still needed stays for longer than in the sorted schedule.
    ("changing mix", "2 s, 50 ms"): 1.11,
    ("changing mix", "20 s, 500 ms"): 1.11,
}


@pytest.mark.parametrize("work", WORKS)
def test_loads_and_calls_of_all_lengths_keep_up_with_the_bound_and_the_simulated_peers(work):
    for times, draws in grid(work):
        calls = draws[:2][-1]
        bound = lower_bound(calls)
        ours, by_hand, unsorted = (each(calls) / bound for each in (time_for, sorted_peer, unsorted_peer))
        assert min(ours, by_hand, unsorted) >= 1, times
        assert ours <= MISSES.get((work, times), min(1.15, 1.02 * by_hand, 1.01 * unsorted)), times


@pytest.mark.parametrize(
    ("calls", "best"),
    [
        ([Call(name, 0, 50, 2000) for name in "ABC" * 400], 18_000),  # One GPU helps each model in turn.
        ([Call(name, 0, 5, 2000) for name in "ABCDE"], 4010),  # Two share a GPU.
        ([Call(name, 9000, 5, 2000) for name in "ABCDE"], 11_010),  # Four may be loaded by then.
    ],
)
def test_the_lower_bound_is_nearly_the_best_time_in_worked_cases(calls, best):
    assert 0.999 * best <= lower_bound(calls) <= best


def test_short_calls_get_no_second_copy_on_a_guess_at_their_length():
    made = Simulation()
    for _ in range(300):
        made.submit("A", ms=5)
    made.run()
    assert made.loads == {"A": 1}


def test_a_backlog_that_shrinks_gets_no_second_copy():
    made = Simulation()
    for at in range(0, 10_000, 80):  # The backlog from the load lasts for more than another.
        made.submit("A", at)
    made.run()
    assert made.loads == {"A": 1}


def test_a_model_that_gives_way_throws_out_no_other_at_once():
    made = Simulation(2, validate=False)
    keys = [made.submit(name) for name in "ABC" * 800]
    made.run()
    in_two_turns = {(key % 3, *made.places[key]) for key in keys if made.started[key] < 2 * TURN}
    assert len(in_two_turns) == 3  # A and B, and C in the place of one


def test_a_copy_is_not_kept_for_a_burst_of_calls_that_is_over():
    made = Simulation(2, validate=False)
    for name in "A" * 20 + "B" * 100:
        made.submit(name, ms=500, load=20_000)
    made.run()
    on_first_gpu = sorted(start for key, start in made.started.items() if made.places[key] == [0])
    assert on_first_gpu[20] < 20_000 + 20 * 500 + 1000


def test_of_two_idle_models_the_one_that_loads_faster_leaves():
    made = Simulation(2)
    made.submit("slow", 0, load=20_000)
    made.submit("fast", 25_000, load=500)
    made.submit("new", 30_000)
    made.run()
    assert made.loaded() == ["new", "slow"]


@both_kinds
def test_two_models_on_one_gpu_take_turns_of_ten_loads(kind):
    made = Simulation(1, kind, validate=False)
    keys = [made.submit(name) for name in "AB" * 700]
    made.run()
    assert made.loads == {"A": 2, "B": 2}
    assert TURN - 100 <= made.started[keys[1]] <= TURN + 3 * CALL_MS


@both_kinds
@pytest.mark.parametrize("victim", [{}, {"gpus": 2}, {"gpu_memory": "39GB"}])
def test_nothing_starves_behind_an_endless_stream_of_calls(kind, victim):
    made = Simulation(2, kind, validate=False)
    for at in range(0, 3 * TURN, 20):
        made.submit("A", at)
    key = made.submit("B", 5000, **victim)
    made.run()
    assert made.started[key] <= 5000 + TURN + 1000


@both_kinds
def test_loading_a_model_again_is_counted(kind):
    made = measured("AB", gpus=1, kind=kind)
    made.submit("A", LATER)
    made.run()
    assert [(each.loads, each.reloads, each.loading_ms) for each in made.models.all()] == [(2, 1, 4000), (1, 0, 2000)]


def test_a_load_counts_though_its_news_comes_after_the_call_has_ended(monkeypatch):
    made, news = Simulation(1, ModelKind.RESIDENT), []
    with monkeypatch.context() as patch:
        patch.setattr(type(made.ledger.copies), "note_loaded", lambda _, *each: news.append(each))
        made.submit("A")
        made.run()
    made.ledger.copies.note_loaded(*news[0])
    assert [(each.loads, each.load_ms) for each in made.models.all()] == [(1, LOAD_MS)]


@both_kinds
def test_a_higher_priority_throws_out_a_busy_model_at_once(kind):
    made = Simulation(1, kind)
    for _ in range(200):
        made.submit("A")
    urgent = made.submit("B", 5000, priority=1)
    made.run()
    assert made.started[urgent] <= 5000 + 2 * CALL_MS


@both_kinds
@pytest.mark.parametrize(("calls", "copies"), [(30, 1), (60, 2), (300, 4)])
def test_a_copy_is_loaded_only_if_it_pays(kind, calls, copies):
    made = measured("A", kind=kind)
    for _ in range(calls):
        made.submit("A", LATER)
    made.run()
    assert made.loads == {"A": copies}


def test_calls_that_wait_for_their_copy_leave_free_gpus_to_lower_priorities():
    made = measured("A", gpus=2)
    for _ in range(30):
        made.submit("A", LATER, priority=1)
    other = made.submit("B", LATER)
    made.run()
    assert made.started[other] < LATER + CALL_MS and made.loads["A"] == 1


def test_a_long_first_call_that_was_no_load_idles_no_gpu_for_long():
    made = Simulation(4, ModelKind.FUNCTION)
    made.submit("f", 0, ms=60_000, load=0)
    made.submit("f", 70_000, ms=100, load=0)
    keys = [made.submit("f", LATER, ms=60_000, load=0) for _ in range(4)]
    made.run()
    assert max(made.started[key] for key in keys) < LATER + 1000


def test_long_calls_of_a_resident_spread_before_the_first_has_ended():
    made = Simulation()
    keys = [made.submit("A", ms=3_600_000) for _ in range(4)]
    made.run()
    assert LOAD_MS <= made.started[keys[1]] <= made.started[keys[3]] < 3 * LOAD_MS


@both_kinds
def test_a_client_that_keeps_few_calls_in_flight_gets_more_copies(kind):
    made = measured("A", kind=kind)

    def again():
        if made.now < LATER + TURN:
            made.submit("A", max(made.now, LATER), then=again)

    for _ in range(12):
        again()
    made.run()
    assert made.loads == {"A": 4}


@pytest.mark.parametrize(("replicas", "share", "copies"), [(2, 1, 2), (0, 0.25, 4), (6, 0.25, 6)])
def test_replicas_and_one_copy_for_each_gpu(replicas, share, copies):
    made = Simulation(validate=False)
    for _ in range(1000):
        made.submit("A", replicas=replicas, gpus=share)
    made.run()
    assert made.loads == {"A": copies}


def test_the_one_replica_moves_when_its_gpu_is_drained():
    made = measured("A", gpus=2, replicas=1)
    made.ledger.set_drained("GPU-0", True)
    key = made.submit("A", LATER, replicas=1)
    made.run()
    assert made.places[key] == [1] and made.loaded() == ["A"]


def test_idle_models_share_a_gpu_and_the_least_recently_used_leave():
    made = measured("ABCD", gpus=1, gpu_memory="10GB")
    made.submit("A", LATER, gpu_memory="10GB")
    made.submit("E", 2 * LATER, gpu_memory="15GB")
    made.run()
    assert made.loaded() == ["A", "D", "E"]


def test_an_empty_gpu_is_taken_first_and_then_that_of_the_oldest_model():
    made = measured("ABC", gpus=3)
    made.submit("A", LATER)
    made.submit("D", 2 * LATER)
    made.run()
    assert made.loaded() == ["A", "C", "D"]


def test_another_runs_idle_models_are_spared_while_there_is_room():
    made = Simulation(2)
    made.ledger.set_condition("worker", "GPU-0", Condition(other_idle=True))
    keys = [made.submit(name) for name in "AB"]
    made.run()
    assert [made.places[key] for key in keys] == [[1], [0]]


def test_idle_models_give_up_their_ram():
    made = measured("AB", memory="40GB")
    made.submit("C", LATER, memory="40GB")
    made.run()
    assert made.loaded() == ["B", "C"]


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_all_run_and_overfill_no_gpu(seed):
    rng = random.Random(seed)
    made = Simulation(rng.choice([2, 4]), rng.choice(list(ModelKind)))
    shapes = [{}, {"gpus": 2}, {"gpus": 0.3}, {"gpu_memory": "25GB"}, {"gpus": 0}, {"pin": 1}, {"memory": "45GB"}]
    models = {
        name: rng.choice(shapes) | {"replicas": rng.choice([0, 0, 1, 2]), "load": rng.choice([0, 300, 2000])}
        for name in "ABCDEFG"
    }
    for _ in range(200):
        name, timeout = rng.choice(list(models)), rng.choice([None, None, rng.randrange(100, 200)])
        own = {"ms": rng.choice([5, 50, 50, 900]), "priority": rng.choice([0, 0, 0, 1]), "timeout": timeout}
        made.submit(name, rng.choice([0, rng.randrange(30_000)]), **models[name], **own)
    made.run()
    assert not (made.ledger.bookings or made.ledger.waiting.queues or made.ledger.waiting.heads)
    assert made.ledger.copies.by_id.keys() == made.processes.keys()
