"""A limit on how many GPUs one run or queue holds at once, whichever they are."""

import math
from collections import Counter
from dataclasses import dataclass, field

from gpulease._model.text import plural


@dataclass(eq=False, slots=True)
class Quota:
    most: float = math.inf
    held: Counter[str] = field(default_factory=Counter)  # How many bookings, by UUID. Shares of one GPU count as one.

    @property
    def is_set(self) -> bool:
        return self.most < math.inf

    @property
    def room(self) -> float:
        """How many more GPUs it may take. After the limit was lowered, that is negative."""
        return self.most - len(self.held)

    def take(self, uuid: str) -> None:
        self.held[uuid] += 1

    def give_back(self, uuid: str) -> None:
        self.held[uuid] -= 1
        if not self.held[uuid]:
            del self.held[uuid]

    def describe(self) -> str:
        return f"the limit of {plural(int(self.most), 'GPU')}"
