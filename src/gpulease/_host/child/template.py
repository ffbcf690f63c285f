"""The template: a small process that forks a keeper for each runner that the worker asks for.

    worker ──▶ template ──▶ keeper ──▶ runner ──▶ whatever the task starts

A fork takes milliseconds where a new interpreter takes tens of them. The template also clears up after
a keeper that was killed, and holds each keeper's control socket until then. So when that socket closes,
the worker knows that the whole tree is gone.
"""

import math
import os
import pickle
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress

from gpulease._host.child import keeper, tree
from gpulease._host.child.terminal import Terminal

_MOST_REQUEST_BYTES = 1 << 17


def main() -> None:
    """Serve a worker. With a search path after the other arguments, import PyTorch from that first."""
    requests_fd, lock_fd, kind, scratch, *path = sys.argv[1:]
    if kind == "commands":
        from gpulease._host.child.command_runner import run
    else:
        from gpulease._host.child import preload
        from gpulease._host.child.runner import run

        if path and not preload.preload(path):
            os._exit(0)
    serve(socket.socket(fileno=int(requests_fd)), int(lock_fd), run)
    if os.path.isdir(scratch):
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # The end of a worker waits for this, and a framework may take seconds to finalise.


def serve(requests: socket.socket, lock_fd: int, run: keeper.Run | Terminal) -> None:
    """Fork a keeper for each request, until no more can come and all keepers have ended."""
    with suppress(OSError):
        requests.send(b"ready")
    tree.adopt_orphans()
    # Only the worker's end decides when we go: until then we are needed to clear up.
    for number in keeper.IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    child_ended = keeper.wake_on_child_exit()
    controls: dict[int, int] = {}  # By keeper
    abandoned: list[int] = []  # The controls of keepers that were killed
    sources = [child_ended, requests.fileno()]
    while requests.fileno() in sources or controls or abandoned:
        ready = keeper.readable(sources, 0.02 if abandoned else math.inf)
        if child_ended in ready:
            os.read(child_ended, 4096)
        for pid, code in tree.reap().items():
            if pid in controls and code:
                abandoned.append(controls.pop(pid))
            elif pid in controls:
                os.close(controls.pop(pid))
        if abandoned and not _kill_orphans(controls):
            while abandoned:
                os.close(abandoned.pop())
        if requests.fileno() in ready:
            try:
                request, fds, _, _ = socket.recv_fds(requests, _MOST_REQUEST_BYTES, 3)
            except ConnectionResetError:  # The worker went without reading our greeting.
                request = b""
                fds = []
            if not request:
                sources.remove(requests.fileno())
            elif pid := _fork_keeper(request, fds, [requests.fileno(), *controls.values(), *abandoned], lock_fd, run):
                controls[pid] = fds.pop(0)
                if isinstance(run, Terminal):  # A terminal has only this one command.
                    run.leave()
            for fd in fds:
                os.close(fd)


def _fork_keeper(request: bytes, fds: list[int], ours: list[int], lock_fd: int, run: keeper.Run | Terminal) -> int:
    """Return the new keeper's pid, or 0 if there is none. It closes the descriptors in `ours`."""
    try:
        pid = os.fork()
    except OSError as error:
        print(f"gpulease: cannot start a process: {error.strerror}", file=sys.stderr)
        return 0
    if pid:
        return pid
    try:
        for fd in ours:
            os.close(fd)
        keeper.keep(pickle.loads(request), fds, lock_fd, run)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _kill_orphans(keepers: Collection[int]) -> bool:
    """Kill all children but the keepers, and return whether there were any. Their own children become ours in turn."""
    orphans = [child for child in tree.family(os.getpid())[os.getpid()] if child not in keepers]
    tree.send(orphans, signal.SIGKILL)
    return bool(orphans)
