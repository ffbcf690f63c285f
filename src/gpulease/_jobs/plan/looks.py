"""What set-up has seen of a file, and whether the jobs before it have changed that."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

_LARGEST_TREE = 100_000  # Files and folders. The engine stands still while it compares them.


class FileAccess(Enum):
    """How set-up uses a file."""

    EXISTS = auto()
    IS_FOLDER = auto()
    ENTERS = auto()
    READS = auto()
    MAY_READ = auto()  # A word that is a file only if there is one of that name
    LISTS = auto()  # A pattern
    READS_MANY = auto()  # Likewise, and more than the names of its files counts.
    SEARCHES = auto()  # As MAY_READ, with all below it

    def state_of(self, path: str) -> object:
        """Return what set-up can have learnt, in a form that JSON keeps."""
        if self is FileAccess.LISTS:
            return sorted(glob.glob(path))
        if self is FileAccess.READS_MANY:
            return _digest(sorted(glob.glob(path)))
        if self is FileAccess.SEARCHES:
            tree = list(islice(_tree(path), _LARGEST_TREE))
            return _digest(sorted(tree)) if len(tree) < _LARGEST_TREE else os.urandom(8).hex()  # So it has changed.
        try:
            status = os.stat(path)
        except OSError:
            return None
        if self in (FileAccess.READS, FileAccess.MAY_READ):
            return [status.st_size, status.st_mtime_ns]
        return bool(status.st_size)


def _tree(pattern: str) -> Iterator[str]:
    for top in glob.glob(pattern):
        yield top
        for folder, folders, files in os.walk(top):
            yield from (f"{folder}/{name}" for name in folders + files)


def _digest(paths: Iterable[str]) -> str:
    return hashlib.sha256(ascii([(path, FileAccess.READS.state_of(path)) for path in paths]).encode()).hexdigest()


class Look(NamedTuple):
    word: str
    path: str
    access: str  # The name of a `FileAccess`
    seen: object = None

    def state(self) -> object:
        return FileAccess[self.access].state_of(self.path)


def first_changed(looks: Iterable[Look]) -> str:
    return next((look.word for look in looks if look.state() != look.seen), "")
