"""Telling a watched job's Pythons what the commands that they start will do to files.

They cannot read shell text themselves, as they may be any Python, and a new process for it would take 50 ms a command.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpulease._host import peers
from gpulease._host.child.shell_uses import ShellText
from gpulease._host.child.site.gpulease_programs import address_of
from gpulease._host.child.site.gpulease_watch import Terms


@contextmanager
def answering(terms: Terms) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address_of(terms))
        listener.listen()
        threading.Thread(target=_serve, args=[listener], daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _serve(listener: socket.socket) -> None:
    with suppress(OSError):  # The job has ended.
        while True:
            with listener.accept()[0] as connection, suppress(Exception):  # No later question may go unanswered.
                if peers.is_own(connection):
                    _answer(connection)


def _answer(connection: socket.socket) -> None:
    with connection.makefile("rb") as question:
        text, folder, *variables = os.fsdecode(question.read()).split("\0")
    shell = ShellText(text, folder, dict(each.split("=", 1) for each in variables))
    uses = (use for use in (*shell.looks(), *shell.changes()) if "\0" not in "".join(use))
    connection.sendall(os.fsencode("".join(f"{field}\0" for use in uses for field in use)))
