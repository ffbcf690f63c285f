"""The code that takes a job's place in the script, and reports it each time that it is reached."""

from __future__ import annotations

import re

from gpulease._jobs.plan.comments import check_remark
from gpulease._jobs.plan.grammar import Contents, Operand, status_behind_tee
from gpulease._jobs.plan.lists import note_shared_lease
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script import leaks, setup
from gpulease._jobs.script.draft import Context, Draft
from gpulease._jobs.script.files import ONE_JOB
from gpulease._jobs.script.kinds import only_queries
from gpulease._jobs.script.sites import Book, JobText, Site

DEEPER = "__gl_level=$((__gl_level + 1)); "  # Starts a subshell whose output nobody captures
_ANSWER_IS_NEEDED = f"This is a job, but its function's answer is needed now. {ONE_JOB}"


def record_job(
    draft: Draft, operands: list[Operand], contents: Contents, context: Context, *, is_background: bool, is_guard: bool
) -> None:
    head, book, span = operands[0].head, draft.book, range(operands[0].start, operands[-1].end)
    text = as_str(draft.source[span.start : span.stop])
    swaps, may_exit = leaks.check_job(operands, contents, text, book, is_background=is_background)
    if found := draft.ampersand_before_heredoc(operands[-1]):
        swaps.append((found.end() - 1, found.end(), ""))
    site = draft.site(operands[0].stages[0][0], context)
    site.job = job = JobText(draft.source, span, contents, book, swaps, is_background=is_background)
    job.is_guard, job.is_conditional = is_guard or may_exit, context.is_conditional
    # setsid would leave its program behind if bash made way for it.
    job.ending = status_behind_tee(operands[-1], contents) or ("\nexit" if "setsid" in text else "")
    remark = draft.remarks.get(operands[-1].stages[-1][-1].end_point[0])
    if remark and not draft.source[span.stop : remark.start_byte].strip():
        job.remark = as_str(draft.source[span.stop : remark.end_byte]).rstrip()
    _note_on_job(draft, contents, site.line)
    code = _recording(draft, site, contents)
    if len(operands) == 1 and head.type == "command" and len(operands[0].stages) == 1:
        code = _or_call(draft, code, operands[0], contents, context, is_background=is_background)
    if context.function is not None:  # Its output may be what the function is called for.
        if only_queries(draft.book, contents) or (book.may_have_functions and not any(contents.targets())):
            directly = f"{setup.checks(contents, site.line, book)}builtin eval {_on_one_line(text)}"
        else:
            directly = setup.refusal(_ANSWER_IS_NEEDED, site.line, book)
        code = f"case $((BASH_SUBSHELL > __gl_level)) in 1) {directly};; *) {code};; esac"
    draft.replace(span.start, span.stop, code)


def _note_on_job(draft: Draft, contents: Contents, line: int) -> None:
    for comment in contents.comments:
        check_remark(comment.text or b"", line, draft.plan)
    if contents.backgrounds:
        note_shared_lease(draft.plan, line)
    if contents.loops and not only_queries(draft.book, contents):
        text = "this loop is one job, because it is in ( ), redirected, or tested. Its passes share one lease."
        draft.plan.note(line, text)


def _recording(draft: Draft, site: Site, contents: Contents) -> str:
    assert site.job
    names = dict.fromkeys(each.name for each in contents.commands if setup.is_name(each.name))
    lookups = "".join(f"${{__gl_functions[x{name}]-}}" for name in names) if draft.book.may_have_functions else ""
    asks = "1" if site.job.needs_variables else lookups
    values = "".join(f' "{value.expression}"' for value in site.job.values)
    # A call costs bash more than all the rest, so there is only one, unless `$?` must be kept.
    fresh = "__gl_refresh && :" if draft.book.uses_status else "[[ $__gl_state ]] || __gl_dump"
    code = f'{fresh}; __gl_record {draft.book.add(site)} "{asks}"{values}'
    if asks:
        code += f'; [[ ! "{asks}" ]] || __gl_variables "$@"'
    if site.job.is_background:
        return f"{code}; {_new_process_id(draft.book)}:"
    replaces_shell = contents.commands and (contents.commands[0].node.text or b"").startswith(b"exec ")
    return f"{code}; __gl_mark exit 0; exit 0" if replaces_shell and not contents.commands[0].is_contained else code


def _or_call(
    draft: Draft, code: str, operand: Operand, contents: Contents, context: Context, *, is_background: bool
) -> str:
    """A function of the script's is entered, unless its input or output is redirected."""
    words = contents.commands[0].words
    is_redirected = any(contents.targets()) or re.search(rb"<|>\(", draft.source[operand.head.end_byte : operand.end])
    if not draft.book.may_have_functions or not words or is_redirected:
        return code
    name = as_str(words[0].text)
    if not (setup.is_name(name) or re.fullmatch(r'"?\$\{?\w+\}?"?', name)):
        return code
    text = as_str(draft.source[operand.start : operand.end])
    site = draft.book.add(draft.site(operand.head, context))
    label = " ".join(as_str(word.text) for word in words if re.fullmatch(rb'[\w"${}./=-]+', word.text or b""))
    others = Contents(commands=contents.commands[1:], redirects=contents.redirects)
    call = f"{setup.checks(others, draft.line(operand.head), draft.book)}builtin eval {_on_one_line(text)}"
    if is_background:
        opening, closing = in_background(site, label, draft.book)
        call = f"{opening}{call}; {closing}"
    else:
        call = f"{setup.mark('call', site, label)}{call}; __gl_mark leave {site} && :"
    return f"case ${{__gl_functions[x{name}]-}} in 1) {call};; *) {code};; esac"


def in_background(site: int, label: str, book: Book) -> tuple[str, str]:
    """What goes around set-up that was followed by `&`. Only the jobs in it run side by side."""
    opening = f"{{ {setup.mark('background', site, label)}({DEEPER}"
    return opening, f") && :; {setup.mark('leave', site)}{_new_process_id(book)}:; }}"


def _new_process_id(book: Book) -> str:
    return ': & builtin wait "$!"; ' if book.uses_process_ids else ""


def _on_one_line(text: str) -> str:
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"
