"""`inline`: running tasks in the caller's own process, for tests and debuggers."""

import functools
import itertools
import os
import socket
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any

from gpulease._dask.private.patches import Patches
from gpulease._host.child import current
from gpulease._host.child.state.reads import Files, Reads
from gpulease._host.child.state.residents import LOAD_NOTE
from gpulease._model.errors import NoLeaseError
from gpulease._model.gpu import GPU
from gpulease._model.lease import Lease
from gpulease._model.options import merge_requests
from gpulease._model.request import WHOLE, Request

_OF_CLIENTS = "gpulease._dask.client.in_place"

_blocks: list["Inline"] = []
_reads_of_this_process = functools.cache(Reads)


def active() -> "Inline | None":
    return _blocks[-1] if _blocks else None


@contextmanager
def inline() -> Iterator[None]:
    """Run tasks, residents, `map` and `imap` in this process during the block, one call at a time.

    Nothing is pickled, so mocks, warnings and `breakpoint()` work. Each call has a lease on simulated GPUs, and no
    timeout or limit. Residents are loaded anew in each block, and closed at its end.
    """
    with Patches() as patches:
        block = Inline(patches)
        if not _blocks:
            patches.on_import("distributed", lambda _: import_module(_OF_CLIENTS).submit_in_place(patches))
        _blocks.append(block)
        try:
            yield
        finally:
            _blocks.remove(block)


def is_from_loading(error: BaseException) -> bool:
    return any(note.startswith(LOAD_NOTE) for note in getattr(error, "__notes__", ()))


class Inline:
    """One block of `inline`, with its models and its simulated leases."""

    def __init__(self, at_end: ExitStack) -> None:
        self._at_end = at_end
        self._models: dict[Hashable, object] = {}
        self.loaded: Files = {}  # What constructors have read, if that is being noted
        self._reads: Reads | None = None
        self._lease_ids = itertools.count(1)
        self._turn = threading.RLock()
        self._outsiders: set[threading.Thread] | None = None  # While a call runs, the threads that are no part of it

    def reads(self) -> Reads:
        """Begin to note which files are read, for `resume`."""
        self._reads = _reads_of_this_process()
        return self._reads

    def model(self, key: Hashable, name: str, build: Callable[[], object]) -> object:
        if key not in self._models:
            try:
                with self._reads.isolated(self.loaded) if self._reads else nullcontext():
                    self._models[key] = instance = build()
            except Exception as error:
                error.add_note(f"{LOAD_NOTE} {name}.")
                raise
            if callable(getattr(type(instance), "close", None)):
                self._at_end.callback(instance.close)  # type: ignore[attr-defined]
        return self._models[key]

    def call_directly(self, name: str, request: Request, call: Callable[[], Any]) -> Any:
        """Call a task or resident. From another task it runs on that one's lease, as on a cluster."""
        if not self._is_in_call():
            with self._leased(request):
                return call()
        lease = current.shown[-1]
        if len(lease.gpus if lease else ()) < _gpu_count(request):
            raise NoLeaseError(
                f"{name} asks for {request.describe()}, but was called from a task whose lease does not cover that. "
                "Give the calling task at least the same options."
            )
        return call()

    def run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        retries: int = 0,
        shows_lease: bool = True,
        finish: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Run what a cluster would run as one task, under a lease of its own."""
        requests = [each._request for each in _finder().find(function)] or [Request(gpus=1)]

        def attempt(restarts: int) -> Any:
            with self._leased(functools.reduce(merge_requests, requests), restarts, is_shown=shows_lease):
                result = function(*args, **kwargs)
                if isinstance(result, types.CoroutineType):
                    result = _run_coroutine(result)
                return finish(result) if finish else result

        for restarts in range(retries):
            with suppress(Exception):
                return attempt(restarts)
        return attempt(retries)

    def _is_in_call(self) -> bool:
        """Return True in the thread of a call, and in those that have started during it."""
        outsiders = self._outsiders
        return outsiders is not None and threading.current_thread() not in outsiders

    @contextmanager
    def _leased(self, request: Request, restarts: int = 0, *, is_shown: bool = True) -> Iterator[None]:
        host = socket.gethostname()
        gpus = tuple(GPU(n, f"SIM-inline-{n}", "Inline", None, host, "simulated") for n in range(_gpu_count(request)))
        share = request.gpu_memory if request.is_share else 0
        lease = Lease(next(self._lease_ids), gpus, request.fraction / WHOLE or 1.0, share or None, restarts=restarts)
        with Patches() as stack:
            if not self._is_in_call():
                stack.enter_context(self._turn)
                stack.callback(setattr, self, "_outsiders", None)
                self._outsiders = set(threading.enumerate()) - {threading.current_thread()}
            stack.update(os.environ, dict(request.env))
            current.shown.append(lease if is_shown else None)
            stack.callback(current.shown.pop)
            yield


def _gpu_count(request: Request) -> int:
    return 1 if request.takes_fewer else request.gpu_count


def _finder() -> Any:
    return import_module("gpulease._dask.private.finder").Finder()  # Late, because it imports Dask


def _run_coroutine(coroutine: Any) -> Any:
    """Run it in another thread, because this one may have an event loop at work."""
    with import_module("concurrent.futures").ThreadPoolExecutor(1) as pool:
        return pool.submit(import_module("asyncio").run, coroutine).result()
