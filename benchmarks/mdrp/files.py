"""Reads an instance and writes a solution, in the formats of mdrplib's MDRPInstances.pdf."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from examples.dispatch_cost import MINUTE, Position, Trip

START_TIME = datetime(2026, 1, 5, 8, tzinfo=UTC)
"""The time of an instance's minute 0."""


@dataclass(frozen=True)
class Order:
    merchant_id: str
    position: Position
    placed_at: datetime
    ready_at: datetime


@dataclass(frozen=True)
class Courier:
    position: Position
    start_at: datetime
    end_at: datetime


@dataclass(frozen=True)
class Instance:
    merchants: dict[str, Position]
    orders: dict[str, Order]
    couriers: dict[str, Courier]
    meters_per_minute: float
    pickup_minutes: float
    dropoff_minutes: float


@dataclass(frozen=True)
class Solution:
    trips: dict[str, list[Trip]]
    """The trips of each courier id, in time order."""
    accepted_at: dict[str, datetime]
    """The time at which a courier accepted each order id."""


def read_instance(directory: Path) -> Instance:
    def read_rows(name: str) -> list[list[str]]:
        lines = (directory / f"{name}.txt").read_text().splitlines()
        return list(csv.reader(lines[1:], delimiter="\t"))

    def parse_time(minute: str) -> datetime:
        return START_TIME + int(minute) * MINUTE

    merchants = {name: (float(x), float(y)) for name, x, y in read_rows("restaurants")}
    orders = {
        name: Order(merchant_id, (float(x), float(y)), parse_time(placed), parse_time(ready))
        for name, x, y, placed, merchant_id, ready in read_rows("orders")
    }
    couriers = {
        name: Courier((float(x), float(y)), parse_time(start), parse_time(end))
        for name, x, y, start, end in read_rows("couriers")
    }
    [parameters] = read_rows("instance_parameters")
    return Instance(merchants, orders, couriers, *map(float, parameters[:3]))


def write_solution(directory: Path, instance: Instance, solution: Solution) -> None:
    assignments, deliveries, moves = [], [], []
    for courier_id, trips in solution.trips.items():
        origin = "0"
        for trip in trips:
            assigned_at = max(solution.accepted_at[order_id] for order_id in trip.dropoffs)
            assignments.append((assigned_at, trip.pickup_at, courier_id, *trip.dropoffs))
            moves.append((courier_id, trip.departure_at, origin, trip.merchant_id))
            origin = trip.merchant_id
            departure_at = trip.pickup_at + instance.pickup_minutes / 2 * MINUTE
            for order_id, dropoff_at in trip.dropoffs.items():
                order = instance.orders[order_id]
                times = order.placed_at, order.ready_at, trip.pickup_at, dropoff_at
                deliveries.append((order_id, *times, courier_id))
                moves.append((courier_id, departure_at, origin, order_id))
                origin, departure_at = order_id, dropoff_at + instance.dropoff_minutes / 2 * MINUTE
    directory.mkdir(parents=True, exist_ok=True)
    for name, header, rows in (
        ("assignments", "assignment_time pickup_time courier orders", assignments),
        ("orders", "order placement_time ready_time pickup_time dropoff_time courier", deliveries),
        ("couriers", "courier departure_time origin destination", moves),
    ):
        lines = header, *map(_format_row, rows)
        (directory / f"solution_info_{name}.txt").write_text("\n".join(lines) + "\n")


def _format_row(row: Iterable[str | datetime]) -> str:
    return " ".join(
        value if isinstance(value, str) else f"{(value - START_TIME) / MINUTE:g}" for value in row
    )
