"""The data of the user's modules, as it travels to a runner.

Only what differs from the baseline is sent: all that the code names, and what is small of the rest. A larger value
is withheld. A runner keeps what importing gave it if that is known to be equal, and else gets a `Missing`.
So a use that `reach.py` did not foresee gets the caller's value or an error, and never the default in the file.
"""

import io
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from gpulease._host.child.pickling import is_imported, is_value_of
from gpulease._host.child.state.baseline import Baseline
from gpulease._host.child.state.packing import CodePickler
from gpulease._host.child.state.reach import Reach
from gpulease._host.child.state.summary import LARGEST_UNNAMED, SMALL, Summary, summarise
from gpulease._host.child.state.variables import Key, ModuleVariables, Variable, is_code, module_variables, user_modules
from gpulease._model.errors import TransferError

Examined = tuple[Variable, Summary]

_WITHHELD = (
    "The task uses {}, which was not sent: it is large, and the task's code is not seen to use it. "
    "Name that variable in the function, or pass its value as an argument."
)
_CANNOT_TRAVEL = (
    "The task uses {}, which was set or changed after its module was imported, and {}. "
    "Create that object inside the task, or set it to None and let the task make it."
)


class Bundle(NamedTuple):
    """Variables that are pickled together, because they share objects."""

    checksums: dict[Key, int | None]  # None if the runner's own value will not do, even if it is equal
    packed: bytes = b""  # Nothing if they are withheld, or could not be pickled
    problem: str = ""  # Why they could not be pickled

    def open(self) -> Mapping[Key, object]:
        """Return new copies of the values. One that cannot be had raises an error when it is used."""
        if not self.packed:
            message = _CANNOT_TRAVEL if self.problem else _WITHHELD
            return {key: Missing(message.format(".".join(key), self.problem)) for key in self.checksums}
        try:
            return pickle.loads(self.packed)  # type: ignore[no-any-return]
        except Exception as error:
            return self._replace(packed=b"", problem=f"it could not be unpickled: {error!r}").open()


def bundle_of(variables: list[Examined], *, with_generators: bool = False) -> Bundle:
    stream = io.BytesIO()
    try:
        CodePickler(stream, with_generators=with_generators).dump({each.key: each.get() for each, _ in variables})
    except Exception as error:
        problem = f"it cannot be pickled: {error!r}"
        return Bundle({each.key: summary.checksum for each, summary in variables}, b"", problem)
    checksums = {each.key: None if summary.generators else summary.checksum for each, summary in variables}
    return Bundle(checksums, stream.getvalue())


def sharing_objects(chosen: list[Examined], others: Iterable[Examined] = ()) -> list[list[Examined]]:
    """Group the chosen variables by the objects that they share, with those of the others that share any."""
    if not chosen:
        return []
    groups: list[tuple[set[int], list[Examined]]] = []
    all_parts: set[int] = set()
    for each in (*chosen, *others):
        parts = set(each[1].parts if each[1].can_travel else ())
        members = [each]
        if not all_parts.isdisjoint(parts):
            for group in [group for group in groups if not group[0].isdisjoint(parts)]:
                groups.remove(group)
                parts = group[0] | parts
                members = group[1] + members
        groups.append((parts, members))
        all_parts |= parts
    keys = {variable.key for variable, _ in chosen}
    return [members for _, members in groups if any(variable.key in keys for variable, _ in members)]


def changed_data(reach: Reach, baselines: Mapping[str, Baseline | None]) -> list[Bundle]:
    """Return the data that differs from what importing gives, which may be all of a module with no baseline."""
    bundles = []
    changed: list[Examined] = []
    unchanged: list[Examined] = []
    for name in user_modules():
        module = module_variables(name)
        bundles += _changed_constants(module, baselines.get(name))
        for variable, summary in _examine(module, reach):
            differs = _differs(variable, summary, baselines.get(name))
            if not summary.is_whole:
                bundles.append(Bundle({variable.key: None}))
            elif not _may_be_sent(variable, summary, reach):
                bundles += [Bundle({variable.key: summary.checksum})] if differs else []
            elif differs or (summary.generators and summary.can_travel):
                changed.append((variable, summary))
            else:
                unchanged.append((variable, summary))
    earlier = dict(_latest)
    _latest.clear()
    for group in sharing_objects(changed, unchanged):
        content = tuple((variable, summary.checksum) for variable, summary in group)
        is_reached = any(variable.key in reach.variables for variable, _ in group)
        bundles.append(earlier.get(content) or bundle_of(group, with_generators=not is_reached))
        if all(summary.size < SMALL and _is_all_in_checksum(summary, is_reached) for _, summary in group):
            _latest[content] = bundles[-1]
    return bundles


def _may_be_sent(variable: Variable, summary: Summary, reach: Reach) -> bool:
    most = LARGEST_UNNAMED if reach.may_use_any_data and summary.can_travel else SMALL
    return variable.key in reach.variables or summary.size <= most


def _is_all_in_checksum(summary: Summary, is_reached: bool) -> bool:
    """Return False if the value has generators, or code that travels by value with globals that may be used."""
    by_value = [each for each in summary.code if type(each) is not types.ModuleType and not is_imported(each)]
    return not summary.generators and not any(is_reached or each.__module__ == "__main__" for each in by_value)


def _differs(variable: Variable, summary: Summary, baseline: Baseline | None) -> bool:
    marks = baseline.checksums.get(variable.key[1], ()) if baseline else ()
    if summary.checksum in marks:
        return False
    return not any(type(mark) is tuple and is_value_of(variable.get(), mark) for mark in marks)


_latest: dict[object, Bundle] = {}  # The small bundles of the last submission, by their variables and checksums
_too_large: WeakKeyDictionary[ModuleVariables, dict[Key, int]] = WeakKeyDictionary()  # The ids of their values
_constants: WeakKeyDictionary[ModuleVariables, tuple[Baseline | None, list[Bundle]]] = WeakKeyDictionary()


def _examine(module: ModuleVariables, reach: Reach) -> Iterator[Examined]:
    """Yield each variable of data with its summary. That is not whole for a huge one which the code cannot mean."""
    large = _too_large.setdefault(module, {})
    for variable in module.data:
        if variable.key in reach.variables:
            yield reach.variables[variable.key]
        elif reach.may_use_any_data:
            yield variable, summarise(variable.get())
        elif large.get(variable.key) == id(variable.get()):
            yield variable, Summary(is_whole=False)
        else:
            summary = summarise(variable.get(), LARGEST_UNNAMED)
            if not summary.is_whole:
                large[variable.key] = id(variable.get())
            yield variable, summary


def _changed_constants(module: ModuleVariables, baseline: Baseline | None) -> list[Bundle]:
    if module not in _constants or _constants[module][0] is not baseline:
        known = baseline.checksums if baseline else {}  # Code that is not among these may be gone from its file.
        constants = (each for each in module.constants if each.key[1] in known or not _is_defined_or_imported(each))
        examined = ((each, summarise(each.get())) for each in constants)
        changed = [each for each in examined if _differs(*each, baseline)]
        plain = [each for each in changed if not each[1].code and not is_code(each[0].get())]
        groups = [plain, *([each] for each in changed if each not in plain)]
        bundles = [bundle_of(group) for group in groups if group]
        if not all(_is_all_in_checksum(summary, bool(baseline)) for _, summary in changed):
            return bundles
        _constants[module] = baseline, bundles
    return _constants[module][1]


def _is_defined_or_imported(variable: Variable) -> bool:
    """Return True for code under its own name, which is thus no replacement that was set at run time."""
    value = variable.get()
    if type(value) is types.ModuleType or not is_code(value):
        return is_code(value)
    return getattr(value, "__module__", "") != "__main__" and getattr(value, "__name__", variable.name) == variable.name


used: list[TransferError] = []  # The errors that `Missing` has raised in the present call, which may have caught them


class Missing:
    """A runner's placeholder for a value that has not come with the call. Any use of it is an error."""

    def __init__(self, message: str) -> None:
        vars(self).update(_message=message)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        error = TransferError(self._message)
        if not sys._getframe(1).f_globals["__name__"].startswith(("gpulease.", "cloudpickle")):
            used.append(error)
        raise error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __reduce__(self) -> Any:
        return Missing, (self._message,)

    __setattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = __contains__ = __format__ = _refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = __str__ = __eq__ = __fspath__ = __index__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __array__ = _refuse
    __hash__ = object.__hash__
