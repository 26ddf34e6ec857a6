"""The policies act at their due times, and the engine runs no round between those times."""

from datetime import timedelta

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.timers import Timers
from orderlane.streams.testing import Engine
from orderlane.streams.testing.engine import DEFAULT_START_TIME
from tests.support.decisions import (
    HAPPY_PATH,
    TERMS,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.lifecycles import FOOD, apply_replacements


def get_time(seconds):
    return DEFAULT_START_TIME + timedelta(seconds=seconds)


def place_order(order_id="o", action="PLACE-ORDER", **fields):
    return build_decision(action, order_id, lifecycle="delivery", **TERMS, **fields)


def record_events(engine):
    """Returns a growing list of (seconds since the start, order id, action) of later outcomes."""
    events = []

    def record_event(outcome):
        seconds = (engine.now - DEFAULT_START_TIME).total_seconds()
        events.append((seconds, outcome.order_id, outcome.action))

    engine.subscribe(record_event, statuses=("applied", "rejected"))
    return events


@pytest.fixture
def round_times(monkeypatch):
    times = []
    for policy_type in Timers, Dispatch:

        def decide(self, view, scope, catalog, original=policy_type.decide):
            times.append(scope.now)
            return original(self, view, scope, catalog)

        monkeypatch.setattr(policy_type, "decide", decide)
    return times


def test_timers_waits_and_offers_act_in_order_at_their_own_times(round_times):
    engine = Engine(["delivery"], timers=True, dispatch=True, lead_seconds=120)
    engine.submit_all(
        [
            set_courier(1),
            place_order("scheduled", "SCHEDULE-ORDER", activate_at=get_time(86_400)),
            place_order("urgent", deadline=get_time(100)),
            place_order("offered", ready_at=get_time(320)),
            build_decision("ACCEPT-ORDER", "offered"),
            build_decision("CANCEL-BY-PLATFORM", "offered", expected_version=3, wait_seconds=900),
            build_decision("ACCEPT-ORDER", "unknown", wait_seconds=150),
        ]
    )
    events = record_events(engine)

    engine.advance(days=365)

    assert events == [
        (100, "urgent", "MISS-DEADLINE"),
        (150.000001, "unknown", "ACCEPT-ORDER"),
        (200, "offered", "ALLOCATE"),
        (260, "offered", "LAPSE-OFFER"),
        (260, "offered", "CANCEL-BY-PLATFORM"),
        (86_400, "scheduled", "ACTIVATE-ORDER"),
        (86_700, "scheduled", "EXPIRE-ORDER"),
    ]
    assert engine.now == get_time(365 * 86_400)
    assert len(round_times) < 20


def test_policies_are_off_by_default():
    engine = Engine(["delivery"])
    engine.submit(place_order())
    engine.advance(days=1)

    assert engine.get_order("o", lane="mitte").state == "placed"


def test_dispatch_and_settlement_act_before_submit_returns():
    engine = Engine(dispatch=True, settle=True)
    engine.submit_all(build_decisions(HAPPY_PATH[:4]))
    engine.submit(set_courier())
    assert engine.get_order("o", lane="mitte").state == "courier_assigned"

    engine.submit_all(build_decisions(HAPPY_PATH[6:-1]))
    assert engine.outcomes[-1].action == "F-SETTLE"


def test_only_courier_gets_a_declined_order_again_after_the_backoff():
    engine = Engine(["delivery"], dispatch=True)
    engine.submit_all([set_courier(), place_order(), build_decision("ACCEPT-ORDER")])
    engine.submit(build_decision("DECLINE-OFFER"))
    events = record_events(engine)

    engine.advance(hours=1)

    assert events == [(60, "o", "ALLOCATE")]


def test_rejected_timer_is_retried_with_backoff(tmp_path):
    path = tmp_path / "food.toml"
    path.write_text(
        apply_replacements(
            FOOD,
            (
                'effects = ["activate"]',
                'effects = ["activate", "reserve_merchant", "free_merchant"]',
            ),
        )
    )
    engine = Engine([path], timers=True)
    engine.submit(set_merchant(0))
    engine.submit(build_decision("F-SCH-CREATE", activate_at=get_time(10)))
    events = record_events(engine)

    engine.advance(seconds=20)
    engine.submit(set_merchant(1))
    engine.advance(seconds=20)

    assert [seconds for seconds, order_id, _ in events if order_id] == [10, 10, 10, 11, 13, 17, 25]
    assert engine.outcomes[-1].status == "applied"


def test_order_that_choose_leaves_waiting_is_polled_at_a_growing_interval(round_times):
    courier_ids = [None]
    engine = Engine(["delivery"], dispatch=lambda order, couriers: courier_ids[-1])
    engine.submit_all([set_courier(), place_order(), build_decision("ACCEPT-ORDER")])
    events = record_events(engine)

    engine.advance(days=365)
    courier_ids.append("c")
    engine.advance(days=365)

    assert events == [(365 * 86_400 + 1, "o", "ALLOCATE")]
    assert len(round_times) < 450


@pytest.mark.parametrize("due_seconds", [0, 7200])
@pytest.mark.parametrize(("delay_seconds", "max_seconds"), [(120, 120), (3600, 3960)])
def test_time_dependent_choose_is_polled_during_advance(due_seconds, delay_seconds, max_seconds):
    def choose_after_delay(order, couriers):
        return "c" if order.now >= get_time(due_seconds + delay_seconds) else None

    engine = Engine(["delivery"], dispatch=choose_after_delay, lead_seconds=0)
    order = place_order(ready_at=get_time(due_seconds))
    engine.submit_all([set_courier(), order, build_decision("ACCEPT-ORDER")])
    events = record_events(engine)

    engine.advance(days=1)

    [(seconds, _, _)] = events
    assert delay_seconds <= seconds - due_seconds <= max_seconds


def test_cost_selects_the_courier():
    costs = {"near": 1, "far": 9}
    engine = Engine(["delivery"], cost=lambda order, courier: costs[courier.courier_id])
    engine.submit_all([set_courier(1, "far"), set_courier(1, "near"), place_order()])
    engine.submit(build_decision("ACCEPT-ORDER"))

    assert engine.get_order("o", lane="mitte").courier_id == "near"


@pytest.mark.parametrize("argument", ["dispatch", "cost"])
def test_exception_in_a_dispatch_function_fails_the_test(argument):
    engine = Engine(["delivery"], **{argument: lambda *_: 1 / 0})
    engine.submit_all([set_courier(), place_order()])

    with pytest.raises(ZeroDivisionError):
        engine.submit(build_decision("ACCEPT-ORDER"))


def test_clock_never_moves_backwards():
    engine = Engine()
    engine.advance_to(get_time(10))

    with pytest.raises(InputError, match="expected 2027-01-04T12:00:10Z or later"):
        engine.advance_to(get_time(9))
    with pytest.raises(InputError, match="duration must be 0 or more"):
        engine.advance(seconds=-1)
    assert engine.now == get_time(10)
