"""What people type: the parser of one command line, shared flags, job ids, and checks for typing mistakes."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from gpulease._jobs.plan.flags import FLAGS, VALUE_MARK, Flag, FlagParser, spell
from gpulease._jobs.plan.text import check_words, count_assignments
from gpulease._model.errors import InputError
from gpulease._model.text import parse_count, parse_hosts
from gpulease._report.output import notify

Command = Callable[["CommandParser"], int | None]  # Its docstring is its help.

BAD_INPUT = 2

_POOL = {
    "--gpus": Flag("N", "Use this many GPUs (default: all).", type=int),
    "--devices": Flag("0,2", "Use these GPUs, by index or UUID."),
    "--simulate": Flag("SPEC", "Pretend GPUs: 4, or 2xA100:80GB,2xT4:16GB."),
    "--hosts": Flag("A,B", "Use these machines, through ssh.", repeats=True),
    "--cluster-file": Flag("FILE", "Use the running cluster that wrote this.", type=Path),
    "--slurm": Flag("", "Run in Slurm jobs, each with --gpus GPUs (default 1)."),
    "--jobs": Flag("N", "At most this many jobs at once (default 1).", type=int),
    "--partition": Flag("NAME", "The partition."),
    "--account": Flag("NAME", "The account."),
    "--time": Flag("TIME", "Each job's time limit (default 00:30:00)."),
    "--gpu-type": Flag("NAME", "The type of GPU."),
    "--job-cpus": Flag("N", "Cores of a job (default 4 a GPU).", type=int),
    "--job-memory": Flag("SIZE", "RAM of a job (default 16GB a GPU)."),
    "--module": Flag("NAME", "Load this module in each job.", repeats=True),
    "--sbatch": Flag("OPTION", "Any other option, as --sbatch=--qos=long; may be repeated.", repeats=True),
    "--require": Flag("NAME", "Join only if torch, tensorflow, jax or cupy can use the GPUs.", repeats=True),
    "--interface": Flag("NAME", "Use this network interface, such as ib0."),
}
POOL_FLAGS = tuple(_POOL)
_SHARED = _POOL | {
    "--json": Flag("", "Print JSON."),
    "--param": Flag("NAME=VALUES", "Sweep a command over 0.1,0.01 or 1..3; may be repeated.", repeats=True),
    "--max-failures": Flag("N", "Start no more of these jobs once N have failed.", type=int),
    "--on-end": Flag("CMD", "Run this once all have ended, with the summary as its input."),
    "--snapshot": Flag("", "Run the code as it is now, whatever you edit later."),
    "--params": Flag("FILE.csv", "Sweep a command over these rows.", repeats=True),
    "--run-dir": Flag("DIR", "Use the run that has this folder.", type=Path),
    "--threads": Flag("N", "How many ordinary Dask tasks run at once.", type=int),
    "--host": Flag("ADDRESS", "Listen on this address."),
}
_MOST_IDS = 1_000_000
_OUR_FLAGS = {*map(spell, FLAGS), "--gpus", "--after", "--name", "--param", "--on-end", "--snapshot"}
_PLAIN_WORD = re.compile(r"[\w.+-]+")


class CommandParser(FlagParser):
    """The parser of the words after a command's name. The command adds its flags, and then calls `parse`."""

    def __init__(self, prog: str, description: str, words: Sequence[str]) -> None:
        super().__init__(prog=prog, description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.usage = "%(prog)s [OPTIONS]"
        self.words = words
        self.ends_in_command = False  # If so, the first argument ends our flags.
        self.takes_negative_numbers = False
        self.unknown_flag_advice = ""
        self.add_flag("-h --help", "", "Show this message and exit.", action="help", default=argparse.SUPPRESS)

    def add_command_words(self, help: str = "A program and its arguments, or one line for the shell.") -> None:
        self.ends_in_command = True
        self.usage = f"{self.usage} [--]"
        self.add_positional("COMMAND", help, nargs="+")

    def add_limit_flag(self) -> None:
        self.add_flag("--gpus", "N", "Hold at most this many GPUs, whichever are free (default: all).", type=int)

    def parse(self, *shared_flags: str) -> argparse.Namespace:
        """Add these shared flags, and return the values of all flags and arguments. Exit if the words are wrong.

        Flags may follow arguments, a value may begin with a dash, and only the first `--` is ours. argparse does
        these badly, and differently in each version of Python, so it gets the words sorted and the values marked.
        """
        for name in [name for name in shared_flags if name not in self.takes_value]:
            self.add_flag(name, *_SHARED[name])
        flags: list[str] = []
        arguments: list[str] = []
        rest = iter(self.words)
        for word in rest:
            if word == "--":
                arguments += rest
            elif word.startswith("-") and word != "-" and not (self.takes_negative_numbers and word[1].isdigit()):
                flags.append(self._with_value(word, rest))
            else:
                arguments += [word, *rest] if self.ends_in_command else [word]
        parsed, extra = self.parse_known_args([VALUE_MARK + word for word in arguments] + flags)
        if extra:
            self.error(f"Got an unexpected argument: {extra[0].removeprefix(VALUE_MARK)!r}")
        return parsed

    def run_subcommand(self, names: Collection[str], find: Callable[[str], Command]) -> int | None:
        if not self.words or self.words[0] in ("-h", "--help"):
            shown = (name for name in names if not name.startswith("_"))
            self.epilog = "Commands:" + "".join(
                f"\n  {name:10} {_help_of(find(name)).splitlines()[0]}" for name in shown
            )
        self.add_command_words("One of those below, and its arguments.")
        if not self.words:
            self.exit(BAD_INPUT, self.format_help())
        name, *words = self.parse().command
        if name not in names:
            self.error(f"No such command: {name!r}.{suggest(name, names)}")
        return run_command(find(name), f"{self.prog} {name}", words)

    def _with_value(self, word: str, rest: Iterator[str]) -> str:
        """Return a flag and its marked value as one word. The value is taken from `rest` if the word has none."""
        name, equals, value = word.partition("=")
        if word[:2] in self.takes_value and word[2:]:  # As in -oFILE
            return f"{word[:2]}={VALUE_MARK}{word[2:]}"
        if name not in self.takes_value:
            self.error(f"No such option: {name!r}.{suggest(name, self.takes_value)}{self.unknown_flag_advice}")
        if not self.takes_value[name]:
            return self.error(f"{name} does not take a value.") if equals else name
        given = value if equals else next(rest, None)
        return name if given is None else f"{name}={VALUE_MARK}{given}"

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.format_usage()}Try '{self.prog} -h' for help.\nError: {message}\n")


def run_command(command: Command, prog: str, words: list[str]) -> int | None:
    return command(CommandParser(prog, _help_of(command), words))


def _help_of(command: Command) -> str:
    """Return a command's docstring, with its first sentence on a line of its own."""
    text = (command.__doc__ or command.__name__).replace("\n    ", "\n")
    return re.sub(r"\.\s+", ".\n\n", text, count=1).strip()


def suggest(typed: str, names: Iterable[str]) -> str:
    from difflib import get_close_matches

    bare = {name.lstrip("-"): name for name in names}  # Equal dashes would make all look alike.
    close = get_close_matches(typed.lstrip("-"), bare)
    return f" Did you mean {' or '.join(map(bare.__getitem__, close))}?" if close else ""


def task_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the task's flags that were given, by the name of the Python option."""
    values = {name: getattr(args, f"task_{name}") for name in FLAGS}
    return {name: value for name, value in values.items() if value is not None}


def max_failures(args: argparse.Namespace) -> int:
    """Return 0 for no limit."""
    return 0 if args.max_failures is None else parse_count(args.max_failures, "--max-failures", least=1)


def on_end_command(args: argparse.Namespace) -> str:
    """Return the command of --on-end, or "". A mistake in it is refused now, not found when the jobs have ended."""
    if args.on_end is not None:
        check_words([args.on_end])
        refuse_unrunnable([args.on_end], is_sweep=False)
    return args.on_end or ""


def pool_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the pool's flags that were given, by their names without the first dashes."""
    values = {name[2:]: getattr(args, name[2:].replace("-", "_"), None) for name in _POOL}
    given = {name: value for name, value in values.items() if value is not None and value is not False}
    if "hosts" in given:
        given["hosts"] = ",".join(parse_hosts(given["hosts"]))
    return {name: str(value) if isinstance(value, Path) else value for name, value in given.items()}


def parse_ids(texts: Iterable[str] | None) -> list[int]:
    return list(dict.fromkeys(id for ids in parse_ranges(texts) for id in ids))


def parse_ranges(texts: Iterable[str] | None) -> list[range]:
    """Return the ranges in texts such as 7 or 10-20, which commas, spaces or newlines may separate."""
    ranges = []
    count = 0
    for text in texts or ():
        for word in text.replace(",", " ").split() or [""]:
            first, _, last = word.partition("-") if "-" in word else (word, "", word)
            if not all(each.isascii() and each.isdigit() and len(each) < 18 for each in (first, last)):
                raise InputError(
                    f"{word!r} is not a job's id. Give numbers that `gpulease jobs` shows, as in 7 or 10-20."
                )
            if not 0 <= int(last) - int(first) < _MOST_IDS - count:
                raise InputError(f"{word} must go upwards, and name at most {_MOST_IDS:,} jobs.")
            ranges.append(range(int(first), int(last) + 1))
            count += len(ranges[-1])
    return ranges


def parse_id(text: str) -> int:
    id, *others = parse_ids([text])
    if others:
        raise InputError("Give the id of one job.")
    return id


def note_late_flags(words: Sequence[str]) -> None:
    if sys.argv[-len(words) - 1 :][0] == "--":
        return
    names = (word.partition("=")[0] for word in words)
    if flag := next((name for name in names if name in _OUR_FLAGS), None):
        notify(f"Note: {flag} goes to your command. gpulease's flags go before it, and `--` may mark where they end.")


def refuse_unrunnable(words: Sequence[str], *, is_sweep: bool) -> None:
    """Raise if the command cannot run here with this PATH. A path passes, since an earlier job may make the file."""
    if len(words) == 1 and not _PLAIN_WORD.fullmatch(words[0]):
        if not is_sweep and (complaint := _bash_error("-O", "extglob", "-n", "-c", "--", words[0])):
            raise InputError(f"bash cannot read this line: {complaint}\nCheck its quotes.")
        return
    program = words[0]
    if count_assignments(words) or "{" in program or ("/" in program and " " not in program) or shutil.which(program):
        return
    if _bash_error("-c", 'type -- "$1"', "bash", program):  # It knows its own commands, and exported functions.
        raise InputError(f"There is no command {program!r}. {_remedy(program)}")


def _remedy(program: str) -> str:
    if " " in program:
        return "A line for the shell must be the only word. Put gpulease's flags before it."
    if os.path.isfile(program):
        if program.endswith(".py"):
            return f"For that file, write `python {program}`."
        as_jobs = f"`gpulease run --detach {program}` makes a job of each command in it."
        return f"For that file, write `bash {program}`. {as_jobs}"
    if program[0].isdigit():
        return "If it belongs to a flag, join the values with commas, as in --after 3,4."
    return "Check its spelling, and that its environment is active."


def _bash_error(*arguments: str) -> str:
    """Run bash, and return its error message if it fails."""
    bash = shutil.which("bash")
    if not bash:
        return ""
    import subprocess  # Slow to import, and most calls of `submit` do not get here.

    done = subprocess.run([bash, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    return done.stderr.partition("\n")[0].rpartition(": ")[2] if done.returncode else ""
