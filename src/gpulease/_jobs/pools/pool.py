"""What the engine needs of the place where its commands run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, NamedTuple

from gpulease._host.child.shell import ShellCommand
from gpulease._host.parent.record import Record
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import ClusterError
from gpulease._model.events import Event
from gpulease._model.messages import Question

Listener = Callable[[Event | ClusterError], object]  # The error is the last that it hears: the pool is lost.


class Pool(ABC):
    client: str  # The broker's name for us
    is_lost = False  # Then nobody knows which of its commands had started.
    keeps_jobs = False  # They go on if this process ends without closing it, and the next can adopt them.
    last_asked = 0.0  # When somebody last looked at it from outside, on the monotonic clock

    @abstractmethod
    async def follow(self, listener: Listener) -> None:
        """Have each event of our commands passed to `listener`, in order. Call it before the first `submit`."""

    @abstractmethod
    def submit(
        self, commands: Mapping[str, ShellCommand], options: CommandOptions, priority: float, retries: int
    ) -> None:
        """Add commands under keys that are new."""

    @abstractmethod
    async def cancel(self, keys: Collection[str]) -> None:
        """Stop these commands. Each is `Finished` once its processes are gone."""

    @abstractmethod
    async def ask(self, question: Question, /, **arguments: Any) -> Any:
        """Ask the broker, which by then knows all that was submitted."""

    async def adopt(self, key: str, ranks: Sequence[Record]) -> None:
        """Make a try of an earlier process that of this command. Only a pool that `keeps_jobs` can, while paused."""
        raise NotImplementedError

    async def stop_all(self, keys: Collection[str]) -> None:
        """Stop these commands, which are all that we have, and start none."""
        await self.set_paused(True)
        await self.cancel(keys)

    async def set_priority(self, key: str, priority: float) -> None:
        await self.ask(Question.PRIORITY, key=key, priority=priority)

    async def set_limit(self, most: int | None) -> None:
        """Hold at most so many GPUs from now on. Call it before the first `submit`, with None for no limit."""
        await self.ask(Question.LIMIT, client=self.client, most=most)

    async def set_paused(self, paused: bool) -> None:
        await self.ask(Question.PAUSE, client=self.client, paused=paused)


class Choice(NamedTuple):
    """A pool that is chosen, but not open yet."""

    description: str
    ledger: Ledger  # Says what can never run there. That of an allocation knows only once it is open.
    remote: bool  # Its workers may not see this disk.
    open: Callable[[Path], AbstractAsyncContextManager[Pool]]  # It takes the folder of the run or queue.
    advice: str = ""  # For a job that can never run there
    job: str = ""  # The Slurm job that it ends with
    has_own_environment: bool = False  # Its workers have not inherited ours.
