"""Making the queue's jobs from what is submitted, and changing them for a retry."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpulease._host.child.process_limits import ProcessLimits
from gpulease._host.child.submitter import for_jobs, present_umask
from gpulease._jobs.plan.flags import NO_RESOURCES, override, priority_in
from gpulease._jobs.queue import home
from gpulease._jobs.store.database import AMONG
from gpulease._jobs.store.jobs import CHECK, Jobs, NewJob

if TYPE_CHECKING:
    from gpulease._jobs.code.snapshot import Contents
    from gpulease._jobs.plan.plan import Plan

Context = dict[str, Any]


def context_here(flags: Mapping[str, Any]) -> Context:
    """Return what a job takes from this process."""
    inherited = {"environ": for_jobs(os.environ), "umask": present_umask(), "limits": ProcessLimits.of_this_process()}
    return {
        "flags": {name: value for name, value in flags.items() if name != "priority"},
        "folder": os.getcwd(),
        **inherited,
    }


def kind_of(flags: Mapping[str, Any]) -> str:
    return json.dumps({option: value for option, value in flags.items() if option not in NO_RESOURCES}, sort_keys=True)


def job_of(jobs: Jobs, flags: Mapping[str, Any], command: str, name: str, more: Context) -> NewJob:
    """Return a job with this process's folder, environment, umask and limits, and with `more` in its context."""
    context = jobs.context_id(context_here(flags) | more)
    return NewJob(command, name, priority_in(flags), context, {"command": command}, kind_of(flags))


def jobs_of(jobs: Jobs, plan: Plan, name: str, more: Context, *, is_file: bool, remote: bool) -> list[NewJob]:
    """Return the plan's steps. Add them in this transaction, because they know their ids."""
    from gpulease._jobs.plan.plan import Check, Job, place
    from gpulease._jobs.watch.logs import FOLDER, shared_watch_folder

    like = cache(lambda options: job_of(jobs, options.flags, "", "", more))
    places = {step: number for number, step in enumerate(plan.steps)}
    first_id = jobs.next_id()
    own = os.urandom(8).hex()
    folder = shared_watch_folder(own) if remote else str(jobs.database.folder / FOLDER / own)

    def new_job(job: Job, terms: Mapping[str, object]) -> NewJob:
        details: dict[str, object] = {"command": job.command, "text": job.text if job.text != job.command else None}
        details |= {"set_up": job.set_up, "lead": job.earlier_in_pass, "terms": terms, **job.shell._asdict()}
        details["params"] = dict(job.params)
        where = f"line {place(job.line, job.label)}" if is_file else job.label
        title = " ".join(filter(None, [name, where]))
        details = {key: value for key, value in details.items() if value}
        return like(job.options)._replace(command=job.text, name=title, details=details, is_needed=job.is_needed)

    ids = first_id, first_id + plan.size
    new = []
    for step in plan.steps:
        after = [places[earlier] for earlier in step.after]
        if isinstance(step, Job):
            terms = step.terms(plan, folder, str(first_id + step.number), first_id)._asdict() | {"submission": ids}
            new.append(new_job(step, {key: value for key, value in terms.items() if value})._replace(after=after))
        elif isinstance(step, Check):
            spare = new_job(step.spare, {})
            details = {"looks": step.looks, "spare": spare, "ids": ids}
            new.append(NewJob(None, context=spare.context, details=details, kind=CHECK, after=after))
        else:
            new.append(NewJob(None, after=after))
    return new


def store_snapshot(queue: home.Queue, contents: Contents, folder: str, *, remote: bool) -> Context:
    """Store it, and return what a context needs of it. Call it in the transaction that adds its jobs."""
    from gpulease._jobs.code.snapshot import FOLDER

    parent = Path(folder, f".gpulease-{FOLDER}-{queue.folder.name}") if remote else queue.folder / FOLDER
    queue.database.set_note(home.SNAPSHOTS, sorted({*queue.database.note(home.SNAPSHOTS, ()), str(parent)}))
    return {"snapshot": contents.store(parent)._asdict() | {"version": contents.version}}


def remove_unused_snapshots(queue: home.Queue) -> None:
    database = queue.database
    if parents := database.note(home.SNAPSHOTS):
        from gpulease._jobs.code.snapshot import remove_unused

        with database.transaction():  # So that no `submit` is between its snapshot and its jobs
            texts = database.rows("SELECT value FROM contexts WHERE instr(value, '\"snapshot\"')")
            in_use = {json.loads(text).get("snapshot", {}).get("folder") for (text,) in texts}
            for parent in parents:
                remove_unused(Path(parent), in_use)


def remove_unused_records(jobs: Jobs) -> None:
    """Remove what watched jobs have recorded, unless a retry would need it. Call it in a transaction."""
    from gpulease._jobs.watch.logs import FOLDER, remove

    if not jobs.any_going_on():
        needed = set(map(os.path.basename, jobs.progress.folders_for_retries()))
        for folder in (jobs.database.folder / FOLDER).glob("*"):
            if folder.name not in needed:
                remove(str(folder))


def contexts_of(jobs: Jobs, ids: Collection[int]) -> list[tuple[Context, list[int]]]:
    """Return each context of these jobs, with the jobs that have it."""
    query = """
        SELECT value, json_group_array(jobs.id) FROM jobs JOIN contexts ON contexts.id = context
        WHERE jobs.id IN (SELECT each.value FROM json_each(?) AS each) GROUP BY context"""
    return [(json.loads(text), json.loads(those)) for text, those in jobs.database.rows(query, json.dumps(list(ids)))]


def change_jobs(jobs: Jobs, ids: Sequence[int], context: Context, flags: Mapping[str, Any]) -> None:
    """Give the jobs this context, with these flags in place of its own."""
    merged = override(context["flags"], {name: value for name, value in flags.items() if name != "priority"})
    values = jobs.context_id(context | {"flags": merged}), kind_of(merged), json.dumps(ids)
    jobs.database.rows(f"UPDATE jobs SET context = ?, kind = ? WHERE id {AMONG}", *values)
