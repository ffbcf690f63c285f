"""The GPUs that a job's own words name.

A fixed CUDA_VISIBLE_DEVICES only says how many it wants. The lease says which.
"""

import os
import re
from collections.abc import Iterable, Sequence

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan.grammar import Command, Contents, Edit, literal, splice
from gpulease._jobs.plan.plan import Job, Plan
from gpulease._model.lease import MASK_VARIABLES
from gpulease._model.text import plural

PREFIX = "GPULEASE_ASKED_"  # Before the variable's name, so that setting it is harmless
_SETTING = re.compile(
    rf"""\b({"|".join(MASK_VARIABLES)})=("[^"]*"|'[^']*'|(?:\$\(\(.*?\)\)|\$\{{.*?\}}|\\"[^"]*"|[^\s;&|"'])*)""",
    re.ASCII,
)
RUN_TEXT = programs.SHELLS | {"eval"}
_PASS_ON = RUN_TEXT | {"env", "time", "parallel", "tmux"}
_WORTH_A_LOOK = re.compile(r"nproc|num.(gpus|proc)|parallel|cuda:|--gpu|--device|xargs|_VISIBLE_")
_COUNT = re.compile(r"--(?:nproc.per.node|num.gpus|num.processes|tensor.parallel.size)[= ]+[\"']?(\d{1,9})\b")
_INDEX = re.compile(
    r"(?:\bcuda:|--(?:gpu|gpu.ids?|device|device.ids?|gpus(?=[= ]\d+[, ]\d))[= ]+[\"']?)(?:\d+[, ])*(\d{1,9})(?![\w.])"
)
_ELSEWHERE = re.compile(r"\b(docker|podman|ssh) .*_VISIBLE_DEVICES=[\"']?\d", re.DOTALL)
_SPREADS = re.compile(r"\bxargs\b[^|]* (-P|--max-procs)|(^|[|;&(]) *parallel ")


def count_of(mask: str) -> int:
    entries = [entry.strip() for entry in mask.strip("\\\"'").split(",")]
    return 0 if entries[0] in ("", "-1") else len(set(filter(None, entries)))


def settings(contents: Contents) -> list[Node]:
    """Return the words that may set a mask: assignments, and the text that is given to env or to another shell."""
    words = [each.node for each in contents.assignments if each.name in MASK_VARIABLES]
    if places_by_hand(contents):
        return []
    if not any(map(_has_mask, [*(each.node for each in contents.commands), *contents.inputs])):
        return list(filter(_has_mask, words))
    feeds_a_shell = any(_reads_commands(each) for each in contents.commands)
    for command in contents.commands:
        if _has_mask(command.node) and (feeds_a_shell or passes_on(command)):
            words += (word for word in command.node.named_children if word.type != "variable_assignment")
    if feeds_a_shell:
        words += contents.inputs
    return list(filter(_has_mask, dict.fromkeys(words)))


def places_by_hand(contents: Contents) -> bool:
    """Return whether it may start programs side by side under different masks. Those stay, for the hook to map."""
    masks = [each for each in contents.assignments if each.name in MASK_VARIABLES]
    is_repeated = len(contents.backgrounds) > 1 or bool(contents.backgrounds and contents.loops)
    return is_repeated or (bool(contents.backgrounds) and len(masks) > 1)


def passes_on(command: Command) -> bool:
    """Return whether the command's words may become a command, or its variables, on this machine."""
    names = (literal(word).rpartition("/")[2] for word in command.node.named_children)
    return command.name in _PASS_ON or (command.name not in programs.ELSEWHERE and not _PASS_ON.isdisjoint(names))


def _reads_commands(command: Command) -> bool:
    is_reader = command.name in programs.SHELLS or command.name == "parallel"
    return is_reader and all(word.startswith("-") or word.isdigit() for word in command.arguments)


def _has_mask(node: Node) -> bool:
    return b"_VISIBLE_DEVICES=" in (node.text or b"")


def set_aside(text: str) -> str:
    for offset in reversed(offsets(text)):
        text = text[:offset] + PREFIX + text[offset:]
    return text


def offsets(text: str) -> list[int]:
    """Return where PREFIX belongs. An empty mask is left to hide the GPUs."""
    return [found.start() for found in _SETTING.finditer(text) if _is_fixed(found) and count_of(found[2])]


def asked_for(text: str) -> list[str]:
    return [found[2] for found in _SETTING.finditer(text) if _is_fixed(found)]


def _is_fixed(found: re.Match[str]) -> bool:
    """Return whether a mask is not made of the lease's own."""
    return not programs.LEASE_VARIABLES.search(found[2])


def set_aside_in(source: bytes, span: range, contents: Contents) -> tuple[str, list[str]]:
    """Return that part of the source with its masks made harmless, and those masks."""
    words = settings(contents)
    asked = [mask for word in words for mask in asked_for(os.fsdecode(source[word.start_byte : word.end_byte]))]
    return os.fsdecode(splice(source, span, renamings(source, words))), asked


def renamings(source: bytes, words: list[Node]) -> list[Edit]:
    texts = ((word.start_byte, source[word.start_byte : word.end_byte].decode("latin-1")) for word in words)
    places = {start + offset for start, text in texts for offset in offsets(text)}
    return [(place, place, PREFIX) for place in places]


def for_all(asked: list[str], commands: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    """Return the masks that count for the job. An empty one before one program says nothing of the others."""
    if all(map(count_of, asked)) or sum(programs.is_work(*each) for each in commands) < 2:
        return asked
    return list(filter(count_of, asked))


def lease(job: Job, source: bytes, contents: Contents, plan: Plan) -> None:
    """Give a job that has no values to fill in the GPUs that its masks and launchers ask for."""
    asked: list[str] = []
    if b"_VISIBLE_DEVICES=" in source:
        job.command, asked = set_aside_in(source, range(len(source)), contents)
    if asked := for_all(asked, ((each.name, each.arguments) for each in contents.commands)):
        tell(plan, job.line, asked[-1])
    job.options = job.options.for_command(job.text, mask_size=most(asked))


def tell(plan: Plan, line: int, mask: str) -> None:
    mask = mask.strip("\"'")
    if "$" in mask or "`" in mask:
        text = f"CUDA_VISIBLE_DEVICES={mask} is left out: the job sees the GPUs that it leases, as its options ask."
        plan.note(line, text, "unknown mask")
    elif count_of(mask):
        text = f"CUDA_VISIBLE_DEVICES={mask} asks for {plural(count_of(mask), 'GPU')}, and the lease decides which."
        plan.note(line, f"{text} To choose, use --pin.", "mask")


def most(masks: list[str]) -> int | None:
    """Return the size of the largest mask, or None if only the job can tell."""
    return max((count_of(mask) for mask in masks if "$" not in mask and "`" not in mask), default=None)


def note_misfits(plan: Plan) -> None:
    for job in plan.jobs:
        gpus = job.options.request.gpu_count
        if not gpus or not _WORTH_A_LOOK.search(job.text):
            continue
        has = f"the job leases {plural(gpus, 'GPU')}"
        found = _COUNT.search(job.text)
        if found and int(found[1]) > gpus:
            plan.note(job.line, f"this has {found[0]}, but {has}. To ask for more, use --gpus-per-task.", "count")
        found = _INDEX.search(job.text)
        if found and int(found[1]) >= gpus:
            plan.note(job.line, f"this has {found[0]}, but {has}, and its GPUs are numbered from 0.", "index")
        if _ELSEWHERE.search(job.text):
            plan.note(job.line, "this hands CUDA_VISIBLE_DEVICES on to where the lease does not reach.", "handed on")
        if _SPREADS.search(job.text):
            text = "this is one job, so all that it starts shares its lease. Write it as a loop."
            plan.note(job.line, text, "spreads")
