"""The fork server from which a nanny starts its worker, and starts it again."""

import multiprocessing.util
import os
import signal
import socket
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import forkserver, resource_tracker
from typing import Any

from gpulease._host.child import tree
from gpulease._host.temporary import OwnFolder

_PRELOAD = "gpulease._dask.deploy.preload"
_LONGEST_TEMP_PATH = 60  # The server's socket goes in a folder in there, and its path may have 107 bytes.
_server: Any = forkserver._forkserver


@contextmanager
def fork_server(private: socket.socket) -> Iterator[None]:
    """Import Dask, and run the server, which does not get the socket `private`. Call it before any thread starts."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    with OwnFolder(tempfile.gettempdir() if is_short else "/tmp") as folder:
        multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
        multiprocessing.set_forkserver_preload([_PRELOAD])  # For a server that has to be started again
        resource_tracker.ensure_running()
        import_module(_PRELOAD)
        _start_as_fork(private)
        try:
            yield
        finally:
            with suppress(AttributeError, OSError):  # It would notice our end only after our parent has heard of that.
                _server._stop()


def _start_as_fork(private: socket.socket) -> None:
    """Start the server as a copy of this process. A new Python would import Dask again: a quarter of a start's work."""
    inherited = tree.open_descriptors()
    spawn = multiprocessing.util.spawnv_passfds

    def fork(_: str, command: Sequence[str], passed: Sequence[int]) -> int:
        multiprocessing.util.spawnv_passfds = spawn
        if pid := os.fork():
            return pid
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # As in `preload`, which has just undone that
            private.close()
            tree.close_all_but(*inherited, *passed)
            _server.__init__()  # Its lock is held by the call that we are in.
            exec(command[command.index("-c") + 1], {})
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    multiprocessing.util.spawnv_passfds = fork  # type: ignore[assignment]
    forkserver.ensure_running()
