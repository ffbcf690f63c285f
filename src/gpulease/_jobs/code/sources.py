"""Finding a project's sources, with no long walk through its data."""

import os
import re
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

SHELL_ENDINGS = (".sh", ".bash")
_CODE_ENDINGS = (".py", *SHELL_ENDINGS)
_CONFIG_ENDINGS = (".yaml", ".yml", ".toml", ".gin")
_FOR_SETTINGS = re.compile(r"(\w+_)?(conf|config|configuration|cfg)s?")
_JSON_SETTINGS = re.compile(r"(conf|cfg|setting|param)[^/]*\.json$", re.IGNORECASE)
_NOT_OURS = {"__pycache__", "site-packages", "dist-packages", "node_modules", "gpulease-runs", "wandb", "mlruns"}
_MANY_FILES = 20_000  # With no source among so many, it is a folder of data.
_MANY_FOLDERS = 100  # So is one with more folders than this...
_SAMPLE = 20  # ...and no source in the first of them.
_GIT_PATIENCE = 30  # Seconds


def git(folder: str, *arguments: str) -> list[str] | None:
    """Return the parts of git's answer, or None where there is no repository or no git."""
    environ = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        try:
            answer = subprocess.check_output(
                command, env=environ, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_GIT_PATIENCE
            )
        except subprocess.TimeoutExpired:
            raise TooSlow from None
        return os.fsdecode(answer).split("\0")[:-1]
    return None


def repository_of(folder: str) -> str:
    """Return the top of the folder's git repository, or "". One that has the whole home is no project."""
    while folder not in ("/", os.path.realpath(os.path.expanduser("~"))):
        if os.path.exists(f"{folder}/.git"):
            return folder
        folder = os.path.dirname(folder)
    return ""


def is_environment(folder: str) -> bool:
    return os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")


def is_foreign(folder: str) -> bool:
    """Return whether it is hidden, or belongs to a tool rather than to the project."""
    name = os.path.basename(folder)
    return name.startswith(".") or name in _NOT_OURS or is_environment(folder)


def settings_in(folder: str) -> list[str]:
    """Return those at a project's top. Deeper down, they are as often what a job has saved."""
    with suppress(OSError), os.scandir(folder) as entries:
        return [each.path for each in entries if _is_settings(each.name) and each.is_file()]
    return []


def _is_settings(path: str) -> bool:
    """JSON is as often data or a result, so there the name decides."""
    return path.endswith(_CONFIG_ENDINGS) or bool(_JSON_SETTINGS.search(path))


def is_source(path: str, *, is_kept: bool = False) -> bool:
    """Return whether it is Python or shell code, or settings that git keeps or that lie in a folder such as `conf`."""
    if path.endswith(_CODE_ENDINGS) or (is_kept and _is_settings(path)):
        return True
    if path.endswith((*_CONFIG_ENDINGS, ".json")):
        return any(map(_FOR_SETTINGS.fullmatch, path.lower().split("/")[-5:-1]))
    if "." in os.path.basename(path) or not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False


class TooSlow(Exception):
    """The project's files cannot be listed in time."""


class Walk:
    def __init__(self, seconds: float, skipped: Collection[str] = ()) -> None:
        self._deadline = time.monotonic() + seconds
        self._seen = set(skipped)

    def sources(self, folder: str) -> Iterator[str]:
        """Yield the sources in and below a folder, even one that was to be skipped. Its path must have no links."""
        self._seen.add(folder)
        files, folders = self._list(folder)
        yield from files
        has_any = False
        for number, each in enumerate(folders):
            if number == _SAMPLE and len(folders) > _MANY_FOLDERS and not has_any:
                return
            if self.may_enter(each):
                for path in self.sources(each):
                    has_any = True
                    yield path

    def may_enter(self, folder: str) -> bool:
        return not (folder in self._seen or is_foreign(folder))

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        if time.monotonic() > self._deadline:
            raise TooSlow
        files: list[str] = []
        folders = []
        with suppress(OSError), os.scandir(folder) as entries:
            for number, entry in enumerate(entries):
                if number > _MANY_FILES and not files:
                    break
                if not entry.is_dir():
                    files += [entry.path] * (is_source(entry.path) and entry.is_file())
                elif not entry.name.startswith("."):
                    real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                    folders += [real] * (not folder.startswith(real.rstrip("/") + "/"))
        return files, sorted(folders)
