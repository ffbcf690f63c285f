"""The data of the user's modules, as it travels to a runner."""

import io
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from gpulease._host.child.lazy_imports import is_value_of
from gpulease._host.child.pickling import is_imported
from gpulease._host.child.state.baseline import Baseline
from gpulease._host.child.state.packing import CodePickler
from gpulease._host.child.state.reach import Reach
from gpulease._host.child.state.summary import SMALL, Summary, summarise
from gpulease._host.child.state.variables import (
    Key,
    ModuleVariables,
    Variable,
    is_code,
    module_variables,
    user_modules,
)
from gpulease._model.errors import TransferError

Examined = tuple[Variable, Summary]


class Bundle(NamedTuple):
    """Variables that are pickled together, because they share objects."""

    checksums: dict[Key, int | None]  # None if the runner's own value will not do, even if it is equal
    packed: bytes
    problem: str = ""  # Why they could not be pickled

    def open(self) -> Mapping[Key, object]:
        """New copies of the values. Those that cannot be had raise an error when they are used."""
        try:
            if not (problem := self.problem):
                return pickle.loads(self.packed)  # type: ignore[no-any-return]
        except Exception as error:
            problem = f"it could not be unpickled: {error!r}"
        return {key: Missing(".".join(key), problem) for key in self.checksums}


def bundle_of(variables: Iterable[Examined], *, with_generators: bool = False) -> Bundle:
    values, checksums = {}, {}
    for variable, summary in variables:
        values[variable.key], checksums[variable.key] = variable.get(), summary.checksum
    stream = io.BytesIO()
    try:
        CodePickler(stream, with_generators=with_generators).dump(values)
    except Exception as error:
        return Bundle(dict(checksums), b"", f"it cannot be pickled: {error!r}")
    must_travel = {variable.key for variable, summary in variables if summary.generators}
    return Bundle({key: None if key in must_travel else each for key, each in checksums.items()}, stream.getvalue())


def sharing_objects(chosen: Iterable[Examined], others: Iterable[Examined] = ()) -> list[list[Examined]]:
    """Group the chosen variables by the objects that they share, with those of the others that share any."""
    wanted = list(chosen)
    if not wanted:
        return []
    groups: list[tuple[set[int], list[Examined]]] = []
    met: set[int] = set()
    for each in (*wanted, *others):
        parts, members = set(each[1].parts if each[1].can_travel else ()), [each]
        if not met.isdisjoint(parts):
            for group in [group for group in groups if not group[0].isdisjoint(parts)]:
                groups.remove(group)
                parts, members = group[0] | parts, group[1] + members
        groups.append((parts, members))
        met |= parts
    keys = {variable.key for variable, _ in wanted}
    return [members for _, members in groups if any(variable.key in keys for variable, _ in members)]


def changed_data(reach: Reach, baselines: Mapping[str, Baseline | None]) -> list[Bundle]:
    """What differs from what importing gives. Of a module that has no baseline, all may differ."""
    bundles = []
    changed: list[Examined] = []
    unchanged: list[Examined] = []
    for name in user_modules():
        module, baseline = module_variables(name), baselines.get(name)
        bundles += _changed_constants(module, baseline)
        for variable, summary in _examine(module, reach):
            is_changed = _differs(variable, summary, baseline) or (summary.generators and summary.can_travel)
            (changed if is_changed else unchanged).append((variable, summary))
    earlier = dict(_latest)
    _latest.clear()
    for group in sharing_objects(changed, unchanged):
        content = tuple((variable, summary.checksum) for variable, summary in group)
        is_reached = any(variable.key in reach.variables for variable, _ in group)
        bundles.append(bundle := earlier.get(content) or bundle_of(group, with_generators=not is_reached))
        if all(summary.size < SMALL and _is_all_in_checksum(summary, is_reached) for _, summary in group):
            _latest[content] = bundle
    return bundles


def _is_all_in_checksum(summary: Summary, is_reached: bool) -> bool:
    """Not with generators, nor with code that travels by value and takes globals along that may be used."""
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
    """All data that the code names, and what is small of the rest."""
    large = _too_large.setdefault(module, {})
    for variable in module.data:
        if variable.key in reach.variables:
            yield reach.variables[variable.key]
        elif large.get(variable.key) != id(variable.get()):
            if (summary := summarise(variable.get(), SMALL)).is_whole:
                yield variable, summary
            else:
                large[variable.key] = id(variable.get())


def _changed_constants(module: ModuleVariables, baseline: Baseline | None) -> list[Bundle]:
    if module not in _constants or _constants[module][0] is not baseline:
        constants = (each for each in module.constants if baseline or not _is_defined_or_imported(each))
        changed = [(each, summary) for each in constants if _differs(each, summary := summarise(each.get()), baseline)]
        changed = [each for each in changed if not (baseline and _is_gone_from_its_file(each[0], baseline))]
        plain = [each for each in changed if not each[1].code and not is_code(each[0].get())]
        groups = [plain, *([each] for each in changed if each not in plain)]
        bundles = [bundle_of(group) for group in groups if group]
        if not all(_is_all_in_checksum(summary, bool(baseline)) for _, summary in changed):
            return bundles
        _constants[module] = baseline, bundles
    return _constants[module][1]


def _is_defined_or_imported(variable: Variable) -> bool:
    """Whether this is code under its own name, and so no replacement that was set at run time."""
    value = variable.get()
    if type(value) is types.ModuleType or not is_code(value):
        return is_code(value)
    return getattr(value, "__module__", "") != "__main__" and getattr(value, "__name__", variable.name) == variable.name


def _is_gone_from_its_file(variable: Variable, baseline: Baseline) -> bool:
    return variable.key[1] not in baseline.checksums and _is_defined_or_imported(variable)


used: list[TransferError] = []  # The errors that `Missing` has raised in the present call, which may have caught them


class Missing:
    """Stands in a runner for a value that could not travel."""

    def __init__(self, label: str, problem: str) -> None:
        vars(self).update(_label=label, _problem=problem)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        error = TransferError(
            f"The task uses {self._label}, which was set or changed after its module was imported, and "
            f"{self._problem}. Create that object inside the task, or set it to None and let the task make it."
        )
        if not sys._getframe(1).f_globals["__name__"].startswith(("gpulease.", "cloudpickle")):
            used.append(error)
        raise error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __reduce__(self) -> Any:
        return Missing, (self._label, self._problem)

    __setattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = __contains__ = __format__ = _refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = __str__ = __eq__ = __fspath__ = __index__ = _refuse
    __hash__ = object.__hash__
