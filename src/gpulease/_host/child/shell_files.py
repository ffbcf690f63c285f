"""Recording the files that a watched job's shell and file tools are about to use, which no Python will report."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from gpulease._host.calls import programs
from gpulease._host.calls.languages import is_unwatched
from gpulease._host.calls.reader import Call
from gpulease._host.child import shell_copies
from gpulease._host.child.shell_uses import ShellText
from gpulease._host.child.site import gpulease_watch as watch
from gpulease._host.child.site.gpulease_programs import APPENDS, APPENDS_UNLISTED, record

_MOST_COPIES = 32
_TOOLS = programs.READERS | programs.FILE_TOOLS | programs.EDITORS | programs.SHELLS | {"test"}
_WORTH_READING = re.compile(rf"[<>\[*?]|\b({'|'.join(_TOOLS)})\b|(^|[\s;&|(])\./")


def record_shell_files(terms: watch.Terms, text: str, folder: str, variables: Mapping[str, str]) -> str:
    """Record them, and return the code that the job must start with."""
    if not (terms.rivals or _WORTH_READING.search(text)):
        return ""
    shell = ShellText(text, folder, variables)
    calls = shell.calls
    # What a lone Python appends is listed by that Python, write by write.
    uses = [*shell.changes(APPENDS if len(calls) == 1 else APPENDS_UNLISTED), *(shell.looks() if terms.rivals else ())]
    with suppress(OSError), closing(watch.Recorder(terms, may_ask=False)) as recorder:
        for use in uses:
            record(recorder, *use)
        if terms.rivals and recorder.appended and (len(calls) > 1 or _is_not_python(calls[0])):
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
    return shell_copies.code_for(stand_ins, copies, calls)
