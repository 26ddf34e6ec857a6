"""Reads the balances of merchants and couriers, and sums their ledger entries through an index."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, text

from ...schemas.messages.terms import COURIER, MERCHANT
from ..storage.bulk import build_input_relation, encode_column_arrays
from ..storage.shards import execute_on_shards

PARTY_ACCOUNTS = (MERCHANT, COURIER)

ORDER_JOIN = """
    LEFT JOIN LATERAL (
        SELECT order_id, currency, historical, terms_version FROM order_rows
        WHERE (order_key, kafka_partition) = (f.order_key, f.kafka_partition) OFFSET 0
    ) o ON true
"""
"""Joins the order `o`, if any, to the fact `f`. OFFSET 0 forces one index lookup per fact."""


class BalanceKey(NamedTuple):
    """Identifies a balance within a tenant."""

    lane: str
    account: str
    party: str
    currency: str


_KEY_COLUMNS = dict.fromkeys(BalanceKey._fields, "text")


def read_party_balances(connection: Connection, tenant: str) -> dict[BalanceKey, int]:
    """Returns the current balance of each merchant and courier of `tenant`."""
    query = text("""
        SELECT lane, account, party, currency, balance FROM balances WHERE tenant = :tenant
    """)
    rows = connection.execute(query, {"tenant": tenant})
    return {BalanceKey(*key): int(balance) for *key, balance in rows}


def sum_party_entries(
    connection: Connection, tenant: str, keys: Collection[BalanceKey], condition: str, end: int
) -> dict[BalanceKey, int]:
    """Returns, for each of `keys`, the sum of the entries that match `condition`.

    `condition` is SQL on the fact `f` and the parameter `:end`. Historical orders are excluded.
    Outside a shard, every key is looked up on every shard.
    """
    sums = dict.fromkeys(keys, 0)
    for account in {key.account for key in keys}:
        query = text(f"""
            SELECT input.*, (
                SELECT coalesce(sum(
                    CAST(transfer -> 3 AS bigint) * CASE transfer ->> 2
                        WHEN input.account THEN 1 ELSE -1 END
                ), 0)
                FROM fact_rows f {ORDER_JOIN}
                CROSS JOIN jsonb_array_elements(CAST(f.postings AS jsonb)) AS transfer
                WHERE (f.posted_{account}, f.lane, f.tenant) = (input.party, input.lane, :tenant)
                    AND {condition} AND input.account IN (transfer ->> 1, transfer ->> 2)
                    AND coalesce(o.currency, f.currency) = input.currency
                    AND o.historical IS NOT TRUE
            ) FROM {build_input_relation(_KEY_COLUMNS)}
        """)
        arrays = encode_column_arrays(_KEY_COLUMNS, (key for key in keys if key.account == account))
        parameters = {**arrays, "tenant": tenant, "end": end}
        for *key, amount in execute_on_shards(connection, query, parameters):
            sums[BalanceKey(*key)] += int(amount)
    return sums
