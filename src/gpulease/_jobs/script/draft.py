"""A script's text while it is rewritten. Its lines keep their numbers."""

import bisect
import os
import re
import shlex
from typing import NamedTuple

from tree_sitter import Node

from gpulease._jobs.plan import grammar, lists
from gpulease._jobs.plan.grammar import BEFORE_HEREDOC_BODY, NAME, Edit, Operand, line_number, parse
from gpulease._jobs.plan.plan import CommandOptions, Plan
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.obstacles import CANNOT_PARSE, CannotSpread
from gpulease._jobs.script.sites import MENTION, Facts, Function, Site
from gpulease._model.errors import InputError

_ALSO_ASSIGNED = re.compile(r"\b(?:read|mapfile|readarray|let|printf -v) ([^;<$\n]*)|(?:\$\{|\(\( *)(\w+) *:?=")
_COMPUTES_NAMES = re.compile(r"\$\{!|\b(declare|local|typeset) -\w*n|(printf -v|\b(read|let|getopts)\b|\(\()[^\n<]*\$")
_TIMED = re.compile(rb"\btime(?=[ \t]+(for|while|until|if|case|\{)\s)")

_QUERY = """
    (comment) @comment
    (function_definition) @function
    (declaration_command) @declaration
    (variable_assignment name: (variable_name) @assigned)
    (for_statement variable: (variable_name) @assigned)
    (command (variable_assignment name: (variable_name) @prefix))
"""


class Context(NamedTuple):
    function: int | None = None  # Where the function that this lies in begins
    is_conditional: bool = False
    is_test: bool = False  # Its status is needed.


class Draft:
    def __init__(self, source: bytes, name: str, facts: Facts, plan: Plan, options: CommandOptions, *, is_main: bool):
        """Parse it. The main script has line numbers and options of its own, unlike what it sources or evaluates."""
        own_name = f"__gl_source_{len(facts.sites)}"
        self._prologue = f"{own_name}=({shlex.quote(name)}); " if b"BASH_SOURCE" in source else ""
        self.source = re.sub(rb"\bBASH_SOURCE\b", own_name.encode(), source) + b"\n"
        self.name = name
        self.facts = facts
        self.plan = plan
        self._options = options
        self.is_main = is_main
        self.edits: list[Edit] = []
        self.directives: list[tuple[int, CommandOptions]] = []
        self.remarks: dict[int, Node] = {}  # By row
        self.root = parse(self.source)
        self._leave_out_timing()
        if is_main or self.root.has_error:
            self._check_syntax()
        self._gather_facts()

    def finished(self) -> bytes:
        return os.fsencode(self._prologue) + grammar.splice(self.source, range(len(self.source)), self.edits)

    def ampersand_before_heredoc(self, operand: Operand) -> re.Match[bytes] | None:
        last = operand.stages[-1][-1]
        return BEFORE_HEREDOC_BODY.match(self.source, last.start_byte) if last.type == "heredoc_redirect" else None

    def _leave_out_timing(self) -> None:
        """Hide `time` before a compound from the grammar, which takes it for a program. It stays inside a job."""
        hidden = self.source
        for found in _TIMED.finditer(self.source) if b"time" in self.source else ():
            word = self.root.descendant_for_byte_range(*found.span())
            if word and word.parent and word.parent.type == "command_name":
                self.plan.note(self.line(word), "time is left out here. 'gpulease report' shows what each job took.")
                hidden = hidden[: found.start()] + b"    " + hidden[found.end() :]
                self.root = parse(hidden)
                self.edits.append((*found.span(), ""))

    def _check_syntax(self) -> None:
        for found in re.finditer(rb"(?<!\\)\\[ \t]+\n", self.source):
            node = self.root.descendant_for_byte_range(found.start(), found.start() + 1)
            if node and not re.search("comment|string|heredoc", node.type):
                raise self._error(self.source.count(b"\n", 0, found.end()), lists.SPACE_AFTER_BACKSLASH)
        if complaint := grammar.syntax_error(self.source):
            raise self._error(complaint[0], f"This is not a complete command. Bash says: {complaint[1]}")
        if self.root.has_error:
            raise CannotSpread(CANNOT_PARSE)

    def _error(self, line: int, message: str) -> InputError:
        return self.plan.error(line, message) if self.is_main else InputError(f"In {self.name}, line {line}: {message}")

    def _gather_facts(self) -> None:
        facts = self.facts
        text = as_str(self.source)
        found = grammar.captures(_QUERY, self.root)
        facts.words.update(NAME.findall(text))
        facts.mentions.update(MENTION.findall(text))
        facts.uses_process_ids |= "$!" in text
        facts.computes_names |= bool(_COMPUTES_NAMES.search(text))
        facts.uses_status |= "$?" in text or "${?" in text
        for node in found.get("function", ()):
            facts.functions[grammar.literal(node.named_children[0])] = Function.of(node, self.source)
        facts.may_have_functions |= bool(facts.functions or re.search(r"\b(source|eval|module|ml)\b|(^|\s)\.\s", text))
        assigned = {as_str(node.text) for node in found.get("assigned", ())}
        also_assigned = [name for words in _ALSO_ASSIGNED.findall(text) for name in NAME.findall(" ".join(words))]
        assigned.update(also_assigned)
        facts.words.update(also_assigned)  # `${A:=1}` is no mere mention.
        facts.assigned |= assigned
        if re.search(r"\bset\s+-\w*a|allexport", text):
            facts.exported |= assigned
        if facts.may_have_functions:
            facts.prefixes.update(as_str(node.text) for node in found.get("prefix", ()))
        for command in map(grammar.command_of, found.get("declaration", ())):
            if command.name == "export" or any(re.fullmatch(r"-\w*x\w*", word) for word in command.arguments):
                facts.exported |= command.leading_names
        for comment in sorted(found.get("comment", ()), key=lambda node: node.start_byte):
            self._read_comment(comment)

    def _read_comment(self, comment: Node) -> None:
        start = comment.start_byte
        if self.source[start - comment.start_point[1] : start].strip():
            self.remarks[comment.start_point[0]] = comment
            lists.check_remark(comment.text or b"", self.line(comment), self.plan)
            return
        try:
            options = lists.read_comment(comment.text or b"", self.line(comment), self._options.flags, self.plan)
        except InputError as error:
            raise self._error(line_number(comment), str(error)) from None
        if options:
            if self.directives:
                position, earlier = self.directives[-1]
                if all(map(lists.is_blank_or_comment, self.source[position:start].splitlines())):
                    lists.note_unused(earlier, self.plan)
            self.directives.append((start, options))
            self.facts.from_options.update(dict(options.request.env).keys() - dict(self._options.request.env).keys())

    def line(self, node: Node) -> int:
        return line_number(node) if self.is_main else 0

    def site(self, node: Node, context: Context, text: str = "") -> Site:
        count = bisect.bisect(self.directives, node.start_byte, key=lambda directive: directive[0])
        start, options = self.directives[count - 1] if count else (-1, self._options)
        return Site(self.line(node), options if context.function is None or start >= context.function else None, text)

    def insert(self, position: int, code: str) -> None:
        """Insert code. Of two insertions at one place, the earlier comes first."""
        self.edits.append((position, position, code))

    def follow(self, start: int, end: int, code: str) -> None:
        """Put a statement after this one. Call it after all edits inside."""
        ends_heredoc = b"<<" in self.source[start:end] and self.source[end : end + 1] == b"\n"
        self.insert(end, f"\n{code}" if ends_heredoc else f"; {code}")

    def replace(self, start: int, end: int, code: str) -> None:
        missing = self.source.count(b"\n", start, end) - code.count("\n")
        self.edits.append((start, end, f"{{ {code};{chr(10) * missing} }}"))
