"""Python runs this at start-up. It may be any Python 3, with or without gpulease installed."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    importlib.import_module("gpulease_caps").install()
    # This file hides any sitecustomize that would have run, so run that too.
    here = os.path.dirname(__file__)
    hidden = importlib.machinery.PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != here])
    if hidden and hidden.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


_start()
