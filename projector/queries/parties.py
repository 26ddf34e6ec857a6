"""Finds parties by id, and reads the load, balances and payouts of a merchant or a courier.

Call a function that takes one `lane` inside that lane's shard.
"""

from collections.abc import Collection
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection, text

from ...schemas.messages.terms import COURIER, MERCHANT
from ..storage.bulk import build_input_relation, encode_column_arrays
from .lanes import LaneKey
from .reports import Row, fetch_rows
from .shard_rows import fetch_shard_rows

NO_LOAD: frozendict[str, Row] = frozendict(
    {
        MERCHANT: {"capacity": None, "in_use": 0, "reserved": 0, "occupied": 0},
        COURIER: dict.fromkeys(("capacity", "in_use", "proposed", "committed", "occupied"), 0)
        | {"availability": "off_shift"},
    }
)
"""The load of a party that has no row in the view `merchants` or `couriers`."""
_BALANCES = text("""
    SELECT currency, coalesce(sum(balance) FILTER (WHERE NOT historical), 0) FROM balance_rows
    WHERE (party, lane, tenant, account) = (:party_id, :lane, :tenant, :account)
    GROUP BY currency ORDER BY currency
""")
# OFFSET 0 keeps the condition on `tenant` from selecting another index.
_HAS_ORDER = text("""
    SELECT EXISTS (
        SELECT FROM (
            SELECT tenant FROM order_rows WHERE (merchant_id, lane) = (:party_id, :lane) OFFSET 0
        ) o WHERE tenant = :tenant
    )
""")
_LANE_COLUMNS = {"tenant": "text", "lane": "text"}
# No index of orders has `tenant`, so probe each lane instead of reading all of the party's orders.
_PARTIES = f"""
    WITH lanes AS (SELECT input.tenant, input.lane FROM {build_input_relation(_LANE_COLUMNS)}),
    known AS (
        SELECT kind, tenant, lane FROM resource_rows WHERE resource_id = :name
        UNION SELECT 'customer', tenant, lane FROM order_rows WHERE customer_id = :name
    )
    SELECT kind, tenant, lane FROM known
    UNION SELECT 'merchant', tenant, lane FROM lanes
    WHERE CASE WHEN ('merchant', tenant, lane) IN (TABLE known) THEN false ELSE EXISTS (
        SELECT FROM (
            SELECT tenant FROM order_rows
            WHERE merchant_id = ANY(ARRAY[:name]) AND lane = lanes.lane
            ORDER BY merchant_id, order_key OFFSET 0
        ) o WHERE o.tenant = lanes.tenant
    ) END
    UNION SELECT account, tenant, lane FROM balance_rows
    WHERE party = :name AND account IN ('merchant', 'courier')
"""


class PartyStatus(NamedTuple):
    load: Row
    """The columns of the view `merchants` or `couriers` that follow the party's id."""
    balances: dict[str, int]
    """The current balance in each currency."""


def find_party_status(
    connection: Connection, tenant: str, lane: str, account: str, party_id: str
) -> PartyStatus | None:
    """Returns None unless the party has a capacity, a ledger entry or an order in the lane."""
    parameters = {"tenant": tenant, "lane": lane, "account": account, "party_id": party_id}
    query = f"""
        SELECT {", ".join(NO_LOAD[account])} FROM {account}s
        WHERE ({account}_id, lane, tenant) = (:party_id, :lane, :tenant)
    """
    loads = fetch_rows(connection, query, parameters)
    balances = {code: int(amount) for code, amount in connection.execute(_BALANCES, parameters)}
    # A merchant has no row until its capacity is set or an order reserves a slot.
    if loads or balances or (account == MERCHANT and connection.scalar(_HAS_ORDER, parameters)):
        return PartyStatus(loads[0] if loads else NO_LOAD[account], balances)
    return None


def find_parties(connection: Connection, name: str, lanes: Collection[LaneKey]) -> list[Row]:
    """Returns the `kind`, `tenant` and `lane` of each merchant, courier and customer named `name`.

    A merchant that has orders but no capacity and no ledger entry is found only in `lanes`.
    """
    parameters = {"name": name, **encode_column_arrays(_LANE_COLUMNS, lanes)}
    rows = fetch_shard_rows(connection, _PARTIES, parameters)
    return sorted(rows, key=itemgetter("kind", "tenant", "lane"))


def read_payouts(
    connection: Connection, tenant: str, lane: str, account: str, party_id: str, limit: int
) -> list[Row]:
    """Returns the party's latest `limit` rows of the view `payouts`, newest first."""
    # The first OFFSET 0 lets the planner intersect the indexes of postings and of payouts. A scan
    # in time order would read every posting of a party that has fewer than `limit` payouts.
    query = f"""
        SELECT payout.* FROM (
            SELECT payout_id, sequence FROM (
                SELECT payout_id, sequence FROM fact_rows
                WHERE (posted_{account}, lane, tenant) = (:party_id, :lane, :tenant)
                    AND payout_id IS NOT NULL AND action = 'PAYOUT'
                OFFSET 0
            ) facts ORDER BY sequence DESC LIMIT :limit
        ) latest, LATERAL (
            SELECT * FROM payouts
            WHERE (operation_id, lane, tenant) = (latest.payout_id, :lane, :tenant) OFFSET 0
        ) payout ORDER BY latest.sequence DESC
    """
    parameters = {"tenant": tenant, "lane": lane, "party_id": party_id, "limit": limit}
    return fetch_rows(connection, query, parameters)
