"""Derives from the lifecycles which open orders the policies and the overdue report must find."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Literal, NamedTuple

from . import effects
from .model import Lifecycle

DISPATCH_QUEUE = "dispatch"
"""The queue of the orders that need a courier. Every other queue is named for a delivery stage."""

type PollingKey = tuple[str, str, str | None, bool]
"""An order's lifecycle name, state and delivery stage, and whether the order has a deadline."""


class Polling(NamedTuple):
    is_state_polled: bool = False
    """Whether the state has a timer, a settling edge or `overdue_seconds`."""
    queue: str | None = None
    time_column: Literal["ready_at", "stage_entered_at"] | None = None
    """The order's column that gives its time in `queue`. If None, the order is due immediately."""


def build_polling_table(versions: Iterable[Lifecycle]) -> dict[PollingKey, Polling]:
    """Returns the keys that any of `versions` polls. If queues differ, the later version wins."""
    table: dict[PollingKey, Polling] = {}
    for lifecycle in versions:
        for key, polling in _iterate_pollings(lifecycle):
            earlier = table.get(key, Polling())
            is_state_polled = polling.is_state_polled or earlier.is_state_polled
            if is_state_polled or polling.queue:
                queued = polling if polling.queue else earlier
                table[key] = queued._replace(is_state_polled=is_state_polled)
    return table


def _iterate_pollings(lifecycle: Lifecycle) -> Iterator[tuple[PollingKey, Polling]]:
    deadline_edge = lifecycle.edges.get(lifecycle.deadline or "")
    for name, state in lifecycle.states.items():
        is_always_polled = bool(
            state.timeout
            or state.overdue_seconds
            or lifecycle.find_edge_with_effect(effects.ACTIVATE, name)
            or lifecycle.find_settling_edge(name)
        )
        misses_deadline = deadline_edge is not None and name in deadline_edge.sources
        queues = _find_queues(lifecycle, name)
        for stage, has_deadline in product((None, *effects.DELIVERY_STAGES), (False, True)):
            is_state_polled = is_always_polled or (has_deadline and misses_deadline)
            polling = queues.get(stage, Polling())._replace(is_state_polled=is_state_polled)
            yield (lifecycle.name, name, stage, has_deadline), polling


def _find_queues(lifecycle: Lifecycle, state: str) -> dict[str | None, Polling]:
    """Returns the queue of each delivery stage at which a policy acts on an order in `state`."""
    queues: dict[str | None, Polling] = {
        stage: Polling(queue=stage, time_column="stage_entered_at")
        for stage, timeout in lifecycle.delivery_timeouts.items()
        if state in lifecycle.edges[timeout.edge].sources
    }
    if edge := lifecycle.find_assigning_edge(state):
        is_ready = lifecycle.states[state].ready
        queues[None] = Polling(queue=DISPATCH_QUEUE, time_column=None if is_ready else "ready_at")
        if not lifecycle.is_offer_edge(edge):
            queues["proposed"] = Polling(queue=DISPATCH_QUEUE)
    return queues
