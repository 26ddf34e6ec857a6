"""The standard workload: the same seeded decisions for Orderlane and for each peer."""

import itertools
import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from confluent_kafka import murmur2

type Decision = dict[str, Any]

PARTITIONS = 2
START_TIME = datetime(2026, 1, 5, 12, tzinfo=UTC)
DECISION_INTERVAL = timedelta(milliseconds=5)

_COMMISSION_BPS = 2500
_COURIER_PAY = 450
_CHARGES = (
    {"code": "commission", "payer": "merchant", "payee": "platform", "rate_bps": _COMMISSION_BPS},
    {"code": "courier_pay", "payer": "platform", "payee": "courier", "amount": _COURIER_PAY},
)

# The actions after F-SUBMIT, with their expected versions. ALLOCATE keeps the version.
STEPS = (
    ("F-MERCHANT-ACCEPT", 1),
    ("F-PREPARE", 2),
    ("F-READY", 3),
    ("ALLOCATE", 4),
    ("F-ASSIGN", 4),
    ("F-ARRIVE", 5),
    ("F-PICKUP", 6),
    ("F-DELIVERING", 7),
    ("F-PAYABLE", 8),
    ("F-PAY-OK", 9),
    ("F-SETTLE", 10),
)


@dataclass(frozen=True)
class Workload:
    """Interleaved orders that run from submission to settlement without rejections.

    `merchants` and `couriers` are per lane. Equal fields generate equal decisions.
    """

    orders: int = 60_000
    open_orders: int = 50_000
    lanes: int = 48
    merchants: int = 200
    couriers: int = 500
    seed: int = 1
    partitions: int = PARTITIONS
    has_charges: bool = False
    """Whether every order has commission, tax and courier pay."""

    def __post_init__(self) -> None:
        for name in ("orders", "open_orders", "lanes", "merchants", "couriers"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")

    @property
    def decision_count(self) -> int:
        """The number of decisions, including SET-MERCHANT and SET-COURIER."""
        return self.lanes * (self.merchants + self.couriers) + self.orders * (1 + len(STEPS))

    def generate_decisions(self) -> Iterator[Decision]:
        """Yields every decision in log order, in its JSON representation."""
        rng = self._create_rng("operations")
        for index, decision in enumerate(
            itertools.chain(self._generate_capacities(), self._generate_traffic())
        ):
            at = (START_TIME + index * DECISION_INTERVAL).isoformat(timespec="milliseconds")
            yield {"operation_id": _generate_uuid(rng), **decision, "at": at}

    def compute_balances(self) -> dict[str, int]:
        """Returns the expected ledger balance of each account after all decisions are applied."""
        merchant = courier = platform = tax = 0
        for order in self._generate_submissions():
            goods = _sum_line_prices(order["lines"])
            commission, courier_pay = (goods * _COMMISSION_BPS + 5000) // 10_000, _COURIER_PAY
            if not self.has_charges:
                commission = courier_pay = 0
            merchant += goods - commission
            courier += order["delivery_fee"] + order["tip"] + courier_pay
            platform += order["service_fee"] - order.get("discount", 0) + commission - courier_pay
            tax += order.get("tax", 0)
        return {
            "customer": -(merchant + courier + platform + tax),
            "hold": 0,
            "clearing": 0,
            "merchant": merchant,
            "courier": courier,
            "platform": platform,
        } | ({"tax": tax} if tax else {})

    def _create_rng(self, stream_name: str) -> random.Random:
        # Separate generators let `compute_balances` generate the orders without interleaving.
        return random.Random(f"{self.seed}/{stream_name}")

    def _get_lane_names(self) -> list[str]:
        """Returns lane names that are evenly distributed over the partitions."""
        candidates = (f"lane-{index}" for index in itertools.count())
        return [
            next(
                name
                for name in candidates
                if murmur2(name.encode(), self.partitions) == partition_id
            )
            for partition_id in itertools.islice(
                itertools.cycle(range(self.partitions)), self.lanes
            )
        ]

    def _generate_capacities(self) -> Iterator[Decision]:
        # With this capacity, no merchant or courier can become full.
        capacity = self.open_orders
        for lane in self._get_lane_names():
            merchant = {"lane": lane, "action": "SET-MERCHANT", "capacity": capacity}
            courier = {"lane": lane, "action": "SET-COURIER", "capacity": capacity}
            yield from (
                {**merchant, "merchant_id": f"m-{index}"} for index in range(self.merchants)
            )
            yield from ({**courier, "courier_id": f"c-{index}"} for index in range(self.couriers))

    def _generate_submissions(self) -> Iterator[Decision]:
        rng = self._create_rng("orders")
        for lane in itertools.islice(itertools.cycle(self._get_lane_names()), self.orders):
            yield {
                "lane": lane,
                "action": "F-SUBMIT",
                "order_id": _generate_uuid(rng),
                "merchant_id": f"m-{rng.randrange(self.merchants)}",
                "customer_id": f"u-{rng.randrange(1_000_000)}",
                **_generate_terms(rng, self.has_charges),
            }

    def _generate_traffic(self) -> Iterator[Decision]:
        """Advances random orders, and keeps `open_orders` open while submissions remain."""
        rng = self._create_rng("traffic")
        submissions = self._generate_submissions()
        open_order_steps: list[Iterator[Decision]] = []
        while True:
            for order in itertools.islice(submissions, self.open_orders - len(open_order_steps)):
                courier_id = f"c-{rng.randrange(self.couriers)}"
                open_order_steps.append(
                    _generate_steps(order["lane"], order["order_id"], courier_id)
                )
                yield order
            if not open_order_steps:
                return
            index = rng.randrange(len(open_order_steps))
            decision = next(open_order_steps[index])
            if decision["action"] == STEPS[-1][0]:
                open_order_steps[index] = open_order_steps[-1]
                open_order_steps.pop()
            yield decision


def _generate_steps(lane: str, order_id: str, courier_id: str) -> Iterator[Decision]:
    for action, version in STEPS:
        step = {"lane": lane, "action": action, "order_id": order_id, "expected_version": version}
        yield {**step, "courier_id": courier_id} if action == "ALLOCATE" else step


def _generate_terms(rng: random.Random, has_charges: bool) -> Decision:
    lines = [
        {"sku": f"sku-{index}", "quantity": rng.randint(1, 3), "unit_price": rng.randint(300, 2500)}
        for index in rng.sample(range(100), rng.randint(1, 3))
    ]
    terms = {
        "currency": "EUR",
        "lines": lines,
        "delivery_fee": rng.randint(99, 499),
        "tip": rng.choice((0, 100, 200, 300)),
        "service_fee": rng.randint(50, 150),
    }
    if rng.random() < 0.2:
        terms["discount"] = _sum_line_prices(lines) // 10
    if has_charges:
        terms |= {"tax": _sum_line_prices(lines) * 7 // 100, "charges": _CHARGES}
    return terms


def _sum_line_prices(lines: list[dict[str, Any]]) -> int:
    return sum(line["quantity"] * line["unit_price"] for line in lines)


def _generate_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))
