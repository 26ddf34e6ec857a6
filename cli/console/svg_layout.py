"""Computes the geometry of plots and lifecycle diagrams, which templates render as SVG."""

import math
import time
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from ...schemas.lifecycle.model import Lifecycle
from ...streams.simulator.routes import find_default_path
from .sampler import HISTORY_SECONDS

_NODE_WIDTH, _NODE_HEIGHT, _ROW_HEIGHT, _COLUMN_WIDTH = 216, 28, 44, 250


class Plot(NamedTuple):
    """A time series plot, with coordinates in a 100 by 100 view box."""

    lines: list[str]
    areas: list[str]
    y_maximum: int
    minutes: int


class Node(NamedTuple):
    state: str
    x: int
    y: int


class Diagram(NamedTuple):
    nodes: list[Node]
    arrows: list[tuple[str, list[str]]]
    """The SVG path of each arrow, and the names of the arrow's edges."""
    stationary_edges: dict[str, list[str]]
    """The states in which each edge is stationary. These transitions have no arrow."""
    other_terminal_states: list[str]
    width: int
    height: int


def build_plot(samples: Iterable[tuple[float, float | None]]) -> Plot:
    """Plots `(time, value)` samples. A value of None leaves a gap."""
    samples, now = list(samples), time.monotonic()
    span_seconds = now - samples[0][0] if samples else 0
    minutes = math.ceil(min(max(span_seconds, 1), HISTORY_SECONDS) / 60)
    visible_samples = [sample for sample in samples if now - sample[0] <= 60 * minutes]
    y_maximum = _round_up(max((value or 0 for _, value in visible_samples), default=0))
    lines, areas = [], []
    for has_value, segment in groupby(visible_samples, key=lambda sample: sample[1] is not None):
        if has_value:
            points = [
                (100 - (now - sampled_at) / minutes / 0.6, 100 - 100 * (value or 0) / y_maximum)
                for sampled_at, value in segment
            ]
            lines.append(line := " ".join(f"{x:.2f},{y:.2f}" for x, y in points))
            areas.append(f"{points[0][0]:.2f},100 {line} {points[-1][0]:.2f},100")
    return Plot(lines, areas, y_maximum, minutes)


def _round_up(value: float) -> int:
    power = 10 ** math.floor(math.log10(max(value, 10)))
    return int(next(power * step for step in (1, 2, 5, 10) if power * step >= value))


def lay_out_lifecycle(lifecycle: Lifecycle) -> Diagram:
    """Lays out the default path in the left column, and other active states in the right column."""
    rows = {state: row for row, state in enumerate(find_default_path(lifecycle))}
    nodes = {state: Node(state, 1, 1 + row * _ROW_HEIGHT) for state, row in rows.items()}
    transitions = lifecycle.get_transitions()
    occupied_rows: set[int] = set()
    for state in (name for name, definition in lifecycle.states.items() if not definition.terminal):
        if state not in nodes:
            neighbors = {
                name for _, *endpoints in transitions if state in endpoints for name in endpoints
            }
            row = min((rows[name] for name in neighbors if name in rows), default=0)
            while row in occupied_rows:
                row += 1
            occupied_rows.add(row)
            nodes[state] = Node(state, 1 + _COLUMN_WIDTH, 1 + row * _ROW_HEIGHT)
    edges: dict[tuple[Node, Node], list[str]] = {}
    for edge, source, target in transitions:
        if source != target and source in nodes and target in nodes:
            edges.setdefault((nodes[source], nodes[target]), []).append(edge)
    right_column_x = max(node.x for node in nodes.values())
    has_right_curve = any(start.x == end.x == right_column_x for start, end in edges)
    arrows = [(_build_arrow_path(*endpoints), names) for endpoints, names in edges.items()]
    stationary_edges = {
        name: states
        for name, edge in lifecycle.edges.items()
        if (
            states := [
                state for state in nodes if state in edge.sources and edge.is_stationary(state)
            ]
        )
    }
    terminal_states = [state for state in lifecycle.states if state not in nodes]
    width = right_column_x + _NODE_WIDTH + (30 if has_right_curve else 1)
    height = max(node.y for node in nodes.values()) + _NODE_HEIGHT + 1
    return Diagram(list(nodes.values()), arrows, stationary_edges, terminal_states, width, height)


def _build_arrow_path(source: Node, target: Node) -> str:
    if source.x == target.x and target.y - source.y == _ROW_HEIGHT:
        return f"M{source.x + _NODE_WIDTH // 2},{source.y + _NODE_HEIGHT}V{target.y - 1}"
    # Offset rightward arrows up and all other arrows down, to prevent overlap.
    y_offset = _NODE_HEIGHT // 2 + (-5 if target.x > source.x else 5)
    x1 = source.x + _NODE_WIDTH * (target.x >= source.x)
    x2 = target.x - 1 if target.x > source.x else target.x + _NODE_WIDTH + 1
    # A longer arrow within a column curves further out, so that nested arrows stay distinct.
    curve_width = min(26 + 12 * max(abs(target.y - source.y) // _ROW_HEIGHT - 2, 0), 38)
    control_x = x1 + curve_width if source.x == target.x else (x1 + x2) // 2
    y1, y2 = source.y + y_offset, target.y + y_offset
    return f"M{x1},{y1}C{control_x},{y1} {control_x},{y2} {x2},{y2}"
