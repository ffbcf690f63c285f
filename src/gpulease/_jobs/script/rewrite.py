"""Telling a script's jobs from its set-up, and rewriting it so that the jobs are recorded and all else runs."""

import re
import shlex
from enum import Enum, auto

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import grammar
from gpulease._jobs.plan.grammar import LOOPS, Command, Contents, Operand
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script import obstacles, recording
from gpulease._jobs.script.draft import Context, Draft
from gpulease._jobs.script.obstacles import CannotSpread
from gpulease._jobs.script.parts import STATUS, Block, Listed, Part
from gpulease._jobs.script.recording import (
    ENTER_SUBSHELL,
    checks,
    in_background,
    mark,
    obstacle,
    quick_mark,
    record_job,
)
from gpulease._jobs.script.sites import Facts, Function, Site, Statement

_FAILED_CD = "its cd fails before any job has run"
_NO_TRAP = "this trap is left out. gpulease stops the jobs itself, and reports failures."
_ONE_EXPORT = re.compile(r"""export ([A-Za-z_]\w*)=([\w${}/.:,+-]|"[^"]*"|'[^']*')*""", re.ASCII)
_LOOP = re.compile(rb"^\s*(for|while|until)\b", re.MULTILINE)
_COMPOUNDS = LOOPS | {"if_statement", "case_statement", "compound_statement"}
_CLAUSES = frozenset({"elif_clause", "else_clause", "case_item", "do_group"})
_NEVER_JOBS = frozenset({"variable_assignment", "variable_assignments", "test_command", "function_definition"})
_COMMANDS = frozenset({"command", "declaration_command", "unset_command"})
_CHAINS = frozenset({"list", "pipeline", "redirected_statement", "negated_command", "subshell"})
_STATEMENTS = _COMPOUNDS | _NEVER_JOBS | _COMMANDS | _CHAINS
_RARELY_FAIL = frozenset({"cd", "pushd", "mkdir", "export", "source", ".", "conda", "module", "echo", "printf"})


class _Kind(Enum):
    SET_UP = auto()
    COMPOUND = auto()  # Its parts are looked at in turn.
    QUERY = auto()  # Set-up where its answer is needed, and a job otherwise
    JOB = auto()


def rewrite(draft: Draft) -> bytes:
    draft.facts.statement = None
    _Rewriter(draft).body(draft.root, Context(None if draft.is_main else 0))
    return draft.finished()


class _Rewriter:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._facts = draft.facts
        self._status_is_a_jobs = False
        self._jobs_so_far = 0
        self._functions_look = False

    def body(self, parent: Node, context: Context) -> None:
        test_ends = 0
        if parent.type in ("if_statement", "elif_clause", "while_statement"):
            test_ends = next(each.start_byte for each in parent.children if each.type in ("then", "do_group"))
        if parent.type in ("if_statement", "case_statement"):
            context = context._replace(is_conditional=True)
        listed = [each for each in grammar.statements(parent) if each[0].type in _STATEMENTS]
        for node, ampersand in listed:
            if node.start_byte < test_ends:
                self._statement(node, ampersand, context._replace(is_test=True))
        self._block([each for each in listed if each[0].start_byte >= test_ends], context)
        for node in parent.named_children:
            if node.type in _CLAUSES:
                self.body(node, context)

    def _block(self, listed: list[Listed], context: Context) -> None:
        """Rewrite statements that follow each other. Those around an obstacle become one job."""
        draft = self._draft
        facts = self._facts
        outer = facts.statement
        can_have_parts = draft.is_main and not context.is_test
        block = Block(listed, draft.root, draft.source, facts)
        found = dict(block.parts()) if can_have_parts and facts.obstacles else {}
        parts = {part.first: part for part in found.values() if part}
        place = 0
        while place < len(listed):
            node, ampersand = listed[place]
            facts.statement = outer
            if part := parts.get(place):
                self._part(part, listed, context)
                place = part.last
            elif place in found:
                code = obstacle(facts.obstacles[node.start_byte], draft.line(node), facts)
                self._replace_up_to(node.start_byte, listed[place], code)
            else:
                if can_have_parts:
                    is_loop = grammar.operands_of(node)[0].head.type in LOOPS
                    lines = range(draft.line(node), node.end_point[0] + 2 if is_loop else 0)
                    facts.statement = Statement(node.start_byte, lines)
                if can_have_parts and node.parent == draft.root:
                    self._offer_spare(block, listed, place, context)
                self._statement(node, ampersand, context)
            place += 1
        facts.statement = outer

    def _part(self, part: Part, listed: list[Listed], context: Context) -> None:
        code = recording.record_part(self._draft, part, listed[part.first][0], listed[part.last][0], context)
        self._replace_up_to(part.span.start, listed[part.last], code)
        self._status_is_a_jobs = not part.is_background
        self._jobs_so_far += 1

    def _replace_up_to(self, start: int, last: Listed, code: str) -> None:
        node, ampersand = last
        end = (ampersand or node).end_byte
        self._draft.replace(start, end, code)
        self._draft.insert(end, "; " * bool(ampersand))

    def _offer_spare(self, block: Block, listed: list[Listed], place: int, context: Context) -> None:
        """Let the planner ask for the rest of the script as one job, in case that a file which it looks at changes."""
        node = listed[place][0]
        if node.type == "function_definition":
            self._functions_look |= recording.has_looks(node)
        elif b"$?" not in (node.text or b"") and (self._functions_look or recording.has_looks(node)):

            def spare() -> str:
                if not (part := block.rest(place)):
                    return ""
                return recording.record_part(self._draft, part, node, listed[-1][0], context, is_spare=True)

            site = self._facts.add(Site(self._draft.line(node), spare=spare))
            self._draft.insert(node.start_byte, f'__gl_ask spare {site} && :; builtin eval "$__gl_code"; ')

    def _statement(self, node: Node, ampersand: Node | None, context: Context) -> None:
        draft = self._draft
        edits = len(draft.edits)
        statement = self._facts.statement
        try:
            self._chain(node, ampersand, context)
        except CannotSpread as why:  # Only if it is reached
            del draft.edits[edits:]
            self._facts.statement = statement
            draft.replace(node.start_byte, node.end_byte, obstacle(str(why), draft.line(node), self._facts))
        if ampersand:
            draft.edits.append((ampersand.start_byte, ampersand.end_byte, "; "))

    def _chain(self, node: Node, ampersand: Node | None, context: Context) -> None:
        """Rewrite a chain of && and ||. Up to its first job it is set-up, and the rest is one job."""
        operands = grammar.operands_of(node)
        kinds = [_kind_of(self._facts, each, is_last=each is operands[-1] and not context.is_test) for each in operands]
        first = kinds.index(_Kind.JOB) if _Kind.JOB in kinds else len(operands)
        job = operands[first:]
        is_sure = not job or all(_rarely_fails(each, job[0]) for each in operands[:first])
        if not is_sure and len({each.joint for each in job}) > 1:
            first = 0  # As in `test && job || other`, where both need the test's status
            job = operands
            is_sure = True
        is_background = bool(ampersand or self._draft.ampersand_before_heredoc(operands[-1]))
        closing = ""
        if is_background and first:
            opening, closing = in_background(self._facts.add(self._draft.site(node, context)), "", self._facts)
            self._draft.insert(node.start_byte, opening)
        for number in range(first):
            within = context._replace(is_conditional=context.is_conditional or number > 0)
            must_succeed = bool(job) and operands[number + 1].joint == "&&"
            self._set_up(operands[number], kinds[number], within, must_succeed=must_succeed)
        if job:
            within = context._replace(is_conditional=context.is_conditional or not is_sure)
            self._job(job, within, is_background=is_background and not first)
        if closing:
            self._draft.follow(node.start_byte, node.end_byte, closing)

    def _set_up(self, operand: Operand, kind: _Kind, context: Context, *, must_succeed: bool = False) -> None:
        draft = self._draft
        head = operand.head
        start = operand.stages[0][0].start_byte
        if kind is _Kind.COMPOUND:
            self._compound(operand, context)
            return
        if head.type == "function_definition":
            self._define(head, context)
            return
        contents = operand.contents()
        command = grammar.command_of(head) if head.type in _COMMANDS and len(operand.stages) == 1 else None
        name = command.name if command else ""
        if name in programs.PRINTERS and kind is _Kind.QUERY:
            self._job([operand], context._replace(is_test=False), is_background=False)
            return
        if name not in ("exit", "return"):
            self._check_status(contents)
        self._status_is_a_jobs = False
        draft.insert(start, "{ " + checks(contents, draft.line(head), self._facts) + self._clock(contents, head))
        closing = self._special(command, contents, context) if command else ""
        if command and not command.changes_shell and name not in ("mkdir", "wait", "eval", *programs.NEUTRAL):
            draft.insert(start, "__gl_level=-1 ")  # If it is a function, its answer is needed now.
        if must_succeed and name in ("cd", "pushd"):
            draft.insert(operand.end, f" || {obstacle(_FAILED_CD, draft.line(head), self._facts)}")
        draft.follow(start, operand.end, closing + "}")

    def _special(self, command: Command, contents: Contents, context: Context) -> str:
        """Rewrite set-up that cannot just run, and return the code to put after it."""
        draft = self._draft
        name = command.name
        words = command.words
        start = command.node.start_byte

        def site(text: str = "") -> int:
            return self._facts.add(draft.site(command.node, context, text))

        def rename(code: str) -> None:
            draft.edits.append((words[0].start_byte, words[0].end_byte, code))

        is_outermost = draft.is_main and command.node.parent == draft.root
        obstacles.check_set_up(command, contents, self._facts)
        if name == "mkdir":
            rename(f"__gl_mkdir {site()}")
        elif name == "ulimit":
            draft.insert(start, "__gl_state=; ")
            rename("__gl_ulimit")
        elif name == "wait":
            rename(f":; __gl_mark wait {site()}")
        elif name == "disown":
            rename(":")
        elif name == "trap":
            kills_at_exit = "kill" in " ".join(command.arguments) and {"EXIT", "0"} & set(command.arguments[1:])
            rename(mark("note", site(_NO_TRAP)) + (mark("trap", site()) if kills_at_exit else "") + ":")
        elif name == "exit":
            draft.insert(start, mark("exit", site()))
        elif name == "eval" or (name in ("source", ".") and words[1:] and words[1].type != "process_substitution"):
            number = site()
            self._facts.sites[number].is_entry = True
            draft.insert(start, mark("enter", number))
            rename(f'__gl_ask {"eval" if name == "eval" else "source"} {number} "$PWD"')
            draft.insert(words[-1 if name == "eval" else 1].end_byte, f' && :; {name} "$__gl_code"')
            self._status_is_a_jobs = name == "eval"
            return mark("leave", number)
        elif recording.hides_its_changes(command):
            draft.insert(start, "__gl_state=; ")
        elif is_outermost and (found := _ONE_EXPORT.fullmatch(as_str(command.node.text))):
            self._facts.exported_once.add(found[1])
            return mark("exported", found[1], f'"${found[1]}"')
        return ""

    def _clock(self, contents: Contents, node: Node) -> str:
        if not obstacles.reads_clock(contents):
            return ""
        is_timing = obstacles.is_timing(contents, self._draft.source)
        has_loop_ahead = _LOOP.search(self._draft.source, node.end_byte)
        site = Site(self._draft.line(node), text="total" if has_loop_ahead else "", is_timing=is_timing)
        return f"__gl_ask clock {self._facts.add(site)} && :; "

    def _check_status(self, contents: Contents) -> None:
        uses = (each for each in contents.expansions if STATUS.match(each.text or b""))
        if self._status_is_a_jobs and any(map(contents.uses_earlier, uses)):
            raise CannotSpread("it needs the status of a job")

    def _define(self, node: Node, context: Context) -> None:
        draft = self._draft
        name = grammar.literal(node.named_children[0])
        body = node.child_by_field_name("body")
        site = draft.site(node, context, name)
        site.function = Function.of(node, draft.source)
        draft.insert(node.start_byte, "{ ")
        self._status_is_a_jobs = False
        kind = 2 if self._facts.only_queries(site.function.contents) else 3  # It runs only as a whole.
        statement = self._facts.statement
        self._facts.statement = None
        if body and body.type == "compound_statement" and not node.child_by_field_name("redirect"):
            self.body(body, Context(node.start_byte))
            kind = 1
        self._facts.statement = statement
        draft.directives = [each for each in draft.directives if not node.start_byte < each[0] < node.end_byte]
        self._status_is_a_jobs = False
        code = f"__gl_functions[{shlex.quote('x' + name)}]={kind}; __gl_tell function {self._facts.add(site)}"
        draft.follow(node.start_byte, node.end_byte, f"{code}; __gl_state=; }}")  # `set -a` exports it.

    def _compound(self, operand: Operand, context: Context) -> None:
        draft = self._draft
        head, *redirects = operand.stages[-1]
        start = operand.stages[0][0].start_byte
        body = head.child_by_field_name("body")
        is_for = head.type in ("for_statement", "c_style_for_statement")
        listed = head.children_by_field_name("value")
        header = [each for each in head.named_children if each != body] if is_for else listed
        contents = operand._replace(stages=[*operand.stages[:-1], [*header, *redirects]]).contents()
        self._check_status(contents)
        draft.insert(start, "{ " + checks(contents, draft.line(head), self._facts, listed if is_for else []))
        draft.insert(start, self._clock(contents, head))
        jobs_before = self._jobs_so_far
        closing = ""
        if head.type in LOOPS and body:
            closing = self._loop(operand, body, context)
        else:
            if head.type == "compound_statement":
                site = self._facts.add(draft.site(head, context))
                draft.insert(start, mark("call", site))
                closing = mark("leave", site)
            self.body(head, context)
        self._status_is_a_jobs |= self._jobs_so_far > jobs_before
        draft.follow(start, operand.end, closing + "}")

    def _loop(self, operand: Operand, body: Node, context: Context) -> str:
        """Make a loop report its passes, and return the code to put after it."""
        head = operand.head
        obstacles.check_loop(head)
        counter = head.child_by_field_name("variable") or head.child_by_field_name("initializer")
        name = grammar.leading_name(as_str(counter.text)) if counter else ""
        site = self._facts.add(self._draft.site(head, context, name))
        opening = f"{{ {ENTER_SUBSHELL}" if len(operand.stages) > 1 else "{ "
        self._draft.insert(head.start_byte, opening + mark("for" if head.type == "for_statement" else "while", site))
        tell = mark if self._facts.uses_status else quick_mark
        self._draft.insert(body.children[0].end_byte, " " + tell("pass", site, f'"${{{name}-}}"' if name else '""'))
        self.body(head if head.type == "while_statement" else body, context)
        return mark("leave", site) + "}; "

    def _job(self, operands: list[Operand], context: Context, *, is_background: bool) -> None:
        if context.is_test:  # It is an obstacle if it is reached, unless it turns out to be a function.
            self._set_up(operands[0], _Kind.SET_UP, context)
            for operand in operands[1:]:
                self._set_up(operand, _kind_of(self._facts, operand, is_last=False), context)
            return
        last = operands[-1]
        goes_back = len(operands) > 1 and last.joint == "&&" and not is_background and recording.goes_back(last)
        operands = operands[:-1] if goes_back else operands
        contents = grammar.contents_of_operands(operands)
        self._check_status(contents)
        record_job(self._draft, operands, contents, context, is_background=is_background, is_guard=goes_back)
        self._status_is_a_jobs = not is_background
        self._jobs_so_far += 1


def _kind_of(facts: Facts, operand: Operand, *, is_last: bool) -> _Kind:
    head, *redirects = operand.stages[-1]
    is_alone = len(operand.stages) == 1
    texts = [each.text or b"" for each in redirects]
    is_redirected = any(grammar.contents_of(redirects).targets()) or any(b">(" in text for text in texts)
    if is_alone and (head.type in _NEVER_JOBS or grammar.is_arithmetic(head)):
        return _Kind.SET_UP
    if head.type in _COMPOUNDS and (is_alone or head.type in LOOPS):
        is_fed = head.type not in LOOPS and any(text.startswith(b"<") for text in texts)
        is_whole = is_redirected or is_fed or not (is_last or facts.only_queries(grammar.contents_of([head])))
        return _Kind.JOB if is_whole else _Kind.COMPOUND
    if is_alone and head.type in _COMMANDS:
        command = grammar.command_of(head)
        if command.name in facts.functions:
            is_job = is_last or is_redirected or not facts.only_queries(grammar.contents_of([head]))
            return _Kind.JOB if is_job else _Kind.SET_UP
        if command.changes_shell or command.name in ("mkdir", "wait"):
            return _Kind.SET_UP
        if command.name == "eval" or command.name in programs.NEUTRAL:
            is_lone_false = command.name == "false" and is_last and not operand.joint
            return _Kind.JOB if is_redirected or is_lone_false else _Kind.SET_UP
    is_query = not is_last and facts.only_queries(operand.contents(), strictly=True)
    return _Kind.QUERY if is_query else _Kind.JOB


def _rarely_fails(operand: Operand, job: Operand) -> bool:
    is_assignment = operand.head.type.startswith("variable_assignment")
    is_known = operand.head.type in _COMMANDS and grammar.command_of(operand.head).name in _RARELY_FAIL
    return (is_assignment or is_known) and job.joint == "&&" and operand.joint != "||"
