"""Random generators that a function holds or names. They travel apart from it, so that it stays the same function."""

import hashlib
import pickle
import random
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from cachetools import LRUCache

from gpulease._host.child.state.identities import identity

_KINDS = frozenset(
    {
        ("random", "Random"),
        ("numpy.random._generator", "Generator"),
        ("numpy.random", "Generator"),
        ("numpy.random.mtrand", "RandomState"),
        ("numpy.random", "RandomState"),
        ("torch._C", "Generator"),
    }
)
_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def is_generator(value: object) -> bool:
    """Not one of the global streams."""
    kind = type(value)
    return (kind.__module__, kind.__name__) in _KINDS and not _global_name(value)


def _global_name(value: object) -> tuple[str, str] | None:
    return next((each for each in _GLOBAL if getattr(sys.modules.get(each[0]), each[1], None) is value), None)


def mix(*parts: object) -> int:
    """A seed of 62 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2


def state_of(generator: Any) -> bytes:
    if type(generator).__module__ == "torch._C":
        return bytes(generator.get_state().tolist())
    return pickle.dumps(generator)


def reseed(generator: Any, seed: int) -> None:
    if type(generator) is random.Random:
        generator.seed(seed)
    elif type(generator).__module__ == "torch._C":
        generator.manual_seed(seed)
    else:
        generator.__init__(type(_bits(generator))(seed))  # A new sequence of seeds too, for its `spawn`


def _set_state(generator: Any, state: bytes) -> None:
    if type(generator) is random.Random:
        generator.setstate(pickle.loads(state).getstate())
    elif type(generator).__module__ == "torch._C":
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        generator.__init__(_bits(pickle.loads(state)))


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def hand_over(generators: Iterable[Any]) -> dict[str, bytes]:
    """Return their states by identity, and move each to another stream, since a call goes on with its present one."""
    states = {}
    for generator in generators:
        if (name := identity(generator)) not in states:
            states[name] = state_of(generator)
            reseed(generator, mix(states[name]))
    return states


def reduce_generator(value: Any) -> Any:
    """How a generator or a global stream is pickled within a function. None for anything else."""
    kind = type(value)
    if (kind.__module__, kind.__name__) not in _KINDS:
        return None
    if name := _global_name(value):
        return _global_stream, name
    if kind is random.Random:
        return _arrive, (identity(value), kind, None)
    return _arrive, (identity(value), kind, str(value.device) if kind.__module__ == "torch._C" else type(_bits(value)))


def _global_stream(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def _arrive(name: str, kind: Any, detail: Any) -> object:
    if name not in arrived.by_name:
        arrived.by_name[name] = kind(detail() if callable(detail) else detail)
        arrived.start(name)
    return arrived.by_name[name]


class _Arrived:
    """The generators that were unpickled in this process, and the call that they serve."""

    def __init__(self) -> None:
        self.by_name: LRUCache[str, Any] = LRUCache(4096)
        self._states: Mapping[str, bytes] = {}
        self._index = 0

    def begin_call(self, states: Mapping[str, bytes], index: int) -> None:
        self._states, self._index = states, index
        for name in states:
            self.start(name)

    def start(self, name: str) -> None:
        """A submission's first call finds each as its caller had it, as in a loop."""
        if name in self.by_name and name in self._states:
            if self._index:
                reseed(self.by_name[name], mix(self._states[name], self._index))
            else:
                _set_state(self.by_name[name], self._states[name])


arrived = _Arrived()


class Local:
    """The generators of a runner that did not come from the caller, as in a module that only the task imports."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # Each with its first state
        self._call = 0, 0

    def replace(self, generators: Iterable[Any]) -> None:
        """From now on it has these. New ones get the present call's streams at once."""
        from_caller, earlier = set(map(id, arrived.by_name.values())), self._known
        self._known = {}
        for each in generators:
            if id(each) in earlier:
                self._known[id(each)] = earlier[id(each)]
            elif id(each) not in from_caller and id(each) not in self._known:
                self._known[id(each)] = each, state_of(each)
                reseed(each, mix(self._known[id(each)][1], *self._call))

    def begin_call(self, submission: int, index: int) -> None:
        self._call = submission, index
        for generator, state in self._known.values():
            reseed(generator, mix(state, submission, index))
