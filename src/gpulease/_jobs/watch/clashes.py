"""Whether two jobs that use one file or port have done so in bash's order, and how to say what they did."""

import os
from collections.abc import Callable

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.index import APPENDS, CHANGES, LISTINGS, READS, REMOVALS, TESTS, WRITES
from gpulease._jobs.watch.logs import Access

_VERBS = {
    REMOVALS: "removes",
    WRITES: "writes",
    APPENDS: "adds to",
    READS: "reads",
    watch.NAMED + watch.RAN_UNWATCHED: "may use",
    TESTS + LISTINGS + watch.WANTED_FOLDER: "looks for",
    watch.MADE_FOLDER + watch.TIMED_FOLDER: "makes",
    watch.BOUND: "listens on",
    watch.CONNECTED: "connects to",
}


def is_out_of_order(earlier: Access, later: Access, end_of_earlier: Callable[[], float], margin: float) -> bool:
    """Return whether the jobs have not kept to bash's order, in which the one with `earlier` comes first.

    A test or a listing takes a moment. Anything else may last until its job ends, and the rest of that job's pass may
    need the file too, so `end_of_earlier` is about all of that pass.
    """
    look, change = (later, earlier) if earlier.kind in CHANGES else (earlier, later)
    if look.kind in LISTINGS and change.kind in APPENDS and change.detail != "-1":
        return False
    if look.kind == watch.MISSED and change.kind in APPENDS:
        return look is later and end_of_earlier() > look.time
    if look.kind == watch.MISSED and look.detail == watch.EMPTY:
        return False
    if look.kind not in TESTS + watch.LISTED:
        return end_of_earlier() > later.time
    has_seen_it = (look.kind == watch.FOUND) != (change.kind in REMOVALS)
    if look is later:
        may_differ = look.kind == watch.LISTED or not has_seen_it
        return may_differ and look.time < change.time + margin and end_of_earlier() > look.time
    return (look.kind == watch.LISTED or has_seen_it) and look.time > change.time - margin


def describe(first: Access, second: Access, name_of: Callable[[int], str]) -> str:
    """Return a sentence without its full stop."""
    path = max(first.path, second.path, key=len)
    what = shown(path) if path.startswith("/") else path.partition(" of ")[0]
    ours, theirs = (next(verb for kinds, verb in _VERBS.items() if each.kind in kinds) for each in (first, second))
    return f"{name_of(first.job)} {ours} {what}, which {name_of(second.job)} {theirs}{' too' * (ours == theirs)}"


def shown(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + "/")
    except OSError:
        return path
