"""`gpulease submit` and `gpulease run --detach`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpulease._cli.plain import tell
from gpulease._cli.queue import control
from gpulease._cli.queue.ids import parse_ids
from gpulease._cli.typed import note_late_flags, refuse_unrunnable
from gpulease._host.calls.launchers import with_launchers
from gpulease._jobs.plan.flags import priority_in, spell
from gpulease._jobs.plan.words import check_words, line_of
from gpulease._jobs.queue import home
from gpulease._jobs.queue.submission import job_of, jobs_of
from gpulease._jobs.store.jobs import NewJob, State
from gpulease._model.errors import InputError
from gpulease._model.options import parse_request

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Plan

_MOST_ACCEPTED = 50
_LONGEST_NAME = 200
_LONGEST_HEAD = 1 << 16
_SBATCH_HEAD = re.compile(rb"(\xef\xbb\xbf)?(?!#!.*(python|zsh|csh|fish))(?>\s*+(?!#SBATCH\s)#.*+)*+\s*#SBATCH\s")
_NEEDS_THE_GRAMMAR = re.compile(r"_VISIBLE_DEVICES=|\btee\b")


def submit(
    words: Sequence[str],
    flags: Mapping[str, Any],
    params: Sequence[str],
    tables: Sequence[str],
    *,
    name: str,
    after: Sequence[str],
) -> None:
    check_words(words)
    earlier = parse_ids(after)
    if len(name) > _LONGEST_NAME:
        raise InputError(f"--name may have {_LONGEST_NAME} characters. Shorten it.")
    note_late_flags(words)
    queue = control.open_for_work({})
    pool = queue.database.note(home.POOL, {})
    sets_path = any(each.startswith("PATH=") for each in flags.get("env", ()))
    script = None if params or tables else _sbatch_script(words)
    if not (script or home.is_remote(pool) or "inputs" in flags or sets_path):
        refuse_unrunnable(words, is_sweep=bool(params or tables))
    if script or params or tables or _NEEDS_THE_GRAMMAR.search(line := line_of(words)):
        from gpulease._jobs.plan import sweep
        from gpulease._jobs.plan.options import CommandOptions
        from gpulease._jobs.plan.sbatch import read_sbatch

        options = CommandOptions(flags)
        if script:
            plan = read_sbatch(script[0], options, script[1:])
        else:
            plan = (
                sweep.plan_sweep(words, params, tables, options) if params or tables else sweep.plan_one(words, options)
            )
        for note in plan.notes:
            tell(f"Note: {note}")
        ids = submit_plan(queue, plan, pool, name=name or plan.job_name, after=earlier, is_file=False)
    else:
        variables = dict(each.partition("=")[::2] for each in flags.get("env", ()))
        flags = with_launchers(flags, line, os.getcwd(), variables)
        accepted = _check(queue, pool, flags)
        ids = _store(queue, pool, lambda: [job_of(queue.jobs, flags, line, name)], earlier, accepted)
    print(*ids, sep="\n")


def _sbatch_script(words: Sequence[str]) -> Sequence[str] | None:
    """Its name and arguments, if that is what they run."""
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
    return _store(queue, pool, lambda: jobs_of(queue.jobs, plan, name, is_file=is_file), after)


def _check(queue: home.Queue, pool: Mapping[str, Any], flags: Mapping[str, Any]) -> str:
    """The whole check takes three times as long as the rest, so its result is kept. Returns what to keep."""
    priority_in(flags)
    parse_request({"env": flags["env"]} if "env" in flags else {}, spell)
    key = json.dumps({name: value for name, value in flags.items() if name not in ("env", "priority")}, sort_keys=True)
    if queue.is_running and key in queue.database.note(home.ACCEPTED, ()):
        return ""
    from gpulease._jobs.plan.options import CommandOptions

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
        control.want(queue, pool)
        if accepted:
            database.set_note(home.ACCEPTED, [*database.note(home.ACCEPTED, ()), accepted][-_MOST_ACCEPTED:])
    control.launch(queue)
    if after and ids and (first := queue.jobs.get(ids[0]))["state"] == State.SKIPPED:
        tell(f"Note: it is skipped, because {first['reason']}. It runs if a `gpulease retry` of that one succeeds.")
    return ids
