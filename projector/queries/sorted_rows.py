"""Streams the sorted result of a query from several shards."""

import heapq
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Connection, Executable, Row

from ...schemas.postgres.pipeline import Parameters
from ..storage.shards import iterate_shards


def stream_sorted_rows(
    connection: Connection,
    query: Executable,
    parameters: Parameters,
    sort_key: Callable[[Row[*tuple[Any, ...]]], tuple[Any, ...]],
    chunk_size: int,
    partition_ids: Iterable[int] | None = None,
) -> Generator[Row[*tuple[Any, ...]]]:
    """Merges a cursor on each shard. `sort_key` must be equivalent to the ORDER BY of `query`."""
    options = {"yield_per": chunk_size}
    with ExitStack() as stack:
        cursors = [
            stack.enter_context(connection.execute(query, parameters, execution_options=options))
            for _ in iterate_shards(connection, partition_ids)
        ]
        yield from heapq.merge(*cursors, key=sort_key)
