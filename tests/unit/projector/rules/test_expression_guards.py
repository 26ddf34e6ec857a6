"""Tests how the rules evaluate an edge's `when` expression."""

from datetime import timedelta

import pytest

from orderlane.projector.rules import expression_guard
from orderlane.projector.rules.errors import RuleExecutionError
from orderlane.schemas.lifecycle.expression_types import VARIABLES
from tests.support.decisions import build_charge, build_decision, set_courier, set_merchant
from tests.support.guarded_delivery import build_order, create_guarded_rules
from tests.support.rules import NOW, get_status_and_reason

AGE_CHECK = '!("alcohol" in attributes) || "age_checked" in attributes'
LATER = NOW + timedelta(minutes=5)


def format_time(minute):
    return f"2027-01-04T12:{minute:02}:00Z"


EXPECTED_VALUES = {
    "goods": 3100,
    "discount": 150,
    "delivery_fee": 299,
    "tip": 100,
    "service_fee": 50,
    "tax": 7,
    "total": 3406,
    "captured": 0,
    "refunded": 0,
    "version": 3,
    "attempt": 1,
    "tenant": '"default"',
    "lane": '"mitte"',
    "order_id": '"o"',
    "merchant_id": '"m"',
    "customer_id": '"u"',
    "courier_id": '"c"',
    "decision_courier_id": '"c"',
    "currency": '"EUR"',
    "state": '"accepted"',
    "delivery": '"proposed"',
    "payment_method": '"card"',
    "payment_status": '"authorized"',
    "historical": "false",
    "attributes": '{"a": "1", "b": "2"}',
    "decision_attributes": '{"b": "2"}',
    **{
        name: f'timestamp("{format_time(minute)}")'
        for name, minute in {
            "entered_at": 0,
            "activate_at": 1,
            "created_at": 2,
            "decision_at": 4,
            "now": 5,
            "ready_at": 30,
            "deadline": 40,
        }.items()
    },
}
CONDITIONS = {name: f"{name} == {value}" for name, value in EXPECTED_VALUES.items()} | {
    "decision_charges": "decision_charges.exists_one(charge, charge.amount == 310"
    ' && [charge.code, charge.payer, charge.payee] == ["x", "customer", "merchant"])'
}


@pytest.mark.parametrize("name", VARIABLES)
@pytest.mark.parametrize(("operator", "expected_reason"), [("", None), ("!", "guard_failed")])
def test_a_guard_reads_the_order_before_the_edge(name, operator, expected_reason):
    rules = create_guarded_rules("CANCEL-BY-MERCHANT", f"{operator}({CONDITIONS[name]})")
    times = {"activate_at": 1, "at": 2, "ready_at": 20, "deadline": 40}
    terms = {field: format_time(minute) for field, minute in times.items()}
    rules.apply(
        set_courier(),
        build_order("SCHEDULE-ORDER", **terms, tax=7, attributes={"a": "1", "b": "1"}),
        build_decision("ACTIVATE-ORDER", at=format_time(3)),
        *map(build_decision, ("ACCEPT-ORDER", "ALLOCATE")),
    )
    fields = {"at": format_time(4), "ready_at": format_time(30), "attributes": {"b": "2"}}
    charges = [build_charge("customer", "merchant", code="x", rate_bps=1000)]

    outcome = rules.send_one(
        build_decision("CANCEL-BY-MERCHANT", **fields, courier_id="c", charges=charges), LATER
    )

    assert outcome.reason == expected_reason
    assert "raised" not in outcome.detail


def test_an_unset_variable_is_null_or_empty():
    names = "customer_id courier_id decision_courier_id delivery ready_at deadline activate_at"
    conditions = [f"{name} == null" for name in names.split()]
    conditions += ["attributes == {}", "decision_attributes == {}", "decision_charges == []"]
    rules = create_guarded_rules("ACCEPT-ORDER", " && ".join(conditions))

    rules.apply(build_order(customer_id=None), build_decision("ACCEPT-ORDER"))


def test_a_root_guard_creates_no_order_below_the_minimum_basket():
    rules = create_guarded_rules("PLACE-ORDER", "goods >= 1000", "The minimum is 10.00.")

    rejected, applied = rules.send(
        build_order(lines=[{"sku": "a", "quantity": 1, "unit_price": 999}]),
        build_order(lines=[{"sku": "a", "quantity": 2, "unit_price": 500}]),
    )

    assert (rejected.reason, rejected.detail) == ("guard_failed", "The minimum is 10.00.")
    assert (rejected.state, rejected.postings) == (None, [])
    assert (applied.status, applied.version) == ("applied", 1)


@pytest.mark.parametrize(
    ("order_attributes", "decision_attributes", "expected_reason"),
    [
        ({}, {}, None),
        ({"alcohol": "1"}, {}, "guard_failed"),
        ({}, {"alcohol": "1"}, "guard_failed"),
        ({"alcohol": "1"}, {"age_checked": ""}, None),
    ],
    ids=str,
)
def test_an_age_check_reads_the_merged_attributes(
    order_attributes, decision_attributes, expected_reason
):
    rules = create_guarded_rules("ACCEPT-ORDER", AGE_CHECK)
    rules.apply(build_order(attributes=order_attributes))

    outcome = rules.send_one(build_decision("ACCEPT-ORDER", attributes=decision_attributes))

    merged_attributes = order_attributes | ({} if expected_reason else decision_attributes)
    assert (outcome.reason, rules.order.attributes or {}) == (expected_reason, merged_attributes)


@pytest.mark.parametrize(
    "expression",
    [
        "goods / tax > 1",
        'attributes.missing == "1"',
        "int(attributes.text) > 1",
        "ready_at > now",
        "goods * 9223372036854775807 > 1",
    ],
)
def test_a_guard_that_raises_rejects_only_its_decision(expression):
    rules = create_guarded_rules("ACCEPT-ORDER", expression, "No.")
    rules.apply(build_order(attributes={"text": "x"}))

    failed, applied = rules.send(*map(build_decision, ("ACCEPT-ORDER", "REJECT-ORDER")))

    assert get_status_and_reason(failed) == ("rejected", "guard_failed")
    assert failed.detail.startswith("No. The guard raised ")
    assert applied.status == "applied"


def test_a_missing_cel_library_is_a_system_fault_and_not_a_rejection(monkeypatch):
    def raise_import_error(source):
        raise ModuleNotFoundError(source)

    rules = create_guarded_rules("PLACE-ORDER", "goods != 7")
    monkeypatch.setattr(expression_guard, "compile_expression", raise_import_error)

    with pytest.raises(RuleExecutionError):
        rules.send(build_order())


@pytest.mark.parametrize(
    ("capacity", "fields", "expected_reason"),
    [
        (1, {"merchant_id": "other"}, "wrong_merchant"),
        (1, {"courier_id": "c"}, "wrong_courier"),
        (0, {}, "merchant_full"),
        (1, {"wait_seconds": 60}, "guard_failed"),
    ],
)
def test_a_guard_is_the_last_check_and_never_waits(capacity, fields, expected_reason):
    rules = create_guarded_rules("ACCEPT-ORDER", "goods < 0")
    rules.apply(set_merchant(capacity), build_order())

    outcome = rules.send_one(build_decision("ACCEPT-ORDER", **fields))

    assert get_status_and_reason(outcome) == ("rejected", expected_reason)


@pytest.mark.parametrize(("minute", "expected_reason"), [(0, None), (5, "guard_failed")])
def test_a_decision_released_from_a_wait_is_checked_at_its_own_record_time(minute, expected_reason):
    rules = create_guarded_rules("ACCEPT-ORDER", f'now == timestamp("{format_time(minute)}")')
    rules.send(build_decision("ACCEPT-ORDER", wait_seconds=600))

    _, released = rules.send(build_order(), recorded_at=LATER)

    assert released.reason == expected_reason
