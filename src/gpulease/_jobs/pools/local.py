"""The pool of this host, with the sockets on which people look at it."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any

from gpulease._host.child.shell import ShellCommand, last_lines, read_tail
from gpulease._host.devices.inventory import Inventory
from gpulease._host.local import CLIENT, LocalScheduler
from gpulease._host.out_of_service import GpuStore
from gpulease._host.parent.folder import Tries
from gpulease._host.parent.record import Record
from gpulease._host.peers import is_own
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.pools import contact
from gpulease._jobs.pools.pool import Listener, Pool
from gpulease._model.lease import StopReason
from gpulease._model.messages import Question
from gpulease._model.settings import Settings
from gpulease._model.text import without_colour

_MOST_SHOWN, _LINES_SHOWN = 64, 5  # Of the running commands, on the live page


class LocalPool(Pool):
    client = CLIENT

    def __init__(self, scheduler: LocalScheduler, *, keeps_jobs: bool = False) -> None:
        self._scheduler = scheduler
        self.keeps_jobs = keeps_jobs

    async def follow(self, listener: Listener) -> None:
        self._scheduler.on_event = listener

    def submit(
        self, commands: Mapping[str, ShellCommand], options: CommandOptions, priority: float, retries: int
    ) -> None:
        self._scheduler.submit(commands, options.demand, priority, retries)

    async def cancel(self, keys: Collection[str]) -> None:
        self._scheduler.cancel(keys)

    async def adopt(self, key: str, ranks: Sequence[Record]) -> None:
        await self._scheduler.adopt(key, ranks)

    async def stop_all(self, keys: Collection[str]) -> None:
        await self._scheduler.stop_all(StopReason.QUEUE_STOPPED)  # First, so that a job that has just ended counts.
        await self.cancel(keys)

    async def ask(self, question: Question, /, **arguments: Any) -> Any:
        return self._scheduler.answers[question](**arguments)

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one question of `gpulease status` or its like."""
        with closing(writer), suppress(OSError):
            if is_own(writer.get_extra_info("socket")) and (line := await reader.readline()):
                self.last_asked = time.monotonic()
                await self._scheduler.agent.supervisor.monitor.catch_up()
                await asyncio.sleep(0)  # What the monitor saw is on its way to the broker.
                question, arguments = json.loads(line)
                writer.write(json.dumps(await self.ask(Question(question), **arguments)).encode())
                await writer.drain()

    def serve_page(self, listener: socket.socket, stack: AsyncExitStack) -> None:
        """Start the web server at the first visit. Most runs have none, and need not import it."""

        def start() -> None:
            from gpulease._host import web

            loop.remove_reader(listener)
            stack.callback(web.serve_alone(listener, self._scheduler.broker.queries, self._outputs).stop)

        loop = asyncio.get_running_loop()
        loop.add_reader(listener, start)
        stack.callback(loop.remove_reader, listener.fileno())
        self._scheduler.web_address = "http://{}:{}".format(*listener.getsockname())

    def _outputs(self) -> list[dict[str, Any]]:
        self.last_asked = time.monotonic()
        self._scheduler.agent.supervisor.monitor.wake()
        tasks = dict.fromkeys(lease.task for lease in self._scheduler.broker.table.occupants())
        rows = []
        for task in [task for task in tasks if task.key in self._scheduler.task_keys()][:_MOST_SHOWN]:
            if text := read_tail(self._scheduler.task(task.key).command.log or ""):
                output = last_lines(without_colour(text), _LINES_SHOWN)
                rows.append({"name": task.title, "gpus": task.places, "output": output})
        return rows


@asynccontextmanager
async def open_local_pool(
    inventory: Inventory, settings: Settings, store: GpuStore | None, owner: int, tries: Tries | None, folder: Path
) -> AsyncIterator[Pool]:
    """Open the pool of the run or queue in `folder`. Closing it stops the commands that still run."""
    async with AsyncExitStack() as stack:
        scheduler = LocalScheduler(inventory, settings, store, owner, tries=tries)
        stack.push_async_callback(scheduler.close)
        await scheduler.start()
        pool = LocalPool(scheduler, keeps_jobs=bool(tries))
        page = stack.enter_context(_listen_on_loopback(contact.earlier_port(folder)))
        pool.serve_page(page, stack)
        server = await asyncio.start_unix_server(pool.answer, contact.publish(folder, page.getsockname()[1]))
        stack.callback(server.close)
        yield pool


def _listen_on_loopback(port: int) -> socket.socket:
    """Listen on this port, so that a queue's page keeps its address, or else on any."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    return listener
