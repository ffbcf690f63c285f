"""A script's text while it is rewritten. Its lines keep their numbers."""

from __future__ import annotations

import bisect
import os
import re
import shlex
from typing import NamedTuple

from tree_sitter import Node

from gpulease._jobs.plan.comments import check_remark, note_unused, read_comment
from gpulease._jobs.plan.grammar import NAME, Operand, command_of, line_of, literal, nodes_of, splice, syntax_error
from gpulease._jobs.plan.lists import SPACE_AFTER_BACKSLASH, is_blank_or_comment
from gpulease._jobs.plan.options import CommandOptions
from gpulease._jobs.plan.parser import BEFORE_HEREDOC_BODY, parse
from gpulease._jobs.plan.plan import Plan
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.leaks import CANNOT_PARSE
from gpulease._jobs.script.sites import MENTION, Book, Function, Site
from gpulease._model.errors import InputError

_ALSO_ASSIGNED = re.compile(r"\b(?:read|mapfile|readarray|let|printf -v) ([^;<$\n]*)|(?:\$\{|\(\( *)(\w+) *:?=")
_COMPUTES_NAMES = re.compile(r"\$\{!|\b(declare|local|typeset) -\w*n|(printf -v|\b(read|let|getopts)\b|\(\()[^\n<]*\$")
_TIMED = re.compile(rb"\btime(?=[ \t]+(for|while|until|if|case|\{)\s)")


class Context(NamedTuple):
    function: int | None = None  # Where the function that this lies in begins
    is_conditional: bool = False
    is_test: bool = False  # Its status is needed.


class Draft:
    def __init__(self, source: bytes, name: str, book: Book, plan: Plan, options: CommandOptions, *, is_main: bool):
        """The main script has line numbers and options of its own, unlike what it sources or evaluates."""
        own_name = f"__gl_source_{len(book.sites)}"
        self._prologue = f"{own_name}=({shlex.quote(name)}); " if b"BASH_SOURCE" in source else ""
        self.source = re.sub(rb"\bBASH_SOURCE\b", own_name.encode(), source) + b"\n"
        self.name, self.book, self.plan, self._options, self.is_main = name, book, plan, options, is_main
        self.edits: list[tuple[int, int, str]] = []
        self.directives: list[tuple[int, CommandOptions]] = []
        self.remarks: dict[int, Node] = {}  # By row
        self.root = parse(self.source)
        self._leave_out_timing()
        if is_main or self.root.has_error:
            self._check_syntax()
        self._learn()

    def finished(self) -> bytes:
        return os.fsencode(self._prologue) + splice(self.source, range(len(self.source)), self.edits)

    def ampersand_before_heredoc(self, operand: Operand) -> re.Match[bytes] | None:
        last = operand.stages[-1][-1]
        return BEFORE_HEREDOC_BODY.match(self.source, last.start_byte) if last.type == "heredoc_redirect" else None

    def _leave_out_timing(self) -> None:
        """The grammar takes `time for ...` for a program and its arguments."""
        for found in _TIMED.finditer(self.source) if b"time" in self.source else ():
            word = self.root.descendant_for_byte_range(*found.span())
            if word and word.parent and word.parent.type == "command_name":
                self.plan.note(self.line(word), "time is left out here. 'gpulease report' shows what each job took.")
                self.source = self.source[: found.start()] + b"    " + self.source[found.end() :]
                self.root = parse(self.source)

    def _check_syntax(self) -> None:
        for found in re.finditer(rb"(?<!\\)\\[ \t]+\n", self.source):
            node = self.root.descendant_for_byte_range(found.start(), found.start() + 1)
            if node and not re.search("comment|string|heredoc", node.type):
                raise self._error(self.source.count(b"\n", 0, found.end()), SPACE_AFTER_BACKSLASH)
        if complaint := syntax_error(self.source):
            raise self._error(complaint[0], f"This is not a complete command. Bash says: {complaint[1]}")
        if self.root.has_error:
            node = self.root
            while broken := next((child for child in node.children if child.has_error), None):
                node = broken
            raise self._error(line_of(node), CANNOT_PARSE)

    def _error(self, line: int, message: str) -> InputError:
        return self.plan.error(line, message) if self.is_main else InputError(f"In {self.name}, line {line}: {message}")

    def _learn(self) -> None:
        """What depends on the whole text."""
        book, text, found = self.book, as_str(self.source), nodes_of(self.root)
        book.words.update(NAME.findall(text))
        book.mentions.update(MENTION.findall(text))
        book.uses_process_ids |= "$!" in text
        book.computes_names |= bool(_COMPUTES_NAMES.search(text))
        book.uses_status |= "$?" in text or "${?" in text
        for node in found.get("function", ()):
            book.functions[literal(node.named_children[0])] = Function.of(node, self.source)
        book.may_have_functions |= bool(book.functions or re.search(r"\b(source|eval|module|ml)\b|(^|\s)\.\s", text))
        assigned = {as_str(node.text) for node in found.get("assigned", ())}
        also_assigned = [name for words in _ALSO_ASSIGNED.findall(text) for name in NAME.findall(" ".join(words))]
        assigned.update(also_assigned)
        book.words.update(also_assigned)  # `${A:=1}` is no mere mention.
        book.assigned |= assigned
        if re.search(r"\bset\s+-\w*a|allexport", text):
            book.exported |= assigned
        if book.may_have_functions:
            book.prefixes.update(as_str(node.text) for node in found.get("prefix", ()))
        for command in map(command_of, found.get("declaration", ())):
            if command.name == "export" or any(re.fullmatch(r"-\w*x\w*", word) for word in command.arguments):
                book.exported.update(name[0] for word in command.arguments if (name := NAME.match(word)))
        for comment in sorted(found.get("comment", ()), key=lambda node: node.start_byte):
            self._read_comment(comment)

    def _read_comment(self, comment: Node) -> None:
        start, line, text = comment.start_byte, self.line(comment), comment.text or b""
        if self.source[start - comment.start_point[1] : start].strip():
            self.remarks[comment.start_point[0]] = comment
            check_remark(text, line, self.plan)
            return
        try:
            options = read_comment(text, line, self._options.flags, self.plan)
        except InputError as error:
            raise self._error(line_of(comment), str(error)) from None
        if options:
            if self.directives:
                position, earlier = self.directives[-1]
                if all(map(is_blank_or_comment, self.source[position:start].splitlines())):
                    note_unused(earlier, self.plan)
            self.directives.append((start, options))
            self.book.from_options.update(dict(options.request.env).keys() - dict(self._options.request.env).keys())

    def line(self, node: Node) -> int:
        return line_of(node) if self.is_main else 0

    def site(self, node: Node, context: Context, text: str = "") -> Site:
        count = bisect.bisect(self.directives, node.start_byte, key=lambda directive: directive[0])
        start, options = self.directives[count - 1] if count else (-1, self._options)
        return Site(self.line(node), options if context.function is None or start >= context.function else None, text)

    def insert(self, position: int, code: str) -> None:
        """Of two at one place, the earlier comes first."""
        self.edits.append((position, position, code))

    def follow(self, start: int, end: int, code: str) -> None:
        """Put a statement after this one. Call it after all edits inside."""
        ends_heredoc = b"<<" in self.source[start:end] and self.source[end : end + 1] == b"\n"
        self.insert(end, f"\n{code}" if ends_heredoc else f"; {code}")

    def replace(self, start: int, end: int, code: str) -> None:
        missing = self.source.count(b"\n", start, end) - code.count("\n")
        self.edits.append((start, end, f"{{ {code};{chr(10) * missing} }}"))
