"""Keeping the programs that this Python starts on its lease, and leading them to its snapshot if it has one.

A child with an environment of its own would otherwise see every GPU. This runs in any Python from 3.8 on.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpulease._host.child.site.gpulease_snapshot import Files

_SEPARATORS = str.maketrans(dict.fromkeys("/=,@\"';&|<>()`", " "))
_OF_A_LEASE = ("HOOK", "MASKS", "MAILBOX", "LEASE", "PORT", "WATCH", "MEMORY_FRACTION", "MEMORY_BYTES")


class Children:
    def __init__(self) -> None:
        self._files: Files | None = None
        self._helper = ""
        self._for_snapshot: dict[str, str] = {}

    def keep_on_lease(self, hook: Any, when_imported: Any) -> None:
        self._hook = hook
        next_execve = os.execve

        def execve(path: Any, argv: Any, env: Any) -> Any:
            if isinstance(path, int) or _is_called_by_gpulease():
                return next_execve(path, argv, env)
            words = self._led([path, *argv[1:]], None, env)
            return next_execve(words[0] if words else path, words or argv, self._with_our_variables(env))

        execve.__module__ = "os"  # So that it is pickled by its name
        execve.__qualname__ = "execve"
        os.execve = execve
        os.supports_fd.add(execve)
        when_imported("subprocess", self._take_over_popen)

    def lead_to(self, files: Files, helper: str, wrap: Any) -> None:
        """Have the helper start the programs that may need a file of this snapshot."""
        self._files = files
        self._helper = helper
        names = (name for name in os.environ if name.startswith(("GPULEASE_SNAPSHOT", "BASH_ENV")))
        self._for_snapshot = {name: os.environ[name] for name in names}
        next_system = os.system
        next_execv = os.execv

        def system(command: Any) -> Any:
            from shlex import join

            words = self._led(["/bin/sh", "-c", command, "sh"], None, None)
            return next_system(f"exec {join(words)}" if words else command)

        def execv(path: Any, argv: Any) -> Any:
            words = self._led([path, *argv[1:]], None, None)
            return next_execv(words[0], words) if words else next_execv(path, argv)

        os.system = wrap(next_system, system)
        os.execv = wrap(next_execv, execv)

    def _take_over_popen(self, subprocess: Any) -> None:
        """Step in below the constructor, so that `args` and errors still show the program's own command."""
        next_execute = subprocess.Popen._execute_child

        def execute(process: Any, args: Any, executable: Any, *more: Any) -> Any:
            if _is_called_by_gpulease():
                return next_execute(process, args, executable, *more)
            preexec, close_fds, pass_fds, cwd, env, startup, flags, shell, *rest = more
            if self._files:
                args = [args] if isinstance(args, (str, bytes, os.PathLike)) else list(args)
                given = [executable or "/bin/sh", "-c", *args] if shell else [executable or args[0], *args[1:]]
                if words := self._led(given, cwd, env):
                    args, executable, shell = words, None, False
            env = env if env is None else self._with_our_variables(env)
            more = (preexec, close_fds, pass_fds, cwd, env, startup, flags, shell, *rest)
            return next_execute(process, args, executable, *more)

        subprocess.Popen._execute_child = execute

    def _led(self, given: list[Any], cwd: Any, env: Any) -> list[str] | None:
        """Return the words that run a program through the helper, if it needs that. A Python finds its own way."""
        if not self._files:
            return None
        words = [os.fsdecode(word) for word in given]
        program = words[0]
        parts = " ".join(words).translate(_SEPARATORS).split() + [word.rpartition("/")[2] for word in words]
        has_expansion = "-c" in words and not set("*?$").isdisjoint("".join(words))
        may_be_ours = has_expansion or "cp" in parts or not self._files.names.isdisjoint(parts)
        if os.path.basename(program).startswith("python") or not may_be_ours:
            return None
        for folder in [""] if "/" in program else os.get_exec_path(env):
            path = os.path.join(os.fsdecode(cwd or ""), folder, program)
            kept = self._files.find(path)
            if self._files.is_executable(kept) if kept else os.access(path, os.X_OK):
                return [self._helper, "run", *words]
        return None  # Python has its own error for a missing program.

    def _with_our_variables(self, env: Any) -> Any:
        """Return a child's own environment, with the lease's masks and what starts the hook in a Python."""
        hook = self._hook
        masks = hook.masks()
        if not (masks or self._files):
            return env
        names = (f"GPULEASE_{name}" for name in _OF_A_LEASE)
        ours = {name: os.environ[name] for name in names if name in os.environ}
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        given = {**ours, **self._for_snapshot, **given, "PYTHONPATH": hook.python_path(given.get("PYTHONPATH"))}
        if given.get(hook.MASKS_VARIABLE) == ours.get(hook.MASKS_VARIABLE):  # Else it is for another lease.
            given.update({name: hook.value_on_lease(name, given.get(name, masks[name])) for name in masks})
        return given


children = Children()


def _is_called_by_gpulease() -> bool:
    """A gpulease inside the job may start another's jobs, and gives each the variables that it is to have."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("subprocess", "os", "gpulease_programs"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("gpulease.")
