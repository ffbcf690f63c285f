"""Starting each call of a runner from what its caller had at submission, and clearing up after it."""

import gc
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from numbers import Number
from typing import Any

from cachetools import LRUCache

from gpulease._host.child.forwarding import LogMirror
from gpulease._host.child.site.gpulease_imports import when_imported
from gpulease._host.child.state import bundles, randomness, residents
from gpulease._host.child.state.capture import CallerState, present_umask
from gpulease._host.child.state.functions import OWN_OBJECTS, Function
from gpulease._host.child.state.loads import Loads
from gpulease._host.child.state.modules import Filling, LazyWatch, ModuleData, Watch
from gpulease._host.child.state.randomness import Seeds, Streams
from gpulease._host.child.state.reach import Reach, uses_in
from gpulease._host.child.state.summary import SLOW_TO_READ, search
from gpulease._host.child.state.surroundings import FOLDER, ProcessState
from gpulease._host.child.state.variables import Key, Variable
from gpulease._model.messages import Call, Submission
from gpulease._model.text import format_size

_QUICK_CHECK = 0.01  # Seconds
_OUR_FRAMES = 1000  # Room on the stack for the runner, and for a frame of ours in each level of a cached recursion


class Calls:
    """What a runner does around each call, so that a warm process gives the result of a new one.

    After a call it compares checksums, and unpickles anew what has changed. Variables that the code does not name
    are compared only between submissions. What a call has loaded stays: see `_after_load`.
    """

    def __init__(self, folder: str, log_event: Callable[[str, object], None]) -> None:
        self.remarks: dict[str, None] = {}  # For the client of the present task
        self._process = ProcessState(folder)
        self._streams = Streams()
        self._mirror = LogMirror(log_event)
        self._submission = Submission(b"", b"")
        self._state = CallerState()
        self._modules = ModuleData(self._is_named, self._after_import)
        self._functions: LRUCache[bytes, Function] = LRUCache(16)
        self._open: dict[bytes, Function] = {}  # The first is the task's own, and it calls the others.
        self._loads: Loads | None = None  # Until its first function, for a runner of commands needs none
        self._by_naming: tuple[list[Watch], list[Watch]] = ([], [])  # The modules' watches: unnamed, and named
        self._sorted_at = -1  # The version of the modules for which that holds
        self._generators = randomness.LocalGenerators()
        self._searched: object = None  # The watches in which those were found
        self._seeds = Seeds(0, 0, 0)
        self._calls_of_submission = 0
        self._has_loaded = self._has_replaced_load = False
        self._began = 0.0  # When the present call did
        self._files_checked_for = -1
        self._own_umask = present_umask()

    @property
    def is_bound_to_function(self) -> bool:
        """True if a load has changed the surroundings, so that no other function should meet them."""
        return self._is_warm and bool(self._process.kept)

    @property
    def _is_warm(self) -> bool:
        return self._has_loaded or bool(residents.copies or (self._loads and self._loads.caches))

    def enter(self, call: Call) -> bool:
        """Get ready for a task. Return False if this process cannot give it what a new one would."""
        submission = call.submission or Submission(b"", b"")
        state = self._state
        if submission.state != self._submission.state:
            state = pickle.loads(submission.state) if submission.state else CallerState()
        is_new = submission.token != self._submission.token or not submission.token
        if self._loads and not self._suits(self._loads, state, call, is_new=is_new):
            return False
        is_other = state is not self._state
        self._submission = submission
        self._state = state
        if not self._process.enter(state.surroundings):
            folder = state.surroundings.settings[FOLDER]
            self.remarks[f"runs in another folder: {socket.gethostname()} has no {folder}."] = None
        os.umask(self._own_umask if state.umask is None else state.umask)
        if not call.is_command:
            self._enter_function(call, is_new=is_new, is_other=is_other)
        return True

    def _suits(self, loads: Loads, state: CallerState, call: Call, *, is_new: bool) -> bool:
        if not self._process.suits(state.surroundings, is_warm=self._is_warm):
            return False
        if call.is_command or not is_new:
            return True
        self._undo_unnamed_changes()
        if call.submissions[0] > self._files_checked_for:
            if loads.files_have_changed():
                return False
            self._files_checked_for = call.submissions[1]
        return self._modules.suits(state.bundles) and loads.suit(state.marks, is_warm=self._is_warm)

    def _enter_function(self, call: Call, *, is_new: bool, is_other: bool) -> None:
        if not self._loads:
            self._loads = residents.runner.loads = Loads(self._process, self._streams, self._modules.importing)
            self._loads.suit(self._state.marks, is_warm=False)
            residents.runner.function = self.function
            residents.runner.open = self.open_for_life
            when_imported("numpy.random", self._streams.seed_numpy)
            when_imported("torch", self._streams.seed_torch)
        self._loads.seeds = self._state.load_seeds
        self._loads.callers_modules = self._state.modules
        self._mirror.follow(self._state.logging, self._submission.owner)
        self._seeds = Seeds(*self._submission.seeds or (int.from_bytes(os.urandom(7)) for _ in Seeds._fields))
        if is_new:
            self._calls_of_submission = 0
        if is_other or next(iter(self._open), None) != call.function:
            self._close_functions()
        if is_other:
            sys.setrecursionlimit(self._state.recursion_limit + _OUR_FRAMES)
            self._modules.apply(self._state.bundles)
            self._sorted_at = -1

    def function(self, packed: bytes) -> Any:
        """Return the task's function, or one that it calls."""
        if packed not in self._open:
            if packed not in self._functions:
                self._functions[packed] = Function(packed, self._modules)
            function = self._functions[packed]
            function.open()
            self._open[packed] = function
            self._find_generators()
        return self._open[packed].value

    def open_for_life(self, packed: bytes) -> Any:
        function = Function(packed, self._modules)
        function.open()
        return function.value

    def begin(self, index: int) -> None:
        """Start the random streams of the call with this index in its submission."""
        assert self._loads
        self._streams.begin(self._seeds, index)
        if self._submission.generators:
            randomness.unpickled.begin_call(self._submission.generators, index)
        if self._searched != (self._modules.version, len(self._open)):
            self._find_generators()
        self._generators.begin_call(self._submission.serial, index)
        self._loads.reads.clear()
        bundles.used.clear()
        self._began = time.monotonic()

    def end(self, arguments: list[object]) -> None:
        """Undo what the call has changed, but for what it has loaded. Raises if it used what could not travel."""
        assert self._loads
        self._calls_of_submission += 1
        filled = self._fillings()
        if filled or self._loads.missed or residents.runner.has_built:
            self._after_load(self._loads, filled, arguments)
        else:
            self._restore(self._changes())
        self._process.restore()
        if bundles.used:
            raise bundles.used[0]

    def close(self) -> None:
        """Drop what the user's code holds, so that it is finalised."""
        self._close_functions()
        self._functions.clear()
        self._generators.replace([])
        self._by_naming = ([], [])
        self._modules.drop_data()
        if self._loads:
            self._loads.forget()

    # What a call has changed

    def _is_named(self, key: Key) -> bool:
        return key in self._state.marks or key[0] not in self._state.modules

    def _watches(self, *, named: bool) -> list[Watch]:
        if self._sorted_at != self._modules.version:
            self._sorted_at = self._modules.version
            self._by_naming = ([], [])
            for key, watch in self._modules.watches.items():
                self._by_naming[self._is_named(key)].append(watch)
        return self._by_naming[named]

    def _changes(self) -> list[Watch]:
        """Return the watches that have changed. A resident may rely on its changes to modules, so those stay."""
        ended = time.monotonic()
        watches = [each for function in self._open.values() for each in function.watches]
        if not residents.copies:
            watches += self._watches(named=True)
        changed = [each for each in watches if each.has_changed()]
        if time.monotonic() - ended > max(ended - self._began, _QUICK_CHECK):
            self._remark_on_size(watches)
        return changed

    def _remark_on_size(self, watches: list[Watch]) -> None:
        for watch in watches:
            if watch.summary and watch.summary.size > SLOW_TO_READ:
                remark = (
                    f"is slowed by reading the {format_size(watch.summary.size)} of {watch.variable.label} after each "
                    "call, to see whether it has changed. Load it in a gpulease.resident or behind functools.cache."
                )
                self.remarks[remark] = None

    def _undo_unnamed_changes(self) -> None:
        """Undo, between submissions, the changes to what the code did not seem to use."""
        if self._has_replaced_load:
            self._forget_loads()
        if not residents.copies:
            self._restore([each for each in self._watches(named=False) if each.has_changed()], with_remark=False)

    def _restore(self, changed: list[Watch], *, with_remark: bool = True) -> None:
        if not changed:
            return
        of_modules = [each for each in changed if self._modules.watches.get(each.variable.key) is each]
        variables = [each.variable for each in changed if each.variable.label != OWN_OBJECTS]
        if with_remark and (variables or self._calls_of_submission > 1):
            self._remark_on(variables[0] if variables else changed[0].variable)
        if len(of_modules) < len(changed):
            self._close_functions()
        self._modules.restore(each.variable.key for each in of_modules)

    def _remark_on(self, variable: Variable, *, is_kept: bool = False) -> None:
        effect = "they do not reach you, and only some calls see them. Return what you need."
        if not is_kept:
            effect = (
                "they reach neither you nor another call. Return what you need. If it loads or prepares a model "
                "there, every call does that again: use gpulease.resident."
            )
        self.remarks[f"changes {variable.label}. Such changes stay in the task: {effect}"] = None

    def _close_functions(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    # What a call has loaded

    def _fillings(self) -> list[tuple[LazyWatch, Filling]]:
        self._modules.note_new_names()
        watches = list(self._modules.lazy.values())
        for function in self._open.values():
            function.note_new_names()
            watches += function.lazy.values()
        checked = ((each, each.check()) for each in watches)
        return [(each, filling) for each, filling in checked if filling]

    def _after_load(self, loads: Loads, filled: list[tuple[LazyWatch, Filling]], arguments: list[object]) -> None:
        """Keep what the call has put into a cache or into an empty variable, and note the files that it came from.

        If the code that loads has also changed another variable, the load goes too: it is kept whole or not at all.
        """
        caches, loads.missed = loads.missed, []
        has_built, residents.runner.has_built = residents.runner.has_built, False
        reach = Reach(search([*(each.value for each in self._open.values()), *arguments]).code, search)
        loaded = self._keep_fillings(filled, reach, is_constructors=has_built)
        if loaded and not has_built:
            self._process.keep(self._process.changes())
        if not ((loaded and not has_built) or loads.has_unseen_reads):
            loads.reads.clear()
            arguments = []
        if loaded or caches or has_built:
            loads.reads.note_paths([*arguments, *reach.values()])
            loads.add_files(loads.reads.take())
        loads.has_unseen_reads = False
        self._has_loaded |= bool(loaded)
        if loaded or caches:  # Code that was not followed may have its own part in the load.
            self._modules.accept([each.variable.key for each in self._watches(named=False) if each.has_changed()])
        changed = self._changes()
        if changed and not residents.copies and _may_belong_to_loads(changed, reach, loaded, caches):
            self._forget_loads()
        self._restore(changed)

    def _keep_fillings(
        self, filled: list[tuple[LazyWatch, Filling]], reach: Reach, *, is_constructors: bool
    ) -> list[str]:
        """Empty the variables that collect results, and return the names of the others."""
        names = {each.variable.name for each, _ in filled}
        scores = {each.variable.name for each, _ in filled if _is_number(each.variable.get())}
        collected = names & (reach.names - reach.read) if reach.is_whole else set()
        for uses in (uses_in(each.__code__) for each in reach.functions):
            if uses.compares and not uses.assigned.isdisjoint(scores):  # As in `if best is None or score > best`
                collected |= uses.assigned
        kept = []
        for watch, filling in filled:
            is_kept = watch.variable.name not in collected or bool(residents.copies)
            if not is_constructors and (watch.variable.name in collected or filling is not Filling.LOADED):
                self._remark_on(watch.variable, is_kept=is_kept)
            if is_kept:
                kept.append(watch.variable.name)
                self._has_replaced_load |= filling is Filling.REPLACED and not residents.copies
            else:
                watch.empty()
        return kept

    def _forget_loads(self) -> None:
        assert self._loads
        self._loads.forget()
        for function in self._functions.values():
            function.forget_loads()
        for each in self._modules.lazy.values():
            each.empty()
        self._has_loaded = self._has_replaced_load = False
        gc.collect()

    # What is imported or opened during a call

    def _after_import(self) -> None:
        for function in self._open.values():
            function.share()
        self._mirror.follow(self._state.logging, self._submission.owner, anew=True)
        self._find_generators()

    def _find_generators(self) -> None:
        self._searched = self._modules.version, len(self._open)
        watches = list(self._modules.watches.values())
        watches += (each for function in self._open.values() for each in function.watches)
        self._generators.replace(each for watch in watches if watch.summary for each in watch.summary.generators)


def _is_number(value: Any) -> bool:
    return issubclass(type(value), Number) or (type(value).__name__ == "Tensor" and value.ndim == 0)


def _may_belong_to_loads(changed: list[Watch], reach: Reach, loaded: list[str], caches: list[Any]) -> bool:
    """Return True if code that loads names a changed variable, as `size` in `model = load(); size = len(model)`."""
    names = {each.variable.name for each in changed if each.variable.label != OWN_OBJECTS}
    loaders = [each for each in reach.functions if set(loaded) & {*each.__code__.co_names, *each.__code__.co_freevars}]
    of_loaders = Reach([*loaders, *search(caches).code], search)
    return bool(names) and not (reach.is_whole and of_loaders.is_whole and names.isdisjoint(of_loaders.names))
