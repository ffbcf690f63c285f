"""Acting on a module once a program has imported it. This may run in any Python 3, and imports next to nothing."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def when_imported(name: str, action: "Any") -> "Any":
    """Call `action` with the module once it is imported. Return the import hook, if it needed one."""
    return when_each_is_imported({name: action})


def when_each_is_imported(actions: "dict[str, Any]") -> "Any":
    """Do as `when_imported` for several modules, with one hook, since each hook slows every import."""
    for name in actions.keys() & sys.modules.keys():
        actions.pop(name)(sys.modules[name])
    if not actions:
        return None
    sys.meta_path.insert(0, _AfterImport(actions))
    return sys.meta_path[0]


class _AfterImport:
    """An import hook that leaves the finding and loading to Python, and then calls the module's action."""

    def __init__(self, actions: "dict[str, Any]") -> None:
        self._actions = actions
        self._searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self._actions or self._searching:
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)  # type: Any
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_act(module: "Any") -> None:
            load(module)
            if module.__name__ == name:
                self._actions[name](module)

        spec.loader.exec_module = load_and_act
        return spec
