"""A fixed CUDA_VISIBLE_DEVICES in a job only says how many GPUs it wants. The lease says which."""

import os
import re
from collections.abc import Iterator

from tree_sitter import Node

from gpulease._batch import programs
from gpulease._batch.grammar import Contents
from gpulease._batch.plan import Job, Plan
from gpulease._model.gpu import MASK_VARIABLES
from gpulease._model.units import plural

PREFIX = "GPULEASE_ASKED_"  # Before the variable's name, so that setting it is harmless
_SETTING = re.compile(
    rf"""\b({"|".join(MASK_VARIABLES)})=("[^"]*"|'[^']*'|(?:\$\(\(.*?\)\)|\$\{{.*?\}}|[^\s;&|"'])*)""", re.ASCII
)
_RUN_TEXT = programs.SHELLS | {"eval"}


def count_of(mask: str) -> int:
    entries = [entry.strip() for entry in mask.strip("\"'").split(",")]
    return 0 if entries[0] in ("", "-1") else len(set(filter(None, entries)))


def settings(contents: Contents) -> Iterator[Node]:
    """The words that may set a mask: assignments, and the text that is given to env or to another shell."""
    words = [each.node for each in contents.assignments if each.name in MASK_VARIABLES]
    for command in contents.commands:
        if runs_text(command.name) or (command.node.text or b"").removeprefix(b"nohup ").startswith(b"env "):
            words += (word for word in command.node.named_children if word.type != "variable_assignment")
    return (word for word in words if b"_VISIBLE_DEVICES=" in (word.text or b""))


def runs_text(program: str) -> bool:
    return program in _RUN_TEXT


def set_aside(text: str) -> str:
    for offset in reversed(offsets(text)):
        text = text[:offset] + PREFIX + text[offset:]
    return text


def offsets(text: str) -> list[int]:
    """Where PREFIX belongs. An empty mask is left to hide the GPUs."""
    return [found.start() for found in _SETTING.finditer(text) if _is_fixed(found) and count_of(found[2])]


def asked_for(text: str) -> list[str]:
    """The masks that this text sets."""
    return [found[2] for found in _SETTING.finditer(text) if _is_fixed(found)]


def _is_fixed(found: re.Match[str]) -> bool:
    """Not if it is made of the lease's own."""
    return not programs.LEASE_VARIABLES.search(found[2])


def lease(job: Job, source: bytes, contents: Contents, plan: Plan) -> None:
    """For a job that has no values to fill in."""
    asked: list[str] = []
    for word in sorted(settings(contents), key=lambda word: -word.start_byte):
        text = os.fsdecode(source[word.start_byte : word.end_byte])
        asked += asked_for(text)
        source = source[: word.start_byte] + os.fsencode(set_aside(text)) + source[word.end_byte :]
    if asked:
        job.command, job.options = os.fsdecode(source), job.options.with_gpus(most(asked))
        tell(plan, job.line, asked[-1])


def tell(plan: Plan, line: int, mask: str) -> None:
    mask = mask.strip("\"'")
    if "$" in mask or "`" in mask:
        text = f"CUDA_VISIBLE_DEVICES={mask} is left out: the job sees the GPUs that it leases, as its options ask."
        plan.note(line, text, "unknown mask")
    else:
        text = f"CUDA_VISIBLE_DEVICES={mask} asks for {plural(count_of(mask), 'GPU')}, and the lease decides which."
        plan.note(line, f"{text} To choose, use --pin.", "mask")


def most(masks: list[str]) -> int | None:
    """None if only the job can tell."""
    return max((count_of(mask) for mask in masks if "$" not in mask and "`" not in mask), default=None)
