"""The interface through which the policies read, implemented on PostgreSQL and in memory.

A view only looks up rows. The policies interpret the rows, so no view contains a rule.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Protocol

from msgspec import Struct

from ...schemas.lifecycle.model import Lifecycle
from ...schemas.times import to_datetime

ENTERED_AT_COLUMN = "entered_at"
"""The column that stores the log time at which an order entered its state."""
QUEUE_TIME_COLUMN = "queue_time"
"""The column that stores an order's time in its queue. See `get_polled_state`."""
TRACEPARENT_KEY = "traceparent"

type LaneName = tuple[str, str]
"""Tenant and lane."""
type DueOrder = tuple[int, int, OrderTimer]
"""Due time, order key and timer."""


class Scope(Struct, frozen=True):
    """The orders that one policy round may act on.

    Historical orders, and orders with a parked operation, are never in scope.
    """

    applied_until: Mapping[int, int]
    """For each partition, the time up to which its log is known to be applied."""
    tenant: str | None

    @property
    def now(self) -> int:
        return max(self.applied_until.values())


class OrderTimer(Struct, frozen=True, cache_hash=True):
    """A timer: an order in `state` is due `delay` microseconds past the time in `column`."""

    lifecycle: str
    state: str
    column: str
    delay: int
    edge: str
    stage: str | None = None
    """The delivery stage of a delivery timeout, which is also the name of the order's queue."""


class FactRow(Struct, array_like=True, gc=False):
    """The final outcome of one of an order's operations."""

    operation_id: str
    action: str
    status: str
    from_state: str | None
    state: str | None
    courier_id: str | None
    at: int
    recorded_at: int
    traceparent: str | None
    """The unvalidated value from the decision's metadata."""


class OrderRow(Struct, array_like=True, gc=False):
    """The fields of an active order that the policies use."""

    order_key: int
    tenant: str
    lane: str
    order_id: str
    lifecycle: str
    state: str
    version: int
    active: bool
    merchant_id: str
    customer_id: str | None
    courier_id: str | None
    merchant_slot: str | None
    delivery: str | None
    payment_status: str | None
    attributes: dict[str, str] | None
    ready_at: int | None
    facts: list[FactRow]
    """The order's history, in log order."""


ORDER_COLUMNS = OrderRow.__struct_fields__[:-1]
"""The fields of `OrderRow` that are columns of `order_rows`."""


class QueuedOrder(Struct, array_like=True, gc=False):
    order_key: int
    queue_time: int
    """The order's `ready_at`, or `EARLIEST` if dispatch does not wait for `ready_at`."""
    allocation_count: int
    has_proposal: bool


class CourierOrder(Struct, frozen=True):
    """An order that uses one of a courier's slots."""

    order_id: str
    merchant_id: str
    stage: str
    """The delivery stage: proposed, committed, arrived, picked_up or in_delivery."""
    attributes: Mapping[str, str]
    ready_at: datetime | None


class FreeCourier(Struct, frozen=True):
    """A courier with at least one free slot."""

    courier_id: str
    capacity: int
    in_use: int
    orders: tuple[CourierOrder, ...] = ()


class PolicyView(Protocol):
    """A snapshot of the orders and couriers that is consistent within each partition."""

    def read_due_orders(self, scope: Scope, timers: Sequence[OrderTimer]) -> list[DueOrder]:
        """Returns the timers that are due, by due time, order key and index in `timers`."""

    def read_waiting_orders(self, scope: Scope, lead: int) -> dict[LaneName, list[QueuedOrder]]:
        """Returns the dispatch queue's orders whose time is at most `lead` microseconds ahead."""

    def read_orders(self, keys: Collection[int]) -> list[OrderRow]: ...

    def read_free_couriers(
        self, limits: Mapping[LaneName, int], *, include_orders: bool
    ) -> dict[LaneName, list[FreeCourier]]:
        """Returns up to `limits[lane]` couriers per lane: least loaded first, then longest idle.

        A lane with no free courier is omitted. A courier's `orders` are in order of creation.
        """


def build_courier_order(
    order_id: str,
    merchant_id: str,
    stage: str,
    attributes: Mapping[str, str] | None,
    ready_at: int | None,
) -> CourierOrder:
    ready_time = None if ready_at is None else to_datetime(ready_at)
    return CourierOrder(order_id, merchant_id, stage, frozendict(attributes or {}), ready_time)


def get_timers(lifecycle: Lifecycle) -> Iterator[OrderTimer]:
    """Yields the lifecycle's deadlines, activations, state timeouts and delivery timeouts."""
    for name, state in lifecycle.states.items():
        if lifecycle.deadline and name in lifecycle.edges[lifecycle.deadline].sources:
            yield OrderTimer(lifecycle.name, name, "deadline", 0, lifecycle.deadline)
        if edge := lifecycle.find_edge_with_effect("activate", name):
            yield OrderTimer(lifecycle.name, name, "activate_at", 0, edge)
        if timeout := state.timeout:
            delay = timeout.seconds * 10**6
            yield OrderTimer(lifecycle.name, name, ENTERED_AT_COLUMN, delay, timeout.edge)
        for stage, timeout in lifecycle.delivery_timeouts.items():
            if name in lifecycle.edges[edge := timeout.edge].sources:
                delay = timeout.seconds * 10**6
                yield OrderTimer(lifecycle.name, name, QUEUE_TIME_COLUMN, delay, edge, stage)
