"""Random numbers: the global streams of Python, NumPy and PyTorch, and the generators that a function holds or names.

The streams are Mersenne Twisters, which never use the low 31 bits of their first word. A caller counts its submissions
there. So each submission has other seeds, seeding starts the count anew, and the caller's own numbers stay the same.
Generators travel apart from their function, so that it stays the same function.
"""

import hashlib
import pickle
import random
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

from cachetools import LRUCache

from gpulease._host.child.state.variables import identity

_HIGH_BIT = 1 << 31
WORDS = 624  # Of a Mersenne Twister, and so its position after seeding
_TORCH_FIRST_WORD = slice(24, 28)  # After the seed and three counters
_KINDS = {
    ("random", "Random"),
    ("numpy.random._generator", "Generator"),
    ("numpy.random", "Generator"),
    ("numpy.random.mtrand", "RandomState"),
    ("numpy.random", "RandomState"),
    ("torch._C", "Generator"),
}
_GLOBAL = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


class Seeds(NamedTuple):
    python: int
    numpy: int
    torch: int

    def mixed_with(self, *parts: object) -> "Seeds":
        return Seeds(*(mix(seed, parts) for seed in self))


Seeds.__module__ = "gpulease"


def present_seeds() -> Seeds:
    """Return seeds that change only when the caller seeds or draws. For PyTorch, only when it seeds."""
    python = mix(hash(random.getstate()[1][1:]))
    state = _numpy().get_state(legacy=False)["state"] if _numpy() else {}
    numpy = mix(zlib.crc32(state["key"][1:]), state["pos"]) if "pos" in state else mix("numpy", state or python)
    return Seeds(python, numpy, mix("torch", _torch().initial_seed() if _torch() else python))


def draw_seeds() -> Seeds:
    """Return the seeds of a new submission. A library that the caller has not imported follows Python's."""
    version, words, spare = random.getstate()
    random.setstate((version, (_incremented(words[0]), *words[1:]), spare))
    python = mix(hash(words))
    numpy = _draw_from_numpy(_numpy()) if _numpy() else mix("numpy", python)
    torch = _draw_from_torch(_torch()) if _torch() else mix("torch", python)
    return Seeds(python, numpy, torch)


def _incremented(word: int) -> int:
    return word & _HIGH_BIT | (word + 1) % _HIGH_BIT


def _draw_from_numpy(numpy: Any) -> int:
    state = numpy.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return int(numpy.randint(1 << 62))
    words = state["state"]["key"]
    words[0] = _incremented(int(words[0]))
    numpy.set_state(state)
    return mix("numpy", int(words[0]), zlib.crc32(words), state["state"]["pos"])


def _draw_from_torch(torch: Any) -> int:
    tensor = torch.get_rng_state()
    state = bytearray(len(tensor))
    shared = torch.frombuffer(state, dtype=torch.uint8).copy_(tensor)
    state[_TORCH_FIRST_WORD] = struct.pack("I", _incremented(*struct.unpack("I", state[_TORCH_FIRST_WORD])))
    torch.set_rng_state(shared)
    return mix("torch", zlib.crc32(state[_TORCH_FIRST_WORD.start : 5000]), bytes(state[: _TORCH_FIRST_WORD.stop]))


def _numpy() -> Any:
    module = sys.modules.get("numpy.random")
    return module if hasattr(module, "get_state") else None


def _torch() -> Any:
    module = sys.modules.get("torch")
    return module if hasattr(module, "get_rng_state") else None


class Streams:
    """A runner's global streams. A call's numbers depend only on its seeds and index, never on its process."""

    _seeds = Seeds(0, 0, 0)
    _index = 0

    def begin(self, seeds: Seeds, index: int) -> None:
        """Seed the streams for a call. It adds its index to the seeds, as the workers of a data loader do."""
        self._seeds = seeds
        self._index = index
        random.seed(seeds.python + index)
        self.seed_numpy()
        self.seed_torch()

    def seed_numpy(self, _: object = None) -> None:
        if numpy := _numpy():
            numpy.seed((self._seeds.numpy + self._index) % (1 << 32))

    def seed_torch(self, _: object = None) -> None:
        if torch := _torch():
            torch.default_generator.manual_seed(self._seeds.torch + self._index)
            _seed_gpus(torch)

    @contextmanager
    def isolated(self, seeds: Seeds, drawn: set[str]) -> Iterator[None]:
        """Run a load on streams of its own, so that it is the same in every process and costs its call no numbers.

        A stream that the call has just seeded is lent to it. The others that it draws from are added to `drawn`.
        """
        own = (self._seeds, self._index)
        states = _states()
        self.begin(*own)
        seeded = {name: states[name] for name, state in _states().items() if _is_seeded_anew(name, states, state)}
        self.begin(seeds, 0)
        _restore(seeded)
        try:
            yield
        finally:
            after = _states()
            self.begin(seeds, 0)
            drawn.update(name for name, state in _states().items() if state != after[name] and name not in seeded)
            self.begin(*own)
            _restore(states)


def _is_seeded_anew(name: str, states: dict[str, Any], at_start: Any) -> bool:
    if name == "torch":
        return bool(states[name][0][:8] != at_start[0][:8])  # Its state begins with its seed.
    position = states[name][1][-1] if name == "python" else states[name][2]
    return bool(position == WORDS and states[name] != at_start)


def _seed_gpus(torch: Any) -> None:
    if torch.backends.cuda.is_built():
        with suppress(RuntimeError):  # CUDA has failed, and the task's own error says how.
            torch.cuda.manual_seed_all(torch.initial_seed())


def _states() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy := _numpy():
        kind, words, *rest = numpy.get_state()
        states["numpy"] = (kind, words.tolist(), *rest)
    if torch := _torch():
        on_gpus: list[Any] = []
        with suppress(RuntimeError):
            on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states["torch"] = [bytes(each.tolist()) for each in (torch.get_rng_state(), *on_gpus)]
    return states


def _restore(states: dict[str, Any]) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        _numpy().set_state(states["numpy"])
    if "torch" in states:
        torch = _torch()
        on_host, *on_gpus = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in states["torch"])
        torch.set_rng_state(on_host)
        _seed_gpus(torch)  # For those that were not open then
        with suppress(RuntimeError):
            torch.cuda.set_rng_state_all(on_gpus)


def is_generator(value: object) -> bool:
    """Return True for a random generator that is not one of the global streams."""
    return _is_random(value) and not global_stream_name(value)


def _is_random(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) in _KINDS


def global_stream_name(value: object) -> tuple[str, str] | None:
    return next((each for each in _GLOBAL if getattr(sys.modules.get(each[0]), each[1], None) is value), None)


def mix(*parts: object) -> int:
    """Return a seed of 62 bits."""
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


def take_states(generators: Iterable[Any]) -> dict[str, bytes]:
    """Return their states by identity, and move each to another stream, since a call goes on with its present one."""
    states = {}
    for generator in generators:
        name = identity(generator)
        if name not in states:
            states[name] = state_of(generator)
            reseed(generator, mix(states[name]))
    return states


def reduce_global_stream(value: object) -> Any:
    """Reduce a global stream to its name, so that `from random import gauss` stays on it. Return None for the rest."""
    name = _is_random(value) and global_stream_name(value)
    return (_global_stream, name) if name else None


def reduce_generator(value: Any) -> Any:
    """Reduce a generator without its state, which travels apart."""
    kind = type(value)
    if kind is random.Random:
        return _unpickle_generator, (identity(value), kind, None)
    detail = str(value.device) if kind.__module__ == "torch._C" else type(_bits(value))
    return _unpickle_generator, (identity(value), kind, detail)


def _global_stream(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def _unpickle_generator(name: str, kind: Any, detail: Any) -> object:
    if name not in unpickled.by_name:
        unpickled.by_name[name] = kind(detail() if callable(detail) else detail)
        unpickled.start(name)
    return unpickled.by_name[name]


class _Unpickled:
    """The generators that were unpickled in this process, and the call that they serve."""

    def __init__(self) -> None:
        self.by_name: LRUCache[str, Any] = LRUCache(4096)
        self._states: Mapping[str, bytes] = {}
        self._index = 0

    def begin_call(self, states: Mapping[str, bytes], index: int) -> None:
        self._states = states
        self._index = index
        for name in states:
            self.start(name)

    def start(self, name: str) -> None:
        """Set a generator for this call. A submission's first call finds it as its caller had it, as in a loop."""
        if name in self.by_name and name in self._states:
            if self._index:
                reseed(self.by_name[name], mix(self._states[name], self._index))
            else:
                _set_state(self.by_name[name], self._states[name])


unpickled = _Unpickled()


class LocalGenerators:
    """The generators of a runner that did not come from the caller, as in a module that only the task imports."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, bytes]] = {}  # Each with its first state
        self._call = 0, 0

    def replace(self, generators: Iterable[Any]) -> None:
        """Follow these generators from now on. New ones get the present call's streams at once."""
        from_caller = set(map(id, unpickled.by_name.values()))
        earlier, self._known = self._known, {}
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
