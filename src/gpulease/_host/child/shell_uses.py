"""What shell text is about to do to files, going by its words and those of the scripts that it runs."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from gpulease._host.calls.files import SHARED, absolute, changed_by, operands_in, tested_by
from gpulease._host.calls.languages import is_unwatched
from gpulease._host.calls.listings import is_known, listings_of, read_by
from gpulease._host.calls.reader import SUBSTITUTION, Call, Paths, calls_in
from gpulease._host.child.site import gpulease_programs as uses

_MOST_NAMES = 100
_ARCHIVERS = ("tar", "zip")
_COMPRESSORS = {".gz": "gzip gunzip pigz", ".bz2": "bzip2 bunzip2", ".xz": "xz unxz", ".zst": "zstd unzstd"}
_ENDINGS = {name: ending for ending, names in _COMPRESSORS.items() for name in names.split()}
_COMPARISON = re.compile(r"(?<!\$)\(\(.*?\)\)|\[\[.*?\]\]")  # A > in there is no redirection.
_LOOKS = re.compile(rf"""{SUBSTITUTION}|(?<=\s)-[efs]\s+(?:"[^"]*"|[^\s"';&|()<>])+""")

Use = tuple[str, str, str]  # As `gpulease_programs.record` takes it


class ShellText:
    def __init__(self, text: str, folder: str, variables: Mapping[str, str]) -> None:
        self._paths = Paths(set(), set())
        self.calls: Sequence[Call] = calls_in(_COMPARISON.sub(_as_test, text), folder, variables, paths=self._paths)

    def changes(self, appending: str = uses.APPENDS_UNLISTED) -> Iterator[Use]:
        """`appending` is the use that `>>` makes."""
        for call in self.calls:
            for operator, word in call.redirections:
                if operator in (">>", ">", ">|"):
                    yield from _each(appending if operator == ">>" else uses.WRITES, word, call)
            if call.name == "mkdir":
                for word in operands_in(call.arguments):
                    yield from _each(uses.MAKES_FOLDER, word, call)
            if not (call.is_work or call.name in SHARED):
                yield from _changes_of_tool(call)

    def looks(self) -> Iterator[Use]:
        """Yield what it tests for, reads or lists, and what it names to programs that no watch sees."""
        for call in self.calls:
            for word in tested_by(call.name, call.arguments):
                yield from _each(uses.TESTS, word, call)
            yield from ((uses.READS, absolute(w, call.folder), "") for w in read_by(call) if not glob.has_magic(w))
            if call.name in _ARCHIVERS or is_unwatched(call):
                yield uses.RUNS_UNWATCHED, "", ""
                values = [word.rpartition("=")[2] for word in call.arguments[:_MOST_NAMES] if not glob.has_magic(word)]
                for word in _with_implied(call.name, operands_in(values)):
                    yield from _each(uses.NAMES, word, call)
        yield from ((uses.LISTS, *listing) for listing in set(listings_of(self.calls, self._paths.globs)))


def _as_test(comparison: re.Match[str]) -> str:
    """Return a `test` with the parts of a comparison that look at files."""
    return " ".join(["test", *_LOOKS.findall(comparison[0][2:-2])])


def _with_implied(program: str, names: list[str]) -> list[str]:
    """Add the files that a compressor makes of these, either way."""
    if program not in _ENDINGS:
        return names
    ending = _ENDINGS[program]
    return names + [name.removesuffix(ending) if name.endswith(ending) else name + ending for name in names]


def _changes_of_tool(call: Call) -> Iterator[Use]:
    removed = operands_in(call.arguments)[: -1 if call.name == "mv" else None]
    sources = [os.path.basename(each) for word in removed for each in glob.glob(absolute(word, call.folder))]
    for word, replaces in changed_by(call.name, call.arguments, call.folder):
        is_removed = call.name in ("mv", "rm", "rmdir") and word in removed
        if not replaces:
            use = uses.APPENDS_UNLISTED
        elif is_removed:
            use = uses.REMOVES
        else:
            use = uses.MOVES_TO if call.name in ("mv", "ln") else uses.COPIES_TO
        into, name = os.path.split(word)
        words = [os.path.join(into, each) for each in sources] if glob.has_magic(name) and not is_removed else [word]
        for each in words:
            yield from _each(use, each, call)


def _each(use: str, word: str, call: Call) -> Iterator[Use]:
    if is_known(word) and is_known(call.folder):
        path = absolute(word, call.folder)
        yield from ((use, each, "") for each in (glob.glob(path) if glob.has_magic(word) else [path]))
