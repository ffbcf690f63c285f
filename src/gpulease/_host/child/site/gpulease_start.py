"""Imported once as Python starts: by sitecustomize, or by gpulease.pth where a job has replaced PYTHONPATH."""

import os
import sys

_hook = __import__("gpulease_hook")
_hook.install()
if _hook.has_caps() and sys.version_info[0] > 2:
    __import__("gpulease_caps").install(__import__("gpulease_imports").when_imported)
_watcher = None
if _hook.PORT_VARIABLE in os.environ and sys.version_info >= (3, 8):
    if _hook.WATCH_VARIABLE in os.environ:
        _watcher = __import__("gpulease_audit").install(os.environ[_hook.WATCH_VARIABLE])
    __import__("gpulease_imports").when_each_is_imported(__import__("gpulease_libraries").actions(_watcher))
if "GPULEASE_SNAPSHOT" in os.environ:
    if sys.version_info >= (3, 8):
        __import__("gpulease_snapshot").install(__import__("gpulease_audit").wrap, os.environ["GPULEASE_SNAPSHOT"])
    else:
        sys.stderr.write("gpulease: a Python before 3.8 runs the present code, not the snapshot.\n")
if _watcher:
    _watcher.watch_programs()
