"""Pickling a task's function, a resident's class, or data of the user's modules; and opening that in a runner."""

import functools
import hashlib
import io
import pickle
import socket
import sys
import types
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

from gpulease._host.child import pickling, sources
from gpulease._host.child.pickling import CACHED, Pickler, is_imported, named_as, resolve_imported
from gpulease._host.child.state.randomness import is_generator, reduce_generator, reduce_global_stream
from gpulease._host.child.state.reach import closure_of, uses_in
from gpulease._host.child.state.variables import Key, identity, is_constant, is_empty, module_variables, user_modules
from gpulease._model.errors import TransferError
from gpulease._model.request import Wrapper


def digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=12).hexdigest()


class Unpacked(NamedTuple):
    value: Any
    shared: dict[Key, object]  # Its objects that were also variables of the user's modules, and must be so again
    objects: list[Any]  # All that it consists of, in the same order each time


def pack(value: object, name: str, *, as_data: bool = False) -> bytes:
    """Pickle a value. Unless `as_data`, its generators travel apart, and it shares variables with their modules."""
    stream = io.BytesIO()
    pickler = CodePickler(stream, with_generators=as_data)
    try:
        pickler.dump(value)
        pickler.dump(dict(_shared_with_modules(pickler)) if pickler.has_copies and not as_data else {})
    except Exception as error:
        culprit = next((label for label, each in pickler.variables if not _can_be_pickled(each)), None)
        problem = f"its variable {culprit} cannot be pickled" if culprit else "it cannot be pickled"
        raise TransferError(
            f"The task {name} cannot be sent: {problem}: {error!r}. "
            "Create that object inside the function, not in its globals or closure."
        ) from error
    return pickle.dumps((pickler.sources, pickler.identities)) + stream.getvalue()


def _can_be_pickled(value: object) -> bool:
    try:
        CodePickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def _shared_with_modules(pickler: Pickler) -> Iterator[tuple[Key, object]]:
    """Yield the variables that it has copied. After `from config import cfg`, a change must show in `config` too."""
    copied = pickler.memo.copy()
    for module in user_modules():
        for variable in module_variables(module).data:
            value = variable.get()
            parts = value if variable.name == "__defaults__" else [value]
            if any(id(each) in copied and not is_constant(each) for each in parts or ()):
                yield variable.key, value


def pack_received_function(value: object) -> bytes:
    """Pickle a function that Dask has already brought to a worker."""
    stream = io.BytesIO()
    pickler = Pickler(stream, protocol=5)
    pickler.dump(value)
    pickler.dump({})
    return pickle.dumps(({}, [])) + stream.getvalue()


def unpack(packed: bytes, make_cache: Callable[..., Any] = pickling.cached) -> Unpacked:
    """Unpickle a value, and note which of its modules are not as they were when it was packed."""
    stream = io.BytesIO(packed)
    checksums, _ = pickle.load(stream)
    unpickler = _Unpickler(stream, make_cache)
    value = unpickler.load()
    shared = unpickler.load()
    sources.note_edits(checksums)
    return Unpacked(value, shared, [each for _, each in sorted(unpickler.memo.copy().items())])


def unpickling_error(subject: str, error: Exception) -> TransferError:
    return TransferError(
        f"{subject} could not be unpickled on {socket.gethostname()}: {error!r}. "
        f"All that it uses must be importable by {sys.executable}."
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, make_cache: Callable[..., Any]) -> None:
        super().__init__(stream)
        self._make_cache = make_cache

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._make_cache if found is pickling.cached else found


class CodePickler(Pickler):
    with_locals = True

    def __init__(self, stream: io.BytesIO, *, with_generators: bool = False) -> None:
        super().__init__(stream, protocol=5)
        self.sources: dict[str, int] = {}  # Checksums of the user's modules, which make an edited function another one
        self.identities: list[str] = []  # Of what may be filled lazily, so that equal ones never share a load
        self.variables: list[tuple[str, object]] = []  # The globals and cells that travel
        self.has_copies = False
        self._with_generators = with_generators

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Wrapper):
            return value._reduce_within_a_task()
        if stream := reduce_global_stream(value):
            return stream
        if not self._with_generators and is_generator(value):
            self.has_copies = True
            return reduce_generator(value)
        if kind is types.ModuleType:
            self._note_source(value.__name__)
        elif issubclass(kind, types.FunctionType | type | CACHED) and is_imported(value):
            self._note_source(value.__module__)
            # Its name now means the task. Pickled by value, it would lose touch with its module's globals.
            found = named_as(value)
            if isinstance(found, Wrapper) and found._unwrap() is value:
                return _import_decorated, (value.__module__, value.__qualname__)
        else:
            self.has_copies = True
            if kind is types.FunctionType:
                self._note_variables(value)
            elif kind is CACHED:
                self.identities.append(identity(value))
        return super().reducer_override(value)

    def _note_source(self, module: str) -> None:
        if module not in self.sources and (checksum := sources.checksum(module)) is not None:
            self.sources[module] = checksum

    def _note_variables(self, function: types.FunctionType) -> None:
        names = sorted(uses_in(function.__code__).names & function.__globals__.keys())
        resolve_imported(function.__globals__, names)
        named = [(name, function.__globals__[name]) for name in names]
        cells = closure_of(function)
        self.variables += [*named, *cells.items()]
        self.identities += (identity(each) for _, each in named if is_empty(each) and not is_constant(each))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = cells.get(name)
            if is_empty(value):
                self.identities.append(identity(cell if is_constant(value) else value))


def _import_decorated(module: str, qualname: str) -> object:
    found: Any = functools.reduce(getattr, qualname.split("."), import_module(module))
    return found._unwrap() if isinstance(found, Wrapper) else found


_import_decorated.__module__ = "gpulease"  # Pickles of tasks name it.
