"""From a command or a plan to the queue's stored jobs."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpulease._jobs.plan.flags import NO_RESOURCES, priority_in
from gpulease._jobs.queue.environment import for_jobs
from gpulease._jobs.store.jobs import CHECK, Jobs, NewJob

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Plan


def job_of(jobs: Jobs, flags: Mapping[str, Any], command: str, name: str) -> NewJob:
    """With this process's folder and environment."""
    os.umask(umask := os.umask(0o077))
    own = {option: value for option, value in flags.items() if option != "priority"}
    context = jobs.context_id({"flags": own, "folder": os.getcwd(), "environ": for_jobs(os.environ), "umask": umask})
    kind = json.dumps({option: value for option, value in flags.items() if option not in NO_RESOURCES}, sort_keys=True)
    return NewJob(command, name, priority_in(flags), context, {"command": command}, kind)


def jobs_of(jobs: Jobs, plan: Plan, name: str, *, is_file: bool) -> list[NewJob]:
    from gpulease._jobs.plan.plan import Job, place
    from gpulease._jobs.script.files import Check

    like = {options: job_of(jobs, options.flags, "", "") for options in plan.options()}
    places, new = {step: number for number, step in enumerate(plan.steps)}, []
    for step in plan.steps:
        after = [places[earlier] for earlier in step.after]
        if isinstance(step, Job):
            details = {"command": step.command, "text": step.text if step.text != step.command else None}
            details |= {"set_up": step.set_up, "lead": step.lead, **step.shell._asdict()}  # type: ignore[dict-item]
            where = f"line {place(step.line, step.label)}" if is_file else step.label
            new.append(
                like[step.options]._replace(
                    command=step.text,
                    name=" ".join(filter(None, [name, where])),
                    details={key: value for key, value in details.items() if value},
                    is_needed=step.is_needed,
                    after=after,
                )
            )
        elif isinstance(step, Check):
            seen = {"where": step.where, "word": step.word, "look": step.look.name, "seen": step.seen}
            new.append(NewJob(None, details=seen | {"path": os.path.abspath(step.path)}, kind=CHECK, after=after))
        else:
            new.append(NewJob(None, after=after))
    return new
