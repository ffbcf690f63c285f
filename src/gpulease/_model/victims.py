"""Choosing as few tasks to stop as will make room."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TypeVar

Victim = TypeVar("Victim")

_MOST_TRIED = 300  # Sets of one size


def fewest(candidates: Sequence[Victim], suffice: Callable[[Sequence[Victim]], bool]) -> list[Victim] | None:
    """Earlier candidates are preferred. None if all of them together make too little room."""
    if not suffice(candidates):
        return None
    for size in range(len(candidates)):
        if math.comb(len(candidates), size) > _MOST_TRIED:
            break
        if (found := next(filter(suffice, combinations(candidates, size)), None)) is not None:
            return list(found)
    # Too many to compare: take the shortest start of the list that does, and spare whoever is not needed.
    chosen = next(list(candidates[:end]) for end in range(len(candidates) + 1) if suffice(candidates[:end]))
    for victim in reversed(chosen):
        if suffice(rest := [each for each in chosen if each is not victim]):
            chosen = rest
    return chosen
