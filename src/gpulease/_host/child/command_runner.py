"""The runner of a pool that has only commands. It starts sooner than one for functions, and costs less for each."""

import os
import pickle
import signal
import socket
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from gpulease._host.child import shell, tree, wire
from gpulease._host.child.current import enter_lease
from gpulease._host.child.link import Link
from gpulease._host.child.submitter import note_lease_variables
from gpulease._model.errors import CommandFailedError, GPULeaseError
from gpulease._model.lease import RESTARTS_VARIABLE, Usage
from gpulease._model.messages import Launch, Reply


def prepare_process(launch: Launch, link: Link, *fds: int) -> None:
    """Make this process a runner, of commands or of functions. Its children do not get the descriptors `fds`."""
    os.setsid()
    tree.die_with_parent(signal.SIGKILL)
    tree.adopt_orphans()
    tree.set_oom_score(tree.TASK_OOM_SCORE)
    note_lease_variables(launch.env)
    os.environ.update(launch.env)
    shell.supervision.is_stopping = link.is_stopping
    for fd in fds:
        os.set_inheritable(fd, False)


def outlive_the_command(*_: object) -> None:
    """Handle SIGTERM. Slurm signals every process of a job, and the command's last output must still be read."""


def evidence_in(error: CommandFailedError) -> str:
    """Return the text that may show what kind of failure it was."""
    return "\n".join([str(error), error.stdout[-shell.TAIL_BYTES :], error.stderr[-shell.TAIL_BYTES :]])


def run(launch: Launch, channel_fd: int, mailbox_fd: int, link: Link) -> NoReturn:
    try:
        prepare_process(launch, link, channel_fd, mailbox_fd)
        signal.signal(signal.SIGTERM, outlive_the_command)
        shell.supervision.left_processes = _left_processes
        with suppress(EOFError, ConnectionError):
            _serve(socket.socket(fileno=channel_fd), socket.socket(fileno=mailbox_fd), link)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _left_processes() -> list[str]:
    """Name them, once the command has been waited for. Its orphans are this process's to collect."""
    tree.reap()
    return tree.names_of_descendants()


def _serve(channel: socket.socket, mailbox: socket.socket, link: Link) -> None:
    """Run commands until told to stop. After a success, the next may already lie in the mailbox."""
    following = None
    while True:
        call, arguments = following() if following else wire.receive(channel)
        enter_lease(call.lease)
        os.environ[RESTARTS_VARIABLE] = str(call.restarts)
        untimed = call.limits._replace(lease=0, timeout=0)
        if call.limits.timeout or link.limits != untimed:  # Each change wakes the keeper.
            link.set_limits(call.limits if call.limits.timeout else untimed)
        if link.is_stopping():  # Perhaps before the keeper knew how to stop a command
            return
        (command,), _ = pickle.loads(arguments[0])
        reply, value = _answer(command)
        if call.limits.timeout:
            link.set_limits(untimed)
        stopped = link.is_stopping()
        following = None if reply.failure or reply.must_retire or stopped else wire.take_call(mailbox)
        wire.send(channel, reply._replace(stopped=stopped, continues=bool(following)), [pickle.dumps(value)])
        if stopped:
            return


def _answer(command: shell.ShellCommand) -> tuple[Reply, object]:
    started = time.monotonic()
    value: shell.CommandResult | GPULeaseError
    try:
        value = command()
    except GPULeaseError as error:
        value = error
    used = getattr(value, "usage", None) or Usage(time.monotonic() - started, 0, 0)
    reply = Reply(
        failure=str(value) if isinstance(value, GPULeaseError) else "",
        reason=value.reason if isinstance(value, GPULeaseError) else "",
        plain=True,
        out_of_memory=isinstance(value, CommandFailedError) and shell.is_out_of_memory(evidence_in(value)),
        must_retire=bool(_left_processes()),
        wall_time=used.wall_time,
        cpu_time=used.cpu_time,
        peak_memory=used.peak_memory,
    )
    return reply, value
