"""One call of `map` or `imap`: checking its arguments, setting it up, and clearing up however it ends."""

import functools
import gc
import itertools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from gpulease._dask.maps.cluster import ClusterStage, Dispatch, pack_arguments
from gpulease._dask.maps.identity import Identity
from gpulease._dask.maps.in_place import InlineStage
from gpulease._dask.maps.progress import ProgressBar
from gpulease._dask.maps.stage import Item, Stage
from gpulease._dask.maps.store import ResultStore
from gpulease._dask.maps.stream import Stream
from gpulease._dask.private.finder import Finder
from gpulease._dask.private.submissions import holds_futures, with_values_of_futures
from gpulease._dask.sweeps.setup import as_task, client_for, current_client, freeze, take_dask_options
from gpulease._dask.tasks import inline
from gpulease._dask.tasks.command import command
from gpulease._dask.tasks.resident import Resident
from gpulease._dask.tasks.task import Task, name_of
from gpulease._host.child.batch import Calling
from gpulease._host.child.state.capture import prepare_all_that_it_uses
from gpulease._model.errors import InputError
from gpulease._model.options import OPTIONS, merge_requests, parse_request
from gpulease._model.text import parse_count

_unclosed: set[ExitStack] = set()  # Held here, so that no collection of garbage finalises their parts
_collecting_in: set[int] = set()  # The thread in which one is going on


class Plan:
    """A map whose arguments have been checked. Nothing starts before the first result is asked for."""

    def __init__(
        self, caller: str, function: Any, iterables: Sequence[Iterable[Any]], options: dict[str, Any], *, ordered: bool
    ) -> None:
        if not iterables:
            raise InputError(f"{caller} takes a function and its items, as in {caller}(train, [0.1, 0.01]).")
        self._caller = caller
        self._is_ordered = ordered
        self._inline = inline.active()
        self._client = options.pop("client", None) or current_client()
        self._simulate = options.pop("simulate", None)
        self._shows_progress = options.pop("progress", True)
        self._folder = _parse_folder(options.pop("resume", None))
        survives_errors = _parse_errors(options.pop("errors", "raise"))
        size = options.pop("batch_size", None)
        self._batch_size = 1 if size is None else parse_count(size, "batch_size", least=1)
        prepare = options.pop("prepare", None)
        self._for_dask = take_dask_options(options)
        self._calling = Calling(
            name_of(function), survives_errors, size is not None, prepare is not None, notes_reads=bool(self._folder)
        )
        self._is_commands = function is command
        self._bound: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self._function = self._leased(function, options)
        self._prepare = None if prepare is None else _as_preparation(prepare, self._function)
        self._total = min((len(each) for each in iterables if isinstance(each, Sized)), default=None)
        self._rows = zip(*iterables, strict=False)

    def _leased(self, function: Any, options: dict[str, Any]) -> Callable[..., Any]:
        if "ordered" in options:
            raise InputError("gpulease.map returns a list in order. For ordered=False, use gpulease.imap.")
        if self._is_commands:
            if self._calling.takes_lists or self._calling.takes_prepared:
                raise InputError("batch_size and prepare are for functions. Make the commands beforehand.")
            command("true", **options)  # Bad options are no item's failure.
            return functools.partial(command, **options)
        if unknown := sorted(options.keys() - OPTIONS.keys()):
            try:
                parse_request(options, also=("errors", "resume", "batch_size", "prepare", "progress", "simulate"))
            except InputError as error:
                raise InputError(f"{error} To pass it on, map functools.partial(function, {unknown[0]}=...).") from None
        if isinstance(function, functools.partial) and holds_futures((function.args, function.keywords)):
            self._bound = function.args, function.keywords  # Dask must see those.
            function = function.func
        return as_task(self._caller, function, options)

    def as_list(self) -> list[Any]:
        try:
            results = dict(self.results(is_list=True))
        except RuntimeError as error:
            if isinstance(error.__cause__, StopIteration) and not hasattr(error, "item_index"):
                raise error.__cause__ from error.__cause__.__cause__  # A call's, which no generator lets through
            raise
        return [results[index] for index in range(len(results))]

    def results(self, *, is_list: bool = False) -> Generator[Any, None, None]:
        """Yield the results if it is ordered, and else each with its index."""
        first = next(self._rows, None)
        if first is None:
            return
        stack = ExitStack()
        _unclosed.add(stack)
        gc.callbacks.append(_note_collection)  # Only meanwhile, because an interrupt that lands in it is lost
        stack.callback(gc.callbacks.remove, _note_collection)
        try:
            stream = self._open(stack, first, is_list)
            if self._is_ordered:
                yield from (value for _, value in stream)
            else:
                yield from stream
            stream.bar.finish()
        finally:
            if threading.get_ident() in _collecting_in:  # This thread may hold any lock, or be the client's own.
                threading.Thread(target=_close, args=[stack]).start()
            else:
                _close(stack)

    def _open(self, stack: ExitStack, first: tuple[Any, ...], is_list: bool) -> Stream:
        store = stack.enter_context(closing(ResultStore(self._folder, self._identity()))) if self._folder else None
        news: queue.SimpleQueue[None] = queue.SimpleQueue()
        functions = [(self._calling, self._function)]
        if self._prepare:
            calling = self._calling._replace(
                name=name_of(self._prepare), takes_lists=False, takes_prepared=False, is_preparation=True
            )
            functions.append((calling, self._prepare))
        if self._inline:
            stages = [self._inline_stage(self._inline, *each) for each in functions]
        else:
            if not self._client:
                prepare_all_that_it_uses((self._function, self._prepare))
            client = stack.enter_context(client_for(self._caller, self._client, self._simulate))
            stages = []
            for calling, function in functions:
                dispatch = Dispatch(client, function, None, self._for_dask, news)
                if not self._is_commands:
                    dispatch.function, dispatch.submission = freeze(client, function, (self._bound, first))
                if not calling.is_preparation:
                    dispatch.bound = self._packed_bound()
                    dispatch.keeps_all_results = is_list
                stages.append(stack.enter_context(closing(ClusterStage(calling, dispatch))))
            for stage in stages:
                stack.callback(stage.drop_from, 0)  # Before either waits for its calls to be gone
        shows_progress = self._shows_progress and not self._inline  # A debugger needs the terminal.
        bar = stack.enter_context(ProgressBar(self._calling.name, self._total, shown=shows_progress))
        rows = itertools.chain([first], self._rows)
        preparation = stages[1] if self._prepare else None
        return Stream(rows, stages[0], preparation, store, bar, news, self._batch_size, self._is_ordered, is_list)

    def _packed_bound(self) -> Item | None:
        if not self._bound:
            return None
        item = Item(0, self._bound)
        pack_arguments(item, "An argument of the partial")
        return item

    def _inline_stage(self, block: inline.Inline, calling: Calling, function: Callable[..., Any]) -> Stage:
        if self._is_commands:
            function = functools.partial(_run_command, function)
        elif self._bound and not calling.is_preparation:
            args, keywords = with_values_of_futures(self._bound)
            function = functools.partial(function, *args, **keywords)
        return InlineStage(calling, block, function, self._for_dask.get("retries", 0))

    def _identity(self) -> Identity:
        subjects: dict[str, object] = {"batch_size": self._calling.takes_lists, "prepare": self._prepare}
        if self._is_commands:
            options = self._function.keywords  # type: ignore[attr-defined]
            folder = os.path.abspath(options.get("cwd") or ".")
            return Identity(self._calling.name, "command", subjects | {"env": options.get("env"), "cwd": folder})
        subjects["env"] = [each._request.env for each in Finder().find(self._function)]
        return Identity(self._calling.name, (self._function, self._bound), subjects)


def _run_command(make: Callable[..., Any], /, *arguments: Any) -> Any:
    return make(*arguments)()


def _parse_errors(errors: object) -> bool:
    if errors not in ("raise", "return"):
        raise InputError(f"errors={errors!r} must be 'raise' or 'return'.")
    return errors == "return"


def _parse_folder(folder: object) -> Path | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"resume={folder!r} must name a folder for the results, as in resume='results'.")
    return Path(folder).expanduser().absolute()


def _as_preparation(prepare: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return it as a task without a GPU. In a process of its own, its crash or hang costs only its item."""
    own = prepare.func if isinstance(prepare, functools.partial) else prepare
    if isinstance(own, Task | Resident):
        if own._request.gpu_count:
            raise InputError(f"prepare runs on a CPU, but {name_of(own)} asks for a GPU. Give it gpus=0.")
        return as_task("prepare", prepare, {})
    request = functools.reduce(merge_requests, (each._request for each in Finder().find(function)))
    env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"), **dict(request.env)}  # One runs on each core.
    options = {"gpus": 0, "host": request.host or None, "timeout": request.timeout_ms / 1000 or None, "env": env}
    return as_task("prepare", prepare, options)


def _close(stack: ExitStack) -> None:
    try:
        stack.close()
    finally:
        _unclosed.discard(stack)


def _note_collection(phase: str, _: object) -> None:
    _collecting_in.clear()
    if phase == "start":
        _collecting_in.add(threading.get_ident())


def _close_all() -> None:
    for stack in list(_unclosed):
        _close(stack)


# `atexit` is too late: by then Python has shut down the pools of threads that Dask needs.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
