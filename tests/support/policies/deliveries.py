"""Builds decisions of the `delivery` lifecycle, and reads what the policies sent on an engine."""

from tests.support.decisions import TERMS, build_decision


def build_placed_order(order_id="o", action="PLACE-ORDER", **fields):
    return build_decision(action, order_id, **{**TERMS, "lifecycle": "delivery", **fields})


def build_accepted_order(order_id="o", **fields):
    """Returns decisions that make an order wait for a courier. `fields` go on the root edge."""
    return [build_placed_order(order_id, **fields), build_decision("ACCEPT-ORDER", order_id)]


def build_traceparent(number):
    return f"00-{number:032x}-{number:016x}-01"


def build_trace_metadata(number):
    return {"traceparent": build_traceparent(number)}


def submit_applied(engine, *groups):
    """Submits the decisions in `groups` as one batch, and asserts that all are applied."""
    receipts = engine.submit_all([decision for group in groups for decision in group])
    assert [receipt.detail for receipt in receipts if receipt.status != "applied"] == []


def get_policy_outcomes(engine, action=None):
    return [
        outcome
        for outcome in engine.outcomes
        if (outcome.operation_id or "").startswith("policy:") and action in (None, outcome.action)
    ]


def get_offers(engine):
    """Returns (order id, courier id) for each ALLOCATE of dispatch, all of which must apply."""
    outcomes = get_policy_outcomes(engine, "ALLOCATE")
    assert {outcome.status for outcome in outcomes} <= {"applied"}
    return [(outcome.order_id, outcome.courier_id) for outcome in outcomes]
