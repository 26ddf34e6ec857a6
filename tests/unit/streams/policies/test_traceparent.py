"""A policy's decision carries the `traceparent` of the decision that caused it."""

from datetime import timedelta

import pytest

from orderlane.streams.testing import Engine
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions, set_courier
from tests.support.policies.deliveries import (
    build_placed_order,
    build_trace_metadata,
    build_traceparent,
    get_policy_outcomes,
    submit_applied,
)


def build_traced_step(action, number, **fields):
    return build_decision(action, metadata=build_trace_metadata(number), **fields)


def get_policy_metadata(engine):
    return [(outcome.action, outcome.metadata) for outcome in get_policy_outcomes(engine)]


def test_activation_and_deadline_carry_the_root_edge_trace():
    engine = Engine(timers=True)
    times = {
        "activate_at": engine.now + timedelta(hours=1),
        "deadline": engine.now + timedelta(hours=2),
    }
    submit_applied(
        engine,
        [build_traced_step("F-SCH-CREATE", 1, **times), build_traced_step("AMEND", 2, tip=1)],
    )
    engine.advance(hours=1)
    submit_applied(engine, [build_traced_step("F-MERCHANT-ACCEPT", 3)])
    engine.advance(hours=1)

    root = build_trace_metadata(1)
    assert get_policy_metadata(engine) == [("F-SCH-ACT", root), ("F-DEADLINE", root)]


def test_state_timeout_carries_the_trace_of_the_edge_that_entered_the_state(tmp_path):
    (path := tmp_path / "note.toml").write_text("""
        name = "note"
        [states]
        draft = { cleanup = "N-CLOSE" }
        open = { cleanup = "N-CLOSE", timeout = { edge = "N-CLOSE", seconds = 60 } }
        closed = { terminal = true }
        [edges]
        N-CREATE = { to = "draft", effects = ["hold"] }
        N-OPEN = { from = ["draft", "open"], to = "open" }
        N-COMMENT = { from = ["open"] }
        N-CLOSE = { from = ["draft", "open"], to = "closed", effects = ["release_hold"] }
    """)
    engine = Engine([path], timers=True)
    steps = enumerate(["N-OPEN", "N-OPEN", "N-COMMENT"], 1)
    submit_applied(
        engine,
        [build_placed_order(action="N-CREATE", lifecycle="note")],
        [build_traced_step(action, number) for number, action in steps],
    )

    engine.advance(minutes=1)

    assert get_policy_metadata(engine) == [("N-CLOSE", build_trace_metadata(2))]


def test_dispatch_delivery_timeout_and_settlement_ignore_money_and_rejected_decisions():
    engine = Engine(["delivery"], timers=True, dispatch=True, settle=True)
    steps = [build_traced_step("ACCEPT-ORDER", 2), build_traced_step("UPDATE-READY-TIME", 3)]
    root = build_placed_order(metadata=build_trace_metadata(1))
    submit_applied(engine, [root, *steps, build_traced_step("AMEND", 4, tip=1)])
    assert engine.submit(build_traced_step("HAND-OVER", 5)).status == "rejected"
    submit_applied(engine, [set_courier(metadata=build_trace_metadata(6))])
    submit_applied(engine, [build_traced_step("ALLOCATE", 7)])
    engine.advance(minutes=2)
    submit_applied(
        engine,
        build_decisions(["ACCEPT-OFFER", "PICK-UP", "HAND-OVER"]),
        [build_traced_step("CAPTURE-PAYMENT", 8), build_traced_step("REFUND", 9)],
    )

    expected = ("ALLOCATE", 3), ("LAPSE-OFFER", 7), ("ALLOCATE", 7), ("SETTLE-ORDER", 8)
    assert get_policy_metadata(engine) == [
        (action, build_trace_metadata(number)) for action, number in expected
    ]


@pytest.mark.parametrize(
    "value",
    [
        None,
        "",
        build_traceparent(0xAB).upper(),
        build_traceparent(2) + "\n",
        "ff" + build_traceparent(2)[2:],
        f"00-{0:032x}-{2:016x}-01",
        f"00-{2:032x}-{0:016x}-01",
    ],
)
def test_missing_or_malformed_value_falls_back_to_the_latest_earlier_one(value):
    engine = Engine(dispatch=True)
    metadata = {"user": "ana"} | ({} if value is None else {"traceparent": value})
    submit_applied(
        engine,
        [set_courier(), build_traced_step("F-SUBMIT", 1)],
        build_decisions(MERCHANT_ACTIONS[1:], metadata=metadata),
        build_decisions(MERCHANT_ACTIONS, "untraced", metadata=metadata),
    )

    root = build_trace_metadata(1)
    assert get_policy_metadata(engine) == [
        (action, expected) for expected in (root, {}) for action in ("ALLOCATE", "F-ASSIGN")
    ]
