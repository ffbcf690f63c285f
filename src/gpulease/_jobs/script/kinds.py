"""Which statements of a script are set-up, and which are jobs."""

from __future__ import annotations

from enum import Enum, auto

from gpulease._host.calls import programs
from gpulease._jobs.plan.grammar import (
    LOOPS,
    Contents,
    Operand,
    command_of,
    contents_of,
    contents_of_operands,
    is_arithmetic,
)
from gpulease._jobs.script import leaks
from gpulease._jobs.script.sites import Book

_COMPOUNDS = LOOPS | {"if_statement", "case_statement", "compound_statement"}
CLAUSES = frozenset({"elif_clause", "else_clause", "case_item", "do_group"})
_NEVER_JOBS = frozenset({"variable_assignment", "variable_assignments", "test_command", "function_definition"})
COMMANDS = frozenset({"command", "declaration_command", "unset_command"})
_CHAINS = frozenset({"list", "pipeline", "redirected_statement", "negated_command", "subshell"})
STATEMENTS = _COMPOUNDS | _NEVER_JOBS | COMMANDS | _CHAINS
_RARELY_FAIL = frozenset({"cd", "pushd", "mkdir", "export", "source", ".", "conda", "module", "echo", "printf"})


class Kind(Enum):
    SET_UP = auto()
    COMPOUND = auto()  # Its parts are looked at in turn.
    QUERY = auto()  # Set-up where its answer is needed, and a job otherwise
    JOB = auto()


def kind_of(book: Book, operand: Operand, *, is_last: bool) -> Kind:
    head, *redirects = operand.stages[-1]
    is_alone, outer = len(operand.stages) == 1, contents_of(redirects)
    is_redirected = any(outer.targets()) or any(b">(" in (each.text or b"") for each in redirects)
    if is_alone and (head.type in _NEVER_JOBS or is_arithmetic(head)):
        return Kind.SET_UP
    if head.type in _COMPOUNDS and (is_alone or head.type in LOOPS):
        is_fed = head.type not in LOOPS and any((each.text or b"").startswith(b"<") for each in redirects)
        is_whole = is_redirected or is_fed or not (is_last or only_queries(book, contents_of([head])))
        return Kind.JOB if is_whole else Kind.COMPOUND
    if is_alone and head.type in COMMANDS:
        command = command_of(head)
        if command.name in book.functions:
            return Kind.JOB if is_last or is_redirected or not only_queries(book, contents_of([head])) else Kind.SET_UP
        if command.changes_shell or command.name in ("mkdir", "wait"):
            return Kind.SET_UP
        if command.name == "eval" or command.name in programs.NEUTRAL:
            is_lone_false = command.name == "false" and is_last and not operand.joint
            return Kind.JOB if is_redirected or is_lone_false else Kind.SET_UP
    is_query = not is_last and only_queries(book, contents_of_operands([operand]), strictly=True)
    return Kind.QUERY if is_query else Kind.JOB


def only_queries(book: Book, contents: Contents, *, strictly: bool = False) -> bool:
    """Whether it could run as set-up, with the functions that it calls."""
    called = leaks.functions_named((each.name for each in contents.commands), book.functions)
    parts = [contents, *(each.contents for each in called.values())]
    return not any(any(part.targets()) for part in parts) and all(
        each.name in book.functions
        or programs.is_query(each.name, each.arguments)
        or each.changes_shell
        or (not strictly and each.name in ("mkdir", "wait"))
        for part in parts
        for each in part.commands
    )


def rarely_fails(operand: Operand, job: Operand) -> bool:
    is_assignment = operand.head.type.startswith("variable_assignment")
    is_known = is_assignment or (operand.head.type in COMMANDS and command_of(operand.head).name in _RARELY_FAIL)
    return is_known and job.joint == "&&" and operand.joint != "||"
