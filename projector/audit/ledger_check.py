"""Compares the stored ledger with the postings that the decisions' own terms imply.

The check makes one pass, and holds one order and the balances in memory.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, exc

from ...schemas.lifecycle import effects
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.messages.decision import (
    ADJUST,
    AMEND,
    CASH,
    NO_DETAILS,
    PAY_IN,
    PAYOUT,
    PAYOUT_FAILED,
    Details,
)
from ..storage.selection import Selection
from ..storage.shards import iterate_shards
from . import money_rows
from .balance_check import BalanceTotals, check_balances
from .expected_postings import ExpectedOrder, Prices, Transfer, list_party_transfers
from .money_rows import MoneyFact, MoneyOrder
from .shard_check import compare_shard_view
from .verifier import SET_WORK_MEMORY, Finding, create_unreadable_finding, read_catalogs

_PHASES: dict[str | None, str] = {
    **dict.fromkeys(effects.UNCAPTURED_STATUSES, "held"),
    **dict.fromkeys(effects.RELEASED_STATUSES, "released"),
    "captured": "captured",
    "settled": "settled",
}
"""Maps each `payment_status` to an `ExpectedOrder.phase`."""
_EFFECT_COLUMNS = (
    *("has_posted_at", "posted_merchant", "posted_courier", "currency", "payout_id"),
    *("is_capture", "is_settlement"),
)
_RUNNING_COLUMNS = ("order_captured", "order_refunded", "order_adjusted")
_CHECKED_VIEWS = ("ledger_entries", "balances")
_ENTRY_COLUMNS = ("order_id", "currency", "historical")

_decode_details = msgspec.json.Decoder(Details).decode
_encode_json = msgspec.json.Encoder().encode
_get_effect_values = attrgetter(*_EFFECT_COLUMNS)
_get_root_values = attrgetter(*money_rows.ROOT_COLUMNS)
_get_price_values = attrgetter(*money_rows.PRICE_COLUMNS)
_get_current_values = attrgetter(*money_rows.TOTAL_COLUMNS, *money_rows.MERGED_COLUMNS)


class _ExpectedFact(Struct, gc=False):
    transfers: list[Transfer]
    courier_id: str | None
    terms: Prices | None = None
    payout_id: str | None = None
    is_capture: bool | None = None
    is_settlement: bool | None = None


def check_ledger(connection: Connection, selection: Selection) -> list[Finding]:
    """Checks each posting, each order's amounts and, unless one order is selected, each balance."""
    findings = []
    for partition_id in iterate_shards(connection):
        findings += _check_shard(connection, selection)
        if partition_id is not None:
            for view in _CHECKED_VIEWS:
                findings += compare_shard_view(connection, partition_id, view)
    return findings


def _check_shard(connection: Connection, selection: Selection) -> list[Finding]:
    catalogs = set(read_catalogs(connection)[0].values())
    connection.execute(SET_WORK_MEMORY)
    try:
        with connection.begin_nested():
            return _LedgerCheck(catalogs, reads_view=True).run(connection, selection)
    except exc.DataError as error:
        # The view fails on corrupt `postings`. A pass without the view names the corrupt fact.
        findings = _LedgerCheck(catalogs, reads_view=False).run(connection, selection)
        return [create_unreadable_finding("the view ledger_entries", error), *findings]


class _LedgerCheck:
    def __init__(self, catalogs: Collection[Catalog], *, reads_view: bool) -> None:
        self._reads_view = reads_view
        self._findings: list[Finding] = []
        self._balances: BalanceTotals = {}
        self._order_id: str | None = None
        # A replaced lifecycle can have declared other effects, so a hold or a release is inferred
        # from the phases that a state allows.
        self._phases_by_state = defaultdict[tuple[str | None, str | None], set[str | None]](set)
        self._payment_actions = {PAYOUT, PAYOUT_FAILED, PAY_IN}
        for catalog in catalogs:
            self._add_catalog(catalog)

    def _add_catalog(self, catalog: Catalog) -> None:
        phases = self._phases_by_state
        for name, state, _, (_, _, payment_status) in catalog.lifecycles_by_state_key:
            phases[name, state].add(_PHASES.get(payment_status))
        for lifecycle in catalog.versions:
            for action, source, target in lifecycle.get_transitions():
                if phases[lifecycle.name, source] != phases[lifecycle.name, target]:
                    self._payment_actions.add(action)

    def run(self, connection: Connection, selection: Selection) -> list[Finding]:
        for row, facts in money_rows.stream_facts_by_order(
            connection, selection, sorted(self._payment_actions), reads_view=self._reads_view
        ):
            self._order_id = row.order_id if row else None
            self._check_facts(row, facts)
        if selection.order_id is None:
            self._findings += check_balances(connection, selection, self._balances)
        return self._findings

    def _check_facts(self, row: MoneyOrder | None, facts: Iterator[MoneyFact]) -> None:
        """Checks the facts of one order, or the facts that have no order."""
        order = None
        for fact in facts:
            if fact.kafka_partition is None:
                self._report_fact(fact, f"ledger_entries has {_sort_entries(fact)}, expected []")
            elif fact.order_key is None:
                self._check_party_fact(fact)
            else:
                details = self._read_details(fact, fact.details) if fact.details else NO_DETAILS
                order = order or ExpectedOrder(details)
                if fact.is_applied:
                    order.merge_details(details)
                    expected = self._apply_fact(order, row, fact, details)
                    self._compare_fact(fact, expected, order.root)
                self._compare_running_totals(fact, order)
        if row and order:
            self._compare_order(row, order)

    def _read_details(self, fact: MoneyFact, details: str | None) -> Details:
        try:
            return _decode_details(details or "{}")
        except (msgspec.DecodeError, RecursionError) as error:
            self._report_fact(fact, f"details is invalid: {error}")
            return NO_DETAILS

    def _apply_fact(
        self, order: ExpectedOrder, row: MoneyOrder | None, fact: MoneyFact, details: Details
    ) -> _ExpectedFact:
        expected = _ExpectedFact([], fact.courier_id)
        if not fact.is_money_action:
            if fact.event_version:
                self._apply_edge(order, row, fact, details, expected)
        elif fact.action == AMEND:
            expected.transfers = order.amend(details, fact.event_version)
            expected.terms = order.prices
        elif fact.action == ADJUST:
            expected.transfers = order.adjust(details)
            expected.courier_id = fact.adjusted_courier or fact.courier_id
        else:
            if (details.amount or 0) > (limit := order.captured + order.adjusted - order.refunded):
                problem = f"the refund {details.amount} exceeds the refundable amount {limit}"
                self._report_fact(fact, problem)
            expected.transfers = order.refund(details)
        return expected

    def _apply_edge(
        self,
        order: ExpectedOrder,
        row: MoneyOrder | None,
        fact: MoneyFact,
        details: Details,
        expected: _ExpectedFact,
    ) -> None:
        """Applies an edge's effects. checks/effects.sql validates `is_capture` and `is_settlement`.

        If a state is valid with and without a hold, the kinds in `postings` select the effect.
        """
        phases, postings = self._phases_by_state[order.root.lifecycle, fact.state], fact.postings
        transfers, has_courier = expected.transfers, fact.courier_id is not None
        if order.phase is None and (None not in phases or '["hold",' in (postings or "")):
            transfers += order.place_hold()
        if fact.is_capture or (fact.is_settlement and order.phase == "captured"):
            if fact.is_capture:
                if details.fulfilled is not None:
                    expected.terms = order.bill_fulfilled(details)
                expected.is_capture = True
                transfers += order.capture(has_courier=has_courier)
            if fact.is_settlement:
                expected.is_settlement = True
                # The edge can release `fact.courier_id` before it settles. After a settlement, an
                # order can neither gain nor lose a courier.
                is_released = row is not None and row.courier_id is None
                transfers += order.settle(has_courier=has_courier and not is_released)
                transfers += order.release_hold()
        elif details.charges and fact.event_version != 1:
            expected.terms = order.bill_closing_charges(details.charges)
            expected.is_settlement = True
            transfers += order.capture(has_courier=has_courier)
            transfers += order.settle(has_courier=has_courier)
            transfers += order.release_hold()
            order.phase = "settled" if order.captured else "released"
        elif order.phase == "held" and (
            "held" not in phases or ("released" in phases and '["release",' in (postings or ""))
        ):
            transfers += order.release_hold()
            order.phase = "released"

    def _check_party_fact(self, fact: MoneyFact) -> None:
        details, courier_id = self._read_details(fact, fact.details), fact.courier_id
        payout_id = fact.operation_id if fact.action == PAYOUT and details.amount else None
        if fact.action == PAYOUT_FAILED:
            if fact.failed_payout is None:
                self._report_fact(fact, f"payout_id {fact.payout_id!r} is not an applied payout")
                return
            payout_id, (payout_details, courier_id) = details.payout_id, fact.failed_payout
            details = self._read_details(fact, payout_details)
        transfers = []
        if fact.action in (PAYOUT, PAYOUT_FAILED, PAY_IN):
            account = "courier" if details.merchant_id is None else "merchant"
            transfers = list_party_transfers(fact.action, account, details.amount or 0)
        # A historical payout reduces the party's current balance.
        scope = Details(merchant_id=details.merchant_id, currency=details.currency)
        self._compare_fact(fact, _ExpectedFact(transfers, courier_id, payout_id=payout_id), scope)

    def _compare_fact(self, fact: MoneyFact, expected: _ExpectedFact, scope: Details) -> None:
        """Compares `fact` with `expected`. `scope` has the currency, merchant and customer."""
        entries, parties = self._post_transfers(fact, expected, scope)
        postings = _encode_json(expected.transfers).decode() if entries else None
        if fact.postings != postings:
            self._report_fact(fact, f"postings is {fact.postings}, expected {postings}")
        elif self._reads_view and (entries or fact.entries):
            self._compare_entries(fact, entries, scope)
        expected_values = (
            bool(entries),
            parties.get("merchant"),
            parties.get("courier"),
            scope.currency if entries and fact.order_key is None else None,
            expected.payout_id,
            expected.is_capture,
            expected.is_settlement,
        )
        if (values := _get_effect_values(fact)) != expected_values:
            self._report_fact(fact, _format_differences(_EFFECT_COLUMNS, values, expected_values))
        if fact.terms or expected.terms:
            terms = None if expected.terms is None else _encode_json(expected.terms).decode()
            if _parse_json(fact.terms) != _parse_json(terms) or terms is None:
                self._report_fact(fact, f"terms is {fact.terms}, expected {terms}")

    def _post_transfers(
        self, fact: MoneyFact, expected: _ExpectedFact, scope: Details
    ) -> tuple[list[str], dict[str, str | None]]:
        """Adds the transfers to the balances. Returns their entries, and each account's party."""
        entries: list[str] = []
        parties: dict[str, str | None] = {}
        tenant, lane, partition_id = fact.tenant, fact.lane, fact.kafka_partition
        for kind, source, target, amount in expected.transfers:
            for account, change in (source, -amount), (target, amount):
                party = owner = None
                if account == "merchant":
                    party = owner = parties[account] = scope.merchant_id
                elif account == "courier":
                    party = owner = parties[account] = expected.courier_id
                elif account in ("customer", "wallet"):
                    party = scope.customer_id
                label = account if party is None else f"{account} {party}"
                entries.append(f"{len(entries) + 1} {kind} {label} {change}")
                key = tenant, lane, account, owner or "", scope.currency, scope.historical
                totals = self._balances.setdefault((*key, partition_id), [0, 0])
                totals[0] += change
                totals[1] += 1
        return entries, parties

    def _compare_entries(self, fact: MoneyFact, entries: list[str], scope: Details) -> None:
        values = fact.entry_order_id, fact.entry_currency, fact.entry_historical
        expected_values = self._order_id, scope.currency, scope.historical
        if fact.entries != entries and (actual := _sort_entries(fact)) != entries:
            self._report_fact(fact, f"ledger_entries has {actual}, expected {entries}")
        elif values != expected_values:
            differences = _format_differences(_ENTRY_COLUMNS, values, expected_values)
            self._report_fact(fact, f"in ledger_entries, {differences}")
        elif not fact.is_entry_time_equal:
            self._report_fact(fact, "in ledger_entries, posted_at differs from the fact's value")

    def _compare_running_totals(self, fact: MoneyFact, order: ExpectedOrder) -> None:
        values = fact.order_captured, fact.order_refunded, fact.order_adjusted
        expected_values = order.captured or None, order.refunded or None, order.adjusted or None
        if values != expected_values:
            self._report_fact(fact, _format_differences(_RUNNING_COLUMNS, values, expected_values))

    def _compare_order(self, row: MoneyOrder, order: ExpectedOrder) -> None:
        problems = []
        expected_values = (
            _get_root_values(order.root)
            + tuple(msgspec.to_builtins(_get_price_values(order.prices)))
            + _get_current_values(order)
        )
        if (values := row.derived_values) != expected_values:
            problems.append(
                _format_differences(money_rows.DERIVED_COLUMNS, values, expected_values)
            )
        phase = _PHASES.get(row.payment_status)
        # Without an amount to hold, the facts show neither the hold nor its release.
        has_no_hold = order.root.payment_method == CASH or not order.total
        is_unknown = has_no_hold and {phase, order.phase}.isdisjoint(("captured", "settled"))
        if phase != order.phase and not is_unknown:
            problem = f"payment_status is {row.payment_status}, but the payment is"
            problems.append(f"{problem} {order.phase or 'not held'} according to the facts")
        for problem in problems:
            names = row.tenant, row.lane, row.order_id, row.order_id
            self._findings.append(Finding("order_terms", *names, problem))

    def _report_fact(self, fact: MoneyFact, problem: str) -> None:
        names = fact.tenant, fact.lane, self._order_id, fact.operation_id
        self._findings.append(Finding("ledger", *names, problem))


def _sort_entries(fact: MoneyFact) -> list[str]:
    """Sorts by the leading ordinal, which is compared by its length and then by its digits."""
    return sorted(fact.entries or (), key=lambda entry: (entry.find(" "), entry))


def _parse_json(value: str | None) -> object:
    """Returns the decoded `value`, or `value` itself if it is not decodable."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(value or "null")
    return value


def _format_differences(
    names: Sequence[str], values: Sequence[object], expected_values: Sequence[object]
) -> str:
    return "; ".join(
        f"{name} is {value!r}, expected {expected!r}"
        for name, value, expected in zip(names, values, expected_values, strict=True)
        if value != expected
    )
