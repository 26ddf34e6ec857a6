"""Checks the keys of each state and edge, independently of the paths through the lifecycle."""

from collections.abc import Iterator

from ...errors import InputError
from ...messages.validation import MAX_ATTRIBUTES, MAX_ID_CHARACTERS, truncate_text
from ..catalog import (
    BUILT_IN_ACTIONS,
    LEDGER_ACTIONS,
    Catalog,
    build_action_schema,
    get_shipped_catalog,
)
from ..effects import EFFECTS
from ..expressions import check_expression
from ..model import Edge, Lifecycle, State
from ..parser import Problem


def find_action_conflicts(lifecycle: Lifecycle, catalog: Catalog | None) -> Iterator[Problem]:
    """Yields a problem for each edge that redefines a built-in or existing action.

    An action's required fields never change, so that clients can validate while Kafka is down.
    """
    active_schemas = catalog.action_schemas_by_name if catalog else {}
    action_schemas = get_shipped_catalog().action_schemas_by_name | active_schemas
    # A file of release 0.1 can have an edge with the name of a later built-in action.
    unchecked_names = catalog.ledger_actions if catalog else LEDGER_ACTIONS
    for name, edge in lifecycle.edges.items():
        schema = None if name in unchecked_names else action_schemas.get(name)
        if name in BUILT_IN_ACTIONS:
            cause = f"edge name {name} is reserved for a built-in operation"
        elif name in LEDGER_ACTIONS and (edge.to is None or edge.stay_in or edge.actors):
            cause = f"edge {name} has a built-in action's name, so it cannot be stationary"
            cause += " or have `actors`"
        elif schema and not schema.merge(build_action_schema(name, edge)):
            cause = f"edge {name} has different fields from the existing action"
        else:
            continue
        yield Problem(("edges", name), f"{cause}; rename the edge")


def find_declaration_problems(lifecycle: Lifecycle) -> Iterator[Problem]:
    if not lifecycle.get_outgoing_edges(None):
        yield Problem(("edges",), "no edge creates an order; omit `from` on at least one edge")
    for name, edge in lifecycle.edges.items():
        yield from _find_effect_problems(name, edge)
        yield from _find_source_problems(lifecycle, name, edge)
        yield from _find_actor_problems(name, edge)
        yield from _find_guard_problems(name, edge)
    for name, state in lifecycle.states.items():
        yield from _find_state_problems(name, state)


def _find_effect_problems(name: str, edge: Edge) -> Iterator[Problem]:
    keys = "edges", name, "effects"
    for effect in sorted(set(edge.effects)):
        if edge.sources and EFFECTS[effect].is_root_only:
            message = f"effect {effect} is invalid on non-root edge {name}; move it to a root edge"
            yield Problem(keys, message, effect)
        elif not edge.sources and not EFFECTS[effect].on_root:
            hint = "add `from`, or remove the effect"
            yield Problem(keys, f"effect {effect} requires `from` on edge {name}; {hint}", effect)
        if edge.effects.count(effect) > 1:
            yield Problem(keys, f"edge {name} has duplicate effect {effect}; list it once", effect)


def _find_source_problems(lifecycle: Lifecycle, name: str, edge: Edge) -> Iterator[Problem]:
    if not edge.sources:
        for key in "actors", "delivery", "stay_in":
            if getattr(edge, key):
                message = f"root edge {name} cannot set `{key}`; remove the key, or add `from`"
                yield Problem(("edges", name, key), message)
    for source in sorted(edge.sources):
        if lifecycle.states[source].terminal:
            message = f"edge {name} has terminal state {source} in `from`; remove the state"
            yield Problem(("edges", name, "from"), message, source)
    if edge.stay_in and edge.to is None:
        message = f"edge {name} has no `to`, so it never changes the state; remove `stay_in`"
        yield Problem(("edges", name, "stay_in"), f"{message}, or add `to`")
    for key, states in ("stay_in", edge.stay_in), ("actors_from", edge.actors_from):
        for state in sorted(states - edge.sources) if edge.sources else ():
            cause = f"edge {name} has state {state} in `{key}` but not in `from`"
            message = f"{cause}; add it to `from`, or remove it from `{key}`"
            yield Problem(("edges", name, key), message, state)


def _find_actor_problems(name: str, edge: Edge) -> Iterator[Problem]:
    for key in "actors_from", "actor_attributes":
        if getattr(edge, key) and not edge.actors:
            message = f"edge {name} sets `{key}` without `actors`; add `actors`, or remove the key"
            yield Problem(("edges", name, key), message)
    keys = "edges", name, "actor_attributes"
    if (count := len(edge.actor_attributes)) > MAX_ATTRIBUTES:
        message = f"edge {name} has {count} `actor_attributes`; list at most {MAX_ATTRIBUTES}"
        yield Problem(keys, message)
    for attribute in sorted(edge.actor_attributes):
        if not 1 <= len(attribute) <= MAX_ID_CHARACTERS or "\0" in attribute:
            cause = f"edge {name} has the invalid attribute key {truncate_text(attribute)!r}"
            hint = f"use 1 to {MAX_ID_CHARACTERS} characters other than NUL"
            yield Problem(keys, f"{cause}; {hint}", attribute)


def _find_guard_problems(name: str, edge: Edge) -> Iterator[Problem]:
    if edge.when is not None:
        try:
            check_expression(edge.when)
        except InputError as error:
            yield Problem(("edges", name, "when"), f"`when` of edge {name} {error}")
    elif edge.message is not None:
        message = f"edge {name} sets `message` without `when`; add `when`, or use `description`"
        yield Problem(("edges", name, "message"), message)


def _find_state_problems(name: str, state: State) -> Iterator[Problem]:
    for key, is_set in (
        ("allocate", state.allocate),
        ("overdue_seconds", state.overdue_seconds is not None),
    ):
        if state.terminal and is_set:
            message = f"terminal state {name} cannot set `{key}`; remove the key"
            yield Problem(("states", name, key), message)
    if state.ready and not state.allocate:
        message = f"state {name} sets `ready` without `allocate`; add `allocate`, or remove `ready`"
        yield Problem(("states", name, "ready"), message)
