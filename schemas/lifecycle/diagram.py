"""Renders a lifecycle as a Mermaid state diagram."""

import re
from collections import defaultdict

from .effects import ACTIVATE, DELIVERY_STAGES
from .model import NO_COURIER, Lifecycle

_MAX_SEPARATE_SOURCES = 3
_MAX_GUARD_CHARACTERS = 80
# Mermaid reads any line that contains "direction LR" as a layout statement.
_UNSAFE_CHARACTER = re.compile(r"[^\w .,()=!?+/'-]|(?<=direction) |\b_|_\b", re.IGNORECASE)


def render_state_diagram(lifecycle: Lifecycle) -> str:
    """Returns Mermaid source, in which a stationary edge is a loop that is labelled "stays".

    A group node stands for the sources of an edge with over 3, or of a loop with over 1.
    """
    # Use numbered node ids, because a state name may be a Mermaid keyword or contain a hyphen.
    node_ids = {name: f"s{index}" for index, name in enumerate(lifecycle.states)}
    lines = [f'state "{name}" as {node_id}' for name, node_id in node_ids.items()]
    group_node_ids: dict[tuple[str, ...], str] = {}
    arrows: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, edge in lifecycle.edges.items():
        if not edge.sources:
            arrows["[*]", node_ids[edge.get_target(None)]].append(_build_label(lifecycle, name))
        states_by_label = defaultdict(list)
        for state in filter(edge.sources.__contains__, node_ids):
            states_by_label[_build_label(lifecycle, name, state)].append(state)
        for label, states in states_by_label.items():
            is_loop = edge.is_stationary(states[0])
            sources = [node_ids[state] for state in states]
            if len(sources) > (1 if is_loop else _MAX_SEPARATE_SOURCES):
                sources = [group_node_ids.setdefault(tuple(states), f"any{len(group_node_ids)}")]
            for source in sources:
                target = source if is_loop else node_ids[edge.get_target(states[0])]
                arrows[source, target].append(label)
    for group, node_id in group_node_ids.items():
        lines.append(f'state "any of<br>{"<br>".join(group)}" as {node_id}')
    for (source, target), labels in arrows.items():
        separator = "<br>" if any(" " in label for label in labels) else ", "
        lines.append(f"{source} --> {target}: {separator.join(labels)}")
    terminal_ids = [node_ids[name] for name, state in lifecycle.states.items() if state.terminal]
    if terminal_ids:
        lines += ["classDef terminal font-weight:bold,stroke-width:3px"]
        lines += [f"class {','.join(terminal_ids)} terminal"]
    return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def _build_label(lifecycle: Lifecycle, name: str, source: str | None = None) -> str:
    """Returns the edge's name, with its timers and conditions in state `source`."""
    edge = lifecycle.edges[name]
    notes = ["stays"] if edge.is_stationary(source) else []
    if stages := [stage for stage in (NO_COURIER, *DELIVERY_STAGES) if stage in edge.delivery]:
        notes.append(f"if delivery {' or '.join(stages)}")
    if source and (timeout := lifecycle.states[source].timeout) and timeout.edge == name:
        notes.append(f"after {_format_duration(timeout.seconds)}")
    for stage, timeout in lifecycle.delivery_timeouts.items():
        if timeout.edge == name:
            notes.append(f"after {_format_duration(timeout.seconds)} {stage}")
    if name == lifecycle.deadline:
        notes.append("at deadline")
    if ACTIVATE in edge.effects:
        notes.append("at activate_at")
    if edge.when:
        notes.append(f"when {_format_guard(edge.when)}")
    return f"{name} ({', '.join(notes)})" if notes else name


def _format_guard(source: str) -> str:
    text = " ".join(source.split())
    if len(text) > _MAX_GUARD_CHARACTERS:
        text = f"{text[:_MAX_GUARD_CHARACTERS]}..."
    return _UNSAFE_CHARACTER.sub(lambda match: f"#{ord(match[0])};", text)


def _format_duration(seconds: int) -> str:
    for unit, unit_seconds in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds % unit_seconds == 0:
            return f"{seconds // unit_seconds} {unit}"
    return f"{seconds} s"
