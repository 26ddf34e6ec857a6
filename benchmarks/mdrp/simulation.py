"""Plays an instance's customers, merchants and couriers against dispatch on the test engine.

The store that the cost function reads receives an order when it is placed, and a courier when its
shift starts. Couriers move only for orders that dispatch has offered to them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from examples import dispatch_cost
from examples.dispatch_cost import MINUTE, Shift, Store
from orderlane.streams.testing import Engine

from ..workload import Decision
from .files import START_TIME, Instance, Solution

_LANE = "city"
_TERMS = {
    "lifecycle": "delivery",
    "currency": "USD",
    "lines": [{"sku": "meal", "quantity": 1, "unit_price": 2000}],
}


@dataclass(frozen=True)
class Method:
    courier_capacity: int
    engine_options: dict[str, Any]


def choose_nearest_courier(order, couriers) -> str | None:
    """Returns the id of the nearest courier that can pick the order up within its shift."""
    store, travel_times = dispatch_cost.store, {}
    for courier in couriers:
        arguments = order.order_id, order.merchant_id, order.ready_at, courier.courier_id
        if plan := dispatch_cost.plan_trip(*arguments, order.now):
            route = plan[1].start_position, store.merchant_positions[order.merchant_id]
            travel_times[courier.courier_id] = store.get_travel_time(*route)
    return min(travel_times, key=travel_times.get, default=None)


METHODS = {
    "example cost": Method(
        3, {"dispatch": True, "cost": dispatch_cost.compute_cost, "lead_seconds": 900}
    ),
    "nearest courier": Method(1, {"dispatch": choose_nearest_courier, "lead_seconds": 600}),
}


class Simulation:
    def __init__(self, instance: Instance, method: Method) -> None:
        self._instance, self._method = instance, method
        self._now = START_TIME
        self._operation_ids = itertools.count()
        self._outcome_count = 0
        self._accepted_at: dict[str, datetime] = {}
        self._store = dispatch_cost.store = Store(
            merchant_positions=instance.merchants,
            meters_per_minute=instance.meters_per_minute,
            pickup_duration=instance.pickup_minutes * MINUTE,
            dropoff_duration=instance.dropoff_minutes * MINUTE,
        )
        self._engine = Engine(
            lifecycles=["delivery"], timers=True, start_time=START_TIME, **method.engine_options
        )

    def run(self) -> Solution:
        """Runs a minute at a time, until every shift and every trip has ended."""
        shifts = self._store.shifts
        end_at = max(courier.end_at for courier in self._instance.couriers.values())
        while self._now <= end_at or any(
            self._now <= shift.trips[-1].end_at for shift in shifts.values() if shift.trips
        ):
            self._engine.advance_to(self._now)
            self._accept_offers()
            self._submit([*self._generate_courier_events(), *self._generate_order_events()])
            self._accept_offers()
            self._now += MINUTE
        trips = {courier_id: shift.trips for courier_id, shift in shifts.items()}
        return Solution(trips, self._accepted_at)

    def _generate_order_events(self) -> Iterator[Decision]:
        for order_id, order in self._instance.orders.items():
            if order.placed_at == self._now:
                self._store.dropoff_positions[order_id] = order.position
                terms = _TERMS | {"merchant_id": order.merchant_id, "ready_at": order.ready_at}
                yield {"action": "PLACE-ORDER", "order_id": order_id, **terms}
                yield {"action": "ACCEPT-ORDER", "order_id": order_id}
            if order.ready_at == self._now:
                yield {"action": "MARK-READY", "order_id": order_id}

    def _generate_courier_events(self) -> Iterator[Decision]:
        for courier_id, courier in self._instance.couriers.items():
            identity = {"courier_id": courier_id}
            if courier.start_at == self._now:
                self._store.shifts[courier_id] = Shift(courier.position, courier.end_at)
                capacity = self._method.courier_capacity
                yield {"action": "SET-COURIER", "capacity": capacity, **identity}
            if courier.end_at == self._now:
                yield {"action": "SET-COURIER", "capacity": 0, **identity}
        for courier_id, shift in self._store.shifts.items():
            for trip in shift.trips:
                for order_id, dropoff_at in trip.dropoffs.items():
                    identity = {"order_id": order_id, "courier_id": courier_id}
                    if trip.pickup_at == self._now:
                        yield {"action": "PICK-UP", **identity}
                    if dropoff_at == self._now:
                        yield {"action": "HAND-OVER", **identity}

    def _accept_offers(self) -> None:
        while outcomes := self._engine.outcomes[self._outcome_count :]:
            self._outcome_count += len(outcomes)
            self._submit(
                [
                    self._accept_offer(outcome.order_id, outcome.courier_id)
                    for outcome in outcomes
                    if (outcome.action, outcome.status) == ("ALLOCATE", "applied")
                ]
            )

    def _accept_offer(self, order_id: str, courier_id: str) -> Decision:
        order = self._instance.orders[order_id]
        arguments = order_id, order.merchant_id, order.ready_at, courier_id
        _, trip = dispatch_cost.plan_trip(*arguments, self._engine.now)
        self._store.save_trip(courier_id, trip)
        self._accepted_at[order_id] = self._now
        return {"action": "ACCEPT-OFFER", "order_id": order_id, "courier_id": courier_id}

    def _submit(self, decisions: list[Decision]) -> None:
        if not decisions:
            return
        receipts = self._engine.submit_all(
            [
                {"operation_id": str(next(self._operation_ids)), "lane": _LANE, **decision}
                for decision in decisions
            ]
        )
        for decision, receipt in zip(decisions, receipts, strict=True):
            if receipt.status != "applied":
                raise SystemExit(f"invalid run: {decision} is {receipt.status}: {receipt.detail}")
