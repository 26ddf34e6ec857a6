"""Tests simulated offers, conditional edges and guards on the test engine."""

from collections import defaultdict

import pytest

from orderlane.schemas.lifecycle.catalog import LEDGER_ACTIONS
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.streams.simulator.traffic import TrafficGenerator
from orderlane.streams.testing import Engine
from tests.support.lifecycles import apply_replacements

DELIVERY = read_shipped_lifecycle("delivery")
DEFAULT_ROUTE = [
    *(("PLACE-ORDER", "placed"), ("ACCEPT-ORDER", "accepted"), ("START-COOKING", "cooking")),
    *(("ACCEPT-OFFER", "cooking"), ("ARRIVE-AT-MERCHANT", "cooking"), ("MARK-READY", "ready")),
    *(("PICK-UP", "picked_up"), ("HAND-OVER", "delivered"), ("CAPTURE-PAYMENT", "paid")),
    ("SETTLE-ORDER", "settled"),
]

with_and_without_policies = pytest.mark.parametrize("policies", [False, True])


def add_guards(**expressions):
    """Returns `delivery` with a guard on each edge. An underscore in a name stands for a hyphen."""
    headers = {f"[edges.{name.replace('_', '-')}]\n": when for name, when in expressions.items()}
    changes = ((header, f"{header}when = '{when}'\n") for header, when in headers.items())
    return apply_replacements(DELIVERY, *changes)


class SimulatedRun:
    """Runs orders to their end, and asserts that the end precedes any offer's timeout of 60 s."""

    def __init__(self, directory, text, policies, order_count=120, **options):
        (path := directory / "lifecycle.toml").write_text(text)
        engine = Engine([path], timers=policies, dispatch=policies, settle=policies, **options)
        self.traffic = traffic = TrafficGenerator(
            check_lifecycle(text),
            "default",
            1,
            100,
            policies=policies,
            ledger_actions=LEDGER_ACTIONS,
        )
        self.outcomes = []
        for _ in range(order_count):
            traffic.create_order(engine.now.timestamp())
        for _ in range(150):
            now = engine.now.timestamp()
            if decisions := list(traffic.pop_due_decisions(now)):
                engine.submit_all(decisions)
            for outcome in engine.outcomes[len(self.outcomes) :]:
                self.outcomes.append(outcome)
                traffic.handle_outcome(outcome, now)
            if traffic.is_idle:
                break
            engine.advance(seconds=0.25)
        self.orders = engine.list_orders()
        assert traffic.is_idle and not any(order.active for order in self.orders)
        self.applied = [
            outcome
            for outcome in self.outcomes
            if outcome.status == "applied" and not outcome.duplicate
        ]
        transitions = {(outcome.action, outcome.from_state) for outcome in self.applied}
        self.missing = set(traffic.routes.transitions) - transitions

    def get_routes(self):
        routes = defaultdict(list)
        for outcome in self.applied:
            if outcome.action in self.traffic.routes.lifecycle.edges:
                routes[outcome.order_id].append((outcome.action, outcome.state))
        return routes

    def get_actions(self, *, from_policies):
        return {
            outcome.action
            for outcome in self.applied
            if outcome.operation_id.startswith("policy:") == from_policies
        }


@pytest.mark.parametrize(
    ("policies", "options"),
    [(False, {}), (True, {}), (True, {"lead_seconds": 0})],
    ids=["no policies", "policies", "no lead"],
)
def test_delivery_is_covered_and_most_couriers_accept_while_cooking(tmp_path, policies, options):
    run = SimulatedRun(tmp_path, DELIVERY, policies, 200, **options)

    assert run.missing == set()
    routes = run.get_routes()
    assert list(routes.values()).count(DEFAULT_ROUTE) > 100
    assert routes[run.traffic.example_order_id] == DEFAULT_ROUTE
    expected_reasons = {None, "merchant_full", "courier_full", "exceeds_balance"}
    assert {outcome.reason for outcome in run.outcomes} <= expected_reasons
    assert {outcome.action for outcome in run.applied if outcome.ready_at} == {
        *("ACCEPT-ORDER", "START-COOKING", "UPDATE-READY-TIME")
    }
    simulator_actions = run.get_actions(from_policies=False)
    assert {"ACCEPT-OFFER", "DECLINE-OFFER", "LAPSE-OFFER"} <= simulator_actions
    assert ("ALLOCATE" in simulator_actions) != policies
    policy_actions = run.get_actions(from_policies=True) - {"MISS-DEADLINE"}
    assert policy_actions == ({"ALLOCATE", "ACTIVATE-ORDER", "SETTLE-ORDER"} if policies else set())


@with_and_without_policies
def test_edge_that_requires_no_courier_precedes_the_offer(tmp_path, policies):
    text = f'{DELIVERY}\n[edges.RAISE-PAY]\nfrom = ["cooking", "accepted"]\ndelivery = ["none"]\n'

    assert SimulatedRun(tmp_path, text, policies, 70).missing == set()


@with_and_without_policies
@pytest.mark.parametrize(
    ("edge", "expected_state"),
    [
        ("START_COOKING", "settled"),
        ("ACCEPT_ORDER", "cancelled_by_platform"),
        ("ACCEPT_OFFER", "cancelled_by_platform"),
        ("HAND_OVER", "delivery_failed"),
        ("CAPTURE_PAYMENT", "payment_failed"),
    ],
)
def test_order_takes_another_route_after_guard_failed(tmp_path, policies, edge, expected_state):
    run = SimulatedRun(tmp_path, add_guards(**{edge: '"approved" in attributes'}), policies, 80)

    name = edge.replace("_", "-")
    assert run.traffic.guard_rejections.keys() == {name}
    assert {pair for pair in run.traffic.routes.transitions if pair[0] == name} <= run.missing
    assert sum(order.state == expected_state for order in run.orders) > 15


@with_and_without_policies
def test_order_that_every_root_edge_rejects_is_discarded(tmp_path, policies):
    text = add_guards(PLACE_ORDER="goods >= 2000", SCHEDULE_ORDER="goods >= 1000")

    run = SimulatedRun(tmp_path, text, policies)

    assert len(run.orders) == 120 - run.traffic.rejected_order_count < 120
    routes = run.get_routes()
    root_edges = {routes[order.order_id][0][0] for order in run.orders[60:]}
    assert root_edges == {"PLACE-ORDER", "SCHEDULE-ORDER"}
