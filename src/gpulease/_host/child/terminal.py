"""Starting the command of `gpulease exec` in the shell's job, with the terminal and all inherited descriptors.

    shell ──▶ gpulease exec ──▶ holder ──▶ template ──▶ keeper ──▶ command

Each is a fork of the one before. Holder, template and keeper leave the job once they have forked, so Ctrl-C and Ctrl-Z
reach only `gpulease exec` and the command. The command has the locks too, in case all of our processes are killed.
"""

import errno
import os
import pickle
import shutil
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn

from gpulease._host.child import tree, wire
from gpulease._host.child.link import Link
from gpulease._host.child.ports import reserve_free_port
from gpulease._host.child.shell import find_shell, path_with_srun
from gpulease._host.child.site.gpulease_hook import PORT_VARIABLE
from gpulease._model.lease import LEASE_VARIABLE, RESTARTS_VARIABLE, StopReason, lease_in, lease_to_json
from gpulease._model.messages import Launch
from gpulease._model.text import plain

PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
STOPPING = (signal.SIGTERM, signal.SIGHUP)
_NOT_FOUND, _CANNOT_RUN = 127, 126


class Notice(NamedTuple):
    text: str
    is_waiting: bool = False


class Starting(NamedTuple):
    """The runner is about to become the command. It waits for an answer, so that no signal is lost."""

    pid: int
    gpus: list[int]


class Ending(NamedTuple):
    code: int  # Below 0 for a signal
    stop: StopReason | None = None
    remark: str = ""  # In words that can follow "the command"
    has_leftovers: bool = False  # The holder stays for them.
    was_interrupted: bool = False


LOST = Ending(-signal.SIGKILL, StopReason.CANCELLED, "was killed, because the process that held its lease was.")


class Terminal:
    """One try of the command, and its link to `gpulease exec`. Make it there, before the first fork."""

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str], restarts: int, channel: socket.socket):
        self.arguments = arguments
        self._environ = {**os.environ, **variables}
        self._restarts = restarts
        self._channel = channel
        self.owner = os.getpid()
        self.is_nested = bool(lease_in(os.environ))
        self.ignored = {each for each in PASSED_ON + STOPPING if signal.getsignal(each) == signal.SIG_IGN}
        self._inherited = [fd for fd in tree.open_descriptors() if os.get_inheritable(fd)]
        self.descriptors = (channel.fileno(), *self._inherited)

    def tell(self, message: Notice | Starting | Ending | Exception | None) -> None:
        """Send `gpulease exec` a message, and wake it. None says that the command's own process has ended."""
        with suppress(OSError):
            self._channel.send(pickle.dumps(message))
            os.kill(self.owner, signal.SIGCHLD)

    def leave(self) -> None:
        """Leave the shell's job and close the inherited descriptors, or the reader of a pipe would wait for us."""
        with suppress(PermissionError):  # It has left already.
            os.setsid()
        with open(os.devnull, "r+b") as nowhere:
            for fd in self._inherited:
                os.dup2(nowhere.fileno(), fd)

    def run(self, launch: Launch, channel_fd: int, link: Link) -> NoReturn:
        """Turn this runner into the command, once `gpulease exec` passes signals on."""
        for number in (*PASSED_ON, *STOPPING, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        with suppress(EOFError, ConnectionError):
            call, _ = wire.receive(socket.socket(fileno=channel_fd))
            lease = lease_in({LEASE_VARIABLE: call.lease})
            assert lease
            if not self.is_nested:
                self._environ |= launch.env
                self._environ[LEASE_VARIABLE] = lease_to_json(replace(lease, id=self.owner))
                self._environ[RESTARTS_VARIABLE] = str(self._restarts)
                if reserved := reserve_free_port():  # The command holds it, as it does the locks.
                    self._environ[PORT_VARIABLE] = str(reserved[0])
                    os.set_inheritable(reserved[1].fileno(), True)
            self._environ |= path_with_srun(" ".join(self.arguments), self._environ)
            self.tell(Starting(os.getpid(), sorted(gpu.index for gpu in lease.gpus)))
            if self._channel.recv(1):
                link.set_limits(call.limits)
                self._execute()
        os._exit(1)

    def _execute(self) -> NoReturn:
        name, *others = self.arguments
        try:
            path = name if "/" in name else shutil.which(name, path=self._environ.get("PATH"))
            if not path:
                raise FileNotFoundError(0, "No such command")
            try:
                os.execve(path, [name, *others], self._environ)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
            # The shell runs a script without a shebang itself, and refuses a binary of another machine.
            os.execve(find_shell(), ["bash", "-c", '"$0" "$@"', path, *others], self._environ)
        except OSError as error:
            print(plain(f"gpulease: the command could not start ({error.strerror}: {name})."), file=sys.stderr)
            os._exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN)
