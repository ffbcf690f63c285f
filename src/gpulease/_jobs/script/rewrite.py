"""Rewriting a script so that its jobs are recorded, and all else runs."""

from __future__ import annotations

import re
import shlex

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan.grammar import (
    LOOPS,
    NAME,
    Command,
    Contents,
    Operand,
    command_of,
    contents_of_operands,
    line_of,
    literal,
    operands_of,
    statements,
)
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script import leaks, setup
from gpulease._jobs.script.draft import Context, Draft
from gpulease._jobs.script.files import ONE_JOB
from gpulease._jobs.script.kinds import CLAUSES, COMMANDS, STATEMENTS, Kind, kind_of, rarely_fails
from gpulease._jobs.script.recording import DEEPER, in_background, record_job
from gpulease._jobs.script.setup import mark, quick_mark, refusal
from gpulease._jobs.script.sites import Function
from gpulease._model.errors import InputError

_FAILED_CD = "This cd fails, so its job would not run. In a script, a cd lasts: put it and its job in ( )."
_OR_EXIT = "To stop when it fails, write 'job || exit 1'."
_NO_TRAP = "this trap is left out. gpulease stops the jobs itself, and reports failures."
_ONE_EXPORT = re.compile(r"""export ([A-Za-z_]\w*)=([\w${}/.:,+-]|"[^"]*"|'[^']*')*""", re.ASCII)
_STATUS = re.compile(rb"\s*\$\{?(\?|PIPESTATUS)")


def rewrite(draft: Draft) -> bytes:
    _Rewriter(draft).body(draft.root, Context(None if draft.is_main else 0))
    return draft.finished()


class _Rewriter:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._book = draft, draft.book
        self._status_is_a_jobs = False
        self._jobs_so_far = 0

    def body(self, parent: Node, context: Context) -> None:
        test_ends = 0
        if parent.type in ("if_statement", "elif_clause", "while_statement"):
            test_ends = next(each.start_byte for each in parent.children if each.type in ("then", "do_group"))
        if parent.type in ("if_statement", "case_statement"):
            context = context._replace(is_conditional=True)
        for node, ampersand in statements(parent):
            if node.type in CLAUSES:
                self.body(node, context)
            elif node.type in STATEMENTS:
                is_test = context.is_test or node.start_byte < test_ends
                self._statement(node, ampersand, context._replace(is_test=is_test))

    def _statement(self, node: Node, ampersand: Node | None, context: Context) -> None:
        draft, edits = self._draft, len(self._draft.edits)
        try:
            self._chain(node, ampersand, context)
        except InputError as error:  # Only if it is reached
            del draft.edits[edits:]
            where = "" if draft.is_main else f"In {draft.name}, line {line_of(node)}: "
            draft.replace(node.start_byte, node.end_byte, refusal(f"{where}{error}", draft.line(node), self._book))
        if ampersand:
            draft.edits.append((ampersand.start_byte, ampersand.end_byte, "; "))

    def _chain(self, node: Node, ampersand: Node | None, context: Context) -> None:
        """Up to its first job, a chain of && and || is set-up. The rest is one job."""
        draft, operands = self._draft, operands_of(node)
        kinds = [kind_of(self._book, each, is_last=each is operands[-1] and not context.is_test) for each in operands]
        first = kinds.index(Kind.JOB) if Kind.JOB in kinds else len(operands)
        job = operands[first:]
        is_sure = not job or all(rarely_fails(each, job[0]) for each in operands[:first])
        if not is_sure and len({each.joint for each in job}) > 1:
            first, job, is_sure = 0, operands, True  # As in `test && job || other`, where both need the test's status
        is_background = bool(ampersand or draft.ampersand_before_heredoc(operands[-1]))
        closing = ""
        if is_background and first:
            opening, closing = in_background(self._book.add(draft.site(node, context)), "", self._book)
            draft.insert(node.start_byte, opening)
        for number in range(first):
            within = context._replace(is_conditional=context.is_conditional or number > 0)
            must_succeed = bool(job) and operands[number + 1].joint == "&&"
            self._set_up(operands[number], kinds[number], within, must_succeed=must_succeed)
        if job:
            within = context._replace(is_conditional=context.is_conditional or not is_sure)
            self._job(job, within, is_background=is_background and not first)
        if closing:
            draft.follow(node.start_byte, node.end_byte, closing)

    def _set_up(self, operand: Operand, kind: Kind, context: Context, *, must_succeed: bool = False) -> None:
        draft, head, start = self._draft, operand.head, operand.stages[0][0].start_byte
        if kind is Kind.COMPOUND:
            self._compound(operand, context)
            return
        if head.type == "function_definition":
            self._define(head, context)
            return
        contents = contents_of_operands([operand])
        command = command_of(head) if head.type in COMMANDS and len(operand.stages) == 1 else None
        name = command.name if command else ""
        if name in programs.SPEAKERS and kind is Kind.QUERY:
            self._job([operand], context._replace(is_test=False), is_background=False)
            return
        if name not in ("exit", "return"):
            self._check_status(contents)
        self._status_is_a_jobs = False
        draft.insert(start, "{ " + setup.checks(contents, draft.line(head), self._book))
        closing = self._special(command, contents, context) if command else ""
        if command and not command.changes_shell and name not in ("mkdir", "wait", "eval", *programs.NEUTRAL):
            draft.insert(start, "__gl_level=-1 ")  # If it is a function, its answer is needed now.
        if must_succeed and name in ("cd", "pushd"):
            draft.insert(operand.end, f" || {refusal(_FAILED_CD, draft.line(head), self._book)}")
        draft.follow(start, operand.end, closing + "}")

    def _special(self, command: Command, contents: Contents, context: Context) -> str:
        """Set-up that cannot just run. Returns the code to put after it."""
        draft, name, words, start = self._draft, command.name, command.words, command.node.start_byte

        def site(text: str = "") -> int:
            return self._book.add(draft.site(command.node, context, text))

        def rename(code: str) -> None:
            draft.edits.append((words[0].start_byte, words[0].end_byte, code))

        is_outermost = draft.is_main and command.node.parent == draft.root
        leaks.check_set_up(command, contents, self._book)
        if name == "mkdir":
            rename(f"__gl_mkdir {site()}")
        elif name == "ulimit":
            draft.insert(start, "__gl_state=; ")
            rename("__gl_ulimit")
        elif name == "wait":
            rename(mark("wait", site("-n" if "-n" in command.arguments else "")) + ":")
        elif name == "disown":
            rename(":")
        elif name == "trap":
            rename(mark("note", site(_NO_TRAP)) + ":")
        elif name == "exit":
            draft.insert(start, mark("exit", site()))
        elif name == "eval" or (name in ("source", ".") and words[1:] and words[1].type != "process_substitution"):
            number, last = site(), words[-1 if name == "eval" else 1]
            draft.insert(start, mark("enter", number))
            rename(f'__gl_ask {"eval" if name == "eval" else "source"} {number} "$PWD"')
            draft.insert(last.end_byte, f' && :; {name} "$__gl_code"')
            self._status_is_a_jobs = name == "eval"
            return mark("leave", number)
        elif leaks.hides_its_changes(command):
            draft.insert(start, "__gl_state=; ")
        elif is_outermost and (found := _ONE_EXPORT.fullmatch(as_str(command.node.text))):
            self._book.exported_once.add(found[1])
            return mark("exported", found[1], f'"${found[1]}"')
        return ""

    def _check_status(self, contents: Contents) -> None:
        uses = (each for each in contents.expansions if _STATUS.match(each.text or b""))
        if self._status_is_a_jobs and any(map(contents.uses_earlier, uses)):
            raise InputError(f"This needs the status of a job, which runs only later. {_OR_EXIT} {ONE_JOB}")

    def _define(self, node: Node, context: Context) -> None:
        draft, name, body = self._draft, literal(node.named_children[0]), node.child_by_field_name("body")
        site = draft.site(node, context, name)
        site.function = Function.of(node, draft.source)
        draft.insert(node.start_byte, "{ ")
        self._status_is_a_jobs = False
        if body and body.type == "compound_statement" and not node.child_by_field_name("redirect"):
            self.body(body, Context(node.start_byte))
            kind = 1
        else:
            kind = 2  # It runs only as a whole.
        draft.directives = [each for each in draft.directives if not node.start_byte < each[0] < node.end_byte]
        self._status_is_a_jobs = False
        code = f"__gl_functions[{shlex.quote('x' + name)}]={kind}; __gl_tell function {self._book.add(site)}"
        draft.follow(node.start_byte, node.end_byte, f"{code}; __gl_state=; }}")  # `set -a` exports it.

    def _compound(self, operand: Operand, context: Context) -> None:
        draft, (head, *redirects) = self._draft, operand.stages[-1]
        start, body = operand.stages[0][0].start_byte, head.child_by_field_name("body")
        is_for = head.type in ("for_statement", "c_style_for_statement")
        listed = head.children_by_field_name("value")
        header = [each for each in head.named_children if each != body] if is_for else listed
        contents = contents_of_operands([operand._replace(stages=[*operand.stages[:-1], [*header, *redirects]])])
        self._check_status(contents)
        draft.insert(start, "{ " + setup.checks(contents, draft.line(head), self._book, listed if is_for else []))
        jobs_before, closing = self._jobs_so_far, ""
        if head.type in LOOPS and body:
            closing = self._loop(operand, body, context)
        else:
            if head.type == "compound_statement":
                site = self._book.add(draft.site(head, context))
                draft.insert(start, mark("call", site))
                closing = mark("leave", site)
            self.body(head, context)
        self._status_is_a_jobs |= self._jobs_so_far > jobs_before
        draft.follow(start, operand.end, closing + "}")

    def _loop(self, operand: Operand, body: Node, context: Context) -> str:
        """Returns the code to put after it."""
        draft, head = self._draft, operand.head
        leaks.check_loop(head)
        counter = head.child_by_field_name("variable") or head.child_by_field_name("initializer")
        name = match[0] if counter and (match := NAME.match(as_str(counter.text))) else ""
        site = self._book.add(draft.site(head, context, name))
        opening = f"{{ {DEEPER}" if len(operand.stages) > 1 else "{ "
        draft.insert(head.start_byte, opening + mark("for" if head.type == "for_statement" else "while", site))
        tell = mark if self._book.uses_status else quick_mark
        draft.insert(body.children[0].end_byte, " " + tell("pass", site, f'"${{{name}-}}"' if name else '""'))
        self.body(head if head.type == "while_statement" else body, context)
        return mark("leave", site) + "}; "

    def _job(self, operands: list[Operand], context: Context, *, is_background: bool) -> None:
        if context.is_test:  # It is refused if it is reached, unless it turns out to be a function.
            self._set_up(operands[0], Kind.SET_UP, context)
            for operand in operands[1:]:
                self._set_up(operand, kind_of(self._book, operand, is_last=False), context)
            return
        last = operands[-1]
        goes_back = len(operands) > 1 and last.joint == "&&" and not is_background and leaks.goes_back(last)
        operands = operands[:-1] if goes_back else operands
        contents = contents_of_operands(operands)
        self._check_status(contents)
        record_job(self._draft, operands, contents, context, is_background=is_background, is_guard=goes_back)
        self._status_is_a_jobs, self._jobs_so_far = not is_background, self._jobs_so_far + 1
