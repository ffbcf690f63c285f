"""Running a group. Dask knows it as one task, whose worker asks each rank's worker to run its rank."""

import asyncio
import itertools
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from distributed import Reschedule

from gpulease._dask.agent import transfer
from gpulease._dask.private.execution import TaskFailed
from gpulease._host.supervisor.attempt import Outcome
from gpulease._model.errors import CommandFailedError, GroupFailedError, TaskTimeoutError
from gpulease._model.lease import StopReason
from gpulease._model.messages import FindPorts, Revoke, RunRank, ToRank
from gpulease._model.roles import Member

Ask = Callable[[str, ToRank], Awaitable[Any]]  # Takes the worker to ask

# What a rank says when it is only another rank that has failed
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|DistNetworkError|DistBackendError|NCCL|ncclRemoteError"
    r"|UnavailableError|AbortedError|UNAVAILABLE|coordination service|Socket closed|[Gg]loo.*(Read|Write) error"
)
_WAIT_FOR_CAUSE = 2  # Seconds that ranks may go on after an echo, so that the cause can show itself


async def lead(members: Sequence[Member], packed: transfer.Packed, ask: Ask) -> list[object]:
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
        raise Reschedule  # A GPU failed, or was not to be had.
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
    """The outcome that dooms the group, or None once all ranks that do more than serve have returned."""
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
    member, cause = members[rank], outcomes[rank].error
    account = outcomes[rank].account
    if cause is None:
        try:
            await transfer.unpack(outcomes[rank])
        except Exception as error:
            cause = error.error if isinstance(error, TaskFailed) else error  # type: ignore[assignment]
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
