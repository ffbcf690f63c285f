"""One worker's part in groups: it leads those that Dask gives it, and runs ranks for their leaders."""

from __future__ import annotations

import asyncio
import pickle
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask.typing import Key
from distributed import Reschedule, Worker
from distributed.comm import get_address_host
from distributed.protocol import to_serialize

from gpulease._core.errors import GPULeaseError
from gpulease._devices.inventory import Inventory
from gpulease._files.courier import delivery_name
from gpulease._files.depot import Sealed
from gpulease._plugins import execution, messages, relay, transfer
from gpulease._plugins.leader import lead
from gpulease._plugins.tenancy import Tenancy
from gpulease._runner.attempt import Outcome
from gpulease._runner.rank import Member, free_ports, group_of, rank_environment

_GRANT_PATIENCE = 30  # Seconds. A leader's request can overtake the scheduler's grant.


class Ranks:
    def __init__(self, worker: Worker, tenancy: Tenancy, inventory: Inventory, environ: Mapping[str, str]) -> None:
        self._worker, self._tenancy, self._inventory, self._environ = worker, tenancy, inventory, environ
        self.to_lead: dict[Key, list[Member]] = {}
        self._leading: dict[Key, asyncio.Task[list[object]]] = {}
        worker.stream_handlers |= {messages.LEAD: self._note, messages.DISBAND: self._disband}
        worker.handlers["gpulease_rank"] = self._answer

    async def lead(self, key: Key, packing: Awaitable[transfer.Packed]) -> execution.Finished:
        members = self.to_lead[key]
        packed = await packing
        if self.to_lead.get(key) is not members:  # Cancelled meanwhile, and perhaps submitted anew
            raise Reschedule
        started = time.time() + self._worker.scheduler_delay
        # Buffers that are views of memory cannot be pickled.
        packed = packed._replace(arguments=[bytes(buffer) for buffer in packed.arguments])
        leading = self._leading[key] = asyncio.create_task(self._lead(self.to_lead.pop(key), packed))
        try:
            await asyncio.wait([leading])
        finally:
            leading.cancel()
            del self._leading[key]
        if leading.cancelled():
            raise Reschedule
        return execution.Finished(leading.result(), started, time.time() + self._worker.scheduler_delay)

    async def _lead(self, members: list[Member], packed: transfer.Packed) -> list[object]:
        """A command's outputs are moved into place only once all ranks have succeeded, and rank 0's last."""
        sealed = Sealed(*packed.job.shipment) if packed.job and packed.job.shipment else None
        if not sealed or not sealed.shipment().outputs:
            return await lead(members, packed, self._ask)
        deliveries = [delivery_name(member.worker, member.lease) for member in members]
        try:
            results = await lead(members, packed, self._ask)
            while deliveries:
                await relay.ask_depot(self._worker, sealed, "commit", (deliveries.pop(),))
            return results
        finally:
            with suppress(GPULeaseError, OSError):
                for delivery in deliveries:
                    await relay.ask_depot(self._worker, sealed, "discard", (delivery,))

    def _note(self, key: Key, members: bytes) -> None:
        self.to_lead[key] = pickle.loads(members)

    def _disband(self, key: Key) -> None:
        self.to_lead.pop(key, None)
        if key in self._leading:
            self._leading[key].cancel()

    async def _ask(self, worker: str, action: str, *arguments: Any) -> Any:
        if worker == self._worker.address:
            return await getattr(self, f"_do_{action}")(*arguments)
        request = to_serialize(pickle.dumps(arguments))
        return pickle.loads(await self._worker.rpc(worker).gpulease_rank(action=action, request=request))

    async def _answer(self, action: str, request: bytes) -> Any:
        answer = await getattr(self, f"_do_{action}")(*pickle.loads(request))
        if isinstance(answer, Outcome):
            answer = answer._replace(buffers=[bytearray(buffer) for buffer in answer.buffers])
        return to_serialize(pickle.dumps(answer))

    async def _do_ports(self, count: int) -> tuple[str, list[int]]:
        local = self._worker.address.startswith("inproc")
        address = "127.0.0.1" if local else get_address_host(self._worker.address)
        return address, free_ports(address, count)

    async def _do_stop(self, lease: int) -> None:
        self._tenancy.revoke(lease)

    async def _do_run(self, members: Sequence[Member], rank: int, packed: transfer.Packed) -> Outcome:
        async def ready() -> transfer.Packed:
            return packed

        lease, give_up = members[rank].lease, time.monotonic() + _GRANT_PATIENCE
        # Leases reach a worker in order, so once a later one has, this one has come and gone.
        while self._tenancy.latest < lease and time.monotonic() < give_up:
            await asyncio.sleep(0.005)
        held = self._tenancy.leases.get(lease)
        if held is None:
            return Outcome()
        attempt = held.attempt
        attempt.lease = replace(attempt.lease, group=group_of(members, rank))
        attempt.env = rank_environment(members, rank, attempt.lease.restarts, self._inventory, self._environ)
        attempt.peer_gpus = frozenset(uuid for member in members for uuid in member.gpus)
        try:
            # Shielded: the rank ends when it is told to, and then its lease ends too.
            return await asyncio.shield(self._tenancy.run(held, ready()))
        except GPULeaseError as error:
            return Outcome(error=error)
