"""Python 3.15's `lazy import`. A name that is still lazy travels so, and is imported only where it is used."""

import copyreg
import gc
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

Origin = tuple[str, str]

LAZY: Any = getattr(types, "LazyImportType", None)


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
        return path.rpartition(".")[0], path.rpartition(".")[2]
    return path, ""


def is_value_of(value: object, source: Origin) -> bool:
    """Whether this is a lazy name of that `origin`, or what it has become."""
    if type(value) is LAZY:
        return origin(value) == source
    module, name = source
    if not name:
        return value is sys.modules.get(module.partition(".")[0])
    return name in (namespace := getattr(sys.modules.get(module), "__dict__", {})) and namespace[name] is value


def reduce_package(package: types.ModuleType) -> Any:
    """Keep what `lazy import package.part` has promised. Returns None if there is nothing to keep."""
    parts = _promised(package.__name__) if LAZY and hasattr(package, "__path__") else []
    return (_import_promising, (package.__name__, parts)) if parts else None


def _promised(package: str) -> list[str]:
    return sorted(name for name in sys.lazy_modules if name.startswith(f"{package}."))  # type: ignore[attr-defined]


def _reduce(lazy: Any) -> Any:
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
    copyreg.pickle(LAZY, _reduce)  # For Dask's pickles too
