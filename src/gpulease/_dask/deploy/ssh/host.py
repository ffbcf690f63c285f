"""One host of an `SSHCluster`: bringing its worker up, and again whenever it is lost."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from distributed import Security
from distributed.comm import get_address_host_port
from distributed.deploy.spec import ProcessInterface

from gpulease._dask.broker.broker import Broker
from gpulease._dask.client.connect import ClusterFile
from gpulease._dask.deploy.launcher import CANNOT_START, closing_timeout, until
from gpulease._dask.deploy.ssh.connection import Connection, LoginRefusedError, Tunnel, is_this_host, why_unreachable
from gpulease._dask.deploy.worker import LOOPBACK
from gpulease._dask.private import handshake
from gpulease._host.temporary import marked
from gpulease._model.errors import ClusterError
from gpulease._model.settings import Settings

_POLL = 0.1
_START_TIMEOUT = 300  # Seconds. Importing Dask from a busy shared disk can take minutes.
_ANSWER_TIMEOUT = 30
_SHORT_TIMEOUT = 5
_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_AFTER_REFUSAL = 1, 30, 300
_FOLDER_POLL = 30  # One that it lacks may yet be mounted.


@dataclass
class HostPlan:
    """What all hosts of a cluster have in common."""

    broker: Broker
    settings: Settings
    security: Security
    start: Mapping[str, Any]  # Arguments for `host_main.Host.start`
    folder: str  # A host that does not share it is left out.
    remedy: str  # For that case
    interface: str | None
    needs_own_ports: bool  # Functions' results are fetched from the worker, while those of commands come to us.
    on_change: Callable[["SSHHost"], None]
    job_folders: set[str] = field(default_factory=set)  # A host that does not share one gets none of its jobs.


class SSHHost(ProcessInterface):
    """A host is tried again at growing pauses, and seldom after a refused login, which could get us banned."""

    has_exited = False  # It never gives up.

    def __init__(self, scheduler: str, name: str, plan: HostPlan) -> None:
        super().__init__()
        self.name = name
        self.problem = ""  # Why it has no worker
        self.has_joined = False
        self._scheduler = scheduler
        self._host, self._port = get_address_host_port(scheduler)
        self._plan = plan
        self._connection: Connection | None = None
        self._shared: dict[str, bool] = {}  # By folder, as far as it has been asked
        self._keeping: asyncio.Task[None] | None = None

    @property
    def is_settled(self) -> bool:
        """Whether it is known what it can run."""
        return (
            self.has_joined
            and self._plan.broker.has_worker(self.name)
            and self._shared.keys() >= self._plan.job_folders
        )

    async def start(self) -> None:
        self._keeping = asyncio.create_task(self._keep_up())
        await super().start()

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            with suppress(asyncio.CancelledError):
                await self._keeping
        grace = self._plan.broker.endings.longest_grace()
        await self._hang_up(closing_timeout(grace) + self._plan.settings.kill_timeout if self.has_joined else 0)
        await super().close()

    async def _hang_up(self, patience: float) -> None:
        if self._connection:
            await self._connection.close(patience)
            self._connection = None

    async def _keep_up(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                connection = await self._join()
                self._note(has_joined=True)
                pause = _FIRST_PAUSE
                await self._watch(connection)
            except Exception as error:  # Any other would end this task in silence, while the cluster waits for it.
                problem = str(error).removeprefix(CANNOT_START) if isinstance(error, ClusterError) else repr(error)
                self._note(has_joined=False, problem=problem)
                await self._hang_up(_SHORT_TIMEOUT)
                await asyncio.sleep(_PAUSE_AFTER_REFUSAL if isinstance(error, LoginRefusedError) else pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            # Only its silence tells the broker that a worker behind a cut link has stopped its tasks.
            await until(lambda: not self._plan.broker.has_worker(self.name))

    def _note(self, *, has_joined: bool, problem: str = "") -> None:
        self.has_joined = has_joined
        self.problem = problem and f"The host {self.name} is left out: {problem}"
        self._plan.on_change(self)

    async def _connect(self, tunnel: Tunnel | None = None) -> Connection:
        await self._hang_up(_SHORT_TIMEOUT)
        connection = self._connection = Connection(self.name, self._plan.settings.contact_timeout, tunnel)
        connection.shows_output = bool(self._plan.start["caller"])
        theirs = await connection.ask(_START_TIMEOUT, "identity")
        if problem := handshake.incompatibility("worker", theirs, handshake.identity()):
            raise ClusterError(problem[0].lower() + problem[1:])
        return connection

    async def _join(self) -> Connection:
        """Start its worker, through a tunnel if it cannot reach the scheduler. Raise `ClusterError` with a remedy."""
        plan = self._plan
        connection = await self._connect()
        if plan.folder and not await _shares(connection, plan.folder):
            raise ClusterError(f"it does not share the folder {plan.folder}. {plan.remedy}")
        found = ClusterFile.of(self._scheduler, plan.security)
        host_name = "" if plan.interface or is_this_host(self.name) else socket.gethostname()
        address, port = await connection.ask(_ANSWER_TIMEOUT, "find_way", cluster=asdict(found), host_name=host_name)
        if not address:  # A firewall, or a network that only ssh crosses
            connection = await self._connect(Tunnel(port, f"{self._host if plan.interface else LOOPBACK}:{self._port}"))
            found = replace(found, address=f"tls://{LOOPBACK}:{port}")
            address, _ = await connection.ask(_ANSWER_TIMEOUT, "find_way", cluster=asdict(found), host_name="")
        if not address:
            raise ClusterError(
                f"it cannot connect to {socket.gethostname()}, and its sshd forwards no port. Have the firewall "
                "let the hosts reach each other, or name a network that they share as the interface."
            )
        await connection.ask(
            _START_TIMEOUT, "start", name=self.name, cluster=asdict(replace(found, address=address)), **plan.start
        )
        if not await until(lambda: plan.broker.has_worker(self.name), _ANSWER_TIMEOUT):
            raise ClusterError(f"its worker has not joined. Try `gpulease doctor --hosts {self.name}`.")
        if plan.needs_own_ports:
            await self._check_ports(connection, plan.broker.worker_named(self.name))
        self._shared = {}
        return connection

    async def _check_ports(self, connection: Connection, worker: str) -> None:
        """Raise unless results can travel. Dask would try for ever."""
        remedy = "Have the firewall let the hosts reach each other. `gpulease run --hosts` needs only ssh."
        if why := await why_unreachable(worker):
            raise ClusterError(f"its worker at {worker} cannot be reached ({why}). {remedy}")
        for other, node in list(self._plan.broker.ledger.nodes.items()):
            if why := await connection.ask(_ANSWER_TIMEOUT, "reaches", address=other):
                raise ClusterError(f"it cannot reach the worker on {node.offer.host} ({why}). {remedy}")

    def lacks(self, folder: str) -> bool:
        return self._shared.get(folder) is False

    async def _watch(self, connection: Connection) -> None:
        """Tell the ledger which folders it shares, until it is lost."""
        broker = self._plan.broker
        told: tuple[str, set[str]] | None = None
        look_again = 0.0
        while not connection.has_ended:
            for folder in self._shared.keys() - self._plan.job_folders:
                del self._shared[folder]
            is_due = time.monotonic() > look_again
            for folder in list(self._plan.job_folders):
                if folder not in self._shared or (is_due and not self._shared[folder]):
                    self._shared[folder] = await _shares(connection, folder)
                    look_again = time.monotonic() + _FOLDER_POLL
            worker = broker.worker_named(self.name)
            news = worker, {folder for folder, is_shared in self._shared.items() if is_shared}
            if not worker:  # It is cut off, or its nanny is starting it again.
                await connection.ask(_SHORT_TIMEOUT, "identity")
            elif news != told and broker.ledger.checks_folders:
                told = news
                broker.ledger.set_folders(*news)
                broker.decide_soon()
            await asyncio.sleep(_POLL)
        raise connection.why_ended()


async def _shares(connection: Connection, folder: str) -> bool:
    with marked(folder) as path:
        return bool(await connection.ask(_ANSWER_TIMEOUT, "sees", path=path))
