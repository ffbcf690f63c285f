"""The runner: it keeps one mask for life, and calls the functions that its worker sends."""

import atexit
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from gpulease._host.child import call_checks, forwarding, no_script, pickling, preload, shell, sources, unwinding, wire
from gpulease._host.child.batch import Caller, Dumped
from gpulease._host.child.call_checks import Leftovers, left_processes, wait_for_kernels
from gpulease._host.child.command_runner import evidence_in, outlive_the_command, prepare_process
from gpulease._host.child.current import enter_lease
from gpulease._host.child.failures import describe_error, drop_our_frames, pack_error
from gpulease._host.child.link import Link
from gpulease._host.child.site import gpulease_caps, gpulease_hook
from gpulease._host.child.site.gpulease_imports import when_imported
from gpulease._host.child.state import residents
from gpulease._host.child.state.calls import Calls
from gpulease._model.errors import CommandFailedError
from gpulease._model.lease import RESTARTS_VARIABLE
from gpulease._model.messages import Call, Launch, Limits, Reply


def run(launch: Launch, channel_fd: int, mailbox_fd: int, link: Link) -> NoReturn:
    code = 1
    calls = None
    unwinder = unwinding.Unwinder(link, launch.grace)
    try:
        prepare_process(launch, link, channel_fd, mailbox_fd)
        _prepare_python(launch, link)
        calls = Calls(launch.folder, link.log_event)
        _serve(socket.socket(fileno=channel_fd), socket.socket(fileno=mailbox_fd), link, launch, calls, unwinder)
        code = 0
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
        code = request.code or 0 if isinstance(request.code, int | None) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        unwinder.is_leaving = True
    _leave(calls, unwinder)
    os._exit(code & 0xFF)


def _leave(calls: Calls | None, unwinder: unwinding.Unwinder) -> None:
    """Do what the end of a program does, without taking apart its libraries, which is slow."""
    with suppress(BaseException), unwinder.files_closed_last():
        unwinder.close_residents()
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        if calls:
            calls.close()
    _flush()
    unwinder.exit_by_signal()


def _prepare_python(launch: Launch, link: Link) -> None:
    gc.freeze()  # Or a collection would touch, and so copy, every page that it shares with the template.
    sys.path[:] = launch.path
    sys.argv[:] = [no_script.__file__]
    sys.modules["__main__"].__spec__ = no_script.__spec__
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    link.stacks.serve()
    shell.supervision.on_output = link.record_output
    shell.supervision.left_processes = left_processes
    if launch.on_dask_import:
        when_imported("distributed", lambda _: pickle.loads(launch.on_dask_import)(link))
    pickling.pickle_script_by_value()
    gpulease_hook.install()
    gpulease_caps.install(when_imported)


def _serve(
    channel: socket.socket,
    mailbox: socket.socket,
    link: Link,
    launch: Launch,
    calls: Calls,
    unwinder: unwinding.Unwinder,
) -> None:
    pid = os.getpid()
    leftovers = Leftovers(unwinder.is_handler)
    imports = sources.Imports(ignored=sys.modules)
    peak_reset = None
    following = None
    advice = preload.Advice()
    with suppress(OSError):
        peak_reset = os.open("/proc/self/clear_refs", os.O_WRONLY)
    residents.runner.under_timeout = partial(link.loading, usual=Limits(0, 0, launch.grace, signal.SIGTERM))
    with suppress(EOFError, ConnectionError):
        while True:
            call, arguments = following() if following else wire.receive(channel)
            enter_lease(call.lease)
            os.environ[RESTARTS_VARIABLE] = str(call.restarts)
            if not (imports.suit(*call.submissions) and calls.enter(call)):
                wire.send(channel, Reply(outdated=True, must_retire=True), [])
                return
            if peak_reset is not None:
                os.write(peak_reset, b"5")
            if not call.is_command:
                unwinder.handle(signal.SIGTERM)
                unwinder.handle(call.limits.signal if call.limits else signal.SIGTERM)
            forwarding.forward(call.forwarded, link.log_event)
            link.lease = call.lease_id
            link.label_output(call.label)
            if call.limits:
                link.set_limits(call.limits)
            reply, buffers = _answer(call, arguments, calls, leftovers, link)
            if os.getpid() != pid:
                os._exit(0)  # The task forked, and this copy returned too.
            if unwinder.stopped_by:
                return  # The function has caught its stop, and is unfinished all the same.
            if call.limits:  # A resident has its grace for closing too.
                link.set_limits(call.limits._replace(timeout=0) if residents.copies else None)
            stopped = link.is_stopping()
            printed = link.flush_output()
            for action in link.after_call:
                action()
            may_go_on = not (reply.failure or reply.must_retire or stopped or (printed and link.is_stopping()))
            following = wire.take_call(mailbox) if may_go_on else None
            reply = reply._replace(
                stopped=stopped, printed=printed, continues=bool(following), imports_torch=advice.take()
            )
            wire.send(channel, reply, buffers)
            if stopped:
                return
            del buffers


def _answer(
    call: Call, arguments: list[wire.Buffer], calls: Calls, leftovers: Leftovers, link: Link
) -> tuple[Reply, list[wire.Buffer]]:
    started = time.monotonic()
    cpu_before = _cpu_time()
    if call.is_command:
        previous = signal.signal(signal.SIGTERM, outlive_the_command)
    failure = evidence = reason = ""
    load_failed = False
    residents.runner.seconds = 0
    try:
        buffers, plain = _call(call, arguments, calls, link)
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        drop_our_frames(error)
        load_failed = error is residents.runner.error
        if isinstance(error, CommandFailedError):
            failure = str(error)
            evidence = evidence_in(error)
            reason = error.reason
        else:
            failure = evidence = describe_error(error)
        buffers = pack_error(error, failure)
        plain = False
    residents.runner.error = None
    signal.setitimer(signal.ITIMER_REAL, 0)
    _flush()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if call.is_command:
        signal.signal(signal.SIGTERM, previous)
        peak = shell.supervision.peak_memory
    edited = (f"ran with {path} as it is now, which differs from what was submitted." for path in sources.edited)
    remarks = (*edited, *call_checks.remarks, *calls.remarks)
    sources.edited.clear()
    call_checks.remarks.clear()
    calls.remarks.clear()
    reply = Reply(
        failure=failure,
        reason=reason,
        plain=plain or (call.is_command and not failure),
        out_of_memory=bool(evidence) and shell.is_out_of_memory(evidence),
        must_retire=load_failed
        or leftovers.bar_all()
        or (bool(evidence) and not call.is_command and shell.spoils_process(evidence)),
        personal=leftovers.bar_other_functions() or calls.is_bound_to_function,
        wall_time=time.monotonic() - started,
        load_time=residents.runner.seconds,
        load_failed=load_failed,
        cpu_time=_cpu_time() - cpu_before,
        peak_memory=peak,
        remarks=remarks,
    )
    return reply, buffers


def _call(call: Call, arguments: list[wire.Buffer], calls: Calls, link: Link) -> Dumped:
    if call.is_command:
        return pickling.dump_result(shell.ShellCommand.__call__(*pickling.load_arguments(arguments)[0]))

    def function() -> Any:
        try:
            return calls.function(call.function)
        except Exception as error:
            pickling.fail_to_unpickle(repr(error))

    def invoke(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, finish: Any = None) -> Dumped:
        calls.begin(call.call_index + index)
        try:
            result = _call_to_the_end(function(), *args, **kwargs)
            if finish:
                result = finish(result)
            if call.has_real_gpus:
                wait_for_kernels()
            dumped = pickling.dump_result(result)
        except Exception:
            calls.end([*args, *kwargs.values()])
            raise
        calls.end([*args, *kwargs.values()])
        return dumped

    function()  # Before its arguments, so that its modules are imported together
    args, kwargs = pickling.load_arguments(arguments)
    arguments.clear()
    if args and issubclass(type(args[0]), Caller):
        return args[0].call(invoke, link, *args[1:])  # type: ignore[no-any-return]
    return invoke(args, kwargs, 0)


def _call_to_the_end(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    if "optuna" in sys.modules:
        with call_checks.watching_studies([*args, *kwargs.values()]):
            result = function(*args, **kwargs)
    else:
        result = function(*args, **kwargs)
    if isinstance(result, types.CoroutineType):
        import asyncio  # Late: most runners never need it.

        return asyncio.run(result)
    return result


def call_each(calls: Iterable[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]]) -> list[Any]:
    return [function(*args, **kwargs) for function, args, kwargs in calls]


def _cpu_time() -> float:
    own = resource.getrusage(resource.RUSAGE_SELF)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
