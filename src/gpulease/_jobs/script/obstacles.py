"""What keeps a statement from being spread. Set-up runs before any job, so it cannot depend on one."""

import re
from collections import Counter

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import grammar
from gpulease._jobs.plan.grammar import NAME, Command, Contents, Edit, Operand, contents_of, has_side_effect, lies_in
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.sites import Facts, Function

CANNOT_PARSE = "gpulease cannot parse it"
KILLS = ("kill", "pkill", "killall")
FOR_ONE_FUNCTION = frozenset({"local", "declare", "typeset", "shift", "getopts"})
SETS_NAMES = ("read", "let", "mapfile", "readarray", "printf", "declare", "local")
_TIME_OF_DAY = re.compile(r"%[sHMSTNrRX]")
_CLOCK_VARIABLE = re.compile(rb"SECONDS\b|EPOCHREALTIME")
_TAKE_A_VALUE = ("command", "variable_assignment", "file_redirect", "arithmetic_expansion")
_ONLY_STOPS = frozenset({*KILLS, "jobs", "wait", "exit", "echo", "printf", "trap", "xargs", ":", "true"})


class CannotSpread(Exception):
    """Its text says why, in words that can follow "because"."""


def check_job(
    operands: list[Operand], contents: Contents, text: str, facts: Facts, *, is_background: bool
) -> tuple[list[Edit], bool]:
    """Check a job. Return what to replace in it, and whether its failure would end the script or the pass."""
    for command in contents.commands:
        if command.name in programs.RESERVED and len(operands) == 1 and command.node == operands[0].head:
            raise CannotSpread(CANNOT_PARSE)
        if command.name == "kill" and facts.uses_process_ids and not contents.backgrounds:
            raise CannotSpread("it kills a job by its process id")
    if is_background:
        return [], False
    swaps = []
    is_guard = False
    for jump in (each for each in contents.changes if each.name in programs.JUMPS):
        on_failure = operands[-1].joint == "||" and jump.node.start_byte >= operands[-1].start and jump.name != "break"
        fails = is_failing_exit(jump)
        if on_failure and not fails:
            swaps.append((jump.node.start_byte, jump.node.end_byte, "exit 1"))
        elif not fails and not (lies_in(jump.node, contents.loops) and jump.name in ("break", "continue")):
            raise CannotSpread(f"its {jump.name} depends on a job's status")
        is_guard |= on_failure or fails
    _check_changes(contents, text, facts, is_function=False)
    return swaps, is_guard


def is_failing_exit(jump: Command) -> bool:
    return jump.name == "exit" and bool(re.fullmatch(r"[1-9]\d*", "".join(jump.arguments)))


def check_function(function: Function, facts: Facts) -> None:
    """Check a function that runs inside a job."""
    _check_changes(function.contents, function.text, facts, is_function=True)


def _check_changes(contents: Contents, text: str, facts: Facts, *, is_function: bool) -> None:
    names = contents.lasting_names
    if len(contents.commands) > 1 and not any(each.is_contained for each in contents.commands):
        names |= assigned_in_expansions(contents)
    local: set[str] = set()
    for command in contents.changes:
        if is_function and command.name in FOR_ONE_FUNCTION:
            local |= command.leading_names
        elif command.name in SETS_NAMES:
            names |= command.leading_names
        elif command.name not in programs.JUMPS:
            raise CannotSpread(f"its {command.name} depends on a job")
    inside = Counter(NAME.findall(text)) if names else Counter()
    if used := sorted(name for name in names - local if facts.words[name] > inside[name] or name in facts.exported):
        raise CannotSpread(f"a job sets the variable {used[0]}")


def assigned_in_expansions(contents: Contents) -> set[str]:
    assigning = (each for each in contents.expansions if has_side_effect(each.text or b""))
    return {name for each in assigning for name in NAME.findall(as_str(each.text))}


def check_set_up(command: Command, contents: Contents, facts: Facts) -> None:
    name = command.name
    if name == "exec" and (any(contents.targets()) or any(each.is_substituted for each in contents.commands)):
        raise CannotSpread("its exec redirects all that follows. Without it, each job has a log of its own")
    if name == "trap" and command.arguments[1:] and not _only_stops_jobs(command):
        raise CannotSpread("it sets a trap")
    if name == "alias" and "expand_aliases" in facts.words:
        raise CannotSpread("it defines an alias")


def _only_stops_jobs(trap: Command) -> bool:
    """Return whether a trap does no more than gpulease does itself: stop the jobs, and say so."""
    text = as_str(trap.words[2 if trap.arguments[0] == "--" else 1].text)
    action = contents_of([grammar.parse(text[1:-1].encode() if text[0] in "'\"" else text.encode())])
    return text == "-" or (not any(action.targets()) and all(each.name in _ONLY_STOPS for each in action.commands))


def check_loop(loop: Node) -> None:
    is_endless = re.match(rb"(while\s+(true|:|\[ 1 \])|until\s+false)\s*[;\n]|for\s*\(\(\s*;\s*;", loop.text or b"")
    if is_endless and not any(each.name in programs.JUMPS - {"continue"} for each in contents_of([loop]).commands):
        raise CannotSpread("the loop has no end")


def reads_clock(contents: Contents) -> bool:
    is_variable = any(_CLOCK_VARIABLE.search(each.text or b"") for each in contents.expansions)
    return is_variable or any(each.name == "SECONDS" for each in contents.assignments) or bool(_dates(contents))


def is_timing(contents: Contents, source: bytes) -> bool:
    """Return whether a reading of the clock goes into a duration."""
    if any(b"SECONDS" in (each.text or b"") for each in contents.expansions):
        return True
    return any(each.name == "SECONDS" or _is_subtracted(each.name, source) for each in contents.assignments)


def names_by_clock(contents: Contents, source: bytes) -> bool:
    """Return whether a job may put the time of day into the name of a file."""
    for date in (each for each in _dates(contents) if each.is_substituted):
        node = next((each for each in grammar.ancestors(date.node) if each.type in _TAKE_A_VALUE), None)
        if node and node.type == "variable_assignment":
            if not _is_subtracted(grammar.leading_name(as_str(node.text)), source):
                return True
        elif node and node.type == "command":
            if grammar.command_of(node).name not in programs.PRINTERS:
                return True
        elif node and node.type == "file_redirect":
            return True
    return False


def _dates(contents: Contents) -> list[Command]:
    dates = (each for each in contents.commands if each.name == "date")
    return [each for each in dates if not each.arguments or _TIME_OF_DAY.search(" ".join(each.arguments))]


def _is_subtracted(name: str, source: bytes) -> bool:
    difference = re.compile(rb'-\s*"?\$?\{?%s\b|\b%s\}?"?\s*-' % (name.encode(), name.encode()))
    lines = (
        source[source.rfind(b"\n", 0, each.start()) + 1 :].partition(b"\n")[0] for each in difference.finditer(source)
    )
    return any(re.search(rb"\(\(|\$\[|\b(expr|bc|awk|let|perl)\b|print\(", line) for line in lines)
