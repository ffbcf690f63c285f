"""What `gpulease.inline` does to Dask's clients."""

import functools
import inspect
import sys
from typing import Any

from distributed import Client

from gpulease._dask.private.finder import Finder
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.submissions import with_values_of_futures
from gpulease._dask.tasks import inline


def submit_in_place(patches: Patches) -> None:
    """Have a client's `submit` and `map` run leased tasks here and now. Their futures are Dask's own."""
    real_submit = Client.submit
    real_map = Client.map
    named = (*inspect.signature(real_submit).parameters.values(), *inspect.signature(real_map).parameters.values())
    dasks_own = {each.name for each in named if each.kind is each.KEYWORD_ONLY}

    def runs_here(function: object) -> bool:
        is_ours = sys._getframe(2).f_globals.get("__name__", "").startswith("gpulease.")  # As for groups and studies
        return not is_ours and bool(Finder().find(function))

    def run_here(client: Any, function: Any, args: Any, options: dict[str, Any]) -> Any:
        kwargs = {name: value for name, value in options.items() if name not in dasks_own}
        block = inline.active()
        assert block
        try:
            args, kwargs = with_values_of_futures((args, kwargs))
            result = block.run(function, args, kwargs, retries=options.get("retries") or 0)
        except Exception as error:
            return real_submit(client, functools.partial(_raise, error), pure=False)
        return real_submit(client, functools.partial(_give, result), pure=False)

    def submit(client: Any, func: Any, /, *args: Any, **options: Any) -> Any:
        if runs_here(func):
            return run_here(client, func, args, options)
        return real_submit(client, func, *args, **options)

    def map_each(client: Any, func: Any, /, *iterables: Any, **options: Any) -> Any:
        if runs_here(func):
            return [run_here(client, func, args, options) for args in zip(*iterables, strict=False)]
        return real_map(client, func, *iterables, **options)

    patches.replace(Client, "submit", submit)
    patches.replace(Client, "map", map_each)


def _give(value: object) -> object:
    return value


def _raise(error: Exception) -> None:
    raise error
