"""The audit and recovery commands handle stationary edges, guards and delivery timeouts."""

from collections import Counter
from datetime import timedelta
from itertools import product

import pytest

from orderlane import streams
from orderlane.projector.rules import operations
from orderlane.projector.rules.model import make_rejection
from orderlane.projector.writer import cache, order_loader
from orderlane.schemas.lifecycle.parser import parse_lifecycle, read_shipped_lifecycle
from tests.support.corruption import collect_findings, restore_tables_on_exit
from tests.support.decisions import TERMS, build_charge, build_decision, set_courier
from tests.support.delivery_orders import (
    ACCEPTED,
    OFFERED,
    PICKED_UP,
    SETTLED,
    build_delivery_decisions,
)
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import HOUR, park_decisions
from tests.support.lifecycles import apply_replacements, install_lifecycle_text
from tests.support.matrix.commands import resume, run_tenant_cleanup

DELIVERY = read_shipped_lifecycle("delivery")
TAB = """
name = "tab"

[states]
opened = { cleanup = "T-DROP" }
closed = { terminal = true }

[edges]
T-OPEN = { to = "opened", effects = ["hold"], when = "goods >= 1000", message = "Too small." }
T-NOTE = { from = ["opened"] }
T-DROP = { from = ["opened"], to = "closed", effects = ["release_hold"], overtakes = true }
"""
STATIONARY_PAYMENTS = """
name = "stationary"

[states]
held = { cleanup = "S-RELEASE" }
opened = { cleanup = "S-CLOSE" }
closed = { terminal = true }

[edges]
S-OPEN = { to = "opened" }
S-HOLD = { to = "held", effects = ["hold"] }
S-RETRY = { from = ["held"], effects = ["retry_capture"] }
S-RELEASE = { from = ["held"], to = "opened", effects = ["release_hold"] }
S-PAY = { from = ["opened"], effects = ["hold", "capture", "settle"] }
S-VOID = { from = ["opened"], effects = ["hold", "release_hold"] }
S-CLOSE = { from = ["opened"], to = "closed" }
"""
COURIER_STEPS = [
    [],
    ["ALLOCATE"],
    ["ALLOCATE", "LAPSE-OFFER"],
    ["ALLOCATE", "ACCEPT-OFFER"],
    ["ALLOCATE", "ACCEPT-OFFER", "ARRIVE-AT-MERCHANT"],
]
OPEN_SCRIPTS = [
    ["SCHEDULE-ORDER"],
    ["PLACE-ORDER"],
    *(
        [*ACCEPTED, *kitchen_steps, *courier_steps]
        for kitchen_steps in ([], ["START-COOKING"], ["MARK-READY"])
        for courier_steps in COURIER_STEPS
    ),
    PICKED_UP,
    SETTLED[:-2],
    [*SETTLED[:-2], "RETRY-CAPTURE"],
    SETTLED[:-1],
]


@pytest.fixture
def delivery_ns(ns):
    streams.init(lifecycle="delivery", settings=ns.settings)
    ns.send([set_courier()])
    return ns


def apply_decisions(ns, decisions):
    """Applies `decisions` in a new worker, whose cache is empty."""
    outcomes = ns.send_and_process(decisions)
    assert [outcome for outcome in outcomes if outcome.status not in ("applied", "waiting")] == []


def read_order(ns, order_id):
    query = """
        SELECT o.*, queue, queue_time
        FROM order_rows o LEFT JOIN open_order_rows USING (order_key, kafka_partition)
        WHERE order_id = %s
    """
    [row] = ns.execute_sql(query, order_id)
    return row


def assert_restorable(ns):
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).differences == []
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before


def test_a_restore_derives_the_same_rows_and_runs_no_guard(delivery_ns, tmp_path, monkeypatch):
    ns = delivery_ns
    install_lifecycle_text(ns, TAB, tmp_path)
    settled, waited, resumed = (
        build_delivery_decisions(actions, order_id)
        for actions, order_id in ((SETTLED, "settled"), (OFFERED, "waited"), (OFFERED, "resumed"))
    )
    early_offer = waited[-1] | {"wait_seconds": HOUR}
    tab = build_decision("T-OPEN", "tab", lifecycle="tab", **TERMS)
    apply_decisions(ns, [*settled[:4], early_offer, *resumed[:-1], tab])
    park_decisions(ns, resumed[-1:])
    small_tab = tab | {"order_id": "small", "operation_id": "small", "lines": TERMS["lines"][1:]}
    assert [outcome.reason for outcome in ns.send_and_process([small_tab])] == ["guard_failed"]
    apply_decisions(ns, [*settled[4:], *waited[:-1], build_decision("T-NOTE", "tab")])
    with ns.run_worker_thread():
        resume(ns, resumed[-1]["operation_id"], lane="mitte")
        ns.wait_until_idle()

    assert read_order(ns, "settled").attributes == {"door": "3", "floor": "2"}
    assert [read_order(ns, order_id).queue for order_id in ("waited", "resumed")] == [
        "proposed"
    ] * 2
    with restore_tables_on_exit(ns, "order_rows"):
        ns.execute_sql("UPDATE order_rows SET stage_entered_at = stage_entered_at + 1")
        verify_findings, [replay_finding] = collect_findings(ns)
    assert [finding.name for finding in verify_findings if finding.rule == "order_row"] == [
        "waited"
    ]
    assert "'resumed'" in replay_finding.problem and "stage_entered_at" in replay_finding.problem
    # A restore that ran this guard would reject every decision.
    rejection = make_rejection("illegal_transition", "The guard ran.")
    monkeypatch.setattr(operations, "check_expression_guard", lambda *_: rejection)
    assert_restorable(ns)


@pytest.mark.slow
def test_verify_accepts_a_self_loop_that_became_stationary_and_back(ns, tmp_path):
    self_loop = apply_replacements(TAB, ('["opened"] }', '["opened"], to = "opened" }'))
    install_lifecycle_text(ns, self_loop, tmp_path)
    apply_decisions(ns, [build_decision("T-OPEN", lifecycle="tab", **TERMS)])

    for text, next_text in (self_loop, TAB), (TAB, self_loop), (self_loop, TAB):
        entered_at = read_order(ns, "o").entered_at
        ns.send([build_decision("T-NOTE")])
        install_lifecycle_text(ns, next_text, tmp_path)
        ns.process()

        assert (read_order(ns, "o").entered_at > entered_at) == (text is self_loop)
        assert streams.verify(settings=ns.settings).findings == []
    assert_restorable(ns)


@pytest.mark.slow
def test_a_replacement_adds_and_removes_a_delivery_timeout_and_an_overdue_limit(
    delivery_ns, tmp_path
):
    ns = delivery_ns
    timed = apply_replacements(
        DELIVERY,
        (
            "[delivery_timeouts]",
            '[delivery_timeouts]\ncommitted = { edge = "DROP-DELIVERY", seconds = 900 }',
        ),
        ("[states.placed]", "[states.placed]\noverdue_seconds = 1"),
    )
    committed = [*OFFERED, "ACCEPT-OFFER"]
    apply_decisions(ns, build_delivery_decisions(committed, "before"))
    apply_decisions(ns, build_delivery_decisions(["PLACE-ORDER"], "placed"))
    overdue_query = "SELECT order_id, state, overdue_at - entered_at FROM overdue_orders"

    install_lifecycle_text(ns, timed, tmp_path)
    apply_decisions(ns, build_delivery_decisions(committed, "after"))

    before, after = read_order(ns, "before"), read_order(ns, "after")
    assert (before.queue, before.queue_time) == ("committed", before.entered_at)
    assert (after.queue, after.queue_time) == ("committed", after.stage_entered_at)
    overdue_rows = wait_until(lambda: ns.execute_sql(overdue_query))
    assert overdue_rows == [("placed", "placed", timedelta(seconds=1))]
    ns.assert_consistent()

    install_lifecycle_text(ns, DELIVERY, tmp_path)
    ns.process()

    assert [read_order(ns, order_id).queue for order_id in ("before", "after")] == [None, None]
    assert ns.execute_sql(overdue_query) == []
    assert_restorable(ns)


def test_cleanup_finishes_delivery_orders_at_every_state_and_stage(delivery_ns):
    ns = delivery_ns
    decisions = [
        decision
        for method in ("card", "cash")
        for index, actions in enumerate(OPEN_SCRIPTS)
        for decision in build_delivery_decisions(
            actions, f"{method}-{index}", payment_method=method
        )
    ]
    decisions += build_delivery_decisions(ACCEPTED, "catering", ready_at="2100-01-01T00:00:00Z")
    apply_decisions(ns, decisions)
    rows = ns.execute_sql("SELECT state, delivery FROM orders WHERE order_id LIKE 'card-%'")
    lifecycle = parse_lifecycle(DELIVERY)
    assert set(map(tuple, rows)) == {
        (state, resources.delivery)
        for state, resources in lifecycle.find_reachable_states()
        if not lifecycle.states[state].terminal
    }

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, idle_for=timedelta(microseconds=1))

    cash_states = ["capture_retrying", "delivered", "picked_up"]
    assert sorted(order.state for order in result.cash_orders) == cash_states
    assert result.plan.orders == Counter([row.state for row in rows] * 2) - Counter(cash_states)
    assert (result.plan.released, result.plan.reversed) == ({"EUR": 18 * 3399}, {"EUR": 2 * 3399})
    open_states = ns.execute_sql("SELECT state FROM orders WHERE active ORDER BY 1")
    assert [state for (state,) in open_states] == ["accepted", *cash_states]
    assert result.verification.findings == []
    assert ns.execute_sql("SELECT in_use FROM couriers") == [(1,)]


@pytest.mark.slow
def test_corrupt_attributes_or_charges_park_the_order_until_a_repair(delivery_ns):
    ns = delivery_ns
    corruptions = [
        *(("attributes", value) for value in ("7", '["a"]', '{"door": 1}', '"text"')),
        *(("charges", value) for value in ("7", "{}", '[{"code": "x"}]')),
    ]
    order_ids = [f"o-{index}" for index in range(len(corruptions))]
    apply_decisions(
        ns, [step for order_id in order_ids for step in build_delivery_decisions(OFFERED, order_id)]
    )
    for order_id, (column, value) in zip(order_ids, corruptions, strict=True):
        ns.execute_sql(f"UPDATE order_rows SET {column} = %s WHERE order_id = %s", value, order_id)
    decisions = [
        build_decision("ACCEPT-OFFER", order_id, attributes={"bag": "1"}) for order_id in order_ids
    ]

    outcomes = ns.send_and_process(decisions)

    assert [(outcome.status, outcome.error_class) for outcome in outcomes] == [
        ("parked", "evidence")
    ] * len(order_ids)
    with ns.run_worker_thread():
        resume(ns, decisions[1]["operation_id"], lane="mitte")
    assert read_order(ns, "o-1").attributes == ["a"]
    findings = streams.verify(settings=ns.settings).findings
    assert sorted(finding.name for finding in findings) == order_ids
    assert streams.rebuild(repair=True, settings=ns.settings).passed
    with ns.run_worker_thread():
        for decision in decisions:
            resume(ns, decision["operation_id"], lane="mitte")
    assert ns.execute_sql("SELECT DISTINCT delivery FROM orders") == [("committed",)]


def test_large_attributes_split_a_batch_and_are_not_cached(delivery_ns, monkeypatch):
    ns, order_ids = delivery_ns, [f"large-{index}" for index in range(4)]
    attributes = {f"key-{index}": "x" * 100 for index in range(10)}
    scripts = [
        build_delivery_decisions(ACCEPTED, "small"),
        *(build_delivery_decisions(ACCEPTED, name, attributes=attributes) for name in order_ids),
    ]
    apply_decisions(ns, [script[0] for script in scripts])
    advance_partition, loaded_ids, cached_ids = cache.advance_partition, [], set()

    def advance_and_record(batch, transaction_id):
        advance_partition(batch, transaction_id)
        loaded_ids.append({order.order_id for order in batch.loaded_orders} - {"small"})
        cached_ids.update(name for lane in batch.partition.lanes.values() for name in lane.orders)

    monkeypatch.setattr(order_loader, "MAX_ATTRIBUTE_BYTES", 1000)
    monkeypatch.setattr(cache, "advance_partition", advance_and_record)

    apply_decisions(ns, [script[1] | {"attributes": {"bag": "1"}} for script in scripts])

    assert list(filter(None, loaded_ids)) == [{order_id} for order_id in order_ids]
    assert cached_ids == {"small"}
    assert read_order(ns, "large-3").attributes == attributes | {"bag": "1"}


def test_verify_follows_payment_effects_on_stationary_edges(ns, tmp_path):
    install_lifecycle_text(ns, STATIONARY_PAYMENTS, tmp_path)
    fee = [build_charge("customer", "merchant", 300)]
    scripts = [
        [("S-PAY", {"attributes": {"card": "1"}}), ("ADJUST", {"charges": fee}), ("REFUND", {})],
        [("S-VOID", {"ready_at": "2030-01-01T00:00:00Z"}), ("S-CLOSE", {})],
    ]
    decisions = []
    for index, (method, steps) in enumerate(product(("card", "cash"), scripts)):
        terms = {**TERMS, "lifecycle": "stationary", "payment_method": method}
        for action, fields in ("S-OPEN", terms), *steps:
            decisions.append(build_decision(action, f"o-{index}", **fields))
    decisions += [
        build_decision("S-HOLD", lifecycle="stationary", **TERMS),
        build_decision("S-RETRY", attributes={"attempt": "2"}),
        build_decision("S-RELEASE", charges=fee),
    ]

    apply_decisions(ns, decisions)

    ns.assert_consistent()
    # Without S-PAY, only closing charges can reach the open orders' payment status.
    replacement = apply_replacements(STATIONARY_PAYMENTS, ("S-PAY =", "# S-PAY ="))
    assert install_lifecycle_text(ns, replacement, tmp_path) == "stationary"
