"""`gpulease submit` and `gpulease run --detach`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpulease._cli.flags import CommandParser, max_failures, note_late_flags, parse_ids, refuse_unrunnable, task_flags
from gpulease._host.calls.launchers import with_launchers
from gpulease._jobs.plan.flags import priority_in, spell
from gpulease._jobs.plan.text import check_words, line_of
from gpulease._jobs.queue import control, home
from gpulease._jobs.queue.control import job_of, jobs_of
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import JobState, NewJob
from gpulease._model.errors import InputError
from gpulease._model.options import parse_request
from gpulease._report.output import notify

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Plan

_MOST_ACCEPTED = 50
_LONGEST_NAME = 200
_LONGEST_HEAD = 1 << 16
_SBATCH_HEAD = re.compile(rb"(\xef\xbb\xbf)?(?!#!.*(python|zsh|csh|fish))(?>\s*+(?!#SBATCH\s)#.*+)*+\s*#SBATCH\s")
_NEEDS_THE_GRAMMAR = re.compile(r"_VISIBLE_DEVICES=|\btee\b")


def submit(parser: CommandParser) -> None:
    """Add a command to your lasting queue, and print its id.

    It runs in this folder and with this environment, also after you log out.
    """
    parser.add_command_words()
    parser.add_flag("--after", "ID,ID", "Start only once these have succeeded.", repeats=True)
    parser.add_flag("--name", "NAME", "For `gpulease jobs` to show.", default="")
    parser.add_task_flags(gpus_alias=True)
    args = parser.parse("--param", "--params", "--max-failures")
    words = args.command
    flags = task_flags(args)
    is_sweep = bool(args.param or args.params)
    check_words(words)
    earlier = parse_ids(args.after)
    most_failures = max_failures(args)
    if len(args.name) > _LONGEST_NAME:
        raise InputError(f"--name may have {_LONGEST_NAME} characters. Shorten it.")
    note_late_flags(words)
    queue = control.open_for_work({})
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
        ids = submit_plan(queue, plan, pool, name=args.name or plan.job_name, after=earlier, is_file=False)
    else:
        variables = dict(each.partition("=")[::2] for each in flags.get("env", ()))
        flags = with_launchers(flags, line, os.getcwd(), variables)
        accepted = _check(queue, pool, flags)
        ids = _store(queue, pool, lambda: [job_of(queue.jobs, flags, line, args.name)], earlier, accepted)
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


def submit_plan(
    queue: home.Queue, plan: Plan, pool: Mapping[str, Any], *, name: str, after: Sequence[int] = (), is_file: bool
) -> list[int]:
    pool = pool or queue.database.note(home.POOL, {})
    ledger, advice = control.ledger_of(queue, pool, has_pins=any(each.request.pin for each in plan.options()))
    plan.refuse_impossible(ledger, advice)
    remote = home.is_remote(pool)
    return _store(queue, pool, lambda: jobs_of(queue.jobs, plan, name, is_file=is_file, remote=remote), after)


def _check(queue: home.Queue, pool: Mapping[str, Any], flags: Mapping[str, Any]) -> str:
    """Refuse flags that can never run. Returns a key under which to keep a pass, because the check is slow."""
    priority_in(flags)
    parse_request({"env": flags["env"]} if "env" in flags else {}, spell)
    key = json.dumps({name: value for name, value in flags.items() if name not in ("env", "priority")}, sort_keys=True)
    if queue.is_running and key in queue.database.note(home.ACCEPTED, ()):
        return ""
    from gpulease._jobs.plan.plan import CommandOptions

    options = CommandOptions(flags)
    ledger, advice = control.ledger_of(queue, pool, has_pins=bool(options.request.pin))
    if refusal := ledger.refusal(options.demand):
        raise InputError(f"{refusal.replace('this cluster', 'your queue')}\n{advice}".strip())
    return "" if options.moves_files else key


def _store(
    queue: home.Queue,
    pool: Mapping[str, Any],
    new: Callable[[], list[NewJob]],
    after: Sequence[int],
    accepted: str = "",
) -> list[int]:
    database = queue.database
    with database.transaction():
        ids = queue.jobs.add(new(), after)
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
