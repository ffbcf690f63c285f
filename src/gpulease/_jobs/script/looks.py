"""The files that a piece of set-up looks at, as words for bash to expand just before it."""

import re
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan.grammar import Command, Contents, ancestors, literal
from gpulease._jobs.plan.looks import FileAccess

_FILE_TESTS = dict.fromkeys(("-e", "-f", "-s", "-r", "-L", "-h", "-x", "-nt", "-ot"), FileAccess.EXISTS)
_FILE_TESTS["-d"] = FileAccess.IS_FOLDER
_ONLY_READ = frozenset({"cat", "wc", "ls", "stat", "md5sum", "sha1sum", "sha256sum", "paste", "tac"})
_SIGNS_OF_SEARCHING = {  # In a tool's arguments
    **dict.fromkeys(("grep", "egrep", "fgrep", "diff"), r"(^| )-(\w*[rR]|-recursive)"),
    **dict.fromkeys(("du", "tree"), ""),
    "find": r"^(?!.*-maxdepth 1\b)|-(newer|[acm](min|time)|printf|size|empty)",
    "ls": r"(^| )-(\w*[RtSl]|-recursive|-sort)",
}
_SUBSHELLS = ("command_substitution", "process_substitution", "subshell")


def looks_in(contents: Contents, listed: Sequence[Node]) -> Iterator[tuple[FileAccess, bytes]]:
    """Yield each look with its word. `listed` are the words of a `for`. After `cd runs`, `a` becomes `runs/a`."""
    looks = [(look, word, word.text or b"") for look, word in _looked_at(contents, listed)]
    for command in contents.commands:
        if programs.lists_its_folder(command.name, command.arguments):
            looks.append((FileAccess.SEARCHES if _searches(command) else FileAccess.READS, command.node, b"."))
    cds = [each for each in contents.commands if each.name in ("cd", "pushd") and each.words[1:]]
    for look, node, text in looks:
        folders = [each.words[-1].text or b"" for each in cds if _applies(each, node)]
        if folders:
            yield look, b"/".join([*folders, text])
        if not folders or not re.match(rb"[\w.*]", text):  # It may be absolute.
            yield look, text


def _applies(cd: Command, node: Node) -> bool:
    shell = next((each for each in ancestors(cd.node) if each.type in _SUBSHELLS), None)
    return cd.node.end_byte <= node.start_byte and (not shell or node.end_byte <= shell.end_byte)


def _looked_at(contents: Contents, listed: Sequence[Node]) -> Iterator[tuple[FileAccess, Node]]:
    values = (each.node.child_by_field_name("value") for each in contents.assignments)
    in_arrays = (word for value in values if value and value.type == "array" for word in value.named_children)
    expanding = (each for each in contents.commands if each.is_substituted or each.name == "set")
    arguments = (word for each in expanding if each.name not in programs.READERS for word in each.words[1:])
    for word in [*listed, *in_arrays, *arguments]:
        unquoted = re.sub(rb"""\$\{[^}]*\}|\$\(.*\)|"[^"]*"|'[^']*'|[$\\].""", b"", word.text or b"")
        if word.type != "comment" and re.search(rb"[*?]", unquoted):
            yield FileAccess.LISTS, word
    for test in contents.tests:
        yield from _tested(test)
    for redirect in contents.redirects:
        if redirect.children[0].type == "<" and (target := redirect.child_by_field_name("destination")):
            yield FileAccess.READS, target
    for command in contents.commands:
        operands = [word for word in command.words[1:] if not literal(word).startswith("-")]
        if command.name in ("cd", "pushd"):
            yield from ((FileAccess.ENTERS, word) for word in operands)
        elif command.name == "test":
            pairs = zip(command.arguments, command.words[2:], strict=False)
            yield from ((_FILE_TESTS[option], word) for option, word in pairs if option in _FILE_TESTS)
        elif command.name in programs.READERS:
            yield from _read(command, operands)


def _read(command: Command, operands: Sequence[Node]) -> Iterator[tuple[FileAccess, Node]]:
    for word in operands:
        is_pattern = word.type != "raw_string" and b"*" in (word.text or b"")
        is_text = word.type == "raw_string" or (is_pattern and word.type == "string")  # For grep or the like
        if is_text and command.name not in _ONLY_READ:
            continue
        if is_pattern:
            yield FileAccess.READS_MANY, word
        else:
            yield FileAccess.READS if command.name in _ONLY_READ else FileAccess.MAY_READ, word
        if _searches(command) and not (is_pattern and command.name == "ls"):
            yield FileAccess.SEARCHES, word


def _searches(command: Command) -> bool:
    """Return whether what it prints of a folder may change while that folder's own entries stay."""
    pattern = _SIGNS_OF_SEARCHING.get(command.name)
    return pattern is not None and bool(re.search(pattern, " ".join(command.arguments)))


def _tested(test: Node) -> Iterator[tuple[FileAccess, Node]]:
    stack = [test]
    while stack:
        node = stack.pop()
        stack += node.named_children
        look = _FILE_TESTS.get(literal(node)) if node.type == "test_operator" else None
        if look and (word := node.next_named_sibling):
            while word.type == "binary_expression":
                word = word.named_children[0]
            yield look, word
