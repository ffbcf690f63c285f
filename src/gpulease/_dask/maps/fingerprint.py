"""Digests of values that are the same in every process, by which stored results are found again.

Users' folders depend on these digests. One that changes makes a finished map run again, or be refused.
"""

import hashlib
import io
import os
import pickle
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from distributed import Future

from gpulease._host.child import pickling
from gpulease._host.child.state.randomness import global_stream_name

_PLAIN = frozenset({type(None), bool, int, float, complex, bytes, tuple})
_MOST_TEXTS = 1000
_LONGEST_PATH = 1024


class Unidentifiable(Exception):
    pass


class Fingerprinter(pickling.Pickler):
    """A pickler into a hash. Pickle's own memo depends on the identity of strings, so this keeps another."""

    to_host = True
    with_locals = True

    def __init__(self, describe_code: Callable[[Any], object], *, is_lenient: bool = False) -> None:
        """`describe_code` gives what stands for a function, class, module or task, and None for other values.

        If it `is_lenient`, what cannot be pickled counts by its type, and a mapped file by its name.
        """
        super().__init__(types.SimpleNamespace(write=self._add), protocol=5, buffer_callback=self._add_buffer)
        self.fast = True
        self.texts: list[str] = []  # Those of the latest value that may name files
        self._describe_code = describe_code
        self._is_lenient = is_lenient
        self._seen: dict[int, tuple[int, object]] = {}
        self._hash = hashlib.sha256()

    def digest(self, value: object) -> bytes:
        self._hash = hashlib.sha256()
        self.texts = []
        try:
            self.dump(value)
        except Unidentifiable:
            raise
        except Exception as error:
            raise Unidentifiable(f"it cannot be pickled ({error!r})") from error
        finally:
            self._seen.clear()
            self._tensors = None
        return self._hash.digest()[:20]

    def _add(self, data: Any) -> None:
        self._hash.update(data)

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self._hash.update(hashlib.sha256(buffer.raw()).digest())

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            if 0 < len(value) < _LONGEST_PATH and len(self.texts) < _MOST_TEXTS and "\n" not in value:
                self.texts.append(value)
            return None
        if kind in _PLAIN:
            return None
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return None if kind is list or kind is dict else self._stand_in(value)

    def _stand_in(self, value: Any) -> object:
        """Return what counts in place of a value whose pickle differs between processes, or says too little."""
        kind = type(value)
        if issubclass(kind, Future):
            raise Unidentifiable("a future does not say what its value is")
        if issubclass(kind, PurePath):
            return b"path", str(value)
        if kind is set or kind is frozenset:
            members = Fingerprinter(self._describe_code, is_lenient=self._is_lenient)
            return kind.__name__.encode(), sorted(map(members.digest, value))
        if kind is types.CodeType:
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            names = repr((value.co_names, value.co_varnames, value.co_freevars)).encode()
            return value.co_code, value.co_exceptiontable, counts, names, value.co_consts
        if kind.__name__ == "memmap" and value.filename and self._is_lenient:
            return b"memmap", str(value.filename), value.shape, value.strides, value.dtype
        if issubclass(kind, io.IOBase) and not issubclass(kind, io.BytesIO | io.StringIO):
            if not self._is_lenient:
                raise Unidentifiable("an open file may give other data each time")
            return b"file", str(getattr(value, "name", ""))
        if value is os.environ:
            return b"environ"
        if stream := global_stream_name(value):
            return b"random", repr(stream).encode()
        return self._describe_code(value)

    def reducer_override(self, value: Any) -> Any:
        if not self._is_lenient or issubclass(type(value), type):
            return super().reducer_override(value)
        try:
            reduced = self.reduce_now(value)
        except Exception:
            reduced = type(value).__qualname__
        return (str, (reduced,)) if type(reduced) is str else reduced
