"""Reading from the state of a global random stream who seeded it, and whether it has been drawn from since.

Python and NumPy have Mersenne Twisters. The constants are those of its reference code.
"""

import random
import sys
from typing import Any

from gpulease._host.child.state.randomness import WORDS, present_seeds

_WORD = 1 << 32
_FIRST_WORDS = range(1 << 31, (1 << 31) + (1 << 20))  # After seeding, with the count of submissions


def chosen_seeds() -> dict[str, int | None]:
    """Return what stands for the caller's seed of each stream, or None where it has certainly set none.

    That cannot be told of Python's stream once it has been drawn from.
    """
    present = present_seeds()
    words = random.getstate()[1]
    numpy = _numpy_bits()
    entropy = getattr(getattr(numpy, "_seed_seq", None), "entropy", None)  # `numpy.random.seed` drops it.
    torch_seed = getattr(sys.modules.get("torch"), "initial_seed", None)
    return {  # The system's seeds are longer than anyone's own.
        "python": None if _is_unused(words) and len(set(_seed_of(words))) > WORDS // 2 else present.python,
        "numpy": None if not numpy or (type(entropy) is int and entropy >= _WORD**2) else present.numpy,
        "torch": None if not torch_seed or torch_seed() >= _WORD else present.torch,
    }


def drawn_streams() -> set[str]:
    """Return which of Python's and NumPy's streams have been drawn from since they were seeded."""
    drawn = set() if _is_unused(random.getstate()[1]) else {"python"}
    if numpy := _numpy_bits():
        state = numpy.state["state"]
        if state.get("pos") != WORDS or state["key"][2] != _next_word(int(state["key"][1]), 2):
            drawn.add("numpy")
    return drawn


def _numpy_bits() -> Any:
    stream = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return stream and stream._bit_generator


def _is_unused(words: tuple[int, ...]) -> bool:
    return words[0] in _FIRST_WORDS and words[WORDS] == WORDS


def _seed_of(words: tuple[int, ...]) -> list[int]:
    """Undo the two passes that mixed a seed into Python's state. The words of a short seed come out repeated."""
    before = [19650218]
    for place in range(1, WORDS):
        before.append(_next_word(before[-1], place))
    between = {n: ((words[n] + n) ^ _folded(words[n - 1]) * 1566083941) % _WORD for n in range(3, WORDS)}
    return [(between[n] - (before[n] ^ _folded(between[n - 1]) * 1664525)) % _WORD for n in range(4, WORDS)]


def _next_word(word: int, place: int) -> int:
    return (_folded(word) * 1812433253 + place) % _WORD


def _folded(word: int) -> int:
    return word ^ word >> 30
