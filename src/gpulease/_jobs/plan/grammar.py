"""Parsing shell text with tree-sitter, and listing what a piece of it holds.

The grammar misreads a few things that bash takes. They are replaced by text of the same length that it reads rightly.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from gpulease._host.calls import programs
from gpulease._host.child.shell import find_shell
from gpulease._jobs.plan.text import as_str

Edit = tuple[int, int, str]  # The start and the end of some bytes, and the text that replaces them

LOOPS = frozenset({"for_statement", "c_style_for_statement", "while_statement"})
EXPANSIONS = frozenset({"simple_expansion", "expansion", "arithmetic_expansion"})
SUBSTITUTIONS = frozenset({"command_substitution", "process_substitution"})
REDIRECTS = frozenset({"file_redirect", "heredoc_redirect", "herestring_redirect"})
NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
BEFORE_HEREDOC_BODY = re.compile(rb"(<<-?[ \t]*['\"\\]?\w+[^\n]*?(?<![&>]))&(?=[ \t]*\n)")

_NOT_WORDS = REDIRECTS | {"variable_assignment", "comment"}
_OPERATOR = re.compile(rb"\+\+|--|(?<![=!<>])=(?!=)")
_BASH = Language(tree_sitter_bash.language())
_parser = Parser(_BASH)
_compiled = cache(partial(Query, _BASH))
_VARIABLE = re.compile(rb"""\$([A-Za-z_]\w*|[-\d@*#?!$])([^\s$`'"\\;&|<>()]?)""")
_MISREAD: list[tuple[re.Pattern[bytes], Callable[[re.Match[bytes]], bytes]]] = [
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
    """Return the root. Read its nodes' text from `source`: a few bytes that the grammar misreads were replaced."""
    root = _parser.parse(source).root_node
    if root.has_error or b"\n\\\n" in source:
        source = BEFORE_HEREDOC_BODY.sub(rb"\1 ", source).replace(b"10#$", b"10+$").replace(b"\n\\\n", b"\n \n")
        source = re.sub(rb"""(<<-?[ \t]*['"]?\w+['"]? +)2>&1(?= *\|)""", rb"\1    ", source)
        source = re.sub(rb"`#[^`\n]*`", lambda comment: b"`%s`" % b":".ljust(len(comment[0]) - 2), source)
        root = _parser.parse(source).root_node
    text = source
    if root.has_error:
        for pattern, replacement in _MISREAD:
            text = pattern.sub(replacement, text)
    return _with_whole_words(root, text, source) if text != source or re.search(rb"[$`\\]", source) else root


def captures(query: str, root: Node) -> dict[str, list[Node]]:
    """Run a query, which for a long script is far quicker than a walk."""
    return QueryCursor(_compiled(query)).captures(root)


def _with_whole_words(root: Node, simplified: bytes, source: bytes) -> Node:
    """Mend words that the grammar cuts with no error: `d=$a/$b/$c` into the assignment `d=$a/$` and command `b/$c`."""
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
    """Return the words that follow an assignment with no space between."""
    prefixes = captures("(command (variable_assignment) @prefix)", root).get("prefix", ())
    pairs = ((each.end_byte, each.next_sibling) for each in prefixes)
    adjacent = (rest for end, rest in pairs if rest and end == rest.start_byte < rest.end_byte)
    return [rest for rest in adjacent if not rest.type.endswith("redirect")]


def syntax_error(source: bytes) -> tuple[int, str] | None:
    """Return the line and the words of bash's own complaint, if it has one."""
    with tempfile.TemporaryFile() as file:  # From a pipe, bash would read one byte at a time.
        file.write(source)
        file.seek(0)
        done = subprocess.run([find_shell(), "-O", "extglob", "-n"], stdin=file, capture_output=True)
    complaint = re.search(r"line (\d+): (.*)", done.stderr.decode(errors="replace"))
    return (int(complaint[1]), complaint[2]) if complaint else None


def line_number(node: Node) -> int:
    return node.start_point[0] + 1


def statements(parent: Node) -> Iterator[tuple[Node, Node | None]]:
    """Yield each statement with the `&` that follows it, if one does."""
    children = parent.children
    for child, following in zip(children, [*children[1:], None], strict=False):
        if child.is_named and child.type != "comment":
            yield child, following if following is not None and following.type == "&" else None


def ancestors(node: Node) -> Iterator[Node]:
    while parent := node.parent:
        yield parent
        node = parent


def lies_in(node: Node, outer: Iterable[Node]) -> bool:
    return any(each.start_byte < node.start_byte < each.end_byte for each in outer)


def literal(word: Node) -> str:
    """Return a word's text without quotes. That is good for names and options, not for values."""
    return as_str(word.text).replace('"', "").replace("'", "").lstrip("\\")


def splice(source: bytes, span: range, edits: Sequence[Edit]) -> bytes:
    """Apply edits to a span. Of those at one place, the earlier comes first. One inside another is dropped."""
    parts = []
    position = span.start
    for start, end, text in sorted(edits, key=lambda edit: (edit[0], edit[1] > edit[0])):
        if start >= position:
            parts += [source[position:start], text.encode(errors="surrogateescape")]
            position = end
    return b"".join([*parts, source[position : span.stop]])


def is_arithmetic(node: Node) -> bool:
    return node.type == "compound_statement" and node.children[0].type == "(("


def has_side_effect(expansion: bytes) -> bool:
    """Return whether an expansion assigns, as `$((i++))` and `${x:=1}` do."""
    arithmetic = re.findall(rb"\(\(.*\)\)|\[.*\]", expansion, re.DOTALL)
    return bool(re.search(rb"\$\{\w+:?=", expansion)) or any(map(_OPERATOR.search, arithmetic))


class Command(NamedTuple):
    node: Node
    name: str  # Without its folder. It has a `$` if only bash can tell.
    words: list[Node]  # From its name on
    is_contained: bool  # In a subshell, a pipeline or a substitution, from which no change gets out
    is_substituted: bool
    changes_shell: bool

    @property
    def arguments(self) -> list[str]:
        return [literal(word) for word in self.words[1:]]

    @property
    def is_work(self) -> bool:
        return programs.is_work(self.name, self.arguments)

    @property
    def is_query(self) -> bool:
        return programs.is_query(self.name, self.arguments)

    @property
    def leading_names(self) -> set[str]:
        """The names that its arguments start with, as in `export A=1 B`."""
        return set(map(leading_name, self.arguments)) - {""}


def leading_name(text: str) -> str:
    match = NAME.match(text)
    return match[0] if match else ""


def command_of(node: Node, *, is_contained: bool = False, is_substituted: bool = False) -> Command:
    if node.type != "command":  # The grammar has nodes of their own for export, unset and their like.
        return Command(node, node.children[0].type, node.children, is_contained, is_substituted, True)
    words = [each for each in node.named_children if each.type not in _NOT_WORDS]
    name, place = programs.name_among(map(literal, words))
    words = words[place:]
    changes = programs.changes_shell(name, map(literal, words[1:])) or (name == "exec" and len(words) == 1)
    return Command(node, name, words, is_contained, is_substituted, changes)


class Assignment(NamedTuple):
    node: Node
    name: str
    lasts: bool  # Not in a subshell, and not just for one command


@dataclass(slots=True)
class Contents:
    commands: list[Command] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    expansions: list[Node] = field(default_factory=list)  # The outermost
    redirects: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)  # Heredocs and herestrings
    tests: list[Node] = field(default_factory=list)
    loops: list[Node] = field(default_factory=list)
    backgrounds: list[Node] = field(default_factory=list)  # Each `&`
    functions: list[Node] = field(default_factory=list)
    comments: list[Node] = field(default_factory=list)

    @property
    def changes(self) -> list[Command]:
        """The commands that change the shell for what follows."""
        return [each for each in self.commands if not each.is_contained and each.changes_shell]

    @property
    def lasting_names(self) -> set[str]:
        """The variables that it assigns for what follows."""
        return {each.name for each in self.assignments if each.lasts}

    @property
    def counters(self) -> set[str]:
        """The variables of its `for` loops."""
        return {as_str(name.text) for loop in self.loops if (name := loop.child_by_field_name("variable"))}

    def targets(self) -> Iterator[tuple[Node, bool]]:
        """Yield the files that it is redirected to, and whether it appends to each."""
        for redirect in self.redirects:
            operator = next(each.type for each in redirect.children if not each.is_named)
            target = redirect.child_by_field_name("destination")
            if ">" not in operator or not target or target.type == "process_substitution":
                continue
            is_descriptor = operator == ">&" and re.fullmatch(r"\d+|-", literal(target))
            if not is_descriptor and not literal(target).startswith("/dev/"):
                yield target, ">>" in operator

    def uses_earlier(self, expansion: Node) -> bool:
        """Return whether `$?` or `$!` there is about something before this piece."""
        if expansion.text and expansion.text.strip(b" ${}") == b"!":
            return not self.backgrounds
        ran = (each.node for each in self.commands if not each.is_substituted)
        return all(node.end_byte > expansion.start_byte for node in ran)


def contents_of(nodes: Iterable[Node], *, contained: bool = False, into: Contents | None = None) -> Contents:
    found = into or Contents()
    stack = [(node, contained, False, False) for node in reversed(list(nodes))]
    while stack:
        node, contained, substituted, expanded = stack.pop()
        kind = node.type
        if kind in ("command", "declaration_command", "unset_command"):
            found.commands.append(command_of(node, is_contained=contained, is_substituted=substituted))
        elif kind in EXPANSIONS:
            if not expanded:
                found.expansions.append(node)
            expanded = True
        elif kind == "variable_assignment":
            is_prefix = node.parent is not None and node.parent.type == "command"
            found.assignments.append(Assignment(node, _first_name(node), not contained and not is_prefix))
        elif kind in SUBSTITUTIONS:
            contained = substituted = True
        elif kind in ("subshell", "pipeline"):
            contained = True
        elif kind == "file_redirect":
            found.redirects.append(node)
        elif kind in ("heredoc_body", "herestring_redirect"):
            found.inputs.append(node)
        elif kind == "test_command":
            found.tests.append(node)
        elif kind in LOOPS:
            found.loops.append(node)
        elif kind == "function_definition":
            found.functions.append(node)
        elif is_arithmetic(node) and _OPERATOR.search(node.text or b""):
            found.assignments.append(Assignment(node, _first_name(node), not contained))
        for child in reversed(node.children):
            if child.child_count or child.type == "heredoc_body":
                stack.append((child, contained, substituted, expanded))
            elif child.type == "&" and kind != "binary_expression":
                found.backgrounds.append(child)
            elif child.type == "comment":
                found.comments.append(child)
    return found


def _first_name(node: Node) -> str:
    match = NAME.search(as_str(node.text))
    return match[0] if match else ""


class Operand(NamedTuple):
    """What stands between `&&` and `||`: a pipeline, which often has just one stage."""

    joint: str  # The operator before it
    start: int
    stages: list[list[Node]]  # Each is a command or a compound, and its redirections.

    @property
    def end(self) -> int:
        return self.stages[-1][-1].end_byte

    @property
    def head(self) -> Node:
        return self.stages[-1][0]

    def contents(self) -> Contents:
        return contents_of_operands([self])


def operands_of(statement: Node) -> list[Operand]:
    """Split a statement at && and ||. The tree is flattened, since it hangs a redirection on all before it."""
    operands = [Operand("", statement.start_byte, [[]])]
    stack = [statement]
    while stack:
        node = stack.pop()
        if node.type in ("list", "pipeline", "redirected_statement", "negated_command"):
            stack += reversed(node.children)
        elif node.type in ("&&", "||"):
            following = next(each for each in reversed(stack) if each.type != "comment")
            operands.append(Operand(node.type, following.start_byte, [[]]))
        elif node.type in ("|", "|&"):
            operands[-1].stages.append([])
        elif node.type not in ("comment", "!"):
            operands[-1].stages[-1].append(node)
    return operands


def contents_of_operands(operands: Iterable[Operand]) -> Contents:
    found = Contents()
    for operand in operands:
        for stage in operand.stages:
            contents_of(stage, contained=len(operand.stages) > 1, into=found)
    return found


def status_behind_tee(last: Operand, contents: Contents) -> str:
    """Return code to put after a job that ends in `| tee`, which would pass a crash off as a success."""
    final = next((each for each in reversed(contents.commands) if not each.is_substituted), None)
    if not final or final.name != "tee" or not final.is_contained:
        return ""
    stages = (contents_of(stage).commands for stage in last.stages)
    works = [any(each.is_work for each in stage) for stage in stages]
    place = max((number for number, is_work in enumerate(works) if is_work), default=None)
    return "" if place is None else f"\nexit ${{BASH:+$(($? ? $? : PIPESTATUS[{place}]))}}"


def ending_of_text(text: str) -> str:
    root = parse(os.fsencode(text))
    return ending_of_line(root, contents_of([root]))


def ending_of_line(root: Node, contents: Contents) -> str:
    """Return `status_behind_tee` for a job that is all of the parsed text."""
    if root.has_error or not contents.commands or b"tee" not in (root.text or b""):
        return ""
    last, _ = list(statements(root))[-1]
    return status_behind_tee(operands_of(last)[-1], contents)
