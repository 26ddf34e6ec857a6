"""Searches a bounded number of open dead letters for an id, without decoding their values."""

import json
from typing import NamedTuple

from sqlalchemy import Connection

from ...schemas.codecs.avro_writer import write_string
from .dead_letters import DeadLetterRow, read_dead_letter_page

MAX_SEARCHED_LETTERS = 200
MAX_SEARCHED_BYTES = 4096
"""No index covers a dead letter's value, so these two limits bound the search time."""


class DeadLetterMatches(NamedTuple):
    rows: list[DeadLetterRow]
    searched_count: int
    has_unsearched_letters: bool


def search_dead_letters(connection: Connection, name: str) -> DeadLetterMatches:
    """Matches the oldest open dead letters whose value has `name` as a JSON or Avro string."""
    rows = read_dead_letter_page(
        connection, None, MAX_SEARCHED_LETTERS + 1, is_dismissed=False, max_bytes=MAX_SEARCHED_BYTES
    )
    searched_rows = rows[:MAX_SEARCHED_LETTERS]
    json_patterns = {json.dumps(name).encode(), json.dumps(name, ensure_ascii=False).encode()}
    # A JSON value can lack the header that sets `is_json`.
    all_patterns = {*json_patterns, write_string(name)}

    def contains_name(row: DeadLetterRow) -> bool:
        patterns = json_patterns if row.is_json else all_patterns
        return any(pattern in (row.value or b"") for pattern in patterns)

    matching_rows = list(filter(contains_name, searched_rows))
    return DeadLetterMatches(matching_rows, len(searched_rows), len(rows) > len(searched_rows))
