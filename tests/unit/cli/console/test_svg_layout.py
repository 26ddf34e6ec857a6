"""Tests the geometry of lifecycle diagrams and plots."""

import time
import tomllib

import pytest

from orderlane.cli.console import svg_layout
from orderlane.schemas.lifecycle_check import check_lifecycle
from tests.support.lifecycles import (
    FOOD,
    HIRE,
    LAUNDRY,
    PICKUP,
)
from tests.support.manual import read_doc_page

DELIVERY = read_doc_page("schemas/lifecycles/delivery.toml")


@pytest.mark.parametrize(
    "text", [FOOD, PICKUP, LAUNDRY, HIRE, DELIVERY], ids=lambda text: tomllib.loads(text)["name"]
)
def test_diagram_has_each_state_once_at_a_unique_position(text):
    diagram = svg_layout.lay_out_lifecycle(check_lifecycle(text))
    assert sorted(
        [*(node.state for node in diagram.nodes), *diagram.other_terminal_states]
    ) == sorted(tomllib.loads(text)["states"])
    assert len({(node.x, node.y) for node in diagram.nodes}) == len(diagram.nodes)
    assert all(node.x < diagram.width and node.y < diagram.height for node in diagram.nodes)


def test_stationary_transitions_are_listed_and_have_no_arrow():
    diagram = svg_layout.lay_out_lifecycle(check_lifecycle(DELIVERY))

    default_path = [node.state for node in diagram.nodes if node.x == 1]
    assert default_path[:5] == ["placed", "accepted", "cooking", "ready", "picked_up"]
    assert diagram.stationary_edges["ACCEPT-OFFER"] == ["accepted", "cooking", "ready"]
    assert diagram.stationary_edges["MARK-READY"] == ["picked_up"]
    arrow_edges = [name for _, names in diagram.arrows for name in names]
    assert (arrow_edges.count("ACCEPT-OFFER"), arrow_edges.count("MARK-READY")) == (0, 2)


def test_plot_has_a_gap_at_a_missing_sample():
    now = time.monotonic()
    assert (
        len(svg_layout.build_plot([(now - 6, 1), (now - 4, None), (now - 2, 3), (now, 4)]).lines)
        == 2
    )


def test_plot_accepts_a_sample_with_a_future_timestamp():
    assert svg_layout.build_plot([(time.monotonic() + 30, 1)]).minutes == 1
