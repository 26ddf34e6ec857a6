"""Stores many orders quickly: processes a seed, and then copies its settled orders in SQL."""

import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
from psycopg import sql

from orderlane.streams import Settings

from ..harness import Harness, encode_decisions, send_records
from ..operations import PROCESS_ARGUMENTS, time_command
from ..workload import STEPS, Decision, Workload
from .client import InvalidRun

_COPIED_TABLES = "fact_rows", "order_rows", "allocation_rows"
_CONNECTION_COUNT = 2
_NEW_VALUES = frozendict(
    order_key="order_key + copy_index * {stride}",
    sequence="sequence + copy_index * {stride}",
    # A key starts with its lane's digest, by which the console enumerates the lanes.
    operation_key=(
        "(left(operation_key::text, 8) || left(md5(operation_id || copy_index), 24))::uuid"
    ),
    customer_id="'u-' || (substr(customer_id, 3)::int + copy_index * 7919) % 1000000",
    **{
        name: f"md5({name} || copy_index)::uuid::text"
        for name in ("order_id", "operation_id", "payment_ref")
    },
)
_INDEXES_QUERY = """
    SELECT pg_get_indexdef(indexrelid), coalesce(
        'ALTER TABLE ' || indrelid::regclass || ' DROP CONSTRAINT ' || quote_ident(conname),
        'DROP INDEX ' || indexrelid::regclass
    )
    FROM pg_index LEFT JOIN pg_constraint ON conindid = indexrelid
    WHERE indrelid = '{{ns}}.{table}'::regclass
"""
_ADD_BALANCES = """
    UPDATE balance_rows AS stored
    SET balance = stored.balance + seed.balance * {copy_count},
        entry_count = stored.entry_count + seed.entry_count * {copy_count}
    FROM seed_balance_rows AS seed
    WHERE (stored.party, stored.lane, stored.account) = (seed.party, seed.lane, seed.account)
"""


def process_seed(
    harness: Harness,
    settings: Settings,
    order_count: int,
    *,
    open_order_count: int | None = None,
    large_merchant_order_count: int = 0,
) -> None:
    """Processes `order_count` orders to settlement, and `open_order_count` that stay open.

    `open_order_count` defaults to a tenth of `order_count`. One merchant gets
    `large_merchant_order_count` of the settled orders.
    """
    workload = Workload(orders=order_count - large_merchant_order_count)
    settled = workload.generate_decisions()
    if large_merchant_order_count:
        large = Workload(orders=large_merchant_order_count, lanes=1, merchants=1, seed=3)
        settled = itertools.chain(settled, large.generate_decisions())
    _process_decisions(harness, settings, settled)
    harness.run_query(settings, "CREATE TABLE {ns}.seed_balance_rows AS TABLE {ns}.balance_rows")
    open_workload = replace(workload, orders=open_order_count or max(order_count // 10, 1), seed=2)
    decisions = (item for item in open_workload.generate_decisions() if "order_id" in item)
    first_half = itertools.islice(decisions, open_workload.orders * len(STEPS) // 2)
    _process_decisions(
        harness, settings, (item for item in first_half if item["action"] != "F-SETTLE")
    )
    _run_statements(settings, [f"VACUUM ANALYZE {', '.join(_COPIED_TABLES)}", "ANALYZE"])


def copy_settled_orders(harness: Harness, settings: Settings, copy_count: int) -> None:
    """Adds `copy_count` copies of each settled order, with new keys and ids, to the same parties.

    Timestamps are unchanged. A copy's operation key is not the hash of its operation id, so the
    namespace is then suitable only for reads.
    """
    [(stride,)] = harness.run_query(settings, "SELECT max(last_sequence) + 1 FROM {ns}.partitions")
    expected_count = _count_settled_orders(harness, settings) * (copy_count + 1)
    preparations, inserts, index_definitions = [], [], []
    for table in _COPIED_TABLES:
        indexes = harness.run_query(settings, _INDEXES_QUERY.format(table=table))
        index_definitions += [definition for definition, _ in indexes]
        preparations.append(
            f"CREATE UNLOGGED TABLE seed_{table} AS SELECT * FROM {table} AS source"
            " WHERE order_key IN (SELECT order_key FROM order_rows WHERE NOT active)"
            " ORDER BY source.ctid"
        )
        preparations += [drop_statement for _, drop_statement in indexes]
        preparations.append(f"ALTER TABLE {table} SET UNLOGGED, SET (autovacuum_enabled = off)")
        columns = harness.run_query(
            settings,
            f"SELECT attname FROM pg_attribute WHERE attrelid = '{{ns}}.{table}'::regclass"
            " AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        )
        values = ", ".join(_NEW_VALUES.get(name, f'"{name}"') for (name,) in columns)
        inserts += [
            f"INSERT INTO {table} SELECT {values.format(stride=stride)}"
            f" FROM seed_{table}, (SELECT {index}::bigint AS copy_index) AS copy"
            for index in range(1, copy_count + 1)
        ]
    _run_statements(settings, ["; ".join(preparations)])
    _run_statements(settings, [*inserts, _ADD_BALANCES.format(copy_count=copy_count)])
    _run_statements(settings, [f"VACUUM {table}" for table in _COPIED_TABLES])
    _run_statements(settings, index_definitions)
    _run_statements(settings, ["ANALYZE", "CHECKPOINT"])
    if (actual_count := _count_settled_orders(harness, settings)) != expected_count:
        raise InvalidRun(f"{actual_count:,} orders are settled, expected {expected_count:,}")


def _count_settled_orders(harness: Harness, settings: Settings) -> int:
    return harness.run_query(settings, "SELECT count(*) FROM {ns}.orders WHERE NOT active")[0][0]


def _process_decisions(harness: Harness, settings: Settings, decisions: Iterable[Decision]) -> None:
    with_payment_refs = (
        item | {"payment_ref": f"pay-{item['order_id']}"} if item["action"] == "F-SUBMIT" else item
        for item in decisions
    )
    send_records(settings, encode_decisions(with_payment_refs))
    time_command(harness, settings, *PROCESS_ARGUMENTS)


def _run_statements(settings: Settings, statements: list[str]) -> None:
    """Runs the statements concurrently, in the namespace's schema and without triggers."""
    options = "-c session_replication_role=replica -c maintenance_work_mem=1GB -c jit=off"

    def run_statement(statement: str) -> None:
        with psycopg.connect(settings.database, autocommit=True, options=options) as connection:
            schema = sql.Identifier(settings.namespace)
            connection.execute(sql.SQL("SET search_path TO {}").format(schema))
            connection.execute(statement)

    with ThreadPoolExecutor(_CONNECTION_COUNT) as executor:
        list(executor.map(run_statement, statements))
