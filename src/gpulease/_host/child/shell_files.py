"""Recording the files that a watched job's shell and file tools are about to use, which no Python will report."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from gpulease._host.calls import programs
from gpulease._host.calls.files import SHARED, absolute, changed_by, operands_in, tested_by
from gpulease._host.calls.languages import is_unwatched
from gpulease._host.calls.listings import is_known, listings_of, read_by
from gpulease._host.calls.reader import SUBSTITUTION, Call, Paths, calls_in
from gpulease._host.child import shell_copies
from gpulease._host.child.site import gpulease_watch as watch

_MOST_COPIES = 32
_MOST_NAMES = 100
_ARCHIVERS = ("tar", "zip")
_TOOLS = programs.READERS | programs.FILE_TOOLS | programs.EDITORS | programs.SHELLS | {"test"}
_WORTH_READING = re.compile(rf"[<>\[*?]|\b({'|'.join(_TOOLS)})\b|(^|[\s;&|(])\./")
_COMPARISON = re.compile(r"(?<!\$)\(\(.*?\)\)|\[\[.*?\]\]")  # A > in there is no redirection.
_LOOKS = re.compile(rf"""{SUBSTITUTION}|(?<=\s)-[efs]\s+(?:"[^"]*"|[^\s"';&|()<>])+""")


def record_shell_files(terms: str, text: str, folder: str, variables: Mapping[str, str]) -> str:
    """Record them, and return the code that the job must start with."""
    has_rivals = terms.split(" ", 3)[2] != "-"
    if not (has_rivals or _WORTH_READING.search(text)):
        return ""
    paths = Paths(set(), set())
    calls = calls_in(_COMPARISON.sub(_as_test, text), folder, variables, paths=paths)
    # What a lone Python appends is listed by that Python, write by write.
    appending = watch.APPENDED if len(calls) == 1 else watch.SHELL_APPENDED
    with suppress(OSError), closing(watch.Recorder(terms, may_ask=False)) as recorder:
        for call in calls:
            _record_changes(recorder, call, appending)
        for call in calls if recorder.has_rivals else ():
            _record_reads(recorder, call)
            _record_names(recorder, call)
        for listing in set(listings_of(calls, paths.globs)) if recorder.has_rivals else ():
            _record_listing(recorder, *listing)
        if recorder.has_rivals and recorder.appended and (len(calls) > 1 or _is_not_python(calls[0])):
            return _prepare_copies(recorder, calls, variables)
    return ""


def _is_not_python(call: Call) -> bool:
    return not call.is_work or is_unwatched(call)


def _prepare_copies(recorder: watch.Recorder, calls: Sequence[Call], variables: Mapping[str, str]) -> str:
    if not (stand_ins := shell_copies.stand_ins_for(calls, variables)):
        return ""
    copies = {path: recorder.copy_of(path) for path in sorted(recorder.appended)[:_MOST_COPIES]}
    for copy in map(Path, copies.values()):
        copy.parent.mkdir(0o700, exist_ok=True)
        copy.touch(0o600)
    return shell_copies.code_for(stand_ins, copies, exports=any(call.is_inner for call in calls))


def _as_test(comparison: re.Match[str]) -> str:
    """Return a `test` with the parts of a comparison that look at files."""
    return " ".join(["test", *_LOOKS.findall(comparison[0][2:-2])])


def _record_changes(recorder: watch.Recorder, call: Call, appending: str) -> None:
    for operator, word in call.redirections:
        for path in _paths(recorder, word, call):
            if operator == ">>":
                recorder.append(path, appending)
            elif operator in (">", ">|"):
                recorder.write(path)
    if call.name == "mkdir":
        for path in (path for word in operands_in(call.arguments) for path in _paths(recorder, word, call)):
            recorder.make_folder(path)
    if call.is_work or call.name in SHARED:
        return
    removed = operands_in(call.arguments)[: -1 if call.name == "mv" else None]
    sources = [os.path.basename(each) for word in removed for each in glob.glob(absolute(word, call.folder))]
    for word, replaces in changed_by(call.name, call.arguments, call.folder):
        is_removed = call.name in ("mv", "rm", "rmdir") and word in removed
        into, name = os.path.split(word)
        words = [os.path.join(into, each) for each in sources] if glob.has_magic(name) and not is_removed else [word]
        for path in (path for each in words for path in _paths(recorder, each, call)):
            if not replaces:
                recorder.append(path, watch.SHELL_APPENDED)
            elif is_removed:
                recorder.remove(path)
            else:
                recorder.put(path, unlinks=call.name in ("mv", "ln"))


def _record_reads(recorder: watch.Recorder, call: Call) -> None:
    for word in tested_by(call.name, call.arguments):
        for path in _paths(recorder, word, call):
            recorder.test(path)
    for path in (absolute(word, call.folder) for word in read_by(call) if not glob.has_magic(word)):
        if not recorder.is_shared(path):
            recorder.read(os.path.realpath(path))


def _record_names(recorder: watch.Recorder, call: Call) -> None:
    if call.name in _ARCHIVERS or is_unwatched(call):
        values = (word.rpartition("=")[2] for word in call.arguments[:_MOST_NAMES] if not glob.has_magic(word))
        for path in (path for word in operands_in(list(values)) for path in _paths(recorder, word, call)):
            recorder.add(watch.NAMED, path)


def _record_listing(recorder: watch.Recorder, folder: str, pattern: str) -> None:
    """Record that the job goes by which files and folders fit, and may read them."""
    if not recorder.is_shared(f"{folder}/{pattern}"):
        for kind in (watch.TESTED_MANY, watch.READ_MANY):
            recorder.add(kind, os.path.realpath(folder), pattern)


def _paths(recorder: watch.Recorder, word: str, call: Call) -> Iterator[str]:
    path = absolute(word, call.folder) if is_known(word) and is_known(call.folder) else ""
    for each in glob.glob(path) if glob.has_magic(word) else [path]:
        if each and not recorder.is_shared(each):
            yield recorder.resolve(each)
