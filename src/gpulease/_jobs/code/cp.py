"""What a call of `cp` does to a snapshot's files, and needs of them."""

import getopt
import os
from pathlib import Path

from gpulease._host.child.site.gpulease_snapshot import Files

_FLAGS = "abdfHilLnpPrRsS:t:TuvxZ"
_SHORT_FOR = {"--target-directory": "-t", "--no-target-directory": "-T", "--no-clobber": "-n", "--update": "-u"}


class Copying:
    def __init__(self, arguments: list[str], files: Files) -> None:
        """Raise `getopt.GetoptError` for a flag that cp does not have."""
        self._files = files
        self._arguments = arguments
        self._keeps_parents = "--parents" in arguments
        short = (_in_short(word) if word.startswith("--") else word for word in arguments)
        flags, self._sources = getopt.gnu_getopt([word for word in short if word], _FLAGS)
        self._flags = dict(flags)
        self._target = self._flags.get("-t") or (self._sources or [""]).pop()

    def arguments(self) -> list[str]:
        """Return them with a copy for each changed file, unless its path is to be part of the result."""
        changed = {} if self._keeps_parents else {each: self._files.find_changed(each) for each in self._sources}
        return [self._files.copy_of(changed[word]) if changed.get(word) else word for word in self._arguments]

    def overwritten(self) -> list[Path]:
        found = []
        for source in self._sources:
            made = self._made_of(source)
            found += [made, *(made / name for name in self._files.below(made) if Path(source, name).exists())]
        return found

    def to_mend(self) -> dict[Path, str]:
        """Return what cp will make of changed files that it finds itself, and their paths in the snapshot."""
        found = {
            self._made_of(source) / name: self._files.find_changed(Path(source, name))
            for source in self._sources
            for name in self._files.below(source) or [""] * self._keeps_parents
        }
        is_sparing = "-n" in self._flags or "-u" in self._flags
        return {made: path for made, path in found.items() if path and not (is_sparing and made.exists())}

    def _made_of(self, source: str) -> Path:
        if "-T" in self._flags or not os.path.isdir(self._target):
            return Path(self._target)
        return Path(self._target, source.lstrip("/") if self._keeps_parents else os.path.basename(source.rstrip("/")))


def _in_short(flag: str) -> str:
    """Return "" for a long flag that does not decide where files go."""
    name, _, value = flag.partition("=")
    return "-t" + value if _SHORT_FOR.get(name) == "-t" else _SHORT_FOR.get(name, "")
