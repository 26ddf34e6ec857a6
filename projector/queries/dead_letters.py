"""Identifies, counts and reads the stored dead letters."""

import re
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, Row, text

from ...schemas.errors import InputError
from ..storage.bulk import build_lookup_relation, encode_column_arrays
from ..storage.shards import execute_on_shards
from .sorted_rows import stream_sorted_rows

type DeadLetterRow = Row[Any]
"""The columns of `dead_letter_rows`, with `key_size` and `value_size` in bytes."""

_ID_PATTERN = re.compile(r"(\d{1,5}):(\d{1,18})(?::(\d{1,5}))?", re.ASCII)
_ID_COLUMNS = {"kafka_partition": "integer", "kafka_offset": "bigint", "generation": "integer"}
_COLUMNS = """
    kafka_partition, generation, kafka_offset, recorded_at, dismissed_at, is_json, reason, detail,
    octet_length(key) AS key_size, octet_length(value) AS value_size
"""
_SORT_KEY = "recorded_at, kafka_partition, generation, kafka_offset"
_CHUNK_SIZE = 100
_get_sort_key = attrgetter(*_SORT_KEY.split(", "))


class DeadLetterId(NamedTuple):
    partition: int
    offset: int
    generation: int = 0

    @classmethod
    def parse(cls, value: str) -> Self:
        if not (match := _ID_PATTERN.fullmatch(value.strip())):
            expected = "PARTITION:OFFSET or PARTITION:OFFSET:GENERATION, such as 3:120"
            raise InputError(f"the dead letter id is {value[:50]!r}, expected {expected}")
        return cls(*map(int, match.groups("0")))

    @classmethod
    def from_row(cls, row: DeadLetterRow) -> Self:
        return cls(row.kafka_partition, row.kafka_offset, row.generation)

    def __str__(self) -> str:
        return ":".join(map(str, self if self.generation else self[:2]))


def count_dead_letters(connection: Connection, *, is_dismissed: bool) -> int:
    query = f"SELECT count(*) FROM dead_letter_rows WHERE {_build_condition(is_dismissed)}"
    return int(connection.scalar(text(query)))


def read_dead_letter_page(
    connection: Connection,
    after: Sequence[int] | None,
    limit: int,
    *,
    is_dismissed: bool,
    max_bytes: int,
) -> Sequence[DeadLetterRow]:
    """Returns the oldest dead letters whose `sort_key` follows `after`.

    Each key and value is truncated to `max_bytes`.
    """
    time, partition_id, generation, offset = after or (-1, 0, 0, 0)
    # The index is ordered within a partition, so each partition supplies its own first rows.
    query = text(f"""
        SELECT {_COLUMNS}, ARRAY[{_SORT_KEY}] AS sort_key,
            substr(key, 1, :max_bytes) AS key, substr(value, 1, :max_bytes) AS value
        FROM (
            SELECT candidates.*
            FROM (SELECT kafka_partition AS partition_id FROM partitions) partition_ids, LATERAL (
                SELECT * FROM dead_letter_rows
                WHERE kafka_partition = partition_id AND {_build_condition(is_dismissed)}
                    AND recorded_at >= :time
                    AND ({_SORT_KEY}) > (:time, :partition_id, :generation, :offset)
                ORDER BY recorded_at, generation, kafka_offset LIMIT :limit
            ) candidates ORDER BY {_SORT_KEY} LIMIT :limit
        ) page ORDER BY {_SORT_KEY}
    """)
    position = {"time": time, "partition_id": partition_id, "generation": generation}
    parameters = {**position, "offset": offset, "limit": limit, "max_bytes": max_bytes}
    return sorted(execute_on_shards(connection, query, parameters), key=_get_sort_key)[:limit]


def stream_dead_letters(
    connection: Connection,
    ids: Collection[DeadLetterId] | None = None,
    *,
    reason: str | None = None,
    only_open: bool = False,
) -> Generator[Sequence[DeadLetterRow]]:
    """Yields the matching dead letters with whole keys and values, oldest first, in chunks."""
    source, partition_ids = "dead_letter_rows", None
    parameters: dict[str, object] = {"reason": reason}
    if ids is not None:
        source = build_lookup_relation(source, _ID_COLUMNS)
        parameters |= encode_column_arrays(_ID_COLUMNS, set(ids))
        partition_ids = {letter_id.partition for letter_id in ids}
    query = text(f"""
        SELECT {_COLUMNS}, key, value FROM {source}
        WHERE {"true" if reason is None else "reason = :reason"}
            AND {_build_condition(is_dismissed=False) if only_open else "true"}
        ORDER BY {_SORT_KEY}
    """)
    rows = stream_sorted_rows(
        connection, query, parameters, _get_sort_key, _CHUNK_SIZE, partition_ids
    )
    with closing(rows):
        yield from batched(rows, _CHUNK_SIZE, strict=False)


def check_dead_letters_exist(connection: Connection, ids: Collection[DeadLetterId]) -> None:
    source = build_lookup_relation("dead_letter_rows", _ID_COLUMNS)
    query = text(f"SELECT {', '.join(_ID_COLUMNS)} FROM {source}")
    parameters = encode_column_arrays(_ID_COLUMNS, ids)
    rows = execute_on_shards(connection, query, parameters, {item.partition for item in ids})
    if missing_ids := set(ids).difference(map(DeadLetterId.from_row, rows)):
        hint = "`orderlane dead-letters` lists those that do"
        raise InputError(f"dead letter {min(missing_ids)} does not exist; {hint}")


def read_dead_letter(connection: Connection, letter_id: DeadLetterId) -> DeadLetterRow:
    """Returns one dead letter with its whole key and value. Raises `InputError` if none exists."""
    check_dead_letters_exist(connection, [letter_id])
    [[row]] = stream_dead_letters(connection, [letter_id])
    return row


def _build_condition(is_dismissed: bool) -> str:
    """Returns the predicate of one of the table's two partial indexes."""
    return "dismissed_at IS NOT NULL" if is_dismissed else "dismissed_at IS NULL"
