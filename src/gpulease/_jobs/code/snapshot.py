"""Taking a snapshot of a project, and storing it once."""

import glob
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpulease._host.calls.files import changed_by
from gpulease._host.calls.reader import EITHER, UNKNOWN, Call, Paths, calls_in
from gpulease._host.child.site import gpulease_snapshot
from gpulease._host.child.submitter import Snapshot
from gpulease._jobs.code.sources import (
    SHELL_ENDINGS,
    TooSlow,
    Walk,
    git,
    is_environment,
    is_source,
    repository_of,
    settings_in,
)
from gpulease._jobs.code.version import Version, version_of
from gpulease._model.errors import InputError

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Plan

FOLDER = "snapshots-1"
FUNCTIONS = "functions"  # A file with the names of the shell functions that its scripts define
WITH_INPUTS = "--snapshot is for jobs that run in your folder, and those with --inputs do not. Leave one out."
_LARGEST_NAMED = 1 << 20
_MOST_BYTES = 256 << 20
_MOST_FILES = 50_000
_LONGEST_WALK = 30  # Seconds
_MOST_COMBINED = 1000  # Values of one word
_INSTALLED = re.compile(r"/(proc|sys|dev|etc|usr|bin|sbin|lib\w*)/|.*/(site|dist)-packages/")
_OUTPUT_FLAG = re.compile(r"(.*[-_.+])?(o|out(put)?|save|dump|dst|dest|export|results?|log)([-_.]?(path|file|to))?")
_IS_SETTINGS = re.compile(
    r"(conf|cfg|param|setting|args|option|hyper)[^/]*(/[^/]*)?$|\.(ya?ml|toml|ini|gin|env|r|jl|pl|m)$", re.IGNORECASE
)
_DEFINITION = re.compile(r"^\s*(?:function\s+([\w.:-]+)|([\w.:-]+)\s*\(\s*\))", re.MULTILINE)
_REMEDY = "Start from the project's own folder, or have git ignore the folders that hold no code."


class Command(NamedTuple):
    text: str
    folder: str
    variables: Mapping[str, str]


class Contents(NamedTuple):
    """A snapshot that is not stored yet."""

    files: bytes
    names: bytes
    functions: bytes
    version: Version | None
    taken: float

    def store(self, parent: Path) -> Snapshot:
        """Write it safely to the disk, unless an equal one is there."""
        folder = parent / hashlib.sha256(self.files).hexdigest()[:24]
        try:
            if not folder.exists():
                self._write(folder)
        except OSError as error:
            if not folder.exists():  # Else another has just stored the same.
                raise InputError(f"Cannot store the snapshot in {parent}: {error.strerror}. Make room.") from None
        return Snapshot(str(folder), self.taken)

    def _write(self, folder: Path) -> None:
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        parts = {gpulease_snapshot.FILE: self.files, "names": self.names, FUNCTIONS: self.functions}
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            for name, content in parts.items():
                with open(f"{draft}/{name}", "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file)
            os.rename(draft, folder)


def take(folder: str, commands: Iterable[Command]) -> Contents:
    """Read the sources of the folder's project, and the small text files that the commands name and do not write."""
    taken = time.time()
    folder = os.path.realpath(folder)
    top = repository_of(folder)
    own = f"{top or folder}/"
    named, written, sourced = named_in(commands)
    named.update(path for path in sourced if path.startswith(own) or is_source(path))
    named = {path for path in named if path.startswith(own) or not _INSTALLED.match(path)}
    named = {path for path in named if not _is_in_environment(os.path.dirname(path), own)}
    try:
        tracked = {f"{top}/{name}" for name in (git(top, "ls-files", "-z") if top else None) or ()}
        sources = _sources(top or folder, tracked, scripts=filter(is_source, named))
    except TooSlow:
        raise InputError(f"--snapshot has not found all sources of {folder} in {_LONGEST_WALK} s. {_REMEDY}") from None
    files = _read((sources | named) - written, sources)
    index = ""
    for path, (content, mode) in files.items():
        # Only Python's writes are seen, so a file that is not plainly an input may turn out to be a job's result.
        is_data = not (path in sources or path in tracked or is_source(path) or _IS_SETTINGS.search(path))
        index += f"{path}\0{len(content)}\0{mode | gpulease_snapshot.DATA * is_data}\0"
    head = b"%s%d\n%s" % (gpulease_snapshot.HEADER, len(os.fsencode(index)), os.fsencode(index))
    scripts = (each for path, (each, _) in files.items() if path.endswith(SHELL_ENDINGS) or each.startswith(b"#!/bin"))
    return Contents(
        b"".join([head, *(content for content, _ in files.values())]),
        os.fsencode(f"/{'/'.join(sorted(set(map(os.path.basename, files))))}/"),
        os.fsencode(" ".join(sorted(functions_in(os.fsdecode(b"\n".join(scripts)))))),
        version_of(folder),
        taken,
    )


def named_in(commands: Iterable[Command]) -> tuple[set[str], set[str], set[str]]:
    """Return the files that the commands name, those that they write, and those that they source."""
    named: set[str] = set()
    written: set[str] = set()
    paths = Paths(set(), set())
    for command in commands:
        for call in calls_in(*command, paths=paths):
            named.update(_paths(_words_of(call), call.folder))
            written.update(_paths(_written_by(call), call.folder))
    return named, written, set(_paths(paths.sourced, "/"))


def commands_in(plan: "Plan") -> Iterator[Command]:
    if any(options.shipment.inputs for options in plan.options()):
        raise InputError(WITH_INPUTS)
    for job in plan.jobs:
        for text in {f"{job.set_up}\n{job.command}".strip(), job.text}:
            yield Command(text, job.shell.folder or os.getcwd(), job.variables)


def functions_in(text: str) -> set[str]:
    return {first or second for first, second in _DEFINITION.findall(text)}


def remove_unused(parent: Path, in_use: Collection[str]) -> None:
    """Remove the snapshots in `parent` whose folders are not among those `in_use`."""
    with suppress(OSError):
        kept = [each for each in parent.iterdir() if str(each) in in_use]
        for each in parent.iterdir() if kept else [parent]:
            if each not in kept and each.name != gpulease_snapshot.WRITTEN:
                shutil.rmtree(each, ignore_errors=True)


def _sources(top: str, tracked: set[str], scripts: Iterable[str]) -> set[str]:
    """Return the project's sources, and those beside each of the `scripts`, which it may import."""
    ignored = (
        git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory") if tracked else []
    )
    walk = Walk(_LONGEST_WALK, {f"{top}/{name[:-1]}" for name in ignored or () if name.endswith("/")})
    found = set(walk.sources(top))
    found.update(path for path in tracked - found if is_source(path, is_kept=True))
    found.update(settings_in(top))
    for each in sorted({os.path.dirname(script) for script in scripts if script not in found}):
        found.update(walk.sources(each) if _may_be_project(each) else ())
    return found


@cache
def _is_in_environment(folder: str, project: str) -> bool:
    is_outermost = project.startswith(folder.rstrip("/") + "/")
    return not is_outermost and (is_environment(folder) or _is_in_environment(os.path.dirname(folder), project))


def _may_be_project(folder: str) -> bool:
    """Return False for a home, /tmp and the like."""
    is_home = folder == os.path.realpath(os.path.expanduser("~"))
    return folder.count("/") > 1 and not is_home


def _read(paths: Collection[str], sources: Collection[str]) -> dict[str, tuple[bytes, int]]:
    if len(paths) > _MOST_FILES:
        raise InputError(f"A snapshot may have {_MOST_FILES:,} files, and this has {len(paths):,}. {_REMEDY}")
    files = {}
    total = 0
    for path in sorted(paths):
        with suppress(OSError):
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or (path not in sources and status.st_size > _LARGEST_NAMED):
                continue
            total += status.st_size
            if total > _MOST_BYTES:
                raise InputError(f"A snapshot may have {_MOST_BYTES >> 20} MiB, and is past that at {path}. {_REMEDY}")
            with open(path, "rb") as file:
                content = file.read()
            if path in sources or b"\0" not in content or content.startswith((b"\xff\xfe", b"\xfe\xff")):
                files[path] = content, stat.S_IMODE(status.st_mode)
    return files


def _words_of(call: Call) -> Iterator[str]:
    """Yield what may be paths, also in --config=a.yaml,b.yaml and @arguments.txt."""
    read = (word for operator, word in call.redirections if operator == "<")
    for word in (*call.words, *call.prefixes.values(), *read):
        yield word
        yield from re.split("[=,@]", word)


def _written_by(call: Call) -> Iterator[str]:
    yield from (word for operator, word in call.redirections if operator.startswith(">"))
    yield from (word for word, _ in changed_by(call.name, call.arguments, call.folder))
    for word, following in zip(call.arguments, [*call.arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if (equals or flag.startswith("-")) and _OUTPUT_FLAG.fullmatch(flag.lower()):
            yield from (each for each in [value if equals else following] if not is_source(each))


def _paths(words: Iterable[str], folder: str) -> Iterator[str]:
    """Yield the files that the words may stand for, with no links in their folders. An unknown part fits any."""
    for word in words:
        for each in word.split(EITHER)[:_MOST_COMBINED]:
            path = os.path.join(folder, os.path.expanduser(each.replace(UNKNOWN, "*"))).replace(UNKNOWN, "*")
            is_pattern = glob.has_magic(each.replace(UNKNOWN, "*")) and os.path.splitext(each)[1][1:].isalnum()
            for found in glob.glob(path) if is_pattern and not os.path.exists(path) else [path]:
                if os.path.isfile(found):
                    yield os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found))
