"""Showing users' text, and their programs' output, as text and nothing else."""

import re

from gpulease._model.errors import InputError

LONGEST_ARGUMENT = 128 * 1024 - 1  # Linux's own limit, in bytes
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_colour(output: str) -> str:
    return _COLOUR_CODE.sub("", output)


def as_sentence(reason: str) -> str:
    return f"It {reason}" if reason[:1].islower() else reason


def check_length(argument: str) -> None:
    if len(argument.encode(errors="replace")) > LONGEST_ARGUMENT:
        raise InputError("The command is longer than Linux allows (128 KiB). Put it in a script and run that.")
