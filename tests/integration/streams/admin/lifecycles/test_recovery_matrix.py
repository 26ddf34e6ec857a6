"""Runs the recovery matrix on other lifecycles, with every case derived from the file."""

from collections import Counter

import pytest

from tests.support.decisions import set_courier, set_merchant
from tests.support.lifecycles import HIRE, PICKUP, LifecycleGraph, install_lifecycle_text
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_pending_ids,
    resume,
    run_tenant_cleanup,
)
from tests.support.matrix.commit_interrupter import FactCommitInterrupter
from tests.support.matrix.paths import build_step_id, filter_edges
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption

PARAMETRIZE_LIFECYCLES = pytest.mark.parametrize(
    "lifecycle_text", [PICKUP, pytest.param(HIRE, marks=pytest.mark.slow)], ids=["pickup", "hire"]
)


class TransitionMatrix:
    """Creates one lane per transition, with an order in the transition's source state."""

    def __init__(self, ns, lifecycle_text, directory):
        self.ns, self.graph = ns, LifecycleGraph(lifecycle_text)
        paths = self.graph.find_routes()
        self.cases = {
            f"{edge} from {source}": (source, edge) for source, edge in self.graph.transitions
        }
        self.paths = {
            lane: paths[source] + ["ALLOCATE"] * self.is_allocation_state(source)
            for lane, (source, _) in self.cases.items()
        }
        self.created_lanes = [lane for lane, path in self.paths.items() if path]
        self.ids = {lane: build_step_id(lane, len(path)) for lane, path in self.paths.items()}
        install_lifecycle_text(ns, lifecycle_text, directory)
        ns.send([step for lane in self.paths for step in self._build_setup_decisions(lane)])
        ns.process()

    def _build_setup_decisions(self, lane):
        capacity_decisions = set_merchant(1, lane=lane), set_courier(1, lane=lane)
        return *capacity_decisions, *self.graph.build_decisions(self.paths[lane], lane=lane)

    def is_allocation_state(self, state):
        return self.graph.states.get(state, {}).get("allocate", False)

    def send_transitions(self, lanes):
        step = self.graph.build_decision
        self.ns.send(
            [step(self.cases[lane][1], lane=lane, operation_id=self.ids[lane]) for lane in lanes]
        )

    def park_transitions(self):
        corrupt_lanes(self.ns, "evidence", self.created_lanes)
        self.send_transitions(self.created_lanes)
        self.ns.process()
        repair_corruption(self.ns, "evidence", self.created_lanes)
        assert sorted(get_pending_ids(self.ns)) == sorted(
            self.ids[lane] for lane in self.created_lanes
        )
        self.assert_events({})

    def get_statuses(self):
        """Returns the outcome statuses of each lane's transition, in order."""
        statuses = {}
        for outcome in self.ns.read_outcomes():
            if outcome.operation_id == self.ids[outcome.lane]:
                statuses.setdefault(outcome.lane, []).append(
                    "duplicate" if outcome.duplicate else outcome.status
                )
        return statuses

    def assert_events(self, extra_edges):
        """Checks that each order's events are exactly its setup path plus `extra_edges[lane]`."""
        expected = []
        for lane, path in self.paths.items():
            state = None
            for version, edge in enumerate(filter_edges(path) + extra_edges.get(lane, []), 1):
                state = self.graph.transitions[state, edge]
                expected.append((lane, version, edge, state))
        event_rows = self.ns.execute_sql("SELECT lane, version, edge, to_state FROM order_events")
        assert sorted(event_rows) == sorted(expected)

    def assert_transitions_applied(self, lanes):
        self.assert_events({lane: [self.cases[lane][1]] for lane in lanes})


@pytest.fixture
def matrix(ns, lifecycle_text, tmp_path):
    return TransitionMatrix(ns, lifecycle_text, tmp_path)


def test_the_matrix_covers_every_transition_and_state():
    for graph, transitions, states in (LifecycleGraph(PICKUP), 37, 8), (LifecycleGraph(HIRE), 9, 5):
        assert (len(graph.transitions), len(graph.active)) == (transitions, states)
        assert set(graph.find_routes()) == {None, *graph.states}


@PARAMETRIZE_LIFECYCLES
@pytest.mark.parametrize("interruption_point", ["before", "after"])
@pytest.mark.slow
def test_every_transition_applies_once_if_its_commit_or_commit_response_is_lost(
    ns, matrix, interruption_point
):
    matrix.send_transitions(matrix.cases)
    with FactCommitInterrupter(ns) as interrupter:
        interrupter.interrupt_commits(interruption_point, matrix.ids.values())
        ns.process(settings=interrupter.settings)
    matrix.send_transitions(matrix.cases)
    ns.process()

    assert (interrupter.remaining_ids, interrupter.published_early) == (set(), set())
    assert matrix.get_statuses() == {lane: ["applied", "duplicate"] for lane in matrix.cases}
    matrix.assert_transitions_applied(matrix.cases)
    clean_up_and_verify(ns)


@PARAMETRIZE_LIFECYCLES
@pytest.mark.slow
def test_every_parked_transition_applies_once_when_resumed(ns, matrix):
    matrix.park_transitions()

    with (
        FactCommitInterrupter(ns) as interrupter,
        ns.run_worker_thread(settings=interrupter.settings),
    ):
        interrupter.interrupt_commits("after", get_pending_ids(ns))
        resume_results = resume(ns, all=True)

    assert interrupter.remaining_ids == set()
    assert [outcome.status for outcome in resume_results] == ["applied"] * len(matrix.created_lanes)
    assert matrix.get_statuses() == {lane: ["parked", "applied"] for lane in matrix.created_lanes}
    matrix.assert_transitions_applied(matrix.created_lanes)
    clean_up_and_verify(ns)


@PARAMETRIZE_LIFECYCLES
@pytest.mark.slow
def test_cleanup_overtakes_a_parked_transition_if_declared_and_otherwise_resumes_it(ns, matrix):
    graph, extra_edges, expected_statuses = matrix.graph, {}, {}
    for lane in matrix.created_lanes:
        source, edge = matrix.cases[lane]
        route = graph.get_cleanup_route(source)
        if graph.edges[route[0]].get("overtakes"):
            extra_edges[lane], expected_statuses[lane] = route, ["parked", "stale"]
        else:
            extra_edges[lane] = [edge, *graph.get_cleanup_route(graph.edges[edge]["to"])]
            expected_statuses[lane] = ["parked", "applied"]
    matrix.park_transitions()

    clean_up_and_verify(ns)

    assert {last for _, last in expected_statuses.values()} == {"stale", "applied"}
    assert matrix.get_statuses() == expected_statuses
    matrix.assert_events(extra_edges)


@pytest.mark.parametrize(
    "lifecycle_text", [pytest.param(PICKUP, marks=pytest.mark.slow), HIRE], ids=["pickup", "hire"]
)
def test_cleanup_applies_the_declared_edges_from_every_active_state(ns, matrix):
    graph = matrix.graph
    sources = {lane: matrix.cases[lane][0] for lane in matrix.created_lanes}
    routes = {lane: graph.get_cleanup_route(source) for lane, source in sources.items()}
    effects = Counter(
        effect for route in routes.values() for edge in route for effect in graph.get_effects(edge)
    )

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, all=True)

    assert set(sources.values()) == set(graph.active)
    assert result.plan.orders == Counter(sources.values())
    assert result.plan.released == {"EUR": 3399 * effects["release_hold"]}
    assert result.plan.reversed.get("EUR", 0) == 3399 * effects["reverse_hold"]
    assert result.applied == sum(map(len, routes.values()))
    matrix.assert_events(routes)
    ns.assert_consistent(ready=True)
