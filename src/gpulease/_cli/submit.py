"""`gpulease submit` and `gpulease run --detach`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from gpulease._cli.flags import (
    CommandParser,
    max_failures,
    note_late_flags,
    on_end_command,
    parse_ids,
    refuse_unrunnable,
    task_flags,
)
from gpulease._host.calls.launchers import with_launchers
from gpulease._jobs.plan.flags import priority_in, spell
from gpulease._jobs.plan.text import check_words, line_of
from gpulease._jobs.queue import control, home
from gpulease._jobs.queue.submission import Context, context_here, job_of, jobs_of, store_snapshot
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import JobState, NewJob
from gpulease._jobs.store.on_end import add_on_end
from gpulease._model.errors import InputError
from gpulease._model.options import parse_request
from gpulease._report.output import notify

if TYPE_CHECKING:
    from gpulease._jobs.code.snapshot import Contents
    from gpulease._jobs.plan.plan import Plan

_MOST_ACCEPTED = 50
_LONGEST_NAME = 200
_LONGEST_HEAD = 1 << 16
_SBATCH_HEAD = re.compile(rb"(\xef\xbb\xbf)?(?!#!.*(python|zsh|csh|fish))(?>\s*+(?!#SBATCH\s)#.*+)*+\s*#SBATCH\s")
_NEEDS_THE_GRAMMAR = re.compile(r"_VISIBLE_DEVICES=|\btee\b")


class Extras(NamedTuple):
    on_end: str
    snapshot: bool


def submit(parser: CommandParser) -> None:
    """Add a command to your lasting queue, and print its id.

    It runs in this folder and with this environment, also after you log out.
    """
    parser.group_rare_flags()
    parser.add_command_words()
    parser.add_flag("--after", "ID,ID", "Start only once these have succeeded.", repeats=True)
    parser.add_flag("--name", "NAME", "For `gpulease jobs` to show.", default="")
    parser.add_task_flags(gpus_alias=True)
    args = parser.parse("--param", "--params", "--max-failures", "--snapshot", "--on-end")
    words = args.command
    flags = task_flags(args)
    is_sweep = bool(args.param or args.params)
    check_words(words)
    earlier = parse_ids(args.after)
    most_failures = max_failures(args)
    if len(args.name) > _LONGEST_NAME:
        raise InputError(f"--name may have {_LONGEST_NAME} characters. Shorten it.")
    note_late_flags(words)
    extras = Extras(on_end_command(args), args.snapshot)
    queue = control.open_for_work({}, must_be_current=any(extras))
    pool = queue.database.note(home.POOL, {})
    sets_path = any(each.startswith("PATH=") for each in flags.get("env", ()))
    script = None if is_sweep else _sbatch_script(words)
    if not (script or home.is_remote(pool) or "inputs" in flags or sets_path):
        refuse_unrunnable(words, is_sweep=is_sweep)
    if script or is_sweep or _NEEDS_THE_GRAMMAR.search(line := line_of(words)):
        from gpulease._jobs.plan import sweep
        from gpulease._jobs.plan.plan import CommandOptions
        from gpulease._jobs.plan.sbatch import read_sbatch

        options = CommandOptions(flags)
        if script:
            plan = read_sbatch(script[0], options, script[1:])
        elif is_sweep:
            plan = sweep.plan_sweep(words, args.param or (), args.params or (), options)
        else:
            plan = sweep.plan_one(words, options)
        plan.max_failures = most_failures
        for note in plan.notes:
            notify(f"Note: {note}")
        ids = submit_plan(queue, plan, pool, extras, name=args.name or plan.job_name, after=earlier, is_file=False)
    else:
        variables = dict(each.partition("=")[::2] for each in flags.get("env", ()))
        flags = with_launchers(flags, line, os.getcwd(), variables)
        accepted = _check(queue, pool, flags)
        frozen = _take_snapshot(line, flags, variables) if extras.snapshot else None
        new = partial(job_of, queue.jobs, flags, line, args.name)
        ids = _store(queue, pool, lambda more: [new(more)], earlier, extras.on_end, frozen, accepted)
    print(*ids, sep="\n")


def _sbatch_script(words: Sequence[str]) -> Sequence[str] | None:
    """Return the name and arguments of the sbatch script that the words run, if they run one."""
    words = words[0].split() if len(words) == 1 and re.fullmatch(r"[\w ./=-]+", words[0]) else words
    words = words[1:] if words[0] in ("bash", "sh") else words
    if not words or not os.path.isfile(words[0]):
        return None
    with suppress(OSError), open(words[0], "rb") as file:
        if _SBATCH_HEAD.match(file.read(_LONGEST_HEAD)):
            return words
    return None


def _take_snapshot(line: str, flags: Mapping[str, Any], variables: Mapping[str, str]) -> Contents:
    from gpulease._jobs.code import snapshot

    if "inputs" in flags:
        raise InputError(snapshot.WITH_INPUTS)
    return snapshot.take(os.getcwd(), [snapshot.Command(line, os.getcwd(), variables)])


def submit_plan(
    queue: home.Queue,
    plan: Plan,
    pool: Mapping[str, Any],
    extras: Extras,
    *,
    name: str,
    after: Sequence[int] = (),
    is_file: bool,
) -> list[int]:
    from gpulease._jobs.code import snapshot

    pool = pool or queue.database.note(home.POOL, {})
    plan.refuse_impossible(*control.ledger_of(queue, pool), queue.limit_with(pool))
    frozen = snapshot.take(os.getcwd(), snapshot.commands_in(plan)) if extras.snapshot else None
    new = partial(jobs_of, queue.jobs, plan, name, is_file=is_file, remote=home.is_remote(pool))
    return _store(queue, pool, new, after, extras.on_end, frozen)


def _check(queue: home.Queue, pool: Mapping[str, Any], flags: Mapping[str, Any]) -> str:
    """Refuse flags that can never run. Returns a key under which to keep a pass, because the check is slow."""
    priority_in(flags)
    parse_request({"env": flags["env"]} if "env" in flags else {}, spell)
    key = json.dumps({name: value for name, value in flags.items() if name not in ("env", "priority")}, sort_keys=True)
    if queue.is_running and key in queue.database.note(home.ACCEPTED, ()):
        return ""
    from gpulease._jobs.plan.plan import CommandOptions

    options = CommandOptions(flags)
    if refusal := options.refusal(*control.ledger_of(queue, pool), queue.limit_with(pool)):
        raise InputError(refusal.replace("this cluster", "your queue"))
    return "" if options.moves_files else key


def _store(
    queue: home.Queue,
    pool: Mapping[str, Any],
    new: Callable[[Context], list[NewJob]],
    after: Sequence[int],
    on_end: str,
    frozen: Contents | None,
    accepted: str = "",
) -> list[int]:
    database = queue.database
    with database.transaction():
        more = store_snapshot(queue, frozen, os.getcwd(), remote=home.is_remote(pool)) if frozen else {}
        ids = queue.jobs.add(new(more), after)
        if on_end and ids:
            add_on_end(queue.jobs, on_end, queue.jobs.context_id(context_here({})), ids)
        was_on = control.want(queue, pool)
        if accepted:
            database.set_note(home.ACCEPTED, [*database.note(home.ACCEPTED, ()), accepted][-_MOST_ACCEPTED:])
        database.keep_reserve()
        first = queue.jobs.get(ids[0]) if after and ids else None
    try:
        control.launch(queue, was_on=was_on)
    except (OSError, StorageError) as error:  # A failure now would have the job submitted twice.
        notify(f"Warning: it is stored, but the queue may not be running. `gpulease jobs` starts it. {error}", "yellow")
    if first and first["state"] == JobState.SKIPPED:
        notify(f"Note: it is skipped, because {first['reason']}. It runs if a `gpulease retry` of that one succeeds.")
    return ids
