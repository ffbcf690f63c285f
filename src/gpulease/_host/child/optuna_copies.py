"""Optuna's default storage lives in memory, so a task that is passed a trial or a study gets a copy of all of it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

remarks: list[str] = []  # For the present call's client

_LOST = (
    "changed its own copy of an Optuna study that is kept in memory, so your study has none of the parameters or "
    "trials that it made. Use gpulease.optuna.optimize(study, objective, n_trials)."
)


@contextmanager
def watching(arguments: Iterable[Any]) -> Iterator[None]:
    optuna = sys.modules["optuna"]
    studies = (each.study if type(each) is optuna.Trial else each for each in arguments)
    in_memory = optuna.storages.InMemoryStorage
    copies = [each for each in studies if type(each) is optuna.Study and type(each._storage) is in_memory]
    before = list(map(_extent, copies))
    yield
    if list(map(_extent, copies)) != before:
        remarks.append(_LOST)


def _extent(study: Any) -> list[int]:
    return [len(trial.params) for trial in study.get_trials(deepcopy=False)]
