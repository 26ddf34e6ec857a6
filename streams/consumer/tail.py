"""Implements `tail`, which streams outcomes for inspection. Use `subscribe` for side effects."""

import time
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from threading import Event

from ...schemas.errors import OrderlaneError
from ...schemas.outcome import STATUSES, Outcome, Status
from ..kafka.cluster import Cluster
from ..kafka.continuity import ContinuousReader, RecordId
from ..kafka.deduplication import decode_messages, filter_first_appearances
from ..kafka.reader import Message
from ..kafka.topics import require_topics
from ..settings import Settings
from . import start_offsets
from .handlers import validate_statuses
from .start_offsets import Start

TOPIC_CHECK_SECONDS = 5


def tail(
    *,
    tenant: str | None = None,
    lane: str | None = None,
    order_id: str | None = None,
    statuses: Collection[Status] = STATUSES,
    start: Start = "latest",
    follow: bool = True,
    stop: Event | None = None,
    settings: Settings | None = None,
) -> Generator[Outcome]:
    """Yields each partition's outcomes once, in sequence order.

    With `follow=False`, iteration stops at the end offsets as of this call.
    """
    batches = tail_batches(tenant, lane, order_id, statuses, start, follow, stop, settings)

    def read_outcomes() -> Generator[Outcome]:
        with closing(batches):
            for outcomes in batches:
                yield from outcomes

    return read_outcomes()


def tail_batches(
    tenant: str | None,
    lane: str | None,
    order_id: str | None,
    statuses: Collection[Status],
    start: Start,
    follow: bool,
    stop: Event | None,
    settings: Settings | None,
) -> Generator[Iterator[Outcome]]:
    """Yields iterators that do no I/O. Exhaust each iterator before requesting the next one."""
    start_offsets.check_start(start)
    selected_statuses = validate_statuses(statuses)
    cluster = Cluster(settings or Settings())
    topic, namespace = cluster.settings.outcomes_topic, cluster.settings.namespace
    # Resolve offsets before the first `next`, so no outcome published after this call is missed.
    offsets = start_offsets.resolve_start_offsets(cluster, start)
    end_offsets = None if follow else cluster.get_end_offsets(topic, offsets)
    last_records = start_offsets.read_previous_records(cluster, offsets) if follow else {}
    lane_key = lane and lane.encode(errors="replace")
    # A value that lacks `order_id_bytes` belongs to another order, and need not be decoded.
    order_id_bytes = (order_id or "").encode(errors="replace")

    last_sequences: dict[int, int] = {}

    def select_outcomes(partition: int, messages: list[Message]) -> Iterator[Outcome]:
        records = decode_messages(messages, namespace)
        for outcome, _, _ in filter_first_appearances(records, last_sequences[partition]):
            last_sequences[partition] = outcome.sequence
            if outcome.status not in selected_statuses:
                continue
            if tenant in (None, outcome.tenant) and order_id in (None, outcome.order_id):
                yield outcome

    def read_outcome_batches() -> Generator[Iterator[Outcome]]:
        batches = _read_batches(cluster, offsets, last_records, end_offsets, stop or Event())
        with closing(batches):
            for partition, messages in batches:
                if partition not in last_sequences:
                    offset = offsets.get(partition, 0)
                    sequence = start_offsets.read_sequence_before(cluster, partition, offset)
                    last_sequences[partition] = sequence
                candidates = [
                    message
                    for message in messages
                    if lane_key in (None, message.key())
                    and order_id_bytes in (message.value() or b"")
                    and (not end_offsets or message.offset() < end_offsets[partition])
                ]
                yield select_outcomes(partition, candidates)

    return read_outcome_batches()


def _read_batches(
    cluster: Cluster,
    offsets: dict[int, int],
    last_records: dict[int, RecordId],
    end_offsets: dict[int, int] | None,
    stop: Event,
) -> Generator[tuple[int, list[Message]]]:
    """Yields `(partition, messages)` until `stop` is set or each of `end_offsets` is reached."""
    active_offsets = {
        partition: offset
        for partition, offset in offsets.items()
        if end_offsets is None or offset < end_offsets[partition]
    }
    with ContinuousReader(cluster, cluster.settings.outcomes_topic) as reader:
        reader.start(active_offsets, last_records)
        checked_at, topic_id = time.monotonic(), require_topics(cluster)[1].id
        while active_offsets and not stop.is_set():
            for partition, fetched in reader.read(0.2).items():
                if fetched.messages:
                    yield partition, fetched.messages
                next_offset = fetched.messages[-1].offset() + 1 if fetched.messages else fetched.end
                if end_offsets and (next_offset or 0) >= end_offsets[partition]:
                    active_offsets.pop(partition, None)
            if time.monotonic() - checked_at > TOPIC_CHECK_SECONDS:
                # `read` does not report an outage or a missing topic, but `require_topics` raises.
                topic = require_topics(cluster)[1]
                if topic.id != topic_id:
                    mismatch = f"topic {reader.topic} has id {topic.id}, expected {topic_id}"
                    raise OrderlaneError(f"{mismatch}: the topic was recreated")
                if end_offsets is None and topic.partitions > len(active_offsets):
                    added_offsets = dict.fromkeys(range(len(active_offsets), topic.partitions), 0)
                    reader.start(added_offsets)
                    active_offsets |= added_offsets
                checked_at = time.monotonic()
