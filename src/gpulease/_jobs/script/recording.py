"""The code that is put into a script to report its jobs and check its set-up."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._host.child.site.gpulease_hook import PORT_VARIABLE
from gpulease._jobs.plan import grammar
from gpulease._jobs.plan.grammar import Command, Contents, Operand, contents_of, has_side_effect
from gpulease._jobs.plan.lists import check_remark, note_shared_lease
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.draft import Context, Draft
from gpulease._jobs.script.looks import looks_in
from gpulease._jobs.script.obstacles import check_job, names_by_clock
from gpulease._jobs.script.parts import Part, wrapping
from gpulease._jobs.script.sites import WORD, Facts, JobText, Site

ENTER_SUBSHELL = "__gl_level=$((__gl_level + 1)); "  # Starts a subshell whose output nobody captures
_ANSWER_IS_NEEDED = "it needs the answer of a function that holds a job"
_MAY_LOOK = re.compile(rb"[<(`]|^(\.|source|eval|cd|pushd|test)\s")  # A plain command is otherwise a job.
_RUNS_A_PROGRAM = re.compile(rb"[<>]\(|(\$\((?!\()|`)(?!dirname|basename|pwd|realpath)")


def record_job(
    draft: Draft, operands: list[Operand], contents: Contents, context: Context, *, is_background: bool, is_guard: bool
) -> None:
    facts = draft.facts
    span = range(operands[0].start, operands[-1].end)
    text = as_str(draft.source[span.start : span.stop])
    swaps, may_exit = check_job(operands, contents, text, facts, is_background=is_background)
    if found := draft.ampersand_before_heredoc(operands[-1]):
        swaps.append((found.end() - 1, found.end(), ""))
    site = draft.site(operands[0].stages[0][0], context)
    site.job = job = JobText(draft.source, span, contents, facts, swaps, is_background=is_background)
    job.is_guard = is_guard or may_exit
    job.is_conditional = context.is_conditional
    job.is_timed = names_by_clock(contents, draft.source)
    # setsid would leave its program behind if bash made way for it.
    job.ending = grammar.status_behind_tee(operands[-1], contents) or ("\nexit" if "setsid" in text else "")
    remark = draft.remarks.get(operands[-1].stages[-1][-1].end_point[0])
    if remark and not draft.source[span.stop : remark.start_byte].strip():
        job.remark = as_str(draft.source[span.stop : remark.end_byte]).rstrip()
    _note_on_job(draft, contents, site.line)
    code = _recording(draft, site, contents)
    if len(operands) == 1 and operands[0].head.type == "command" and len(operands[0].stages) == 1:
        code = _or_call(draft, code, operands[0], contents, context, is_background=is_background)
    if context.function is not None:  # Its output may be what the function is called for.
        if facts.only_queries(contents) or (facts.may_have_functions and not any(contents.targets())):
            directly = f"{checks(contents, site.line, facts)}builtin eval {_on_one_line(text)}"
        else:
            directly = _for_the_caller(site.line, facts)
        code = _if_captured(directly, code)
    draft.replace(span.start, span.stop, code)


def record_part(draft: Draft, part: Part, first: Node, last: Node, context: Context, *, is_spare: bool = False) -> str:
    """Return the code that records several statements as one job."""
    facts = draft.facts
    contents = part.contents
    site = draft.site(first, context)
    inner = [options for start, options in draft.directives if start in part.span]
    site.options = max([site.options, *inner], key=lambda each: each.request.gpu_count if each else -1)
    job = JobText(draft.source, part.span, contents, facts, [], is_background=part.is_background, whole=part.why)
    opening, job.ending = wrapping(part, last, job.code, is_in_function=context.function is not None)
    job.code = opening + job.code
    job.needs_variables = True
    job.is_guard = part.is_guard
    job.is_conditional = context.is_conditional
    job.is_timed = names_by_clock(contents, draft.source)
    job.is_spare = is_spare
    job.checked = None if part.is_final else part.functions
    site.job = job
    code = _recording(draft, site, Contents())
    return code if context.function is None else _if_captured(_for_the_caller(site.line, facts), code)


def _if_captured(then: str, otherwise: str) -> str:
    """Return code that tells whether its output is being captured, as in `$(f)`, and leaves `$?` as it was."""
    return f"case $((BASH_SUBSHELL > __gl_level)) in 1) {then};; *) {otherwise};; esac"


def _for_the_caller(line: int, facts: Facts) -> str:
    code = obstacle(_ANSWER_IS_NEEDED, line, facts)
    facts.sites[-1].statement = None
    return code


def _note_on_job(draft: Draft, contents: Contents, line: int) -> None:
    for comment in contents.comments:
        check_remark(comment.text or b"", line, draft.plan)
    if contents.backgrounds:
        note_shared_lease(draft.plan, line)
    if contents.loops and not draft.facts.only_queries(contents):
        text = "this loop is one job, because it is in ( ), redirected, or tested. Its passes share one lease."
        draft.plan.note(line, text)


def _recording(draft: Draft, site: Site, contents: Contents) -> str:
    assert site.job
    names = dict.fromkeys(each.name for each in contents.commands if WORD.fullmatch(each.name))
    lookups = "".join(f"${{__gl_functions[x{name}]-}}" for name in names) if draft.facts.may_have_functions else ""
    asks = "1" if site.job.needs_variables else lookups
    values = "".join(f' "{value.expression}"' for value in site.job.values)
    # A call costs bash more than all the rest, so there is only one, unless `$?` must be kept.
    fresh = "__gl_refresh && :" if draft.facts.uses_status else "[[ $__gl_state ]] || __gl_dump"
    code = f'{fresh}; __gl_record {draft.facts.add(site)} "{asks}"{values}'
    if asks:
        code += f'; [[ ! "{asks}" ]] || __gl_variables "$@"'
    if site.job.is_background:
        return f"{code}; {_new_process_id(draft.facts)}:"
    replaces_shell = contents.commands and (contents.commands[0].node.text or b"").startswith(b"exec ")
    return f"{code}; __gl_mark exit 0; exit 0" if replaces_shell and not contents.commands[0].is_contained else code


def _or_call(
    draft: Draft, code: str, operand: Operand, contents: Contents, context: Context, *, is_background: bool
) -> str:
    """Add code that enters the command if it is a function of the script's, unless it is redirected."""
    words = contents.commands[0].words
    is_redirected = any(contents.targets()) or re.search(rb"<|>\(", draft.source[operand.head.end_byte : operand.end])
    if not draft.facts.may_have_functions or not words or is_redirected:
        return code
    name = as_str(words[0].text)
    if not (WORD.fullmatch(name) or re.fullmatch(r'"?\$\{?\w+\}?"?', name)):
        return code
    text = as_str(draft.source[operand.start : operand.end])
    site = draft.facts.add(replace(draft.site(operand.head, context), is_entry=True))
    label = " ".join(as_str(word.text) for word in words if re.fullmatch(rb'[\w"${}./=-]+', word.text or b""))
    others = Contents(commands=contents.commands[1:], redirects=contents.redirects)
    call = f"{checks(others, draft.line(operand.head), draft.facts)}builtin eval {_on_one_line(text)}"
    if is_background:
        opening, closing = in_background(site, label, draft.facts)
        call = f"{opening}{call}; {closing}"
    else:
        call = f"{mark('call', site, label)}{call}; __gl_mark leave {site} && :"
    return f"case ${{__gl_functions[x{name}]-}} in 1) {call};; *) {code};; esac"


def in_background(site: int, label: str, facts: Facts) -> tuple[str, str]:
    """Return the code that goes around set-up that was followed by `&`. Only the jobs in it run side by side."""
    opening = f"{{ {mark('background', site, label)}({ENTER_SUBSHELL}"
    return opening, f") && :; {mark('leave', site)}{_new_process_id(facts)}:; }}"


def _new_process_id(facts: Facts) -> str:
    return f': & builtin wait "$!"; {mark("process", "$!")}' if facts.uses_process_ids else ""


def _on_one_line(text: str) -> str:
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"


def checks(contents: Contents, line: int, facts: Facts, listed: Sequence[Node] = ()) -> str:
    """Return the code to put before a piece of set-up. `listed` are the words of a `for`."""
    code = [_before_command(command, line, facts) for command in contents.commands]
    for look, text in looks_in(contents, listed):
        # Evaluating it once more must do no harm, and cost little.
        if not has_side_effect(text) and not _RUNS_A_PROGRAM.search(text):
            site = facts.add(Site(line, look=look))
            code.append(f'__gl_look {site} {shlex.quote(as_str(text))} "$@" && :; ')
    if any(PORT_VARIABLE.encode() in (each.text or b"") for each in contents.expansions):
        code.append(obstacle(f"it uses ${PORT_VARIABLE}, which only a job has", line, facts) + "; ")
    return "".join(code)


def mark(*event: object) -> str:
    """Return code that tells the planner of an event, and leaves the status as it was."""
    return f"__gl_mark {' '.join(map(str, event))} && :; "


def quick_mark(*event: object) -> str:
    """Return `mark` without the cost of a call. It changes the status, and each part must be one word."""
    words = " ".join(map(str, [len(event), *event]))
    return f"((BASH_SUBSHELL > __gl_level)) || builtin printf '%s\\0' {words} >&$__gl_events; "


def obstacle(why: str, line: int, facts: Facts) -> str:
    """Return code that has the script read again when it is reached, this time with its statement in one job."""
    return f"__gl_ask obstacle {facts.add(Site(line, text=why))}"


def _before_command(command: Command, line: int, facts: Facts) -> str:
    name = command.name
    arguments = command.arguments
    is_ours = name in ("mkdir", "wait", "eval", "exec") and not command.is_substituted
    if name in ("ps", "pgrep") and facts.uses_process_ids:
        return f"{obstacle('it looks for the process of a job', line, facts)}; "
    if is_ours or command.changes_shell or name == "mktemp" or command.is_query:
        return ""
    if "hook" in arguments[:2] or (name, *arguments[:1]) == ("eval", "echo"):  # As in "$CONDA_EXE" shell.bash hook
        return ""
    if re.search(r"python[\d.]*\}?$", name, re.IGNORECASE) and arguments[:1] == ["-c"]:
        message = "it needs what Python prints after the jobs before it"
        return f"__gl_ask first {facts.add(Site(line, text=message))} && :; "
    what = "output" if command.is_substituted else "status"
    code = obstacle(f"it needs the {what} of {name}", line, facts)
    return f"__gl_is_function {name} {len(facts.sites) - 1} || {code}; " if WORD.fullmatch(name) else f"{code}; "


def has_looks(node: Node) -> bool:
    """Return whether set-up may look at a file in here."""
    if node.type == "command" and not _MAY_LOOK.search(node.text or b""):
        return False
    contents = contents_of([node])
    listed = [word for loop in contents.loops for word in loop.children_by_field_name("value")]
    return any(looks_in(contents, listed)) or any(each.name in ("source", ".", "eval") for each in contents.commands)


def goes_back(operand: Operand) -> bool:
    """Return whether this is a cd or popd, as at the end of `cd x && train && cd ..`."""
    return operand.head.type == "command" and grammar.command_of(operand.head).name in ("cd", "popd")


def hides_its_changes(command: Command) -> bool:
    """Return whether the environment or the shell's settings must be read anew after the command."""
    if command.name in ("export", "declare", "typeset", "local", "readonly", "unset"):
        return any(not re.match(r"-[aAgilrux]+$|\w+(\+?=|\[|$)", word) for word in command.arguments)
    is_opaque = command.name in ("shopt", "umask", "builtin", "source", ".")
    return is_opaque or programs.sets_environment(command.name, command.arguments)
