"""Each call has random streams of its own, which come from its caller's."""

import functools
import random
import sys

import numpy
import pytest
from conftest import as_a_script

import gpulease
from gpulease import task
from gpulease._host.child.state.randomness import draw_seeds

DRAWS = """
import random, numpy
from random import gauss
rng, legacy, own = numpy.random.default_rng(0), numpy.random.RandomState(0), random.Random(0)
numpy.random.seed(42), random.seed(42)

def draw(_):
    child = rng.spawn(1)[0]
    return random.random(), gauss(0, 1), numpy.random.rand(), rng.random(), child.random(), legacy.rand(), own.random()
"""


def seed(names, number):
    random.seed(number), numpy.random.seed(number), names["legacy"].seed(number), names["own"].seed(number)
    names["rng"] = numpy.random.default_rng(number)


def are_all_different(rows):
    return all(len(set(column)) == len(rows) for column in zip(*rows, strict=True))


@pytest.fixture(params=["script", "module"])
def names(request, module):
    return as_a_script(DRAWS) if request.param == "script" else vars(module("draws", DRAWS))


def test_no_two_calls_draw_the_same_numbers(shared, names):
    leased = task(names["draw"])
    rows = gpulease.map(leased, range(4), client=shared) + gpulease.map(leased, range(4), client=shared)
    rows += shared.gather(shared.map(leased, range(4)) + [shared.submit(leased, 0, pure=False) for _ in range(4)])
    assert are_all_different([*rows, names["draw"](0)])


def test_the_same_seeds_give_the_same_numbers_however_the_calls_are_run(shared, names):
    def draw_on_second_try(item, draw=names["draw"]):
        return draw(item) if item != 1 or gpulease.current_lease().restarts else draw(item) + None

    def run(number, function=names["draw"], count=600, **options):
        seed(names, number)
        return gpulease.map(function, range(count), client=shared, **options)

    batched = run(1)
    assert run(1, pin=2) == batched
    assert run(1, draw_on_second_try, 20, retries=1) == batched[:20]
    assert are_all_different(batched + run(2, count=20))
    seed(names, 1)
    assert shared.gather(shared.map(task(names["draw"]), range(20), pure=False)) == batched[:20]


def test_a_module_that_only_the_task_imports_seeds_no_call(shared, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "unseen.py").write_text(DRAWS)

    def draw(item):
        import unseen

        return unseen.draw(item)

    rows = [shared.submit(task(draw), 0, pure=False).result() for _ in range(3)]
    assert are_all_different(rows + gpulease.map(draw, range(8), client=shared))
    assert "unseen" not in sys.modules


@pytest.mark.parametrize("is_imported_here", [False, True])
def test_a_function_that_was_taken_from_a_global_stream_stays_on_it(shared, module, recwarn, is_imported_here):
    source = """
        from random import gauss, seed
        import numpy
        from numpy.random import rand

        def draw(number):
            seed(number), numpy.random.seed(number)
            return gauss(0, 1), rand()
    """
    expected = list(map(module("taken", source).draw, range(4)))
    if not is_imported_here:
        del sys.modules["taken"]

    def draw(number):
        import taken

        return taken.draw(number)

    assert gpulease.map(draw, range(4), client=shared, pin=0) == expected
    assert not [each for each in recwarn if "stay in the task" in str(each.message)]


def test_what_seeds_itself_gives_the_loops_numbers_and_the_caller_draws_as_before(shared):
    def seeded(number):
        random.seed(number), numpy.random.seed(number)
        return random.random(), numpy.random.rand()

    expected = [seeded(0), seeded(1)], seeded(5)
    random.seed(5), numpy.random.seed(5)
    assert (gpulease.map(seeded, [0, 1], client=shared), (random.random(), numpy.random.rand())) == expected
    bound = functools.partial(numpy.random.Generator.random, numpy.random.default_rng(7))
    assert shared.submit(task(bound)).result() == numpy.random.default_rng(7).random()


@pytest.mark.parametrize("drawn", [0, 1, 623, 624, 625])
def test_counting_submissions_changes_none_of_the_callers_numbers(drawn):
    def numbers(submissions):
        random.seed(0), numpy.random.seed(0), random.getrandbits(32 * drawn), numpy.random.bytes(4 * drawn)
        seeds = {draw_seeds()[:2] for _ in range(submissions)}
        return len(seeds) == submissions, random.getrandbits(10**5), numpy.random.bytes(10**4)

    assert numbers(50) == numbers(0)


def test_a_random_load_is_the_same_in_every_copy_and_follows_the_seed(shared):
    @gpulease.resident(keep_warm=1)
    class Projection:
        def __init__(self):
            self.weight = numpy.random.rand()

        def __call__(self, _):
            return self.weight, numpy.random.rand()

    cached = functools.cache(lambda: numpy.random.rand())

    def on_two_gpus(make, number):
        results = []
        for gpu in (0, 1):
            numpy.random.seed(number)
            results.append(gpulease.map(make(), range(3), client=shared, pin=gpu))
        assert results[0] == results[1]
        assert len({weight for weight, _ in results[0]}) == 1
        return results[0][0][0]

    assert on_two_gpus(Projection, 1) != on_two_gpus(Projection, 2)
    on_two_gpus(lambda: lambda _: (cached(), numpy.random.rand()), 1)


def test_a_load_after_a_functions_own_seed_gives_the_loops_numbers(shared):
    load = functools.cache(lambda: (random.random(), numpy.random.rand()))

    def seeded(_):
        random.seed(0), numpy.random.seed(0)
        return load()

    assert gpulease.map(seeded, range(8), client=shared) == [seeded(0)] * 8


def test_neither_importing_gpulease_nor_its_cluster_draws_from_the_callers_stream(script):
    source = """import random, time, gpulease
random.seed(1)
gpulease.map(time.sleep, [0.01] * 20, simulate=2)
print(random.random())"""
    assert float(script(source)) == random.Random(1).random()
