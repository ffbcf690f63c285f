"""What a script may hold that cannot be honoured, above all a job that would change what comes after it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan.grammar import NAME, Command, Contents, Operand, command_of, contents_of, has_side_effect
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.files import ONE_JOB
from gpulease._jobs.script.sites import MENTION, Book, Function
from gpulease._model.errors import InputError

CANNOT_PARSE = (
    "gpulease cannot parse this. Put its values in double quotes, or move it to a file of its own and run that."
)
_FOR_ONE_FUNCTION = frozenset({"local", "declare", "typeset", "shift", "getopts"})


def functions_named(names: Iterable[str], functions: Mapping[str, Function]) -> dict[str, Function]:
    """With those that they may call."""
    found: dict[str, Function] = {}
    pending = list(names)
    while pending:
        if (name := pending.pop()) in functions and name not in found:
            found[name] = functions[name]
            pending += re.findall(r"[\w.:-]+", functions[name].text)
    return found


def goes_back(operand: Operand) -> bool:
    """As at the end of `cd x && train && cd ..`."""
    return operand.head.type == "command" and command_of(operand.head).name in ("cd", "popd")


def check_job(
    operands: list[Operand], contents: Contents, text: str, book: Book, *, is_background: bool
) -> tuple[list[tuple[int, int, str]], bool]:
    """Returns what to replace in it, and whether its failure would end the script or the pass."""
    for command in contents.commands:
        if command.name in programs.RESERVED and len(operands) == 1 and command.node == operands[0].head:
            raise InputError(CANNOT_PARSE)
        if command.name == "kill" and book.uses_process_ids and not contents.backgrounds:
            raise InputError(f"A job has no process id before it runs, so it cannot be killed from here. {ONE_JOB}")
        if command.name == "watch" or (command.name == "tail" and {"-f", "-F"} & set(command.arguments)):
            raise InputError(f"{command.name} would never end. Remove it: each job's output goes to its log.")
    if is_background:
        return [], False
    swaps, is_guard, last = [], False, operands[-1]
    for jump in (each for each in contents.changes if each.name in programs.JUMPS):
        on_failure = last.joint == "||" and jump.node.start_byte >= last.start and jump.name != "break"
        in_own_loop = any(loop.start_byte < jump.node.start_byte < loop.end_byte for loop in contents.loops)
        fails = jump.name == "exit" and re.fullmatch(r"[1-9]\d*", "".join(jump.arguments))
        if on_failure and not fails:
            swaps.append((jump.node.start_byte, jump.node.end_byte, "exit 1"))
        elif not fails and not (in_own_loop and jump.name in ("break", "continue")):
            raise InputError(f"This {jump.name} needs the status of a job, which runs only later. {ONE_JOB}")
        is_guard |= on_failure or bool(fails)
    _check_changes(contents, text, book, is_function=False)
    return swaps, is_guard


def check_function(name: str, function: Function, book: Book) -> bool:
    """For one that runs inside a job. Returns whether it may end the script."""
    try:
        _check_changes(function.contents, function.text, book, is_function=True)
    except InputError as error:
        raise InputError(f"{name} runs as one job here. {error}") from None
    return any(each.name == "exit" for each in function.contents.changes)


def _check_changes(contents: Contents, text: str, book: Book, *, is_function: bool) -> None:
    names = {each.name for each in contents.assignments if each.lasts}
    if len(contents.commands) > 1 and not any(each.is_contained for each in contents.commands):
        for each in contents.expansions:
            if has_side_effect(each.text or b""):
                names.update(NAME.findall(as_str(each.text)))
    local: set[str] = set()
    for command in contents.changes:
        named = {name[0] for word in command.arguments if (name := NAME.match(word))}
        if is_function and command.name in _FOR_ONE_FUNCTION:
            local |= named
        elif command.name in ("read", "let", "mapfile", "readarray", "printf", "declare", "local"):
            names |= named
        elif command.name not in programs.JUMPS:
            raise InputError(f"Its {command.name} would have to last after a job, which runs only later. {ONE_JOB}")
    inside = Counter(MENTION.findall(text)) if names else Counter()
    if used := sorted(name for name in names - local if book.mentions[name] > inside[name] or name in book.exported):
        raise InputError(
            f"The variable {used[0]} is set by a job, which runs only later, and is used outside it. {ONE_JOB}"
        )


def check_set_up(command: Command, contents: Contents, book: Book) -> None:
    name, arguments = command.name, command.arguments
    if name == "exec" and (any(contents.targets()) or any(each.is_substituted for each in contents.commands)):
        raise InputError("exec cannot redirect the output of jobs. Remove it: each job has a log of its own.")
    traps_exit = name == "trap" and {"EXIT", "0"} & {each.upper() for each in arguments[1:]}
    if traps_exit and not re.match(r"(-|:|echo .*|)$|.*\bkill\b", arguments[0], re.DOTALL):
        raise InputError("A trap on EXIT would run before the jobs. Put its commands at the end, after 'wait'.")
    if name == "alias" and "expand_aliases" in book.words:
        raise InputError("An alias does not reach the jobs. Make it a function.")


def check_loop(loop: Node) -> None:
    is_endless = re.match(rb"(while\s+(true|:|\[ 1 \])|until\s+false)\s*[;\n]|for\s*\(\(\s*;\s*;", loop.text or b"")
    if is_endless and not any(each.name in programs.JUMPS - {"continue"} for each in contents_of([loop]).commands):
        raise InputError("This loop never ends, and a loop may have only so many passes. Give it a limit.")


def hides_its_changes(command: Command) -> bool:
    """Whether the environment or the shell's settings must be read anew after it."""
    if command.name in ("export", "declare", "typeset", "local", "readonly", "unset"):
        return any(not re.match(r"-[aAgilrux]+$|\w+(\+?=|\[|$)", word) for word in command.arguments)
    is_opaque = command.name in ("shopt", "umask", "builtin", "source", ".")
    return is_opaque or programs.sets_environment(command.name, command.arguments)
