"""Derives the values by which the policies find an open order."""

from ...schemas.lifecycle.catalog import Catalog
from ...schemas.times import EARLIEST
from .model import Order, PolledState


def get_polled_state(order: Order, catalog: Catalog) -> PolledState | None:
    """Returns None if no policy can act on `order`, and no report lists `order` as overdue."""
    key = order.lifecycle, order.state, order.delivery, order.deadline is not None
    if (polling := catalog.polling_table.get(key)) is None or order.historical:
        return None
    is_state_polled, queue, time_column = polling
    if queue is None:
        return order.state, order.entered_at, None, None
    queue_time = order.ready_at if time_column == "ready_at" else None
    if time_column == "stage_entered_at":
        # The column is null if a replacement lifecycle added the timeout during this stage.
        queue_time = order.entered_at if order.stage_entered_at is None else order.stage_entered_at
    state, entered_at = (order.state, order.entered_at) if is_state_polled else (None, None)
    return state, entered_at, queue, EARLIEST if queue_time is None else queue_time
