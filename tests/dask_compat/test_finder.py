"""Which functions count as calling a task. This depends on the bytecode of each Python."""

import functools

import dask
import distributed
import pytest
import work
from dask._task_spec import Task as DaskTask

import gpulease
from gpulease import task
from gpulease._dask.private.finder import Finder


@task
def train(_):
    return work.open_gpus()


def even(n):
    return odd(n - 1) if n else train(n)


def odd(n):
    return even(n - 1) if n else None


def submit(function):
    return distributed.get_client().submit(function, 0).result()


def closures(inner):
    return [
        (lambda: dask.compute([dask.delayed(inner)(n) for n in range(8)]), ()),
        (lambda: dask.compute(*(dask.delayed(inner)(n) for n in range(8))), ()),
        (lambda: dask.compute(*(dask.delayed(abs)(inner(n)) for n in range(8))), (inner,)),
        (lambda: [inner.__name__ for _ in range(2)], ()),
    ]


def found_in(function, *arguments, finder=None):
    return (finder or Finder()).find(DaskTask("key", function, *arguments))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: train(0), (train,)),
        (lambda: [train(n) for n in range(3)], (train,)),
        (lambda: list(map(train, range(3))), (train,)),
        (lambda: train.options(fresh=True)(0), (train,)),
        (lambda: (train.__name__, train(0)), (train,)),
        (lambda: (dask.compute(dask.delayed(abs)(1)), train(0)), (train,)),
        (lambda: dask.compute(dask.delayed(train)(0), scheduler="sync"), (train,)),
        (functools.partial(even, 2), (train,)),
        (lambda: train.__name__, ()),
        (lambda: f"{train.__doc__} {train.__qualname__}", ()),
        (lambda: submit(train), ()),
        (lambda: gpulease.map(train, [0]), ()),
        (lambda: (gpulease.current_lease(), list(map(train, [0]))), (train,)),
        (lambda: dask.compute(*[dask.delayed(train)(n) for n in range(8)]), ()),
        *closures(train),
    ],
)
def test_a_function_takes_a_gpu_only_if_it_may_call_the_task_itself(function, expected):
    assert found_in(function) == expected


def test_functions_that_call_each_other_all_get_the_lease():
    finder = Finder()
    assert found_in(even, finder=finder) == found_in(odd, finder=finder) == (train,)
