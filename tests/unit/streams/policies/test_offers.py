"""Dispatch offers an order ahead of `ready_at`, and avoids the couriers who released the order."""

from datetime import timedelta

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams.policies.selection import create_policies
from orderlane.streams.testing import Engine
from tests.support.decisions import build_decision, set_courier
from tests.support.policies.deliveries import (
    build_accepted_order,
    get_offers,
    get_policy_outcomes,
    submit_applied,
)

DISPATCH_MODES = {
    "default": {"dispatch": True},
    "choose": {"dispatch": lambda _, couriers: couriers[0].courier_id},
    "cost": {"cost": lambda _, courier: ord(courier.courier_id[0])},
}
for_each_mode = pytest.mark.parametrize("options", DISPATCH_MODES.values(), ids=DISPATCH_MODES)


@pytest.mark.parametrize(("options", "lead_seconds"), [({}, 600), ({"lead_seconds": 0}, 0)])
def test_order_is_offered_lead_seconds_before_ready_at(options, lead_seconds):
    engine = Engine(["delivery"], dispatch=True, **options)
    ready_at = engine.now + timedelta(minutes=30)
    submit_applied(engine, [set_courier()], build_accepted_order(ready_at=ready_at))

    engine.advance_to(ready_at - timedelta(seconds=lead_seconds, microseconds=1))
    assert get_offers(engine) == []
    engine.advance(microseconds=1)
    assert get_offers(engine) == [("o", "c")]
    assert [outcome.action for outcome in get_policy_outcomes(engine)] == ["ALLOCATE"]


def test_ready_state_or_earlier_ready_at_ends_the_wait():
    engine = Engine(["delivery"], dispatch=True)
    ready_at = engine.now + timedelta(hours=1)
    orders = (build_accepted_order(name, ready_at=ready_at) for name in ("ready", "moved", "late"))
    submit_applied(engine, [set_courier()], *orders)

    submit_applied(engine, [build_decision("MARK-READY", "ready")])
    submit_applied(engine, [build_decision("UPDATE-READY-TIME", "moved", ready_at=engine.now)])

    assert get_offers(engine) == [("ready", "c"), ("moved", "c")]


def test_time_before_the_lead_does_not_count_toward_queue_position():
    engine = Engine(["delivery"], dispatch=True)
    submit_applied(engine, build_accepted_order("late", ready_at=engine.now + timedelta(hours=1)))
    engine.advance(minutes=30)
    submit_applied(engine, build_accepted_order("urgent"))
    engine.advance(minutes=25)

    submit_applied(engine, [set_courier(2)])

    assert get_offers(engine) == [("urgent", "c"), ("late", "c")]


@for_each_mode
def test_courier_who_declined_lapsed_or_dropped_is_skipped_while_another_is_free(options):
    engine = Engine(["delivery"], timers=True, **options)
    submit_applied(engine, [set_courier(1, name) for name in "abcd"], build_accepted_order())

    submit_applied(engine, [build_decision("DECLINE-OFFER")])
    engine.advance(seconds=60)
    submit_applied(engine, [build_decision("ACCEPT-OFFER")])
    engine.advance(minutes=10)
    # Courier d becomes the most recently active, so only the exclusion can select d.
    submit_applied(engine, [set_courier(2, "d")])
    submit_applied(engine, [build_decision("DROP-DELIVERY")])

    assert get_offers(engine) == [("o", name) for name in "abcd"]


@for_each_mode
def test_only_free_courier_gets_the_order_again_after_the_backoff(options):
    engine = Engine(["delivery"], **options)
    submit_applied(engine, [set_courier(1)], build_accepted_order())
    submit_applied(engine, [build_decision("DECLINE-OFFER")])
    declined_at = engine.now

    engine.advance(seconds=59.999)
    assert get_offers(engine) == [("o", "c")]
    engine.advance(hours=1)
    assert get_offers(engine) == [("o", "c")] * 2
    assert get_policy_outcomes(engine)[-1].at == declined_at + timedelta(seconds=60)


@for_each_mode
def test_backoff_doubles_per_courier_up_to_one_hour(options):
    engine = Engine(["delivery"], timers=True, **options)
    submit_applied(engine, [set_courier(1, "a"), set_courier(1, "b")], build_accepted_order())

    engine.advance(days=1)

    for courier_id in "ab":
        times = [item.at for item in get_policy_outcomes(engine) if item.courier_id == courier_id]
        lapses_and_offers = zip(times[1::2], times[2::2], strict=False)
        minutes = [(offer - lapse) / timedelta(minutes=1) for lapse, offer in lapses_and_offers]
        assert minutes[:8] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert len(engine.outcomes) < 130


def test_courier_that_choose_rejects_is_no_alternative():
    def choose_cyclist(order, couriers):
        return next((item.courier_id for item in couriers if "bike" in item.courier_id), None)

    engine = Engine(["delivery"], dispatch=choose_cyclist)
    couriers = [set_courier(1, "bike-1"), set_courier(1, "car-1")]
    submit_applied(engine, couriers, build_accepted_order())
    submit_applied(engine, [build_decision("DECLINE-OFFER")])

    engine.advance(seconds=59)
    assert get_offers(engine) == [("o", "bike-1")]
    engine.advance(seconds=1)
    assert get_offers(engine) == [("o", "bike-1")] * 2


def test_courier_that_cost_forbids_is_no_alternative():
    engine = Engine(["delivery"], cost=lambda _, courier: {"a": 1}.get(courier.courier_id))
    submit_applied(engine, [set_courier(1, "a"), set_courier(1, "b")], build_accepted_order())
    submit_applied(engine, [build_decision("DECLINE-OFFER")])

    engine.advance(seconds=60)

    assert get_offers(engine) == [("o", "a")] * 2


def test_replaced_proposal_does_not_exclude_its_courier():
    engine = Engine(["delivery"], dispatch=True)
    submit_applied(engine, [set_courier(1, "a"), set_courier(1, "b")], build_accepted_order())

    steps = [build_decision("ALLOCATE", courier_id="b"), build_decision("DECLINE-OFFER")]
    submit_applied(engine, steps)

    assert get_offers(engine) == [("o", "a")] * 2


def test_delivery_timeout_counts_from_the_latest_offer_and_ends_at_acceptance():
    engine = Engine(["delivery"], timers=True)
    submit_applied(engine, [set_courier(), set_courier(1, "b")], *map(build_accepted_order, "op"))
    submit_applied(engine, [build_decision("ALLOCATE", order_id) for order_id in "op"])
    engine.advance(seconds=30)
    offered_at = engine.now
    submit_applied(engine, [build_decision("ALLOCATE", courier_id="b")])
    engine.advance(seconds=20)
    submit_applied(engine, [build_decision("START-COOKING"), build_decision("ACCEPT-OFFER", "p")])

    engine.advance(hours=1)

    [lapse] = get_policy_outcomes(engine)
    assert (lapse.order_id, lapse.action, lapse.courier_id) == ("o", "LAPSE-OFFER", "b")
    assert (lapse.status, lapse.at) == ("applied", offered_at + timedelta(seconds=60))


@pytest.mark.parametrize("mode", ["choose", "cost"])
def test_callback_sees_order_details_and_only_current_orders_of_courier(mode):
    calls = {}

    def cost(order, courier):
        calls[order.order_id] = order, courier
        return 1

    def choose(order, couriers):
        return cost(order, couriers[0]) and "c"

    engine = Engine(["delivery"], **({"cost": cost} if mode == "cost" else {"dispatch": choose}))
    accepted_at, ready_at = engine.now, engine.now + timedelta(minutes=5)
    submit_applied(engine, [set_courier(9)], *map(build_accepted_order, ["done", "held", "gone"]))
    submit_applied(
        engine,
        [build_decision(action, "done") for action in ("ACCEPT-OFFER", "PICK-UP", "HAND-OVER")],
        [build_decision("ACCEPT-OFFER", "held", attributes={"bag": "large"})],
        [build_decision("CANCEL-BY-PLATFORM", "gone"), set_courier(0)],
        build_accepted_order("first", ready_at=ready_at),
        build_accepted_order("second", ready_at=ready_at, attributes={"zone": "north"}),
    )
    engine.advance(minutes=1)
    submit_applied(engine, [set_courier(9)])

    order, courier = calls["second"]
    assert (order.attributes, order.ready_at) == ({"zone": "north"}, ready_at)
    assert (order.waiting_since, order.now, order.state) == (accepted_at, engine.now, "accepted")
    assert (courier.capacity, courier.in_use) == (9, 2)
    assert [
        (held.order_id, held.merchant_id, held.stage, held.attributes, held.ready_at)
        for held in courier.orders
    ] == [
        ("held", "m", "committed", {"bag": "large"}, None),
        ("first", "m", "proposed", {}, ready_at),
    ]
    with pytest.raises(TypeError):
        order.attributes["zone"] = "south"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dispatch": min, "cost": max}, "not both"),
        ({"cost": "mine:cost"}, "cost must be a function"),
        *(
            ({"dispatch": True, "lead_seconds": value}, "lead_seconds must be a number from 0")
            for value in (-1, float("nan"), float("inf"), "600", True)
        ),
    ],
)
def test_invalid_dispatch_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        create_policies(**options)
