"""`resident`: a class whose instances stay loaded between calls."""

from __future__ import annotations

import functools
import inspect
import reprlib
import textwrap
import threading
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, overload
from weakref import WeakKeyDictionary

from gpulease._dask.tasks import guard, inline
from gpulease._host.child.current import lease_if_any
from gpulease._host.child.state import residents
from gpulease._host.child.state.capture import prepare, token_of_state
from gpulease._host.child.state.packing import digest, pack, unpack
from gpulease._host.child.state.randomness import present_seeds
from gpulease._host.child.state.summary import search
from gpulease._model.errors import InputError, TransferError
from gpulease._model.option_types import ResidentOptions
from gpulease._model.options import parse_request
from gpulease._model.request import Leased, ModelKind, ModelSpec, Request, Wrapper
from gpulease._model.text import parse_count, parse_duration, plain

T = TypeVar("T")
_OF_THE_MODEL = ("__init__", "__call__")
_replaced: WeakKeyDictionary[type, dict[str, list[Any]]] = WeakKeyDictionary()
_lock = threading.RLock()
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


class ResidentClass(Wrapper):
    """A class whose call makes a resident, and loads nothing. Attributes that users set go to the wrapped class."""

    __module__ = "gpulease"
    _class: type

    def __init__(self, kind: type, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, kind, updated=())
        request, replicas, timeout = _split(options)
        vars(self).update(
            _class=kind, _options=dict(options), _request=request, _replicas=replicas, _load_timeout=timeout
        )

    def options(self, **options: Unpack[ResidentOptions]) -> ResidentClass:
        """Return a copy with these options changed. `None` unsets one."""
        return ResidentClass(self._class, {**self._options, **options})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Resident:
        prepare(self._class)
        return Resident(_Recipe(self, args, kwargs), self._request)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_class" not in vars(self):
            raise AttributeError(name)
        return getattr(self._class, name)

    def __getattribute__(self, name: str) -> Any:
        return getattr(self._class, name) if name in _OF_THE_MODEL else super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") and name not in _OF_THE_MODEL:
            super().__setattr__(name, value)
            return
        member = vars(self._class).get(name)
        if callable(member) or isinstance(member, classmethod | property):
            _replaced.setdefault(self._class, {}).setdefault(name, []).append(member)
        setattr(self._class, name, value)

    def __delattr__(self, name: str) -> None:
        """Bring back a method that was replaced. Tools that patch take it for inherited, and undo by deleting."""
        if earlier := _replaced.get(self._class, {}).get(name):
            setattr(self._class, name, earlier.pop())
        else:
            delattr(self._class, name)

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[type]:
        return (self._class,)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._class)

    def __repr__(self) -> str:
        return f"<gpulease resident class {self._class.__name__}>"

    def _unwrap(self) -> type:
        return self._class

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (ResidentClass,), self.__dict__

    _reduce_within_a_task = __reduce__


def _split(options: Mapping[str, Any]) -> tuple[Request, int, float]:
    of_tasks = dict(options)
    replicas = of_tasks.pop("replicas", None)
    timeout = of_tasks.pop("load_timeout", None)
    request = parse_request(of_tasks)
    if request.fresh:
        raise InputError("A resident stays in its process, so fresh cannot apply. Remove it, or use gpulease.task.")
    return (
        request,
        0 if replicas is None else parse_count(replicas, "replicas", least=1),
        0 if timeout is None else parse_duration(timeout, "load_timeout") / 1000,
    )


class _Recipe:
    """What the methods of one resident have in common, in the process that made it. It travels as `packed`."""

    def __init__(self, made_by: ResidentClass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.made_by = made_by
        kind = made_by._class
        shown = [*map(_short.repr, args), *(f"{name}={_short.repr(value)}" for name, value in kwargs.items())]
        self.name = plain(f"{kind.__name__}({', '.join(shown)})")
        try:
            bound = inspect.signature(kind).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        except ValueError:  # A class that is written in C may not say what it takes.
            pass
        else:  # So that an argument means one model, whether it is given by name, by place or by default
            bound.apply_defaults()
            args = bound.args
            kwargs = dict(sorted(bound.kwargs.items()))
        self._arguments = (args, kwargs)
        try:
            self._packed_arguments = pack((args, kwargs), self.name, as_data=True)
        except TransferError:
            if not inline.active():  # There they may be mocks.
                raise
            self._packed_arguments = b""
        members = (name for base in kind.__mro__[:-1] for name in vars(base))
        public = (name for name in members if name == "__call__" or not name.startswith("_"))
        self.methods = frozenset(name for name in public if callable(getattr(kind, name, None)))
        self._instance: object = None
        self._seeds = present_seeds()
        self.token = uuid.uuid4().hex

    def packed(self) -> residents.Recipe:
        """Return it as it travels. Its class, arguments and options identify the model."""
        # Not cached: in a notebook, what the class refers to changes between submissions.
        packed = pack(self.made_by._class, self.name)
        replicas = self.made_by._replicas
        timeout = self.made_by._load_timeout
        model = digest(packed, self._packed_arguments, repr((self.made_by._request, replicas, timeout)).encode())
        return residents.Recipe(
            model, self.name, packed, self._packed_arguments, timeout, replicas, self.methods, self._seeds
        )

    def contents(self) -> object:
        return self.made_by._class, search(self._arguments).code

    def call_inline(self, block: inline.Inline, method: str, args: Any, kwargs: Any) -> Any:
        kind = self.made_by._class
        build = functools.partial(residents.construct, kind, *self._arguments)
        model = block.model((kind, self._packed_arguments or self.token), self.name, build)
        return getattr(model, method)(*args, **kwargs)

    def class_and_arguments(self) -> tuple[object, object]:
        """Return its class, and its arguments as they were when it was made."""
        packed = self._packed_arguments
        return self.made_by._class, unpack(packed).value if packed else self._arguments

    def instance(self) -> object:
        with _lock:
            if self._instance is None and lease_if_any():
                self._instance = self.packed().instance_for(self)
            elif self._instance is None:
                self._instance = residents.construct(self.made_by._class, *self._arguments)
        return self._instance


class Resident(Leased, Wrapper):
    """One method of a model, at first `__call__`. Its attributes are the others."""

    __module__ = "gpulease"
    _came_from_client = False  # It was pickled by a process that had a cluster open.

    def __init__(self, recipe: _Recipe | residents.Recipe, request: Request, method: str = "__call__") -> None:
        self._recipe = recipe
        self._request = request
        self._method = method
        self.__name__ = recipe.name.partition("(")[0] + ("" if method == "__call__" else f".{method}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._method not in self._recipe.methods:
            raise InputError(f"{self._recipe.name} has no __call__. Use one of its methods: {self._list_methods()}.")
        if (block := inline.active()) and isinstance(self._recipe, _Recipe):
            call = functools.partial(self._recipe.call_inline, block, self._method, args, kwargs)
            return block.call_directly(self.__name__, self._request, call)
        if caller := guard.trial_caller_of(self._request):
            return guard.run_trial(caller, self.__name__, functools.partial(self, *args, **kwargs))
        guard.check_lease(self.__name__, self._request)
        if not lease_if_any():
            kind = self._recipe.made_by._class if isinstance(self._recipe, _Recipe) else None
            guard.warn_of_direct_call(self._recipe.name, self._request, kind, came_from_client=self._came_from_client)
        return getattr(self._recipe.instance(), self._method)(*args, **kwargs)

    def __getattr__(self, name: str) -> Resident:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._recipe.methods:
            remedy = "add a method that returns what you need"
            if name == "options":
                remedy = f"give options to its class, as in {self._recipe.name.replace('(', '.options(...)(', 1)}"
            raise AttributeError(
                f"{self._recipe.name} has no method {name!r}, only {self._list_methods()}. It is a recipe for a "
                f"model, and holds nothing else of it: {remedy}."
            )
        method = Resident(self._recipe, self._request, name)
        method._came_from_client = self._came_from_client
        return method

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"{self._recipe.name} is a recipe for a model, so setting {name!r} would change nothing. "
                "Make it an argument of the constructor, or of the call."
            )
        super().__setattr__(name, value)

    @property
    def __signature__(self) -> inspect.Signature:
        """The method's signature, by which Dask sees, for one, whether it takes `block_info`."""
        if not isinstance(self._recipe, _Recipe) or self._method not in self._recipe.methods:
            raise AttributeError("__signature__")
        kind = self._recipe.made_by._class
        method = getattr(kind, self._method)
        takes_self = inspect.isfunction(inspect.getattr_static(kind, self._method))
        return inspect.signature(functools.partial(method, None) if takes_self else method)

    def __repr__(self) -> str:
        method = "" if self._method == "__call__" else f".{self._method}"
        return f"<gpulease resident {self._recipe.name}{method}: {self._request.describe()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_came_from_client": self._came_from_client or guard.leaves_for_a_cluster()}
        return *self._reduce_within_a_task(), state

    def _reduce_within_a_task(self) -> tuple[Any, ...]:
        return Resident, (self._recipe.packed(), self._request, self._method)

    def __dask_tokenize__(self) -> object:
        """Return a token that differs for each new resident, whose calls must run again: its files may have changed."""
        return self._function_id(), getattr(self._recipe, "token", ""), token_of_state(self)

    def _contents(self) -> object:
        return self._recipe.contents()

    def _function_id(self) -> str:
        return f"{self._model().id}.{self._method}"

    def _model(self) -> ModelSpec:
        recipe = self._recipe.packed()
        return ModelSpec(recipe.id, recipe.name, ModelKind.RESIDENT, recipe.replicas)

    def _with_options(self, options: Mapping[str, Any]) -> Resident:
        if not options:
            return self
        if not isinstance(self._recipe, _Recipe):
            raise InputError(f"{self._recipe.name} was made in another process. Give its options to its class there.")
        args, kwargs = self._recipe._arguments
        changed = self._recipe.made_by.options(**options)(*args, **kwargs)
        return Resident(changed._recipe, changed._request, self._method)

    def _unwrap(self) -> None:
        """Return None, because it stands for no function."""

    def _list_methods(self) -> str:
        return textwrap.shorten(", ".join(sorted(self._recipe.methods)), 200) or "none"


# To a type checker it stays the class, whose constructor and methods a resident takes over.
@overload
def resident(kind: type[T], /, **options: Unpack[ResidentOptions]) -> type[T]: ...
@overload
def resident(**options: Unpack[ResidentOptions]) -> Callable[[type[T]], type[T]]: ...
def resident(kind: Any = None, /, **options: Any) -> Any:
    """Make a class stand for a model that is loaded once and stays on its GPU between calls.

    Calling the class loads nothing. What it gives, and each of that one's methods, can be submitted like a task;
    the constructor then runs under a lease, once for each copy. The options are those of `task`, and `replicas`
    (the most copies at once) and `load_timeout`. Called directly, it loads in place.
    """
    if kind is None:
        _split(options)
        return functools.partial(resident, **options)
    if isinstance(kind, ResidentClass):
        return kind.options(**options)
    if not isinstance(kind, type):
        raise InputError(
            f"resident() takes a class that loads its model in __init__, not {kind!r}. "
            "For a function, use gpulease.task."
        )
    return ResidentClass(kind, options)
