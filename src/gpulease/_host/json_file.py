"""JSON files that carry the name and version of their format."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpulease._model.errors import InputError

T = TypeVar("T")
_MOST_BYTES = 16 << 20  # A wrong path may name a huge file.


class JsonFormat(NamedTuple):
    name: str
    version: int
    noun: str  # What messages call such a file
    remedy: str  # For a file that cannot be read. It follows "Upgrade gpulease, or".

    def read(self, path: Path, parse: Callable[[dict[str, Any]], T], if_missing: T | None = None) -> T:
        """Return what `parse` makes of the file. If `parse` rejects the contents, the file counts as damaged."""
        remedy = self.remedy[0].upper() + self.remedy[1:]
        problem = f". It is damaged, or is not a {self.noun}. {remedy}"
        try:
            with open(path, "rb") as file:
                stored = json.loads(file.read(_MOST_BYTES))
            if stored["format"] == self.name:
                if stored["version"] == self.version:
                    return parse(stored)
                problem = f". It has format version {stored['version']}. Upgrade gpulease, or {self.remedy}"
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        except OSError as error:
            if if_missing is not None and isinstance(error, FileNotFoundError | NotADirectoryError):
                return if_missing
            problem = f": {error.strerror}. {remedy}"
        raise InputError(f"Cannot read the {self.noun} {path}{problem}.")

    def write(self, path: Path, fields: Mapping[str, object], remedy: str = "") -> None:
        """Replace the file whole or not at all. Only its owner can read it, because it may hold secrets."""
        try:
            fd, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
            try:
                with open(fd, "w") as file:
                    json.dump({"format": self.name, "version": self.version, **fields}, file, indent=2)
                os.replace(draft, path.absolute())
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write the {self.noun} {path}: {error.strerror}. {remedy}".rstrip()) from None
