"""Closing charges and the names of the ledger actions, in custom lifecycles."""

import pytest

from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.catalog import get_cached_catalog, get_shipped_catalog
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.schemas.messages.control import Configuration
from tests.support.decisions import build_decision, build_decisions, set_courier
from tests.support.lifecycles import (
    FOOD,
    HIRE,
    LAUNDRY,
    LifecycleGraph,
    apply_replacements,
    create_rules_with_lifecycles,
)
from tests.support.rules import Rules, get_actions_to_state, get_status_and_reason

FEE = {"code": "fee", "payer": "customer", "payee": "courier", "amount": 300}
SCRAP_EFFECTS = '["release_hold", "free_merchant", "release_courier"]'


@pytest.mark.parametrize(
    "effects",
    [
        SCRAP_EFFECTS,
        '["release_courier", "free_merchant", "release_hold"]',
        '["release_courier", "reverse_hold", "free_merchant"]',
    ],
)
def test_closing_charges_apply_on_any_edge_that_ends_the_hold(effects):
    text = apply_replacements(FOOD, (SCRAP_EFFECTS, effects))
    check_lifecycle(text, get_shipped_catalog())
    rules = create_rules_with_lifecycles(text)
    rules.apply(set_courier(), *build_decisions(get_actions_to_state("courier_assigned")))

    [outcome] = rules.apply(build_decision("F-CANCEL-C", charges=[FEE]))

    assert [(item.account, item.party, item.amount) for item in outcome.postings] == [
        *(("hold", None, -300), ("clearing", None, 300)),
        *(("clearing", None, -300), ("courier", "c", 300)),
        *(("hold", None, -3099), ("customer", "u", 3099)),
    ]


def test_lifecycles_can_share_an_edge_that_releases_a_hold_in_only_one_of_them():
    text = apply_replacements(HIRE, ("FORGET", "F-CANCEL-C"))
    check_lifecycle(text, get_shipped_catalog())
    for files in (FOOD, text), (text, FOOD):
        rules, charges = create_rules_with_lifecycles(*files), [FEE | {"payee": "merchant"}]
        rules.apply(build_decision("F-SUBMIT"), LifecycleGraph(text).build_decision("ASK", "hire"))

        with_hold, without_hold = rules.send(
            *(build_decision("F-CANCEL-C", order_id, charges=charges) for order_id in ("o", "hire"))
        )

        assert (with_hold.status, with_hold.captured) == ("applied", 300)
        assert get_status_and_reason(without_hold) == ("rejected", "invalid")


@pytest.mark.parametrize("name", ["AMEND", "ADJUST", "PAYOUT", "PAYOUT-FAILED", "PAY-IN"])
def test_an_edge_replaces_the_ledger_action_of_the_same_name(name):
    text = apply_replacements(LAUNDRY, ("L-WASH", name))
    rules, graph = create_rules_with_lifecycles(text), LifecycleGraph(text)

    for catalog in None, get_shipped_catalog(), get_cached_catalog((text,)):
        check_lifecycle(text, catalog)
    with pytest.raises(InputError, match=f"edge {name} has different fields"):
        check_lifecycle(apply_replacements(LAUNDRY, ("L-DROP", name)), get_cached_catalog((text,)))
    assert rules.apply(*graph.build_decisions(["L-DROP", name]))[-1].state == "washing"


def test_a_root_edge_named_amend_reads_an_amount_of_zero_as_absent():
    text = apply_replacements(LAUNDRY, ("L-DROP", "AMEND"))
    decision = LifecycleGraph(text).build_decision("AMEND", tip=0)

    assert not get_cached_catalog((text,)).needs_ledger(parse_decision(decision))
    assert create_rules_with_lifecycles(text).send_one(decision).state == "dropped_off"


def test_a_partial_capture_with_a_discount_needs_the_ledger():
    decision, rules = build_decision("F-PAY-PARTIAL", discount=50), Rules()
    rules.partition.configuration, rules.partition.rules_offsets = Configuration(1, (FOOD,)), ()

    assert get_shipped_catalog().needs_ledger(parse_decision(decision))
    assert not get_shipped_catalog().needs_ledger(parse_decision(decision | {"discount": None}))
    assert get_status_and_reason(rules.send_one(decision)) == ("rejected", "invalid")
