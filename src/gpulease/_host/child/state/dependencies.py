"""What all calls of a map depend on besides their function. Only the process that makes them can tell `resume`."""

import functools
import sys
from typing import NamedTuple

from gpulease._host.child.sources import users_file
from gpulease._host.child.state.file_marks import Marks


class Dependencies(NamedTuple):
    files: Marks  # That models were loaded from
    libraries: frozenset[str]  # By the names under which they are imported
    streams: frozenset[str]  # The global random streams that were drawn from


def imported_libraries() -> frozenset[str]:
    return _libraries(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _libraries(_: int) -> frozenset[str]:
    names = {name for name in list(sys.modules) if "." not in name and not name.startswith("_")}
    return frozenset(name for name in names - sys.stdlib_module_names - {"gpulease"} if not users_file(name))
