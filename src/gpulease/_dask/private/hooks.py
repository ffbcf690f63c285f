"""The private parts that this folder relies on. Each process checks for them before it imports any."""

import inspect
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pkgutil import resolve_name

import dask.config
from tornado.iostream import SSLIOStream

from gpulease._model.errors import ClusterError
from gpulease._model.settings import SETTINGS

HOOKS = {
    "dask._expr": "Expr HLGExpr",
    "dask._expr:HLGExpr": "_parameters",
    "dask._task_spec": "Alias DataNode GraphNode NestedContainer Task",
    "dask.blockwise": "Blockwise optimize_blockwise",
    "distributed:Client": "_close _ensure_connected _event_handlers _gather _graph_to_futures _instances "
    "_periodic_callbacks _refcount_lock _scatter _scheduler_identity _send_to_scheduler _start scheduler_comm",
    "distributed:Future": "_result",
    "distributed:Nanny": "_on_worker_exit_sync instantiate",
    "distributed:Scheduler": "_apply_annotations _broker _check_unrunnable_task_timeouts _reschedule "
    "client_comms client_send http_application stimulus_cancel stream_comms stream_handlers transitions worker_send",
    "distributed:SpecCluster": "_close _correct_state _correct_state_internal _start _update_worker_status",
    "distributed:Worker": "_async_instructions _finish_async_instruction batched_stream handle_stimulus "
    "scheduler_delay stream_handlers",
    "distributed.batched:BatchedSend": "batch_count message_count next_deadline recent_message_log",
    "distributed:as_completed": "_deadline",
    "distributed.broker:Broker": "_topics",
    "distributed.client": "_wait futures_of tokenize",
    "distributed.diagnostics.nvml": "device_get_count",
    "distributed.protocol.core": "pickle",
    "distributed.protocol.serialize": "dask_serialize families pickle_dumps pickle_loads",
    "distributed.scheduler": "_materialize_graph",
    "distributed.scheduler:WorkerState": "add_to_long_running",
    "distributed.spans:Span": "_cumulative_worker_metrics _metadata",
    "distributed.stealing:WorkStealing": "unknown_durations",
    "distributed.utils": "SyncMethodMixin _forkserver_preload_set",
    "distributed.worker": "_worker_cvar to_serialize",
    "distributed.worker_state_machine": "Execute ExecuteFailureEvent ExecuteSuccessEvent RescheduleEvent UnpauseEvent",
    "distributed.worker_state_machine:TaskCounter": "_cumulative_elapsed",
    "distributed.worker_state_machine:WorkerState": "_TRANSITIONS_TABLE _acquire_resources _ensure_computing "
    "_resource_restrictions_satisfied long_running",
}


@cache
def prepare_dask() -> None:
    require(HOOKS, "dask", "distributed")
    dask.config.update_defaults({"gpulease": {name: each.default for name, each in SETTINGS.items()}})
    forget_errors_of_closed_streams()


def require(hooks: Mapping[str, str], *packages: str) -> None:
    for owner, names in hooks.items():
        if missing := [name for name in names.split() if not _exists(owner, name)]:
            installed = " and ".join(f"{package} {metadata.version(package)}" for package in packages)
            wanted = (each.partition(";")[0] for each in metadata.requires("gpulease") or ())
            ranges = (f"'{each}'" for each in wanted if each.partition("<")[0] in packages)
            raise ClusterError(
                f"gpulease cannot work with {installed}: it needs {owner.replace(':', '.')}.{missing[0]}. "
                f"Install versions that it supports: pip install {' '.join(ranges)}"
            )


def _exists(owner: str, name: str) -> bool:
    try:
        found = resolve_name(owner) if ":" in owner else import_module(owner)
    except (ImportError, AttributeError):
        return False
    # An instance's attribute shows among the names that its constructors use.
    constructors = (inspect.unwrap(base.__init__) for base in getattr(found, "__mro__", ())[:-1])
    functions = filter(inspect.isfunction, constructors)
    return hasattr(found, name) or any(name in each.__code__.co_names for each in functions)


@cache
def forget_errors_of_closed_streams() -> None:
    """Keep one broken TLS connection from breaking all others of its thread, such as all of a scheduler's workers.

    With a recent OpenSSL, as conda's, Python leaves a broken pipe in the thread's queue of errors, and reports it again
    for each healthy connection that has nothing to read (CPython's gh-148594).
    """
    close = SSLIOStream.close_fd
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def close_and_forget(stream: SSLIOStream) -> None:
        with suppress(ssl.SSLError):
            context.set_ciphers("none")  # Python has no call to empty that queue, but this refusal does so.
        close(stream)

    SSLIOStream.close_fd = close_and_forget  # type: ignore[method-assign,assignment]
