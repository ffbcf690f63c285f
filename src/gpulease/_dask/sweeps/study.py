"""Your process's side of `gpulease.optuna.optimize`.

Each task that has its lease gets a thread, in which Optuna's own `optimize` runs one trial. So samplers, pruners,
storages and callbacks all work as they do there.
"""

from __future__ import annotations

import functools
import itertools
import math
import pickle
import queue
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import optuna
from distributed import Client, Future, Queue

from gpulease._dask.private.submissions import part_of
from gpulease._dask.sweeps.setup import KILLED, as_task, client_for, freeze, take_dask_options
from gpulease._dask.sweeps.task_side import Ask, Kind, TrialCaller, present_study
from gpulease._dask.tasks.task import name_of
from gpulease._model.errors import InputError, TransferError
from gpulease._model.text import parse_count

_MOST_WAITING = 32  # Tasks that have no trial yet
_NOT_OFFERED = {
    "n_jobs": "as many trials run at once as there are GPUs for",
    "gc_after_trial": "trials run in other processes, and fresh=True gives each a new one",
    "show_progress_bar": "Optuna's log has a line for each trial",
}


def optimize(
    study: optuna.Study,
    objective: Callable[..., Any],
    n_trials: int | None = None,
    client: Client | None = None,
    simulate: int | str | None = None,
    *,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[..., None]] | None = None,
    **options: Any,
) -> None:
    """Run `n_trials` of the study, as many at once as there are GPUs for. With None, until `study.stop()`.

    `client`, `simulate` and the options are those of `gpulease.map`, so `timeout` is for each trial. `catch` and
    `callbacks` are those of `study.optimize`. A trial that is killed is told as failed, and the study goes on.
    """
    if not isinstance(study, optuna.Study):
        raise InputError(f"optimize takes a study first, not {study!r}.")
    if own := options.keys() & _NOT_OFFERED:
        raise InputError(f"Leave out {min(own)}: {_NOT_OFFERED[min(own)]}.")
    count = math.inf if n_trials is None else parse_count(n_trials, "n_trials")
    for_dask = take_dask_options(options)
    leased = as_task("optimize", objective, options)
    caught = (*KILLED, *(catch if isinstance(catch, Iterable) else [catch]))
    one_trial = functools.partial(study.optimize, n_trials=1, catch=caught, callbacks=list(callbacks or ()))
    if count:
        with client_for("optimize", client, simulate) as client:
            vars(study)["__reduce_ex__"] = lambda _: (present_study, ())  # An objective that names it must get no copy.
            try:
                frozen, submission = freeze(client, leased)
            finally:
                del vars(study)["__reduce_ex__"]

            def submit(number: int, caller: TrialCaller) -> Future[Any]:
                with part_of(submission, number):
                    return client.submit(frozen, caller, key=caller.key, **for_dask)

            _Search(study, one_trial, client).run(submit, name_of(objective), count)


@dataclass
class _Task:
    future: Future[Any]
    inbox: queue.SimpleQueue[Ask | None] = field(default_factory=queue.SimpleQueue)  # None once it has ended
    thread: threading.Thread | None = None
    is_told: bool = False


class _Search:
    """One call of `optimize`. A trial is asked for only once its task has a GPU, so the sampler knows all it can."""

    def __init__(self, study: optuna.Study, one_trial: Callable[..., None], client: Client) -> None:
        self._study = study
        self._one_trial = one_trial
        self._client = client
        self._requests = Queue(client=client)
        self._tasks: dict[str, _Task] = {}
        self._news: queue.SimpleQueue[Ask | None] = queue.SimpleQueue()  # None: something has ended.
        self._turn = threading.Lock()  # A thread lets go of it only while it waits for its task.
        self._errors: list[BaseException] = []
        self._is_stopped = False
        self._grid_points: set[int | None] = set()  # Of its trials

    def run(self, submit: Callable[[int, TrialCaller], Future[Any]], name: str, count: float) -> None:
        numbers = itertools.takewhile(lambda number: number < count, itertools.count())
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        try:
            while not self._errors:
                waiting = [key for key, task in self._tasks.items() if not task.thread]
                for key in waiting if self._is_stopped else ():
                    self._tasks.pop(key).future.cancel()
                for number in itertools.islice(numbers, 0 if self._is_stopped else _MOST_WAITING - len(waiting)):
                    key = f"{name}-{uuid.uuid4().hex}"
                    self._tasks[key] = task = _Task(submit(number, TrialCaller(key, self._requests.name)))
                    task.future.add_done_callback(functools.partial(self._note_end, task))
                if not self._tasks:
                    return
                if ask := self._news.get():
                    self._pass_on(ask)
                self._clear_ended()
            raise self._errors[0]
        finally:
            self._end_all(listener)

    def _listen(self) -> None:
        """Pass the tasks' requests on. It waits with no timeout, at which Dask's scheduler would log an error."""
        try:
            while data := self._requests.get():
                self._news.put(pickle.loads(data))
        except BaseException as error:
            self._errors.append(error)
            self._news.put(None)

    def _note_end(self, task: _Task, _: object) -> None:
        task.inbox.put(None)
        self._news.put(None)

    def _pass_on(self, ask: Ask) -> None:
        if task := self._tasks.get(ask.key):
            task.inbox.put(ask)
            if not task.thread:
                task.thread = threading.Thread(target=self._run_trial, args=[task], daemon=True)
                task.thread.start()

    def _clear_ended(self) -> None:
        for key, task in list(self._tasks.items()):
            if not task.thread and task.future.status in ("error", "cancelled"):
                task.future.result()  # It failed before it had a trial, so all would.
            elif task.is_told:
                del self._tasks[key]
                if not task.future.done():  # The study had stopped just before its turn.
                    task.future.cancel()

    def _end_all(self, listener: threading.Thread) -> None:
        self._is_stopped = True
        if self._client.status == "running":
            self._client.cancel([task.future for task in self._tasks.values()])
            self._requests.put(b"")
            listener.join()
            self._requests.close()
        for task in self._tasks.values():
            task.inbox.put(None)
            if task.thread:
                task.thread.join()

    def _run_trial(self, task: _Task) -> None:
        with self._turn:
            try:
                self._is_stopped |= self._has_begun_whole_grid()
                if not (self._is_stopped or self._errors):
                    self._one_trial(functools.partial(self._serve, task))
                    self._is_stopped |= self._study._stop_flag
            except BaseException as error:
                self._errors.append(error)
        task.is_told = True
        self._news.put(None)

    def _has_begun_whole_grid(self) -> bool:
        """A grid's sampler would go on to repeat the points that are still running."""
        sampler = self._study.sampler
        if not (isinstance(sampler, optuna.samplers.GridSampler) and self._grid_points):
            return False
        return self._grid_points.issuperset(sampler._get_unvisited_grid_ids(self._study))

    def _serve(self, task: _Task, trial: optuna.Trial) -> Any:
        """Answer a task until it ends. One that runs again, as after a pre-emption, goes on with the same trial."""
        replies: dict[str, Queue] = {}  # One for each try
        self._grid_points.add(self._study._storage.get_trial_system_attrs(trial._trial_id).get("grid_id"))
        try:
            while ask := self._next_ask(task):
                if ask.replies not in replies:
                    replies[ask.replies] = Queue(ask.replies, self._client)
                replies[ask.replies].put(_answer(trial, ask))
        finally:
            for each in replies.values():
                each.close()
        if task.future.status not in ("finished", "error"):
            raise CancelledError("The trial was cancelled.")
        return task.future.result()

    def _next_ask(self, task: _Task) -> Ask | None:
        self._is_stopped |= self._study._stop_flag  # The next trial's start clears it.
        self._turn.release()
        try:
            return task.inbox.get()
        finally:
            self._turn.acquire()


def _answer(trial: optuna.Trial, ask: Ask) -> bytes:
    try:
        value: Any = functools.reduce(getattr, ask.path, trial)
        if ask.call:
            value = value(*ask.call[0], **ask.call[1])
        stays = callable(value) or isinstance(value, optuna.Trial | optuna.Study | optuna.storages.BaseStorage)
        answer = (Kind.REMOTE, None) if stays and not ask.call else (Kind.VALUE, value)
    except Exception as error:
        answer = Kind.ERROR, error
    try:
        return cloudpickle.dumps(answer)  # type: ignore[no-any-return]
    except Exception as error:
        problem = TransferError(f"trial.{'.'.join(ask.path)} cannot be sent to the task: {error!r}.")
        return pickle.dumps((Kind.ERROR, problem))
