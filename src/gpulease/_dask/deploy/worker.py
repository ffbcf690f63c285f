"""A worker with an agent, in a process of its own, for any kind of cluster."""

import asyncio
import logging
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import dask.config
from distributed import Security
from distributed.deploy.spec import ProcessInterface

from gpulease._dask.agent.agent import Agent
from gpulease._dask.deploy.launcher import Exit, Launcher, Plan, closing_timeout
from gpulease._host.child.shell import describe_exit
from gpulease._host.devices import nvml
from gpulease._host.devices.inventory import Inventory, mask_for
from gpulease._host.offer import usable_cpus, usable_memory
from gpulease._host.temporary import OwnFolder
from gpulease._host.turns.locks import HostLocks, limits_of_locks
from gpulease._model.errors import ClusterError, GPULeaseWarning, InputError
from gpulease._model.settings import Settings
from gpulease._model.text import parse_count

logger = logging.getLogger("gpulease")

LOOPBACK = "127.0.0.1"
_POLL = 0.1
_LEAST_TIME_TO_JOIN = 120  # Seconds
_TIME_TO_JOIN_HERE = 600  # Seconds

_kept_for_life: list[OwnFolder] = []


class WorkerRecipe:
    """All that is needed to start workers, but for the scheduler's address. Close it afterwards."""

    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        threads: int | None,
        *,
        remote: bool,
        environ: Mapping[str, str] = os.environ,
        **nanny_options: Any,
    ) -> None:
        """Prepare a worker. If `remote`, the scheduler is another process's, so the worker may lose contact with it."""
        threads = usable_cpus(os.environ) if threads is None else parse_count(threads, "threads", least=1)
        HostLocks(settings.lock_file, "").close()  # A bad setting is better refused here than in the worker.
        if any(not gpu.simulated for gpu in inventory.gpus):
            for warning in limits_of_locks(settings.lock_file):
                warnings.warn(warning, GPULeaseWarning, stacklevel=3)
        self._scratch = scratch_folder(nanny_options.pop("local_directory", None))
        self.folder = self._scratch.path
        self._env = _environment(inventory)
        self._spare = [Launcher(self._env, self.folder)]
        self._close_timeout = closing_timeout(settings.grace)
        self._nanny_options = {
            "nthreads": threads,
            "memory_limit": usable_memory(os.environ),
            "local_directory": self.folder,
            "plugins": [Agent(inventory, settings, dict(environ), remote=remote)],
            "protocol": "tls",
            "dashboard_address": f"{LOOPBACK}:0",
            "dashboard": False,
            "silence_logs": logging.WARNING,
            "death_timeout": max(settings.contact_timeout, _LEAST_TIME_TO_JOIN) if remote else _TIME_TO_JOIN_HERE,
        } | nanny_options

    def prepare(self, scheduler: str, security: Security, name: object) -> tuple[Launcher, Plan]:
        options = self._nanny_options | {"security": security, "name": name}
        launcher = self._spare.pop() if self._spare else Launcher(self._env, self.folder)
        return launcher, Plan(scheduler, options, worker_config(), self._close_timeout)

    def close(self) -> None:
        while self._spare:
            self._spare.pop().abandon()
        self._scratch.close()
        nvml.let_go()


class WorkerProcess(ProcessInterface):
    """What `SpecCluster` starts and closes. A nanny restarts its worker, and this restarts a nanny that is killed."""

    def __init__(self, scheduler: str, name: object, recipe: WorkerRecipe, security: Security) -> None:
        super().__init__()
        self._prepare = partial(recipe.prepare, scheduler, security, name)
        self._launcher, self._plan = self._prepare()
        self._watching: asyncio.Task[None] | None = None
        self.problem = ""  # Why it could not start again

    @property
    def has_exited(self) -> bool:
        return bool(self._watching and self._watching.done())

    async def until_exited(self) -> Exit | None:
        """Wait for its end, and return why. Raise `ClusterError` if it died and could not start again."""
        assert self._watching
        await asyncio.shield(self._watching)
        if self.problem:
            raise ClusterError(self.problem)
        return next((each for each in Exit if each == self._launcher.process.returncode), None)

    async def start(self) -> None:
        try:
            await asyncio.to_thread(self._launcher.start, self._plan)
        except BaseException:
            await self.close()
            raise
        self._watching = asyncio.create_task(self._restart_if_killed())
        await super().start()

    async def _restart_if_killed(self) -> None:
        try:
            while (status := self._launcher.process.poll()) is None or status < 0:
                if status:
                    logger.warning("The worker's launcher %s. Starting the worker again.", describe_exit(status))
                    self._launcher.abandon()
                    self._launcher, self._plan = self._prepare()
                    await asyncio.to_thread(self._launcher.start, self._plan)
                await asyncio.sleep(_POLL)
            if status == Exit.CANNOT_START:
                self._launcher.raise_problem()
        except ClusterError as error:
            self.problem = str(error)
            logger.warning("%s", error)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            with suppress(asyncio.CancelledError):
                await self._watching
        await self._launcher.close(self._plan.timeout)
        await super().close()


def worker_config() -> dict[str, Any]:
    """Return Dask's configuration without the default scheduler, which a client sets to itself."""
    return {key: value for key, value in dask.config.config.items() if key not in ("scheduler", "shuffle")}


def make_folder() -> str:
    """Make a scratch folder that the caller removes. It stays locked for as long as this process lives."""
    _kept_for_life.append(scratch_folder())
    return _kept_for_life[-1].path


def scratch_folder(parent: str | None = None) -> OwnFolder:
    """Make a private folder for spilled data and other scratch files."""
    parent = parent or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    try:
        os.makedirs(parent, exist_ok=True)
        return OwnFolder(parent)
    except OSError as error:
        remedy = "Choose another, with TMPDIR, Dask's setting temporary-directory or a worker's --local-directory."
        raise InputError(f"Cannot make a scratch folder in {parent}: {error.strerror}. {remedy}") from None


def _environment(inventory: Inventory) -> dict[str, str]:
    """Return a worker's variables. It sees no GPU, which is what hides them from ordinary tasks."""
    dask_defaults = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    env = {name: os.environ.get(name, str(value)) for name, value in dask_defaults.items() if value is not None}
    # Workers must agree on hashes; Dask's nanny uses this seed too.
    return env | {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "6640"} | mask_for(inventory)
