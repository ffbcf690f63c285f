"""The record in the folder of `resume` of what its results depend on, besides their items."""

import functools
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from gpulease._dask.maps.identity import Identity
from gpulease._host.child.state.dependencies import Dependencies
from gpulease._host.child.state.file_marks import changed_files, mark_of, short_name, state_of, visible
from gpulease._host.child.state.reads import files_named
from gpulease._host.child.state.seeding import chosen_seeds
from gpulease._host.json_file import JsonFormat
from gpulease._model.errors import InputError

FUNCTION_FILE = "function.json"
_FORMAT = JsonFormat("gpulease-resume", 1, "record of a map's function", "name another folder")
_SEEDS = {
    "python": "the seed of Python's random (set one, if the program draws from it before the map)",
    "numpy": "NumPy's seed",
    "torch": "PyTorch's seed",
}
_MOST_SHOWN = 5


class FunctionRecord:
    """The file that ties a folder to one function. Deleting it keeps the results for whichever comes next.

    It has the function's `name`, the digests of the `parts` of its identity, the marks of the `files` that it names or
    loads from, the `seeds` of the streams that calls drew from, and the versions of the `packages` that they import.
    """

    def __init__(self, folder: Path, identity: Identity, *, has_results: bool) -> None:
        """Raise if the stored results are not this function's."""
        self._path = folder / FUNCTION_FILE
        self._seeds = chosen_seeds()
        self._loaded: set[str] = set()
        self._libraries: frozenset[str] = frozenset()
        if has_results and self._path.exists():
            self._record = _FORMAT.read(self._path, _parse)
            if changed := self._changes(identity):
                raise InputError(_refusal(folder, self._record["name"], identity.name, changed))
        else:
            named = (short_name(name) for name in files_named(identity.texts, of_any_kind=True))
            files = {name: mark_of(name, state) for name in named if (state := state_of(name))}
            self._record = {
                "name": identity.name,
                "parts": identity.parts(),
                "files": files,
                "seeds": {},
                "packages": {},
            }
            _FORMAT.write(self._path, self._record)

    def _changes(self, identity: Identity) -> list[str]:
        record = self._record
        # A part that only one has comes with a change to another, or from a module that was imported by chance.
        changed = [label for label, digest in identity.parts().items() if record["parts"].get(label, digest) != digest]
        changed += (f"the file {name}" for name in changed_files(record["files"]))
        changed += (_SEEDS[name] for name, seed in self._seeds.items() if record["seeds"].get(name, seed) != seed)
        for name, then in record["packages"].items():
            if (now := _version_of(name)) not in (then, None):
                changed.append(f"the package {name} ({then}, now {now})")
        return changed

    def add(self, used: Dependencies) -> None:
        """Record what calls have turned out to depend on."""
        files = {path: mark for path, mark in used.files.items() if path not in self._loaded}
        self._loaded |= files.keys()
        libraries = used.libraries - self._libraries
        self._libraries |= libraries
        streams = used.streams | (libraries & {"torch"})  # Its draws on a GPU leave no trace on the host.
        found: dict[str, dict[str, Any]] = {
            "files": {name: mark for name, mark in visible(files).items() if not os.path.isdir(name)},
            "seeds": {name: self._seeds[name] for name in streams},
            "packages": {name: _version_of(name) for each in libraries for name in _packages().get(each, ())},
        }
        if any(new.keys() - self._record[kind].keys() for kind, new in found.items()):
            self._record |= {kind: new | self._record[kind] for kind, new in found.items()}
            self._write()

    def forget_own_outputs(self) -> None:
        """Stop checking the function's files that change while it runs, such as a log. They are no inputs."""
        if changed := changed_files(self._record["files"]):
            for name in changed:
                del self._record["files"][name]
            self._write()

    def _write(self) -> None:
        _FORMAT.write(self._path, self._record, "The results so far are safe.")


_packages = functools.cache(importlib.metadata.packages_distributions)


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def _parse(stored: dict[str, Any]) -> dict[str, Any]:
    return {"name": str(stored["name"])} | {
        kind: dict(stored[kind]) for kind in ("parts", "files", "seeds", "packages")
    }


def _refusal(folder: Path, then: str, now: str, changed: list[str]) -> str:
    shown = ", ".join(changed[:_MOST_SHOWN]) + (" and more" if len(changed) > _MOST_SHOWN else "")
    whose = f"{then}, not of {now}" if then != now else f"{now} as it was earlier. What has changed since: {shown}"
    return (
        f"{folder} holds the results of {whose}. Name another folder, or delete this one. If the stored results are "
        f"still right, delete only its {FUNCTION_FILE} to keep them."
    )
