"""Derives from an order's facts everything that the policies need to know about its past."""

import re
from collections.abc import Collection
from functools import lru_cache

from msgspec import Struct

from ...projector.queries.policy_view import OrderRow, PolicyView
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.lifecycle.effects import RELEASE_COURIER
from ...schemas.messages.decision import ALLOCATE, POLICY_PREFIX
from ...schemas.outcome import APPLIED

# W3C Trace Context: version ff, and a trace id or parent id of all zeros, are invalid.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)


class OrderHistory(Struct):
    """An order, and a summary of its facts.

    If a decision had no `traceparent`, that of the latest earlier applied decision replaces it.
    """

    order: OrderRow
    attempted_actions: list[str] = []
    """The actions that policies have sent at the current version, with one entry per attempt."""
    last_attempt_time: int = 0
    release_times: dict[str, int] = {}
    """The log time at which each earlier courier last declined, let lapse or dropped the order."""
    release_counts: dict[str, int] = {}
    """The number of times that each earlier courier has released the order."""
    waiting_since: int = 0
    """The time of the order's first event in a state that dispatch serves."""
    root_traceparent: str | None = None
    state_traceparent: str | None = None
    """The `traceparent` of the edge that entered the current state."""
    progress_traceparent: str | None = None
    """The `traceparent` of the latest edge or ALLOCATE."""


def read_histories(
    view: PolicyView, keys: Collection[int], catalog: Catalog
) -> dict[int, OrderHistory]:
    return {order.order_key: summarize_history(order, catalog) for order in view.read_orders(keys)}


def summarize_history(order: OrderRow, catalog: Catalog) -> OrderHistory:
    history = OrderHistory(order)
    edges = catalog.get_order_lifecycle(order).edges
    dispatch_states, releasing_actions = _get_dispatch_names(catalog, order.lifecycle)
    attempt_prefix = get_operation_id_prefix(order)
    traceparent = None
    dispatch_times = []
    for fact in order.facts:
        if fact.operation_id.startswith(attempt_prefix):
            history.attempted_actions.append(fact.action)
            history.last_attempt_time = max(history.last_attempt_time, fact.recorded_at)
        if fact.status != APPLIED:
            continue
        if fact.traceparent and _TRACEPARENT.fullmatch(fact.traceparent):
            traceparent = fact.traceparent
        if fact.action in catalog.built_in_actions:
            if fact.action == ALLOCATE:
                history.progress_traceparent = traceparent
            continue
        history.progress_traceparent = traceparent
        if fact.from_state is None:
            history.root_traceparent = traceparent
        edge = edges.get(fact.action)
        if fact.from_state != fact.state or (edge and not edge.is_stationary(fact.from_state)):
            history.state_traceparent = traceparent
        if fact.state in dispatch_states:
            dispatch_times.append(fact.at)
        if fact.courier_id is not None and fact.action in releasing_actions:
            history.release_times[fact.courier_id] = fact.recorded_at
            release_count = history.release_counts.get(fact.courier_id, 0)
            history.release_counts[fact.courier_id] = release_count + 1
    history.waiting_since = min(dispatch_times, default=0)
    return history


def get_operation_id_prefix(order: OrderRow) -> str:
    """Returns the prefix of the ids of all policy decisions for the order's current version."""
    return f"{POLICY_PREFIX}{order.order_key}:{order.version}:"


@lru_cache(maxsize=256)
def _get_dispatch_names(catalog: Catalog, lifecycle_name: str) -> tuple[set[str], set[str]]:
    """Returns the states that dispatch serves, and the edges that release a courier."""
    states: set[str] = set()
    actions: set[str] = set()
    for version in catalog.versions:
        if version.name == lifecycle_name:
            states.update(filter(version.find_assigning_edge, version.states))
            edges = version.edges.items()
            actions.update(name for name, edge in edges if RELEASE_COURIER in edge.effects)
    return states, actions
