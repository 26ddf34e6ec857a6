"""Summarizes an order's ledger entries as transfers, totals and each party's share."""

from collections import Counter, defaultdict
from itertools import batched
from typing import NamedTuple

from msgspec import Struct

from ...projector.queries.reports import Row
from ...projector.rules.ledger import CLEARING_ACCOUNT
from ...schemas.messages.terms import SETTLED_ACCOUNTS


class LedgerTransfer(NamedTuple):
    """The two entries of one movement. The amount of `target` is positive."""

    source: Row
    target: Row


class OrderMoney(Struct, frozen=True):
    transfers: list[LedgerTransfer]
    transfers_by_operation: dict[str, list[LedgerTransfer]]
    totals_by_kind: Counter[str]
    unsettled: int
    """The captured amount that is not yet settled to any party."""
    shares: dict[tuple[str, str | None], Counter[str]]
    """The net amount of each kind of transfer, by account and party."""


def summarize_ledger_entries(entries: list[Row]) -> OrderMoney:
    """Summarizes `entries`, in which each transfer's source precedes its target."""
    transfers = [LedgerTransfer(*pair) for pair in batched(entries, 2, strict=True)]
    transfers_by_operation = defaultdict(list)
    totals_by_kind: Counter[str] = Counter()
    for transfer in transfers:
        transfers_by_operation[transfer.target["operation_id"]].append(transfer)
        totals_by_kind[transfer.target["kind"]] += transfer.target["amount"]
    shares: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    for account in SETTLED_ACCOUNTS:
        for entry in entries:
            if entry["account"] == account:
                shares[account, entry["party"]][entry["kind"]] += entry["amount"]
    unsettled = sum(entry["amount"] for entry in entries if entry["account"] == CLEARING_ACCOUNT)
    return OrderMoney(
        transfers, dict(transfers_by_operation), totals_by_kind, unsettled, dict(shares)
    )
