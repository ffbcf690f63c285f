"""The comments that mean something: `#gpulease` lines, and those that only seem to."""

import re
from collections.abc import Mapping

from gpulease._jobs.plan.directive import parse_directive
from gpulease._jobs.plan.flags import override
from gpulease._jobs.plan.grammar import contents_of
from gpulease._jobs.plan.options import CommandOptions
from gpulease._jobs.plan.parser import parse
from gpulease._jobs.plan.plan import Plan
from gpulease._jobs.plan.text import as_str
from gpulease._model.errors import InputError

_DIRECTIVE = re.compile(rb"#gpulease(?=\s|-|$)", re.IGNORECASE)
_NEAR_DIRECTIVE = re.compile(rb"#(\s+gpulease|\s*gpulease:)\s*--(?!help|version)", re.IGNORECASE)
_FOR_A_BATCH_SYSTEM = re.compile(rb"#(PBS|BSUB)\s")


def read_comment(comment: bytes, line: int, flags: Mapping[str, object], plan: Plan) -> CommandOptions | None:
    """The options that a comment on a line of its own sets, over the command line's `flags`."""
    if directive := _DIRECTIVE.match(comment):
        words = b": " + comment[directive.end() :]
        remarks = contents_of([parse(words)]).comments
        words = words[2 : remarks[0].start_byte if remarks else None]
        return CommandOptions(override(flags, parse_directive(as_str(words))), line)
    if _NEAR_DIRECTIVE.match(comment):
        raise InputError("Start the line with '#gpulease ' to set options, or with '##' for a comment.")
    if other := _FOR_A_BATCH_SYSTEM.match(comment):
        plan.note(line, f"#{as_str(other[1])} lines are not read. Ask for a job's GPUs on a #gpulease line.")
    return None


def check_remark(comment: bytes, line: int, plan: Plan) -> None:
    """For a comment that follows a command, or lies inside one job."""
    if _DIRECTIVE.match(comment) or _NEAR_DIRECTIVE.match(comment):
        plan.note(line, "this #gpulease has no effect. Put it on a line of its own, above the job.")


def note_unused(options: CommandOptions, plan: Plan) -> None:
    text = "these options apply to no command, because the next #gpulease line replaces them. Put all on one line."
    plan.note(options.line, text)
