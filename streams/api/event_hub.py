"""Distributes applied outcomes to the open event streams, from the feed or from an older offset."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from threading import local

from msgspec import Struct

from ...schemas.messages.terms import COURIER
from ...schemas.outcome import APPLIED, Outcome, decode_outcome
from ..consumer.handlers import is_selected
from ..kafka.cluster import Cluster
from ..kafka.reader import PositionLost, get_append_time, scan_partition
from ..settings import Settings
from .callers import Caller
from .event_cursor import Cursor, verify_cursor
from .feed import FeedPosition, FeedRecord, OutcomeFeed, get_position_after, iterate_new_records
from .thread_pool import ThreadPool
from .visibility import can_see_event

MAX_BUFFER_BYTES = 1024 * 1024
"""The size of the outcomes that one stream buffers, and that one catch-up read returns."""
_MAX_CATCH_UP_RECORDS = 100_000
_CATCH_UP_THREADS = 4

type Event = tuple[Outcome, FeedPosition]
"""An outcome, and the position after it."""


class EventFilter(Struct, frozen=True):
    caller: Caller
    lane: str | None
    order_id: str | None
    merchant_id: str | None
    courier_id: str | None

    @property
    def lane_key(self) -> bytes | None:
        """The Kafka key of every matching outcome, or None if any lane can match."""
        return None if self.lane is None else self.lane.encode()

    @property
    def required_id(self) -> str | None:
        """An id that every matching outcome contains, or None."""
        return self.caller.party_id or self.order_id or self.merchant_id or self.courier_id

    def matches(self, outcome: Outcome) -> bool:
        return (
            is_selected(outcome, (APPLIED,))
            and self.lane in (None, outcome.lane)
            and self.order_id in (None, outcome.order_id)
            and self.merchant_id in (None, outcome.merchant_id)
            and self.courier_id in (None, outcome.courier_id, *_iterate_couriers(outcome))
            and can_see_event(self.caller, outcome)
        )


class Subscription:
    """Buffers one stream's live events. If `must_catch_up`, the stream must read from Kafka."""

    def __init__(self, event_filter: EventFilter, close_stream: Callable[[], object]) -> None:
        self.filter, self.close_stream = event_filter, close_stream
        self.changed = asyncio.Event()
        self.must_catch_up = False
        self._events: list[Event] = []
        self._byte_count = 0

    def add_event(self, event: Event, byte_count: int) -> None:
        self._byte_count += byte_count
        if self.must_catch_up or self._byte_count > MAX_BUFFER_BYTES:
            self.discard_events()
        else:
            self._events.append(event)
            self.changed.set()

    def discard_events(self) -> None:
        self.must_catch_up, self._events = True, []
        self.changed.set()

    def take_events(self) -> list[Event]:
        """Empties the buffer, and clears `must_catch_up`."""
        events, self._events, self._byte_count, self.must_catch_up = self._events, [], 0, False
        self.changed.clear()
        return events


class EventHub:
    def __init__(self, feed: OutcomeFeed, settings: Settings) -> None:
        self.feed, self._settings = feed, settings
        self._subscriptions: dict[str | None, set[Subscription]] = {}
        """The subscriptions by `required_id`, so that an outcome is compared with few of them."""
        self._lane_keys = Counter[bytes | None]()
        self._catch_up_pool = ThreadPool("orderlane-catch-up", _CATCH_UP_THREADS)
        self._thread_state = local()
        feed.on_records.append(self._distribute_records)
        feed.on_gap.append(self._discard_buffers)
        feed.on_reset.append(self._close_streams)

    @contextmanager
    def subscribe(
        self, event_filter: EventFilter, close_stream: Callable[[], object]
    ) -> Iterator[Subscription]:
        """`close_stream` is called when the feed's positions are reset, or the server stops."""
        subscription, key = Subscription(event_filter, close_stream), event_filter.required_id
        self._subscriptions.setdefault(key, set()).add(subscription)
        self._lane_keys[event_filter.lane_key] += 1
        try:
            yield subscription
        finally:
            self._subscriptions[key].remove(subscription)
            if not self._subscriptions[key]:
                del self._subscriptions[key]
            self._lane_keys[event_filter.lane_key] -= 1
            if not self._lane_keys[event_filter.lane_key]:
                del self._lane_keys[event_filter.lane_key]

    def close(self) -> None:
        self._close_streams()
        self._catch_up_pool.close()

    async def verify_cursor(self, cursor: Cursor) -> None:
        """Raises a 410 `Problem` unless a stream can continue from `cursor`."""
        await self._catch_up_pool.run_job(lambda: verify_cursor(self._get_cluster(), cursor))

    async def read_past_events(
        self, event_filter: EventFilter, partition: int, start: FeedPosition, end_offset: int
    ) -> tuple[list[Event], FeedPosition | None]:
        """Returns a bounded number of events from `start` on, and the position to continue from.

        The position is None if the log has lost the outcomes that follow those events.
        """
        job = partial(self._scan_events, event_filter, partition, start, end_offset)
        return await self._catch_up_pool.run_job(job)

    def _get_cluster(self) -> Cluster:
        # After a timeout, a `Cluster` replaces its client, which other threads must not be using.
        if not hasattr(self._thread_state, "cluster"):
            self._thread_state.cluster = Cluster(self._settings)
        cluster: Cluster = self._thread_state.cluster
        return cluster

    def _scan_events(
        self, event_filter: EventFilter, partition: int, start: FeedPosition, end_offset: int
    ) -> tuple[list[Event], FeedPosition | None]:
        settings, lane_key = self._settings, event_filter.lane_key
        required_bytes = (event_filter.required_id or "").encode()
        end_offset = min(end_offset, start.offset + _MAX_CATCH_UP_RECORDS)
        chunks = scan_partition(
            settings, settings.outcomes_topic, partition, start.offset, end_offset
        )
        events, sequence, byte_count, append_time = list[Event](), start.sequence, 0, 0
        try:
            for messages in chunks:
                for head, message in iterate_new_records(messages, sequence):
                    if head.sequence > sequence + 1:
                        return events, None
                    sequence, value = head.sequence, message.value()
                    if lane_key in (None, message.key()) and required_bytes in value:
                        outcome = decode_outcome(value, settings.namespace)
                        if event_filter.matches(outcome):
                            events.append((outcome, get_position_after(message, sequence)))
                            if (byte_count := byte_count + len(value)) > MAX_BUFFER_BYTES:
                                return events, events[-1][1]
                if messages[-1].offset() == end_offset - 1:
                    append_time = get_append_time(messages[-1])
        except PositionLost:
            return events, None
        finally:
            chunks.close()
        return events, FeedPosition(end_offset, sequence, append_time)

    def _distribute_records(self, _: int, records: list[FeedRecord]) -> None:
        for head, message in records if self._lane_keys else ():
            if None in self._lane_keys or message.key() in self._lane_keys:
                outcome = decode_outcome(message.value(), self._settings.namespace)
                event = outcome, get_position_after(message, head.sequence)
                ids = {None, outcome.order_id, *(entry.party for entry in outcome.postings or ())}
                for key in ids | {outcome.merchant_id, outcome.courier_id, outcome.customer_id}:
                    for subscription in self._subscriptions.get(key, ()):
                        if subscription.filter.matches(outcome):
                            subscription.add_event(event, len(message))

    def _discard_buffers(self) -> None:
        """Makes every stream catch up, and so find out whether a gap lies after its cursor."""
        for subscription in chain.from_iterable(self._subscriptions.values()):
            subscription.discard_events()

    def _close_streams(self) -> None:
        for subscription in chain.from_iterable(self._subscriptions.values()):
            subscription.close_stream()


def _iterate_couriers(outcome: Outcome) -> Iterator[str | None]:
    """Yields the couriers that `outcome` pays or charges, who need not be the order's courier."""
    return (entry.party for entry in outcome.postings or () if entry.account == COURIER)
