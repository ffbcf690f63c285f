"""Rewriting shell text so that what it reads and runs comes from the job's snapshot. Lines keep their numbers."""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterator

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._host.child.site.gpulease_snapshot import HELPER_VARIABLE
from gpulease._jobs.code.snapshot import functions_in
from gpulease._jobs.plan.grammar import Edit, ancestors, captures, parse, splice

_HELPER = f'"${HELPER_VARIABLE}"'
_PATH = re.compile(r"""/[\w.+-]+["']?$""")
_WORDS = ("word", "string", "raw_string", "concatenation", "simple_expansion", "expansion")
_QUERY = "(command) @command (file_redirect) @redirection (unary_expression (test_operator)) @test"


class Redirector:
    def __init__(self, names: Collection[str], functions: Collection[str]) -> None:
        """`names` are those of the snapshot's files, without their folders."""
        self._names = names
        self.functions = set(functions)
        self._source = b""

    def rewrite(self, text: str) -> str:
        self.functions |= functions_in(text)
        self._source = os.fsencode(text)
        found = captures(_QUERY, parse(self._source))
        edits = [edit for node in filter(_is_sure, found.get("command", ())) for edit in self._for_command(node)]
        for node in filter(_is_sure, found.get("redirection", ())):
            if any(child.type == "<" for child in node.children):
                edits += self._for_path("path", node.children_by_field_name("destination")[:1])
        for node in filter(_is_sure, found.get("test", ())):
            edits += self._for_test(node.children)
        return os.fsdecode(splice(self._source, range(len(self._source)), edits))

    def rewrite_file(self, text: str, given: str) -> str:
        """Rewrite a script for being sourced from a copy. It still takes itself for the file that it was `given` as."""
        text = self.rewrite(text)
        if "BASH_SOURCE" not in text:
            return text
        name = f"__gl_source_{os.fsencode(given).hex()}"
        assignment = f'{name}=({shlex.quote(given)} "${{BASH_SOURCE[@]:1}}")'
        text = re.sub(r"(\$\{?#?)BASH_SOURCE\b", rf"\g<1>{name}", text)
        return f'[ -z "${{BASH_VERSION-}}" ] || eval {shlex.quote(assignment)}; {text}'

    def _text(self, node: Node) -> str:
        return os.fsdecode(self._source[node.start_byte : node.end_byte])

    def _for_command(self, node: Node) -> Iterator[Edit]:
        words = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        while words and self._text(words[0]) in ("exec", "time", "builtin", "command", "-p"):
            del words[0]
        if not words:
            return
        first, *rest = words
        name = self._text(first)
        if name in ("source", "."):
            yield from self._for_path("source", rest[:1])
        elif name == "test":
            yield from self._for_test(rest)
        elif name == "eval" and rest:
            yield rest[0].start_byte, rest[0].start_byte, '"$(printf "%s " '
            yield rest[-1].end_byte, rest[-1].end_byte, f' | {_HELPER} text)"'
        elif self._is_program(name) and (_may_read_unnamed(name) or any(map(self._may_be_ours, words))):
            yield first.start_byte, first.start_byte, f"{_HELPER} run "

    def _is_program(self, name: str) -> bool:
        if name in programs.NEED_NO_SNAPSHOT or name in self.functions or f"BASH_FUNC_{name}%%" in os.environ:
            return False
        return bool(_PATH.search(name) or programs.is_interpreter(name) or shutil.which(name))

    def _for_test(self, words: list[Node]) -> Iterator[Edit]:
        if len(words) == 2 and self._text(words[0]) in ("-e", "-f", "-r", "-s", "-x") and words[1].type in _WORDS:
            yield from self._for_path("path", words[1:])

    def _for_path(self, action: str, words: list[Node]) -> Iterator[Edit]:
        for word in words:
            if word.type != "process_substitution" and self._may_be_ours(word):
                yield word.start_byte, word.start_byte, f'"$({_HELPER} {action} '
                yield word.end_byte, word.end_byte, ')"'

    def _may_be_ours(self, word: Node) -> bool:
        text = self._text(word)
        parts = re.split(r"""[/=,@"']""", text)
        return bool(re.search(r"[$`*?\\]", text)) or any(part in self._names for part in parts)


def _may_read_unnamed(program: str) -> bool:
    return program == "cp" or programs.is_interpreter(program)


def _is_sure(node: Node) -> bool:
    """Return False within what the grammar could not read, where a command may be mere text."""
    return not any(each.is_error for each in ancestors(node))
