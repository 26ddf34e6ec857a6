"""Compares `balance_rows` and the view `balances` with the sums of the expected postings.

The postings of archived orders are not stored, so `archived_balance_rows` provides their sums.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, text

from ..storage.selection import Selection
from .verifier import Finding, StoredRow, stream_rows


class BalanceKey(NamedTuple):
    tenant: str
    lane: str
    account: str
    party: str
    """A merchant id or a courier id. It is empty for the other accounts."""
    currency: str | None
    historical: bool
    kafka_partition: int | None


type BalanceTotals = dict[tuple[str, str, str, str, str | None, bool, int | None], list[int]]
"""Maps the fields of a `BalanceKey` to a balance and its entry count."""


def check_balances(
    connection: Connection, selection: Selection, totals: BalanceTotals
) -> Iterator[Finding]:
    expected_rows = {BalanceKey(*key): values for key, values in totals.items()}
    columns = f"{', '.join(BalanceKey._fields)}, balance, entry_count"
    for *fields, balance, entry_count in _read_rows(
        connection, selection, "archived_balance_rows", columns
    ):
        expected_values = expected_rows.setdefault(BalanceKey(*fields), [0, 0])
        expected_values[0] += balance
        expected_values[1] += entry_count
    yield from _compare_rows(connection, selection, "balance_rows", columns, expected_rows)

    view_rows: defaultdict[BalanceKey, list[int]] = defaultdict(lambda: [0])
    for key, (balance, _) in expected_rows.items():
        if key.party and not key.historical:
            view_rows[key._replace(kafka_partition=None)][0] += balance
    columns = "tenant, lane, account, party, currency, false, NULL, balance"
    yield from _compare_rows(connection, selection, "balances", columns, view_rows)


def _compare_rows(
    connection: Connection,
    selection: Selection,
    relation: str,
    columns: str,
    expected_rows: Mapping[BalanceKey, list[int]],
) -> Iterator[Finding]:
    """Compares `columns`, which are a `BalanceKey` and then its values, with `expected_rows`."""
    unmatched_rows, key_size = dict(expected_rows), len(BalanceKey._fields)
    for row in _read_rows(connection, selection, relation, columns):
        key, values = BalanceKey(*row[:key_size]), list(row[key_size:])
        if values != (expected_values := unmatched_rows.pop(key, None)):
            yield _create_finding(relation, key, values, expected_values)
    for key, values in unmatched_rows.items():
        yield _create_finding(relation, key, None, values)


def _read_rows(
    connection: Connection, selection: Selection, relation: str, columns: str
) -> Iterator[StoredRow]:
    query = text(f"SELECT {columns} FROM {relation} b WHERE {selection.to_sql('b')}")
    return stream_rows(connection, query, selection.parameters)


def _create_finding(
    relation: str, key: BalanceKey, actual: list[int] | None, expected: list[int] | None
) -> Finding:
    owner = f"{key.account} {key.party!r}" if key.party else f"account {key.account}"
    scope = f"{'historical ' if key.historical else ''}{key.currency}"
    if key.kafka_partition is not None:
        scope += f", partition {key.kafka_partition}"
    problem = f"{relation} has {_format_values(actual)} for {owner} ({scope})"
    problem += f", expected {_format_values(expected)}"
    return Finding("balance", key.tenant, key.lane, None, key.party or key.account, problem)


def _format_values(values: list[int] | None) -> str:
    fields = zip(("balance", "entry_count"), values or (), strict=False)
    return " ".join(f"{name}={value}" for name, value in fields) or "no row"
