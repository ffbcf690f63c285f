"""`map` and `imap`, with the types of their results."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, Unpack, overload

from distributed import Client

from gpulease._dask.maps.plan import Plan
from gpulease._dask.tasks.task import Task
from gpulease._model.errors import InputError
from gpulease._model.option_types import ResidentOptions, SubmitOptions

T = TypeVar("T")
R = TypeVar("R")
Later: TypeAlias = Coroutine[Any, Any, R] | Task[[], R]  # The second is what `gpulease.command` gives.
Many: TypeAlias = Iterable[R] | Coroutine[Any, Any, Iterable[R]]
Results: TypeAlias = Generator[R, None, None]
Items: TypeAlias = Iterable[Any]
Function: TypeAlias = Callable[..., Any]
Raise: TypeAlias = Literal["raise"]
Errors: TypeAlias = Literal["raise", "return"]
Yes: TypeAlias = Literal[True]
No: TypeAlias = Literal[False]
PathLike: TypeAlias = str | os.PathLike[str]


class MapOptions(SubmitOptions, ResidentOptions, total=False):
    resume: PathLike | None
    client: Client | None
    simulate: int | str | None
    progress: bool
    cwd: PathLike | None  # These three are for commands.
    inputs: PathLike | Sequence[PathLike] | None
    outputs: PathLike | Sequence[PathLike] | None


# For each kind of result there are five forms: `Later`, one iterable, several, `prepare` and `batch_size`.
# fmt: off
@overload
def map(
    function: Callable[[T], Later[R]], items: Iterable[T], /, *,
    errors: Raise = ..., **options: Unpack[MapOptions],
) -> list[R]: ...
@overload
def map(
    function: Callable[[T], R], items: Iterable[T], /, *,
    errors: Raise = ..., **options: Unpack[MapOptions],
) -> list[R]: ...
@overload
def map(
    function: Callable[..., R], first: Items, second: Items, /, *more: Items,
    errors: Raise = ..., **options: Unpack[MapOptions],
) -> list[R]: ...
@overload
def map(
    function: Callable[[T], R], /, *iterables: Items,
    prepare: Callable[..., T], errors: Raise = ..., **options: Unpack[MapOptions],
) -> list[R]: ...
@overload
def map(
    function: Callable[..., Many[R]], /, *iterables: Items,
    batch_size: int, prepare: Function | None = ..., errors: Raise = ..., **options: Unpack[MapOptions],
) -> list[R]: ...
@overload
def map(
    function: Callable[[T], Later[R]], items: Iterable[T], /, *,
    errors: Errors, **options: Unpack[MapOptions],
) -> list[R | Exception]: ...
@overload
def map(
    function: Callable[[T], R], items: Iterable[T], /, *,
    errors: Errors, **options: Unpack[MapOptions],
) -> list[R | Exception]: ...
@overload
def map(
    function: Callable[..., R], first: Items, second: Items, /, *more: Items,
    errors: Errors, **options: Unpack[MapOptions],
) -> list[R | Exception]: ...
@overload
def map(
    function: Callable[[T], R], /, *iterables: Items,
    prepare: Callable[..., T], errors: Errors, **options: Unpack[MapOptions],
) -> list[R | Exception]: ...
@overload
def map(
    function: Callable[..., Many[R]], /, *iterables: Items,
    batch_size: int, prepare: Function | None = ..., errors: Errors, **options: Unpack[MapOptions],
) -> list[R | Exception]: ...
# fmt: on
def map(function: Function, /, *iterables: Items, **options: Any) -> list[Any]:
    """Call a function, task or resident on each item, each call under a lease, and return the results in order.

    It takes the options of `imap`. The first failure, or an interrupt, cancels the other calls, and is raised once
    they are gone.
    """
    # Unordered, so that no GPU waits for one slow call. All results are kept anyway.
    return Plan("gpulease.map", function, iterables, options, ordered=False).as_list()


# fmt: off
@overload
def imap(
    function: Callable[[T], Later[R]], items: Iterable[T], /, *,
    ordered: Yes = ..., errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[R]: ...
@overload
def imap(
    function: Callable[[T], R], items: Iterable[T], /, *,
    ordered: Yes = ..., errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[R]: ...
@overload
def imap(
    function: Callable[..., R], first: Items, second: Items, /, *more: Items,
    ordered: Yes = ..., errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[R]: ...
@overload
def imap(
    function: Callable[[T], R], /, *iterables: Items,
    ordered: Yes = ..., prepare: Callable[..., T], errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[R]: ...
@overload
def imap(
    function: Callable[..., Many[R]], /, *iterables: Items,
    batch_size: int, prepare: Function | None = ..., errors: Raise = ..., ordered: Yes = ...,
    **options: Unpack[MapOptions],
) -> Results[R]: ...
@overload
def imap(
    function: Callable[[T], Later[R]], items: Iterable[T], /, *,
    ordered: Yes = ..., errors: Errors, **options: Unpack[MapOptions],
) -> Results[R | Exception]: ...
@overload
def imap(
    function: Callable[[T], R], items: Iterable[T], /, *,
    ordered: Yes = ..., errors: Errors, **options: Unpack[MapOptions],
) -> Results[R | Exception]: ...
@overload
def imap(
    function: Callable[..., R], first: Items, second: Items, /, *more: Items,
    ordered: Yes = ..., errors: Errors, **options: Unpack[MapOptions],
) -> Results[R | Exception]: ...
@overload
def imap(
    function: Callable[[T], R], /, *iterables: Items,
    ordered: Yes = ..., prepare: Callable[..., T], errors: Errors, **options: Unpack[MapOptions],
) -> Results[R | Exception]: ...
@overload
def imap(
    function: Callable[..., Many[R]], /, *iterables: Items,
    ordered: Yes = ..., batch_size: int, prepare: Function | None = ..., errors: Errors, **options: Unpack[MapOptions],
) -> Results[R | Exception]: ...
@overload
def imap(
    function: Callable[[T], Later[R]], items: Iterable[T], /, *,
    ordered: No, errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[tuple[int, R]]: ...
@overload
def imap(
    function: Callable[[T], R], items: Iterable[T], /, *,
    ordered: No, errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[tuple[int, R]]: ...
@overload
def imap(
    function: Callable[..., R], first: Items, second: Items, /, *more: Items,
    ordered: No, errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[tuple[int, R]]: ...
@overload
def imap(
    function: Callable[[T], R], /, *iterables: Items,
    ordered: No, prepare: Callable[..., T], errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[tuple[int, R]]: ...
@overload
def imap(
    function: Callable[..., Many[R]], /, *iterables: Items,
    ordered: No, batch_size: int, prepare: Function | None = ..., errors: Raise = ..., **options: Unpack[MapOptions],
) -> Results[tuple[int, R]]: ...
@overload
def imap(
    function: Callable[[T], Later[R]], items: Iterable[T], /, *,
    ordered: No, errors: Errors, **options: Unpack[MapOptions],
) -> Results[tuple[int, R | Exception]]: ...
@overload
def imap(
    function: Callable[[T], R], items: Iterable[T], /, *,
    ordered: No, errors: Errors, **options: Unpack[MapOptions],
) -> Results[tuple[int, R | Exception]]: ...
@overload
def imap(
    function: Callable[..., R], first: Items, second: Items, /, *more: Items,
    ordered: No, errors: Errors, **options: Unpack[MapOptions],
) -> Results[tuple[int, R | Exception]]: ...
@overload
def imap(
    function: Callable[[T], R], /, *iterables: Items,
    ordered: No, prepare: Callable[..., T], errors: Errors, **options: Unpack[MapOptions],
) -> Results[tuple[int, R | Exception]]: ...
@overload
def imap(
    function: Callable[..., Many[R]], /, *iterables: Items,
    ordered: No, batch_size: int, prepare: Function | None = ..., errors: Errors, **options: Unpack[MapOptions],
) -> Results[tuple[int, R | Exception]]: ...
# fmt: on
def imap(function: Function, /, *iterables: Items, ordered: bool = True, **options: Any) -> Results[Any]:
    """Call a function, task or resident on each item, each call under a lease, and yield the results.

    It reads the items only a bounded way ahead of its consumer. Closing or dropping it ends its calls.

    ordered: with False, it yields `(index, result)` as calls end.
    errors: with "return", a failed call gives its exception as its result, and the others go on.
    resume: a folder in which results are stored. A call whose result is there does not run again.
    batch_size: the function gets lists of up to this many items, and returns as many results.
    prepare: a function that runs on each item first, on a CPU. Its result is the function's argument.
    client: where it runs. Default: the open client, or else a local cluster of its own.
    simulate: GPUs to simulate in that cluster.
    progress: with False, there is no progress bar.

    It also takes the options of `task`, and Dask's `retries`, `priority` and `workers`.
    """
    if not isinstance(ordered, bool):
        raise InputError(f"ordered={ordered!r} must be True or False.")
    return Plan("gpulease.imap", function, iterables, options, ordered=ordered).results()
