"""Parsing shell text with tree-sitter, whose grammar misreads a few things that bash takes.

Those are replaced by text of the same length that it reads as bash reads the original.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

BEFORE_HEREDOC_BODY = re.compile(rb"(<<-?[ \t]*['\"\\]?\w+[^\n]*?(?<![&>]))&(?=[ \t]*\n)")

_BASH = Language(tree_sitter_bash.language())
_parser = Parser(_BASH)
_VARIABLE = re.compile(rb"""\$([A-Za-z_]\w*|[-\d@*#?!$])([^\s$`'"\\;&|<>()]?)""")
_STUMBLING_BLOCKS: list[tuple[re.Pattern[bytes], Callable[[re.Match[bytes]], bytes]]] = [
    # Only where an expansion ends matters: ${a[@]:$i:2}, ${m[$a,$b]}
    (
        re.compile(rb"\$\{([#!]?\w+[:\[](?:[^{}()`'\"\n]|\$\{\w+\}|\$\(\([^()]*\)\))*)\}"),
        lambda found: b"${%s}" % (b"x" * len(found[1])),
    ),
    (re.compile(rb"(?<=\s)\\[()](?=\s)"), lambda _: b"  "),  # [ a -a \( b -o c \) ]
    (re.compile(rb"(?<![$;&|\n])[!@+?*]\([^()\s]*\)"), lambda found: b"x" * len(found[0])),  # !(a|b)
    (re.compile(rb"(?<=[\d\s])<>"), lambda _: b"< "),
    (re.compile(rb"(?<!<)(<<-?[ \t]*['\"\\]?\w+[^\n;#]*); (?=[^\n;]*\w[^\n;]*\n)"), lambda found: found[1] + b"&&"),
]


def parse(source: bytes) -> Node:
    """Read the text of its nodes from `source`: a few bytes that the grammar stumbles over were replaced."""
    root = _parser.parse(source).root_node
    if root.has_error or b"\n\\\n" in source:
        source = BEFORE_HEREDOC_BODY.sub(rb"\1 ", source).replace(b"10#$", b"10+$").replace(b"\n\\\n", b"\n \n")
        source = re.sub(rb"""(<<-?[ \t]*['"]?\w+['"]? +)2>&1(?= *\|)""", rb"\1    ", source)
        source = re.sub(rb"`#[^`\n]*`", lambda comment: b"`%s`" % b":".ljust(len(comment[0]) - 2), source)
        root = _parser.parse(source).root_node
    text = _simplified(source) if root.has_error else source
    return _with_whole_words(root, text, source) if text != source or re.search(rb"[$`\\]", source) else root


def _simplified(source: bytes) -> bytes:
    for pattern, replacement in _STUMBLING_BLOCKS:
        source = pattern.sub(replacement, source)
    return source


def captures(query: str, root: Node) -> dict[str, list[Node]]:
    """For a long script this is far quicker than a walk."""
    return QueryCursor(_compiled(query)).captures(root)


@cache
def _compiled(query: str) -> Query:
    return Query(_BASH, query)


def _with_whole_words(root: Node, simplified: bytes, source: bytes) -> Node:
    """With no error, the grammar cuts `d=$a/$b/$c` into the assignment `d=$a/$` and the command `b/$c`."""
    text = bytearray(re.sub(rb"(?<=\S)\\.", lambda escape: b"::" if escape[0] == rb"\ " else escape[0], simplified))
    if text != source:
        root = _parser.parse(text).root_node
    mended: set[int] = set()
    while mends := [(at, new) for at, new in _mends(root, bytes(text)) if at not in mended]:
        for at, new in mends:
            text[at : at + len(new)] = new
            mended.add(at)
        root = _parser.parse(text).root_node
    if cut := _cut_assignments(root):  # Better an error than a value that is lost
        text[cut[0].start_byte] = ord(")")
        root = _parser.parse(text).root_node
    text[:] = source  # The tree reads its nodes' text from here.
    return root


def _mends(root: Node, text: bytes) -> Iterator[tuple[int, bytes]]:
    for dollar in captures('(concatenation "$" @dollar)', root).get("dollar", ()):
        if variable := _VARIABLE.match(text, dollar.start_byte):
            yield dollar.start_byte, b"$" + b"x" * len(variable[1]) + b":" * len(variable[2])
    for rest in _cut_assignments(root):
        start = rest.start_byte
        before = root.descendant_for_byte_range(start - 1, start)
        if text[start] == ord("`") and before and before.type in ("word", "number"):  # It gives up its last byte.
            yield start - 1, b"$("
            yield text.index(b"`", start + 1), b")"


def _cut_assignments(root: Node) -> list[Node]:
    """What follows each with no space between."""
    prefixes = captures("(command (variable_assignment) @prefix)", root).get("prefix", ())
    return [
        rest for each in prefixes if (rest := each.next_sibling) and rest.start_byte == each.end_byte and _is_word(rest)
    ]


def _is_word(node: Node) -> bool:
    return node.end_byte > node.start_byte and not node.type.endswith("redirect")
