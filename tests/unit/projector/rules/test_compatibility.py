"""Tests earlier rules versions, and edges whose names became built-in actions after release 0.1."""

import pytest

from tests.support.decisions import (
    HAPPY_PATH,
    TERMS,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.lifecycles import (
    HIRE,
    LifecycleGraph,
    apply_replacements,
    create_rules_with_lifecycles,
)
from tests.support.rules import Rules, get_fact_transfers, sum_postings

LEDGER_ACTIONS = ["AMEND", "ADJUST", "PAYOUT", "PAYOUT-FAILED", "PAY-IN"]
FEE = build_charge("customer", "merchant", 500)


def create_rules_with_settled_order(rules_version):
    rules = Rules(rules_version)
    rules.apply(set_courier(), *build_decisions(HAPPY_PATH))
    return rules


@pytest.mark.parametrize("rules_version", [1, 2])
@pytest.mark.parametrize(
    "ending",
    [["F-PAY-OK", "F-SETTLE", "REFUND"], ["F-PAY-PARTIAL", "REFUND"], ["F-PAY-FAIL"]],
)
def test_a_decision_with_no_ledger_field_moves_the_same_money_in_every_version(
    rules_version, ending
):
    old_rules, new_rules = Rules(rules_version), Rules()

    for rules in old_rules, new_rules:
        rules.apply(set_courier(), *build_decisions([*HAPPY_PATH[:-2], *ending]))

    assert [fact.transfers for fact in old_rules.facts] == [
        fact.transfers for fact in new_rules.facts
    ]


@pytest.mark.parametrize(("rules_version", "is_event"), [(1, False), (2, False), (3, True)])
def test_a_refund_is_an_event_with_postings_only_from_rules_version_3(rules_version, is_event):
    rules = create_rules_with_settled_order(rules_version)

    [outcome] = rules.apply(build_decision("REFUND"))

    assert (outcome.version, outcome.refunded, outcome.amount) == (11 + is_event, 100, 100)
    assert (outcome.postings is not None) == is_event
    assert get_fact_transfers(rules.facts[-1]) == [("platform", "customer", 100)]


@pytest.mark.parametrize("rules_version", [1, 2])
@pytest.mark.parametrize("action", LEDGER_ACTIONS)
def test_earlier_rules_have_no_ledger_action(rules_version, action):
    rules = create_rules_with_settled_order(rules_version)

    assert rules.send_one(build_decision(action)).reason == "unknown_action"


@pytest.mark.parametrize(
    ("rules_version", "expected_reason"), [(1, "invalid"), (2, None), (3, None)]
)
@pytest.mark.parametrize("terms", [{"discount": 3101}, {"lines": TERMS["lines"] * 2}])
def test_rules_version_1_rejects_a_repeated_sku_and_a_discount_above_the_goods(
    rules_version, expected_reason, terms
):
    outcome = Rules(rules_version).send_one(build_decision("F-SUBMIT", **terms))

    assert outcome.reason == expected_reason


@pytest.mark.parametrize("action", LEDGER_ACTIONS)
def test_an_edge_with_the_name_of_a_ledger_action_replaces_that_action(action):
    text = apply_replacements(HIRE, ("BOOK =", f"{action} ="))
    rules, graph = create_rules_with_lifecycles(text), LifecycleGraph(text)

    _, booked, repeated = rules.send(*graph.build_decisions(["ASK", action, action]))

    assert (booked.state, booked.version) == ("booked", 2)
    assert sum_postings(booked) == {"customer": -3399, "hold": 3399}
    assert repeated.reason == "illegal_transition"
    assert rules.send_one(build_decision(action, tip=1)).reason == "invalid"


def test_a_closing_edge_named_amend_reports_its_own_charges_and_keeps_the_other_actions():
    text = apply_replacements(HIRE, ("SCRAP", "AMEND"))
    rules, graph = create_rules_with_lifecycles(text), LifecycleGraph(text)

    *_, closed, paid = rules.apply(
        *graph.build_decisions(["ASK", "BOOK"]),
        build_decision("AMEND", charges=[FEE]),
        build_decision("PAYOUT", None, merchant_id="m", currency="EUR", amount=500),
    )

    assert (closed.state, closed.captured, closed.lines) == ("rejected", 500, None)
    assert [charge.code for charge in closed.charges] == [FEE["code"]]
    assert sum_postings(paid) == {"merchant": -500, "payout": 500}
