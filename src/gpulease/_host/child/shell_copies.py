"""Having a job's shell keep a copy of what it appends to a file, so that its lines can be told from its rivals'.

A function stands in for each command that may write there. The file itself is written as ever. What no function sees,
such as a program in the background, is missing from the copy, and the engine then goes without that.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence

from gpulease._host.calls import programs
from gpulease._host.calls.reader import Call, is_shell_script

_BUILTINS = ("echo", "printf")
_KEYWORDS = ("time", "exec", "command", "builtin", "eval")
_TOOLS = programs.READERS | {"tr", "bc", "expr", "date", "seq", "basename", "hostname", "nvidia-smi"}
_PATH = re.compile(r"[\w.+-]*/[\w./+-]+")
_QUIETLY = "{ local -; set +x; } 2>/dev/null"
# tee must outlast a program that saves a checkpoint when it is told to stop.
_FOR_ANY_SHELL = """
__gl_builtin() {
    local __gl_copy
    __gl_copy_of /dev/stdout && command "$@" >> "$__gl_copy" 2>/dev/null
    command "$@"
}
__gl_tee() { trap '' TERM INT HUP USR1 USR2; exec tee -a "$__gl_copy"; }
__gl_tool() {
    local __gl_copy __gl_each __gl_status=0
    [ "$1" != tee ] || for __gl_each in "$@"; do
        case $__gl_each in tee | -*) continue ;; esac
        [ -e "$__gl_each" ] || command true 2>/dev/null >> "$__gl_each" || :
        ! __gl_copy_of "$__gl_each" || set -- "$@" "$__gl_copy"
    done
    if __gl_copy_of /dev/stdout; then __gl_copied "$@"; else command "$@"; fi || __gl_status=$?
    return $__gl_status
}
"""
# Without braces, tee would be the program's child. sh cannot inherit functions, so it gets them before its script.
_FOR_BASH = """
__gl_last() {
    local __gl_copy
    if ! __gl_copy_of /dev/stdout; then command "$@"
    elif [[ /dev/stderr -ef /dev/stdout ]]; then { command "$@"; } > >(__gl_tee) 2>&1
    else { command "$@"; } > >(__gl_tee); fi
}
__gl_copied() { __gl_last "$@" || __gl_status=$?; wait $! || :; }
__gl_sh() {
    local __gl_line=
    [[ $1 != */* || ! -x $1 ]] || read -r __gl_line < "$1" || :
    if [[ $1 != */* && -f ${2-} ]]; then command "$1" -c "$(__gl_for_sh)" "${@:2}"
    elif [[ $__gl_line == '#!/bin/sh' ]]; then /bin/sh -c "$(__gl_for_sh)" "$@"
    elif [[ $__gl_line == '#!/usr/bin/env sh' ]]; then command sh -c "$(__gl_for_sh)" "$@"
    else command "$@"; fi
}
"""
_FOR_SH = """
__gl_copied() {
    { __gl_status=$({ { command "$@" 8>&- 9>&- && command echo 0 >&8 || command echo $? >&8; } | __gl_tee >&9; } 8>&1)
    } 9>&1
}
case $0 in */*) . "$0" ;; *) . "./$0" ;; esac
"""


def stand_ins_for(calls: Sequence[Call], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the commands to stand in for, each with the function that runs it."""
    found = {call.name: "__gl_builtin" for call in calls if call.name in _BUILTINS}
    joins_parts = [call.name for call in calls] == ["cat"]  # They may be large, and come one after the other.
    if not joins_parts and not any(call.is_background for call in calls):  # `$!` must stay the user's.
        found |= {call.name: "__gl_tool" for call in calls if call.name in _TOOLS or _is_appending_tee(call)}
        if any(call.name == "tee" and not _is_appending_tee(call) for call in calls):  # It would empty the copy.
            found.pop("tee", None)
    *earlier, last = [call for call in calls if not call.is_inner] or calls
    if last.is_work and not last.is_background and all(call.name != last.name for call in earlier):
        found |= dict.fromkeys(_programs_of(last), "__gl_last")  # Its tee is not waited for, as a daemon may keep that.
    if any(call.is_inner for call in calls) and not any(call.is_background for call in calls):
        found = {call.words[0]: "__gl_sh" for call in calls if _runs_sh_script(call)} | found
    return {name: function for name, function in found.items() if f"BASH_FUNC_{name}%%" not in environ}


def code_for(stand_ins: Mapping[str, str], copies: Mapping[str, str], calls: Sequence[Call]) -> str:
    """Return the code that defines them. `copies` has a file for each path."""
    tests = (
        f'[ "$1" -ef {shlex.quote(path)} ] && [ -w {shlex.quote(copy)} ] && __gl_copy={shlex.quote(copy)}'
        for path, copy in copies.items()
    )
    common = f"__gl_copy_of() {{ {' || '.join(f'{{ {each}; }}' for each in tests)}; }}{_FOR_ANY_SHELL}"
    bodies = {name: f'{{ {_QUIETLY}; {function} {name} "$@"; }}' for name, function in stand_ins.items()}
    lines = [common, _FOR_BASH, *(f"function {name} {body}" for name, body in bodies.items())]
    if "__gl_sh" in stand_ins.values():
        plain = {name for name, function in stand_ins.items() if function in ("__gl_builtin", "__gl_tool")}
        # sh takes no function with a dash in its name, and an older one exports no variable that stands before one.
        plain -= {call.name for call in calls if call.prefixes or not call.name.isidentifier()}
        for_sh = "\n".join([common, *(f"{name}() {bodies[name]}" for name in sorted(plain)), _FOR_SH])
        lines.append(f"__gl_for_sh() {{ builtin printf %s {shlex.quote(for_sh)}; }}")
    if any(call.is_inner for call in calls):
        own = set(re.findall(r"^(__gl\w+)\(\)", "\n".join(lines), re.MULTILINE))
        lines.append(" ".join(["export -f", *sorted(own), *(name for name in stand_ins if "/" not in name)]))
    return "\n".join([*lines, ""])


def _runs_sh_script(call: Call) -> bool:
    word = call.words[0] if call.words else ""
    return word in ("sh", "dash") or bool(_PATH.fullmatch(word) and is_shell_script(os.path.join(call.folder, word)))


def _is_appending_tee(call: Call) -> bool:
    return call.name == "tee" and not {"-a", "--append"}.isdisjoint(call.arguments)


def _programs_of(call: Call) -> Iterator[str]:
    """Yield the word that starts the call, if the call is appended to a file and the word is a program."""
    word = next((each for each in call.words if each not in _KEYWORDS), "")
    is_appended = any(operator == ">>" for operator, _ in call.redirections)
    is_plain = re.fullmatch(r"[\w./][\w./+-]*", word)
    if is_appended and is_plain and ("/" in word or shutil.which(word, path=call.variables.get("PATH"))):
        yield word
