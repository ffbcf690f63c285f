"""Running groups. The scheduler knows each as one task, whose worker asks each rank's worker to run its rank."""

import asyncio
import itertools
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from gpulease._host.agent import transfer
from gpulease._host.agent.leases import Worker, WorkerLeases
from gpulease._host.child.ports import free_ports
from gpulease._host.files.scratch import delivery_name
from gpulease._host.files.server import SignedShipment
from gpulease._host.files.shipment import FileRequest
from gpulease._host.supervisor.attempt import Outcome
from gpulease._model.errors import CommandFailedError, GPULeaseError, GroupFailedError, TaskTimeoutError
from gpulease._model.lease import StopReason
from gpulease._model.messages import FindPorts, Revoke, RunRank, ToRank
from gpulease._model.request import Member

_GRANT_PATIENCE = 30  # Seconds. A leader's request can overtake the scheduler's grant.
_MOST_EXCUSED = 10_000
Ask = Callable[[str, ToRank], Awaitable[Any]]  # Takes the worker to ask

# What a rank says when it is only another rank that has failed
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|DistNetworkError|DistBackendError|NCCL|ncclRemoteError"
    r"|UnavailableError|AbortedError|UNAVAILABLE|coordination service|Socket closed|[Gg]loo.*(Read|Write) error"
)
_WAIT_FOR_CAUSE = 2  # Seconds that ranks may go on after an echo, so that the cause can show itself


class Ranks:
    def __init__(self, worker: Worker, leases: WorkerLeases) -> None:
        self._worker = worker
        self._leases = leases
        self.to_lead: dict[Hashable, list[Member]] = {}
        self._excused: deque[int] = deque(maxlen=_MOST_EXCUSED)  # Leases stopped for the end of some rank's job
        self._leading: dict[Hashable, asyncio.Task[list[object]]] = {}

    async def lead(self, key: Hashable, packing: Awaitable[transfer.Packed]) -> transfer.Returned:
        members = self.to_lead[key]
        packed = await packing
        if self.to_lead.get(key) is not members:  # Cancelled meanwhile, and perhaps submitted anew
            raise transfer.RunAgain
        started = self._worker.scheduler_time(time.time())
        # Buffers that are views of memory cannot be pickled.
        packed = packed._replace(arguments=[bytes(buffer) for buffer in packed.arguments])
        leading = self._leading[key] = asyncio.create_task(self._lead(self.to_lead.pop(key), packed))
        try:
            await asyncio.wait([leading])
        finally:
            leading.cancel()
            del self._leading[key]
        if leading.cancelled() or (leading.exception() and members[0].lease in self._excused):
            raise transfer.RunAgain
        return transfer.Returned(leading.result(), started, self._worker.scheduler_time(time.time()))

    async def _lead(self, members: list[Member], packed: transfer.Packed) -> list[object]:
        """Run the ranks. A command's outputs are moved into place only once all have succeeded, and rank 0's last."""
        signed = SignedShipment(*packed.command.shipment) if packed.command and packed.command.shipment else None
        if not signed or not signed.shipment().outputs:
            return await _run_group(members, packed, self._ask)
        deliveries = [delivery_name(member.worker, member.lease) for member in members]
        try:
            results = await _run_group(members, packed, self._ask)
            while deliveries:
                await self._leases.ask_for_files(FileRequest(signed, "commit", (deliveries.pop(),)))
            return results
        finally:
            with suppress(GPULeaseError, OSError):
                for delivery in deliveries:
                    await self._leases.ask_for_files(FileRequest(signed, "discard", (delivery,)))

    def excuse(self, lease: int) -> None:
        """Note that this lease's group is not to blame if it fails now."""
        self._excused.append(lease)

    def disband(self, key: Hashable) -> None:
        self.to_lead.pop(key, None)
        if key in self._leading:
            self._leading[key].cancel()

    async def _ask(self, worker: str, request: ToRank) -> Any:
        return await (self._do(request) if worker == self._worker.address else self._worker.ask_agent(worker, request))

    async def answer(self, request: ToRank) -> Any:
        """Answer a leader on another worker."""
        with self._leases.counted():
            answer = await self._do(request)
        if isinstance(answer, Outcome):
            return answer._replace(buffers=[bytearray(buffer) for buffer in answer.buffers])
        return answer

    async def _do(self, request: ToRank) -> Any:
        match request:
            case FindPorts(number):
                return self._worker.host_address, free_ports(number)
            case Revoke(lease, reason):
                return self._leases.revoke(lease, reason)
            case RunRank():
                return await self._run(request)

    async def _run(self, request: RunRank) -> Outcome:
        async def ready() -> Any:
            return request.packed

        lease = request.members[request.rank].lease
        give_up = time.monotonic() + _GRANT_PATIENCE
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


async def _run_group(members: Sequence[Member], packed: transfer.Packed, ask: Ask) -> list[object]:
    ranks: list[asyncio.Task[Outcome]] = []
    try:
        members = await _with_addresses(members, ask)
        ranks = [asyncio.create_task(_run_rank(members, rank, packed, ask)) for rank in range(len(members))]
        decisive = await _until_decided(members, ranks)
        running = [member for member, rank in zip(members, ranks, strict=True) if not rank.done()]
        with suppress(OSError):
            await asyncio.gather(*(ask(each.worker, Revoke(each.lease, StopReason.GROUP_ENDED)) for each in running))
        outcomes = await asyncio.gather(*ranks)
    except OSError as error:
        raise GroupFailedError(f"The group lost one of its workers before it started: {error}") from None
    finally:
        for task in ranks:
            task.cancel()
    if decisive and not decisive.failed:
        raise transfer.RunAgain  # A GPU failed, or was not to be had.
    if decisive:
        raise await _failure(members, outcomes)
    return [await transfer.unpack(outcome) if outcome.reply and not outcome.failed else None for outcome in outcomes]


async def _with_addresses(members: Sequence[Member], ask: Ask) -> list[Member]:
    counts = [3, *[1] * (len(members) - 1)]
    needed: Counter[str] = Counter()
    for member, count in zip(members, counts, strict=True):
        needed[member.worker] += count
    answers = await asyncio.gather(*(ask(worker, FindPorts(count)) for worker, count in needed.items()))
    found = {worker: (address, iter(ports)) for worker, (address, ports) in zip(needed, answers, strict=True)}
    return [
        member._replace(address=found[member.worker][0], ports=tuple(itertools.islice(found[member.worker][1], count)))
        for member, count in zip(members, counts, strict=True)
    ]


async def _run_rank(members: Sequence[Member], rank: int, packed: transfer.Packed, ask: Ask) -> Outcome:
    try:
        return await ask(members[rank].worker, RunRank(members, rank, packed))  # type: ignore[no-any-return]
    except OSError:
        return Outcome(error=GroupFailedError(f"Its worker, {members[rank].worker}, was lost."))


async def _until_decided(members: Sequence[Member], ranks: list[asyncio.Task[Outcome]]) -> Outcome | None:
    """Return the outcome that dooms the group, or None once all ranks that do more than serve have returned."""
    pending = set(ranks)
    while any(rank in pending and not member.role.serves for member, rank in zip(members, ranks, strict=True)):
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        bad = [outcome for outcome in (task.result() for task in done) if outcome.failed or not outcome.reply]
        if bad:
            if pending and all(map(_is_echo, bad)):
                await asyncio.wait(pending, timeout=_WAIT_FOR_CAUSE)
            ended = [task.result() for task in ranks if task.done()]
            return next((outcome for outcome in ended if not outcome.failed and not outcome.reply), bad[0])
    return None


def _is_echo(outcome: Outcome) -> bool:
    return not isinstance(outcome.error, TaskTimeoutError) and bool(_ECHO.search(outcome.account))


async def _failure(members: Sequence[Member], outcomes: Sequence[Outcome]) -> GroupFailedError:
    failed = [rank for rank, outcome in enumerate(outcomes) if outcome.failed]
    rank = min(failed, key=lambda rank: (_is_echo(outcomes[rank]), outcomes[rank].ended))
    member = members[rank]
    cause = outcomes[rank].error
    account = outcomes[rank].account
    if cause is None:
        try:
            await transfer.unpack(outcomes[rank])
        except Exception as error:
            cause = error.error if isinstance(error, transfer.TaskFailed) else error  # type: ignore[assignment]
    message = f"Rank {rank} of {len(members)} ({member.role.name}, on {member.address}) failed first:\n"
    message += account[-5000:].rstrip()
    # The rank that hangs and those that wait for it run out of time together, so show where each was.
    others = [other for other in failed if other != rank and isinstance(outcomes[other].error, TaskTimeoutError)]
    message += "".join(f"\nRank {other}: {outcomes[other].account[:1000]}" for other in others[:3])
    failure = GroupFailedError(message, rank)
    failure.__cause__ = cause
    if isinstance(cause, CommandFailedError):
        failure.reason = f"{cause.reason}, first in rank {rank}"
    return failure
