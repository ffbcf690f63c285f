"""Keeping a scheduler's web pages, which show commands, from the host's other users."""

import os
from contextlib import suppress
from typing import Any

from tornado.httputil import HTTPServerRequest
from tornado.routing import Matcher
from tornado.web import RequestHandler

_OPEN = ("/metrics", "/health")  # They name no command.


class Strangers(Matcher):
    """Matches their requests."""

    def __init__(self) -> None:
        self._guarded: tuple[str, ...] = ("",)  # The endings of the paths

    def free_dasks_pages(self) -> None:
        """Once gpulease has left the cluster. Its own pages stay."""
        self._guarded = ("/gpus", "/gpus.json")

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        is_private = request.path.endswith(self._guarded) and request.path not in _OPEN
        return {} if is_private and _user_of(request) != os.geteuid() else None


class Refusal(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("These pages are only for the user whose jobs they show.\n")


def _user_of(request: HTTPServerRequest) -> int | None:
    """The owner of the connection's other end, if that is on this host."""
    connection = request.connection.stream.socket  # type: ignore[union-attr]
    with suppress(OSError):
        theirs, ours = (f":{address[1]:04X}" for address in (connection.getpeername(), connection.getsockname()))
        for table in ("/proc/net/tcp", "/proc/net/tcp6"):
            with open(table) as rows:
                for _, local, remote, state, _, _, _, user, *_ in map(str.split, rows):
                    if local.endswith(theirs) and remote.endswith(ours) and state == "01":  # Established
                        return int(user)
    return None
