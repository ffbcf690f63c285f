"""The `gpulease` command. Each subcommand is a function of its name: it takes a parser, and gives the exit status."""

import atexit
import faulthandler
import gc
import os
import signal
import sys
from importlib import import_module

from gpulease import __version__
from gpulease._cli.flags import BAD_INPUT, Command, CommandParser, run_command
from gpulease._model.errors import GPULeaseError, InputError
from gpulease._report.output import notify

INTERRUPTED = 130
_MODULES = (
    ("commands", "run"),
    ("exec", "exec"),
    ("submit", "submit"),
    ("jobs", "jobs"),
    ("logs", "logs"),
    ("cancel", "cancel"),
    ("retry", "retry"),
    ("wait", "wait"),
    ("cancel", "priority"),
    ("queue", "queue"),
    ("commands", "scheduler worker doctor _ssh"),
    ("status", "devices status"),
    ("explain", "explain"),
    ("status", "drain undrain report"),
)
COMMANDS = {name: module for module, names in _MODULES for name in names.split()}


def find_command(name: str) -> Command:
    """Import a command's module, and no other's."""
    return getattr(import_module(f"gpulease._cli.{COMMANDS[name]}"), name)  # type: ignore[no-any-return]


def gpulease(parser: CommandParser) -> int | None:
    """Lease each shell command or Python task its own GPUs."""
    parser.add_flag("--version", "", "Print the version.", action="version", version=f"gpulease {__version__}")
    return parser.run_subcommand(COMMANDS, find_command)


def main() -> None:
    atexit.register(gc.freeze)  # Collecting all that Dask has made would only delay the exit.
    faulthandler.enable(2)  # If the GPU driver crashes, this names its function.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPTED))
    if "SSH_CLIENT" in os.environ and os.environ.get("SHLVL", "0") == "0":  # As in $(gpulease ...)
        os.environ["SHLVL"] = "1"  # Or each `bash -c` would take itself for ssh's, and read ~/.bashrc.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(run_command(gpulease, "gpulease", sys.argv[1:]) or 0)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # As in `gpulease jobs | head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (GPULeaseError, OSError) as error:  # An OSError may be a full disk under standard output.
        if isinstance(error, FileNotFoundError) and not error.filename:  # Only `os.getcwd` names no file.
            error = InputError("The folder that you are in has been deleted. Change to another, and try again.")
        notify(f"Error: {error}", "bold red")
        sys.exit(BAD_INPUT if isinstance(error, GPULeaseError) else 1)
