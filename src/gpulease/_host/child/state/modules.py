"""The data of the user's modules in a runner: what importing gave, under what the caller has changed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from gpulease._host.child.sources import users_file
from gpulease._host.child.state.bundles import Bundle, bundle_of, sharing_objects
from gpulease._host.child.state.summary import SMALL, summarise
from gpulease._host.child.state.variables import (
    ABSENT,
    Key,
    ModuleVariables,
    Variable,
    is_empty,
    user_modules,
)
from gpulease._host.child.state.watch import LazyWatch, Namespaces, Watch

_LARGEST_COPY = 1 << 28  # Bytes. A larger value is had again only by importing its module in a new process.


class ModuleData:
    def __init__(self, is_named: Callable[[Key], bool], after_import: Callable[[], None]) -> None:
        """`is_named` says whether the code of the present submission may use a variable."""
        self._is_named, self._after_import = is_named, after_import
        self.watches: dict[Key, Watch] = {}
        self.lazy: dict[Key, LazyWatch] = {}
        self.imported: dict[str, ModuleVariables] = {}
        self.version = 0  # It goes up whenever the watches change.
        self._is_beyond_repair = False
        self._amended: set[Key] = set()  # By the import of another module
        self._accepted: dict[Key, Bundle | None] = {}  # Start values that no import or caller gave, if they are small
        self._ignored = set(user_modules())
        self._namespaces, self._holds = Namespaces(), 0
        self._variables: dict[Key, Variable] = {}
        self._from_import: dict[Key, object] = {}
        self._empty_from_import: dict[Key, int] = {}  # The checksums of those that calls may fill
        self._copies: dict[Key, Bundle] = {}  # Of those values
        self._bundles: tuple[Bundle, ...] = ()
        self._given: dict[Key, Bundle] = {}  # The variables that are set from one of those
        self._opened: dict[int, Mapping[Key, object]] = {}  # By the id of the bundle
        self._lent: dict[Key, tuple[object, Watch | LazyWatch | None]] = {}

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Set the caller's data only after all these imports, or `from config import LR` would copy a later value."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                self._note_imports()

    @contextmanager
    def importing(self, name: str) -> Iterator[None]:
        """What one module's import does to others, such as filling a registry, happens only once and must stay."""
        is_own = bool(users_file(name))
        before = self._differences() if is_own else {}
        with self.held_back():
            yield
            after = self._differences() if is_own else {}
            amended = [key for key, now in after.items() if before.get(key) != now]
            self._amended.update(amended)
            self.accept(amended)

    def accept(self, keys: Iterable[Key]) -> None:
        """Let calls start with the values that these variables have now."""
        for key in keys:
            self._watch(key)
            if (watch := self.watches.get(key)) and watch.summary and watch.summary.size <= SMALL:
                self._accepted[key] = bundle_of([(watch.variable, watch.summary)], with_generators=True)
            else:
                self._accepted[key] = None

    def _differences(self) -> dict[Key, int]:
        """For each variable that is not as calls find it, a number that changes when it does."""
        changed = {
            key: summarise(each.variable.get()).checksum for key, each in self.watches.items() if each.has_changed()
        }
        return changed | {key: each.outline() for key, each in self.lazy.items() if each.is_filled}

    def suits(self, bundles: tuple[Bundle, ...]) -> bool:
        """False if giving these would not leave the modules as they would be in a new process."""
        wanted = {key: _content(each) for each in bundles for key in self._amended.intersection(each.checksums)}
        given = {key: _content(self._given[key]) for key in self._amended if key in self._given}
        return wanted == given and not self._is_beyond_repair

    def give(self, bundles: tuple[Bundle, ...]) -> None:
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

    def set_back(self, changed: Iterable[Key]) -> None:
        """Give these variables their start values again, with all that shared objects with them."""
        sources: dict[int, Bundle] = {}
        for key in changed:
            watch, source = self.watches[key], self._source_of(key)
            watch.variable.set(watch.value)
            if not watch.has_changed():
                continue
            if source and not source.problem:
                sources[id(source)] = source
            else:
                self._is_beyond_repair = True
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
        """Only at the end of the process. What needs no finalising stays, for `__del__` methods may use it."""
        for key, variable in self._variables.items():
            if (key in self.lazy and self.lazy[key].is_filled) or hasattr(type(variable.get()), "__del__"):
                variable.set(None)
        for held in (self.watches, self.lazy, self._from_import, self._opened):
            held.clear()

    def lend(self, key: Key) -> Variable | None:
        """Leave a variable to a function, until it is taken back. None if its module is not imported."""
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
        names = [name for name in user_modules() if name not in self.imported and name not in self._ignored]
        if not names:
            return
        keys: list[Key] = []
        for name in names:
            self.imported[name] = module = ModuleVariables(name)
            self._variables |= module.by_key
            keys += module.by_key
            for owner, prefix in module.owners:
                self._namespaces.add(owner, name, prefix)
        for key in keys:
            self._from_import[key] = self._variables[key].get()
            self._watch(key)
            if key in self.lazy:
                self._empty_from_import[key] = summarise(self._from_import[key]).checksum
        watches = (self.watches[key] for key in keys if key in self.watches)
        whole = [(each.variable, each.summary) for each in watches if each.summary and each.summary.is_whole]
        for group in sharing_objects(each for each in whole if each[1].size <= _LARGEST_COPY):
            bundle = bundle_of(group, with_generators=True)
            self._copies |= dict.fromkeys(bundle.checksums, bundle)
        self._set_given()
        self._after_import()

    def _set_given(self) -> None:
        for bundle in self._bundles:
            keys = [key for key in bundle.checksums if key not in self._given and self._variable(key)]
            if not keys:
                continue
            if id(bundle) not in self._opened and all(self._equals(key, bundle.checksums[key]) for key in keys):
                continue
            if id(bundle) not in self._opened:
                self._opened[id(bundle)] = bundle.open()
            for key in keys:
                self._given[key] = bundle
                self._set(key, self._opened[id(bundle)][key])

    def _equals(self, key: Key, checksum: int | None) -> bool:
        """Whether what importing gave here is what the caller has."""
        value, watch = self._from_import.get(key, ABSENT), self.watches.get(key)
        if key in self._empty_from_import:
            return self._empty_from_import[key] == checksum
        summary = watch.summary if watch and watch.summary and watch.summary.is_whole else summarise(value)
        return value is not ABSENT and summary.checksum == checksum

    def _variable(self, key: Key) -> Variable | None:
        """Also one that only the caller has added to its module."""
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
        if is_empty(value := variable.get()):
            self.lazy[key] = LazyWatch(variable, value)
        else:
            self.watches[key] = Watch(variable, None if self._is_named(key) else SMALL)
        self.version += 1


def _content(bundle: Bundle) -> object:
    return tuple(bundle.checksums.items()), bundle.packed
