"""The board on which all users' runs on one host show each other their entries.

Each run listens on an abstract Unix socket, and connects to all that are there before it. Such sockets need no folder
and no permission, go with their process, and give each side the other's user id from the kernel. They belong to a
network namespace, so containers take turns only on the host's network.
"""

import json
import math
import os
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from gpulease._host.peers import identity
from gpulease._model.turns import Entry, Hold, Want

VERSION = 1  # Of an entry. Runs of different versions still share the locks, but take no turns with each other.
MOST_RUNS = 256
FROZEN_AFTER = 3.0  # Seconds of silence, as in a paused container, after which a run loses its turn
_BEAT = 1.0
_LARGEST_ENTRY = 1 << 17


@dataclass
class _Peer:
    connection: socket.socket
    heard: float
    entry: Entry | None = None
    received: bytes = b""
    sent: bytes = b""


class Board:
    def __init__(self, scope: str, *, only_looks: bool = False) -> None:
        """Connect to the other boards that have the same `scope`."""
        self._poller = select.epoll()
        self._peers: dict[int, _Peer] = {}
        self._next_beat = 0.0
        addresses = [f"\0gpulease/turns-{VERSION}/{scope}/{slot}" for slot in range(MOST_RUNS)]
        self._listener = None if only_looks else _listen(addresses)
        if self._listener:
            self._poller.register(self._listener, select.EPOLLIN)
            addresses.remove(os.fsdecode(self._listener.getsockname()))
        connection = _new_socket()
        for address in addresses:
            if not connection.connect_ex(address):
                self._add(connection)
                connection = _new_socket()
        connection.close()

    def fileno(self) -> int:
        """Return a descriptor that is readable when there is something to `receive`."""
        return self._poller.fileno()

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

    def hear_all(self) -> None:
        """Wait until each peer has sent its entry, or has had a second to do so."""
        while not all(peer.received or peer.heard < time.monotonic() - _BEAT for peer in self._peers.values()):
            self.receive(0.05)

    def entries(self) -> list[Entry]:
        """Return the entries of the other runs."""
        silent = time.monotonic() - FROZEN_AFTER
        found = {  # Two that start at once are connected twice.
            (peer.entry.run, peer.entry.pid): peer.entry._replace(is_frozen=True) if peer.heard < silent else peer.entry
            for peer in self._peers.values()
            if peer.entry
        }
        return list(found.values())

    def unheard(self) -> list[tuple[int, int]]:
        """Return the user and pid of each peer that has never answered."""
        return [identity(peer.connection) for peer in self._peers.values() if not peer.received]

    def receive(self, patience: float = 0) -> None:
        for fd, _ in self._poller.poll(patience):
            if fd in self._peers:
                self._read(self._peers[fd])
            elif self._listener:
                with suppress(OSError):
                    self._add(self._listener.accept()[0])

    def show(self, entry: Entry, *, at_once: bool = True, is_whole: bool = True) -> None:
        """Send our entry to the peers. Call this several times a second, or they take this process for frozen.

        A newcomer acts on the first entry that it gets, so it is given a moment's wait for a whole one.
        """
        now = time.monotonic()
        latest = _pack(entry)
        is_beat = now >= self._next_beat
        if is_beat:
            self._next_beat = now + _BEAT
        for peer in self._peers.values():
            if not (is_whole or peer.received or peer.sent) and now < peer.heard + _BEAT / 2:
                continue
            if is_beat or not peer.sent or (at_once and peer.sent != latest):
                with suppress(OSError):  # It is frozen, and has not read the earlier ones; or it is gone.
                    peer.connection.send(latest, socket.MSG_NOSIGNAL)
                    peer.sent = latest

    def close(self) -> None:
        for each in (self._poller, self._listener, *(peer.connection for peer in self._peers.values())):
            if each:
                each.close()

    def _add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._peers[connection.fileno()] = _Peer(connection, time.monotonic())
        self._poller.register(connection, select.EPOLLIN)

    def _read(self, peer: _Peer) -> None:
        latest = peer.received
        with suppress(ConnectionError):
            try:
                while data := peer.connection.recv(_LARGEST_ENTRY):
                    latest = data
                    peer.heard = time.monotonic()
            except BlockingIOError:
                if latest != peer.received:
                    peer.received = latest
                    peer.entry = _parse(latest, identity(peer.connection)[0])
                return
        self._poller.unregister(peer.connection)
        del self._peers[peer.connection.fileno()]
        peer.connection.close()


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _listen(addresses: list[str]) -> socket.socket | None:
    """Listen on the first free address. If none is free, only the runs that came earlier see this one."""
    listener = _new_socket()
    for address in addresses:
        with suppress(OSError):
            listener.bind(address)
            listener.listen(MOST_RUNS)
            return listener
    listener.close()
    return None


def _pack(entry: Entry) -> bytes:
    """Return the entry as JSON. What not every version knows stands in the user's place, which none reads."""
    ends = {hold.id: hold.ends_at for hold in entry.holds if hold.ends_at < math.inf}
    optional = {"ends": ends, "unused": entry.unused}
    holds = [hold[:-1] for hold in entry.holds]
    fields = entry.run, optional, entry.pid, entry.gpus, entry.served, holds, entry.wants, entry.is_frozen
    return json.dumps(fields).encode()


def _parse(data: bytes, user: int) -> Entry | None:
    """Return the entry, or None if it is malformed. Any user may have sent it, so no field is trusted."""

    def names(gpus: list[object]) -> tuple[str, ...]:
        return tuple(map(str, gpus))

    def moment(value: float) -> float:
        return max(0.0, min(time.time(), float(value)))

    try:
        run, optional, pid, gpus, served, holds, wants, is_frozen = json.loads(data)
        optional = optional if isinstance(optional, dict) else {}
        ends = dict(optional.get("ends", ()))
        return Entry(
            str(run),
            user,
            int(pid),
            names(gpus),
            moment(served),
            tuple(
                Hold(
                    int(number),
                    names(held),
                    moment(since),
                    float(priority),
                    float(yields_at),
                    bool(is_leaving),
                    float(ends.get(str(number), math.inf)),
                )
                for number, held, since, priority, yields_at, is_leaving in holds
            ),
            tuple(
                Want(names(options), max(1, int(needs)), int(tasks), moment(since), float(priority), bool(preemptible))
                for options, needs, tasks, since, priority, preemptible in wants
            ),
            bool(is_frozen),
            tuple((str(uuid), moment(since)) for uuid, since in optional.get("unused", ())),
        )
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
