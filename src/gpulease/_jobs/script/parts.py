"""Finding the fewest statements around an obstacle that can run as one job, in which all of bash works.

Nothing that they change may matter to what runs outside them, unless they reach the end of the script.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import grammar
from gpulease._jobs.plan.grammar import LOOPS, Command, Contents, ancestors, contents_of, lies_in
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.obstacles import FOR_ONE_FUNCTION, SETS_NAMES, assigned_in_expansions, is_failing_exit
from gpulease._jobs.script.sites import WORD, Facts, functions_named

Listed = tuple[Node, Node | None]  # A statement, and the `&` after it

STATUS = re.compile(rb"\s*\$\{?(\?|PIPESTATUS)")
_MOST_TRIED = 50  # Statements after an obstacle, before the rest of its block is taken
# Whole words, and no part of a flag or a path such as `--jobs` or `runs/ps/out`
_KILLS = re.compile(rb"(?<![\w.=-])(p?kill|killall|ps|pgrep)(?![\w./=-])")
_WAITS = re.compile(rb"(?<![\w./=-])(wait|jobs)(?![\w./=-])")
_ARITHMETIC = ("arithmetic_expansion", "test_command", "subscript", "c_style_for_statement", "expansion")
_TAKE_NAMES = ("let", "eval", "export", "declare", "typeset")
_READS_MORE = re.compile(rb"(^|[\s;&|(])(source|eval|\.)\s")
_MAY_FAIL = r"kill*|pkill*|wait*|rm\ *|grep*|which*|command*|\[*|\(\(*"
# Under bash, what it has put in the background would go on after its end.
_OUTLASTING = """exec {{__gl_log}}>&2
exit() {{ local __gl_status=${{1:-$?}} __gl_left=$(jobs -pr)
[[ $__gl_status != 0 || ! $__gl_left ]] || {{ {notice}; wait $__gl_left || :; }}; builtin exit "$__gl_status"; }}
"""
_NOTICE = 'echo "gpulease: this job ends with what it has put in the background." >&$__gl_log'


class Part(NamedTuple):
    first: int  # Its place among the statements of its block
    last: int
    span: range
    contents: Contents
    text: bytes  # With that of the functions that it may call
    why: str
    is_background: bool
    is_final: bool
    is_guard: bool = False
    functions: frozenset[str] = frozenset()  # Those that it calls


class Block:
    """A list of statements in the main script."""

    def __init__(self, statements: Sequence[Listed], root: Node, source: bytes, facts: Facts) -> None:
        self._statements = statements
        self._root = root
        self._source = source
        self._facts = facts

    def parts(self) -> Iterator[tuple[int, Part | None]]:
        """Yield the place of each obstacle with its part, or with None if no part of this block can hold it."""
        found: list[tuple[int, Part | None]] = []
        for place, (node, _) in enumerate(self._statements):
            why = self._facts.obstacles.get(node.start_byte)
            if not why or (found and (latest := found[-1][1]) and place <= latest.last):
                continue
            part = self._grown(place, place, why)
            while part and found and (latest := found[-1][1]) and part.first <= latest.last:
                found.pop()
                part = self._grown(min(latest.first, part.first), part.last, why)
            found.append((place, part))
        return iter(found)

    def rest(self, place: int) -> Part | None:
        """Return the script from this statement on, unless that needs what comes before."""
        part = self._part(place, len(self._statements) - 1, "a file has changed since set-up looked at it")
        return part if self._first_needed(part) == place else None

    def _grown(self, first: int, least: int, why: str) -> Part | None:
        end = len(self._statements) - 1
        for last in [*range(least, min(end, least + _MOST_TRIED)), end]:
            part = self._part(first, last, why)
            while (needed := self._first_needed(part)) is not None and needed < part.first:
                part = self._part(needed, last, why)
            if needed is None:
                return None
            if checked := self._checked(part):
                return checked
        return None

    def _part(self, first: int, last: int, why: str) -> Part:
        listed = self._statements[first : last + 1]
        node, ampersand = listed[-1]
        is_background = first == last and bool(ampersand)
        span = range(listed[0][0].start_byte, (node if is_background else ampersand or node).end_byte)
        contents = contents_of((node for node, _ in listed), contained=is_background)
        contents.backgrounds += (mark for _, mark in listed if mark and not is_background)
        is_final = node.parent == self._root and last == len(self._statements) - 1
        text = self._source[span.start : span.stop]
        functions = functions_named(WORD.findall(as_str(text)), self._facts.functions)
        text += os.fsencode("".join(f"\n{each.text}" for each in functions.values()))
        return Part(first, last, span, contents, text, why, is_background, is_final)

    def _first_needed(self, part: Part) -> int | None:
        """Return where it must start to have the statuses and processes that it uses, or None if before its block."""
        contents = part.contents
        text = part.text
        is_outermost = self._statements[0][0].parent == self._root
        if any(STATUS.match(each.text or b"") and contents.uses_earlier(each) for each in contents.expansions):
            return part.first - 1 if part.first else 0 if is_outermost else None
        if not (_KILLS.search(text) or _WAITS.search(text) or b"$!" in text):
            return part.first
        needed = part.first
        for place in range(part.first - 1, -1, -1):
            node, ampersand = self._statements[place]
            if node.text == b"wait" and not (_KILLS.search(text) and self._facts.uses_process_ids):
                break
            if ampersand or self._starts_background(node):
                needed = place
        has_own = needed < part.first or b"$!" in text or contents.backgrounds or is_outermost
        return needed if has_own or not (re.search(rb"\bkill\b", text) and self._facts.uses_process_ids) else None

    def _starts_background(self, node: Node) -> bool:
        contents = contents_of([node])
        called = functions_named((each.name for each in contents.commands), self._facts.functions)
        is_started = contents.backgrounds or any(each.contents.backgrounds for each in called.values())
        return bool(is_started) and node.type != "function_definition"

    def _checked(self, part: Part) -> Part | None:
        """Return the part if all that it changes can end with it."""
        contents = part.contents
        called = functions_named(
            (each.name for each in contents.commands if not each.is_contained), self._facts.functions
        )
        part = part._replace(functions=frozenset(called))
        if part.is_final:
            return part
        names = contents.lasting_names | contents.counters | assigned_in_expansions(contents)
        names = set() if part.is_background else names
        for function in called.values():
            own = [each for each in function.contents.changes if each.name in FOR_ONE_FUNCTION]
            local = {name for each in own for name in each.leading_names}
            names |= function.contents.lasting_names - local
            if any(each not in own and each.name not in programs.JUMPS for each in function.contents.changes):
                return None
        if any(each.name == "eval" and not each.is_contained for each in contents.commands):
            return None
        for command in contents.changes:
            if command.name in programs.JUMPS:
                if not self._may_jump(command, part):
                    return None
            elif command.name in (*SETS_NAMES, "export", "typeset") and not self._takes_loops_input(command, part):
                names |= command.leading_names
            else:
                return None
        names = {name for name in names if not programs.LEASE_VARIABLES.fullmatch(name)}
        defined = (grammar.literal(each.named_children[0]) for each in contents.functions)
        is_used = any(self._source.count(name.encode(), part.span.stop) for name in defined)
        if is_used or any(self._is_live(name, part) for name in names):
            return None
        commands = [*contents.changes, *(each for function in called.values() for each in function.contents.changes)]
        return part._replace(is_guard=any(each.name == "exit" for each in commands))

    def _may_jump(self, jump: Command, part: Part) -> bool:
        if jump.name == "exit":
            before = jump.node.prev_sibling
            return is_failing_exit(jump) or (before is not None and before.type == "||" and jump.arguments != ["0"])
        if jump.arguments and jump.name != "return":
            return False
        if lies_in(jump.node, part.contents.functions if jump.name == "return" else part.contents.loops):
            return True
        block = self._statements[0][0].parent
        ends_pass = block is not None and block.type == "do_group" and part.last == len(self._statements) - 1
        return jump.name == "continue" and ends_pass

    def _takes_loops_input(self, command: Command, part: Part) -> bool:
        is_fed = b"<" in self._source[command.node.start_byte : part.span.stop]
        return command.name in ("read", "mapfile", "readarray") and not is_fed

    def _is_live(self, name: str, part: Part) -> bool:
        """Return whether anything but this run of the part may read the value that it gives the variable."""
        inside = self._statements[part.first][0]
        repeats = [each for each in ancestors(inside) if each.type in LOOPS or each.type == "function_definition"]
        is_in_function = any(each.type == "function_definition" for each in repeats)
        start = 0 if is_in_function else repeats[-1].start_byte if repeats else part.span.stop
        outside = self._source[start : part.span.start] + b"\n" + self._source[part.span.stop :]
        if name in self._facts.exported or name in os.environ:
            own = (each.node.end_byte for each in part.contents.assignments if each.name == name)
            sees_new = range(min(own, default=part.span.stop), part.span.stop)
            commands = contents_of([self._root]).commands
            later = (
                each for each in commands if each.node.start_byte >= start and each.node.start_byte not in sees_new
            )
            if any(each.is_work for each in later):
                return True
        if _READS_MORE.search(outside) or b"${!" in outside:
            return True
        for found in re.finditer(rb"\b%s\b" % name.encode(), self._source):
            node = self._root.descendant_for_byte_range(*found.span())
            if not node or not self._is_read(node, found.start()):
                continue
            if not _is_set_anew(name, node, part.span, repeats=bool(repeats), is_in_function=is_in_function):
                return True
        return False

    def _is_read(self, node: Node, position: int) -> bool:
        if node.type == "comment":
            return False
        if re.search(rb"\$\{?[#!]?$", self._source[max(0, position - 3) : position]):
            return True
        if re.match(rb"\w+=(?!=)", self._source[position : position + 200]):
            return False
        if node.type == "variable_name":
            return node.parent is None or node.parent.type not in ("for_statement", "declaration_command")
        for each in ancestors(node):
            if each.type in _ARITHMETIC or grammar.is_arithmetic(each):
                return True
            if each.type == "command":
                return grammar.command_of(each).name in _TAKE_NAMES
        return False


def _is_set_anew(name: str, read: Node, part: range, *, repeats: bool, is_in_function: bool) -> bool:
    """Return whether a variable is sure to have been set since an earlier run of the part, where it is read."""
    is_inside = read.start_byte in part
    if is_inside and not repeats:
        return True
    node = read
    for parent in ancestors(read):
        is_other_branch = node.type in ("elif_clause", "else_clause")
        is_in_sequence = not is_other_branch and parent.type not in ("list", "pipeline", "command")
        earlier = node.prev_named_sibling
        while earlier:
            if not is_inside and earlier.start_byte < part.stop and earlier.end_byte > part.start:
                return False
            if is_in_sequence and _sets(name, earlier):
                return True
            earlier = earlier.prev_named_sibling
        counter = parent.child_by_field_name("variable") if parent.type == "for_statement" else None
        if counter and as_str(counter.text) == name and node.type == "do_group":
            return True
        holds_part = parent.start_byte < part.start < parent.end_byte
        if parent.type == "function_definition" or (parent.type in LOOPS and holds_part):
            return False
        node = parent
    return read.start_byte < part.start and not is_in_function


def _sets(name: str, statement: Node) -> bool:
    if statement.type in ("command", "redirected_statement"):
        head = statement.named_children[0] if statement.type == "redirected_statement" else statement
        command = grammar.command_of(head) if head.type == "command" else None
        return command is not None and command.name == "read" and name in command.arguments
    is_several = statement.type in ("declaration_command", "variable_assignments")
    words = statement.named_children if is_several else [statement]
    return any(each.type == "variable_assignment" and as_str(each.text).startswith(f"{name}=") for each in words)


def wrapping(part: Part, last: Node, text: str, *, is_in_function: bool) -> tuple[str, str]:
    """Return the code to put around a part, so that it ends as its last statement does, or as a program that failed."""
    contents = part.contents
    names = {each.name.removeprefix("./") for each in contents.commands if each.is_work}
    patterns = "|".join(f"*{shlex.quote(name)}*" for name in sorted({*names, "cp ", "mv "}))
    action = f"__gl_latest=$?; case $BASH_COMMAND in {_MAY_FAIL}) ;; {patterns}) __gl_failed=$__gl_latest;; esac"
    handles_failures = re.search(r"\$\{?(\?|PIPESTATUS)|\bERR\b", text)
    opening = "" if handles_failures else f"trap {shlex.quote(action)} ERR\n"
    closing = ""
    if any(each.name == "continue" for each in contents.changes):
        opening += "for __gl_once in 1; do\n"
        closing = "\ndone"
    if is_in_function:
        opening = f"__gl_part() {{\n{opening}"
        closing += '\n}; __gl_part "$@"'
    head = grammar.operands_of(last)[0].contents().commands[:1]
    is_telling = last.type not in (*LOOPS, "if_statement") and not _KILLS.search(last.text or b"")
    is_telling &= all(each.is_work and each.name != "wait" for each in head)
    is_telling &= bool(head)
    closing += "\n__gl_ending=$?" if is_telling or (handles_failures and last.type == "test_command") else ""
    kills = _KILLS.search(part.text)
    if re.search(rb"(?<![&>|])&(?![&>])", part.text) and not (kills and re.search(rb"\btrap\b", part.text)):
        opening = _OUTLASTING.format(notice=":" if kills else _NOTICE) + opening
    return opening, f"{closing}\nexit ${{__gl_failed:-${{__gl_ending:-0}}}}"
