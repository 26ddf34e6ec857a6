"""The endpoint for server-sent events."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import override

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...schemas.errors import OrderlaneError
from ...schemas.outcome import Outcome
from ..kafka.clients import get_lane_partition
from .endpoint import Call, Endpoint, Id, Parameters
from .event_cursor import GONE_ID, Cursor, create_gone, decode_cursor, encode_cursor
from .event_hub import Event, EventFilter, EventHub, Subscription
from .problems import Problem, create_forbidden
from .visibility import select_outcome_fields

HEARTBEAT_SECONDS = 15
_RECONNECT_MILLISECONDS = 1000
_VERIFY_SECONDS = 10
_HEADERS = frozendict({"X-Accel-Buffering": "no"})  # Otherwise nginx delays the events.
_GONE_BLOCK = b"id: %s\nevent: events_gone\ndata: %s\n\n" % (
    GONE_ID.encode(),
    msgspec.json.encode(create_gone().details),
)

log = logging.getLogger("orderlane")


class EventParameters(Parameters, frozen=True):
    lane: Id | None = None
    order_id: Id | None = None
    merchant_id: Id | None = None
    courier_id: Id | None = None
    last_event_id: str | None = None
    """For a new `EventSource`, which cannot set `Last-Event-ID`. The header takes precedence."""


async def stream_events(call: Call[EventParameters]) -> Response:
    """Stream the applied outcomes that the caller may see."""
    caller, query, hub = call.caller, call.parameters, call.backend.event_hub
    lane = query.lane or caller.lane
    if not caller.can_use_lane(lane):
        raise create_forbidden("lane differs from the token's; omit the parameter.")
    event_filter = EventFilter(caller, lane, query.order_id, query.merchant_id, query.courier_id)
    count = call.backend.dependencies.partition_count
    partitions = range(count) if lane is None else [get_lane_partition(lane, count)]
    cursor = {partition: hub.feed.positions[partition] for partition in partitions}
    stream = _EventStream(hub, event_filter, cursor, call.verify_token)
    if event_id := call.request.headers.get("last-event-id") or query.last_event_id:
        stream.cursor = decode_cursor(hub.feed.topic_id, event_id, partitions)
        try:
            if stream.cursor != cursor:
                async with asyncio.timeout(_VERIFY_SECONDS):
                    await hub.verify_cursor(stream.cursor)
        except OrderlaneError, TimeoutError:
            # An `EventSource` never reconnects after an error status, so send an empty stream.
            stream.is_verified = False
    return stream


class _EventStream(Response):
    """Ends on an invalid token, a disconnection, the server's shutdown, or a Kafka error."""

    media_type = "text/event-stream"

    def __init__(
        self,
        hub: EventHub,
        event_filter: EventFilter,
        cursor: Cursor,
        verify_token: Callable[[], Awaitable[object]],
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(_HEADERS)
        self.cursor, self.is_verified = cursor, True
        self._hub, self._filter, self._verify_token = hub, event_filter, verify_token
        self._topic_id, self._reset_count = hub.feed.topic_id, hub.feed.reset_count

    @override
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # The id lets a client that has received no event reconnect without a gap.
        await _send_chunk(send, b"retry: %d\n" % _RECONNECT_MILLISECONDS + self._format_heartbeat())
        if self.is_verified:
            writer = asyncio.create_task(self._send_events(send))
            verifier = asyncio.create_task(self._wait_for_invalid_token())
            tasks = writer, verifier, asyncio.create_task(_wait_for_disconnect(receive))
            timeout = self._filter.caller.expires_at - time.time()
            try:
                await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            if writer.done() and not writer.cancelled():
                writer.result()
        await send({"type": "http.response.body"})

    async def _wait_for_invalid_token(self) -> None:
        """Returns when the token fails verification, as after the withdrawal of its key."""
        with suppress(Problem):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await self._verify_token()

    async def _send_events(self, send: Send) -> None:
        if self._reset_count != self._hub.feed.reset_count:
            return  # The log was replaced after the cursor was verified.
        # Cancellation is immediate, so the cursor never takes a position from a replaced log.
        task = asyncio.current_task()
        assert task
        with self._hub.subscribe(self._filter, task.cancel) as subscription:
            try:
                while await self._send_past_events(send, subscription):
                    await self._send_live_events(send, subscription)
                await _send_chunk(send, _GONE_BLOCK)
            except OrderlaneError as error:
                log.warning("an event stream cannot read its past events: %s", error)

    async def _send_past_events(self, send: Send, subscription: Subscription) -> bool:
        """Returns False if the log has lost outcomes after the cursor."""
        # The buffer receives every event after `end_offsets`, so nothing can fall between the two.
        subscription.take_events()
        end_offsets = {key: self._hub.feed.positions[key].offset for key in self.cursor}
        for partition, end_offset in end_offsets.items():
            while (start := self.cursor[partition]).offset < end_offset:
                arguments = self._filter, partition, start, end_offset
                events, position = await self._hub.read_past_events(*arguments)
                chunk = self._format_events(events)
                self.cursor[partition] = position or self.cursor[partition]
                await _send_chunk(send, chunk or self._format_heartbeat())
                if position is None:
                    return False
        return True

    async def _send_live_events(self, send: Send, subscription: Subscription) -> None:
        """Returns when the stream must catch up again."""
        while not subscription.must_catch_up:
            chunk = self._format_events(subscription.take_events())
            # Move a sparse stream's cursor too, so that a reconnection has little to scan.
            for partition, position in self.cursor.items():
                self.cursor[partition] = max(position, self._hub.feed.positions[partition])
            await _send_chunk(send, chunk or self._format_heartbeat())
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await subscription.changed.wait()

    def _format_events(self, events: list[Event]) -> bytes:
        blocks = []
        for outcome, position in events:
            # The cursor can come from a replica that is ahead of this one.
            if position.sequence > self.cursor[outcome.partition].sequence:
                self.cursor[outcome.partition] = position
                data = msgspec.json.encode(select_outcome_fields(self._filter.caller, outcome))
                blocks.append(b"id: %s\ndata: %s\n\n" % (self._encode_cursor(), data))
        return b"".join(blocks)

    def _format_heartbeat(self) -> bytes:
        """A block with no data updates the client's last event id, and dispatches no event."""
        return b"id: %s\n\n" % self._encode_cursor()

    def _encode_cursor(self) -> bytes:
        return encode_cursor(self._topic_id, self.cursor)


async def _send_chunk(send: Send, chunk: bytes) -> None:
    await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


ENDPOINTS = (
    Endpoint("GET", "/v1/events", stream_events, EventParameters, Outcome, is_stream=True),
)
