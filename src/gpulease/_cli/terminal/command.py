"""From the flags of `gpulease exec` to its exit status."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from gpulease._cli.host import ledger_for
from gpulease._cli.plain import tell
from gpulease._cli.settings import read_settings
from gpulease._cli.terminal import keeper
from gpulease._cli.terminal.claim import Claim
from gpulease._cli.terminal.watch import Watch
from gpulease._cli.typed import note_late_flags
from gpulease._host.calls.launchers import with_launchers
from gpulease._host.child.current import lease_if_any
from gpulease._host.child.srun import path_with_srun
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.masks import as_leased, mask_for
from gpulease._host.supervisor.hook import with_hook
from gpulease._jobs.plan.flags import NEED_A_CLUSTER, read_values, spell
from gpulease._jobs.plan.words import check_words, line_of, sets_mask
from gpulease._ledger.records import Demand
from gpulease._model.errors import InputError
from gpulease._model.lease import Lease, StopReason, lease_to_json
from gpulease._model.options import parse_request
from gpulease._model.request import WHOLE, Request
from gpulease._model.settings import Settings
from gpulease._model.variables import LEASE_VARIABLE, RESTARTS_VARIABLE

_TIMED_OUT, _BY_SIGNAL = 124, 128  # As `timeout` and the shell have it


def execute(words: Sequence[str], flags: Mapping[str, Any], pool: Mapping[str, Any]) -> int:
    check_words(words)
    note_late_flags(words)
    if name := next((name for name in NEED_A_CLUSTER if name in flags), None):
        raise InputError(f"{spell(name)} does not work for a command in the terminal. Use gpulease submit.")
    if sets_mask(words):
        raise InputError("The lease chooses the GPUs. Leave *_VISIBLE_DEVICES= out, and use --gpus N or --pin.")
    retries, priority, values = read_values(flags)
    request, settings = parse_request(values, spell), read_settings()
    request = parse_request(with_launchers(values, line_of(words), os.getcwd(), dict(request.env)), spell)
    inventory = None if _is_nested(request) else _find_gpus(settings, request, pool)
    arguments, restarts = _arguments(words), 0
    while True:
        ending = _try(arguments, request, priority, restarts, inventory, settings)
        restarts += 1
        if ending.remark:
            tell(f"gpulease: the command {ending.remark}")
        elif ending.stop and ending.stop is not StopReason.CANCELLED:
            tell(f"gpulease: the command was stopped: {ending.stop}.")
        is_unwanted = ending.was_interrupted or ending.stop is StopReason.CANCELLED
        if ending.stop is StopReason.PREEMPTED and not is_unwanted:
            continue
        if is_unwanted or not (retries and (ending.code or ending.stop)):
            return _status(ending)
        retries -= 1
        tell("gpulease: trying again.")


def _is_nested(request: Request) -> bool:
    """Waiting for a GPU that our own caller holds would never end."""
    if (lease := lease_if_any()) and not lease.covers(request):
        raise InputError(
            f"This runs under a lease already, which does not cover {request.describe()}. Ask for it there."
        )
    return bool(lease)


def _find_gpus(settings: Settings, request: Request, pool: Mapping[str, Any]) -> Inventory:
    inventory = discover(settings, None if request.gpu_count else 0, **pool)
    if refusal := ledger_for(inventory, settings).refusal(Demand(request)):
        advice = "" if inventory.gpus else "\nAdd --simulate 4 to try it without GPUs."
        raise InputError(refusal.replace("this cluster", "this host") + advice)
    return inventory


def _arguments(words: Sequence[str]) -> Sequence[str]:
    line = line_of(words)
    if len(words) > 1 and line.partition(" ")[0] == words[0] and "=" not in words[0]:  # It needs no shell.
        return words
    from gpulease._host.child.shell import find_shell

    if "tee" in line:
        from gpulease._jobs.plan.grammar import ending_of_text

        line += ending_of_text(line)
    return [find_shell(), "-c", line]


def _try(
    words: Sequence[str], request: Request, priority: int, restarts: int, gpus: Inventory | None, settings: Settings
) -> keeper.Ending:
    env, grace = os.environ | dict(request.env), request.grace(settings.grace)
    env |= path_with_srun(" ".join(words), env)
    if not gpus:
        return keeper.run(words, env, request, grace, None, None)
    claim = Claim(gpus, settings, request, priority)
    with closing(claim.locks):
        grant = claim.wait()
        lease = Lease(os.getpid(), as_leased(gpus, grant.gpus), grant.fraction / WHOLE, grant.gpu_memory or None)
        watch = Watch(gpus, lease, settings)
        variables = _lease_variables(lease, request, gpus, settings, env) | {RESTARTS_VARIABLE: str(restarts)}
        env |= with_hook(variables, env, settings, watch.mailbox.address)
        return keeper.run(words, env, request, grace, claim, watch)


def _lease_variables(
    lease: Lease, request: Request, inventory: Inventory, settings: Settings, env: Mapping[str, str]
) -> dict[str, str]:
    variables = mask_for(inventory, lease.gpus) | {LEASE_VARIABLE: lease_to_json(lease)}
    if request.cpus or request.is_share:
        from gpulease._host.supervisor.environment import memory_caps, thread_limits

        variables |= thread_limits(request.cpus) | dict(request.env) | memory_caps(lease, settings.context_memory, env)
    return variables


def _status(ending: keeper.Ending) -> int:
    if ending.stop is StopReason.TIMEOUT:
        return _TIMED_OUT
    if ending.code == -signal.SIGINT and ending.was_interrupted:  # Only so does a shell leave its loop.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    if ending.stop and not ending.code:  # It is unfinished, however tidily it left.
        return _BY_SIGNAL + signal.SIGTERM
    return _BY_SIGNAL - ending.code if ending.code < 0 else ending.code
