"""One worker's part in groups: it leads those that Dask gives it, and runs ranks for their leaders."""

import asyncio
import time
from collections.abc import Awaitable, Hashable
from contextlib import suppress
from typing import Any

from distributed import Reschedule
from distributed.comm import get_address_host

from gpulease._dask.agent import transfer
from gpulease._dask.agent.leader import lead
from gpulease._dask.agent.leases import WorkerLeases
from gpulease._dask.private.execution import Finished
from gpulease._dask.private.worker import DaskWorker
from gpulease._host.files.scratch import delivery_name
from gpulease._host.files.server import SignedShipment
from gpulease._host.supervisor.attempt import Outcome
from gpulease._host.supervisor.rank import free_ports
from gpulease._model.errors import GPULeaseError
from gpulease._model.messages import FileRequest, FindPorts, Revoke, RunRank, ToRank
from gpulease._model.roles import Member

_GRANT_PATIENCE = 30  # Seconds. A leader's request can overtake the scheduler's grant.


class Ranks:
    def __init__(self, dask: DaskWorker, leases: WorkerLeases) -> None:
        self._dask, self._leases = dask, leases
        self.to_lead: dict[Hashable, list[Member]] = {}
        self._excused: set[int] = set()  # Leases that were stopped for the end of some rank's job
        self._leading: dict[Hashable, asyncio.Task[list[object]]] = {}

    async def lead(self, key: Hashable, packing: Awaitable[transfer.Packed]) -> Finished:
        members = self.to_lead[key]
        packed = await packing
        if self.to_lead.get(key) is not members:  # Cancelled meanwhile, and perhaps submitted anew
            raise Reschedule
        started = self._dask.scheduler_time(time.time())
        # Buffers that are views of memory cannot be pickled.
        packed = packed._replace(arguments=[bytes(buffer) for buffer in packed.arguments])
        leading = self._leading[key] = asyncio.create_task(self._lead(self.to_lead.pop(key), packed))
        try:
            await asyncio.wait([leading])
        finally:
            leading.cancel()
            del self._leading[key]
        if leading.cancelled() or (leading.exception() and members[0].lease in self._excused):
            raise Reschedule
        return Finished(leading.result(), started, self._dask.scheduler_time(time.time()))

    async def _lead(self, members: list[Member], packed: transfer.Packed) -> list[object]:
        """A command's outputs are moved into place only once all ranks have succeeded, and rank 0's last."""
        signed = SignedShipment(*packed.command.shipment) if packed.command and packed.command.shipment else None
        if not signed or not signed.shipment().outputs:
            return await lead(members, packed, self._ask)
        deliveries = [delivery_name(member.worker, member.lease) for member in members]
        try:
            results = await lead(members, packed, self._ask)
            while deliveries:
                await self._leases.ask_for_files(FileRequest(signed, "commit", (deliveries.pop(),)))
            return results
        finally:
            with suppress(GPULeaseError, OSError):
                for delivery in deliveries:
                    await self._leases.ask_for_files(FileRequest(signed, "discard", (delivery,)))

    def excuse(self, lease: int) -> None:
        """If its group fails now, that is no fault of its own."""
        self._excused.add(lease)

    def disband(self, key: Hashable) -> None:
        self.to_lead.pop(key, None)
        if key in self._leading:
            self._leading[key].cancel()

    async def _ask(self, worker: str, request: ToRank) -> Any:
        return await (self._do(request) if worker == self._dask.address else self._dask.ask_agent(worker, request))

    async def answer(self, request: ToRank) -> Any:
        """For a leader on another worker."""
        with self._leases.counted():
            answer = await self._do(request)
        if isinstance(answer, Outcome):
            return answer._replace(buffers=[bytearray(buffer) for buffer in answer.buffers])
        return answer

    async def _do(self, request: ToRank) -> Any:
        match request:
            case FindPorts(number):
                is_local = self._dask.address.startswith("inproc")
                address = "127.0.0.1" if is_local else get_address_host(self._dask.address)
                return address, free_ports(address, number)
            case Revoke(lease, reason):
                return self._leases.revoke(lease, reason)
            case RunRank():
                return await self._run(request)

    async def _run(self, request: RunRank) -> Outcome:
        async def ready() -> Any:
            return request.packed

        lease, give_up = request.members[request.rank].lease, time.monotonic() + _GRANT_PATIENCE
        # Leases reach a worker in order, so once a later one has, this one has come and gone.
        while self._leases.latest < lease and time.monotonic() < give_up:
            await asyncio.sleep(0.005)
        held = self._leases.leases.get(lease)
        if held is None:
            return Outcome()
        held.attempt.become_rank(request.members, request.rank)
        try:
            # Shielded: the rank ends when it is told to, and then its lease ends too.
            return await asyncio.shield(self._leases.run(held, ready()))
        except GPULeaseError as error:
            return Outcome(error=error)
