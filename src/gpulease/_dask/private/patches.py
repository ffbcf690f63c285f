"""Changes to Dask that can be undone."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from logging import Filterer, LogRecord
from typing import Any

from gpulease._host.child.site.gpulease_imports import when_imported

_ABSENT = object()


class Patches(ExitStack):
    """A set of patches, which closing it undoes."""

    def replace(self, owner: Any, name: str, new: object) -> None:
        getattr(owner, name)  # It must exist.
        own = vars(owner).get(name, _ABSENT)
        setattr(owner, name, new)
        self.callback(lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own))

    def update(self, table: MutableMapping[Any, Any], entries: Mapping[Any, object]) -> None:
        for key, new in entries.items():
            if key in table:
                self.callback(table.__setitem__, key, table[key])
            else:
                self.callback(table.pop, key, None)
            table[key] = new

    def change_class(self, instance: object, new: type) -> None:
        self.callback(setattr, instance, "__class__", type(instance))
        instance.__class__ = new

    def filter_logs(self, target: Filterer, keep: Callable[[LogRecord], bool]) -> None:
        target.addFilter(keep)
        self.callback(target.removeFilter, keep)

    def on_import(self, module: str, action: Callable[[Any], None]) -> None:
        if hook := when_imported(module, action):
            self.callback(sys.meta_path.remove, hook)


class SharedPatches:
    """Patches for the whole process, from when the first cluster needs them until the last has closed."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._patches = Patches()
        self._lock = threading.RLock()
        self.clusters: list[str] = []  # By the id of the scheduler or worker

    @contextmanager
    def held_by(self, cluster: str) -> Iterator[None]:
        with self._lock:
            if not self.clusters:
                self._install(self._patches)
            self.clusters.append(cluster)
        try:
            yield
        finally:
            with self._lock:
                self.clusters.remove(cluster)
                if not self.clusters:
                    self._patches.close()
