"""`gpulease retry`, on the queue or on a run."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from gpulease._cli.flags import CommandParser, parse_ranges, task_flags
from gpulease._cli.target import Target
from gpulease._jobs.code import snapshot
from gpulease._jobs.plan.flags import override, priority_in
from gpulease._jobs.plan.plan import CommandOptions, Job, Plan
from gpulease._jobs.queue import control, home
from gpulease._jobs.queue.submission import Context, change_jobs, contexts_of, store_snapshot
from gpulease._jobs.run.folder import read_flags
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._jobs.store.listing import storable
from gpulease._model.errors import InputError
from gpulease._model.text import plural
from gpulease._report.output import notify


def retry(parser: CommandParser) -> int:
    """Run ended jobs again, and then those skipped because of them.

    The options that you give replace theirs, as in: gpulease retry 7 --gpus 2
    Jobs of a run that has ended run in this terminal, as under `run --resume`.
    """
    parser.group_rare_flags()
    parser.add_positional("ID", "Such as 7 or 10-20.", nargs="*")
    parser.add_flag("--failed", "", "Retry all that have failed.")
    parser.add_task_flags(gpus_alias=True)
    args = parser.parse("--snapshot", "--run-dir")
    ranges = parse_ranges(args.id)
    if bool(ranges) == args.failed:
        raise InputError("Give the ids of the jobs to run again, or else --failed.")
    flags = task_flags(args)
    CommandOptions(flags)  # It refuses bad values.
    target = Target(args.run_dir)
    ids = target.jobs.within(ranges) or target.jobs.ids_in(JobState.FAILED)
    if target.queue:
        _retry_in_queue(ids, flags, takes_snapshot=args.snapshot)
    elif ids and not _retry_in_live_run(target, ids, flags, takes_snapshot=args.snapshot):
        return _run_again(args.run_dir.absolute(), target.jobs, ids, flags, takes_snapshot=args.snapshot)
    print(f"Queued {plural(len(ids), 'job')} again.")
    return 0


def _priority(flags: Mapping[str, Any]) -> int | None:
    return priority_in(flags) if "priority" in flags else None


def _retry_in_queue(ids: Sequence[int], flags: Mapping[str, Any], *, takes_snapshot: bool) -> None:
    queue = control.open_for_work({}, must_be_current=takes_snapshot)
    if not ids:
        return
    pool = queue.database.note(home.POOL, {})
    groups = [(*each, flags) for each in contexts_of(queue.jobs, ids)]
    if takes_snapshot:  # Those that come back with them should not run the old one.
        skipped = set(queue.jobs.ids_in(JobState.SKIPPED)).difference(ids)
        followers = skipped and skipped.intersection(each for id in ids for each in queue.jobs.with_followers(id))
        groups += (
            (context, those, {}) for context, those in contexts_of(queue.jobs, followers) if "snapshot" in context
        )
    room = (*control.ledger_of(queue, pool), queue.limit_with(pool)) if flags else None
    frozen = []
    for context, those, changes in groups:
        options = CommandOptions(override(context["flags"], changes), folder=context["folder"])
        if room and (refusal := options.refusal(*room)):
            raise InputError(f"Job {those[0]}: {refusal.replace('this cluster', 'your queue')}")
        if options.shipment.inputs and (takes_snapshot or "snapshot" in context):
            raise InputError(snapshot.WITH_INPUTS)
        frozen.append(_take_snapshot(queue.jobs, context, those) if takes_snapshot else None)
    with queue.database.transaction():
        for (context, those, changes), contents in zip(groups, frozen, strict=True):
            more = store_snapshot(queue, contents, context["folder"], remote=home.is_remote(pool)) if contents else {}
            if more or changes:
                change_jobs(queue.jobs, those, context | more, changes)
        queue.jobs.retry(ids, _priority(flags))
        was_on = control.want(queue, pool)
    if not takes_snapshot and (those := [those[0] for context, those, _ in groups if "snapshot" in context]):
        notify(f"Note: job {those[0]} runs its earlier snapshot again. For the code as it is now, add --snapshot.")
    control.launch(queue, was_on=was_on)


def _take_snapshot(jobs: Jobs, context: Context, ids: Sequence[int]) -> snapshot.Contents:
    commands = []
    for id in ids:
        details = json.loads(jobs.database.value("SELECT details FROM jobs WHERE id = ?", id))
        variables = context["environ"] | details.get("env", {})
        text = "\n".join(details.get(name, "") for name in ("set_up", "command", "text"))
        commands.append(snapshot.Command(text, details.get("folder") or context["folder"], variables))
    return snapshot.take(context["folder"], commands)


def _retry_in_live_run(target: Target, ids: Sequence[int], flags: Mapping[str, Any], *, takes_snapshot: bool) -> bool:
    """Give the jobs back to their run, and return whether it is there to take them."""
    if not target.keep_up():
        return False
    if takes_snapshot:
        raise InputError("A run that goes on keeps its code. Give --snapshot once it has ended.")
    with target.jobs.database.transaction():
        target.jobs.retry(ids, _priority(flags))
        target.jobs.add_flags(ids, flags)
    target.wait_until_heard()
    return target.keep_up() or not target.jobs.has_changes()


def _run_again(folder: Path, jobs: Jobs, ids: Sequence[int], flags: Mapping[str, Any], *, takes_snapshot: bool) -> int:
    from gpulease._cli.run import Source, run_source

    earlier = read_flags(folder)
    origin = dict(earlier.source or {})
    if not origin or origin["words"][0] == "-" or not os.path.isdir(origin["folder"]):
        raise InputError(f"The commands of {folder} cannot be read again from here. Give its `gpulease run` --resume.")
    rows = list(map(jobs.get, ids))
    jobs.database.close()

    def choose(plan: Plan) -> set[Job]:
        plan.max_failures = 0
        chosen = {_job_in(plan, row) for row in rows}
        for job in chosen if flags else ():
            job.options = job.options.with_flags(flags)
        return chosen

    if earlier.snapshot and not takes_snapshot:
        notify("Note: the run has ended, so these jobs get a new snapshot, of the code as it is now.")
    os.chdir(origin.pop("folder"))
    given = earlier._replace(snapshot=earlier.snapshot or takes_snapshot)
    return run_source(Source(**origin), given, Path(os.path.relpath(folder)), resume=True, choose=choose)


def _job_in(plan: Plan, row: Mapping[str, Any]) -> Job:
    """Return the job that a row of the earlier list stands for. An edit of the script may have moved it."""
    same_place = plan.jobs[row["id"] - 1 : row["id"]]
    for job in chain(same_place, plan.jobs):
        if storable(job.text) == row["command"] and row["name"].endswith(storable(job.label) + ")" * bool(job.label)):
            return job
    raise InputError(f"Job {row['id']} is no longer in {plan.name}. Give its `gpulease run` --resume.")
