"""Tests simulated traffic on shipped and unusual lifecycles, with in-memory rules and policies."""

import itertools
from collections import Counter
from datetime import UTC, datetime

import msgspec
import pytest

from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.lifecycle.catalog import LEDGER_ACTIONS, Catalog
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.schemas.messages.control import Configuration
from orderlane.streams.simulator.traffic import TrafficGenerator
from tests.support.decisions import build_decision
from tests.support.lifecycles import (
    FOOD,
    HIRE,
    LAUNDRY,
    PICKUP,
    apply_replacements,
    create_rules_with_lifecycles,
)
from tests.support.policies.lifecycles import PARCEL

UNSCHEDULED_LIFECYCLE = apply_replacements(PARCEL, ('"schedule", ', ""))
LOOPING_LIFECYCLE = apply_replacements(
    UNSCHEDULED_LIFECYCLE,
    ('"activate"', ""),
    ("[edges]", 'shelved = { cleanup = "X-LOSE" }\n[edges]'),
    (
        "X-PAYOUT = {",
        """X-RUSH = { from = ["boxed"], to = "riding", effects = ["commit_courier"] }
        X-BACK = { from = ["riding"], to = "boxed", effects = ["release_courier"] }
        X-SHELVE = { from = ["boxed"], to = "shelved", effects = ["release_courier"] }
        X-LOSE = { from = ["shelved"], to = "void", effects = ["release_hold"] }
        X-PAYOUT = {""",
    ),
)
POLICY_ACTIONS_BY_STATE = {"boxed": ["ALLOCATE", "X-HAND"], "paid": ["X-PAYOUT"]}


@pytest.mark.parametrize(
    ("text", "expected_action"),
    [(UNSCHEDULED_LIFECYCLE, "X-BOX"), (LOOPING_LIFECYCLE, "X-RUSH")],
    ids=["nothing to activate", "the policy takes another edge"],
)
def test_every_order_terminates(text, expected_action):
    lifecycle, rules, applied_actions = (
        check_lifecycle(text),
        create_rules_with_lifecycles(text),
        set(),
    )
    traffic = TrafficGenerator(
        lifecycle, "default", 1, 1, policies=True, ledger_actions=LEDGER_ACTIONS
    )
    for _ in lifecycle.get_transitions():
        traffic.create_order(0)

    for now in itertools.takewhile(lambda _: not traffic.is_idle, range(100)):
        decisions = msgspec.to_builtins(list(traffic.pop_due_decisions(now)))
        outcomes = [rules.send_one(decision) for decision in decisions]
        for outcome in outcomes:
            traffic.handle_outcome(outcome, now)
            if outcome.status == "applied" and outcome.order_id and outcome.action != "ALLOCATE":
                applied_actions.add(outcome.action)
                for action in POLICY_ACTIONS_BY_STATE.get(outcome.state, ()):
                    fields = {"courier_id": "courier-0"} if action == "ALLOCATE" else {}
                    name = f"{outcome.order_id}:{outcome.version}:{action}"
                    fields |= {"expected_version": outcome.version, "operation_id": name}
                    outcomes += rules.send(
                        build_decision(action, outcome.order_id, outcome.lane, **fields)
                    )

    assert traffic.is_idle and expected_action in applied_actions


@pytest.mark.slow
def test_open_order_count_is_bounded_at_one_second_latency():
    rules, traffic = (
        create_rules_with_lifecycles(FOOD),
        TrafficGenerator(
            check_lifecycle(FOOD), "default", 1, 40, policies=False, ledger_actions=LEDGER_ACTIONS
        ),
    )
    outcomes = []

    for now in range(60):
        for outcome in outcomes:
            traffic.handle_outcome(outcome, now)
        for _ in range(40):
            traffic.create_order(now)
        outcomes = [
            rules.send_one(msgspec.to_builtins(message))
            for message in traffic.pop_due_decisions(now + 0.5)
        ]

    # An order that never waits needs about 11 outcomes, so about 440 orders are open at a time.
    assert len(traffic.open_orders) < 800


def run_traffic(rules, text, ledger_actions, order_count):
    """Returns (decision, outcome) pairs. Asserts that all orders end with no invalid step."""
    lifecycle, results = check_lifecycle(text), []
    traffic = TrafficGenerator(
        lifecycle, "default", 1, 200, policies=False, ledger_actions=ledger_actions
    )
    for now in range(200):
        for _ in range(min(20, order_count - traffic.order_count)):
            traffic.create_order(now)
        for decision in list(traffic.pop_due_decisions(now)):
            outcome = rules.send_one(
                msgspec.to_builtins(decision), datetime.fromtimestamp(now, UTC)
            )
            results.append((decision, outcome))
            traffic.handle_outcome(outcome, now)
    assert traffic.is_idle
    # Only a full merchant or courier, or a lower balance, can cause a rejection.
    expected_reasons = {"merchant_full", "courier_full", "no_allocation", "exceeds_balance"}
    assert {outcome.reason for _, outcome in results} <= {None, *expected_reasons}
    corrections = [outcome for _, outcome in results if outcome.action in ("ADJUST", "REFUND")]
    assert {outcome.status for outcome in corrections} == {"applied"}
    return results


def count_features(results):
    features = Counter()
    for decision, outcome in results:
        if outcome.status == "applied":
            features[decision["action"]] += 1
            features.update(charge["code"] for charge in decision.get("charges", ()))
            features.update(key for key in ("tax", "external") if decision.get(key))
            features["cash"] += bool(outcome.payment_method == "cash" and outcome.captured)
            skus = [line["sku"] for line in decision.get("lines", ())]
            features["repeated sku"] += len(set(skus)) < len(skus)
    return +features


@pytest.mark.parametrize(
    ("text", "missing_features"),
    [
        (FOOD, set()),
        (PARCEL, set()),
        (PICKUP, {"courier_pay"}),
        (LAUNDRY, {"courier_pay"}),
        # This lifecycle captures before delivery, which is illegal for cash.
        (HIRE, {"cash"}),
    ],
    ids=["food", "parcel", "pickup", "laundry", "hire"],
)
def test_traffic_uses_every_ledger_feature_that_the_lifecycle_allows(text, missing_features):
    results = run_traffic(create_rules_with_lifecycles(text), text, LEDGER_ACTIONS, 400)

    all_features = {
        *("commission", "tax", "courier_pay", "cash", "repeated sku", "cancellation_fee"),
        *("late_tip", "chargeback", "external", "REFUND", *LEDGER_ACTIONS),
    }
    assert all_features - count_features(results).keys() == missing_features
    assert {outcome.status for _, outcome in results if outcome.action == "AMEND"} == {"applied"}


def test_traffic_for_outcome_version_1_needs_no_ledger():
    rules = create_rules_with_lifecycles(FOOD)
    rules.partition.configuration = Configuration(1, (FOOD,), 2)
    rules.partition.rules_offsets = (0,)

    results = run_traffic(rules, FOOD, None, 200)

    catalog = Catalog([FOOD])
    decisions = [parse_decision(msgspec.to_builtins(decision)) for decision, _ in results]
    assert not any(map(catalog.needs_ledger, decisions))
    assert count_features(results)["F-PAY-PARTIAL"] > 0


def test_an_edge_that_replaces_a_ledger_action_is_sent_only_as_that_edge():
    text = apply_replacements(PARCEL, ("X-PAYOUT", "PAYOUT"), ("X-BOX", "AMEND"))

    results = run_traffic(
        create_rules_with_lifecycles(text), text, Catalog([text]).ledger_actions, 200
    )

    applied_steps = {
        (outcome.action, outcome.state)
        for _, outcome in results
        if outcome.status == "applied" and outcome.action in ("AMEND", "PAYOUT", "PAYOUT-FAILED")
    }
    assert applied_steps == {("AMEND", "boxed"), ("PAYOUT", "closed")}


@pytest.mark.parametrize(
    ("text", "first_action"), [(FOOD, "F-PICKUP"), (PICKUP, "P-COLLECT")], ids=["food", "pickup"]
)
def test_a_cash_order_is_picked_up_and_captured_in_one_submission(text, first_action):
    """An interrupted simulation must leave only orders that `cleanup` can end."""
    results = run_traffic(create_rules_with_lifecycles(text), text, LEDGER_ACTIONS, 150)

    times = {
        (outcome.order_id, outcome.action): outcome.at
        for _, outcome in results
        if outcome.status == "applied" and outcome.payment_method == "cash"
    }
    order_ids = [order_id for order_id, action in times if action == first_action]
    assert order_ids
    for order_id in order_ids:
        assert times[order_id, first_action] == times[order_id, "F-PAY-OK"]
