"""The interface that matches one lane's orders to its couriers, and the sequential matcher."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from time import monotonic
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ...projector.queries.policy_view import CourierOrder, FreeCourier
from ...schemas.times import to_datetime
from .history import OrderHistory
from .policy import MAX_ORDERS

REOFFER_BACKOFF_SECONDS = 60
"""The minimum time from a courier's first release of an order to the next offer of that order."""
MAX_REOFFER_BACKOFF_SECONDS = 3600
"""The backoff doubles with each release up to this limit, because every offer is stored."""

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 16, MAX_ORDERS // 4
_ERROR_LOG_INTERVAL_SECONDS = 10

log = logging.getLogger("orderlane")


class WaitingOrder(Struct, frozen=True):
    """An order that needs a courier, as passed to `choose` and `cost`."""

    tenant: str
    lane: str
    order_id: str
    merchant_id: str
    customer_id: str | None
    waiting_since: datetime
    lifecycle: str
    state: str
    attributes: Mapping[str, str]
    ready_at: datetime | None
    now: datetime
    """The time of the round, on the clock that the timers use."""


type Choose = Callable[[WaitingOrder, Sequence[FreeCourier]], str | None]
"""A function that returns a candidate's `courier_id`, or None to leave the order waiting."""
type Cost = Callable[[WaitingOrder, FreeCourier], float | None]
"""A function that returns the cost of an assignment, or None to forbid the assignment."""
type Match = tuple[OrderHistory, str]
"""An order and the id of its new courier."""


class Matcher(Protocol):
    """Matches one lane's orders to its free couriers during one round."""

    def get_batch_size(self) -> int:
        """Returns the number of orders to pass to `match_orders`, or 0 to end the lane's round."""

    def match_orders(self, histories: Sequence[OrderHistory], now: int) -> list[Match]: ...


class CallbackErrorHandler:
    """Logs the failures of a user's function, at most once per interval, or raises them."""

    def __init__(self, function_name: str, raise_errors: bool) -> None:
        self._function_name, self._raise_errors = function_name, raise_errors
        self._next_log_time = 0.0

    def handle_error(self, order: WaitingOrder, error: Exception) -> None:
        if self._raise_errors:
            raise error
        if (now := monotonic()) >= self._next_log_time:
            self._next_log_time = now + _ERROR_LOG_INTERVAL_SECONDS
            message = "callback %s failed for order_id %r; retrying"
            log.error(message, self._function_name, order.order_id, exc_info=error)


class SequentialMatcher:
    """Gives each order in turn the courier that `choose` returns, or else the least loaded."""

    def __init__(
        self,
        couriers: Sequence[FreeCourier],
        choose: Choose | None,
        error_handler: CallbackErrorHandler,
    ) -> None:
        self._couriers = {courier.courier_id: courier for courier in couriers}
        self._free_slot_count = sum(courier.capacity - courier.in_use for courier in couriers)
        self._choose, self._error_handler = choose, error_handler

    def get_batch_size(self) -> int:
        slot_count = self._free_slot_count
        return min(max(slot_count, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE) if slot_count else 0

    def match_orders(self, histories: Sequence[OrderHistory], now: int) -> list[Match]:
        matches = []
        for history in histories:
            order = build_waiting_order(history, now)
            for candidates in self._iterate_candidate_sets(history, now):
                if candidates and (courier := self._select_courier(order, candidates)):
                    self._reserve_slot(courier, order)
                    matches.append((history, courier.courier_id))
                    break
        return matches

    def _iterate_candidate_sets(
        self, history: OrderHistory, now: int
    ) -> Iterator[dict[str, FreeCourier]]:
        """Yields the couriers who never released the order, then all who are not in backoff."""
        if not history.release_times:
            yield self._couriers
            return
        previous_count = 0
        for has_alternative in True, False:
            candidates = self._couriers.copy()
            for courier_id in get_excluded_couriers(history, now, has_alternative):
                candidates.pop(courier_id, None)
            if len(candidates) > previous_count:
                previous_count = len(candidates)
                yield candidates

    def _select_courier(
        self, order: WaitingOrder, candidates: dict[str, FreeCourier]
    ) -> FreeCourier | None:
        if self._choose is None:
            return min(candidates.values(), key=attrgetter("in_use"))
        try:
            if (courier_id := self._choose(order, list(candidates.values()))) is None:
                return None
            if isinstance(courier_id, str) and courier_id in candidates:
                return candidates[courier_id]
            raise ValueError(f"choose returned {courier_id!r:.80}, which is not a candidate's id")
        except Exception as error:
            self._error_handler.handle_error(order, error)
            return None

    def _reserve_slot(self, courier: FreeCourier, order: WaitingOrder) -> None:
        self._free_slot_count -= 1
        # Reinsertion moves the courier to the end, as the one with the shortest idle time.
        del self._couriers[courier.courier_id]
        if (in_use := courier.in_use + 1) < courier.capacity:
            identity = order.order_id, order.merchant_id
            proposal = CourierOrder(*identity, "proposed", order.attributes, order.ready_at)
            orders = (*courier.orders, proposal)
            self._couriers[courier.courier_id] = replace(courier, in_use=in_use, orders=orders)


def get_excluded_couriers(
    history: OrderHistory, now: int, has_alternative: bool
) -> Collection[str]:
    """Returns the ids of the order's earlier couriers that must not get an offer at `now`.

    `has_alternative` is whether a courier who never released the order can take the order.
    """
    if has_alternative:
        return history.release_times.keys()
    return get_reoffer_times(history, now).keys()


def get_reoffer_times(history: OrderHistory, now: int) -> dict[str, int]:
    """Returns the end of the backoff of each earlier courier that is in backoff at `now`."""
    reoffer_times = {}
    for courier_id, release_time in history.release_times.items():
        seconds = REOFFER_BACKOFF_SECONDS << (history.release_counts[courier_id] - 1)
        if (end_time := release_time + min(seconds, MAX_REOFFER_BACKOFF_SECONDS) * 10**6) > now:
            reoffer_times[courier_id] = end_time
    return reoffer_times


def build_waiting_order(history: OrderHistory, now: int) -> WaitingOrder:
    order = history.order
    return WaitingOrder(
        tenant=order.tenant,
        lane=order.lane,
        order_id=order.order_id,
        merchant_id=order.merchant_id,
        customer_id=order.customer_id,
        waiting_since=to_datetime(history.waiting_since),
        lifecycle=order.lifecycle,
        state=order.state,
        attributes=frozendict(order.attributes or {}),
        ready_at=None if order.ready_at is None else to_datetime(order.ready_at),
        now=to_datetime(now),
    )
