"""Derives a fact's time from the decision's `at`, which comes from the producer's clock."""

from ...schemas.times import format_timestamp
from .model import Fact, Order

MAX_LEAD = 5 * 60 * 1_000_000
"""The maximum lead, in microseconds, of a fact's time over its record's append time."""


def cap_time(fact: Fact, activate_at: int | None) -> None:
    """Caps `fact.at`, and reports the cap in `fact.detail` unless `fact.detail` is already set."""
    limit = _get_limit(fact.recorded_at, activate_at)
    if fact.at > limit:
        fact.detail = fact.detail or (
            f"Action {fact.action} took effect. The event time {format_timestamp(fact.at)} is "
            "more than 5 minutes after Kafka recorded the decision, "
            f"so the event time is capped at {format_timestamp(limit)}."
        )
        fact.at = limit


def set_entry_time(fact: Fact, order: Order, log_time: int, rules_version: int) -> None:
    """Starts the timeout of the state that `order` enters at `log_time`."""
    if rules_version == 1:
        order.entered_at = fact.recorded_at
    elif log_time > order.entered_at:
        order.entered_at = log_time


def add_event(fact: Fact, order: Order, log_time: int, rules_version: int) -> None:
    """Makes `fact` the order's next event, no earlier than the previous event."""
    order.version = fact.event_version = order.version + 1
    # Rules version 1 could store an `updated_at` beyond the limit. Later events ignore that value.
    if fact.at < order.updated_at and (
        rules_version == 1
        or order.updated_at <= _get_limit(max(order.entered_at, log_time), order.activate_at)
    ):
        fact.at = order.updated_at
    order.updated_at = fact.at


def _get_limit(log_time: int, activate_at: int | None) -> int:
    return max(log_time + MAX_LEAD, activate_at or 0)
