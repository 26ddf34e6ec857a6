"""Tests that a restore derives the state of `delivery` orders from outcomes, with no guard."""

from collections import Counter
from datetime import timedelta
from random import Random

import pytest

from orderlane.projector.rules.batch import Batch, PartitionWork
from orderlane.projector.rules.model import Resource
from orderlane.projector.rules.restore import restore_from_outcomes
from orderlane.projector.storage.outcome_encoder import encode_outcome
from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.lifecycle.catalog import get_state_key
from orderlane.schemas.outcome import decode_outcome_prefix
from orderlane.schemas.times import to_micros
from tests.support.decisions import build_decision, set_courier, set_merchant
from tests.support.guarded_delivery import build_order, create_guarded_rules
from tests.support.rules import NOW, encode_json_record

ACTIONS = [
    *("ACCEPT-ORDER", "START-COOKING", "UPDATE-READY-TIME", "MARK-READY", "HAND-OVER"),
    *("ALLOCATE", "ACCEPT-OFFER") * 3,
    *("DECLINE-OFFER", "LAPSE-OFFER", "DROP-DELIVERY", "ARRIVE-AT-MERCHANT", "PICK-UP"),
    *("CAPTURE-PAYMENT", "SETTLE-ORDER"),
]


def decode_decisions(decisions):
    """Returns one entry for each decision, one second apart."""
    times = (to_micros(NOW + timedelta(seconds=offset)) for offset in range(len(decisions)))
    return [
        decode_entry(encode_json_record(decision), True, offset, recorded_at)[0]
        for offset, (decision, recorded_at) in enumerate(zip(decisions, times, strict=True))
    ]


def publish_outcomes(batch):
    return [decode_outcome_prefix(encode_outcome(fact)[1]) for fact in batch.outcomes]


def restore_batch(rules, entries, published):
    lane = rules.partition.get_or_create_lane(entries[0].decision)
    lane.merchants["m"] = Resource("merchant", lane.tenant, lane.name, "m")
    for name in "cd":
        lane.couriers[name] = Resource("courier", lane.tenant, lane.name, name)
    work = PartitionWork(
        partition=rules.partition, entries=entries, published=published, is_end_of_log=True
    )
    restore_from_outcomes(batch := Batch(work, {}))
    return batch


def snapshot_rows(rules):
    """Returns the orders and resources, without the fields that only the storage layer sets."""
    return [row | {"xmin": None, "polled_state": None} for row in rules.snapshot_state()]


def generate_decisions(random):
    yield from (set_merchant(20), set_courier(15), set_courier(15, "d"))
    for index in range(800):
        if index % 20 == 0:
            yield build_order(order_id=str(index // 20))
        action = random.choice(ACTIONS)
        fields = {"wait_seconds": random.choice((None, 5, 30))}
        if action == "ALLOCATE":
            fields["courier_id"] = random.choice("cd")
        elif random.random() < 0.3:
            fields["attributes"] = {"checked": random.choice(("yes", "no"))}
            fields["ready_at"] = (NOW + timedelta(minutes=index)).isoformat()
        yield build_decision(action, str(index // 20 - random.choice((-1, 0, 0, 1))), **fields)


@pytest.mark.parametrize("seed", range(5))
def test_a_restore_derives_the_decided_state_although_every_guard_would_fail(seed):
    entries = decode_decisions(list(generate_decisions(Random(seed))))
    rules = create_guarded_rules("PICK-UP", 'attributes.checked == "yes"')
    restored_rules = create_guarded_rules("PICK-UP", "goods < 0")
    batch = rules.decide(entries, clock=to_micros(NOW + timedelta(days=1)))

    restored_batch = restore_batch(restored_rules, entries, publish_outcomes(batch))

    results = {fact.reason or fact.status for fact in batch.facts if fact.action == "PICK-UP"}
    assert results >= {"applied", "guard_failed"}
    for fact, restored_fact in zip(batch.facts, restored_batch.facts, strict=True):
        assert encode_outcome(restored_fact) == encode_outcome(fact)
    assert snapshot_rows(restored_rules) == snapshot_rows(rules)
    orders = rules.lane.orders.values()
    assert {*map(get_state_key, orders)} <= batch.catalog.lifecycles_by_state_key.keys()
    slots = Counter(order.courier_id for order in orders if order.delivery != "delivered")
    assert [rules.lane.couriers[name].in_use for name in "cd"] == [slots["c"], slots["d"]]


@pytest.mark.parametrize(("limit", "expected_reason"), [(3100, None), (3101, "guard_failed")])
def test_a_guard_applies_to_a_decision_that_a_restore_releases(limit, expected_reason):
    entries = decode_decisions([build_decision("ACCEPT-ORDER", wait_seconds=60), build_order()])
    rules, restored_rules = (
        create_guarded_rules("ACCEPT-ORDER", f"goods >= {limit}") for _ in range(2)
    )
    *published, unpublished = publish_outcomes(rules.decide(entries))

    batch = restore_batch(restored_rules, entries, published)

    assert publish_outcomes(batch) == [unpublished]
    assert unpublished.reason == expected_reason
