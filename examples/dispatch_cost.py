"""A cost function for dispatch. Copy it, and replace `store` with your own store of positions.

    orderlane policies --dispatch --lead-seconds 900 --cost examples.dispatch_cost:compute_cost

With a capacity of 3, a busy courier can take its next order, or add an order to a trip that it
has not picked up yet. When a courier accepts an offer, append the result of `plan_trip` to its
trips with `store.save_trip`.
"""

import math
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import permutations

MINUTE = timedelta(minutes=1)
COURIER_TIME_WEIGHT = 0.1
"""The cost of a minute of a courier's shift, relative to a minute of a customer's wait."""

type Position = tuple[float, float]


@dataclass(frozen=True)
class Trip:
    """One pickup at a merchant, followed by one or more drop-offs."""

    merchant_id: str
    departure_at: datetime
    ready_at: datetime
    pickup_at: datetime
    dropoffs: dict[str, datetime]
    """The drop-off time of each order id, in route order."""
    end_at: datetime
    start_position: Position
    end_position: Position


@dataclass
class Shift:
    start_position: Position
    end_at: datetime
    trips: list[Trip] = field(default_factory=list)


@dataclass
class Store:
    """Positions in meters, and the couriers' accepted trips. Orderlane stores none of them."""

    merchant_positions: dict[str, Position] = field(default_factory=dict)
    dropoff_positions: dict[str, Position] = field(default_factory=dict)
    shifts: dict[str, Shift] = field(default_factory=dict)
    meters_per_minute: float = 320
    pickup_duration: timedelta = 4 * MINUTE
    dropoff_duration: timedelta = 4 * MINUTE

    def get_travel_time(self, origin: Position, destination: Position) -> timedelta:
        return math.ceil(math.dist(origin, destination) / self.meters_per_minute) * MINUTE

    def save_trip(self, courier_id: str, trip: Trip) -> None:
        """Appends `trip`, or replaces the last trip if `trip` extends it."""
        trips = self.shifts[courier_id].trips
        if trips and trips[-1].dropoffs.keys() <= trip.dropoffs.keys():
            trips.pop()
        trips.append(trip)


store = Store()


def compute_cost(order, courier) -> float | None:
    """Returns the cost in minutes, or None if the courier cannot take the order now."""
    # The courier's route is unknown while an offer is unanswered.
    if any(current.stage == "proposed" for current in courier.orders):
        return None
    plan = plan_trip(
        order.order_id, order.merchant_id, order.ready_at, courier.courier_id, order.now
    )
    return plan[0] if plan else None


def plan_trip(
    order_id: str, merchant_id: str, ready_at: datetime | None, courier_id: str, now: datetime
) -> tuple[float, Trip] | None:
    """Returns the cost and the trip of the cheapest way for the courier to deliver the order."""
    shift = store.shifts[courier_id]
    ready_at = ready_at or now
    last = shift.trips[-1] if shift.trips else None
    position = last.end_position if last else shift.start_position
    free_at = max(now, last.end_at) if last else now

    def add_cost(trip: Trip, delay: timedelta) -> tuple[float, Trip]:
        # No other order can use the time after the end of the shift, so that time is free.
        courier_time = min(trip.end_at, shift.end_at) - min(free_at, shift.end_at)
        delay += trip.dropoffs[order_id] - ready_at
        return (delay + COURIER_TIME_WEIGHT * courier_time) / MINUTE, trip

    next_trip = _build_trip(merchant_id, position, free_at, ready_at, [order_id])
    plans = [add_cost(next_trip, timedelta())]
    if last and last.merchant_id == merchant_id and now < last.pickup_at:
        start = last.start_position, last.departure_at, max(ready_at, last.ready_at)
        for route in permutations([*last.dropoffs, order_id]):
            bundle = _build_trip(merchant_id, *start, route)
            delays = (bundle.dropoffs[other] - at for other, at in last.dropoffs.items())
            plans.append(add_cost(bundle, sum(delays, timedelta())))
    feasible_plans = (plan for plan in plans if plan[1].pickup_at <= shift.end_at)
    return min(feasible_plans, key=lambda plan: plan[0], default=None)


def _build_trip(merchant_id, start_position, departure_at, ready_at, order_ids) -> Trip:
    # Half of a stop is the walk from the vehicle, and half is the walk back.
    position = store.merchant_positions[merchant_id]
    arrival_at = departure_at + store.get_travel_time(start_position, position)
    pickup_at = max(ready_at, arrival_at + store.pickup_duration / 2)
    end_at, dropoffs = pickup_at + store.pickup_duration / 2, {}
    for order_id in order_ids:
        destination = store.dropoff_positions[order_id]
        end_at += store.get_travel_time(position, destination) + store.dropoff_duration
        dropoffs[order_id], position = end_at - store.dropoff_duration / 2, destination
    return Trip(
        merchant_id, departure_at, ready_at, pickup_at, dropoffs, end_at, start_position, position
    )
