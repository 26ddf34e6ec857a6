"""In-memory storage for the rules, in place of the loader, the writer and PostgreSQL."""

from bisect import bisect_left, insort
from collections import defaultdict
from heapq import heappop

from ...projector.rules.batch import BalanceKey, Batch, PartitionWork
from ...projector.rules.engine import decide_batch
from ...projector.rules.model import (
    Fact,
    Lane,
    Order,
    PartitionState,
    Payout,
    Pending,
    PolledState,
    Resource,
)
from ...projector.rules.polled_state import get_polled_state
from ...schemas.lifecycle.catalog import Catalog, get_cached_catalog
from ...schemas.messages.control import Configuration
from ...schemas.messages.decision import Decision
from ...schemas.messages.entries import Entry, Operation
from ...schemas.messages.terms import COURIER, MERCHANT

type IndexName = tuple[str, str, str]
"""A lifecycle, a state or queue, and a time column of `open_order_rows`."""
type IndexEntry = tuple[int, int]
"""The value of the time column, and the order key."""


class Store:
    """Holds one partition with every lane. Nothing is evicted, so the rules miss no state."""

    def __init__(self, configuration: Configuration) -> None:
        self.partition = PartitionState(
            kafka_partition=0,
            next_offset=0,
            last_sequence=0,
            generation=0,
            configuration=configuration,
            rules_offsets=(0,) * (configuration.rules_version - 1),
        )
        self.facts: list[Fact] = []
        self.facts_by_key: dict[bytes, Fact] = {}
        self.facts_by_order = defaultdict[int, list[Fact]](list)
        """Each order's facts in sequence order, including the rejections, by order key."""
        self.orders_by_key: dict[int, Order] = {}
        self.indexes = defaultdict[IndexName, list[IndexEntry]](list)
        """The polled orders in ascending order, as in the indexes of `open_order_rows`."""
        self.new_index_entries: list[tuple[IndexName, IndexEntry]] = []
        """The entries that the last batch added to `indexes`."""
        self.pending: dict[bytes, Pending] = {}
        self.balances: dict[BalanceKey, list[int]] = {}
        """The amount and the entry count of each balance."""
        self._events: dict[tuple[int, int], Fact] = {}
        self._wait_deadlines: list[tuple[int, int, bytes]] = []
        self._allocated_couriers: set[tuple[int, str]] = set()
        self._payouts: dict[tuple[Lane, str | None], Payout] = {}
        self._batch_count = 0

    @property
    def catalog(self) -> Catalog:
        return get_cached_catalog(self.partition.configuration.lifecycles)

    def decide(self, entries: list[Entry], clock: int | None = None) -> Batch[PartitionState]:
        """Runs the rules on `entries`, and then expires the waits that end before `clock`.

        After `RuleExecutionError`, the stored state may be partially updated.
        """
        work = PartitionWork(partition=self.partition, entries=entries, clock=clock)
        batch = Batch(work, {})
        batch.facts_by_key, batch.events = self.facts_by_key, self._events
        batch.pending, batch.wait_deadlines = self.pending, self._wait_deadlines
        batch.allocated_couriers, batch.payouts = self._allocated_couriers, self._payouts
        batch.balance_changes = self.balances
        for entry in entries:
            if type(entry) is Operation and (entry.decision.details or entry.decision.courier_id):
                self._create_resources(entry.decision)
        decide_batch(batch)
        self._store_batch(batch)
        return batch

    def get_next_wait_expiry(self) -> int | None:
        """Returns the earliest `clock` at which a wait expires, or None if no operation waits."""
        deadlines = self._wait_deadlines
        while deadlines and deadlines[0][2] not in self.pending:
            heappop(deadlines)
        return deadlines[0][0] + 1 if deadlines else None

    def _create_resources(self, decision: Decision) -> None:
        """Creates the merchant and the courier that `decision` names, as the loader does."""
        lane = self.partition.get_or_create_lane(decision)
        merchant_id = decision.details and decision.details.merchant_id
        if merchant_id and merchant_id not in lane.merchants:
            lane.merchants[merchant_id] = Resource(MERCHANT, lane.tenant, lane.name, merchant_id)
        if (courier_id := decision.courier_id) and courier_id not in lane.couriers:
            lane.couriers[courier_id] = Resource(COURIER, lane.tenant, lane.name, courier_id)

    def _store_batch(self, batch: Batch[PartitionState]) -> None:
        partition = self.partition
        partition.next_offset, partition.last_sequence = batch.next_offset, batch.sequence
        partition.configuration, partition.rules_offsets = batch.configuration, batch.rules_offsets
        partition.last_posted_at, partition.last_record_time = batch.last_posted_at, batch.log_time
        self._batch_count += 1
        for resource in batch.resources:
            resource.xmin = self._batch_count
        self.facts += batch.facts
        for fact in batch.facts:
            if fact.order_key:
                self.facts_by_order[fact.order_key].append(fact)
                if fact.event_version:
                    self._events[fact.order_key, fact.event_version] = fact
        self.new_index_entries.clear()
        for order in batch.orders:
            self.orders_by_key[order.order_key] = order
            polled_state = get_polled_state(order, batch.catalog) if order.active else None
            if polled_state != order.polled_state:
                self._reindex_order(order, polled_state)

    def _reindex_order(self, order: Order, polled_state: PolledState | None) -> None:
        for name, entry in list_index_entries(order):
            index = self.indexes[name]
            del index[bisect_left(index, entry)]
        order.polled_state = polled_state
        for name, entry in list_index_entries(order):
            insort(self.indexes[name], entry)
            self.new_index_entries.append((name, entry))


def list_index_entries(order: Order) -> list[tuple[IndexName, IndexEntry]]:
    """Returns the entries that `order.polled_state` has in `Store.indexes`."""
    if order.polled_state is None:
        return []
    state, entered_at, queue, queue_time = order.polled_state
    columns = (
        (state, "entered_at", entered_at),
        (state, "deadline", order.deadline),
        (state, "activate_at", order.activate_at),
        (queue, "queue_time", queue_time),
    )
    return [
        ((order.lifecycle, name, column), (time, order.order_key))
        for name, column, time in columns
        if name is not None and time is not None
    ]
