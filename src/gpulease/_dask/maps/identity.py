"""What a function's results depend on besides their items: its code, and the user's code and data that it leads to.

Installed packages count by name alone. The parts are kept apart, so that a refusal can say which one has changed.
"""

import argparse
import ast
import dis
import functools
import hashlib
import itertools
import os
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from gpulease._dask.maps.fingerprint import Fingerprinter, Unidentifiable
from gpulease._dask.tasks.resident import Resident
from gpulease._host.child.pickling import CACHED, resolve_imported
from gpulease._host.child.sources import is_library, is_users, users_file
from gpulease._host.child.state.randomness import is_generator
from gpulease._host.child.state.reach import closure_of, modules_meant_by, uses_in
from gpulease._host.child.state.variables import namespace_of, variables_in
from gpulease._model.errors import InputError
from gpulease._model.lease import SET_BY_LEASE
from gpulease._model.request import Wrapper

_BAGS = (argparse.Namespace, types.SimpleNamespace)
_COLLECTORS = (list, set, dict, deque)
_OF_THE_JOB = ("SLURM_", "GPULEASE_", *SET_BY_LEASE)  # Variables that differ from run to run


class Identity:
    def __init__(self, name: str, function: object, others: Mapping[str, object]) -> None:
        """Describe a map's function. `others` has what else decides its results, by the name to show for it."""
        self.name = name
        self.texts: list[str] = []  # Those in its code and data that may name files
        self._digests: defaultdict[str, set[str]] = defaultdict(set)
        self._waiting = deque([("the function or its arguments", function), *others.items()])
        self._queued: set[tuple[int, str]] = set()
        self._modules: dict[str, types.ModuleType] = {}  # The user's, whose variables the code may look up
        self._names: set[str] = set()
        self._imports: set[str] = set()
        fingerprinter = Fingerprinter(self._describe, is_lenient=True)
        while self._waiting:
            label, value = self._waiting.popleft()
            if is_generator(value):
                label += " (a random generator, which needs the same seed in each run)"
            try:
                self._digests[label].add(fingerprinter.digest(value).hex())
            except Unidentifiable as problem:
                raise InputError(
                    f"resume cannot tell what the results of {name} depend on, because of {label}: {problem}. "
                    "Pass plain data or a path in its place."
                ) from None
            self.texts += (each for each in fingerprinter.texts if each.strip("./"))  # Those are mostly separators.
            if not self._waiting:
                self._queue_variables_of_modules()
        for module, source in _sources_not_imported(self._imports):
            self._digests[f"the module {module}"].add(hashlib.sha256(source.encode()).hexdigest()[:40])

    def parts(self) -> dict[str, str]:
        return {label: " ".join(sorted(digests)) for label, digests in self._digests.items()}

    def digest(self) -> bytes:
        return hashlib.sha256(
            repr(sorted((label, sorted(each)) for label, each in self._digests.items())).encode()
        ).digest()

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, Resident):
            return b"resident", value._recipe.class_and_arguments(), value._method.encode()
        if issubclass(kind, Wrapper):
            return b"task", value._unwrap()
        if kind.__module__ == "unittest.mock":  # Without its record of calls
            return b"mock", vars(value).get("_mock_wraps")
        if kind is CACHED:
            return b"cache", value.__wrapped__
        if issubclass(kind, types.ModuleType):
            if is_users(value) or value.__name__ == "__main__":
                self._modules[value.__name__] = value
            return b"module", value.__name__.encode()
        if issubclass(kind, type):
            return self._describe_class(value) if is_users(value) else _name_of(value)
        return self._describe_function(value) if kind is types.FunctionType else None

    def _describe_class(self, kind: type) -> object:
        members = {each.name: each.get() for each in variables_in(kind, "")}
        members |= {name: each for name, each in vars(kind).items() if type(each) is types.FunctionType}
        return b"class", kind.__name__.encode(), kind.__bases__, sorted(members.items(), key=lambda each: each[0])

    def _describe_function(self, function: types.FunctionType) -> object:
        home = str(function.__globals__.get("__name__"))
        if is_library(home, function.__code__.co_filename) or function.__code__.co_filename.startswith("<frozen"):
            return _name_of(function), list(closure_of(function).values())  # It may wrap one of the user's.
        uses = uses_in(function.__code__)
        self._names |= uses.names
        self._digests["the version of Python"].add("{}.{}".format(*sys.version_info))
        named = _globals_in(function.__code__)
        resolve_imported(function.__globals__, (name for name, _ in named))
        prefix = "" if home == "__main__" else f"{home}."
        for name, attribute in sorted(each for each in named if each[0] in function.__globals__):
            value = function.__globals__[name]
            if type(value) in _BAGS and attribute in vars(value):  # So that the program's other flags do not count
                self._queue(vars(value), f"{prefix}{name}.", attribute)
            elif _is_input(name, value, uses.read):
                self._queue(function.__globals__, prefix, name)
        for name in uses.imports:  # It may be a relative one.
            self._imports |= {each.partition(".")[0] for each in (name, function.__globals__.get("__package__") or "")}
            self._modules |= {each: sys.modules[each] for each in modules_meant_by(name, home) if users_file(each)}
        if not uses.names.isdisjoint(("environ", "getenv")):
            variables = (name for name in uses.names if name.isupper() and not name.startswith(_OF_THE_JOB))
            self._waiting += (
                (f"${name}", os.environ.get(name)) for name in variables if f"${name}" not in self._digests
            )
        cells = {name: each for name, each in closure_of(function).items() if _is_input(name, each, uses.read)}
        return b"function", function.__code__, function.__defaults__, function.__kwdefaults__, cells

    def _queue(self, namespace: Mapping[str, object], prefix: str, name: str) -> None:
        if (id(namespace), name) not in self._queued and not name.startswith("__"):
            self._queued.add((id(namespace), name))
            self._waiting.append((prefix + name, namespace[name]))

    def _queue_variables_of_modules(self) -> None:
        for home, module in self._modules.items():
            namespace = namespace_of(module)
            for name in sorted(namespace if "getattr" in self._names else self._names & namespace.keys()):
                self._queue(namespace, f"{home}.", name)


def _name_of(value: Any) -> bytes:
    return f"{value.__module__}.{value.__qualname__}".encode()


def _is_input(name: str, value: object, read: frozenset[str]) -> bool:
    """Return False for a collection that the code only adds to."""
    return name in read or type(value) not in _COLLECTORS


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[tuple[str, str]]:
    """Return each global that the code reads, with the attribute that it takes of it, or with "" for any other use."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    own = (
        (step.argval, following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
        for step, following in itertools.pairwise(steps)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    return frozenset(own).union(*(_globals_in(each) for each in code.co_consts if type(each) is types.CodeType))


def _sources_not_imported(packages: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the syntax of the user's modules that only the function imports, and of those that they import."""
    imported = {users_file(name) for name in list(sys.modules)} if packages else set()
    waiting = sorted(packages)
    seen = set(packages)
    for package in waiting:
        for path in _files_of(package):
            with suppress(OSError, SyntaxError, ValueError):
                if str(path) not in imported:
                    tree = ast.parse(path.read_bytes())
                    yield f"{package} ({path.name})", ast.dump(tree)
                    found = {name.partition(".")[0] for name in _imports_in(tree)} - seen
                    seen |= found
                    waiting += sorted(found)


def _files_of(package: str) -> list[Path]:
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            places = list(spec.submodule_search_locations or [spec.origin or ""])
            own = [Path(each) for each in places if os.path.isabs(each) and not is_library(package, each + os.sep)]
            return [path for each in own for path in (sorted(each.rglob("*.py")) if each.is_dir() else [each])]
    return []


def _imports_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


class ItemKeys:
    """The digests of items. Code among them counts as it does for the function."""

    def __init__(self) -> None:
        self._fingerprinter = Fingerprinter(self._describe)
        self._classes: LRUCache[type, bytes] = LRUCache(256)

    def of(self, arguments: object, index: int) -> tuple[bytes, list[str]]:
        """Return the digest, and the texts that may name files."""
        try:
            return self._fingerprinter.digest(arguments), self._fingerprinter.texts
        except Unidentifiable as problem:
            raise InputError(
                f"resume cannot tell item {index} from another: {problem}. Map over plain data, such as paths or "
                "ids, and open them in the function or in prepare."
            ) from None

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, type):
            if value not in self._classes:
                self._classes[value] = Identity(value.__name__, value, {}).digest()
            return self._classes[value]
        if kind is types.FunctionType and not is_users(value) and not value.__closure__:
            return _name_of(value)
        if issubclass(kind, Wrapper | types.FunctionType | types.ModuleType | CACHED):
            return Identity("an item", value, {}).digest()
        return None
