"""Tests the default route, and routes around excluded transitions."""

import pytest

from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.streams.simulator.routes import Node, Routes, find_default_path


def load_lifecycle(name):
    return check_lifecycle(read_shipped_lifecycle(name))


@pytest.mark.parametrize(
    ("name", "expected_states"),
    [
        ("delivery", "placed accepted cooking ready picked_up delivered paid settled"),
        ("pickup", "submitted accepted preparing at_counter payable completed settled"),
        (
            "food",
            "submitted accepted preparing ready courier_assigned partner_arrived picked_up "
            "in_delivery payable completed settled",
        ),
    ],
)
def test_default_path_has_the_states_of_a_normal_order(name, expected_states):
    assert find_default_path(load_lifecycle(name)) == expected_states.split()


@pytest.mark.parametrize(
    ("excluded_edges", "expected_edges"),
    [
        ({"PLACE-ORDER", "SCHEDULE-ORDER"}, ""),
        ({"PLACE-ORDER", "ACCEPT-ORDER"}, "SCHEDULE-ORDER CANCEL-BY-PLATFORM"),
        (
            {"START-COOKING", "ARRIVE-AT-MERCHANT", "MARK-READY"},
            "PLACE-ORDER ACCEPT-ORDER ACCEPT-OFFER PICK-UP HAND-OVER CAPTURE-PAYMENT SETTLE-ORDER",
        ),
    ],
    ids=["no root edge", "no settlement", "no optional edge"],
)
def test_route_avoids_excluded_transitions(excluded_edges, expected_edges):
    routes = Routes(load_lifecycle("delivery"))
    excluded = frozenset(pair for pair in routes.transitions if pair[0] in excluded_edges)
    nodes, edges = [Node()], []

    while step := routes.choose_step(nodes[-1], None, set(nodes), excluded):
        nodes.append(step.destination)
        edges.append(step.edge)

    assert edges == expected_edges.split()
