"""Looking through a value as pickle would, for its checksum and for what it holds."""

import enum
import functools
import io
import itertools
import logging
import marshal
import pickle
import types
import weakref
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpulease._host.child.pickling import CACHED, Pickler, is_imported
from gpulease._host.child.sources import is_users
from gpulease._host.child.state.randomness import is_generator, reduce_global_stream
from gpulease._host.child.state.variables import SCALARS
from gpulease._model.request import MARK, Wrapper

SMALL = 1 << 16  # Bytes
LARGEST_UNNAMED = 1 << 25  # Bytes that are read of a variable that the code is not seen to use
SLOW_TO_READ = 10**8  # Bytes, past which the user is told what the reading costs

_LONG = 32  # Members, from which a flat list or dict is quicker to read at once
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)  # Libraries keep their caches in these.
_SHARED_BY_ALL = (type, types.ModuleType, types.FunctionType, CACHED, logging.Logger, enum.Enum, Wrapper)


@dataclass
class Summary:
    checksum: int = 0  # The same for equal values, in any process. It leaves out the state of random generators.
    size: int = 0
    is_whole: bool = True  # False if it was given up at its limit
    can_travel: bool = True
    parts: set[int] = field(default_factory=set)  # The ids of the objects in it that can change
    code: list[Any] = field(default_factory=list)  # The user's functions, classes and modules; tasks and residents
    generators: list[Any] = field(default_factory=list)
    asks_for_gpus: bool = False  # It has a step of a graph that was annotated so.


def summarise(value: object, limit: int | None = None, *, with_cells: bool = True) -> Summary:
    """Summarise a value. Functions count without their globals, and what cannot be pickled by its type alone.

    With a `limit`, it gives up past that many bytes. Then it also gives up past `SMALL` on a value that cannot travel,
    because a server or a client leads to ever more objects.
    """
    return _Summariser(limit, with_cells).run(value)


def search(value: Any) -> Summary:
    """Return a summary with only `code` and `generators`, which is quicker."""
    is_function = type(value) is types.FunctionType and is_users(value)
    if is_function and not (value.__defaults__ or value.__kwdefaults__ or vars(value)):  # Spares making a pickler
        return Summary(code=[value])
    return _Searcher(None, with_cells=False).run(value)


class _TooLarge(Exception):
    pass


class _Searcher(Pickler):
    with_locals = True

    def __init__(self, limit: int | None, with_cells: bool) -> None:
        super().__init__(types.SimpleNamespace(write=self.count), protocol=5, buffer_callback=self.count)
        self._limit = limit
        self._with_cells = with_cells
        self.summary = Summary()

    def run(self, value: object) -> Summary:
        try:
            self.dump(value)
        except _TooLarge:
            self.summary.is_whole = False
        except Exception:
            self.summary.can_travel = False
        finally:
            self.forget()
        return self.summary

    def count(self, data: Any) -> None:
        pass

    def reads_array(self, array: Any) -> bool:
        """Return False, because pickling an array that is on a GPU copies it."""
        return False

    def forget(self) -> None:
        """Let go of the user's objects at once. The pickler is on a cycle, so it lasts until a collection."""
        self.clear_memo()
        self._tensors = None

    def reducer_override(self, value: Any) -> Any:
        if value is slice:
            return NotImplemented
        try:
            return self._placeholder_for(value) or self._reduce(value)
        except _TooLarge:
            raise
        except Exception:
            self.summary.can_travel = False
            return _placeholder(type(value).__qualname__)

    def _placeholder_for(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Wrapper):
            self.summary.code.append(value)
            return _placeholder(repr(value))
        if kind is CACHED:
            return _placeholder("cache", value.__wrapped__)
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            if is_users(value):
                self.summary.code.append(value)
            if kind is types.FunctionType and not is_imported(value):
                constants = [each for each in value.__code__.co_consts if type(each) in SCALARS]
                cells = value.__closure__ if self._with_cells or not is_users(value) else ()
                own = value.__defaults__, value.__kwdefaults__, vars(value), cells
                return _placeholder(value.__qualname__, value.__code__.co_code, constants, own)
            is_module = issubclass(kind, types.ModuleType)
            return _placeholder(value.__name__ if is_module else f"{value.__module__}.{value.__qualname__}")
        if is_generator(value):
            self.summary.generators.append(value)
            return _placeholder(kind.__name__)
        if (hasattr(kind, "__dlpack__") and not self.reads_array(value)) or kind in _WEAK:
            return _placeholder(kind.__name__)
        if kind is functools.partial and hasattr(value, MARK):
            self.summary.asks_for_gpus = True
        if kind.__name__ == "memmap" and value.mode != "c" and value.filename and value._mmap is not None:
            return _placeholder(str(value.filename), value.shape, value.strides, str(value.dtype))
        if issubclass(kind, io.TextIOWrapper):
            self.summary.can_travel &= value.closed or not value.writable()
            return _placeholder(str(getattr(value, "name", "")))
        return reduce_global_stream(value)

    def _reduce(self, value: Any) -> Any:
        reduced = self.reduce_now(value)
        return _placeholder(reduced) if type(reduced) is str else reduced


class _Summariser(_Searcher):
    """A searcher that also takes the checksum. Pickle's memo depends on string identity, so this keeps its own."""

    to_host = True

    def __init__(self, limit: int | None, with_cells: bool) -> None:
        super().__init__(limit, with_cells)
        self.fast = True
        self._seen: dict[int, tuple[int, object]] = {}

    def count(self, data: Any) -> None:
        raw = data.raw() if type(data) is pickle.PickleBuffer else data
        self.summary.size += len(raw)
        if self._limit and self.summary.size > (self._limit if self.summary.can_travel else SMALL):
            raise _TooLarge
        self.summary.checksum = zlib.crc32(raw, self.summary.checksum)

    def reads_array(self, array: Any) -> bool:
        with suppress(AttributeError, RuntimeError):  # A sparse tensor does not say.
            if self._limit and array.nbytes > self._limit:
                raise _TooLarge
        return True

    def forget(self) -> None:
        super().forget()
        self._seen.clear()

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in SCALARS or kind is tuple:
            return None
        address = id(value)
        if address in self._seen:
            return self._seen[address][0]
        self._seen[address] = len(self._seen), value
        has_attributes = kind.__dictoffset__ and not issubclass(kind, _SHARED_BY_ALL)
        if has_attributes or kind in (list, dict, set, bytearray) or kind.__name__ == "ndarray":
            self.summary.parts.add(address)
        if (kind is set or kind is frozenset) and SCALARS.issuperset(map(type, value)):
            return repr(sorted(map(repr, value)))  # Their order differs between processes.
        if (kind is list or kind is dict) and len(value) > _LONG:
            return self._flat_bytes(value)
        return None

    def _flat_bytes(self, value: Any) -> bytes | None:
        """Return the bytes of a list or dict that holds only scalars, which spares a call for each member."""
        if self._limit and len(value) > self._limit:
            raise _TooLarge
        members = itertools.chain(value, value.values()) if type(value) is dict else value
        # Later versions of the format depend on the identity of strings.
        return marshal.dumps(value, 2) if SCALARS.issuperset(map(type, members)) else None


def _placeholder(*parts: object) -> Any:
    """Return a reduction that is never unpickled. The parts are its state, so that they may refer to the object."""
    return slice, (), parts
