"""`gpulease cancel` and `priority`, on the queue or on a run."""

from gpulease._cli.flags import CommandParser, parse_id, parse_ranges
from gpulease._cli.target import Target
from gpulease._jobs.plan.flags import priority_in
from gpulease._jobs.store.jobs import JobState
from gpulease._model.errors import InputError
from gpulease._model.text import plural
from gpulease._report.output import notify


def cancel(parser: CommandParser) -> None:
    """Stop jobs, or keep them from starting. The jobs that come after them are skipped."""
    parser.add_positional("ID", "Such as 7 or 10-20.", nargs="*")
    parser.add_flag("--all", "", "Cancel all that wait or run.")
    args = parser.parse("--run-dir")
    ranges = parse_ranges(args.id)
    if bool(ranges) == args.all:
        raise InputError("Give the ids of the jobs to cancel, as in 7 or 10-20, or else --all.")
    target = Target(args.run_dir)
    before = target.jobs.cancel(target.jobs.within(ranges) or target.jobs.ids_in(JobState.WAITING, JobState.RUNNING))
    target.wait_until_heard()
    late = {id: state for id, state in before.items() if state.has_ended and state is not JobState.SKIPPED}
    if late:
        id, state = next(iter(late.items()))
        more = f", and so had {len(late) - 1:,} more" if len(late) > 1 else ""
        notify(f"Job {id} had ended already ({state}){more}.")
    print(f"Cancelled {plural(len(before) - len(late), 'job')}.")


def priority(parser: CommandParser) -> None:
    """Move a job up or down."""
    parser.takes_negative_numbers = True
    parser.add_positional("ID", "As `gpulease jobs` shows it.")
    parser.add_positional("N", "Higher runs first.")
    args = parser.parse("--run-dir")
    id = parse_id(args.id)
    value = priority_in({"priority": args.n}, "The priority")
    target = Target(args.run_dir)
    target.jobs.set_priority(id, value)
    target.wait_until_heard()
    print(f"Job {id} has priority {value}.")
