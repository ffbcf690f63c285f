"""A CSV of parameters, as a spreadsheet saves it."""

import csv
import io
import os
import re
from collections.abc import Set
from typing import NamedTuple

from gpulease._jobs.plan.plan import MOST_JOBS, Plan
from gpulease._jobs.plan.text import read_text
from gpulease._model.errors import InputError
from gpulease._model.units import plural

_DELIMITERS = ",;\t|"


class Table(NamedTuple):
    names: list[str]
    rows: list[list[str]]


def read_table(file: str, wanted: Set[str], plan: Plan) -> Table:
    """`wanted` are the names in the command, by which the delimiter is known."""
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
    _note_doubts(file, rows, plan)
    return Table([os.fsdecode(name.encode()) for name in header if name], rows)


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


def _note_doubts(file: str, rows: list[list[str]], plan: Plan) -> None:
    for value in (value for row in rows for value in row):
        if re.fullmatch(r"-?[\d.\s]+,[\d.]+([eE][+-]?\d+)?", value):
            plan.note(0, f"{file} has the value {value}, which the command gets with its comma.", "comma")
        elif value != value.strip():
            plan.note(0, f"{file} has the value {value!r}, which the command gets with its spaces.", "spaces")
        elif not value:
            plan.note(0, f"{file} has an empty cell, which the command gets as empty text.", "empty")
