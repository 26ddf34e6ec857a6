"""The commands that only read the database: `show`, `pending`, `balances` and `watermark`."""

from datetime import datetime
from functools import partial

from ...projector.queries import reports
from ...projector.queries.ledger import read_account_totals
from ...projector.queries.reports import OrderDetails, PendingOperation, Row
from ...projector.storage.selection import Selection
from ..settings import Settings
from .stable_snapshot import read_stable_snapshot


def show(
    order_id: str,
    *,
    tenant: str | None = None,
    lane: str | None = None,
    settings: Settings | None = None,
) -> OrderDetails:
    """Returns an order's details, or raises `ArchivedError` if the order is archived.

    `tenant` or `lane` is needed only if `order_id` is ambiguous.
    """
    read = partial(reports.read_order_details, selection=Selection(tenant, lane, order_id))
    return read_stable_snapshot(settings or Settings(), read, lane=lane)


def pending(
    *, tenant: str | None = None, lane: str | None = None, settings: Settings | None = None
) -> list[PendingOperation]:
    """Returns the waiting and parked operations."""
    read = partial(reports.read_pending_operations, selection=Selection(tenant, lane))
    return read_stable_snapshot(settings or Settings(), read, lane=lane)


def balances(*, settings: Settings | None = None) -> list[Row]:
    """Returns the ledger balance for each currency and account, including historical orders."""
    return read_stable_snapshot(settings or Settings(), read_account_totals)


def watermark(tenant: str, *, settings: Settings | None = None) -> datetime | None:
    """Returns the latest event or activation time of `tenant`, or None if there is no data."""
    read = partial(reports.read_watermark, tenant=tenant)
    return read_stable_snapshot(settings or Settings(), read)
