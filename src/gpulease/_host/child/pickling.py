"""Pickling what goes to a runner and what comes back.

A name from Python 3.15's `lazy import` travels lazy if it still is, and is imported only where it is used.
"""

import copyreg
import ctypes
import functools
import gc
import io
import operator
import pickle
import socket
import sys
import threading
import types
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import cloudpickle

from gpulease._host.child.wire import Buffer, Unpickled, load
from gpulease._model.errors import TransferError

Origin = tuple[str, str]

CACHED: Any = type(functools.cache(len))
LAZY: Any = getattr(types, "LazyImportType", None)


def travels_by_value(module: str) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    is_registered = bool(registered) and any(f"{module}.".startswith(f"{name}.") for name in registered)
    return module == "__main__" or is_registered


def is_imported(value: Any) -> bool:
    """Return True if this function or class travels as its name, and not as its code."""
    is_local = "<" in getattr(value, "__qualname__", "<")
    return not is_local and not travels_by_value(getattr(value, "__module__", None) or "")


def named_as(value: Any) -> object:
    """Return what its name means in its module."""
    found: object = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_memmap(array: Any) -> Any:
    """Reduce a `numpy.memmap` that writes to its file, so that it does from a task too. Return None for others."""
    if array.mode not in ("r+", "w+") or not array.filename or array._mmap is None or not array.size:
        return None
    whole = array
    while type(whole.base) is type(array):
        whole = whole.base
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _map_again, (str(array.filename), array.shape, array.dtype, start, array.strides)


def _map_again(path: str, shape: tuple[int, ...], dtype: object, start: int, strides: tuple[int, ...]) -> Any:
    numpy = import_module("numpy")
    whole = numpy.memmap(path, mode="r+")
    array = numpy.ndarray.__new__(numpy.memmap, shape, dtype, whole._mmap, start, strides)
    vars(array).update(_mmap=whole._mmap, filename=whole.filename, mode="r+", offset=start)
    return array


def _context_variable(name: str, values: list[object]) -> ContextVar[Any]:
    return ContextVar(name, default=values[0]) if values else ContextVar(name)


class TensorReducer:
    """A reducer of dense PyTorch tensors to their bytes, which load with nothing but PyTorch. Use one for each pickle.

    PyTorch's own pickle copies each tensor twice, cannot load fp8, and unties the tied weights of a state dict.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._seen: dict[object, tuple[Any, Unpickled]] = {}  # The tensor is kept, so that its address stays its own.

    def suits(self, value: Any, *, to_host: bool) -> bool:
        return (
            (value.device.type == "cpu" or (to_host and value.device.type != "meta"))
            and value.layout == self._torch.strided
            and not (value.is_quantized or value.is_nested or vars(value))
        )

    def reduce(self, tensor: Any) -> Any:
        flags = tensor.is_conj(), tensor.is_neg()
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags
        if place not in self._seen:
            self._seen[place] = tensor, self._data(tensor)
        alias = Unpickled(operator.methodcaller("detach"), self._seen[place][1])
        return operator.methodcaller("requires_grad_", tensor.requires_grad), (alias,)

    def _data(self, tensor: Any) -> Unpickled:
        torch = self._torch
        if not tensor.numel():
            return Unpickled(functools.partial(torch.empty, dtype=tensor.dtype, device="cpu"), tuple(tensor.shape))
        host = tensor.detach().resolve_conj().resolve_neg().cpu()
        if torch.empty_like(host, device="meta").stride() != host.stride():  # It has gaps or repeats.
            host = host.contiguous()
        memory = (ctypes.c_ubyte * (host.numel() * host.element_size())).from_address(host.data_ptr())
        memory.owner = host
        buffer = pickle.PickleBuffer(memoryview(memory).cast("B"))
        flat = Unpickled(functools.partial(torch.frombuffer, dtype=host.dtype), buffer)
        return Unpickled(operator.methodcaller("as_strided", tuple(host.shape), host.stride()), flat)


def resolve_imported(namespace: dict[str, Any], names: Iterable[str]) -> None:
    """Give these names their values, where their modules are imported already, and may have been changed."""
    for name in names if LAZY else ():
        value: Any = namespace.get(name)
        if type(value) is LAZY and origin(value)[0] in sys.modules:
            with suppress(Exception):  # Its use will raise that again.
                namespace[name] = value.resolve()


def origin(lazy: object) -> Origin:
    """Return the module that a lazy name is from, and the name there, or "" after a plain `import`."""
    path = repr(lazy).split("'")[1]  # It shows these nowhere else.
    if any(type(each) is LAZY for each in gc.get_referents(lazy)):
        return path.rpartition(".")[::2]
    return path, ""


def is_value_of(value: object, source: Origin) -> bool:
    """Return True for a lazy name of that `origin`, or for what it has become."""
    if type(value) is LAZY:
        return origin(value) == source
    module, name = source
    if not name:
        return value is sys.modules.get(module.partition(".")[0])
    return getattr(sys.modules.get(module), "__dict__", {}).get(name, object()) is value


def reduce_package(package: types.ModuleType) -> Any:
    """Keep what `lazy import package.part` has promised. Returns None if there is nothing to keep."""
    parts = _promised(package.__name__) if LAZY and hasattr(package, "__path__") else []
    return (_import_promising, (package.__name__, parts)) if parts else None


def _promised(package: str) -> list[str]:
    return sorted(name for name in sys.lazy_modules if name.startswith(f"{package}."))  # type: ignore[attr-defined]


def _reduce_lazy(lazy: Any) -> Any:
    module, name = origin(lazy)
    if name:
        return _declare, ([f"from {module} import {name}"], name)
    top = module.partition(".")[0]
    return _declare, ([f"import {each}" for each in (*_promised(top), module)], top)


def _declare(imports: list[str], name: str) -> object:
    namespace: dict[str, Any] = {"__name__": __name__}
    exec("\n".join(f"lazy {each}" for each in imports), namespace)
    return namespace[name]


def _import_promising(package: str, parts: list[str]) -> types.ModuleType:
    _declare([f"import {each}" for each in parts], package.partition(".")[0])
    return import_module(package)


if LAZY:
    copyreg.pickle(LAZY, _reduce_lazy)  # For Dask's pickles too


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    plain = True  # Nothing but built-in containers, numbers and text so far
    to_host = False
    with_locals = False  # Context variables and thread-local data, as this thread has them. Dask cannot pass them on.
    _tensors: TensorReducer | None = None

    def reducer_override(self, value: Any) -> Any:
        self.plain = False
        torch = sys.modules.get("torch")
        if torch and type(value) is getattr(torch, "Tensor", None):
            self._tensors = self._tensors or TensorReducer(torch)
            if self._tensors.suits(value, to_host=self.to_host):
                return self._tensors.reduce(value)
        copy = host_copy(value) if self.to_host else value
        if copy is not value:
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(value) is CACHED and not (is_imported(value) and named_as(value) is value):  # Its contents stay behind.
            return cached, (value.__wrapped__, value.cache_parameters())
        if type(value).__name__ == "memmap" and not self.to_host and (mapped := _reduce_memmap(value)):
            return mapped
        if type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr) and value.writable():
            raise TypeError(f"{value.name} is open for writing")  # cloudpickle would send a copy of its text.
        if issubclass(type(value), types.ModuleType) and type(value) is not types.ModuleType:
            return import_module, (value.__name__,)  # Such as torch.backends.cudnn, on which cloudpickle fails
        if type(value) is types.ModuleType and not travels_by_value(value.__name__):
            return reduce_package(value) or super().reducer_override(value)
        if self.with_locals and type(value) is ContextVar:
            with suppress(LookupError):
                return _context_variable, (value.name, [value.get()])
            return _context_variable, (value.name, [])
        if self.with_locals and type(value) is threading.local:
            return threading.local, (), dict(vars(value))
        if type(value) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, types.CodeType):
            # Newer cloudpickle drops the file's name, without which a traceback cannot show the user's line.
            build, parts = self.dispatch_table[types.CodeType](value)
            return build, tuple("".join(value.co_filename) if part == "<dynamic-code>" else part for part in parts)
        return super().reducer_override(value)

    def reduce_now(self, value: Any) -> Any:
        """Reduce a value all the way, so that a subclass can catch the error of one that cannot be pickled."""
        reduced = Pickler.reducer_override(self, value)
        if reduced is not NotImplemented:
            return reduced
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)


def dump(value: object, *, to_host: bool = False, kind: type[Pickler] = Pickler) -> tuple[list[Buffer], bool]:
    """Return the pickle followed by its arrays' own memory, and whether it holds only built-in types."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = kind(stream, protocol=5, buffer_callback=buffers.append)
    pickler.to_host = to_host
    pickler.dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)], pickler.plain


def load_arguments(buffers: Sequence[Buffer]) -> Any:
    try:
        return load(buffers)
    except Exception as error:
        fail_to_unpickle(repr(error))


def dump_result(result: object) -> tuple[list[Buffer], bool]:
    try:
        return dump(result, to_host=True)
    except Exception as error:
        raise TransferError(
            f"The task ran, but its result ({type(result).__qualname__}) could not be pickled: {error!r}. "
            "Return plain data, or save the object to a file and return the path."
        ) from error


def fail_to_unpickle(problem: str) -> NoReturn:
    if "deserialize object on" in problem and "CUDA device" in problem:
        raise TransferError(
            "An argument of the task is, or holds, a CUDA tensor. Arguments pass through a worker, which sees no "
            "GPU: pass tensor.cpu() or model.cpu(), and move it to the GPU inside the task."
        )
    raise TransferError(
        f"The task's function or arguments could not be unpickled on {socket.gethostname()}: {problem}. "
        f"All that they use must be importable by {sys.executable}."
    )


def host_copy(value: Any) -> Any:
    """Return `value` in host memory, if it is an array that could not be unpickled without a GPU."""
    # A framework that the task has not imported cannot have made the value.
    torch, jax, tensorflow = (sys.modules.get(name) for name in ("torch", "jax", "tensorflow"))
    if torch and isinstance(value, torch.Tensor):
        # A Parameter pickles its data as a tensor, which comes here in turn.
        if value.device.type in ("cpu", "meta") or isinstance(value, torch.nn.Parameter):
            return value
        return value.detach().cpu().requires_grad_(value.requires_grad)
    # Pickled as themselves, these two would claim a GPU wherever they were loaded.
    if jax and isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return sys.modules["numpy"].array(jax.random.key_data(value) if is_key else value)
    if tensorflow and isinstance(value, tensorflow.Tensor | tensorflow.Variable) and hasattr(value, "numpy"):
        return sys.modules["numpy"].asarray(value.numpy())
    kind = type(value)
    if hasattr(kind, "__cuda_array_interface__") or kind.__module__.startswith("cupyx.scipy.sparse"):
        for method in ("get", "copy_to_host"):  # CuPy, Numba
            if hasattr(kind, method) and not hasattr(kind, "to_pandas"):
                return getattr(value, method)()
    return value


def pickle_script_by_value() -> None:
    """Let `multiprocessing` send the script's functions and classes. No child can import them from our `__main__`."""
    ForkingPickler.reducer_override = _reduce_for_multiprocessing  # type: ignore[method-assign]


def _reduce_for_multiprocessing(_: object, value: object) -> Any:
    if isinstance(value, types.FunctionType | type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
        return _load_in_multiprocessing, (cloudpickle.dumps(value),)
    return NotImplemented


def _load_in_multiprocessing(packed: bytes) -> Any:
    pickle_script_by_value()  # A spawned child may send such objects back.
    return pickle.loads(packed)
