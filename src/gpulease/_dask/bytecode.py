"""How a function's code uses the names in it."""

import dis
import functools
import itertools
import types
from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_DESCRIPTIONS = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
_INLINE = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_GETS_A_CLIENT = frozenset({"worker_client", "get_client"})
_RUNS_A_GRAPH = frozenset({"compute", "persist"})
_BUILDS_A_GRAPH = frozenset({"dask", "delayed", "map_blocks", "map_overlap", "map_partitions", "from_sequence"})


class Uses(NamedTuple):
    used: frozenset[str]  # For anything but reading a name or a docstring
    called: frozenset[str]  # By this code itself, as in `name(x)`, `module.name(x)` or `name.options()(x)`
    gets_a_client: bool
    runs_a_graph: bool  # On the cluster, if it runs as an ordinary task


@functools.lru_cache(maxsize=4096)
def uses_in(code: types.CodeType) -> Uses:
    used, called = _own_uses(code)
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    gets_a_client = not _GETS_A_CLIENT.isdisjoint(code.co_names) or (
        "gpulease" in code.co_names and _starts_a_sweep(code)
    )
    for each in reversed(inner):  # A local function may call one that was defined before it.
        used |= uses_in(each).used
        if each.co_name in _INLINE or each.co_name in called:
            called |= uses_in(each).called
    names = used | set(code.co_names)
    has_own_scheduler = any(type(constant) is tuple and "scheduler" in constant for constant in code.co_consts)
    runs_a_graph = bool(names & _RUNS_A_GRAPH and names & _BUILDS_A_GRAPH) and not has_own_scheduler
    return Uses(frozenset(used), frozenset(called), gets_a_client, runs_a_graph)


def _starts_a_sweep(code: types.CodeType) -> bool:
    names = (step.argval for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return any(pair in (("gpulease", "map"), ("gpulease", "optuna")) for pair in itertools.pairwise(names))


def _own_uses(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Opcodes change with each Python, but in all of them a call starts at the same place as what it calls."""
    used: set[str] = set()
    names_at: defaultdict[object, set[str]] = defaultdict(set)
    calls_at: Counter[object] = Counter()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in itertools.pairwise(steps):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname in _CALLS:
            calls_at[start] += 1
        elif "LOAD_" in step.opname and "CONST" not in step.opname and isinstance(step.argval, str | tuple):
            names = {step.argval} if isinstance(step.argval, str) else set(step.argval)
            if "DEREF" not in step.opname and ("CLOSURE" in step.opname or "FAST" in step.opname):
                # A cell that is loaded like this is only handed to an inner function, whose own code tells.
                names_at[start] |= names.difference(code.co_cellvars, code.co_freevars)
                continue
            names_at[start] |= names
            calls_at[start] -= step.argval == "options"
            if not (following.opname == "LOAD_ATTR" and following.argval in _DESCRIPTIONS):
                used |= names
    return used, {name for start, names in names_at.items() if calls_at[start] > 0 for name in names}


def closure_of(function: types.FunctionType) -> dict[str, object]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Empty
            cells[name] = cell.cell_contents
    return cells
