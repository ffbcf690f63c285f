"""One command, run for each combination of values from flags or a CSV file. Whatever a value holds, it stays text."""

import csv
import io
import itertools
import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from tree_sitter import Node

from gpulease._host.calls import programs
from gpulease._jobs.plan import masks
from gpulease._jobs.plan.flags import spell
from gpulease._jobs.plan.grammar import (
    ancestors,
    command_of,
    contents_of,
    ending_of_line,
    ending_of_text,
    literal,
    parse,
)
from gpulease._jobs.plan.plan import LONGEST_LABEL, MOST_JOBS, CommandOptions, Job, Plan
from gpulease._jobs.plan.text import count_assignments, line_of, read_text
from gpulease._model.errors import InputError
from gpulease._model.text import plural

_NAME = r"[^\W\d][\w.-]*"
_HARMLESS = re.compile(r"[\w@%+=:,./-]+")
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})")
_LIKE_A_RANGE = re.compile(r"-?\d[\d.e-]*\.\.[\d.e-]*\d")
_STAND_IN = "0a_value"
_ESCAPES: dict[str, Callable[[str], str]] = {
    "word": shlex.quote,
    "raw_string": lambda value: value.replace("'", "'\\''"),
    "string_content": lambda value: re.sub(r'([\\"$`])', r"\\\1", value),
}
_DELIMITERS = ",;\t|"

Quote = Callable[[str], str]


class _Table(NamedTuple):
    names: list[str]
    rows: list[list[str]]


def name_of(words: Sequence[str]) -> str:
    return f"sweep of {os.path.basename(programs.program_of(' '.join(words))) or 'a command'}"


def plan_sweep(words: Sequence[str], params: Sequence[str], files: Sequence[str], options: CommandOptions) -> Plan:
    plan = Plan(name_of(words))
    wanted = {name for word in words for name in re.findall(r"(?<![${])\{([^{}]+)\}", word)}
    tables = [*(_read_table(file, wanted, plan) for file in files), *(_parse_param(each, plan) for each in params)]
    names = [name for table in tables for name in table.names]
    command = _Command(words, names)
    count = math.prod(len(table.rows) for table in tables)
    if count > MOST_JOBS:
        raise InputError(f"This sweep has {count:,} jobs, and a run may have {MOST_JOBS:,}. Split it.")
    _check_flags(options, names)
    command.note_doubts(names, plan)
    for line, rows in enumerate(itertools.product(*(table.rows for table in tables)), 1):
        values = dict(zip(names, itertools.chain(*rows), strict=True))
        label = ", ".join(f"{name}={value}"[:LONGEST_LABEL] for name, value in values.items())
        _add(plan, line, label, command.filled(values), command.ending, options)
        plan.jobs[-1].params = tuple(values.items())
    plan.all_at_once = "all combinations."
    masks.note_misfits(plan)
    return plan


def plan_one(words: Sequence[str], options: CommandOptions) -> Plan:
    """Plan a single command. With no parameters, braces mean nothing."""
    plan = Plan("The command")
    text = line_of(words)
    _add(plan, 0, "", text, ending_of_text(text), options)
    return plan


def _add(plan: Plan, line: int, label: str, text: str, ending: str, options: CommandOptions) -> None:
    job = Job(line=line, label=label, text=text, command=text, options=options, digest=options.env_digest)
    if "_VISIBLE_DEVICES=" in text:
        source = os.fsencode(text)
        masks.lease(job, source, contents_of([parse(source)]), plan)
    else:
        job.options = options.for_command(text)
    job.command += ending
    plan.add(job)


def _check_flags(options: CommandOptions, names: Sequence[str]) -> None:
    for flag, value in options.flags.items():
        for name in names:
            if f"{{{name}}}" in str(value):
                remedy = f" To set a variable, start the command with NAME={{{name}}}." if flag == "env" else ""
                raise InputError(f"{{{name}}} is filled in only in the command, not in {spell(flag)}.{remedy}")


def _parse_param(param: str, plan: Plan) -> _Table:
    name, equals, text = param.partition("=")
    if not equals or not re.fullmatch(_NAME, name):
        raise InputError(f"--param {param!r} is not NAME=VALUES. Write it as lr=0.1,0.01 or seed=1..3.")
    if re.search(r"(^|,) *(,|$)", re.sub(r'"[^"]*"', "x", text)):
        raise InputError(f'--param {name} has an empty value. If you mean that, write "" for it, inside single quotes.')
    try:
        items = next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:
        raise InputError(f"--param {name} has a stray quote or line end. Quote such a value as in CSV.") from None
    for item in (item for item in items if f'"{item}"' not in text):
        if any(item.count(opening) != item.count(closing) for opening, closing in ("[]", "()", "{}")):
            quoted = f"""--param '{name}="[1,2]","[3,4]"'"""
            plan.note(0, f"{item} is one value of {name}. Quote those that hold commas, as in {quoted}.", "brackets")
        elif re.fullmatch(r"\{\d+\.\.\d+\}|[\d.e-]+( +[\d.e-]+)+", item):
            plan.note(0, f"{item} is one value of {name}. For several, write 1,2,3 or 1..3.", "one value")
    values = itertools.chain(*([item] if f'"{item}"' in text else _expand_range(item, name) for item in items))
    rows = [[value] for value in itertools.islice(values, MOST_JOBS + 1)]
    if len(rows) > MOST_JOBS:
        raise InputError(f"--param {name} has more than {MOST_JOBS:,} values, the most that a run may have. Split it.")
    return _Table([name], rows)


def _expand_range(item: str, name: str) -> Iterator[str]:
    if ends := _RANGE.fullmatch(item):
        first, last = map(int, ends.groups())
        width = max(len(end) if re.match(r"-?0\d", end) else 0 for end in ends.groups())
        step = 1 if last >= first else -1
        return (f"{number:0{width}}" for number in range(first, last + step, step))
    if _LIKE_A_RANGE.fullmatch(item):
        raise InputError(f"--param {name}: a range is two whole numbers, as in 1..3, not {item}. List the values.")
    return iter([item])


class _Command:
    """A command with placeholders. A lone word, or one after `sh -c`, is a shell line. Others are plain arguments."""

    def __init__(self, words: Sequence[str], names: Sequence[str]) -> None:
        name = "|".join([*map(re.escape, names), _NAME])
        self._placeholder = re.compile(rf"\{{(\{{(?:{name})\}})\}}|(?<!\$)\{{({name})\}}")
        self._words = words
        self._check_names(names)
        has_shell = [os.path.basename(word) in programs.SHELLS for word in words]
        self._quotes = [
            self._quotes_in(word)
            if len(words) == 1 or (any(has_shell[:number]) and re.fullmatch(r"-[a-z]*c", words[number - 1]))
            else {}
            for number, word in enumerate(words)
        ]
        self._assignments = count_assignments(words)
        root = parse(os.fsencode(self.filled(dict.fromkeys(names, _STAND_IN))))
        self._contents = contents_of([root])
        self.ending = ending_of_line(root, self._contents)

    def note_doubts(self, names: Sequence[str], plan: Plan) -> None:
        text = " ".join(self._words)
        for name in map(re.escape, names):
            as_variable = "" if re.search(rf"(^|[\s;]){name}=", text) else rf"|\${name}\b|\$\{{{name}\}}"
            if found := re.search(rf"(?<!\$)\{{{name}[:!][^\s{{}}]*\}}{as_variable}", text):
                plan.note(0, f"{found[0]} is not filled in. Only a name in plain braces is.")
        for word in (literal(word) for word, appends in self._contents.targets() if not appends):
            if _STAND_IN not in word and "$" not in word:
                plan.note(0, f"each job replaces {word}. Put the parameters in that name.")
        if self._words[-1] in ("--resume", "--dry-run"):
            plan.note(0, f"{self._words[-1]} goes to your command. If it is for gpulease, put it before --.")

    def filled(self, values: Mapping[str, str]) -> str:
        words = [self._fill(word, quotes, values) for word, quotes in zip(self._words, self._quotes, strict=True)]
        return line_of(words, self._assignments)

    def _fill(self, word: str, quotes: Mapping[int, Quote], values: Mapping[str, str]) -> str:
        return self._placeholder.sub(lambda found: found[1] or quotes.get(found.start(), str)(values[found[2]]), word)

    def _check_names(self, names: Sequence[str]) -> None:
        used = [found[2] for word in self._words for found in self._placeholder.finditer(word) if found[2]]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"The sweep has two parameters named {name}. Give all its values in one place.")
        for name in used:
            if name not in names and re.match(r"gpu|device|cuda", name, re.IGNORECASE):
                raise InputError(f"Each job sees only the GPU that it leases, as number 0. Write 0 for {{{name}}}.")
            if name not in names:
                raise InputError(
                    f"The command has {{{name}}}, but the parameters are: {', '.join(names)}. "
                    f"If the braces belong to the command, write {{{{{name}}}}}."
                )
        for name in names:
            if name not in used:
                raise InputError(
                    f"The command does not use {name}. Put {{{name}}} in it, or remove that parameter or column."
                )

    def _quotes_in(self, line: str) -> dict[int, Quote]:
        """Return how to quote a value at each place of a shell line."""
        places = [found for found in self._placeholder.finditer(line) if found[2]]
        root = parse(os.fsencode(self._placeholder.sub(lambda found: "x" * len(os.fsencode(found[0])), line)))
        quotes: dict[int, Quote] = {}
        for found in places:
            start = len(os.fsencode(line[: found.start()]))
            node = root.descendant_for_byte_range(start, start + 1)
            if not node or root.has_error or _is_read_again(node) or line[: found.start()].endswith("\\"):
                quotes[found.start()] = _only_harmless
            else:
                quotes[found.start()] = _ESCAPES.get(node.type, _only_harmless)
        return quotes


def _is_read_again(node: Node) -> bool:
    """Return whether the shell reads this place twice, so that one level of quotes is not enough."""
    for outer in ancestors(node):
        runs_text = outer.type == "command" and command_of(outer).name in masks.RUN_TEXT
        if runs_text or outer.type in ("expansion", "arithmetic_expansion") or outer.children[0].type == "`":
            return True
    return False


def _only_harmless(value: str) -> str:
    if not _HARMLESS.fullmatch(value):
        raise InputError(
            f"The shell would read the value {value[:60]!r} as code at its place in the command. "
            "Give it to a program as an argument."
        )
    return value


def _read_table(file: str, wanted: Set[str], plan: Plan) -> _Table:
    """Read a CSV file as a spreadsheet saves it. The names in the command, `wanted`, tell its delimiter."""
    try:
        with open(file, "rb") as stream:
            text = read_text(stream, file).decode()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give --params a CSV file.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8. Save it as CSV UTF-8.") from None
    text = re.sub(r"\A\"?sep=.\"?(?=[\r\n])", "", text)  # Excel's hint
    first = re.search(r"[^\r\n]*\w[^\r\n]*", text[:100_000])
    cells = {each: {cell.strip('" ') for cell in (first[0] if first else "").split(each)} for each in _DELIMITERS}
    delimiter = max(_DELIMITERS, key=lambda each: (len(cells[each] & wanted), len(cells[each])))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        filled = (row for row in reader if any(cell.strip() for cell in row))
        header = [cell.strip() for cell in next(filled, [])]
        if header and wanted.isdisjoint(header):
            found = ", ".join(filter(None, header))[:200]
            raise InputError(f"The first row must name the columns as the command does, but it has: {found}.")
        rows = []
        for row in filled:
            rows.append(_values(row, header))
            if len(rows) > MOST_JOBS:
                raise InputError(f"A run may have {MOST_JOBS:,} jobs. Split the file.")
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: This is not CSV ({error}). Check its quotes.") from None
    except InputError as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}") from None
    if not rows:
        raise InputError(f"{file} has no values. Put the names in its first row, and one job in each row below.")
    _note_odd_values(file, rows, plan)
    return _Table([os.fsdecode(name.encode()) for name in header if name], rows)


def _values(row: list[str], header: list[str]) -> list[str]:
    columns = {number for number, name in enumerate(header) if name}
    unnamed = [cell.strip() for number, cell in enumerate(row) if number not in columns]
    has_row_number = not header[0] and row[0].isdigit()  # As pandas and R write it
    if len(row) <= max(columns) or any(unnamed[has_row_number:]):
        raise InputError(
            f"This row has {plural(len(row), 'cell')}, but the first names {plural(len(columns), 'column')}. "
            "Name each column, and put a value that holds the delimiter in double quotes."
        )
    if [cell.strip() for cell in row] == header:
        raise InputError("This row repeats the names of the columns. Remove it.")
    return [os.fsdecode(row[number].encode()) for number in sorted(columns)]


def _note_odd_values(file: str, rows: list[list[str]], plan: Plan) -> None:
    for value in (value for row in rows for value in row):
        if re.fullmatch(r"-?[\d.\s]+,[\d.]+([eE][+-]?\d+)?", value):
            plan.note(0, f"{file} has the value {value}, which the command gets with its comma.", "comma")
        elif value != value.strip():
            plan.note(0, f"{file} has the value {value!r}, which the command gets with its spaces.", "spaces")
        elif not value:
            plan.note(0, f"{file} has an empty cell, which the command gets as empty text.", "empty")
