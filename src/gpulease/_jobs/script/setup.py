"""What must be checked before a piece of set-up runs: the programs that it starts, and the files that it looks at."""

import re
import shlex
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan.grammar import Command, Contents, has_side_effect, literal
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.files import ONE_JOB, Look
from gpulease._jobs.script.sites import Book, Site

_FILE_TESTS = dict.fromkeys(("-e", "-f", "-s", "-r", "-L", "-h", "-x", "-nt", "-ot"), Look.EXISTS) | {
    "-d": Look.IS_FOLDER
}
_ONLY_READ = frozenset({"cat", "wc", "ls", "stat", "md5sum", "sha1sum", "sha256sum", "paste", "tac"})
_RUNS_A_PROGRAM = re.compile(rb"[<>]\(|(\$\((?!\()|`)(?!dirname|basename|pwd|realpath)")
_TIME_OF_DAY = re.compile(r"%[sHMSTNrRX]")


def checks(contents: Contents, line: int, book: Book, listed: Sequence[Node] = ()) -> str:
    """Code to put before it. `listed` are the words of a `for`."""
    code = [_before_command(command, line, book) for command in contents.commands]
    for look, word in _looks(contents, listed):
        text = word.text or b""
        # Evaluating it once more must do no harm, and cost little.
        if not has_side_effect(text) and not _RUNS_A_PROGRAM.search(text):
            site = book.add(Site(line, look=look))
            code.append(f'__gl_look {site} {shlex.quote(as_str(text))} "$@" && :; ')
    reads_clock = any(
        each.name == "date" and (not each.arguments or _TIME_OF_DAY.search(" ".join(each.arguments)))
        for each in contents.commands
    )
    if reads_clock or any(b"SECONDS" in (each.text or b"") for each in contents.expansions):
        code.append(mark("clock", book.add(Site(line))))
    return "".join(code)


def mark(*event: object) -> str:
    """Code that tells the planner, and leaves the status as it was."""
    return f"__gl_mark {' '.join(map(str, event))} && :; "


def quick_mark(*event: object) -> str:
    """Without the cost of a call, but it changes the status. Each part must be one word."""
    words = " ".join(map(str, [len(event), *event]))
    return f"((BASH_SUBSHELL > __gl_level)) || builtin printf '%s\\0' {words} >&$__gl_events; "


def refusal(message: str, line: int, book: Book) -> str:
    """Code that ends the run when it is reached."""
    return f"__gl_ask refuse {book.add(Site(line, text=message))}"


def _before_command(command: Command, line: int, book: Book) -> str:
    name, arguments = command.name, command.arguments
    is_ours = name in ("mkdir", "wait", "eval", "exec") and not command.is_substituted
    if is_ours or command.changes_shell or name == "mktemp" or programs.is_query(name, arguments):
        return ""
    if "hook" in arguments[:2] or (name, *arguments[:1]) == ("eval", "echo"):  # As in "$CONDA_EXE" shell.bash hook
        return ""
    if re.search(r"python[\d.]*\}?$", name, re.IGNORECASE) and arguments[:1] == ["-c"]:
        message = f"This needs what Python prints before any job has run, but jobs come before it. {ONE_JOB}"
        return f"__gl_ask first {book.add(Site(line, text=message))} && :; "
    what = "output" if command.is_substituted else "status"
    code = refusal(f"This needs the {what} of {name}, which is a job and runs only later. {ONE_JOB}", line, book)
    return f"__gl_is_function {name} || {code}; " if is_name(name) else f"{code}; "


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.:-]+", text))


def _looks(contents: Contents, listed: Sequence[Node]) -> Iterator[tuple[Look, Node]]:
    values = (each.node.child_by_field_name("value") for each in contents.assignments)
    in_arrays = (word for value in values if value and value.type == "array" for word in value.named_children)
    for word in [*listed, *in_arrays]:
        unquoted = re.sub(rb"""\$\{[^}]*\}|\$\(.*\)|"[^"]*"|'[^']*'|\$.""", b"", word.text or b"")
        if word.type != "comment" and re.search(rb"[*?]", unquoted):
            yield Look.LISTS, word
    for test in contents.tests:
        yield from _tested(test)
    for redirect in contents.redirects:
        if redirect.children[0].type == "<" and (target := redirect.child_by_field_name("destination")):
            yield Look.READS, target
    for command in contents.commands:
        operands = [word for word in command.words[1:] if not literal(word).startswith("-")]
        if command.name in ("cd", "pushd") and not command.is_substituted:
            yield from ((Look.ENTERS, word) for word in operands)
        elif command.name == "test":
            pairs = zip(command.arguments, command.words[2:], strict=False)
            yield from ((_FILE_TESTS[option], word) for option, word in pairs if option in _FILE_TESTS)
        elif command.name in programs.READERS:
            for word in operands:
                is_pattern = word.type != "raw_string" and b"*" in (word.text or b"")
                if command.name in _ONLY_READ:
                    yield Look.LISTS if is_pattern else Look.READS, word
                elif is_pattern and word.type != "string":  # In quotes, it is for grep or the like.
                    yield Look.LISTS, word
                elif not is_pattern and word.type != "raw_string":
                    yield Look.MAY_READ, word


def _tested(test: Node) -> Iterator[tuple[Look, Node]]:
    stack = [test]
    while stack:
        node = stack.pop()
        stack += node.named_children
        look = _FILE_TESTS.get(literal(node)) if node.type == "test_operator" else None
        if look and (word := node.next_named_sibling):
            while word.type == "binary_expression":
                word = word.named_children[0]
            yield look, word
