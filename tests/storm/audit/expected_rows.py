"""Builds the rows that the topics imply, divided between the database and the archive."""

from collections import Counter
from dataclasses import dataclass, field

MONEY_COLUMNS = "payment_status", "open_hold", "goods", "total", "captured", "refunded", "adjusted"
_PERSONAL_ACCOUNTS = "customer", "wallet"


@dataclass
class ExpectedRows:
    facts: dict = field(default_factory=dict)
    orders: dict = field(default_factory=dict)
    entries: Counter = field(default_factory=Counter)
    """The sum of the ledger entries of each operation and account."""


def build_expected_rows(history):
    """Returns the rows of the database, and those of the archive, which has no personal data."""
    stored, archived, archive = ExpectedRows(), ExpectedRows(), history.expected_archive
    for key, outcome in history.final_outcomes.items():
        rows = archived if key in archive.operations else stored
        rows.facts[key] = (*outcome.result, *outcome.position, outcome.sequence)
    for key, order in history.expected_state.orders.items():
        row = (order.state, order.version, order.ready_at, *map(order.money.get, MONEY_COLUMNS))
        if key in archive.orders:
            archived.orders[key] = row
        else:
            stored.orders[key] = (*row, order.attributes)
    for ledger in history.expected_state.ledgers_by_partition.values():
        for entry in ledger.entries:
            key = entry.tenant, entry.lane, entry.operation_id, entry.order_id
            rows, party = stored, entry.party
            if key in archive.operations:
                rows, party = archived, None if entry.account in _PERSONAL_ACCOUNTS else party
            rows.entries[*key, entry.account, party, entry.currency, entry.posted_at] += (
                entry.amount
            )
    return stored, archived
