"""Taking note, in the caller, of all that the calls of one submission start from."""

import itertools
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple

from gpulease._host.child.current import lease_if_any
from gpulease._host.child.forwarding import Logging, present_logging
from gpulease._host.child.pickling import CACHED
from gpulease._host.child.preload import may_be_read_at_import
from gpulease._host.child.sources import Imports
from gpulease._host.child.state import randomness
from gpulease._host.child.state.baseline import Baselines, may_import
from gpulease._host.child.state.bundles import Bundle, changed_data
from gpulease._host.child.state.packing import digest
from gpulease._host.child.state.randomness import Seeds, draw_seeds, present_seeds
from gpulease._host.child.state.reach import Reach
from gpulease._host.child.state.reads import files_named
from gpulease._host.child.state.summary import SLOW_TO_READ, search
from gpulease._host.child.state.surroundings import Environ, Surroundings, changed_variables, present_surroundings
from gpulease._host.child.state.variables import Key, forget_unused, identity, is_constant, is_empty, user_modules
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.messages import Submission
from gpulease._model.text import format_size

_ALL_DATA = ("", "")
_PROCESS = os.urandom(8).hex()

_baselines = Baselines()
_imports = Imports()
_serials = itertools.count()
_lock = threading.RLock()
_prepared: set[str] = set()
_load_seeds = cache(present_seeds)  # A plain program fills a cache once, so no submission may give it other seeds.


class CallerState(NamedTuple):
    """The part of a submission that is mostly the same as in the one before."""

    surroundings: Surroundings = Surroundings()
    logging: Logging | None = None
    modules: frozenset[str] = frozenset()  # The user's own that the caller has imported
    bundles: tuple[Bundle, ...] = ()
    marks: Mapping[Key, object] = {}  # For each variable that the code names, what changes when it does
    load_seeds: Seeds = Seeds(0, 0, 0)
    recursion_limit: int = 1000
    umask: int | None = None


def capture(code: Iterable[object], inherited: Environ | None) -> Submission:
    """Capture the state for calls of these functions, classes, tasks and residents. Their generators move on."""
    with _lock:
        forget_unused()
        reach = Reach(code)
        surroundings = present_surroundings(inherited)
        _warn_if_slow(reach)
        bundles = changed_data(reach, _baselines.of(reach.modules, surroundings))
        marks = _marks(reach)
        if reach.may_use_any_data:  # Then so may a load.
            marks[_ALL_DATA] = digest(repr([bundle.checksums for bundle in bundles]).encode())
        state = CallerState(
            surroundings,
            present_logging(),
            frozenset(user_modules()),
            tuple(bundles),
            marks,
            _load_seeds(),
            sys.getrecursionlimit(),
            present_umask(),
        )
        folders = tuple(dict.fromkeys([*filter(None, surroundings.path), *surroundings.homes.values()]))
        states = randomness.take_states(reach.generators)
        may_preload = not any(map(may_be_read_at_import, surroundings.variables))
        serial = next(_serials)
        token = f"{_PROCESS} {os.getpid()} {serial}".encode()
        return Submission(token, pickle.dumps(state), serial, tuple(draw_seeds()), states, folders, may_preload)


def present_umask() -> int:
    umask = os.umask(0o077)  # The only way to read it. Another thread's file may turn out too private, never too open.
    os.umask(umask)
    return umask


def prepare(function: object) -> None:
    """Begin to find the baseline of a function's or class's module, so that its first submission need not wait."""
    _prepare_modules([str(getattr(function.func if type(function) is partial else function, "__module__", ""))])


def prepare_all_that_it_uses(function: object) -> None:
    """Begin to find the baselines of all modules that a function leads to, as while its cluster starts."""
    _prepare_modules(Reach(search(function).code, search).modules)


def _prepare_modules(modules: Iterable[str]) -> None:
    users = user_modules()
    new = [name for name in modules if name not in _prepared and name in users and may_import(name)]
    if new and not lease_if_any():
        _prepared.update(new)
        threading.Thread(target=_baselines.of, args=(new, present_surroundings()), daemon=True).start()


def capture_for_commands(inherited: Environ | None) -> Submission | None:
    """Capture only the caller's variables, or return None if the workers have them all."""
    variables = changed_variables(inherited)
    return Submission(b"", pickle.dumps(CallerState(Surroundings(variables)))) if variables else None


def token_of_state(leased: object) -> str:
    """Return a token that changes when a call might give another result, because Dask runs equal calls once."""
    reach = Reach([leased])
    if reach.may_use_any_data:  # Then it equals no other call.
        return os.urandom(12).hex()
    files = files_named(reach.values(), of_any_kind=True)
    facts = present_surroundings()[:3], _marks(reach), present_seeds(), _imports.edits(), files
    return digest(repr(facts).encode(), *map(randomness.state_of, reach.generators))


def _marks(reach: Reach) -> dict[Key, object]:
    """Return what stands for each variable that the code names. Two empty ones differ, for each gets its own load."""
    marks: dict[Key, object] = {}
    for key, (variable, summary) in sorted(reach.variables.items()):
        value = variable.get()
        may_be_filled = type(value) is CACHED or (is_empty(value) and not is_constant(value))
        marks[key] = identity(value) if may_be_filled else summary.checksum
    return marks


def _warn_if_slow(reach: Reach) -> None:
    for variable, summary in reach.variables.values():
        if summary.size > SLOW_TO_READ:
            warnings.warn(
                f"Each submission reads the {format_size(summary.size)} of {variable.label}, to see whether you have "
                "changed it. To save that time, submit many calls at once with map, or load it in a gpulease.resident "
                "or behind functools.cache.",
                GPULeaseWarning,
                stacklevel=1,
            )
