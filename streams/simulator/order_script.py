"""Tracks one simulated order from its outcomes, and chooses its next decisions."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from random import Random

from msgspec import Struct

from ...schemas.lifecycle import effects
from ...schemas.lifecycle.catalog import LEDGER_ACTIONS
from ...schemas.lifecycle.effects import ResourceState
from ...schemas.lifecycle.model import Edge
from ...schemas.messages.decision import ALLOCATE, AMEND
from ...schemas.outcome import Outcome
from .order_money import JsonDecision, LedgerActions, OrderMoney
from .routes import Node, Routes, Step, Transition

_THINK_TIME_SECONDS = 0.02, 0.2
_PREPARATION_SECONDS = 0.3, 0.8
_DEADLINE_SECONDS = 1.5
# The probabilities of an overdue order, and of a stale or a resent decision at each step.
_OVERDUE_PROBABILITY, _RACE_PROBABILITY, _RESEND_PROBABILITY = 0.01, 0.01, 0.03


def _is_payment_due(resources: ResourceState) -> bool:
    """Returns whether the goods have left the merchant, and the payment is still open."""
    is_picked_up = resources.delivery in ("picked_up", "in_delivery", "delivered")
    is_open = resources.payment_status in effects.UNCAPTURED_STATUSES
    return is_open and (is_picked_up or resources.payment_status != "authorized")


class ScriptContext(Struct, frozen=True):
    """The configuration that all orders of a simulation share."""

    routes: Routes
    resource_count: int
    """The number of merchants, and of couriers, in each lane."""
    has_policies: bool
    """Whether running policies take the automatic edges, and make the offers."""
    create_decision: Callable[[str, str], JsonDecision]
    """Creates a decision with a new operation id from a lane and an action."""
    ledger_actions: LedgerActions


class OrderScript:
    def __init__(
        self,
        context: ScriptContext,
        order_id: str,
        lane: str,
        rng: Random,
        target: Transition | None,
    ) -> None:
        self.order_id, self.lane = order_id, lane
        self.rng = rng
        """Each order has its own generator, so its choices depend on the seed and not on timing."""
        self.version = 0
        self.planned_version = 0
        """The order's version after all its scheduled decisions are applied."""
        self.awaited_operation_id = ""
        self.is_awaiting_offer = False
        self._context, self._target = context, target
        self._routes, self._lifecycle = context.routes, context.routes.lifecycle
        self._node = Node()
        self._visited_nodes: set[Node] = set()
        self._excluded_transitions: frozenset[Transition] = frozenset()
        """The transitions whose guards have rejected this order."""
        self._proposed_courier_id: str | None = None
        # A separate generator keeps the order's money independent of the number of retries.
        self._money = OrderMoney(
            Random(rng.getrandbits(64)),
            context.ledger_actions,
            has_couriers=self._lifecycle.has_couriers,
            allows_cash=self._routes.allows_cash and not target,
        )
        self._had_target = target is not None
        self._activate_at = 0.0
        self._is_overdue = False
        """Whether the merchant never responds, so that the order's deadline expires."""

    @property
    def is_finished(self) -> bool:
        return self._node.state is not None and self._lifecycle.states[self._node.state].terminal

    @property
    def has_route(self) -> bool:
        """False if the guard of every root edge has rejected the order, which does not exist."""
        return self._choose_step(self._node, None) is not None

    @property
    def is_typical(self) -> bool:
        """Whether the order took the default route, and was paid by card."""
        is_diverted = self._had_target or self._is_overdue or bool(self._excluded_transitions)
        is_settled = self._node.resources.payment_status == "settled"
        return is_settled and not (is_diverted or self._money.is_cash)

    def apply_event(self, event: Outcome) -> None:
        # Clear `_target` if the order loops, because a policy may always preempt the target's edge.
        is_looping = self.version > 2 * len(self._lifecycle.states) + len(self._lifecycle.edges)
        if is_looping or self._target == (event.action, event.from_state):
            self._target = None
        resources = self._node.resources
        if edge := self._lifecycle.edges.get(event.action or ""):
            resources = edge.get_next_resources(resources) or resources
        self._node, self.version = Node(event.state, resources), event.version or 0
        self._visited_nodes.add(self._node)

    def apply_allocation(self, outcome: Outcome) -> None:
        self._node, self._proposed_courier_id = self._node.propose_courier(), outcome.courier_id
        self._visited_nodes.add(self._node)

    def exclude_edge(self, name: str) -> None:
        """Removes edge `name`, from the current state, from this order's routes."""
        self._excluded_transitions |= {(name, self._node.state)}

    def plan_next_step(self, now: float) -> tuple[float, list[JsonDecision]] | None:
        """Returns the send time and the decisions, or None if a policy acts next."""
        step = self._choose_step(self._node, self._target)
        self.planned_version = self.version
        self.is_awaiting_offer = step is not None and self._needs_offer(step)
        if step is None:
            return None
        preempting_step = None if self.is_awaiting_offer else self._find_preempting_step(step)
        if not preempting_step and self._is_handled_by_policies(step):
            return None
        if self.is_awaiting_offer:
            decisions = [self._build_allocation()]
        else:
            later_steps = [preempting_step] if preempting_step else self._plan_cash_collection(step)
            decisions = list(self._build_decisions([step, *later_steps], now))
        self.awaited_operation_id = str(decisions[-1]["operation_id"])
        if (state := self._node.state) and self.rng.random() < _RACE_PROBABILITY:
            # Simulate a client that acts on a stale version.
            stale_edge = self._lifecycle.states[state].cleanup or step.edge
            stale_version = max(self.version - 1, 0)
            decisions.append(self.create_decision(stale_edge, expected_version=stale_version))
        if self.rng.random() < _RESEND_PROBABILITY:
            decisions *= 2
        send_at = now + self.rng.uniform(*_THINK_TIME_SECONDS)
        is_activating = effects.ACTIVATE in self._lifecycle.edges[step.edge].effects
        return max(send_at, self._activate_at + 0.001) if is_activating else send_at, decisions

    def generate_corrections(self, captured: int) -> list[JsonDecision]:
        """Returns the late tips, refunds and chargebacks of the finished order."""
        corrections = self._money.generate_corrections(self._node.resources, captured)
        # Each correction is an event. Outcome version 1, where it is not, has at most one.
        return [
            self.create_decision(action, expected_version=version, **fields)
            for version, (action, fields) in enumerate(corrections, self.version)
        ]

    def create_decision(self, action: str, **fields: object) -> JsonDecision:
        decision = self._context.create_decision(self.lane, action)
        return decision | {"order_id": self.order_id, **fields}

    def _choose_step(self, node: Node, target: Transition | None) -> Step | None:
        visited_nodes = self._visited_nodes | {node}
        return self._routes.choose_step(node, target, visited_nodes, self._excluded_transitions)

    def _needs_offer(self, step: Step) -> bool:
        return step.needs_allocation and step.source.state in self._routes.offer_states

    def _find_preempting_step(self, step: Step) -> Step | None:
        """Returns the target's step if it must be sent with `step` to preempt a policy."""
        if self._target in (None, step.transition):
            return None
        next_step = self._choose_step(step.destination, self._target)
        if not next_step or next_step.transition != self._target or self._needs_offer(next_step):
            return None
        state, resources = step.destination
        is_offer_due = state in self._routes.offer_states and resources.delivery is None
        edge = self._lifecycle.edges[next_step.edge]
        if is_offer_due and not edge.get_next_resources(resources._replace(delivery="proposed")):
            return next_step
        automatic_edges = self._routes.automatic_edges[state or ""]
        return next_step if automatic_edges and next_step.edge not in automatic_edges else None

    def _plan_cash_collection(self, step: Step) -> Iterator[Step]:
        """Yields the steps after `step` that take a cash order from pickup to its capture.

        They are sent together, because `cleanup` could not end an order interrupted between them.
        """
        for _ in self._routes.transitions if self._money.is_cash else ():
            if not _is_payment_due(step.destination.resources):
                return
            next_step = self._choose_step(step.destination, None)
            if not next_step or self._is_handled_by_policies(next_step):
                return
            yield (step := next_step)

    def _is_handled_by_policies(self, step: Step) -> bool:
        if not (self._context.has_policies and (state := step.source.state)):
            return False
        lifecycle = self._lifecycle
        if self._is_overdue and lifecycle.deadline in lifecycle.get_outgoing_edges(state):
            return True
        is_activating = effects.ACTIVATE in lifecycle.edges[step.edge].effects
        is_unscheduled = is_activating and not self._activate_at
        is_automatic = step.edge in self._routes.automatic_edges[state] and not is_unscheduled
        return is_automatic or self._needs_offer(step)

    def _build_decisions(self, steps: list[Step], now: float) -> Iterator[JsonDecision]:
        """Yields the decisions that take `steps`, and advances `planned_version` past them."""
        if amendment := self._money.pop_amendment(self._node.resources):
            yield self.create_decision(AMEND, expected_version=self.planned_version, **amendment)
            self.planned_version += 1
        for step in steps:
            if step.needs_allocation:
                yield self._build_allocation()
            decision = self.create_decision(step.edge, **self._generate_fields(step, now))
            if self._sets_ready_time(step):
                ready_at = now + self.rng.uniform(*_PREPARATION_SECONDS)
                decision["ready_at"] = datetime.fromtimestamp(ready_at, UTC)
            yield decision
            self.planned_version += 1

    def _build_allocation(self) -> JsonDecision:
        courier_id = f"courier-{self.rng.randrange(self._context.resource_count)}"
        version = self.planned_version
        return self.create_decision(ALLOCATE, courier_id=courier_id, expected_version=version)

    def _generate_fields(self, step: Step, now: float) -> JsonDecision:
        edge, (state, resources) = self._lifecycle.edges[step.edge], step.source
        if state is None:
            return self._generate_terms(edge, now)
        fields: JsonDecision = {"expected_version": self.planned_version}
        has_offer = step.source == self._node and resources.delivery == "proposed"
        if has_offer and "courier" in edge.get_actors(state):
            fields["courier_id"] = self._proposed_courier_id
        if effects.CAPTURE_FULFILLED in edge.effects:
            fields |= self._money.build_fulfilment()
        is_releasing = step.destination.resources.payment_status in effects.RELEASED_STATUSES
        has_hold = resources.payment_status in effects.UNCAPTURED_STATUSES
        if has_hold and is_releasing and self._lifecycle.states[edge.get_target(state)].terminal:
            fields |= self._money.generate_closing_charges(resources)
        return fields

    def _sets_ready_time(self, step: Step) -> bool:
        """Returns whether `step` starts the preparation, or has no effects and updates its end."""
        # Neither outcome version 1 nor an edge with a ledger action's name accepts `ready_at`.
        if self._context.ledger_actions is None or step.edge in LEDGER_ACTIONS:
            return False
        is_update = not self._lifecycle.edges[step.edge].effects
        is_start = not self._is_preparing(step.source)
        return self._is_preparing(step.destination) and (is_start or is_update)

    def _is_preparing(self, node: Node) -> bool:
        """Returns whether dispatch uses the order's `ready_at` at `node`."""
        state = self._lifecycle.states.get(node.state or "")
        return state is not None and state.allocate and not state.ready

    def _generate_terms(self, root_edge: Edge, now: float) -> JsonDecision:
        rng = self.rng
        terms: JsonDecision = {
            "lifecycle": self._lifecycle.name,
            "merchant_id": f"kitchen-{rng.randrange(self._context.resource_count)}",
            "customer_id": f"customer-{rng.randrange(2000)}",
            **self._money.generate_terms(),
        }
        # Overwrite both fields, because an earlier root decision may have been rejected.
        is_scheduled = effects.SCHEDULE in root_edge.effects
        self._activate_at = now + rng.uniform(0.3, 0.8) if is_scheduled else 0.0
        self._is_overdue = rng.random() < _OVERDUE_PROBABILITY and not self._target
        if is_scheduled:
            terms["activate_at"] = datetime.fromtimestamp(self._activate_at, UTC)
        if self._is_overdue:
            terms["deadline"] = datetime.fromtimestamp(now + _DEADLINE_SECONDS, UTC)
        return terms
