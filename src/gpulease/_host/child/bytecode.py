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
_ORDERING = frozenset({"<", "<=", ">", ">=", "min", "max"})
_ADDING = frozenset({"append", "appendleft", "extend", "add", "update"})
_RUNS_A_GRAPH = frozenset({"compute", "persist"})
_BUILDS_A_GRAPH = frozenset({"dask", "delayed", "map_blocks", "map_overlap", "map_partitions", "from_sequence"})


class Uses(NamedTuple):
    used: frozenset[str]  # For anything but reading a name or a docstring
    called: frozenset[str]  # By this code itself, as in `name(x)`, `module.name(x)` or `name.options()(x)`
    names: frozenset[str]  # All that it mentions, with its strings that could be names
    read: frozenset[str]  # Those that it uses for more than adding to a collection, as in `name.append(x)`
    imports: frozenset[str]
    assigned: frozenset[str]  # The globals and cells that this code itself rebinds
    compares: bool  # It asks which of two values is the larger.
    starts_a_sweep: bool
    runs_a_graph: bool  # On the cluster, if it runs as an ordinary task


@functools.lru_cache(maxsize=16384)
def uses_in(code: types.CodeType) -> Uses:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    used, called = _own_uses(code, steps)
    words = {each for each in code.co_consts if type(each) is str and each.isidentifier()}
    mentioned, read = {*code.co_names, *code.co_freevars, *words}, words | _read_names(steps)
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    for each in reversed(inner):  # A local function may call one that was defined before it.
        used |= uses_in(each).used
        mentioned |= uses_in(each).names
        read |= uses_in(each).read
        imports |= uses_in(each).imports
        if each.co_name in _INLINE or each.co_name in called:
            called |= uses_in(each).called
    names = used | set(code.co_names)
    has_own_scheduler = any(type(constant) is tuple and "scheduler" in constant for constant in code.co_consts)
    runs_a_graph = bool(names & _RUNS_A_GRAPH and names & _BUILDS_A_GRAPH) and not has_own_scheduler
    return Uses(
        frozenset(used),
        frozenset(called),
        frozenset(mentioned),
        frozenset(read),
        frozenset(imports),
        frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")),
        any(step.opname in ("COMPARE_OP", "LOAD_GLOBAL") and step.argval in _ORDERING for step in steps),
        _starts_a_sweep(steps),
        runs_a_graph,
    )


def _starts_a_sweep(steps: list[dis.Instruction]) -> bool:
    names = (step.argval for step in steps)
    return any(pair in (("gpulease", "map"), ("gpulease", "optuna")) for pair in itertools.pairwise(names))


def _read_names(steps: list[dis.Instruction]) -> set[str]:
    """In every Python, `name[key] = x` starts at the same place in the source as its name."""
    stores = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    read = set()
    for step, following in itertools.pairwise(steps):
        is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_added_to = following.argval in _ADDING if is_attribute else _start(step) in stores
        is_load = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_NAME", "IMPORT_FROM")
        if is_load and not is_added_to:
            read.add(step.argval)
    return read


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _own_uses(code: types.CodeType, steps: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    """Opcodes change with each Python, but in all of them a call starts at the same place as what it calls."""
    used: set[str] = set()
    names_at: defaultdict[object, set[str]] = defaultdict(set)
    calls_at: Counter[object] = Counter()
    for step, following in itertools.pairwise(steps):
        start = _start(step)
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
