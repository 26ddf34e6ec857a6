"""Compares the pure rules with the independent model on random streams."""

from collections import Counter
from functools import cache
from random import Random

import pytest

from orderlane.schemas.times import to_datetime
from tests.support.food import TRANSITIONS
from tests.support.model import Model
from tests.support.model_rows import COLUMNS, build_model_rows, extract_modelled_fields
from tests.support.rules import Rules, encode_avro_record, encode_json_record, get_fact_transfers
from tests.support.traffic import generate_random_stream

SEEDS = range(60)
WAIT_REASONS = {"unknown_order", "version_ahead", "illegal_transition", "no_allocation"}
REJECTION_REASONS = {
    *WAIT_REASONS,
    *("operation_conflict", "invalid", "unknown_action", "expired", "order_exists", "too_early"),
    *("wrong_courier", "merchant_full", "unknown_courier", "courier_full", "exceeds_order"),
    *("negative_total", "no_courier", "exceeds_balance", "unknown_payout", "already_failed"),
    *("wrong_merchant", "wrong_customer", "not_allowed"),
}


@cache
def run_model(seed):
    stream, model = generate_random_stream(seed, 500), Model()
    return (
        stream,
        model,
        [outcome for record in stream for outcome in model.process_record(*record)],
    )


def run_in_random_batches(rules, stream, random):
    records = [
        (encode_json_record(decision), True, at)
        if random.random() < 0.5
        else (encode_avro_record(decision), False, at)
        for decision, at in stream
    ]
    while records:
        size = random.choice((1, 2, 5, 30, 200))
        yield from rules.run(records[:size])
        del records[:size]


def iter_order_rows(rules):
    for lane in rules.partition.lanes.values():
        for order in lane.orders.values():
            *row, created_at, updated_at = (
                getattr(order, column) for column in COLUMNS["orders"].split(", ")
            )
            yield (lane.tenant, lane.name, *row, to_datetime(created_at), to_datetime(updated_at))


def iter_resource_rows(rules, kind, *counter_names):
    for lane in rules.partition.lanes.values():
        for name, resource in getattr(lane, kind).items():
            if resource.resource_key:
                slots = (
                    getattr(resource, counter_name)
                    for counter_name in ("capacity", "in_use", *counter_names)
                )
                yield (lane.tenant, lane.name, name, *slots)


def iter_ledger_rows(rules):
    for fact in rules.facts:
        for source, target, amount in get_fact_transfers(fact):
            yield fact.tenant, fact.operation_id, source, -amount
            yield fact.tenant, fact.operation_id, target, amount


def iter_balance_rows(rules):
    for (lane, account, party, currency, is_historical), (balance, _) in rules.balances.items():
        if party and not is_historical:
            yield lane.tenant, lane.name, account, party, currency, balance


def iter_capacity_rows(rules):
    for fact in rules.facts:
        names = (fact.tenant, fact.lane, fact.decision.order_id, fact.operation_id)
        if fact.merchant_delta:
            yield (*names, "merchant", fact.order.merchant_id, fact.merchant_delta)
        if fact.courier_delta:
            yield (*names, "courier", fact.courier_id, fact.courier_delta)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_rules_agree_with_the_model_however_a_stream_is_batched(seed):
    stream, model, expected = run_model(seed)
    rules = Rules()

    outcomes = list(run_in_random_batches(rules, stream, Random(seed)))

    for outcome, prediction in zip(outcomes, expected, strict=True):
        assert extract_modelled_fields(outcome) == prediction, stream[outcome.offset]
    assert [outcome.sequence for outcome in outcomes] == list(range(1, len(outcomes) + 1))
    rows = build_model_rows(model)
    assert Counter(iter_order_rows(rules)) == rows["orders"]
    for (tenant, lane, order_id), expected_order in model.orders.items():
        order = rules.partition.lanes[tenant, lane].orders[order_id]
        assert (order.attributes or {}) == expected_order["attributes"]
        assert (order.ready_at and to_datetime(order.ready_at)) == expected_order["ready_at"]
    assert (
        Counter(iter_resource_rows(rules, "merchants", "reserved", "occupied")) == rows["merchants"]
    )
    assert set(iter_resource_rows(rules, "couriers", "reserved", "committed", "occupied")) == {
        row[:-1] for row in rows["couriers"]
    }
    assert list(iter_ledger_rows(rules)) == [
        (entry.tenant, entry.operation_id, entry.account, entry.amount)
        for entry in model.ledger.entries
    ]
    assert list(iter_capacity_rows(rules)) == model.capacity_entries
    assert Counter(iter_balance_rows(rules)) == rows["balances"]


def test_the_streams_cover_every_transition():
    covered_transitions = {(row[4], row[5]) for seed in SEEDS for row in run_model(seed)[1].events}

    assert TRANSITIONS.keys() - covered_transitions == set()


@pytest.mark.parametrize(
    ("action", "reasons"),
    [
        ("AMEND", {"invalid", "illegal_transition", "negative_total"}),
        ("F-PAY-PARTIAL", {"invalid", "negative_total", "exceeds_order"}),
        ("F-CANCEL-C", {"no_courier", "negative_total", "exceeds_order"}),
        ("ADJUST", {"invalid", "wrong_courier", "no_courier", "exceeds_order"}),
        ("REFUND", {"invalid", "no_courier", "exceeds_order"}),
        ("PAYOUT", {"invalid", "exceeds_balance"}),
        ("PAYOUT-FAILED", {"invalid", "unknown_payout", "already_failed"}),
        ("PAY-IN", {"invalid"}),
    ],
)
def test_the_streams_apply_and_reject_every_money_action(action, reasons):
    observed_results = {
        operation["outcome"]["reason"] or operation["outcome"]["status"]
        for seed in SEEDS
        for operation in run_model(seed)[1].operations.values()
        if operation["decision"]["action"] == action
    }

    assert observed_results >= {"applied", *reasons}


@pytest.mark.parametrize("duplicate", [False, True])
def test_the_streams_cover_every_status_and_reason(duplicate):
    observed_results = {
        (outcome["status"], outcome["reason"])
        for seed in SEEDS
        for outcome in run_model(seed)[2]
        if outcome["duplicate"] == duplicate
    }

    assert observed_results == {
        ("applied", None),
        ("stale", None),
        *(("waiting", reason) for reason in WAIT_REASONS),
        *(
            ("rejected", reason)
            for reason in REJECTION_REASONS
            if not duplicate or reason != "operation_conflict"
        ),
    }
