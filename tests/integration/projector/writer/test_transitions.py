"""Runs the 59 transitions through the real processor and database, with commit faults."""

import pytest

from tests.support.decisions import build_decision
from tests.support.matrix import transitions
from tests.support.matrix.commands import assert_other_tenant_unchanged
from tests.support.matrix.expected_rows import assert_view_rows
from tests.support.matrix.paths import (
    PATHS_TO_STATE,
    TRANSITIONS,
    build_lane_setup,
    build_path_decisions,
    build_step_id,
    filter_edges,
    get_state_after,
)
from tests.support.matrix.transitions import (
    CASES,
    EXISTING_ORDER_PATHS,
    complete_and_verify_orders,
    run_every_transition,
)

PROXY_MARKS = [pytest.mark.slow, pytest.mark.single_server]


def test_the_matrix_spans_59_transitions_and_13_active_states():
    active_states = {source for source, _ in TRANSITIONS if source}

    assert (len(CASES), len(active_states)) == (59, 13)
    assert {get_state_after(actions) for actions in PATHS_TO_STATE.values()} == active_states


@pytest.mark.parametrize(
    "process_with_fault",
    [
        transitions.process_without_fault,
        pytest.param(transitions.process_with_disconnect_before_commit, marks=PROXY_MARKS),
        pytest.param(transitions.process_with_lost_commit_reply, marks=PROXY_MARKS),
        pytest.param(transitions.process_with_stale_owner, marks=pytest.mark.slow),
    ],
)
def test_every_transition_takes_effect_exactly_once(ns, process_with_fault):
    with assert_other_tenant_unchanged(ns, EXISTING_ORDER_PATHS):
        run_every_transition(ns, process_with_fault)


def test_every_transition_that_loses_a_race_is_stale_and_names_the_winner(ns):
    winning_paths = {
        lane: [*path, get_competing_edge(path, CASES[lane][-1])]
        for lane, path in EXISTING_ORDER_PATHS.items()
    }

    with assert_other_tenant_unchanged(ns, EXISTING_ORDER_PATHS):
        ns.send(build_lane_setup(EXISTING_ORDER_PATHS))
        ns.process()
        ns.send(
            [
                request
                for lane in winning_paths
                for request in (
                    build_path_decisions(lane, winning_paths[lane])[-1],
                    build_stale_decision(lane, "close"),
                )
            ]
        )
        ns.process()
        assert_view_rows(ns, winning_paths)
        complete_and_verify_orders(ns, winning_paths)
        # The winner is the operation that advanced the order from `expected_version`, not the
        # latest operation.
        ns.send([build_stale_decision(lane, "late") for lane in winning_paths])
        ns.process()

        expected = sorted(
            (lane, name, build_step_id(lane, len(path)))
            for lane, path in EXISTING_ORDER_PATHS.items()
            for name in ("close", "late")
        )
        losers = [outcome for outcome in ns.read_outcomes() if outcome.status == "stale"]
        assert (
            sorted((outcome.lane, outcome.operation_id, outcome.winner) for outcome in losers)
            == expected
        )
        facts = ns.execute_sql(
            "SELECT lane, operation_id, winner FROM operation_facts WHERE status = 'stale'"
        )
        assert sorted(facts) == expected


def get_competing_edge(path, edge):
    """Returns the state's next edge, cyclically, or `edge` if the state has no other edge."""
    edges = [candidate for source, candidate in TRANSITIONS if source == get_state_after(path)]
    return edges[(edges.index(edge) + 1) % len(edges)]


def build_stale_decision(lane, operation_id):
    *path, edge = CASES[lane]
    return build_decision(
        edge, "o", lane, operation_id=operation_id, expected_version=len(filter_edges(path))
    )
