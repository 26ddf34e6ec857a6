"""Computes what each party is owed, and the operation id of the payout that pays the amount.

The payouts of one balance have consecutive indexes in their ids. A plan takes the first index that
has no fact, in the same snapshot as the amount. So a plan accounts for every lower index, and two
plans that do not account for each other's payout have the same id, which applies at most once.

That argument needs only a snapshot of each balance's own shard, so it holds on Citus too.
"""

from collections.abc import Collection, Iterator
from datetime import datetime
from hashlib import sha256
from typing import Literal, NamedTuple

from msgspec import Struct
from sqlalchemy import Connection, text

from ...schemas.codecs.records import decode_record
from ...schemas.errors import ArchivedError, InputError
from ...schemas.messages.decision import PAYOUT, PAYOUT_FAILED, Decision
from ...schemas.messages.validation import MAX_AMOUNT
from ...schemas.outcome import PARKED
from ...schemas.times import format_timestamp, to_datetime
from ..rules.effects.payouts import extract_payout
from ..storage.bulk import build_input_relation, encode_column_arrays
from ..storage.selection import Selection
from ..storage.shards import enter_shard, execute_on_shards, is_true_on_any_shard, iterate_shards
from .archived_entries import read_archived_sums
from .party_ledger import PARTY_ACCOUNTS, BalanceKey, read_party_balances, sum_party_entries

OPERATION_PREFIX = "payouts:"
MARKER_LANE = "payouts"
MARKER_OPERATION_ID = f"{OPERATION_PREFIX}marker"
"""The id of a tenant's marker: a payout of 0, which states that SQL payments are all recorded."""

type CutoffColumn = Literal["at", "recorded_at"]
type _ShardBalances = dict[int | None, dict[BalanceKey, int]]
"""Maps each shard to the tenant's current balances on that shard."""

_MAX_VERBATIM_PARTY_CHARACTERS = 150
_PAYOUT_HISTORY = text(f"""
    SELECT lane, account, party, currency,
        count(*) FILTER (WHERE is_planned AND NOT historical),
        count(*) FILTER (WHERE is_planned AND historical),
        coalesce(sum(amount) FILTER (WHERE historical AND status = 'paid'), 0)
    FROM payouts, starts_with(
        operation_id, concat('{OPERATION_PREFIX}', account, ':', currency, ':')
    ) AS is_planned
    WHERE tenant = :tenant GROUP BY 1, 2, 3, 4
""")
_ID_COLUMNS = {"lane": "text", "operation_id": "text"}
_CONSUMED_IDS = text(f"""
    SELECT input.* FROM {build_input_relation(_ID_COLUMNS)} WHERE EXISTS (
        SELECT FROM fact_rows f
        WHERE f.operation_key = operation_key(:tenant, input.lane, input.operation_id) OFFSET 0
    )
""")
_HAS_MARKER = text("""
    SELECT true FROM fact_rows
    WHERE operation_key = operation_key(:tenant, :lane, :operation_id) AND status = 'applied'
""")
_LAST_ARCHIVED_EVENT_TIMES = text(
    "SELECT lane, last_entry_at FROM archived_lane_rows WHERE tenant = :tenant"
)
_PARKED_PAYOUTS = text(f"""
    SELECT decision FROM pending_rows WHERE tenant = :tenant AND action = '{PAYOUT}'
""")


class PlannedPayout(Struct, frozen=True):
    lane: str
    account: str
    party: str
    currency: str
    amount: int
    operation_id: str


class UnpaidPayout(PlannedPayout, frozen=True):
    reason: str
    detail: str


class PayoutPlan(Struct, frozen=True):
    end: datetime
    """The exclusive end of the period."""
    historical: bool
    """Whether the payouts only record payments that were already made."""
    payouts: list[PlannedPayout]
    withheld: list[UnpaidPayout]
    """The amounts that are due but that this plan cannot send."""
    sets_marker: bool
    """Whether the plan sends the tenant's marker, after which no run needs either option."""


class _PayoutHistory(NamedTuple):
    """Summarizes the applied payouts of one balance. The counts include only planned payouts."""

    transfer_count: int = 0
    historical_count: int = 0
    historical_amount: int = 0


def build_payout_plan(
    connection: Connection,
    tenant: str,
    end: int,
    already_paid: CutoffColumn | None,
    nothing_paid: bool,
) -> PayoutPlan:
    """Plans the payouts for the period before `end`. `connection` must be a snapshot.

    The plan is valid only if no shard moved during the snapshot: see `detect_shard_moves`.
    Raises `InputError` if `already_paid` and `nothing_paid` do not suit the tenant's history, and
    `ArchivedError` if an amount depends on which archived entries precede `end`.
    """
    parameters = {"tenant": tenant, "lane": MARKER_LANE, "operation_id": MARKER_OPERATION_ID}
    has_marker = bool(connection.scalar(_HAS_MARKER, parameters))
    rows = execute_on_shards(connection, _PAYOUT_HISTORY, parameters)
    histories = {BalanceKey(*row[:4]): _PayoutHistory(*map(int, row[4:])) for row in rows}
    has_transfers = any(history.transfer_count for history in histories.values())
    shards = {
        shard: read_party_balances(connection, tenant) for shard in iterate_shards(connection)
    }
    if already_paid:
        amounts = _compute_unrecorded_amounts(
            connection, tenant, shards, end, already_paid, histories
        )
        if amounts and has_transfers:
            raise InputError(
                f"`payouts` has already paid parties of tenant {tenant!r}, so already_paid "
                "(--already-paid) could record the same entries as paid twice; omit the option, "
                "or send each PAYOUT with `historical` and `external` yourself"
            )
    else:
        # An earlier transfer proves that the tenant passed this check, with or without a marker.
        if not (has_marker or has_transfers):
            _check_sql_payments_declared(connection, tenant, nothing_paid, histories.values())
        amounts = _compute_owed_amounts(connection, tenant, shards, end)
    indexes: dict[BalanceKey, int] = {}
    for keys in _iterate_shard_keys(connection, shards, amounts):
        indexes |= _find_unused_indexes(connection, tenant, keys, histories)
    payouts, withheld = _plan_amounts(amounts, indexes, _read_parked_payout_ids(connection, tenant))
    sets_marker = bool(already_paid or nothing_paid) and not has_marker
    return PayoutPlan(to_datetime(end), bool(already_paid), payouts, withheld, sets_marker)


def format_payout_id(key: BalanceKey, index: int) -> str:
    """Returns the operation id of a balance's payout number `index`, which starts at 1."""
    party = key.party
    if len(party) > _MAX_VERBATIM_PARTY_CHARACTERS:
        # The result is longer than any verbatim party id, so the two cannot collide.
        party = f"{party[:100]}:{sha256(party.encode()).hexdigest()}"
    return f"{OPERATION_PREFIX}{key.account}:{key.currency}:{index}:{party}"


def _iterate_shard_keys(
    connection: Connection, shards: _ShardBalances, keys: Collection[BalanceKey]
) -> Iterator[list[BalanceKey]]:
    """Enters each shard that has some of `keys`, and yields those keys."""
    for shard, balances in shards.items():
        if shard_keys := [key for key in balances if key in keys]:
            with enter_shard(connection, shard):
                yield shard_keys


def _compute_owed_amounts(
    connection: Connection, tenant: str, shards: _ShardBalances, end: int
) -> dict[BalanceKey, int]:
    """Returns the entries posted before `end` less all payouts, capped at the current balance.

    That equals the balance less any later earnings, so only the entries after `end` are read.
    """
    balances = {
        key: balance for rows in shards.values() for key, balance in rows.items() if balance > 0
    }
    condition = f"f.posted_at >= :end AND f.action NOT IN ('{PAYOUT}', '{PAYOUT_FAILED}')"
    later_sums: dict[BalanceKey, int] = {}
    for keys in _iterate_shard_keys(connection, shards, balances):
        later_sums |= sum_party_entries(connection, tenant, keys, condition, end)
    # A payout has no order, so every archived entry is an earning.
    archived_sums = read_archived_sums(connection, Selection(tenant))
    archived = {key: archived_sums[key] for key in balances if key in archived_sums}
    if any(item.overlaps(end, end) for item in archived.values()):
        last_time = format_timestamp(max(item.last_posted_at for item in archived.values()))
        raise ArchivedError(
            f"the period ends at {format_timestamp(end)}, among ledger entries of tenant "
            f"{tenant!r} that are archived; pass a through (--through) later than {last_time}"
        )
    for key, item in archived.items():
        if item.first_posted_at >= end:
            later_sums[key] += item.amount
    return {key: owed for key in balances if (owed := balances[key] - max(0, later_sums[key])) > 0}


def _compute_unrecorded_amounts(
    connection: Connection,
    tenant: str,
    shards: _ShardBalances,
    end: int,
    column: CutoffColumn,
    histories: dict[BalanceKey, _PayoutHistory],
) -> dict[BalanceKey, int]:
    """Returns what the SQL of release 0.1 paid up to `end`, less the historical payouts."""
    condition = f"f.{column} < :end AND f.order_key IS NOT NULL"
    paid_amounts: dict[BalanceKey, int] = {}
    for shard, balances in shards.items():
        with enter_shard(connection, shard):
            paid_amounts |= sum_party_entries(connection, tenant, balances, condition, end)
    event_times = {
        row[0]: row[1] for row in connection.execute(_LAST_ARCHIVED_EVENT_TIMES, {"tenant": tenant})
    }
    for key, archived in read_archived_sums(connection, Selection(tenant)).items():
        if key not in paid_amounts:
            continue
        # An entry's `recorded_at` is at most its `posted_at`, but its `at` can be later.
        last_time = event_times[key.lane] if column == "at" else archived.last_posted_at
        if last_time >= end:
            raise ArchivedError(
                f"the archived ledger entries of {key.account} {key.party!r} in lane {key.lane!r} "
                f"may have `{column}` as late as {format_timestamp(last_time)}, so already_paid "
                f"(--already-paid) cannot sum those before {format_timestamp(end)}; sum them from "
                "the archive, send each PAYOUT with `historical` and `external` yourself, and "
                "then pass `--nothing-paid`"
            )
        paid_amounts[key] += archived.amount
    return {
        key: amount
        for key, paid_amount in paid_amounts.items()
        if (amount := paid_amount - histories.get(key, _PayoutHistory()).historical_amount) > 0
    }


def _check_sql_payments_declared(
    connection: Connection, tenant: str, nothing_paid: bool, histories: Collection[_PayoutHistory]
) -> None:
    if any(history.historical_count for history in histories):
        raise InputError(
            f"a run with already_paid (--already-paid) for tenant {tenant!r} did not finish; "
            "repeat that command first"
        )
    if not nothing_paid and _has_earlier_settlements(connection, tenant):
        raise InputError(
            f"tenant {tenant!r} has settlements from before outcome version 2 or before an "
            "`adopt`, or archived entries that can include such settlements, which may have been "
            "paid by SQL. Record those payments with `--already-paid at` or `--already-paid "
            "recorded_at` and `--through` the last date paid, or pass `--nothing-paid`"
        )


def _has_earlier_settlements(connection: Connection, tenant: str) -> bool:
    """Returns whether a party of `tenant` has a settlement that may precede rules version 3.

    The offsets of a replaced log cannot be compared with `rules_offsets`, so its facts all count.
    So do archived entries, whose offsets are unknown.
    """
    for account in PARTY_ACCOUNTS:
        query = text(f"""
            SELECT EXISTS (
                SELECT FROM balance_rows b JOIN configurations c USING (kafka_partition), LATERAL (
                    SELECT coalesce(max(generation), 0) AS first_generation FROM interventions i
                    WHERE i.kafka_partition = b.kafka_partition AND decisions_replaced
                ) log
                WHERE b.tenant = :tenant AND b.account = :account AND NOT b.historical AND CASE
                    WHEN c.rules_offsets[2] > 0 OR first_generation > 0 THEN EXISTS (
                        SELECT FROM fact_rows f
                        WHERE (f.posted_{account}, f.lane, f.tenant) = (b.party, b.lane, b.tenant)
                            AND f.is_settlement AND (
                                f.generation < first_generation
                                OR f.kafka_offset < c.rules_offsets[2]
                            )
                    ) OR EXISTS (
                        SELECT FROM archived_balance_rows a
                        WHERE (a.party, a.lane, a.tenant, a.account, a.historical)
                            = (b.party, b.lane, b.tenant, b.account, false)
                    )
                END
            )
        """)
        if is_true_on_any_shard(connection, query, {"tenant": tenant, "account": account}):
            return True
    return False


def _plan_amounts(
    amounts: dict[BalanceKey, int],
    indexes: dict[BalanceKey, int],
    parked_ids: dict[BalanceKey, str],
) -> tuple[list[PlannedPayout], list[UnpaidPayout]]:
    """Splits `amounts` into the payouts to send and the amounts to withhold."""
    payouts, withheld = [], []
    for key, amount in sorted(amounts.items()):
        if parked_id := parked_ids.get(key):
            # The parked payout may pay the same entries when it is resumed.
            detail = f"Payout {parked_id!r} is parked; run `orderlane resume` first."
            withheld.append(UnpaidPayout(*key, amount, parked_id, PARKED, detail))
            continue
        operation_id = format_payout_id(key, indexes[key])
        payouts.append(PlannedPayout(*key, min(amount, MAX_AMOUNT), operation_id))
        if amount > MAX_AMOUNT:
            next_id = format_payout_id(key, indexes[key] + 1)
            detail = "A payout is at most 10^15; the next run sends the remainder."
            withheld.append(UnpaidPayout(*key, amount - MAX_AMOUNT, next_id, "too_large", detail))
    return payouts, withheld


def _find_unused_indexes(
    connection: Connection,
    tenant: str,
    keys: Collection[BalanceKey],
    histories: dict[BalanceKey, _PayoutHistory],
) -> dict[BalanceKey, int]:
    """Returns each balance's first index with no fact. A rejected payout also consumes its id."""
    indexes = {}
    for key in keys:
        history = histories.get(key, _PayoutHistory())
        indexes[key] = history.transfer_count + history.historical_count
    while keys:
        for key in keys:
            indexes[key] += 1
        keys_by_id = {(key.lane, format_payout_id(key, indexes[key])): key for key in keys}
        parameters = {**encode_column_arrays(_ID_COLUMNS, keys_by_id), "tenant": tenant}
        keys = [keys_by_id[row[0], row[1]] for row in connection.execute(_CONSUMED_IDS, parameters)]
    return indexes


def _read_parked_payout_ids(connection: Connection, tenant: str) -> dict[BalanceKey, str]:
    operation_ids = {}
    for value in connection.scalars(_PARKED_PAYOUTS, {"tenant": tenant}):
        if isinstance(decision := decode_record(value), Decision):
            payout = extract_payout(decision)
            key = BalanceKey(decision.lane, payout.account, payout.party, payout.currency)
            operation_ids[key] = decision.operation_id
    return operation_ids
