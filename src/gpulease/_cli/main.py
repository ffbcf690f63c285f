"""The `gpulease` command."""

import atexit
import faulthandler
import gc
import signal
import sys

from gpulease._cli.quick import quick_command
from gpulease._model.errors import GPULeaseError

BAD_INPUT, INTERRUPTED = 2, 130


def main() -> None:
    atexit.register(gc.freeze)  # Collecting all that Dask has made would only delay the exit.
    faulthandler.enable(2)  # If the GPU driver crashes, this names its function.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPTED))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if command := quick_command(sys.argv[1:]):
            sys.exit(command() or 0)
        from gpulease._cli.app import app

        app(prog_name="gpulease")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # As in `gpulease jobs | head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except (GPULeaseError, OSError) as error:  # The second, for one, when standard output is on a full disk
        from gpulease._cli.output import notify

        notify(f"Error: {error}", "bold red")
        sys.exit(BAD_INPUT if isinstance(error, GPULeaseError) else 1)
