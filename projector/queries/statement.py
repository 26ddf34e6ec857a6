"""Itemizes the ledger entries of one merchant or courier for a period."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime, tzinfo
from itertools import starmap
from operator import itemgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, text

from ...schemas.errors import InputError, OrderlaneError
from ...schemas.messages.decision import NO_DETAILS, Charge, Details
from ...schemas.messages.terms import COURIER, MERCHANT, Terms, decode_charges, decode_terms
from ...schemas.times import to_datetime
from ..rules.ledger import TransferKind
from ..rules.model import Transfer, decode_transfers
from ..storage.bulk import encode_column_arrays
from ..storage.database import run_prepared
from ..storage.selection import Selection
from ..storage.shards import enter_shard
from .archived_entries import ArchivedSum, check_period_stored, read_archived_sums
from .party_ledger import BalanceKey, sum_party_entries

CHARGE = "charge"
CASH = "cash"
MAX_BACKWARD_FACTS = 1000
"""Up to this many facts after a period are summed without counting those before it."""

_MAX_LISTED_LANES = 10
_NOTHING_ARCHIVED = ArchivedSum(0, 0, 0)
_ITEMIZED_KINDS = (TransferKind.SETTLEMENT, TransferKind.ADJUSTMENT)
_ORDER_KEY = {"order_key": "bigint"}
_ORDERS = text("""
    SELECT order_key, order_id, currency, historical,
        goods, delivery_fee, tip, service_fee, tax, discount, CAST(charges AS text)
    FROM order_rows
    WHERE order_key = ANY(CAST((SELECT CAST(:order_key AS bigint[])) AS bigint[]))
        AND kafka_partition = :partition_id
""")
_decode_details = msgspec.json.Decoder(Details).decode
_get_amount = itemgetter(2)

type _Item = tuple[str, str | None, int]
"""The kind, code and amount of a statement entry."""


class StatementEntry(Struct, frozen=True, gc=False):
    posted_at: datetime
    order_id: str | None
    operation_id: str | None
    """Null only in the HTTP API's response to a party that did not send the operation."""
    kind: str
    """charge, cash, refund, adjustment, payout, payout_failure or pay_in."""
    code: str | None
    """The code of a charge or an adjustment, or `historical` for a historical payout."""
    amount: int
    """A positive amount raises the party's balance."""


class StatementTotal(Struct, frozen=True):
    kind: str
    code: str | None
    amount: int


class CurrencyStatement(Struct, frozen=True):
    currency: str
    opening_balance: int
    closing_balance: int
    totals: list[StatementTotal]
    entries: list[StatementEntry]


class Party(NamedTuple):
    tenant: str
    lane: str
    account: str
    party_id: str
    partition_id: int
    balances: dict[str, int]
    """The current balance in each currency."""


class _FactRow(Struct, gc=False):
    order_key: int | None
    currency: str
    """Null unless `order_key` is null."""
    posted_at: int
    operation_id: str
    has_courier: bool
    is_settlement: bool
    postings: str
    terms: str | None
    details: str | None


class _OrderRow(Struct, gc=False):
    order_key: int | None
    order_id: str
    currency: str
    historical: bool
    goods: int
    delivery_fee: int
    tip: int
    service_fee: int
    tax: int
    discount: int
    charges: str | None

    def get_terms(self) -> Terms:
        fees = self.delivery_fee, self.tip, self.service_fee, self.tax
        charges = decode_charges(self.charges) if self.charges else None
        return Terms(self.goods, *fees, self.discount, None, charges)


def find_party(connection: Connection, selection: Selection, account: str, party_id: str) -> Party:
    """Raises `InputError` unless the party has ledger entries in exactly one selected lane."""
    query = text(f"""
        SELECT tenant, lane, kafka_partition, currency,
            coalesce(sum(balance) FILTER (WHERE NOT historical), 0) AS balance
        FROM balance_rows b WHERE party = :party AND account = :account AND {selection.to_sql("b")}
        GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
    """)
    parameters = {"party": party_id, "account": account, **selection.parameters}
    rows = connection.execute(query, parameters).all()
    if not rows:
        scope = f" in {selection}" if selection.parameters else ""
        hint = "check the spelling, and the lag in `orderlane status`"
        raise InputError(f"{account} {party_id!r} has no ledger entries{scope}; {hint}")
    lanes = list(dict.fromkeys(Selection(row.tenant, row.lane) for row in rows))
    if len(lanes) > 1:
        choices = "; ".join(map(str, lanes[:_MAX_LISTED_LANES]))
        problem = f"{account} {party_id!r} has ledger entries in {len(lanes):,} lanes"
        raise InputError(f"{problem}, so pass --tenant and --lane, such as: {choices}")
    balances = {row.currency: int(row.balance) for row in rows}
    return Party(rows[0].tenant, rows[0].lane, account, party_id, rows[0].kafka_partition, balances)


def count_party_facts(
    connection: Connection, party: Party, start: int, end: int, limit: int
) -> int:
    """Counts the operations that posted to `party` in the period, and stops at `limit`."""
    rows, parameters = _select_party_facts(party, start, end)
    query = text(f"SELECT count(*) FROM (SELECT FROM {rows} LIMIT {limit:d}) facts")
    with enter_shard(connection, party.partition_id):
        return int(connection.scalar(query, parameters))


def read_currency_statements(
    connection: Connection,
    party: Party,
    currencies: Collection[str],
    start: int,
    end: int,
    zone: tzinfo,
) -> list[CurrencyStatement]:
    """Returns a statement per currency for `start` <= `posted_at` < `end`.

    The balances are derived backwards from the current balance, unless many entries follow the
    period and fewer precede it. Raises `ArchivedError`, with a date in `zone`, unless each
    currency's archived entries all precede the period or all follow it.
    """
    keys = [BalanceKey(party.lane, party.account, party.party_id, code) for code in currencies]
    selection, subject = Selection(party.tenant, party.lane), f"{party.account} {party.party_id!r}"
    with enter_shard(connection, party.partition_id):
        archived = read_archived_sums(connection, selection, party.party_id)
        check_period_stored(subject, filter(None, map(archived.get, keys)), start, end, zone)
        is_summed_forwards = _has_fewer_earlier_facts(connection, party, start, end)
        operator, bound = ("<", start) if is_summed_forwards else (">=", end)
        entries_by_currency = _read_entries(connection, party, start, end)
        condition = f"f.posted_at {operator} :end"
        sums = sum_party_entries(connection, party.tenant, keys, condition, bound)
    statements = []
    for key in keys:
        entries = entries_by_currency[key.currency]
        archived_sum = archived.get(key, _NOTHING_ARCHIVED)
        if (archived_sum.last_posted_at < start) == is_summed_forwards:
            sums[key] += archived_sum.amount
        if is_summed_forwards:
            closing_balance = sums[key] + sum(entry.amount for entry in entries)
        else:
            closing_balance = party.balances[key.currency] - sums[key]
        statements.append(build_currency_statement(key.currency, entries, closing_balance))
    return statements


def _has_fewer_earlier_facts(connection: Connection, party: Party, start: int, end: int) -> bool:
    """Compares the index entries on both sides of the period, if many entries follow it."""

    def count_facts(condition: str, bound: int, limit: int | None) -> int:
        # Omitting `tenant`, which the index lacks, allows an index-only scan.
        query = text(f"""
            SELECT count(*) FROM (
                SELECT FROM fact_rows WHERE (posted_{party.account}, lane) = (:party_id, :lane)
                    AND posted_at {condition} :bound LIMIT :limit
            ) facts
        """)
        names = {"party_id": party.party_id, "lane": party.lane}
        return int(connection.scalar(query, {**names, "bound": bound, "limit": limit}))

    later_count = count_facts(">=", end, None)
    return later_count > MAX_BACKWARD_FACTS and count_facts("<", start, later_count) < later_count


def build_currency_statement(
    currency: str, entries: list[StatementEntry], closing_balance: int
) -> CurrencyStatement:
    sums = Counter[tuple[str, str | None]]()
    for entry in entries:
        sums[entry.kind, entry.code] += entry.amount
    totals = [StatementTotal(kind, code, amount) for (kind, code), amount in sums.items()]
    opening_balance = closing_balance - sums.total()
    return CurrencyStatement(currency, opening_balance, closing_balance, totals, entries)


def _read_entries(
    connection: Connection, party: Party, start: int, end: int
) -> dict[str, list[StatementEntry]]:
    # Each of a party's facts and orders is on a different page, and only a bitmap scan prefetches.
    connection.execute(text("SET LOCAL enable_indexscan = off; SET LOCAL enable_seqscan = off"))
    facts = _read_facts(connection, party, start, end)
    parameters = encode_column_arrays(_ORDER_KEY, [(fact.order_key,) for fact in facts])
    rows = run_prepared(connection, _ORDERS, {**parameters, "partition_id": party.partition_id})
    orders = {order.order_key: order for order in starmap(_OrderRow, rows)}
    entries: dict[str, list[StatementEntry]] = {currency: [] for currency in party.balances}
    for fact in facts:
        order = orders.get(fact.order_key)
        if order and order.historical:
            continue
        order_id, currency = (order.order_id, order.currency) if order else (None, fact.currency)
        identity = to_datetime(fact.posted_at), order_id, fact.operation_id
        for item in _itemize_fact(party, fact, order):
            entries[currency].append(StatementEntry(*identity, *item))
    return entries


def _read_facts(connection: Connection, party: Party, start: int, end: int) -> list[_FactRow]:
    rows, parameters = _select_party_facts(party, start, end)
    query = text(f"""
        SELECT order_key, currency, posted_at, operation_id, courier_id IS NOT NULL,
            is_settlement IS TRUE, CAST(postings AS text), CAST(terms AS text),
            CAST(CASE WHEN is_settlement IS NOT TRUE THEN details END AS text)
        FROM {rows} ORDER BY posted_at, sequence
    """)
    return list(starmap(_FactRow, run_prepared(connection, query, parameters)))


def _select_party_facts(party: Party, start: int, end: int) -> tuple[str, dict[str, object]]:
    """Returns the SQL that follows FROM, and its parameters."""
    rows = f"""
        fact_rows WHERE (posted_{party.account}, lane, tenant) = (:party_id, :lane, :tenant)
            AND posted_at >= :start AND posted_at < :end
    """
    names = {"party_id": party.party_id, "lane": party.lane, "tenant": party.tenant}
    return rows, {**names, "start": start, "end": end}


def _itemize_fact(party: Party, fact: _FactRow, order: _OrderRow | None) -> list[_Item]:
    """Returns a fact's entries for `party`, with a settlement or adjustment split by code."""
    account, transfers = party.account, decode_transfers(fact.postings)
    details = _decode_details(fact.details) if fact.details else NO_DETAILS
    items: list[_Item] = []
    posted_amount = 0
    for transfer in transfers:
        if account == transfer.target or account == transfer.source:
            kind, amount = (
                transfer.kind,
                transfer.amount * (1 if account == transfer.target else -1),
            )
            posted_amount += amount
            if kind not in _ITEMIZED_KINDS:
                code = "historical" if details.historical and kind == TransferKind.PAYOUT else None
                items.append((CASH if kind == TransferKind.CAPTURE else kind, code, amount))
    if fact.is_settlement and order:
        # A settlement with no terms of its own settles the order's, which a capture has fixed.
        charges = (decode_terms(fact.terms) if fact.terms else order.get_terms()).list_charges()
        has_courier_net = account == MERCHANT and not _is_courier_settled(fact, charges, transfers)
        accounts = (MERCHANT, COURIER) if has_courier_net else (account,)
        items += _itemize_charges(CHARGE, charges, accounts)
    elif details.charges and any(item.kind == TransferKind.ADJUSTMENT for item in transfers):
        items += _itemize_charges(TransferKind.ADJUSTMENT, details.charges, (account,))
    if (itemized_amount := sum(map(_get_amount, items))) != posted_amount:
        raise OrderlaneError(
            f"operation {fact.operation_id!r} posted {posted_amount} to {account} "
            f"{party.party_id!r}, but its charges sum to {itemized_amount}; run `orderlane verify`"
        )
    return items


def _is_courier_settled(fact: _FactRow, charges: list[Charge], transfers: list[Transfer]) -> bool:
    """Returns False if the courier's net went to the merchant.

    That happens if the fact has no courier, or if one edge releases the courier and then settles.
    """
    if not fact.has_courier:
        return False
    for transfer in transfers:
        if (
            COURIER in (transfer.source, transfer.target)
            and transfer.kind == TransferKind.SETTLEMENT
        ):
            return True
    return not sum(map(_get_amount, _itemize_charges(CHARGE, charges, (COURIER,))))


def _itemize_charges(kind: str, charges: list[Charge], accounts: tuple[str, ...]) -> list[_Item]:
    return [
        (kind, charge.code, charge.amount if is_payee else -charge.amount)
        for charge in charges
        if (is_payee := charge.payee in accounts) != (charge.payer in accounts) and charge.amount
    ]
