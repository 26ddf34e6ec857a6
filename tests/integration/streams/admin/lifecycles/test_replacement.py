"""Replacing a lifecycle keeps open and finished orders valid and restorable from the log."""

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_decision_end_offsets,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.lifecycles import (
    LAUNDRY,
    PICKUP,
    LifecycleGraph,
    apply_replacements,
    install_lifecycle_text,
)
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_tenant_order_states,
    run_tenant_cleanup,
)
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption
from tests.support.rules import get_status_and_reason

LAUNDRY_GRAPH = LifecycleGraph(LAUNDRY)
FULL_PATH = ["L-DROP", "L-WASH", "L-RETURN"]
RENAMED_LIFECYCLE = apply_replacements(
    LAUNDRY, ("washing", "soaking"), ("returned", "done"), ("L-CANCEL", "L-STOP")
)


@pytest.fixture
def laundry_ns(ns, tmp_path):
    install_lifecycle_text(ns, LAUNDRY, tmp_path)
    return ns


def test_a_replacement_without_the_state_of_an_open_order_is_rejected(laundry_ns, tmp_path):
    ns = laundry_ns
    ns.send_and_process(
        [
            *LAUNDRY_GRAPH.build_decisions(FULL_PATH[:2], "a"),
            *LAUNDRY_GRAPH.build_decisions(FULL_PATH[:2], "b"),
            LAUNDRY_GRAPH.build_decision("L-DROP", "c"),
        ]
    )
    state_before = (
        read_projected_rows(ns),
        read_decision_end_offsets(ns),
        streams.lifecycles(settings=ns.settings),
    )
    no_reservation_lifecycle = apply_replacements(LAUNDRY, ('["reserve_merchant"]', "[]"))

    for text in RENAMED_LIFECYCLE, no_reservation_lifecycle:
        with pytest.raises(InputError) as exc_info:
            install_lifecycle_text(ns, text, tmp_path)
        assert str(exc_info.value).split("\n")[1:-1] == [
            "  state washing (merchant slot reserved, payment authorized): order count 2, "
            "such as order a"
        ]

    assert (
        read_projected_rows(ns),
        read_decision_end_offsets(ns),
        streams.lifecycles(settings=ns.settings),
    ) == state_before
    ns.send_and_process(
        [
            LAUNDRY_GRAPH.build_decision("L-RETURN", "a"),
            LAUNDRY_GRAPH.build_decision("L-CANCEL", "b"),
        ]
    )
    assert install_lifecycle_text(ns, RENAMED_LIFECYCLE, tmp_path) == "laundry"
    assert [
        outcome.state
        for outcome in ns.send_and_process([LAUNDRY_GRAPH.build_decision("L-WASH", "c")])
    ] == ["soaking"]
    ns.assert_consistent()


@pytest.mark.slow
def test_an_order_concurrent_with_a_replacement_finishes_under_the_old_lifecycle(
    laundry_ns, tmp_path
):
    ns = laundry_ns
    ns.send(
        [
            step
            for name in ("driven", "left")
            for step in LAUNDRY_GRAPH.build_decisions(FULL_PATH[:2], name)
        ]
    )

    assert install_lifecycle_text(ns, RENAMED_LIFECYCLE, tmp_path) == "laundry"
    ns.process()
    ns.assert_consistent()
    ns.send_and_process(
        [
            LAUNDRY_GRAPH.build_decision("L-RETURN", "driven"),
            *LAUNDRY_GRAPH.build_decisions(FULL_PATH[:2], "new"),
        ]
    )

    assert get_tenant_order_states(ns) == {
        "driven": "returned",
        "left": "washing",
        "new": "soaking",
    }
    with ns.run_worker_thread():
        assert run_tenant_cleanup(ns, all=True).plan.orders == {"washing": 1, "soaking": 1}
    cancellations_query = (
        "SELECT order_id, edge FROM order_events WHERE to_state = 'cancelled' ORDER BY 1"
    )
    assert ns.execute_sql(cancellations_query) == [("left", "L-CANCEL"), ("new", "L-STOP")]
    ns.assert_consistent(ready=True)


@pytest.mark.slow
def test_finished_orders_in_removed_states_stay_refundable_and_restorable(laundry_ns, tmp_path):
    ns, lanes = laundry_ns, [find_lane_for_partition(0), find_lane_for_partition(1)]
    third_version = apply_replacements(RENAMED_LIFECYCLE, ("done", "back"))
    for name, text in (
        ("returned", RENAMED_LIFECYCLE),
        ("done", PICKUP),
        ("done too", third_version),
        ("back", None),
    ):
        cancel = "L-CANCEL" if name == "returned" else "L-STOP"
        ns.send_and_process(
            [
                step
                for lane in lanes
                for step in (
                    *LAUNDRY_GRAPH.build_decisions(FULL_PATH, name, lane),
                    build_decision(cancel, name, lane),
                )
            ]
        )
        if text:
            install_lifecycle_text(ns, text, tmp_path)

    refunds = ns.send_and_process(
        [build_decision("REFUND", name, lanes[1]) for name in ("returned", "done", "back")]
    )
    ns.send_and_process([build_decision("F-SUBMIT", lifecycle="pickup")])

    assert [(outcome.status, outcome.state, outcome.refunded) for outcome in refunds] == [
        ("applied", state, 100) for state in ("returned", "done", "back")
    ]
    assert streams.rebuild(settings=ns.settings).passed
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    assert install_lifecycle_text(ns, third_version, tmp_path) is None
    ns.process()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before
    ns.assert_consistent()


@pytest.mark.slow
def test_an_edge_stops_overtaking_after_a_replacement_removes_overtakes(laundry_ns, tmp_path):
    ns = laundry_ns
    ns.send_and_process([LAUNDRY_GRAPH.build_decision("L-DROP")])
    corrupt_lanes(ns, "evidence", ["mitte"])
    ns.send_and_process([LAUNDRY_GRAPH.build_decision("L-WASH")])
    repair_corruption(ns, "evidence", ["mitte"])
    install_lifecycle_text(
        ns, apply_replacements(LAUNDRY, ("overtakes = true", ""), ("returned", "done")), tmp_path
    )

    assert list(
        map(get_status_and_reason, ns.send_and_process([LAUNDRY_GRAPH.build_decision("L-CANCEL")]))
    ) == [("parked", "blocked")]
    clean_up_and_verify(ns)
