"""`SSHCluster`: a scheduler in this process, and a worker on each of some hosts that ssh reaches.

Dask's own class uses asyncssh in place of the user's ssh, and puts its configuration on the command line.
"""

import json
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dask.config
from distributed import Security

from gpulease._dask.broker.broker import Broker
from gpulease._dask.deploy.launcher import until
from gpulease._dask.deploy.local import scheduler_options
from gpulease._dask.deploy.ssh.connection import is_this_host
from gpulease._dask.deploy.ssh.host import HostPlan, SSHHost
from gpulease._dask.deploy.worker import LOOPBACK, scratch_folder, worker_config
from gpulease._dask.private.clusters import ProcessCluster
from gpulease._host.child.submitter import for_jobs, for_other_hosts
from gpulease._host.devices.discovery import check_pool_options
from gpulease._model.errors import ClusterError, GPULeaseWarning, InputError
from gpulease._model.settings import load_settings
from gpulease._model.text import parse_count, parse_hosts

_PATIENCE = 12  # Seconds, after which the hosts that have joined begin without the others
_TIMEOUTS_TO_RETURN = 5  # Times the contact timeout, for which it waits with no host at all
_FOLDER_MEMORY = 600  # Seconds for which a folder with no job is remembered, at least
_OF_ONE_HOST = ("lock-file", "system-root", "queue-dir")


class NoHostError(ClusterError):
    problems: dict[str, str]  # By host


class HostsCluster(ProcessCluster):
    """A host that cannot join is named and tried again, while the others go on."""

    def __init__(
        self,
        hosts: Iterable[str],
        *,
        pool: Mapping[str, Any],
        folder: str,
        remedy: str,
        caller: Mapping[str, Any] | None = None,
        needs_own_ports: bool = False,
        waits_for_all: bool = False,
        on_problems: Callable[[Sequence[str]], object] | None = None,
        interface: str | None = None,
        dashboard_address: str | None = None,
        asynchronous: bool = False,
        silence_logs: int = logging.WARNING,
        **worker_options: Any,
    ) -> None:
        """Start it. `pool` chooses each host's GPUs. `on_problems` hears all that is wrong, in place of warnings."""
        self._names = parse_hosts(hosts)
        check_pool_options(pool.get("gpus"), pool.get("devices"), pool.get("simulate"))
        self._patience = math.inf if waits_for_all else _PATIENCE
        self._on_problems = on_problems
        self._passed_on: list[str] = []
        self._has_started = False
        self._told: set[str] = set()  # The hosts that the user knows to be missing
        self._named_folders: set[str] = set()  # Since the unused ones were last forgotten
        self._forget_folders_at = 0.0
        self._last_seen = time.monotonic()
        with self._setting_up() as undo:
            self._scratch = scratch_folder()
            undo.enter_context(self._scratch)
            settings = load_settings()
            self.broker = Broker(settings, workers_may_join=True)
            options = {"threads": None, "interface": interface, "silence_logs": silence_logs} | worker_options
            start = {"config": _config_for_hosts(), "pool": pool, "options": options, "caller": caller or {}}
            security = Security.temporary()
            self._plan = HostPlan(
                self.broker, settings, security, start, folder, remedy, interface, needs_own_ports, self._note_change
            )
            scheduler = scheduler_options(self.broker, security, self._scratch.path, dashboard_address)
            warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address")  # Each host finds its own way.
            if interface:
                scheduler["interface"] = interface
            else:
                scheduler["host"] = LOOPBACK if all(map(is_this_host, self._names)) else "0.0.0.0"
            workers = {name: {"cls": SSHHost, "options": {"plan": self._plan}} for name in self._names}
            super().__init__(scheduler, workers=workers, asynchronous=asynchronous, silence_logs=silence_logs)

    @property
    def problems(self) -> dict[str, str]:
        return {name: host.problem for name, host in sorted(self.workers.items()) if host.problem}

    @property
    def is_complete(self) -> bool:
        return all(host.is_settled for host in self.workers.values())

    def check_folders(self) -> Callable[[str], None]:
        """Let a command run only on the hosts that share its folder. Returns a function to name each folder to."""
        ledger = self.broker.ledger
        ledger.checks_folders = True
        for worker in ledger.nodes:
            ledger.set_folders(worker, set())
        return self._note_folder

    def _note_folder(self, folder: str) -> None:
        """Have the hosts asked about this folder, and from time to time forget those that no job needs any more."""
        if time.monotonic() > self._forget_folders_at:
            self._forget_folders_at = time.monotonic() + _FOLDER_MEMORY
            # The jobs of those that were named lately may still be on their way to the broker.
            needed = self._named_folders | {task.demand.folder for task in self.broker.table.tasks.values()}
            self._plan.job_folders &= needed
            self._named_folders = set()
        self._named_folders.add(folder)
        self._plan.job_folders.add(folder)

    async def until_workers_have_started(self) -> None:
        """Wait until each host has joined or failed, but for slow ones only a while. With none, raise."""
        if self._has_started:
            return
        if not self._plan.start["caller"]:  # Only Python's clients upload files to it, and a kill would leave it.
            self._scratch.close()
        hosts = list(self.workers.values())
        await until(lambda: all(host.has_joined or host.problem for host in hosts), self._patience)
        await until(lambda: any(host.has_joined for host in hosts) or all(host.problem for host in hosts))
        if not any(host.has_joined for host in hosts):
            error = NoHostError("\n".join(["No host can be used.", *self.problems.values()]))
            error.problems = self.problems
            raise error
        self._has_started = True
        for host in hosts:
            if not (host.has_joined or host.problem):
                host.problem = f"The host {host.name} is slow to start, and joins when it can."
            self._note_change(host)

    def _note_change(self, host: SSHHost) -> None:
        if not self._has_started:
            return
        news = ""
        if host.has_joined and host.name in self._told:
            news = f"The host {host.name} has joined."
            self._told.remove(host.name)
        elif host.problem and host.name not in self._told:
            news = host.problem
            self._told.update([] if "slow to start" in news else [host.name])
        if self._on_problems:
            self._pass_on_problems()
        elif news:
            warnings.warn(news, GPULeaseWarning, stacklevel=1)

    def _pass_on_problems(self) -> None:
        joined = [host for host in self.workers.values() if host.has_joined]
        problems = list(self.problems.values())
        for folder in sorted({queue.demand.folder for queue in self.broker.ledger.waiting.set_aside}):
            if problems and joined and all(host.lacks(folder) for host in joined):
                remedy = "Submit from one that they share, or use --inputs and --outputs."
                problems.append(f"The jobs of {folder} wait, as no host that has joined shares that folder. {remedy}")
        if self._on_problems and problems != self._passed_on:
            self._passed_on = problems
            self._on_problems(problems)

    def _fail_if_abandoned(self) -> None:
        """Fail what no host can ever run, and all once no host has been seen for long."""
        if not self._has_started or not self.workers:
            return
        self._pass_on_problems()
        if self.broker.ledger.nodes:
            self._last_seen = time.monotonic()
        if self.is_complete:
            self.broker.fail_stranded(None, groups=True)
        elif time.monotonic() > self._last_seen + _TIMEOUTS_TO_RETURN * self._plan.settings.contact_timeout:
            error = ClusterError("\n".join(["No host has come back.", *self.problems.values()]))
            self.broker.fail_stranded(error, groups=True)

    def new_worker_spec(self) -> Any:
        raise InputError("An SSHCluster has one worker on each of its hosts, and cannot grow.")

    def __repr__(self) -> str:
        return f"<gpulease.SSHCluster on {', '.join(self._names)}>"


class SSHCluster(HostsCluster):
    """A Dask cluster with one worker on each of these hosts, as your ssh knows them.

    Tasks get this process's environment. A host that does not share the current folder is left out, unless
    `shared_folder` is false. `interface` names the network to use. The other arguments are as for `LocalCluster`,
    and count on each host.
    """

    __module__ = "gpulease"

    def __init__(
        self,
        hosts: str | Sequence[str],
        *,
        gpus: int | None = None,
        devices: Sequence[int | str] | None = None,
        simulate: int | str | None = None,
        threads: int | None = None,
        shared_folder: bool = True,
        interface: str | None = None,
        resources: dict[str, float] | None = None,
        dashboard_address: str | None = f"{LOOPBACK}:0",
        asynchronous: bool = False,
        silence_logs: int = logging.WARNING,
    ) -> None:
        path = [os.path.abspath(each) for each in sys.path if not each.startswith((sys.prefix, sys.base_prefix))]
        super().__init__(
            hosts,
            pool={"gpus": gpus, "devices": devices, "simulate": simulate},
            folder=os.getcwd() if shared_folder else "",
            remedy="Start from one that all hosts share, or pass shared_folder=False if your tasks need no files.",
            caller={"environ": for_other_hosts(for_jobs(os.environ)), "folder": os.getcwd(), "path": path},
            needs_own_ports=True,
            interface=interface,
            dashboard_address=dashboard_address,
            asynchronous=asynchronous,
            silence_logs=silence_logs,
            threads=None if threads is None else parse_count(threads, "threads", least=1),
            resources=resources,
        )


def _config_for_hosts() -> dict[str, Any]:
    """Return our settings, so that all agree on timeouts. Those that name a host's own files stay its own."""
    ours = dask.config.get("gpulease", None) or {}
    kept = {name: value for name, value in ours.items() if name.replace("_", "-") not in _OF_ONE_HOST}
    config = {name: value for name, value in worker_config().items() if name.replace("_", "-") != "temporary-directory"}
    return json.loads(json.dumps(config | {"gpulease": kept}, default=str))  # type: ignore[no-any-return]
