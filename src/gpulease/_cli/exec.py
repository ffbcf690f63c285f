"""`gpulease exec`: the process in the shell's job, which prints, passes signals on, and gives the exit status."""

import gc
import os
import pickle
import select
import signal
import socket
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from gpulease._cli.flags import CommandParser, note_late_flags, pool_flags, task_flags
from gpulease._host.calls.launchers import with_launchers
from gpulease._host.child import tree
from gpulease._host.child.current import lease_if_any
from gpulease._host.child.shell import find_shell
from gpulease._host.child.terminal import LOST, PASSED_ON, STOPPING, Ending, Notice, Starting, Terminal
from gpulease._host.settings import read_settings
from gpulease._jobs.plan.flags import NEED_A_CLUSTER, read_values, spell
from gpulease._jobs.plan.text import check_words, line_of, sets_mask
from gpulease._model.errors import GPULeaseError, InputError
from gpulease._model.lease import StopReason
from gpulease._model.options import parse_request
from gpulease._model.request import Request
from gpulease._model.settings import Settings
from gpulease._model.text import format_duration
from gpulease._report.output import notify

_TIMED_OUT, _BY_SIGNAL = 124, 128  # As `timeout` and the shell have it
_LONGEST_MESSAGE = 1 << 18


def exec(parser: CommandParser) -> int:
    """Wait for GPUs, then run one command in this terminal. Exits with its status."""
    parser.group_rare_flags()
    parser.add_command_words()
    parser.add_task_flags(gpus_alias=True, hidden=NEED_A_CLUSTER)
    args = parser.parse("--devices", "--simulate")
    words = args.command
    flags = task_flags(args)
    check_words(words)
    note_late_flags(words)
    if name := next((name for name in NEED_A_CLUSTER if name in flags), None):
        raise InputError(f"{spell(name)} does not work for a command in the terminal. Use gpulease submit.")
    if sets_mask(words):
        raise InputError("The lease chooses the GPUs. Leave *_VISIBLE_DEVICES= out, and use --gpus N or --pin.")
    retries, priority, values = read_values(flags)
    request = parse_request(values, spell)
    settings = read_settings()
    request = parse_request(with_launchers(values, line_of(words), os.getcwd(), dict(request.env)), spell)
    if (lease := lease_if_any()) and not lease.covers(request):  # Waiting for our caller's GPU would never end.
        raise InputError(
            f"This runs under a lease already, which does not cover {request.describe()}. Ask for it there."
        )
    arguments = _arguments(words)
    restarts = 0
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit codes are lost.
    while True:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                terminal = Terminal(arguments, dict(request.env), restarts, theirs)
                holder = os.fork()
                if not holder:
                    ours.close()
                    _be_holder(terminal, request, priority, settings, pool_flags(args))
            ending = _stand_by(holder, ours, terminal)
        restarts += 1
        if ending.remark:
            notify(f"gpulease: the command {ending.remark}")
        elif ending.stop and ending.stop is not StopReason.CANCELLED:
            notify(f"gpulease: the command was stopped: {ending.stop}.")
        is_unwanted = ending.was_interrupted or ending.stop is StopReason.CANCELLED
        if ending.stop is StopReason.PREEMPTED and not is_unwanted:
            continue
        if is_unwanted or not (retries and (ending.code or ending.stop)):
            return _status(ending)
        retries -= 1
        notify("gpulease: trying again.")


def _arguments(words: Sequence[str]) -> Sequence[str]:
    line = line_of(words)
    if len(words) > 1 and line.partition(" ")[0] == words[0] and "=" not in words[0]:  # It needs no shell.
        return words
    if "tee" in line:
        from gpulease._jobs.plan.grammar import ending_of_text

        line += ending_of_text(line)
    return [find_shell(), "-c", line]


def _be_holder(
    terminal: Terminal, request: Request, priority: int, settings: Settings, pool: Mapping[str, Any]
) -> NoReturn:
    """Run the holder in this fork. Only it opens the driver, because NVML does not survive a fork."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        tree.die_with_parent(signal.SIGTERM)
        gc.disable()  # Imports make no garbage, and a collection would copy the pages of the fork.
        from gpulease._host.holder import hold

        gc.freeze()
        gc.enable()
        if os.getppid() == terminal.owner:
            hold(terminal, request, priority, settings, pool)
    except (GPULeaseError, OSError) as error:
        terminal.tell(error)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _stand_by(holder: int, channel: socket.socket, terminal: Terminal) -> Ending:
    """Print the holder's messages until the try ends. Once the command starts, pass signals on to it."""
    began = time.monotonic()
    command = 0  # Its process, while that lives
    has_waited = was_interrupted = False
    heeded = {signal.SIGCHLD}  # It comes with each message.
    with ExitStack() as stack:
        _block(heeded, stack)
        while True:
            try:
                message = pickle.loads(channel.recv(_LONGEST_MESSAGE, socket.MSG_DONTWAIT))
            except (BlockingIOError, ConnectionResetError):
                if os.waitid(os.P_PID, holder, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    select.select([channel], [], [])  # Its last message, or the end of the keeper and the command
                    continue
                heard = signal.sigwaitinfo(heeded)
                was_interrupted |= heard.si_signo == signal.SIGINT
                if heard.si_signo in STOPPING:
                    os.kill(holder, signal.SIGTERM)
                elif heard.si_signo in PASSED_ON and heard.si_pid and command:  # The terminal's reach it anyway.
                    tree.send([command], heard.si_signo)
                continue
            except EOFError:
                code = os.waitstatus_to_exitcode(os.waitpid(holder, 0)[1])
                return LOST if len(heeded) > 1 else Ending(code, StopReason.CANCELLED)
            match message:
                case Notice(text, is_waiting):
                    has_waited |= is_waiting
                    notify(f"gpulease: {text}")
                case Starting(command, gpus):
                    if has_waited:
                        waited = format_duration(time.monotonic() - began)
                        notify(f"gpulease: got GPU {','.join(map(str, gpus))} after {waited}.")
                    heeded |= {*PASSED_ON, *STOPPING} - terminal.ignored
                    _block(heeded, stack)
                    with suppress(OSError):
                        channel.send(b"!")
                case Ending():
                    if not message.has_leftovers:
                        os.waitpid(holder, 0)  # Its locks go with it.
                    was_interrupted |= signal.SIGINT in signal.sigpending()
                    return message._replace(was_interrupted=was_interrupted)
                case Exception():
                    raise message
                case None:
                    command = 0


def _block(numbers: set[signal.Signals], stack: ExitStack) -> None:
    """Keep these signals for `sigwaitinfo` until `stack` closes. Their handlers show an outer keeper whom to tell."""
    for number in numbers:
        stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
    stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, numbers))


def _status(ending: Ending) -> int:
    if ending.stop is StopReason.TIMEOUT:
        return _TIMED_OUT
    if ending.code == -signal.SIGINT and ending.was_interrupted:  # Only so does a shell leave its loop.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    if ending.stop and not ending.code:  # It is unfinished, however tidily it left.
        return _BY_SIGNAL + signal.SIGTERM
    return _BY_SIGNAL - ending.code if ending.code < 0 else ending.code
