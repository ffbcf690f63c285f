"""Having a job's shell keep a copy of what it appends to a file, so that its lines can be told from its rivals'.

A function stands in for each command that may write there. The file itself is written as ever. What no function sees,
such as a tool in an `sh` script, is missing from the copy, and the engine then goes without that.
"""

import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence

from gpulease._host.calls import programs
from gpulease._host.calls.reader import Call

_BUILTINS = ("echo", "printf")
_KEYWORDS = ("time", "exec", "command", "builtin", "eval")
_TOOLS = programs.READERS | {"tr", "bc", "expr", "date", "seq", "basename", "hostname", "nvidia-smi"}
_QUIETLY = "{ local -; set +x; } 2>/dev/null"
# tee must outlast a program that saves a checkpoint when it is told to stop. Without braces it would be its child.
_COPYING = """
__gl_builtin() {
    local __gl_copy
    __gl_copy_of /dev/stdout && builtin "$@" >> "$__gl_copy" 2>/dev/null
    builtin "$@"
}
__gl_tee() { trap '' TERM INT HUP USR1 USR2; exec tee -a "$__gl_copy"; }
__gl_last() {
    local __gl_copy
    if ! __gl_copy_of /dev/stdout; then command "$@"
    elif [[ /dev/stderr -ef /dev/stdout ]]; then { command "$@"; } > >(__gl_tee) 2>&1
    else { command "$@"; } > >(__gl_tee); fi
}
__gl_tool() {
    local __gl_copy __gl_each __gl_status=0
    [[ $1 != tee ]] || for __gl_each in "${@:2}"; do
        [[ $__gl_each == -* || -e $__gl_each ]] || : 2>/dev/null >> "$__gl_each" || :
        ! __gl_copy_of "$__gl_each" || set -- "$@" "$__gl_copy"
    done
    __gl_last "$@" || __gl_status=$?
    ! __gl_copy_of /dev/stdout || wait $!
    return $__gl_status
}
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
    return {name: function for name, function in found.items() if f"BASH_FUNC_{name}%%" not in environ}


def code_for(stand_ins: Mapping[str, str], copies: Mapping[str, str], *, exports: bool) -> str:
    """Return the code that defines them. `copies` has a file for each path, and `exports` is for inner scripts."""
    tests = (
        f"[[ $1 -ef {shlex.quote(path)} && -w {shlex.quote(copy)} ]] && __gl_copy={shlex.quote(copy)}"
        for path, copy in copies.items()
    )
    lines = [f"__gl_copy_of() {{ {' || '.join(f'{{ {each}; }}' for each in tests)}; }}", _COPYING]
    lines += (f'function {name} {{ {_QUIETLY}; {function} {name} "$@"; }}' for name, function in stand_ins.items())
    if exports:
        names = [*re.findall(r"^(\w+)\(\)", "\n".join(lines), re.MULTILINE), *(n for n in stand_ins if "/" not in n)]
        lines.append(f"export -f {' '.join(names)}")
    return "\n".join([*lines, ""])


def _is_appending_tee(call: Call) -> bool:
    return call.name == "tee" and not {"-a", "--append"}.isdisjoint(call.arguments)


def _programs_of(call: Call) -> Iterator[str]:
    """Yield the word that starts the call, if the call is appended to a file and the word is a program."""
    word = next((each for each in call.words if each not in _KEYWORDS), "")
    is_appended = any(operator == ">>" for operator, _ in call.redirections)
    is_plain = re.fullmatch(r"[\w./][\w./+-]*", word)
    if is_appended and is_plain and ("/" in word or shutil.which(word, path=call.variables.get("PATH"))):
        yield word
