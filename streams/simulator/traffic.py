"""Generates seeded traffic: sets capacities, starts orders and schedules their decisions."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator

from ...schemas.lifecycle.model import Lifecycle
from ...schemas.messages.decision import ALLOCATE, SET_COURIER, SET_MERCHANT
from ...schemas.outcome import APPLIED, REJECTED, Outcome
from .order_money import JsonDecision, LedgerActions
from .order_script import OrderScript, ScriptContext
from .party_payments import PartyPayments
from .routes import Routes, Transition

LANES = ("mitte", "kreuzberg", "wedding", "neukoelln", "moabit", "pankow")
_RETRY_SECONDS = 0.2
_MAX_ORDERS_PER_SLOT = 3
"""Merchant and courier capacities double when the open order count per slot exceeds this value."""
# The probabilities, per order, of a random target transition and of a courier pause.
_RANDOM_GOAL_PROBABILITY, _COURIER_PAUSE_PROBABILITY = 0.2, 0.02


class TrafficGenerator:
    def __init__(
        self,
        lifecycle: Lifecycle,
        tenant: str,
        seed: int,
        rate: float,
        *,
        policies: bool,
        ledger_actions: LedgerActions,
    ) -> None:
        self.routes = Routes(lifecycle)
        self.open_orders: dict[str | None, OrderScript] = {}
        self.order_count = 0
        self.rejected_order_count = 0
        """The number of orders that were never created, because of the root edges' guards."""
        self.guard_rejections: Counter[str] = Counter()
        self.example_order_id = ""
        self.tenant, self._seed = tenant, seed
        # `resource_count` scales with `rate`, but is low enough that merchants and couriers
        # occasionally reach their capacity.
        resource_count = max(math.ceil(rate / len(LANES) / 2), 4)
        self.context = ScriptContext(
            self.routes, resource_count, policies, self._create_decision, ledger_actions
        )
        self._payments = PartyPayments(
            random.Random(seed), ledger_actions or set(), self._create_decision
        )
        self._capacity = 3
        self._scheduled_decisions: list[tuple[float, int, list[JsonDecision]]] = []
        self._sequence_counter = itertools.count(1)
        self._set_all_capacities(0)

    @property
    def is_idle(self) -> bool:
        return not (self.open_orders or self._scheduled_decisions)

    def pop_due_decisions(self, now: float) -> Iterator[JsonDecision]:
        while self._scheduled_decisions and self._scheduled_decisions[0][0] <= now:
            yield from heapq.heappop(self._scheduled_decisions)[2]

    def create_order(self, now: float, target: Transition | None = None) -> None:
        """Creates an order. By default, the nth order targets the nth transition, if it exists."""
        self.order_count += 1
        rng = random.Random(f"{self._seed}:{self.order_count}")
        transitions = self.routes.transitions
        if self.order_count <= len(transitions):
            target = target or transitions[self.order_count - 1]
        elif rng.random() < _RANDOM_GOAL_PROBABILITY:
            target = target or rng.choice(transitions)
        order_id, lane = f"order-{self.order_count}", rng.choice(LANES)
        order = self.open_orders[order_id] = OrderScript(self.context, order_id, lane, rng, target)
        # A slot is held for several round trips, so a fixed capacity is too low on a slow machine.
        slot_count = self._capacity * self.context.resource_count * len(LANES)
        if len(self.open_orders) > _MAX_ORDERS_PER_SLOT * slot_count:
            self._capacity *= 2
            self._set_all_capacities(now)
        self._schedule_next_step(order, now)

    def handle_outcome(self, outcome: Outcome, now: float) -> None:
        if outcome.duplicate:
            return
        self._schedule_decisions(now, list(self._payments.handle_outcome(outcome)))
        if (order := self.open_orders.get(outcome.order_id)) is None:
            return
        if outcome.status == APPLIED and (outcome.version or 0) > order.version:
            order.apply_event(outcome)
            if order.is_finished:
                self._finish_order(order, outcome, now)
            elif order.version >= order.planned_version:
                self._schedule_next_step(order, now)
        elif outcome.status == APPLIED and outcome.action == ALLOCATE:
            # An ALLOCATE is no event. One with an earlier version is a republished outcome.
            if outcome.version == order.version:
                order.apply_allocation(outcome)
                if order.is_awaiting_offer:
                    self._schedule_next_step(order, now)
        elif outcome.status == REJECTED:
            self._handle_rejection(order, outcome, now)

    def _handle_rejection(self, order: OrderScript, outcome: Outcome, now: float) -> None:
        if outcome.reason == "guard_failed" and outcome.action:
            self.guard_rejections[outcome.action] += 1
            order.exclude_edge(outcome.action)
        if outcome.operation_id != order.awaited_operation_id:
            return
        if order.has_route:
            self._schedule_next_step(order, now + _RETRY_SECONDS)
        else:
            del self.open_orders[order.order_id]
            self.rejected_order_count += 1

    def _set_all_capacities(self, now: float) -> None:
        for lane, index in itertools.product(LANES, range(self.context.resource_count)):
            self._set_capacity(now, lane, SET_MERCHANT, f"kitchen-{index}", self._capacity)
            self._set_capacity(now, lane, SET_COURIER, f"courier-{index}", self._capacity)

    def _schedule_next_step(self, order: OrderScript, now: float) -> None:
        if step := order.plan_next_step(now):
            self._schedule_decisions(*step)

    def _finish_order(self, order: OrderScript, outcome: Outcome, now: float) -> None:
        del self.open_orders[order.order_id]
        if not self.example_order_id and order.is_typical:
            self.example_order_id = order.order_id
        # Payouts come first, because a correction can lower the balance that they pay.
        self._schedule_decisions(now, list(self._payments.generate_payments(outcome)))
        self._schedule_decisions(now, order.generate_corrections(outcome.captured or 0))
        if outcome.courier_id and order.rng.random() < _COURIER_PAUSE_PROBABILITY:
            for send_at, capacity in (now, 0), (now + 0.5, self._capacity):
                self._set_capacity(send_at, order.lane, SET_COURIER, outcome.courier_id, capacity)

    def _set_capacity(
        self, send_at: float, lane: str, action: str, resource_id: str, capacity: int
    ) -> None:
        field = "courier_id" if action == SET_COURIER else "merchant_id"
        decision = self._create_decision(lane, action) | {field: resource_id, "capacity": capacity}
        self._schedule_decisions(send_at, [decision])

    def _create_decision(self, lane: str, action: str) -> JsonDecision:
        identity = {"tenant": self.tenant, "lane": lane, "action": action}
        return {"operation_id": f"op-{next(self._sequence_counter)}", **identity}

    def _schedule_decisions(self, send_at: float, decisions: list[JsonDecision]) -> None:
        if decisions:
            entry = send_at, next(self._sequence_counter), decisions
            heapq.heappush(self._scheduled_decisions, entry)
