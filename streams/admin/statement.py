"""The `statement` command itemizes a merchant's or a courier's balance for a period."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct
from sqlalchemy import Connection

from ...projector.queries.statement import (
    CurrencyStatement,
    Party,
    find_party,
    read_currency_statements,
)
from ...projector.storage.clock import read_server_time
from ...projector.storage.partitions import Partition, read_partitions
from ...projector.storage.selection import Selection, check_name
from ...projector.storage.shards import enter_shard
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.messages.terms import COURIER, MERCHANT
from ...schemas.times import to_datetime
from ..kafka.cluster import Cluster
from ..settings import Settings
from .periods import (
    Period,
    PeriodBound,
    confirm_period_closed,
    infer_period_closed,
    load_time_zone,
    resolve_period,
)
from .stable_snapshot import read_stable_snapshot

_BOUND_NAMES = "start (--from)", "end (--to)"

log = logging.getLogger("orderlane")


class Statement(Struct, frozen=True):
    tenant: str
    lane: str
    account: str
    party: str
    start: datetime
    end: datetime
    """The exclusive end of the period."""
    provisional: bool
    """Whether entries may still be posted in the period."""
    currencies: list[CurrencyStatement]


class DraftStatement(NamedTuple):
    """The part of a statement that one database snapshot provides."""

    party: Party
    period: Period
    currencies: list[CurrencyStatement]
    partition: Partition

    def infer_closed(self) -> bool | None:
        """Returns whether the period is closed, or None if that requires `confirm_closed`."""
        return infer_period_closed(self.partition, self.period)

    def confirm_closed(self, cluster: Cluster) -> bool:
        return confirm_period_closed(cluster, self.partition, self.period)

    def to_statement(self, *, is_provisional: bool) -> Statement:
        names = self.party.tenant, self.party.lane, self.party.account, self.party.party_id
        bounds = to_datetime(self.period.start), to_datetime(self.period.end)
        return Statement(*names, *bounds, is_provisional, self.currencies)


def statement(
    *,
    merchant_id: str | None = None,
    courier_id: str | None = None,
    start: PeriodBound,
    end: PeriodBound,
    tenant: str | None = None,
    lane: str | None = None,
    currency: str | None = None,
    time_zone: str = "UTC",
    settings: Settings | None = None,
) -> Statement:
    """Returns the statement of either `merchant_id` or `courier_id`, from `start` through `end`.

    A date is that whole day in `time_zone`. `tenant` or `lane` is needed only if the party's id is
    ambiguous. Raises `InputError` for an unknown or ambiguous party, and its subclass
    `ArchivedError` if the period may have an archived entry of the party.
    """
    if (merchant_id is None) == (courier_id is None):
        raise InputError(
            "specify exactly one of merchant_id (--merchant) and courier_id (--courier)"
        )
    account, party_id = (
        (MERCHANT, merchant_id or "") if courier_id is None else (COURIER, courier_id)
    )
    check_name(f"{account}_id", party_id)
    if not party_id:
        raise InputError(f"{account}_id (--{account}) is empty; set a value")
    settings, selection = settings or Settings(), Selection(tenant, lane)
    zone = load_time_zone(time_zone)

    def read_draft(connection: Connection) -> DraftStatement:
        period = resolve_period(start, end, zone, read_server_time(connection), _BOUND_NAMES)
        party = find_party(connection, selection, account, party_id)
        if currency is not None and currency.upper() not in party.balances:
            problem = f"{account} {party_id!r} has no ledger entries in currency {currency!r}"
            raise InputError(f"{problem}; expected one of {', '.join(party.balances)}")
        return read_draft_statement(connection, party, period, currency)

    draft = read_stable_snapshot(settings, read_draft, lane=lane)
    if (is_closed := draft.infer_closed()) is None:
        with suppress_confirmation_error():
            is_closed = draft.confirm_closed(Cluster(settings))
    return draft.to_statement(is_provisional=not is_closed)


@contextmanager
def suppress_confirmation_error() -> Iterator[None]:
    """Logs an `OrderlaneError`, so that without Kafka a statement is provisional."""
    try:
        yield
    except OrderlaneError as error:
        log.warning("cannot confirm that the period is closed: %s", error)


def read_draft_statement(
    connection: Connection, party: Party, period: Period, currency: str | None
) -> DraftStatement:
    codes = [code for code in party.balances if currency is None or code == currency.upper()]
    currencies = read_currency_statements(
        connection, party, codes, period.start, period.end, period.zone
    )
    # All entries of a lane are in one partition, so no other partition can change the result.
    with enter_shard(connection, party.partition_id):
        [partition] = read_partitions(connection, [party.partition_id])
    return DraftStatement(party, period, currencies, partition)
