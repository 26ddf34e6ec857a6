"""Determines when a policy needs a round, so that the engine's clock jumps between due times."""

from bisect import bisect_right
from collections import defaultdict

from ...projector.queries.policy_view import Scope
from ...projector.rules.model import NEVER, Fact
from ...schemas.messages.decision import Decision
from ..policies.policy import Policy
from .policy_view import MemoryView, get_index_name
from .store import IndexName, Store

_MAX_ORDER_KEY = 2**63
_FAST_POLLING_MICROS = 300 * 10**6
"""The time after a change during which a `choose` or `cost` function is polled at every sweep."""
_POLLING_INTERVAL_DIVISOR = 10
"""Later intervals are the time since the change divided by this: about 120 rounds for a year."""


class PolicyScheduler:
    """Runs one policy's rounds. The policy alone determines which decisions a round sends."""

    def __init__(self, policy: Policy, store: Store) -> None:
        self._policy, self._store, self._view = policy, store, MemoryView(store)
        self._trigger_actions = policy.get_trigger_actions(store.catalog)
        self._delays = defaultdict[IndexName, set[int]](set)
        for timer in policy.get_timers(store.catalog):
            self._delays[get_index_name(timer)].add(timer.delay)
        self._has_backlog = False
        """Whether orders were due at the last round, which may have left some of them due."""
        self._last_change_time = 0
        """The time of the latest outcome, due time or end of a backoff."""
        self._next_due_time = NEVER
        self.next_round_time = NEVER
        """No order needs a round earlier. The order that set this time may have changed."""

    def record_batch(self, outcomes: list[Fact], now: int) -> None:
        """Schedules the rounds that the store's last batch requires."""
        self._last_change_time = now
        for name, (time, _) in self._store.new_index_entries:
            for delay in self._delays.get(name, ()):
                self._next_due_time = min(self._next_due_time, time + delay)
                self._schedule_round(time + delay)
        if self._has_backlog:
            is_triggered = any(fact.action in self._trigger_actions for fact in outcomes)
            self.schedule_sweep(now, now if is_triggered else NEVER)

    def schedule_sweep(self, now: int, latest_time: int) -> None:
        """Schedules the periodic round, which finds the changes that no trigger reports.

        An example is a courier's position, which only the user's `choose` or `cost` function reads.
        """
        if self._has_backlog:
            self._schedule_round(min(now + round(self._policy.sweep_seconds * 1e6), latest_time))

    def run_round(self, now: int) -> list[Decision]:
        """Returns the policy's decisions. If the policy raises, the round stays scheduled."""
        if self._next_due_time <= now:
            self._last_change_time = now
        self._has_backlog, next_round_time = self._scan_indexes(now)
        decisions = []
        if self._has_backlog:
            decisions = self._policy.decide(self._view, Scope({0: now}, None), self._store.catalog)
            next_round_time = min(next_round_time, self._policy.next_retry_time)
        self._next_due_time = next_round_time
        if self._has_backlog and self._policy.needs_polling:
            next_round_time = min(next_round_time, now + self._get_polling_interval(now))
        # A round handles a limited number of orders, so repeat until a round has no decision.
        self.next_round_time = now if decisions else next_round_time
        return decisions

    def _get_polling_interval(self, now: int) -> int:
        if (idle_micros := now - self._last_change_time) < _FAST_POLLING_MICROS:
            return round(self._policy.sweep_seconds * 1e6)
        return idle_micros // _POLLING_INTERVAL_DIVISOR

    def _scan_indexes(self, now: int) -> tuple[bool, int]:
        """Returns whether an order is due at `now`, and the earliest due time after `now`."""
        has_due_orders, next_due_time = False, NEVER
        for name, delays in self._delays.items():
            if index := self._store.indexes.get(name):
                for delay in delays:
                    due_count = bisect_right(index, (now - delay, _MAX_ORDER_KEY))
                    has_due_orders = has_due_orders or due_count > 0
                    if due_count < len(index):
                        next_due_time = min(next_due_time, index[due_count][0] + delay)
        return has_due_orders, next_due_time

    def _schedule_round(self, time: int) -> None:
        self.next_round_time = min(self.next_round_time, time)
