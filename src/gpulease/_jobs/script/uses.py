"""What jobs name and change, going by their command lines, and whether that keeps them from running side by side.

A false alarm costs only speed, so where the words leave a doubt, the jobs keep bash's order. They do so if:

- both replace one file, or run a tool that changes something for all, such as `git checkout`
- one names a path that the other writes, or names under another flag: `--out a.pt`, and then `--init a.pt`
- they are calls with one output folder. Passes often share the folder above their own files.
- both name one port
- they differ in a word for a stage, such as train and eval
- only the later is given some path
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, starmap
from typing import NamedTuple

from gpulease._host.calls import programs
from gpulease._host.calls.files import EXTENSION, absolute, changed_by, is_output, looks_like_path, operands_in
from gpulease._host.calls.ports import ports_of
from gpulease._host.calls.reader import EITHER, UNKNOWN, Call

_STAGE = re.compile(r"(?<![a-z])(?:pre|re)?(train|test|eval|predict|infer|load|resume)")
_STAGES_OF_CALLS = ("mode=", "step=", "phase=")  # A loop over these is more often a sweep.
_SWITCH = re.compile(r"true|false|yes|no|[01]", re.IGNORECASE)
_NO_NAME = re.compile(rf"(?i:true|false|yes|no|none|null|auto)|[-+\d.,e]*|/dev/.*|.*[{UNKNOWN}{EITHER}\n].*", re.DOTALL)
_SUBCOMMAND = re.compile(r"[A-Za-z][\w-]*")
_KEY = re.compile(r"[-+]*[A-Za-z][\w./-]*(?==)")
_INPUTS = (".sh", ".py", ".yaml", ".yml", ".toml")

Use = tuple[str, str]  # A program, and its flag or the place of its argument


class Clash(NamedTuple):
    reason: str
    shared: str = ""  # A file that both replace


class Uses:
    """The files, ports and stages that one job names, or several. A key is an absolute path, or a bare name."""

    def __init__(self) -> None:
        self._named: defaultdict[str, set[Use]] = defaultdict(set)  # Also as a folder above, or a part of, a path
        self._written: defaultdict[str, set[Use]] = defaultdict(set)
        self._words: dict[str, str] = {}  # As typed, for the keys that were named whole
        self._in_paths: set[str] = set()
        self.replaced: set[str] = set()  # Files, as opposed to folders that jobs may share
        self._ports: set[str] = set()
        self._stages: dict[str, frozenset[str]] = {}  # By program
        self._flags: set[Use] = set()
        self._inputs: set[Use] = set()  # The flags that are given a path, and are no output
        self.settings: frozenset[tuple[str, str]] = frozenset()  # Of one job: all that has a value

    def update(self, other: Uses) -> None:
        for ours, theirs in ((self._named, other._named), (self._written, other._written)):
            for key, uses in theirs.items():
                ours[key] |= uses
        self._words |= other._words
        self._in_paths |= other._in_paths
        self.replaced |= other.replaced
        self._ports |= other._ports
        self._flags |= other._flags
        self._inputs |= other._inputs
        for program, stages in other._stages.items():
            self._stages[program] = self._stages.get(program, frozenset()) | stages

    def clash_with(self, earlier: Uses, *, is_call: bool) -> Clash | None:
        """Return why these must follow `earlier`, whose size costs no time. `is_call`: they are calls, not passes."""
        if shared := min(self.replaced & earlier.replaced, default=""):
            return Clash(f"both change {self._words[shared]}", shared)
        for key, uses in self._named.items():
            theirs = earlier._named.get(key)
            if theirs and (reason := self._link(key, uses, theirs, earlier, is_call=is_call)):
                return Clash(reason)
        if port := min(self._ports & earlier._ports, default=""):
            return Clash(f"both use port {port}")
        common = [program for program in self._stages if program in earlier._stages]
        differences = [self._stages[program] ^ earlier._stages[program] for program in common]
        if not common and self._stages and earlier._stages:
            differences = [_stages_in(" ".join(self._stages)) ^ _stages_in(next(reversed(earlier._stages)))]
        stages = (each for difference in differences for each in difference)
        if stage := min((each for each in stages if is_call or not each.startswith(_STAGES_OF_CALLS)), default=""):
            return Clash(f"they differ in a stage ({stage})")
        added = min((flag for program, flag in self._inputs - earlier._flags if program in common), default="")
        return Clash(f"only the later is given a path as {added}") if added else None

    def _link(self, key: str, ours: set[Use], theirs: set[Use], earlier: Uses, *, is_call: bool) -> str:
        word = self._words.get(key) or earlier._words.get(key)
        if not word:
            return ""
        if key in self._written or key in earlier._written:
            if len(ours) > 1 or ours != theirs:
                return f"one writes {word}, and the other names it"
            return f"both write to {word}" if is_call and key in self._words and key in earlier._words else ""
        if key.startswith("/"):
            is_a_file = key in self._in_paths or key in earlier._in_paths
        elif key in self._words:  # As in `--name a`, and then `--load_name a`
            is_a_file = key in earlier._words and any(_are_related(a, b) for _, a in ours for _, b in theirs)
        else:  # Or then `--init runs/a.pt`
            is_a_file = True
        is_other_role = is_a_file and {flag for _, flag in ours}.isdisjoint(flag for _, flag in theirs)
        return f"they name {word} under different flags" if is_other_role else ""

    def add_changes(self, changes: Iterable[Change], writer: str) -> None:
        """Add changed files. What different writers append to one belongs together, as a heading and its result do."""
        for change in changes:
            use = (change.program, ">") if change.replaces else (writer, ">>")
            self._add(use, change.word, change.folder, writes=True, replaces=change.replaces)

    def add_ports(self, ports: Iterable[str]) -> None:
        self._ports.update(ports)

    def add_settings(self, settings: Iterable[tuple[str, str]], folder: str) -> None:
        """Add variables or a config file's values. None is an output: it is often the folder above each job's own."""
        for name, value in settings:
            for word, _, _ in _files(_flag(name), value):
                self._add(("", _flag(name)), word, folder)

    def add_call(self, call: Call, exported: Mapping[str, str]) -> None:
        name = call.name
        for operator, word in call.redirections:
            if operator == "<":
                self._add(("", "<"), word, call.folder)
            elif call.is_inner and operator in (">", ">>", ">|"):
                self._add((">", ">"), word, call.folder, writes=True, replaces=operator != ">>")
        if not call.is_work:
            changed = dict(changed_by(name, call.arguments, call.folder))
            for word, replaces in changed.items() if call.is_inner else ():
                self._add((name, ">"), word, call.folder, writes=True, replaces=replaces)
            for word in call.arguments if programs.is_chore(name, call.arguments) and name != "mkdir" else ():
                if not word.startswith("-") and word not in changed:
                    self._add((name, "#"), word, call.folder)
            return
        program, place = programs.entry_among(call.words)
        self._stages.setdefault(program, frozenset())
        pairs = [pair for pair in _pairs(call.words[:place]) if not pair[0].startswith("#")]  # A launcher's
        pairs += [*_pairs(call.words[place:]), *((_flag(name), value) for name, value in call.prefixes.items())]
        self._ports.update(ports_of(call, exported))
        self.settings |= {pair for pair in pairs if pair[1]}
        for flag, value in pairs:
            self._flags.add((program, flag))
            for word, writes, replaces in _files(flag, value):
                self._add((program, flag), word, call.folder, writes=writes, replaces=replaces)
                if not writes and looks_like_path(word):
                    self._inputs.add((program, flag))
        self._stages[program] = self._stages[program].union(*starmap(_stages_of, chain(pairs, exported.items())))

    def _add(self, use: Use, word: str, folder: str, *, writes: bool = False, replaces: bool = False) -> None:
        whole, parts, is_path = _keys(word, folder)
        for key in (*whole, *parts):
            self._named[key].add(use)
        self._words.update(dict.fromkeys(whole, word))
        if is_path:
            self._in_paths.update(whole, parts)
        if writes and whole:
            self._written[whole[0]].add(use)
            self.replaced.update(whole[:1] if replaces else ())


def program_called(calls: Sequence[Call]) -> tuple[str, ...] | None:
    """Return what tells one program from another, if the job is one call of one. The first item is for people."""
    own = [call for call in calls if not call.is_inner and call.words and call.name not in (*programs.PRINTERS, "tee")]
    if len(own) != 1:
        return None
    (call,) = own
    entry, place = programs.entry_among(call.words)
    if not entry or UNKNOWN in entry or "-c" in call.words[:place]:
        return None
    positional = (value for flag, value in _pairs(call.words[place:]) if flag.startswith("#"))
    first = next((word for word in positional if not _NO_NAME.fullmatch(word)), "")
    may_be_wrapper = "/" not in entry and "." not in entry  # As in `timeout 1h ./train`
    subcommand = first if may_be_wrapper or _SUBCOMMAND.fullmatch(first) else ""
    wrappers = (word for word in call.words[: min(place, 2)] if _SUBCOMMAND.fullmatch(word))
    return f"{entry} {subcommand}".strip(), call.folder, *wrappers


def _pairs(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each argument with its flag, or else its place. A flag with no value has an empty one."""
    flag = ""
    is_bare = False
    place = 0
    for word in words[1:]:
        is_flag = word.startswith("-") and not _NO_NAME.fullmatch(word)
        key = _KEY.match(word)
        if is_bare and is_flag:
            yield flag, ""
        if key and not (is_bare and not word.startswith("-")):
            is_bare = False
            yield _flag(key[0]), word[key.end() + 1 :]
        elif is_flag:
            flag = _flag(word)
            is_bare = True
        elif is_bare:
            is_bare = False
            yield flag, word
        else:
            place += 1
            yield f"#{place}", word
    if is_bare:
        yield flag, ""


@lru_cache(maxsize=1024)
def _flag(word: str) -> str:
    return re.sub(r"[-./]|(?<=[a-z])(?=[A-Z])", "_", word.lstrip("-+")).lower()


@lru_cache(maxsize=4096)
def _files(flag: str, value: str) -> list[tuple[str, bool, bool]]:
    """Return each file that a value may name, whether as an output, and whether that is a single file."""
    is_path = looks_like_path(value)
    writes = is_output(flag, value)
    words = (word for word in (value.split(",") if is_path else [value]) if word == "." or not _NO_NAME.fullmatch(word))
    return [(word, writes, writes and bool(EXTENSION.search(word))) for word in words]


def _are_related(flag: str, other: str) -> bool:
    words = set(flag.split("_"))
    others = set(other.split("_"))
    return words < others or others < words or bool(_STAGE.search(flag) and not _STAGE.search(other))


def _stages_in(text: str) -> frozenset[str]:
    return frozenset(_STAGE.findall(text.lower()))


@lru_cache(maxsize=16384)
def _stages_of(name: str, value: str) -> frozenset[str]:
    """Return an option's stages. `--train_epochs 3` and `5` are one stage; `--train 0` and `1` are two."""
    flag = _flag(name)
    stages = {stage if flag.startswith("#") else f"{flag} {stage}" for stage in _stages_in(value)}
    if flag == "stage" or f"{flag}=" in _STAGES_OF_CALLS:
        stages.add(f"{flag}={value}")
    elif _STAGE.search(flag):
        stages.add(f"{flag} {value}" if _SWITCH.fullmatch(value) else flag)
    return frozenset(stages)


@lru_cache(maxsize=4096)
def _keys(word: str, folder: str) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Return the keys that a word names whole, those that are a part of it, and whether it looks like a path."""
    if _NO_NAME.fullmatch(word) and word != ".":
        return (), (), False
    path = absolute(word, folder)
    if not looks_like_path(word):
        return (path, word), (), False
    names = (name for part in word.split("/") for name in (part, EXTENSION.sub("", part)))
    parts = [name for name in names if not _NO_NAME.fullmatch(name)]
    above, name = os.path.split(path)
    parts += (f"{above}/{name[: found.start()]}" for found in re.finditer(r"(?<=.)[-_.]", name))  # It may be a prefix.
    while above.strip("/"):
        parts.append(above)
        above = os.path.dirname(above)
    return (path,), tuple(parts), True


class Change(NamedTuple):
    program: str  # Empty if the job only shows that the work before it has written the file
    word: str
    folder: str
    replaces: bool


def copied_by(program: str, arguments: Sequence[str]) -> list[str]:
    """Return the files that a tool copies, unless they look like a job's input."""
    sources = operands_in(arguments)[:-1] if program in ("cp", "rsync") else []
    return [word for word in sources if not word.endswith(_INPUTS)]
