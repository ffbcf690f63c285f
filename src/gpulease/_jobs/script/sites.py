"""The places in a script that report to the planner, and what is known of them before it runs."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import masks
from gpulease._jobs.plan.grammar import NAME, Contents, Edit, contents_of, has_side_effect, lies_in, splice
from gpulease._jobs.plan.looks import FileAccess
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.plan.text import as_str
from gpulease._jobs.script.order import Role
from gpulease._model.lease import MASK_VARIABLES

Template = list[str | int]  # Text, and the numbers of the values that go between

WORD = re.compile(r"[\w.:-]+")  # That may be the name of a function
MENTION = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)", re.ASCII)
_SET_FOR_A_JOB = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|SLURMD?_\w+|HOSTNAME|\w+_NUM_THREADS"
)
_OWN_TO_A_SHELL = re.compile(r"\$\{?([-_?!]\}?$|BASHPID|BASH_SUBSHELL|PIPESTATUS|(EPOCH)?SECONDS\b|EPOCHREALTIME)")
_SETS_MASK = re.compile(rb"""_VISIBLE_DEVICES=["']?$""")
_SECRET = re.compile(r"(\b|_)(KEY|TOKEN|SECRET|PASSWORD)\b", re.IGNORECASE)
_MANY_WORDS = re.compile(r"(?<=\[)@(?=\])|(?<=\$)@|(?<=\$\{)@")
_NEEDS_ITS_PLACE = re.compile(r"""["'\\~]|\[[@*]\]|\$\{?[@*]|[@*]\}""")
_NAME_FILES = programs.FILE_TOOLS | programs.EDITORS | {"cd"}
_BRACES = str.maketrans({"{": "{{", "}": "}}"})
_PLAIN_VALUE = re.compile(r"[\w@%+=:,./ *?\[\]-]*")


class Function(NamedTuple):
    text: str
    contents: Contents
    leased: str  # With its masks set aside
    masks: list[str]

    @classmethod
    def of(cls, node: Node, source: bytes) -> Function:
        span = range(node.start_byte, node.end_byte)
        contents = contents_of(node.named_children[1:])
        return cls(as_str(source[span.start : span.stop]), contents, *masks.set_aside_in(source, span, contents))


def functions_named(names: Iterable[str], functions: Mapping[str, Function]) -> dict[str, Function]:
    """Return the functions of these names, and those that they may call."""
    found: dict[str, Function] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in functions and name not in found:
            found[name] = functions[name]
            pending += WORD.findall(functions[name].text)
    return found


class Statement(NamedTuple):
    """A statement of the main script."""

    start: int  # Its first byte
    loop_lines: range  # Empty unless it is a loop


@dataclass(slots=True)
class Site:
    line: int  # 0 in sourced or evaluated text, which takes the line that it was reached from
    options: CommandOptions | None = None  # None: those of the call
    text: str = ""  # A loop's variable, a function's name, or a message
    look: FileAccess | None = None
    function: Function | None = None
    job: JobText | None = None
    statement: Statement | None = None  # What must be one job if this cannot be spread. None: the call that led here
    is_entry: bool = False  # It calls a function, or reads more text.
    is_timing: bool = False  # It starts to measure time.
    spare: Callable[[], str] | None = None  # Gives the code that records the rest of the script as one job


@dataclass
class Facts:
    """What is known of all the text that has been rewritten."""

    obstacles: Mapping[int, str]  # Why the statement that starts at each of these bytes cannot be spread
    statement: Statement | None = None  # The one that is being rewritten
    sites: list[Site] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)
    words: Counter[str] = field(default_factory=Counter)
    mentions: Counter[str] = field(default_factory=Counter)
    assigned: set[str] = field(default_factory=set)
    exported: set[str] = field(default_factory=set)
    exported_once: set[str] = field(default_factory=set)  # By a line of its own, which reports the value
    prefixes: set[str] = field(default_factory=set)  # Set for one command, which may be a function
    from_options: set[str] = field(default_factory=set)  # The variables of #gpulease lines
    may_have_functions: bool = False
    uses_process_ids: bool = False
    computes_names: bool = False  # It may assign to a variable without naming it.
    uses_status: bool = False

    def add(self, site: Site) -> int:
        site.statement = self.statement
        self.sites.append(site)
        return len(self.sites) - 1

    def is_constant(self, name: str) -> bool:
        """Return whether it is set only once. No job's record need hold it, which would make many exports slow."""
        return name in self.exported_once and self.words[name] == self.mentions[name] + 1 and not self.computes_names

    def only_queries(self, contents: Contents, *, strictly: bool = False) -> bool:
        """Return whether the code could run as set-up, with the functions that it calls."""
        called = functions_named((each.name for each in contents.commands), self.functions)
        parts = [contents, *(each.contents for each in called.values())]
        return not any(any(part.targets()) for part in parts) and all(
            each.name in self.functions
            or each.is_query
            or each.changes_shell
            or (not strictly and each.name in ("mkdir", "wait"))
            for part in parts
            for each in part.commands
        )

    def is_left_to_the_job(self, name: str) -> bool:
        is_set_for_it = name in self.from_options or _SET_FOR_A_JOB.fullmatch(name)
        return bool(programs.LEASE_VARIABLES.fullmatch(name) or (is_set_for_it and name not in self.assigned))


class Value(NamedTuple):
    """An expansion in a job, which set-up evaluates."""

    start: int
    end: int
    expression: str
    is_hoisted: bool  # The job gets the result in a variable of its own, and so needs nothing else for it.
    is_quoted: bool
    is_shown: bool
    is_secret: bool


class JobText:
    """A statement that is a job, as a pattern for each time that it is reached."""

    def __init__(
        self,
        source: bytes,
        span: range,
        contents: Contents,
        facts: Facts,
        swaps: list[Edit],
        *,
        is_background: bool,
        whole: str = "",
    ) -> None:
        """Make the pattern. `swaps` replace parts of it when it runs, and `whole` says why it cannot be spread."""
        self._source = source
        self.ending = ""  # Code that follows it
        self.role: Role | None = None  # Once it is known, if no value can change it
        self.is_background = is_background
        self.is_guard = self.is_conditional = self.is_timed = self.is_spare = False
        self.whole = whole
        self.has_background = bool(contents.backgrounds)
        self.checked: Container[str] | None = ()  # The functions whose changes need not last. None: all
        self.lines = source.count(b"\n", span.start, span.stop)
        self.remark = ""
        mask_words = masks.settings(contents)
        self.places_by_hand = masks.places_by_hand(contents)
        self.values = (
            _values(source, contents, facts, mask_words, is_background, bool(whole)) if contents.expansions else []
        )
        self.commands = [
            (each.name, [self._template(word.start_byte, word.end_byte) for word in each.words])
            if "$" in each.name or each.name in _NAME_FILES or programs.is_query(each.name, ())
            else (each.name, [])
            for each in contents.commands
        ]
        self.called = [each.name for each in contents.commands if not each.is_contained]
        self.targets = [(self._template(word.start_byte, word.end_byte), adds) for word, adds in contents.targets()]
        self.masks = [self._template(word.start_byte, word.end_byte) for word in mask_words]
        shown = self._template(span.start, span.stop, only_shown=True)
        self._shown = "".join(f"{{{part}}}" if isinstance(part, int) else part.translate(_BRACES) for part in shown)
        self.hoisted = [number for number, each in enumerate(self.values) if each.is_hoisted]
        self.secrets = [number for number, each in enumerate(self.values) if each.is_secret]
        hoisted = [(each.start, each.end, f"${{__gl_{n}}}") for n, each in enumerate(self.values) if each.is_hoisted]
        self.code = as_str(splice(source, span, [*swaps, *hoisted, *masks.renamings(source, mask_words)]))
        left = re.sub(r"\$\{__gl_\d+\}", "", self.code) if hoisted else self.code
        is_open = any("$" in name or name in ("eval", "let", "source", ".") for name, _ in self.commands)
        self.needs_variables = is_open or any(mark in left for mark in ("$", "((", "[["))
        self.passes_values_on = is_open or bool("$" in self.code and any(map(masks.passes_on, contents.commands)))

    def shown(self, values: Sequence[str]) -> str:
        return self._shown.format(*map(_quoted, self.values, values))

    def words(self, template: Template, values: Sequence[str]) -> list[str]:
        """Expand one word, near enough to what bash makes of it to tell which files it names."""
        is_split = any(isinstance(part, int) and not self.values[part].is_quoted for part in template)
        parts = (part.replace('"', "").replace("'", "") if isinstance(part, str) else values[part] for part in template)
        word = "".join(parts)
        return word.split() if is_split else [word]

    def _template(self, start: int, end: int, *, only_shown: bool = False) -> Template:
        parts: Template = []
        for number, value in enumerate(self.values):
            if start <= value.start < end and (value.is_shown or not only_shown):
                parts += [as_str(self._source[start : value.start]), number]
                start = value.end
        return [*parts, as_str(self._source[start:end])]


def _quoted(place: Value, value: str) -> str:
    if _PLAIN_VALUE.fullmatch(value):
        return value
    return re.sub(r'([\\"$`])', r"\\\1", value) if place.is_quoted else shlex.quote(value)


def _values(
    source: bytes, contents: Contents, facts: Facts, mask_words: list[Node], is_background: bool, is_whole: bool
) -> list[Value]:
    """Return the expansions that set-up can evaluate for the job. The others are left to the job itself."""
    own = {each.name for each in contents.assignments} | contents.counters
    changing = [each for each in contents.commands if each.changes_shell and each.name not in programs.JUMPS]
    for each in changing:
        own.update(NAME.findall(" ".join(each.arguments)) if each.name == "let" else each.leading_names)
    # What such a job does to its variables, its folder or its arguments is not plain to see.
    is_closed = bool(is_whole or changing or contents.loops or contents.functions)
    # Bash makes a subshell for anything else, and for a program's redirections, so that `$((i++))` does not last.
    is_alone = len(contents.commands) == 1 and not contents.commands[0].is_contained and not is_background
    is_builtin = is_alone and contents.commands[0].name in ("echo", "printf")
    assigned_masks = [word for word in mask_words if word.type == "variable_assignment"]
    values = []
    for node in contents.expansions:
        start = source.index(b"$", node.start_byte)
        raw = source[start : node.end_byte]
        text = as_str(raw)
        parent = node.parent.type if node.parent else ""
        names = NAME.findall(text)
        in_mask = any(word.start_byte <= start < word.end_byte for word in assigned_masks)
        # As in `--out runs/$CUDA_VISIBLE_DEVICES`, where the script's own number tells the jobs apart
        is_scripts_mask = text.strip("${}") in facts.exported.intersection(MASK_VARIABLES) and not is_closed
        is_scripts_mask &= not _SETS_MASK.search(source, max(0, start - 30), start)
        lasts = is_builtin or (is_alone and not lies_in(node, contents.redirects))
        if (
            re.search(r"\$\((?!\()|`", text)
            or any(name in own or (facts.is_left_to_the_job(name) and not is_scripts_mask) for name in names)
            or (_OWN_TO_A_SHELL.match(text) and not (text.strip("${}") in ("?", "!") and contents.uses_earlier(node)))
            or (has_side_effect(raw) and not lasts)
            or (is_closed and not re.fullmatch(r"\$\w+|\$\{\w+\}|\$\{\w+\[\$?\w+\]\}", text))
        ):
            continue
        is_one_word = node.type == "arithmetic_expansion" or text.startswith("${#") or not _NEEDS_ITS_PLACE.search(text)
        is_hoisted = is_one_word and not is_closed and (parent != "heredoc_body" or has_side_effect(raw))
        expression = f"${{{text.strip('${}')}-}}" if is_closed else _MANY_WORDS.sub("*", text)
        is_quoted = parent in ("string", "heredoc_body", "variable_assignment")
        is_secret = bool(_SECRET.search(text))
        is_shown = not (in_mask or is_secret)
        values.append(Value(start, node.end_byte, expression, is_hoisted, is_quoted, is_shown, is_secret))
    return values
