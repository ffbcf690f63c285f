"""Which variables a function may use, going by the names in its code and in all the user's code that it leads to.

This is a guess. `bundles.py` says what becomes of a variable that it misses.
"""

import dis
import functools
import itertools
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gpulease._host.child.pickling import is_imported, resolve_imported
from gpulease._host.child.sources import is_users
from gpulease._host.child.state import variables
from gpulease._host.child.state.summary import Summary, search, summarise
from gpulease._host.child.state.variables import ABSENT, SCALARS, Key, ModuleVariables, Variable
from gpulease._model.request import Leased, Wrapper

_MOST_FUNCTIONS = 500  # The nearest. A large library that is installed for editing counts as the user's code.
_LONGEST_CONTAINER = 100
_ANY_NAME = frozenset({"vars", "globals", "eval", "exec", "__dict__", "getattr", "getmembers"})
_ANY_MODULE = frozenset({"import_module", "__import__"})
_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_OF_AN_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"})
_DESCRIPTIONS = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
_INLINE = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_ORDERING = frozenset({"<", "<=", ">", ">=", "min", "max"})
_ADDING = frozenset({"append", "appendleft", "extend", "add", "update"})
_RUNS_A_GRAPH = frozenset({"compute", "persist"})
_BUILDS_A_GRAPH = frozenset({"dask", "delayed", "map_blocks", "map_overlap", "map_partitions", "from_sequence"})
_SWEEPS = frozenset({("gpulease", "map"), ("gpulease", "imap"), ("gpulease", "optuna")})

_of_constants: WeakKeyDictionary[ModuleVariables, dict[Variable, Summary]] = WeakKeyDictionary()


class Uses(NamedTuple):
    used: frozenset[str]  # For anything but reading a name or a docstring
    called: frozenset[str]  # By this code itself, as in `name(x)`, `module.name(x)` or `name.options()(x)`
    names: frozenset[str]  # All that it mentions, with its strings that could be names
    read: frozenset[str]  # Those that it uses for more than adding to a collection, as in `name.append(x)`
    passed: frozenset[str]  # The globals and cells that it uses whole, and not only for one of their attributes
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
    mentioned = {*code.co_names, *code.co_freevars, *words}
    read = words | _read_names(steps)
    passed = _passed_names(steps)
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    for each in reversed(inner):  # A local function may call one that was defined before it.
        uses = uses_in(each)
        used |= uses.used
        mentioned |= uses.names
        read |= uses.read
        passed |= uses.passed
        imports |= uses.imports
        if each.co_name in _INLINE or each.co_name in called:
            called |= uses.called
    names = used | set(code.co_names)
    has_own_scheduler = any(type(constant) is tuple and "scheduler" in constant for constant in code.co_consts)
    runs_a_graph = bool(names & _RUNS_A_GRAPH and names & _BUILDS_A_GRAPH) and not has_own_scheduler
    return Uses(
        frozenset(used),
        frozenset(called),
        frozenset(mentioned),
        frozenset(read),
        frozenset(passed),
        frozenset(imports),
        frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")),
        any(step.opname in ("COMPARE_OP", "LOAD_GLOBAL") and step.argval in _ORDERING for step in steps),
        _starts_a_sweep(steps),
        runs_a_graph,
    )


def _starts_a_sweep(steps: list[dis.Instruction]) -> bool:
    names = (step.argval for step in steps)
    return any(pair in _SWEEPS for pair in itertools.pairwise(names))


def _read_names(steps: list[dis.Instruction]) -> set[str]:
    """Return the names that are read. In every Python, `name[key] = x` starts where its name does in the source."""
    stores = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    read = set()
    for step, following in itertools.pairwise(steps):
        is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_added_to = following.argval in _ADDING if is_attribute else _start(step) in stores
        is_load = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_NAME", "IMPORT_FROM")
        if is_load and not is_added_to:
            read.add(step.argval)
    return read


def _passed_names(steps: list[dis.Instruction]) -> set[str]:
    return {
        step.argval
        for step, following in itertools.pairwise(steps)
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and following.opname not in _OF_AN_ATTRIBUTE
    }


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _own_uses(code: types.CodeType, steps: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    """Return the used and the called names. In every Python, a call starts where its callee does in the source."""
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


class Reach:
    """The user's functions, modules and variables that some code leads to."""

    def __init__(self, code: Iterable[object], examine: Callable[[object], Summary] = summarise) -> None:
        """Start from these functions, classes, modules, tasks and residents. `examine` summarises a variable."""
        self._examine = examine
        self.names: set[str] = set()
        self.read: set[str] = set()  # Those that are used for more than adding to a collection
        self.functions: list[types.FunctionType] = []
        self.leased: list[Leased] = []
        self.generators: list[Any] = []  # Those that tasks and variables hold
        self.modules: dict[str, None] = {}
        self.variables: dict[Key, tuple[Variable, Summary]] = {}  # Of those modules
        self._users = set(variables.user_modules())
        self._any_name_modules: set[str] = set()  # Modules whose variables may be looked up by any name
        self._held: list[object] = []  # By functions that travel with their variables
        self._seen: dict[int, object] = {}
        self._waiting = deque(code)
        while self._waiting and len(self.functions) < _MOST_FUNCTIONS:
            while self._waiting and len(self.functions) < _MOST_FUNCTIONS:
                self._visit(self._waiting.popleft())
            self._look_up_names()
        self.is_whole = not self._waiting
        self.may_use_any_data = not (self.is_whole and self.names.isdisjoint(_ANY_MODULE))

    def values(self) -> Iterator[object]:
        """Yield the constants of its code, the values of its variables, and what those hold directly."""
        values = [variable.get() for variable, _ in self.variables.values()] + self._held
        for value in (*values, *(each for function in self.functions for each in function.__code__.co_consts)):
            yield value
            inside = value
            with suppress(AttributeError):  # With no code of the user's, such as that of a proxy
                inside = () if variables.is_code(value) else object.__getattribute__(value, "__dict__")
            if type(inside) in (dict, list, tuple) and len(inside) <= _LONGEST_CONTAINER:
                yield from inside.values() if type(inside) is dict else inside

    def _look_up_names(self) -> None:
        for name in list(self.modules):
            resolve_imported(vars(sys.modules[name]), self.names)
            module = variables.module_variables(name)
            for each in list(module.by_name) if name in self._any_name_modules else self.names & module.by_name.keys():
                for variable in module.by_name[each]:
                    if variable.key not in self.variables:
                        self.variables[variable.key] = variable, self._add(self._summary_of(variable, module))

    def _summary_of(self, variable: Variable, module: ModuleVariables) -> Summary:
        if variable not in module.constants:
            return self._examine(variable.get())
        known = _of_constants.setdefault(module, {})
        if variable not in known:
            known[variable] = summarise(variable.get())
        return known[variable]

    def _add(self, summary: Summary) -> Summary:
        self._waiting += summary.code
        self.generators += summary.generators
        return summary

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if issubclass(kind, Wrapper):
            if issubclass(kind, Leased):
                self.leased.append(value)
            self._add(search(value._contents()))
        elif issubclass(kind, types.ModuleType):
            self._add_module(value.__name__)
        elif issubclass(kind, type):
            self._add_module(value.__module__)
            self._waiting += filter(is_users, value.__mro__[1:])
            self._add(search(list(vars(value).values())))
        else:
            self._visit_function(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        uses = uses_in(function.__code__)
        home = str(function.__globals__.get("__name__"))
        self.functions.append(function)
        self.names |= uses.names | {function.__name__}
        self.read |= uses.read
        self._add_module(home)
        imported = [module for name in uses.imports for module in modules_meant_by(name, home)]
        for module in imported:
            self._add_module(module)
        resolve_imported(function.__globals__, uses.names)
        named = {name: function.__globals__.get(name, ABSENT) for name in uses.names}
        cells = closure_of(function)
        looks_up = not uses.names.isdisjoint(_ANY_NAME)
        for name, value in (named | cells).items():
            # Whatever gets a whole module, as in `lookup(config, name)`, may ask it for any name.
            if type(value) is types.ModuleType and (looks_up or name in uses.passed):
                self._any_name_modules.add(value.__name__)
        if looks_up:
            self._any_name_modules.update(imported, [home] if uses.names & {"globals", "eval", "exec"} else [])
        has_own_globals = home not in self._users and not is_imported(function)
        held = [*cells.values(), function.__defaults__, *(named.values() if has_own_globals else ())]
        self._held += held
        if objects := [each for each in held if type(each) not in SCALARS and each is not ABSENT]:
            self._add(search(objects))

    def _add_module(self, module: str) -> None:
        if module in self._users:
            self.modules[module] = None


def modules_meant_by(name: str, importer: str) -> list[str]:
    """Return the modules that an import of this name may mean, whether it is relative or not."""
    parts = importer.split(".")
    names = (".".join([*parts[:length], name]).strip(".") for length in range(len(parts) + 1))
    return [part for each in names for part in (each, each.partition(".")[0]) if part in sys.modules]
