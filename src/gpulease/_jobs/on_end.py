"""Running the command of `--on-end`."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from gpulease._host.child.shell import describe_exit, find_shell
from gpulease._jobs.results.summary import Line, Tally
from gpulease._model.lease import MASK_VARIABLES, ON_END_VARIABLE
from gpulease._model.text import plain

_PATIENCE = 3600  # Seconds


def run_on_end(command: str, tally: Tally, summary: Iterable[Line], environ: Mapping[str, str], **options: Any) -> str:
    """Run it with no GPU, and return why it failed, in words that can follow "It". `options` are for `Popen`."""
    counts = {
        ON_END_VARIABLE: tally.succeeded + tally.skipped,
        "GPULEASE_FAILED": len(tally.failures) + tally.cancelled,
        "GPULEASE_NOT_RUN": tally.unfinished,
    }
    env = {**environ, **dict.fromkeys(MASK_VARIABLES, ""), **{name: str(count) for name, count in counts.items()}}
    env["GPULEASE_ON_END"] = command  # It may hold a secret, and every user can read a process's arguments.
    try:
        with tempfile.TemporaryFile() as text:
            text.write("".join(f"{plain(line)}\n" for line, _ in summary).encode())
            text.seek(0)
            words = [find_shell(), "-c", 'eval "$GPULEASE_ON_END"']
            process = subprocess.Popen(words, stdin=text, env=env, start_new_session=True, **options)
    except OSError as error:
        return f"could not start ({error.strerror}: {error.filename})"
    try:
        return describe_exit(code) if (code := process.wait(_PATIENCE)) else ""
    except subprocess.TimeoutExpired:
        return "was killed after an hour"
    finally:
        if process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
