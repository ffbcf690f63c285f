"""The data of the user's modules in a runner, and the watches that notice what a call has done to a variable."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from types import FunctionType
from typing import Any

from gpulease._host.child.sources import users_file
from gpulease._host.child.state import variables
from gpulease._host.child.state.bundles import Bundle, bundle_of, sharing_objects
from gpulease._host.child.state.summary import LARGEST_UNNAMED, SMALL, summarise
from gpulease._host.child.state.variables import ABSENT, SCALARS, Key, Variable, is_constant, is_empty, length_of

_LARGEST_COPY = 1 << 28  # Bytes. A larger value is had again only by importing its module in a new process.


class Filling(Enum):
    LOADED = auto()  # It has its first value, or a further key.
    GREW = auto()  # It is a list or a set, and had content before.
    REPLACED = auto()


class Watch:
    """A variable with the value that calls start from."""

    def __init__(self, variable: Variable, limit: int | None = None, *, with_cells: bool = True) -> None:
        """Watch a variable. Past `limit` bytes, a change inside its value goes unseen."""
        self.variable = variable
        self.value = variable.get()
        self._with_cells = with_cells
        self.summary = None if is_constant(self.value) else summarise(self.value, limit, with_cells=with_cells)

    def has_changed(self) -> bool:
        now = self.variable.get()
        if now is self.value and not self.summary:
            return False
        if not (self.summary and self.summary.is_whole):
            is_equal = type(now) is type(self.value) and type(now) in SCALARS and now == self.value
            if type(now) is type(self.value) is FunctionType:  # A named tuple's method, once an argument has come
                is_equal = now.__code__ == self.value.__code__ and now.__module__ == "collections"
            return now is not self.value and not is_equal
        return summarise(now, with_cells=self._with_cells).checksum != self.summary.checksum


class LazyWatch:
    """A variable that starts as None or empty. What a call puts there may be a load, and stay."""

    def __init__(self, variable: Variable, start: object) -> None:
        self.variable = variable
        self._initial = start
        self._seen = start
        self._length = 0

    @property
    def is_added(self) -> bool:
        """True if its name was not there at first, as with `if "model" not in globals()`."""
        return self._initial is ABSENT

    @property
    def is_filled(self) -> bool:
        return not is_empty(self.variable.get())

    def fingerprint(self) -> int:
        value = self.variable.get()
        return id(value) + length_of(value)

    def check(self) -> Filling | None:
        """Return what has happened to the variable since the last check."""
        value = self.variable.get()
        if value is None and self._seen is None:
            return None
        before, self._seen = self._seen, value
        length, self._length = self._length, length_of(value)
        if (value is before and self._length == length) or is_empty(value):
            return None
        if value is not before:
            return Filling.LOADED if is_empty(before) and not length else Filling.REPLACED
        return Filling.GREW if length and not hasattr(value, "keys") else Filling.LOADED

    def adopt(self, earlier: "LazyWatch", value: object) -> None:
        """Go on with what an earlier copy of the variable was filled with."""
        self._initial = earlier._initial
        self._seen = earlier._seen
        self._length = earlier._length
        self.variable.set(value)

    def empty(self) -> None:
        if not (is_constant(self._initial) or self.is_added):
            self._initial.clear()  # type: ignore[attr-defined]
        self.variable.set(self._initial)
        self._seen = self._initial
        self._length = 0


class Namespaces:
    """A watch for the names that calls add to globals, classes and functions."""

    def __init__(self) -> None:
        self._owners: list[tuple[Any, str, str, set[str]]] = []
        self._namespaces: list[Any] = []
        self._size = 0

    def add(self, owner: Any, module: str, prefix: str) -> None:
        namespace = variables.namespace_of(owner)
        self._owners.append((owner, module, prefix, set(namespace)))
        self._namespaces.append(namespace)
        self._size += len(namespace)

    def new_variables(self) -> Iterator[Variable]:
        size = sum(map(len, self._namespaces))
        if size == self._size:
            return
        self._size = size
        for owner, module, prefix, known in self._owners:
            new = [each for each in variables.variables_in(owner, module, prefix) if each.name not in known]
            known.update(each.name for each in new)
            yield from (each for each in new if not variables.is_submodule(each))


class ModuleData:
    """What importing the modules gave, under what the caller has changed."""

    def __init__(self, is_named: Callable[[Key], bool], after_import: Callable[[], None]) -> None:
        """Take `is_named`, which says whether the code of the present submission may use a variable."""
        self._is_named = is_named
        self._after_import = after_import
        self.watches: dict[Key, Watch] = {}
        self.lazy: dict[Key, LazyWatch] = {}
        self.imported: dict[str, variables.ModuleVariables] = {}
        self.version = 0  # It goes up whenever the watches change.
        self._cannot_restore = False
        self._amended: set[Key] = set()  # By the import of another module
        self._accepted: dict[Key, Bundle | None] = {}  # Start values that no import or caller gave, if they are small
        self._ignored = set(variables.user_modules())
        self._namespaces = Namespaces()
        self._deferrals = 0
        self._variables: dict[Key, Variable] = {}
        self._from_import: dict[Key, object] = {}
        self._empty_from_import: dict[Key, int] = {}  # The checksums of those that calls may fill
        self._copies: dict[Key, Bundle] = {}  # Of those values
        self._bundles: tuple[Bundle, ...] = ()
        self._given: dict[Key, Bundle] = {}  # The variables that are set from one of those
        self._opened: dict[int, Mapping[Key, object]] = {}  # By the id of the bundle
        self._lent: dict[Key, tuple[object, Watch | LazyWatch | None]] = {}

    @contextmanager
    def deferring_updates(self) -> Iterator[None]:
        """Set the caller's data only after all these imports, or `from config import LR` would copy a later value."""
        self._deferrals += 1
        try:
            yield
        finally:
            self._deferrals -= 1
            if not self._deferrals:
                self._note_imports()

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        """Keep what one module's import does to others, such as filling a registry, because it happens only once."""
        is_own = bool(users_file(name))
        before = self._differences() if is_own else {}
        with self.deferring_updates():
            yield
            after = self._differences() if is_own else {}
            amended = [key for key, now in after.items() if before.get(key) != now]
            self._amended.update(amended)
            self.accept(amended)

    def accept(self, keys: Iterable[Key]) -> None:
        """Let calls start with the values that these variables have now."""
        for key in keys:
            self._watch(key)
            self._accepted[key] = None
            watch = self.watches.get(key)
            if watch and watch.summary and watch.summary.size <= SMALL:
                self._accepted[key] = bundle_of([(watch.variable, watch.summary)], with_generators=True)

    def _differences(self) -> dict[Key, int]:
        """Return, for each variable that is not as calls find it, a number that changes when it does."""
        changed = {key: each.variable.get() for key, each in self.watches.items() if each.has_changed()}
        checksums = {key: summarise(value).checksum for key, value in changed.items()}
        return checksums | {key: each.fingerprint() for key, each in self.lazy.items() if each.is_filled}

    def suits(self, bundles: tuple[Bundle, ...]) -> bool:
        """Return False if applying these would not leave the modules as they would be in a new process."""
        wanted = {key: _content(each) for each in bundles for key in self._amended.intersection(each.checksums)}
        given = {key: _content(self._given[key]) for key in self._amended if key in self._given}
        return wanted == given and not self._cannot_restore

    def apply(self, bundles: tuple[Bundle, ...]) -> None:
        """Set what the caller has changed, and undo what only an earlier submission had."""
        known = {_content(each): each for each in self._bundles}
        self._bundles = tuple(known.get(_content(each), each) for each in bundles)
        present = set(map(id, self._bundles))
        self._opened = {address: values for address, values in self._opened.items() if address in present}
        for key in [key for key, bundle in self._given.items() if id(bundle) not in present]:
            del self._given[key]
            self._set(key, self._from_import.get(key, ABSENT))
        self._set_given()
        for key, watch in list(self.watches.items()):
            if watch.summary and not watch.summary.is_whole and self._is_named(key):
                self._watch(key)

    def restore(self, changed: Iterable[Key]) -> None:
        """Give these variables their start values again, with all that shared objects with them."""
        sources: dict[int, Bundle] = {}
        for key in changed:
            watch = self.watches[key]
            source = self._source_of(key)
            watch.variable.set(watch.value)
            if not watch.has_changed():
                continue
            if source and source.packed:
                sources[id(source)] = source
            else:
                self._cannot_restore = True
                self._watch(key)
        for source in sources.values():
            for key, value in source.open().items():
                if self._copies.get(key) is source:
                    self._from_import[key] = value
                if self._source_of(key) is source and key not in self._lent:
                    self._variables[key].set(value)
                    self._watch(key)

    def _source_of(self, key: Key) -> Bundle | None:
        return self._accepted.get(key, self._given.get(key) or self._copies.get(key))

    def note_new_names(self) -> None:
        for variable in self._namespaces.new_variables():
            if variable.key not in self._variables:
                self._variables[variable.key] = variable
                self.lazy[variable.key] = LazyWatch(variable, ABSENT)

    def drop_data(self) -> None:
        """Drop the data at the end of the process. What needs no finalising stays, for `__del__` may use it."""
        for key, variable in self._variables.items():
            if (key in self.lazy and self.lazy[key].is_filled) or hasattr(type(variable.get()), "__del__"):
                variable.set(None)
        for held in (self.watches, self.lazy, self._from_import, self._opened):
            held.clear()

    def lend(self, key: Key) -> Variable | None:
        """Leave a variable to a function, until it is taken back. Return None if its module is not imported."""
        if variable := self._variable(key):
            own = variable.get(), self.watches.pop(key, None) or self.lazy.pop(key, None)
            self._lent.setdefault(key, own)
            self.version += 1
        return variable

    def take_back(self, keys: Collection[Key]) -> None:
        for key in self._lent.keys() & keys:
            value, watch = self._lent.pop(key)
            self._variables[key].set(value)
            if isinstance(watch, Watch):
                self.watches[key] = watch
            elif watch:
                self.lazy[key] = watch
            self.version += 1

    def _note_imports(self) -> None:
        names = [name for name in variables.user_modules() if name not in self.imported and name not in self._ignored]
        if not names:
            return
        for name in names:
            self.imported[name] = module = variables.ModuleVariables(name)
            self._variables |= module.by_key
            for owner, prefix in module.owners:
                self._namespaces.add(owner, name, prefix)
        keys = [key for name in names for key in self.imported[name].by_key]
        for key in keys:
            self._from_import[key] = self._variables[key].get()
            self._watch(key)
            if key in self.lazy:
                self._empty_from_import[key] = summarise(self._from_import[key]).checksum
        watches = (self.watches[key] for key in keys if key in self.watches)
        whole = [(each.variable, each.summary) for each in watches if each.summary and each.summary.is_whole]
        for group in sharing_objects([each for each in whole if each[1].size <= _LARGEST_COPY]):
            bundle = bundle_of(group, with_generators=True)
            self._copies |= dict.fromkeys(bundle.checksums, bundle)
        self._set_given()
        self._after_import()

    def _set_given(self) -> None:
        for bundle in self._bundles:
            keys = [key for key in bundle.checksums if key not in self._given and self._variable(key)]
            if not keys:
                continue
            if id(bundle) not in self._opened:
                if all(self._equals(key, bundle.checksums[key]) for key in keys):
                    continue
                self._opened[id(bundle)] = bundle.open()
            for key in keys:
                self._given[key] = bundle
                self._set(key, self._opened[id(bundle)][key])

    def _equals(self, key: Key, checksum: int | None) -> bool:
        """Return True if what importing gave here is what the caller has."""
        if checksum is None:
            return False
        value = self._from_import.get(key, ABSENT)
        watch = self.watches.get(key)
        if key in self._empty_from_import:
            return self._empty_from_import[key] == checksum
        summary = watch.summary if watch and watch.summary and watch.summary.is_whole else summarise(value)
        return value is not ABSENT and summary.checksum == checksum

    def _variable(self, key: Key) -> Variable | None:
        """Return the variable, even if only the caller has added it to its module."""
        if key not in self._variables and key[0] in self.imported:
            prefix, dot, name = key[1].rpartition(".")
            for owner, start in self.imported[key[0]].owners:
                if start == prefix + dot:
                    self._variables[key] = Variable(owner, name, key)
        return self._variables.get(key)

    def _set(self, key: Key, value: object) -> None:
        self._variables[key].set(value)
        self._accepted.pop(key, None)
        self._watch(key)

    def _watch(self, key: Key) -> None:
        variable = self._variables[key]
        self.watches.pop(key, None)
        self.lazy.pop(key, None)
        if is_empty(variable.get()):
            self.lazy[key] = LazyWatch(variable, variable.get())
        else:
            self.watches[key] = Watch(variable, None if self._is_named(key) else LARGEST_UNNAMED)
        self.version += 1


def _content(bundle: Bundle) -> object:
    return tuple(bundle.checksums.items()), bundle.packed
