"""The global random streams of Python, NumPy and PyTorch: seeds from the caller's, and streams for each call.

All three are Mersenne Twisters, which never use the low 31 bits of their first word. A caller counts its submissions
there. So each submission has other seeds, seeding starts the count anew, and the caller's own numbers stay the same.
"""

import random
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gpulease._host.child.state.generators import mix

_HIGH_BIT = 1 << 31
_WORDS = 624  # Of a Mersenne Twister, and so its position after seeding
_TORCH_FIRST_WORD = slice(24, 28)  # After the seed and three counters


class Seeds(NamedTuple):
    python: int
    numpy: int
    torch: int

    def mixed_with(self, *parts: object) -> "Seeds":
        return Seeds(*(mix(seed, parts) for seed in self))


def present_seeds() -> Seeds:
    """Seeds that change only when the caller seeds or draws. For PyTorch, only when it seeds."""
    python = mix(hash(random.getstate()[1][1:]))
    numpy, torch = _numpy(), _torch()
    state = numpy.get_state(legacy=False)["state"] if numpy else {}
    return Seeds(
        python,
        mix(zlib.crc32(state["key"][1:]), state["pos"]) if "pos" in state else mix("numpy", state or python),
        mix("torch", torch.initial_seed() if torch else python),
    )


def draw_seeds() -> Seeds:
    """The seeds of a new submission. A library that the caller has not imported follows Python's."""
    version, words, spare = random.getstate()
    random.setstate((version, (_counted(words[0]), *words[1:]), spare))
    python = mix(hash(words))
    numpy, torch = _numpy(), _torch()
    return Seeds(
        python,
        _draw_from_numpy(numpy) if numpy else mix("numpy", python),
        _draw_from_torch(torch) if torch else mix("torch", python),
    )


def _counted(word: int) -> int:
    return word & _HIGH_BIT | (word + 1) % _HIGH_BIT


def _draw_from_numpy(numpy: Any) -> int:
    state = numpy.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return int(numpy.randint(1 << 62))
    words = state["state"]["key"]
    words[0] = _counted(int(words[0]))
    numpy.set_state(state)
    return mix("numpy", int(words[0]), zlib.crc32(words), state["state"]["pos"])


def _draw_from_torch(torch: Any) -> int:
    state = bytearray(len(tensor := torch.get_rng_state()))
    shared = torch.frombuffer(state, dtype=torch.uint8).copy_(tensor)
    state[_TORCH_FIRST_WORD] = struct.pack("I", _counted(*struct.unpack("I", state[_TORCH_FIRST_WORD])))
    torch.set_rng_state(shared)
    return mix("torch", zlib.crc32(state[_TORCH_FIRST_WORD.start : 5000]), bytes(state[: _TORCH_FIRST_WORD.stop]))


def _numpy() -> Any:
    module = sys.modules.get("numpy.random")
    return module if hasattr(module, "get_state") else None


def _torch() -> Any:
    module = sys.modules.get("torch")
    return module if hasattr(module, "get_rng_state") else None


class Streams:
    """The global streams of a runner."""

    def __init__(self) -> None:
        self._seeds, self._index = Seeds(0, 0, 0), 0

    def begin(self, seeds: Seeds, index: int) -> None:
        """Each call adds its index to the seeds, as the workers of a data loader do."""
        self._seeds, self._index = seeds, index
        random.seed(seeds.python + index)
        self.seed_numpy()
        self.seed_torch()

    def seed_numpy(self, _: object = None) -> None:
        if numpy := _numpy():
            numpy.seed((self._seeds.numpy + self._index) % (1 << 32))

    def seed_torch(self, _: object = None) -> None:
        if torch := _torch():
            torch.default_generator.manual_seed(self._seeds.torch + self._index)
            if torch.backends.cuda.is_built():
                _seed_gpus(torch)

    @contextmanager
    def apart(self, seeds: Seeds, drawn: set[str]) -> Iterator[None]:
        """Run a load on streams of its own, so that it is the same in every process and costs its call no numbers.

        A stream that the call has just seeded is lent to it. The others that it draws from are added to `drawn`.
        """
        own, states = (self._seeds, self._index), _states()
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
    return bool(position == _WORDS and states[name] != at_start)


def _seed_gpus(torch: Any) -> None:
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
        if torch.backends.cuda.is_built():
            _seed_gpus(torch)  # For those that were not open then
        with suppress(RuntimeError):
            torch.cuda.set_rng_state_all(on_gpus)
