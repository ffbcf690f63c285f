"""Python runs this at start-up. It may be any Python, with or without gpulease installed."""

import os
import sys


def _start():
    # type: () -> None
    __import__("gpulease_start")
    # This file hides any sitecustomize that would have run, so run that too.
    here = os.path.dirname(__file__)
    path = sys.path[:]
    this = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in path if entry != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.path.insert(min(path.index(here), len(sys.path)), here)
        sys.modules.setdefault(__name__, this)


_start()
