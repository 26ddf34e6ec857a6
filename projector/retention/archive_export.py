"""Writes a batch of orders from the views to Parquet, and checks the files against the facts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import pyarrow
from sqlalchemy import Connection, text

from ...schemas.errors import OrderlaneError
from ..rules.model import decode_postings
from ..storage.archive import BATCH_FACTS, DISABLE_MEMOIZE, encode_order_keys, use_bitmap_scans
from ..storage.shards import read_view_definition
from .archive_queries import Candidate
from .location import Location
from .parquet import (
    TIMESTAMP,
    ParquetFile,
    build_schema,
    open_query,
    read_column_types,
    read_tables,
    write_tables,
)

VIEWS = (
    *("orders", "operation_facts", "order_lines", "order_charges"),
    *("ledger_entries", "operation_conflicts"),
)

_TIME_CONVERSION = " instant("
_NAME_COLUMNS = ("tenant", "lane", "order_id")
_PERSONAL_COLUMNS = frozenset({"customer_id", "payment_ref", "metadata", "attributes", "options"})
_REDACTED_COLUMNS = frozendict(
    {
        "party": "CASE WHEN v.account NOT IN ('customer', 'wallet') THEN v.party END",
        # These details can quote a customer id, or any other value of the decision.
        "detail": """CASE
            WHEN v.reason IN ('wrong_customer', 'invalid', 'guard_failed', 'not_allowed') THEN NULL
            ELSE v.detail
        END""",
    }
)
_BATCH_ORDERS = """(
    SELECT o.*, order_index FROM unnest(CAST('{{{keys}}}' AS bigint[]))
        WITH ORDINALITY AS input (order_key, order_index), LATERAL (
        SELECT * FROM order_rows
        WHERE (order_key, kafka_partition) = (input.order_key, {partition_id:d}) OFFSET 0
    ) o
) batch"""
# The two CTEs shadow the tables in the view's definition, so that each order is read by its key.
# A lookup by order id would read that id's orders in every lane, and would include the facts that
# have no `order_key`, which stay in PostgreSQL. OFFSET 0 keeps an order's rows adjacent.
_VIEW_ROWS = """
    SELECT {select_list} FROM {batch_orders}, LATERAL (
        WITH order_rows AS NOT MATERIALIZED (SELECT batch.*),
        fact_rows AS NOT MATERIALIZED (
            SELECT * FROM fact_rows
            WHERE (order_key, kafka_partition) = (batch.order_key, batch.kafka_partition)
        )
        SELECT * FROM ({definition}) view_rows
        WHERE (order_id, lane, tenant) = (batch.order_id, batch.lane, batch.tenant)
        OFFSET 0
    ) v
"""
_POSTINGS = text(f"""
    SELECT o.currency, CAST(json_agg(postings) AS text) FROM {BATCH_FACTS}
    WHERE postings IS NOT NULL GROUP BY 1
""")
_MISMATCH_HINT = "this batch was not archived. Run `orderlane verify`"


type OrderName = tuple[str, str, str]
"""A tenant, a lane and an order id."""


class ExportedOrder(NamedTuple):
    order_key: int
    last_sequence: int
    tenant: str
    lane: str
    order_id: str


def export_orders(
    connection: Connection, partition_id: int, candidates: Sequence[Candidate], directory: Location
) -> tuple[list[ExportedOrder], dict[str, ParquetFile]]:
    """Writes `<view>.parquet` for each view. `candidates` must come from the same snapshot."""
    connection.execute(DISABLE_MEMOIZE)
    sequences = {candidate.order_key: candidate.last_sequence for candidate in candidates}
    # COPY accepts no parameters. Only integers are interpolated.
    keys = ",".join(f"{key:d}" for key in sequences)
    batch_orders = _BATCH_ORDERS.format(keys=keys, partition_id=partition_id)
    rows = connection.execute(
        text(f"SELECT order_key, tenant, lane, order_id FROM {batch_orders} ORDER BY order_index")
    )
    orders = [ExportedOrder(key, sequences[key], *name) for key, *name in rows]
    names = pyarrow.table(
        dict(zip(_NAME_COLUMNS, zip(*(row[2:] for row in orders), strict=True), strict=True))
    )
    files = {view: _export_view(connection, view, batch_orders, names, directory) for view in VIEWS}
    _check_row_counts(directory, files["orders"], dict.fromkeys((row[2:] for row in orders), 1))
    fact_counts = {candidate.order_key: candidate.fact_count for candidate in candidates}
    expected_counts = {order[2:]: fact_counts[order.order_key] for order in orders}
    _check_row_counts(directory, files["operation_facts"], expected_counts)
    with use_bitmap_scans(connection):
        rows = connection.execute(_POSTINGS, encode_order_keys(partition_id, sequences))
        postings_by_currency: dict[str, str] = dict(rows.all())
    try:
        _check_ledger(postings_by_currency, directory, files["ledger_entries"])
    except msgspec.DecodeError as error:
        raise OrderlaneError(f"a fact has corrupt postings ({error}); {_MISMATCH_HINT}") from None
    return orders, files


def _export_view(
    connection: Connection, view: str, batch_orders: str, names: pyarrow.Table, directory: Location
) -> ParquetFile:
    """`names` has the `_NAME_COLUMNS` of each of `batch_orders`.

    Formatting times and repeating names would take a third of the query's time, so the query
    selects microseconds and each order's index instead.
    """
    columns = read_column_types(connection, view)
    columns = {name: sql for name, sql in columns.items() if name not in _PERSONAL_COLUMNS}
    definition = read_view_definition(connection, view)
    # A view that a user has redefined over another view yields timestamps.
    time_type = "bigint" if _TIME_CONVERSION in definition else TIMESTAMP
    selected_columns = {
        name: time_type if sql == TIMESTAMP else sql
        for name, sql in columns.items()
        if name not in _NAME_COLUMNS
    }
    expressions = (_REDACTED_COLUMNS.get(name, f'v."{name}"') for name in selected_columns)
    query = _VIEW_ROWS.format(
        select_list=f"batch.order_index - 1, {', '.join(expressions)}",
        batch_orders=batch_orders,
        definition=definition.replace(_TIME_CONVERSION, " ("),
    )
    schema = build_schema(columns)

    def convert_table(table: pyarrow.Table) -> pyarrow.Table:
        row_names = names.take(table["order_index"])
        arrays = [(row_names if name in _NAME_COLUMNS else table)[name] for name in columns]
        return pyarrow.table(arrays, names=list(columns)).cast(schema)

    query_schema = build_schema({"order_index": "bigint"} | selected_columns)
    with open_query(connection, query, query_schema) as tables:
        return write_tables(map(convert_table, tables), schema, directory, f"{view}.parquet")


def _check_row_counts(
    directory: Location, file: ParquetFile, expected_counts: dict[OrderName, int]
) -> None:
    actual_counts: Counter[OrderName] = Counter()
    for *name, count in _group_rows(
        directory, file, ["tenant", "lane", "order_id"], "lane", "count"
    ):
        actual_counts[tuple(name)] += count
    for key in actual_counts.keys() | expected_counts.keys():
        if (actual := actual_counts[key]) != (expected := expected_counts.get(key, 0)):
            order = f"order {key[2]!r} of tenant {key[0]!r}, lane {key[1]!r}"
            raise _build_mismatch_error(directory, file, f"{actual} rows of {order}", expected)


def _check_ledger(
    postings_by_currency: dict[str, str], directory: Location, file: ParquetFile
) -> None:
    """Compares each account's sum and entry count with the postings in `fact_rows`."""
    expected: Counter[tuple[str, str, str]] = Counter()
    actual: Counter[tuple[str, str, str]] = Counter()
    for currency, postings in postings_by_currency.items():
        amounts = defaultdict[tuple[str, str], list[int]](list)
        for transfer in chain.from_iterable(decode_postings(postings)):
            amounts[transfer.source, transfer.target].append(transfer.amount)
        for (source, target), values in amounts.items():
            for account, sign in (source, -1), (target, 1):
                expected["a sum", currency, account] += sign * sum(values)
                expected["an entry count", currency, account] += len(values)
    for currency, account, values in _group_rows(
        directory, file, ["currency", "account"], "amount", "list"
    ):
        actual["a sum", currency, account] += sum(values)
        actual["an entry count", currency, account] += len(values)
    for key in sorted(actual.keys() | expected.keys()):
        if actual[key] != expected[key]:
            problem = f"{key[0]} of {actual[key]:,} for account {key[2]} in {key[1]}"
            raise _build_mismatch_error(directory, file, problem, expected[key])


def _group_rows(
    directory: Location, file: ParquetFile, keys: list[str], column: str, function: str
) -> Iterator[tuple[Any, ...]]:
    """Yields each distinct value of `keys` in each row group, and `function` of its `column`."""
    for table in read_tables(directory, file.name, list({*keys, column})):
        groups = table.group_by(keys, use_threads=False).aggregate([(column, function)])
        names = *keys, f"{column}_{function}"
        yield from zip(*(groups[name].to_pylist() for name in names), strict=True)


def _build_mismatch_error(
    directory: Location, file: ParquetFile, actual: str, expected: int
) -> OrderlaneError:
    problem = f"{directory}/{file.name} has {actual}, expected {expected:,}"
    return OrderlaneError(f"{problem}; {_MISMATCH_HINT}")
