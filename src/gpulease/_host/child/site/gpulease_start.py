"""Imported once as Python starts: by sitecustomize, or by gpulease.pth where a job has replaced PYTHONPATH."""

import sys

_hook = __import__("gpulease_hook")
_hook.install()
if _hook.has_caps() and sys.version_info[0] > 2:
    __import__("gpulease_caps").install()
