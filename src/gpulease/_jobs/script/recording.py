"""The code that is put into a script to report its jobs and check its set-up, and the limits of what it may hold."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import grammar
from gpulease._jobs.plan.grammar import NAME, Command, Contents, Edit, Operand, contents_of, has_side_effect, literal
from gpulease._jobs.plan.lists import check_remark, note_shared_lease
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.draft import CANNOT_PARSE, Context, Draft
from gpulease._jobs.script.files import ONE_JOB, FileAccess
from gpulease._jobs.script.sites import MENTION, Facts, Function, JobText, Site
from gpulease._model.errors import InputError

ENTER_SUBSHELL = "__gl_level=$((__gl_level + 1)); "  # Starts a subshell whose output nobody captures
_ANSWER_IS_NEEDED = f"This is a job, but its function's answer is needed now. {ONE_JOB}"
_FILE_TESTS = dict.fromkeys(("-e", "-f", "-s", "-r", "-L", "-h", "-x", "-nt", "-ot"), FileAccess.EXISTS)
_FILE_TESTS["-d"] = FileAccess.IS_FOLDER
_ONLY_READ = frozenset({"cat", "wc", "ls", "stat", "md5sum", "sha1sum", "sha256sum", "paste", "tac"})
_RUNS_A_PROGRAM = re.compile(rb"[<>]\(|(\$\((?!\()|`)(?!dirname|basename|pwd|realpath)")
_TIME_OF_DAY = re.compile(r"%[sHMSTNrRX]")
_FOR_ONE_FUNCTION = frozenset({"local", "declare", "typeset", "shift", "getopts"})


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
            directly = refusal(_ANSWER_IS_NEEDED, site.line, facts)
        code = f"case $((BASH_SUBSHELL > __gl_level)) in 1) {directly};; *) {code};; esac"
    draft.replace(span.start, span.stop, code)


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
    names = dict.fromkeys(each.name for each in contents.commands if _is_name(each.name))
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
    if not (_is_name(name) or re.fullmatch(r'"?\$\{?\w+\}?"?', name)):
        return code
    text = as_str(draft.source[operand.start : operand.end])
    site = draft.facts.add(draft.site(operand.head, context))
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
    return ': & builtin wait "$!"; ' if facts.uses_process_ids else ""


def _on_one_line(text: str) -> str:
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"


def checks(contents: Contents, line: int, facts: Facts, listed: Sequence[Node] = ()) -> str:
    """Return the code to put before a piece of set-up. `listed` are the words of a `for`."""
    code = [_before_command(command, line, facts) for command in contents.commands]
    for look, word in _looks(contents, listed):
        text = word.text or b""
        # Evaluating it once more must do no harm, and cost little.
        if not has_side_effect(text) and not _RUNS_A_PROGRAM.search(text):
            site = facts.add(Site(line, look=look))
            code.append(f'__gl_look {site} {shlex.quote(as_str(text))} "$@" && :; ')
    reads_clock = any(
        each.name == "date" and (not each.arguments or _TIME_OF_DAY.search(" ".join(each.arguments)))
        for each in contents.commands
    )
    if reads_clock or any(b"SECONDS" in (each.text or b"") for each in contents.expansions):
        code.append(mark("clock", facts.add(Site(line))))
    return "".join(code)


def mark(*event: object) -> str:
    """Return code that tells the planner of an event, and leaves the status as it was."""
    return f"__gl_mark {' '.join(map(str, event))} && :; "


def quick_mark(*event: object) -> str:
    """Return `mark` without the cost of a call. It changes the status, and each part must be one word."""
    words = " ".join(map(str, [len(event), *event]))
    return f"((BASH_SUBSHELL > __gl_level)) || builtin printf '%s\\0' {words} >&$__gl_events; "


def refusal(message: str, line: int, facts: Facts) -> str:
    """Return code that ends the run when it is reached."""
    return f"__gl_ask refuse {facts.add(Site(line, text=message))}"


def _before_command(command: Command, line: int, facts: Facts) -> str:
    name = command.name
    arguments = command.arguments
    is_ours = name in ("mkdir", "wait", "eval", "exec") and not command.is_substituted
    if is_ours or command.changes_shell or name == "mktemp" or programs.is_query(name, arguments):
        return ""
    if "hook" in arguments[:2] or (name, *arguments[:1]) == ("eval", "echo"):  # As in "$CONDA_EXE" shell.bash hook
        return ""
    if re.search(r"python[\d.]*\}?$", name, re.IGNORECASE) and arguments[:1] == ["-c"]:
        message = f"This needs what Python prints before any job has run, but jobs come before it. {ONE_JOB}"
        return f"__gl_ask first {facts.add(Site(line, text=message))} && :; "
    what = "output" if command.is_substituted else "status"
    code = refusal(f"This needs the {what} of {name}, which is a job and runs only later. {ONE_JOB}", line, facts)
    return f"__gl_is_function {name} || {code}; " if _is_name(name) else f"{code}; "


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.:-]+", text))


def _looks(contents: Contents, listed: Sequence[Node]) -> Iterator[tuple[FileAccess, Node]]:
    values = (each.node.child_by_field_name("value") for each in contents.assignments)
    in_arrays = (word for value in values if value and value.type == "array" for word in value.named_children)
    for word in [*listed, *in_arrays]:
        unquoted = re.sub(rb"""\$\{[^}]*\}|\$\(.*\)|"[^"]*"|'[^']*'|\$.""", b"", word.text or b"")
        if word.type != "comment" and re.search(rb"[*?]", unquoted):
            yield FileAccess.LISTS, word
    for test in contents.tests:
        yield from _tested(test)
    for redirect in contents.redirects:
        if redirect.children[0].type == "<" and (target := redirect.child_by_field_name("destination")):
            yield FileAccess.READS, target
    for command in contents.commands:
        operands = [word for word in command.words[1:] if not literal(word).startswith("-")]
        if command.name in ("cd", "pushd") and not command.is_substituted:
            yield from ((FileAccess.ENTERS, word) for word in operands)
        elif command.name == "test":
            pairs = zip(command.arguments, command.words[2:], strict=False)
            yield from ((_FILE_TESTS[option], word) for option, word in pairs if option in _FILE_TESTS)
        elif command.name in programs.READERS:
            for word in operands:
                is_pattern = word.type != "raw_string" and b"*" in (word.text or b"")
                if command.name in _ONLY_READ:
                    yield FileAccess.LISTS if is_pattern else FileAccess.READS, word
                elif is_pattern and word.type != "string":  # In quotes, it is for grep or the like.
                    yield FileAccess.LISTS, word
                elif not is_pattern and word.type != "raw_string":
                    yield FileAccess.MAY_READ, word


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


def goes_back(operand: Operand) -> bool:
    """Return whether this is a cd or popd, as at the end of `cd x && train && cd ..`."""
    return operand.head.type == "command" and grammar.command_of(operand.head).name in ("cd", "popd")


def check_job(
    operands: list[Operand], contents: Contents, text: str, facts: Facts, *, is_background: bool
) -> tuple[list[Edit], bool]:
    """Check a job. Return what to replace in it, and whether its failure would end the script or the pass."""
    for command in contents.commands:
        if command.name in programs.RESERVED and len(operands) == 1 and command.node == operands[0].head:
            raise InputError(CANNOT_PARSE)
        if command.name == "kill" and facts.uses_process_ids and not contents.backgrounds:
            raise InputError(f"A job has no process id before it runs, so it cannot be killed from here. {ONE_JOB}")
        if command.name == "watch" or (command.name == "tail" and {"-f", "-F"} & set(command.arguments)):
            raise InputError(f"{command.name} would never end. Remove it: each job's output goes to its log.")
    if is_background:
        return [], False
    swaps = []
    is_guard = False
    for jump in (each for each in contents.changes if each.name in programs.JUMPS):
        on_failure = operands[-1].joint == "||" and jump.node.start_byte >= operands[-1].start and jump.name != "break"
        in_own_loop = any(loop.start_byte < jump.node.start_byte < loop.end_byte for loop in contents.loops)
        fails = jump.name == "exit" and re.fullmatch(r"[1-9]\d*", "".join(jump.arguments))
        if on_failure and not fails:
            swaps.append((jump.node.start_byte, jump.node.end_byte, "exit 1"))
        elif not fails and not (in_own_loop and jump.name in ("break", "continue")):
            raise InputError(f"This {jump.name} needs the status of a job, which runs only later. {ONE_JOB}")
        is_guard |= on_failure or bool(fails)
    _check_changes(contents, text, facts, is_function=False)
    return swaps, is_guard


def check_function(name: str, function: Function, facts: Facts) -> bool:
    """Check a function that runs inside a job, and return whether it may end the script."""
    try:
        _check_changes(function.contents, function.text, facts, is_function=True)
    except InputError as error:
        raise InputError(f"{name} runs as one job here. {error}") from None
    return any(each.name == "exit" for each in function.contents.changes)


def _check_changes(contents: Contents, text: str, facts: Facts, *, is_function: bool) -> None:
    names = {each.name for each in contents.assignments if each.lasts}
    if len(contents.commands) > 1 and not any(each.is_contained for each in contents.commands):
        for each in contents.expansions:
            if has_side_effect(each.text or b""):
                names.update(NAME.findall(as_str(each.text)))
    local: set[str] = set()
    for command in contents.changes:
        if is_function and command.name in _FOR_ONE_FUNCTION:
            local |= command.leading_names
        elif command.name in ("read", "let", "mapfile", "readarray", "printf", "declare", "local"):
            names |= command.leading_names
        elif command.name not in programs.JUMPS:
            raise InputError(f"Its {command.name} would have to last after a job, which runs only later. {ONE_JOB}")
    inside = Counter(MENTION.findall(text)) if names else Counter()
    if used := sorted(name for name in names - local if facts.mentions[name] > inside[name] or name in facts.exported):
        raise InputError(
            f"The variable {used[0]} is set by a job, which runs only later, and is used outside it. {ONE_JOB}"
        )


def check_set_up(command: Command, contents: Contents, facts: Facts) -> None:
    name = command.name
    if name == "exec" and (any(contents.targets()) or any(each.is_substituted for each in contents.commands)):
        raise InputError("exec cannot redirect the output of jobs. Remove it: each job has a log of its own.")
    traps_exit = name == "trap" and {"EXIT", "0"} & {each.upper() for each in command.arguments[1:]}
    if traps_exit and not re.match(r"(-|:|echo .*|)$|.*\bkill\b", command.arguments[0], re.DOTALL):
        raise InputError("A trap on EXIT would run before the jobs. Put its commands at the end, after 'wait'.")
    if name == "alias" and "expand_aliases" in facts.words:
        raise InputError("An alias does not reach the jobs. Make it a function.")


def check_loop(loop: Node) -> None:
    is_endless = re.match(rb"(while\s+(true|:|\[ 1 \])|until\s+false)\s*[;\n]|for\s*\(\(\s*;\s*;", loop.text or b"")
    if is_endless and not any(each.name in programs.JUMPS - {"continue"} for each in contents_of([loop]).commands):
        raise InputError("This loop never ends, and a loop may have only so many passes. Give it a limit.")


def hides_its_changes(command: Command) -> bool:
    """Return whether the environment or the shell's settings must be read anew after the command."""
    if command.name in ("export", "declare", "typeset", "local", "readonly", "unset"):
        return any(not re.match(r"-[aAgilrux]+$|\w+(\+?=|\[|$)", word) for word in command.arguments)
    is_opaque = command.name in ("shopt", "umask", "builtin", "source", ".")
    return is_opaque or programs.sets_environment(command.name, command.arguments)
