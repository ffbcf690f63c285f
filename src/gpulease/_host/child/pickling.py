"""Pickling what goes to a runner and what comes back."""

import functools
import io
import pickle
import socket
import sys
import threading
import types
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any, NoReturn

import cloudpickle

from gpulease._host.child.lazy_imports import reduce_package
from gpulease._host.child.tensors import TensorReducer
from gpulease._host.child.wire import Buffer
from gpulease._model.errors import TransferError

CACHED: Any = type(functools.cache(len))


def travels_by_value(module: str) -> bool:
    registered = cloudpickle.list_registry_pickle_by_value()
    return module == "__main__" or (
        bool(registered) and any(f"{module}.".startswith(f"{name}.") for name in registered)
    )


def is_imported(value: Any) -> bool:
    """Whether this function or class travels as its name, and not as its code."""
    is_local = "<" in getattr(value, "__qualname__", "<")
    return not is_local and not travels_by_value(getattr(value, "__module__", None) or "")


def named_as(value: Any) -> object:
    """What its name means in its module."""
    found: object = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_shared_memory(array: Any) -> Any:
    """A `numpy.memmap` that writes to its file must do so from a task too. None for any other."""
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
    array._mmap, array.filename, array.mode, array.offset = whole._mmap, whole.filename, "r+", start
    return array


def _value_if_any(variable: ContextVar[Any]) -> list[object]:
    with suppress(LookupError):
        return [variable.get()]
    return []


def _context_variable(name: str, values: list[object]) -> ContextVar[Any]:
    return ContextVar(name, default=values[0]) if values else ContextVar(name)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    plain = True  # Nothing but built-in containers, numbers and text so far
    to_host = False
    with_locals = False  # Context variables and thread-local data, as this thread has them. Dask cannot pass them on.
    _tensors: TensorReducer | None = None

    def reducer_override(self, value: Any) -> Any:
        self.plain = False
        if (torch := sys.modules.get("torch")) and type(value) is getattr(torch, "Tensor", None):
            self._tensors = self._tensors or TensorReducer(torch)
            if self._tensors.suits(value, to_host=self.to_host):
                return self._tensors.reduce(value)
        if self.to_host and (copy := host_copy(value)) is not value:
            return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if type(value) is CACHED and not (is_imported(value) and named_as(value) is value):  # Its contents stay behind.
            return cached, (value.__wrapped__, value.cache_parameters())
        if type(value).__name__ == "memmap" and not self.to_host and (mapped := _reduce_shared_memory(value)):
            return mapped
        if type(value) is io.TextIOWrapper and value not in (sys.stdout, sys.stderr) and value.writable():
            raise TypeError(f"{value.name} is open for writing")  # cloudpickle would send a copy of its text.
        if issubclass(type(value), types.ModuleType) and type(value) is not types.ModuleType:
            return import_module, (value.__name__,)  # Such as torch.backends.cudnn, on which cloudpickle fails
        if type(value) is types.ModuleType and not travels_by_value(value.__name__):
            return reduce_package(value) or super().reducer_override(value)
        if self.with_locals and type(value) is ContextVar:
            return _context_variable, (value.name, _value_if_any(value))
        if self.with_locals and type(value) is threading.local:
            return threading.local, (), dict(vars(value))
        if type(value) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, types.CodeType):
            # Newer cloudpickle drops the file's name, without which a traceback cannot show the user's line.
            build, parts = self.dispatch_table[types.CodeType](value)
            return build, tuple("".join(value.co_filename) if part == "<dynamic-code>" else part for part in parts)
        return super().reducer_override(value)


def dump(value: object, *, to_host: bool = False, kind: type[Pickler] = Pickler) -> tuple[list[Buffer], bool]:
    """The pickle followed by its arrays' own memory, and whether it holds only built-in types."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = kind(stream, protocol=5, buffer_callback=buffers.append)
    pickler.to_host = to_host
    pickler.dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)], pickler.plain


def load(buffers: Sequence[Buffer]) -> Any:
    return pickle.loads(buffers[0], buffers=buffers[1:])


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
    """`value` in host memory, if it is an array that could not be unpickled without a GPU."""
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
