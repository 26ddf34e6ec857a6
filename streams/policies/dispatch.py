"""The dispatch policy, which offers or assigns each waiting order to a free courier."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice

from ...projector.queries.policy_view import (
    QUEUE_TIME_COLUMN,
    FreeCourier,
    LaneName,
    OrderTimer,
    PolicyView,
    QueuedOrder,
    Scope,
)
from ...projector.rules.model import NEVER, SEQUENCE_BITS
from ...schemas.errors import InputError
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.lifecycle.polling import DISPATCH_QUEUE
from ...schemas.messages.decision import ALLOCATE, SET_COURIER, Decision
from .history import OrderHistory, read_histories
from .matching import (
    CallbackErrorHandler,
    Choose,
    Cost,
    Matcher,
    SequentialMatcher,
    get_reoffer_times,
)
from .policy import MAX_ORDERS, Policy, create_policy_decision, get_retry_time
lazy from .cost_matching import CostMatcher

MAX_CANDIDATES = 10_000
"""The maximum number of a lane's free couriers that are passed to `choose` or `cost`."""
DEFAULT_LEAD_SECONDS = 600
MAX_LEAD_SECONDS = 366 * 86_400

_COURIER_RELEASE_EFFECTS = {"deliver", "release_courier", "commit_courier"}


class Dispatch(Policy):
    name = "dispatch"
    sweep_seconds = 1

    def __init__(
        self,
        choose: Choose | None = None,
        cost: Cost | None = None,
        lead_seconds: float = DEFAULT_LEAD_SECONDS,
        *,
        raise_errors: bool = False,
    ) -> None:
        """With `raise_errors`, `decide` raises a failure of `choose` or `cost`."""
        for name, function in ("choose", choose), ("cost", cost):
            if not (function is None or callable(function)):
                raise InputError(f"{name} must be a function, got {function!r:.80}")
        if choose is not None and cost is not None:
            raise InputError("dispatch takes a choose function or a cost function, but not both")
        is_number = isinstance(lead_seconds, int | float) and not isinstance(lead_seconds, bool)
        if not (is_number and 0 <= lead_seconds <= MAX_LEAD_SECONDS):
            expected = f"a number from 0 to {MAX_LEAD_SECONDS}"
            raise InputError(f"lead_seconds must be {expected}, got {lead_seconds!r:.80}")
        self._choose, self._cost = choose, cost
        self.has_callback = choose is not None or cost is not None
        self._lead = round(lead_seconds * 1e6)
        """The time in microseconds before `ready_at` from which an order is dispatched."""
        self._error_handler = CallbackErrorHandler(
            "choose" if cost is None else "cost", raise_errors
        )
        self._waiting_times: dict[int, dict[int, int]] = {}
        """Caches `waiting_since` by partition and order key, so that a backlog is read once."""

    def get_timers(self, catalog: Catalog) -> list[OrderTimer]:
        return [
            OrderTimer(name, DISPATCH_QUEUE, QUEUE_TIME_COLUMN, -self._lead, ALLOCATE)
            for name in catalog.lifecycles
        ]

    def get_trigger_actions(self, catalog: Catalog) -> set[str]:
        return {ALLOCATE, SET_COURIER} | {
            name
            for lifecycle in catalog.versions
            for name, _, target in lifecycle.get_transitions()
            if lifecycle.states[target].allocate
            or _COURIER_RELEASE_EFFECTS.intersection(lifecycle.edges[name].effects)
        }

    def decide(self, view: PolicyView, scope: Scope, catalog: Catalog) -> list[Decision]:
        self.next_retry_time, self.needs_polling = NEVER, False
        if not (waiting_orders := view.read_waiting_orders(scope, self._lead)):
            return []
        current_round = _Round(view, catalog, scope.now)
        entries = list(chain.from_iterable(waiting_orders.values()))
        proposal_keys = sorted(entry.order_key for entry in entries if entry.has_proposal)
        current_round.load_orders(proposal_keys)
        for history in current_round.get_eligible_orders(proposal_keys):
            current_round.add_decisions(history, None)
        queues = {
            lane: queue
            for lane, lane_entries in sorted(waiting_orders.items())
            if (queue := [entry for entry in lane_entries if not entry.has_proposal])
        }
        limits = {lane: self._get_courier_limit(queue) for lane, queue in queues.items()}
        couriers = view.read_free_couriers(limits, include_orders=self.has_callback)
        queues = {lane: queue for lane, queue in queues.items() if lane in couriers}
        self._evict_waiting_times(scope, entries)
        self._load_waiting_times(current_round, chain.from_iterable(queues.values()))
        self._match_lanes(current_round, queues, couriers)
        self.next_retry_time = current_round.next_retry_time
        if self.has_callback and not current_round.decisions:
            self.needs_polling = any(
                current_round.has_candidate(entry.order_key, couriers[lane])
                for lane, queue in queues.items()
                for entry in queue
            )
        return current_round.decisions

    def _get_courier_limit(self, queue: Sequence[QueuedOrder]) -> int:
        if self.has_callback:
            return MAX_CANDIDATES
        # An order skips its earlier couriers, and has at most one per allocation.
        return min(len(queue), MAX_ORDERS) + max(entry.allocation_count for entry in queue)

    def _evict_waiting_times(self, scope: Scope, entries: Iterable[QueuedOrder]) -> None:
        """Evicts the orders of the partitions in `scope` that are not in `entries`."""
        keys = {entry.order_key for entry in entries}
        for partition_id in scope.applied_until:
            times = self._waiting_times.setdefault(partition_id, {})
            for key in times.keys() - keys:
                del times[key]

    def _load_waiting_times(self, current_round: _Round, entries: Iterable[QueuedOrder]) -> None:
        times, keys = self._waiting_times, (entry.order_key for entry in entries)
        new_keys = [key for key in keys if key not in times[key >> SEQUENCE_BITS]]
        current_round.load_orders(new_keys)
        for key in new_keys:
            times[key >> SEQUENCE_BITS][key] = current_round.histories[key].waiting_since

    def _match_lanes(
        self,
        current_round: _Round,
        queues: Mapping[LaneName, list[QueuedOrder]],
        couriers: Mapping[LaneName, list[FreeCourier]],
    ) -> None:
        """Matches one batch per lane in each pass, so that a long queue starves no other lane."""
        lanes = [
            (self._create_matcher(couriers[lane]), iter(self._sort_queue(queue)))
            for lane, queue in queues.items()
        ]
        match_count = 0
        while match_count < MAX_ORDERS:
            batches = [
                (matcher, keys)
                for matcher, queue in lanes
                if (keys := list(islice(queue, matcher.get_batch_size())))
            ]
            if not batches:
                return
            current_round.load_orders(key for _, keys in batches for key in keys)
            for matcher, keys in batches:
                histories = current_round.get_eligible_orders(keys)
                for history, courier_id in matcher.match_orders(histories, current_round.now):
                    current_round.add_decisions(history, courier_id)
                    match_count += 1

    def _sort_queue(self, queue: Sequence[QueuedOrder]) -> list[int]:
        """Returns the order keys, longest wait first. Time spent before the lead does not count."""
        # All orders of a lane are in one partition.
        times = self._waiting_times[queue[0].order_key >> SEQUENCE_BITS]
        priorities = (
            (max(times[entry.order_key], entry.queue_time - self._lead), entry.order_key)
            for entry in queue
        )
        return [key for _, key in sorted(priorities)]

    def _create_matcher(self, couriers: list[FreeCourier]) -> Matcher:
        if self._cost is None:
            return SequentialMatcher(couriers, self._choose, self._error_handler)
        return CostMatcher(couriers, self._cost, self._error_handler)


class _Round:
    """Holds the orders that one round has read, and the decisions that the round has made."""

    def __init__(self, view: PolicyView, catalog: Catalog, now: int) -> None:
        self._view, self._catalog, self.now = view, catalog, now
        self.histories: dict[int, OrderHistory] = {}
        self.decisions: list[Decision] = []
        self.next_retry_time = NEVER

    def load_orders(self, keys: Iterable[int]) -> None:
        new_keys = [key for key in keys if key not in self.histories]
        self.histories |= read_histories(self._view, new_keys, self._catalog)

    def get_eligible_orders(self, keys: Iterable[int]) -> list[OrderHistory]:
        """Returns the loaded orders that dispatch serves, and that are not in backoff."""
        histories = []
        for history in map(self.histories.__getitem__, keys):
            if (action := self._get_last_action(history)) is None:
                continue
            retry_times = [*get_reoffer_times(history, self.now).values()]
            if (retry_time := get_retry_time(history, action)) > self.now:
                retry_times.append(retry_time)
            else:
                histories.append(history)
            self.next_retry_time = min([self.next_retry_time, *retry_times])
        return histories

    def has_candidate(self, key: int, couriers: Iterable[FreeCourier]) -> bool:
        """Returns whether the order is loaded, and one of `couriers` is not in backoff for it."""
        if (history := self.histories.get(key)) is None:
            return False
        reoffer_times = get_reoffer_times(history, self.now)
        return any(courier.courier_id not in reoffer_times for courier in couriers)

    def add_decisions(self, history: OrderHistory, courier_id: str | None) -> None:
        """Adds an ALLOCATE unless `courier_id` is None, and then any assigning edge.

        If a concurrent decision causes the allocation's rejection, the edge is rejected too.
        """
        traceparent = history.progress_traceparent
        if courier_id is not None:
            offer = create_policy_decision(history, ALLOCATE, traceparent, courier_id=courier_id)
            self.decisions.append(offer)
        if (action := self._get_last_action(history)) and action != ALLOCATE:
            self.decisions.append(create_policy_decision(history, action, traceparent))

    def _get_last_action(self, history: OrderHistory) -> str | None:
        lifecycle = self._catalog.get_order_lifecycle(history.order)
        return _get_last_actions(self._catalog).get((id(lifecycle), history.order.state))


@lru_cache(maxsize=16)
def _get_last_actions(catalog: Catalog) -> dict[tuple[int, str], str]:
    """Maps (id of a lifecycle version, state) to its assigning edge, or to ALLOCATE for offers."""
    return {
        (id(lifecycle), state): ALLOCATE if lifecycle.is_offer_edge(edge) else edge
        for lifecycle in catalog.versions
        for state in lifecycle.states
        if (edge := lifecycle.find_assigning_edge(state))
    }
