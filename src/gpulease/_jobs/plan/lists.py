"""Reading `#gpulease` lines, and lists: files in which each line is a job with its own shell, and all run at once."""

import argparse
import io
import re
import shlex
from collections.abc import Iterator, Mapping

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import masks
from gpulease._jobs.plan.flags import FLAGS, FlagParser, override, spell
from gpulease._jobs.plan.grammar import (
    NAME,
    Contents,
    contents_of,
    ending_of_line,
    lies_in,
    parse,
    statements,
    syntax_error,
)
from gpulease._jobs.plan.plan import CommandOptions, Job, Plan
from gpulease._jobs.plan.text import as_str
from gpulease._model.errors import InputError
from gpulease._model.text import check_length

SPACE_AFTER_BACKSLASH = "There is a space after the backslash. Remove it to continue the line."
_MOST_SYNTAX_CHECKS = 1000  # Each starts a bash. A later line that is incomplete fails as a job.
_MOST_FORMS = 1000
# What cannot change a line's meaning: its numbers, and the plain values of its flags
_VALUES = re.compile(rb"(?<=[\w-])[0-9]+|(?<= )[0-9]+|( --[\w-]+)[ =][\w./:,@%+-]+(?= |$)")
_ARGUMENT = re.compile(rb"\s*\$(#|\{#\}|\{?[#!]?(\d|[@*]|BASH_SOURCE))")
_STATUS = re.compile(rb"\s*\$\{?([?!]\}?$|PIPESTATUS)")
_SET_UP = frozenset({"mkdir", "wait", "eval", "disown"})
_DIRECTIVE = re.compile(rb"#gpulease(?=\s|-|$)", re.IGNORECASE)
_NEAR_DIRECTIVE = re.compile(rb"#(\s+gpulease|\s*gpulease:)\s*--(?!help|version)", re.IGNORECASE)
_FOR_A_BATCH_SYSTEM = re.compile(rb"#(PBS|BSUB)\s")


class IsScript(Exception):
    """Raised when the file holds set-up, or a statement of several lines."""


class ListReader:
    def __init__(self, name: str, options: CommandOptions) -> None:
        self._plan = Plan(name)
        self._flags = options.flags
        self._options = options
        self._assigned: set[str] = set()
        self._changed_shell = 0  # The latest line that did
        self._syntax_checks = 0
        self._progress: list[Job] = []
        self._first_program = ""
        self._plain_forms: dict[bytes, Contents] = {}  # A long list has few, and parsing each line is slow.

    def read(self, source: bytes) -> Plan:
        plan = self._plan
        unused = has_exited = False
        for line, text in _logical_lines(source):
            try:
                if text.startswith(b"#"):
                    if options := read_comment(text, line, self._flags, plan):
                        if unused:
                            note_unused(self._options, plan)
                        self._options = options
                        unused = True
                    continue
                if has_exited:
                    raise IsScript
                has_exited = bool(re.fullmatch(rb"exit [1-9]\d*", text))
                unused = False
                self._add(line, text, may_be_set_up=not has_exited)
            except InputError as error:
                raise plan.error(line, error) from None
        plan.all_at_once = "all lines, as this file is a list. To keep their order, start it with #!/bin/bash."
        if len(self._progress) < len(plan.jobs):
            for job in self._progress:
                job.options = job.options.light
                job.is_progress = True
        return plan

    def _add(self, line: int, source: bytes, *, may_be_set_up: bool) -> None:
        text = as_str(source)
        options = self._options
        check_length(text)
        if text.endswith("\\ "):
            raise InputError(SPACE_AFTER_BACKSLASH)
        job = Job(line=line, text=text, command=text, options=options, digest=options.env_digest)
        job.last_line = line + text.count("\n")
        form = _VALUES.sub(rb"\1 0", source)
        contents = self._plain_forms.get(form) if may_be_set_up else Contents()
        if not contents:
            contents = self._examine(job, source)
            is_plain = not (contents.expansions or contents.assignments or b"_VISIBLE_DEVICES=" in source)
            if is_plain and job.command == text and len(self._plain_forms) < _MOST_FORMS:
                self._plain_forms[form] = contents
        else:
            job.options = options.for_command(text)
        if self._changed_shell and not contents.changes:
            said = "in a file that holds only commands, each line has a shell of its own, which ends with it."
            self._plan.note(self._changed_shell, f"{said} Put set-up on a line by itself.")
        self._changed_shell = line if contents.changes else 0
        self._plan.add(job)
        if _is_progress(contents, text) and not options.moves_files and "ranks" not in options.flags:
            self._progress.append(job)
        else:
            program = programs.program_of(text)
            self._first_program = self._first_program or program
            if program != self._first_program:
                text = f"{program} runs side by side with {self._first_program}, not after it."
                self._plan.note(line, text, "side by side")

    def _examine(self, job: Job, source: bytes) -> Contents:
        root = parse(source + b"\n")
        contents = contents_of([root])
        if root.has_error or b"<<" in source or source.startswith((b"do", b"then", b"else", b"fi", b"esac", b"}")):
            self._syntax_checks += 1
            if self._syntax_checks <= _MOST_SYNTAX_CHECKS and syntax_error(source):
                raise IsScript
        found = list(statements(root))
        is_parsed = found and not root.has_error
        if is_parsed and (
            _is_set_up(found, contents) or _starts_several_jobs(found, contents) or self._uses_other_lines(contents)
        ):
            raise IsScript
        self._assigned.update(each.name for each in contents.assignments if each.lasts or not is_parsed)
        for comment in contents.comments:
            check_remark(comment.text or b"", job.line, self._plan)
        if len(found) == 1 and found[0][1]:
            source = source[: found[0][1].start_byte].rstrip()
            job.text = job.command = as_str(source)
        elif contents.backgrounds:
            note_shared_lease(self._plan, job.line)
        masks.lease(job, source, contents, self._plan)
        job.command += ending_of_line(root, contents)
        return contents

    def _uses_other_lines(self, contents: Contents) -> bool:
        """Return whether a line uses the variables or the status of others, or the file's arguments."""
        own = {each.name for each in contents.assignments}
        sets_arguments = any(each.name == "set" and not each.is_substituted for each in contents.commands)
        for node in contents.expansions:
            text = node.text or b""
            if _ARGUMENT.match(text) and not (contents.functions or sets_arguments):
                return True
            if _STATUS.match(text) and contents.uses_earlier(node):
                return True
            if any(name in self._assigned and name not in own for name in NAME.findall(as_str(text))):
                return True
        return False


def _is_set_up(found: list[tuple[Node, Node | None]], contents: Contents) -> bool:
    first = found[0][0]
    commands = [each for each in contents.commands if not each.is_substituted]
    others = [each for each in commands if each.is_contained or not (each.changes_shell or each.name in _SET_UP)]
    sets_something = len(others) < len(commands) or contents.lasting_names
    if sets_something and all(each.name in programs.TESTS for each in others):
        return True
    guards = first.type == "list" and first.children[1].type == "||" and contents_of(first.children[:1]).changes
    if guards and all(each.is_query for each in others):  # As in `cd x || echo no`
        return True
    return bool(contents.functions) and len(found) == 1


def _starts_several_jobs(found: list[tuple[Node, Node | None]], contents: Contents) -> bool:
    """Return whether a line uses `&` in a loop, or for commands side by side that nothing waits for."""
    if found[0][0].type != "subshell" and any(lies_in(mark, contents.loops) for mark in contents.backgrounds):
        return True
    waits = any(each.name in ("wait", "kill") and not each.is_substituted for each in contents.commands)
    return len(found) > 1 and any(mark for _, mark in found) and not waits


def note_shared_lease(plan: Plan, line: int) -> None:
    plan.note(line, "this is one job, so what it puts in the background shares its lease.")


def _is_progress(contents: Contents, text: str) -> bool:
    only_prints = contents.commands and all(each.name in programs.PRINTERS for each in contents.commands)
    return bool(only_prints) and not programs.LEASE_VARIABLES.search(text) and not any(contents.targets())


def _logical_lines(source: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each command or comment, with the number of its first line."""
    first = 0
    pending: list[bytes] = []
    for number, physical in enumerate(io.BytesIO(source), 1):
        if not pending:
            if physical.isspace():
                continue
            first = number
            physical = physical.lstrip()
        pending.append(physical)
        if not _is_continued(physical) and not (is_blank_or_comment(physical) and _awaits_command(pending)):
            yield first, _trimmed(b"".join(pending))
            pending = []
    if last := _trimmed(b"".join(pending)):
        yield first, last


def is_blank_or_comment(line: bytes) -> bool:
    return line.lstrip()[:1] in (b"", b"#")


def _is_continued(physical: bytes) -> bool:
    code = physical.rstrip()
    if b"#" in code and any(mark in code for mark in (b"\\", b"&&", b"|")):
        comments = contents_of([parse(b": " + code + b"\n:")]).comments
        code = code[: comments[0].start_byte - 2].rstrip() if comments else code
    return code.endswith((b"&&", b"|")) or (_ends_in_backslash(code) and physical[len(code) :] in (b"", b"\n"))


def _awaits_command(pending: list[bytes]) -> bool:
    """Return whether the last code ends in `&&` or `|`, which blank lines and comments may follow."""
    last = next((each for each in reversed(pending[-100:]) if not is_blank_or_comment(each)), b"")
    return _is_continued(last) and not last.endswith(b"\\\n")


def _ends_in_backslash(code: bytes) -> bool:
    return (len(code) - len(code.rstrip(b"\\"))) % 2 == 1


def _trimmed(command: bytes) -> bytes:
    text = command.rstrip()
    if not _is_continued(text) or not _ends_in_backslash(text):
        return text
    if command[len(text) :].startswith((b" ", b"\t")):
        return text + b" "
    return text[:-1].rstrip()


def read_comment(comment: bytes, line: int, flags: Mapping[str, object], plan: Plan) -> CommandOptions | None:
    """Return the options that a comment on its own line sets over the command line's `flags`, if it sets any."""
    if directive := _DIRECTIVE.match(comment):
        words = b": " + comment[directive.end() :]
        remarks = contents_of([parse(words)]).comments
        words = words[2 : remarks[0].start_byte if remarks else None]
        return CommandOptions(override(flags, parse_directive(as_str(words))), line)
    if _NEAR_DIRECTIVE.match(comment):
        raise InputError("Start the line with '#gpulease ' to set options, or with '##' for a comment.")
    if other := _FOR_A_BATCH_SYSTEM.match(comment):
        plan.note(line, f"#{as_str(other[1])} lines are not read. Ask for a job's GPUs on a #gpulease line.")
    return None


def check_remark(comment: bytes, line: int, plan: Plan) -> None:
    """Warn of a `#gpulease` comment that follows a command or lies inside a job, where it has no effect."""
    if _DIRECTIVE.match(comment) or _NEAR_DIRECTIVE.match(comment):
        plan.note(line, "this #gpulease has no effect. Put it on a line of its own, above the job.")


def note_unused(options: CommandOptions, plan: Plan) -> None:
    text = "these options apply to no command, because the next #gpulease line replaces them. Put all on one line."
    plan.note(options.line, text)


def parse_directive(text: str) -> dict[str, object]:
    """Return the flags on a `#gpulease` line. There a flag may take several values, and a switch has a --no- form."""
    parser = FlagParser(argument_default=argparse.SUPPRESS)
    for name, flag in FLAGS.items():
        if flag.repeats:
            parser.add_flag(spell(name), *flag, dest=name, action="extend", nargs="+")
        else:
            action = "store" if flag.metavar else argparse.BooleanOptionalAction
            parser.add_flag(spell(name), *flag, dest=name, action=action)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    flags, unknown = parser.parse_known_args(words)
    if unknown:
        raise InputError(f"{unknown[0]!r} is not an option of a command. These are: {', '.join(map(spell, FLAGS))}.")
    return vars(flags)
