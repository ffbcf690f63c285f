"""The parser of flags, and the options of a task as flags: on the command line, or on a `#gpulease` line."""

import argparse
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gpulease._model.errors import InputError
from gpulease._model.options import ABOUT_GPUS, OPTIONS
from gpulease._model.text import MOST_COUNT, parse_count


class Flag(NamedTuple):
    metavar: str  # Empty for a switch
    help: str
    repeats: bool = False
    type: type = str


FLAGS = {name: Flag(option.metavar, option.help, option.repeats) for name, option in OPTIONS.items()} | {
    "ranks": Flag("N", "Start each command N times together, as torchrun does."),
    "retries": Flag("N", "Try a failed command again, up to N times."),
    "priority": Flag("N", "Higher runs first (default 0)."),
    "inputs": Flag("PATHS", "Send these files and folders, and run in a scratch folder.", repeats=True),
    "outputs": Flag("PATHS", "Bring these files and folders back.", repeats=True),
}
NEED_A_CLUSTER = ("ranks", "inputs", "outputs", "exclusive", "grow_on_oom")  # So `exec` has none of them.
NO_RESOURCES = ("env", "priority", "retries", "timeout", "grace", "stop_signal")  # They do not decide where it fits.
_GROUPS = {  # In the order of the help. All other flags come first.
    "Each job's needs": "--gpu-memory --pin --host --model --cpus --memory --exclusive --grow-on-oom --ranks",
    "Stopping and trying again": "--grace --stop-signal --preemptible --max-failures",
    "Variables and files": "--env --inputs --outputs --params",
    "Where the jobs run": "--devices --simulate --hosts --cluster-file --interface",
    "Slurm": (
        "--slurm --jobs --partition --account --time --gpu-type --job-cpus --job-memory --module --sbatch --require"
    ),
}
_USAGE = {None: "{}", "?": "[{}]", "*": "[{}...]", "+": "{}..."}  # By argparse's nargs
VALUE_MARK = "\0"  # argparse cannot take a word that begins with this for a flag, and no real argument holds it.


class FlagParser(argparse.ArgumentParser):
    """An argparse parser that allows no abbreviations, and raises InputError."""

    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, allow_abbrev=False, **options)
        self.takes_value: dict[str, bool] = {}  # By each spelling of each flag
        # Adding to a group is also faster: the parser itself would build a help formatter each time.
        self._argument_group = self.add_argument_group("Arguments")
        self._flag_group = self.add_argument_group("Options")
        self._groups: dict[str, argparse._ArgumentGroup] = {}  # By flag

    def group_rare_flags(self) -> None:
        """Have the help show the common flags first, and the rest under headings. Call it before adding any."""
        for title, names in _GROUPS.items():
            self._groups |= dict.fromkeys(names.split(), self.add_argument_group(title))

    def add_positional(self, metavar: str, help: str, type: type = str, dest: str = "", **options: Any) -> None:
        if options.get("nargs") == "*":
            options["default"] = []  # Without one, older Pythons call the argument required.
        self.usage = f"{self.usage} {_USAGE[options.get('nargs')].format(metavar)}"
        convert = partial(_convert, type)
        self._argument_group.add_argument(dest or metavar.lower(), metavar=metavar, help=help, type=convert, **options)

    def add_flag(
        self, names: str, metavar: str, help: str, repeats: bool = False, type: type = str, **options: Any
    ) -> None:
        """Add a flag, whose spellings are separated by spaces. With no `metavar` it is a switch."""
        defaults: dict[str, Any] = {"action": "store_true"}
        if metavar:
            defaults = {"action": "append" if repeats else "store", "metavar": metavar, "type": partial(_convert, type)}
        self._groups.get(names, self._flag_group).add_argument(*names.split(), help=help, **defaults | options)
        self.takes_value |= dict.fromkeys(names.split(), bool(metavar))

    def add_task_flags(self, *, gpus_alias: bool = False, hidden: Collection[str] = ()) -> None:
        """Add the flags of a task. Each value is stored as `task_NAME`, and is None unless it was given."""
        for name, flag in FLAGS.items():
            names = f"--gpus {spell(name)}" if gpus_alias and name == "gpus" else spell(name)
            help = flag.help if flag.help and name not in hidden else argparse.SUPPRESS
            self.add_flag(names, flag.metavar, help, flag.repeats, dest=f"task_{name}", default=None)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.")


def _convert(kind: type, text: str) -> Any:
    text = text.removeprefix(VALUE_MARK)
    if kind is Path and os.path.exists(text) and not os.access(text, os.R_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not readable")
    try:
        return int(text.removesuffix(".0")) if kind is int else kind(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def spell(name: str) -> str:
    return "--gpus-per-task" if name == "gpus" else f"--{name.replace('_', '-')}"


def value_of(name: str, typed: Any) -> Any:
    """Return a flag's text as the value that the Python option would have."""
    if FLAGS[name].metavar == "N":
        for convert in (int, float, _ratio):
            with suppress(ValueError, ZeroDivisionError):
                return convert(typed)
    if FLAGS[name].metavar == "PATHS":
        return [path for text in typed for path in text.split(",")]
    return typed.split(",") if FLAGS[name].metavar == "NAMES" else typed


def _ratio(text: str) -> float:
    numerator, denominator = map(int, text.split("/"))
    return numerator / denominator


def priority_in(flags: Mapping[str, Any], name: str = "--priority") -> int:
    return parse_count(value_of("priority", flags.get("priority", 0)), name, least=-MOST_COUNT)


def read_values(flags: Mapping[str, Any]) -> tuple[int, int, dict[str, Any]]:
    """Return the retries, the priority, and the values of the other options."""
    values = {name: value_of(name, typed) for name, typed in flags.items() if name != "priority"}
    return parse_count(values.pop("retries", 0), "--retries"), priority_in(flags), values


def override(flags: Mapping[str, Any], directive: Mapping[str, Any]) -> dict[str, object]:
    """Return the flags with a `#gpulease` line applied. A line that asks for no GPUs drops the flags about GPUs."""
    dropped = ABOUT_GPUS if value_of("gpus", directive.get("gpus", "")) == 0 else ()
    added = {
        name: [*(each for each in flags.get(name, ()) if each not in directive[name]), *directive[name]]
        for name in OPTIONS.keys() & directive
        if FLAGS[name].repeats
    }
    return {name: value for name, value in flags.items() if name not in dropped} | dict(directive) | added
