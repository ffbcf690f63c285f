"""Reading a `#gpulease` line."""

import argparse
import shlex
from typing import NoReturn

from gpulease._jobs.plan.flags import FLAGS, spell
from gpulease._model.errors import InputError


def parse_directive(text: str) -> dict[str, object]:
    """The flags on a `#gpulease` line, less its comment. Unlike Typer, argparse takes several values after one flag."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, flag in FLAGS.items():
        if flag.repeats:
            parser.add_argument(spell(name), dest=name, action="extend", nargs="+")
        else:
            action = "store" if flag.metavar else argparse.BooleanOptionalAction
            parser.add_argument(spell(name), dest=name, action=action)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    flags, unknown = parser.parse_known_args(words)
    if unknown:
        raise InputError(f"{unknown[0]!r} is not an option of a command. These are: {', '.join(map(spell, FLAGS))}.")
    return vars(flags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.")
