"""The timers and settlement policies, which send an edge's decision when its timer is due."""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import batched, chain

from ...projector.queries.policy_view import (
    ENTERED_AT_COLUMN,
    OrderTimer,
    PolicyView,
    Scope,
    get_timers,
)
from ...projector.rules.model import NEVER
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.lifecycle.model import Lifecycle
from ...schemas.messages.decision import Decision
from ...schemas.times import EARLIEST, LATEST
from .history import OrderHistory, read_histories
from .policy import MAX_ORDERS, Policy, create_policy_decision, get_retry_time


class _TimerPolicy(Policy):
    uses_due_time = False
    """Whether a decision's `at` is set to its due time."""

    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._timers: list[OrderTimer] = []
        self._timers_by_version: dict[int, dict[OrderTimer, None]] = {}

    @abstractmethod
    def _iterate_timers(self, lifecycle: Lifecycle) -> Iterator[OrderTimer]: ...

    def get_timers(self, catalog: Catalog) -> list[OrderTimer]:
        """Returns the distinct timers of all lifecycle versions. The last result is cached."""
        if catalog is not self._catalog:
            self._timers_by_version = {
                id(version): dict.fromkeys(self._iterate_timers(version))
                for version in catalog.versions
            }
            self._timers = list(dict.fromkeys(chain(*self._timers_by_version.values())))
            self._catalog = catalog
        return self._timers

    def decide(self, view: PolicyView, scope: Scope, catalog: Catalog) -> list[Decision]:
        decisions: dict[int, Decision] = {}
        self.next_retry_time = NEVER
        rows = view.read_due_orders(scope, self.get_timers(catalog))
        for chunk in batched(rows, MAX_ORDERS, strict=False):
            histories = read_histories(view, {key for _, key, _ in chunk}, catalog)
            for due_time, key, timer in chunk:
                history = histories[key]
                # A timer of a replaced lifecycle version fires only for orders on that version.
                lifecycle = catalog.get_order_lifecycle(history.order)
                is_applicable = timer in self._timers_by_version[id(lifecycle)]
                if not is_applicable or key in decisions:
                    continue
                if (retry_time := get_retry_time(history, timer.edge)) > scope.now:
                    self.next_retry_time = min(self.next_retry_time, retry_time)
                else:
                    decisions[key] = self._create_decision(history, timer, due_time)
            if decisions:
                break
        return list(decisions.values())

    def _create_decision(self, history: OrderHistory, timer: OrderTimer, due_time: int) -> Decision:
        at, courier_id = due_time if self.uses_due_time else None, None
        if timer.stage:
            # ALLOCATE keeps the order's version, so only `courier_id` protects a newer offer.
            traceparent, courier_id = history.progress_traceparent, history.order.courier_id
        elif timer.column == ENTERED_AT_COLUMN:
            traceparent = history.state_traceparent
        else:
            traceparent = history.root_traceparent
        edge = timer.edge
        return create_policy_decision(history, edge, traceparent, at=at, courier_id=courier_id)


class Timers(_TimerPolicy):
    """Fires activations, deadlines and timeouts, with `at` set to the due time."""

    name = "timers"
    sweep_seconds = 0.2
    uses_due_time = True

    def get_trigger_actions(self, catalog: Catalog) -> set[str]:
        return {timer.edge for timer in self.get_timers(catalog)}

    def _iterate_timers(self, lifecycle: Lifecycle) -> Iterator[OrderTimer]:
        return get_timers(lifecycle)


class Settle(_TimerPolicy):
    name = "settle"
    sweep_seconds = 1

    def get_trigger_actions(self, catalog: Catalog) -> set[str]:
        edges = chain.from_iterable(lifecycle.edges.items() for lifecycle in catalog.versions)
        return {name for name, edge in edges if {"capture", "settle"}.intersection(edge.effects)}

    def _iterate_timers(self, lifecycle: Lifecycle) -> Iterator[OrderTimer]:
        for name in lifecycle.states:
            if edge := lifecycle.find_settling_edge(name):
                # This delay makes the timer due immediately, regardless of the order's timestamps.
                yield OrderTimer(lifecycle.name, name, ENTERED_AT_COLUMN, EARLIEST - LATEST, edge)
