"""Prints results as tables, JSON or CSV, with control characters in user text escaped."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

import msgspec
from rich.cells import cell_len

from .invisible_text import escape_invisible

MAX_ROWS = 50

# A leading apostrophe is escaped too, so that a reader can reverse the escape.
_FORMULA_PATTERN = re.compile(r"[\t\r\n]|\s*[-=+@'\uff0b\uff0d\uff1d\uff20]")
_MONTHS = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
# Matches a boolean, an error value, or digits whose only letters can be part of a number or a date.
_LITERAL_PATTERN = re.compile(
    rf"\s*(?:true|false|#[a-z/0]+[!?]?)\s*"
    rf"|(?=.*\d)(?:[\d\W]|{_MONTHS}|(?<=[\d.])e(?=[-+]?\d)|(?<=\d)t(?=\d)|(?<=[\d ])[ap]m?\b)*+",
    re.IGNORECASE | re.DOTALL,
)
_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:[\d.]+(?:Z|[-+][\d:]+)")
_encode_json = msgspec.json.Encoder().encode


def format_plain_text(value: object) -> str:
    """Formats `value` as text, escaping characters that a terminal would interpret."""
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
    text = "" if value is None else ", ".join(value) if isinstance(value, list) else str(value)
    return escape_invisible(text)


def print_json(values: Iterable[object]) -> None:
    """Prints each value as one line of JSON."""
    sys.stdout.flush()
    sys.stdout.buffer.writelines(_encode_json(value) + b"\n" for value in values)


def print_table(rows: Sequence[Any], columns: str, limit: int | None = MAX_ROWS) -> None:
    """Prints the space-separated `columns` of each row, omitting empty columns."""
    names = columns.split()
    values = [[_get_field(row, name) for name in names] for row in rows[:limit]]
    formatted_columns = [
        _format_column(name, cells)
        for name, cells in zip(names, zip(*values, strict=True), strict=False)
        if any(cell not in (None, []) for cell in cells)
    ]
    for line in zip(*formatted_columns, strict=True):
        print("  ".join(line).rstrip())
    if len(rows) > len(values):
        print(f"... and {len(rows) - len(values):,} more; --json prints all rows")


def print_csv(rows: Iterable[object], columns: str) -> None:
    """Prints the space-separated `columns` of each row as CSV, with a header."""
    names = columns.split()
    write_row = create_csv_writer(sys.stdout, "\n")
    write_row(names)
    for row in rows:
        cells = (_get_field(row, name) for name in names)
        write_row(
            cell if isinstance(cell, int | None) else format_plain_text(cell) for cell in cells
        )


def create_csv_writer(file: TextIO, line_terminator: str) -> Callable[[Iterable[object]], object]:
    """Returns a function that writes one row to `file`, in the format of every CSV export."""
    # Quote all text, because some spreadsheets also split an unquoted cell at a semicolon.
    writer = csv.writer(file, quoting=csv.QUOTE_STRINGS, lineterminator=line_terminator)
    return lambda cells: writer.writerow(map(_format_csv_cell, cells))


def print_rows(rows: Sequence[object], columns: str, json: bool, empty_message: str = "") -> None:
    """Prints `rows` as one JSON array if `json` is set, otherwise as a table or `empty_message`."""
    if json:
        print_json([rows])
    elif rows:
        print_table(rows, columns)
    else:
        print(empty_message)


def format_count(quantity: int, noun: str) -> str:
    return f"{quantity:,} {noun}{'' if quantity == 1 else 's'}"


def escape_csv_cell(cell: object) -> object:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate or convert to another type.

    Removing one leading apostrophe restores `cell`. An ISO 8601 time with a zone is unchanged.
    """
    if not isinstance(cell, str) or _TIMESTAMP_PATTERN.fullmatch(cell):
        return cell
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) or _LITERAL_PATTERN.fullmatch(cell) else cell


def _get_field(row: Any, name: str) -> object:
    return row[name] if isinstance(row, Mapping) else getattr(row, name)


def _format_csv_cell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else escape_csv_cell(value)


def _format_column(name: str, cells: Sequence[object]) -> list[str]:
    texts = [name.upper(), *map(format_plain_text, cells)]
    width = max(map(cell_len, texts))
    if all(cell is None or type(cell) is int for cell in cells):
        return [text.rjust(width) for text in texts]
    return [text + " " * (width - cell_len(text)) for text in texts]
