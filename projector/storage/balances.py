"""Reads and updates the running balances in `balance_rows`, and reads stored payouts."""

from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection, text

from ..rules.batch import Batch
from ..rules.model import Payout
from .bulk import (
    WritePipeline,
    build_input_relation,
    build_lookup_relation,
    encode_column_arrays,
    look_up_rows,
)

_KEY_COLUMNS = dict.fromkeys(("party", "lane", "tenant", "account", "currency"), "text")
_COLUMNS = _KEY_COLUMNS | {
    "historical": "boolean",
    "kafka_partition": "smallint",
    "balance": "numeric",
    "entry_count": "bigint",
}
_ADD = text(f"""
    INSERT INTO balance_rows AS stored ({", ".join(_COLUMNS)})
    SELECT * FROM {build_input_relation(_COLUMNS)}
    ON CONFLICT ({", ".join(_KEY_COLUMNS)}, historical, kafka_partition) DO UPDATE
    SET balance = stored.balance + excluded.balance,
        entry_count = stored.entry_count + excluded.entry_count
""")
_BALANCES = text(f"""
    SELECT {", ".join(_KEY_COLUMNS)}, balance
    FROM {build_lookup_relation("balance_rows", _KEY_COLUMNS)} WHERE NOT historical
""")
_PAYOUT_COLUMNS = dict.fromkeys(("payout_id", "lane", "tenant"), "text")
_PAYOUTS = text(f"""
    SELECT payout_id, lane, tenant, postings -> 0 ->> 1,
        coalesce(posted_merchant, posted_courier), currency,
        CAST(postings -> 0 ->> 3 AS bigint), EXISTS (
            SELECT FROM fact_rows f WHERE action = 'PAYOUT-FAILED'
                AND (f.payout_id, f.lane, f.tenant) = (stored.payout_id, stored.lane, stored.tenant)
        )
    FROM {build_lookup_relation("fact_rows", _PAYOUT_COLUMNS)} WHERE action = 'PAYOUT'
""")

type Key = tuple[str, ...]


def store_balance_changes(pipeline: WritePipeline, batches: Sequence[Batch]) -> None:
    rows = [
        (
            party or "",
            lane.name,
            lane.tenant,
            account,
            currency,
            historical,
            batch.partition_id,
            *totals,
        )
        for batch in batches
        for (lane, account, party, currency, historical), totals in batch.balance_changes.items()
    ]
    if rows:
        pipeline.execute(_ADD, encode_column_arrays(_COLUMNS, sorted(rows)))


def read_stored_balances(
    connection: Connection, keys: Collection[Key]
) -> Iterator[tuple[Key, int]]:
    """Yields the balance of each (party, lane, tenant, account, currency) that has a row."""
    for *key, balance in look_up_rows(connection, _BALANCES, _KEY_COLUMNS, keys):
        yield tuple(key), int(balance)


def read_payouts(connection: Connection, keys: Collection[Key]) -> Iterator[tuple[Key, Payout]]:
    """Yields the applied payout of each (operation id, lane, tenant) that has one."""
    for row in look_up_rows(connection, _PAYOUTS, _PAYOUT_COLUMNS, keys):
        yield row[:3], Payout(*row[3:])
