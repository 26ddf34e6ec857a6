"""Measures how fast `forward` delivers a backlog of events to a webhook and to a topic."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import httptools
import uvloop
from confluent_kafka import KafkaException

from orderlane.streams import Settings
from orderlane.streams.kafka.cluster import Cluster

from ..harness import Harness
from .client import HOST, RESPONSE_TIMEOUT_SECONDS, InvalidRun
from .system import stop_on_exit

_POLL_SECONDS = 0.05


class _Receiver(asyncio.Protocol):
    """Accepts every webhook, and records its id."""

    def __init__(self, webhook_ids: set[bytes]) -> None:
        self._webhook_ids, self._parser = webhook_ids, httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"webhook-id":
            self._webhook_ids.add(value)

    def on_message_complete(self) -> None:
        self._transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")


def measure_webhook(
    harness: Harness, settings: Settings, event_count: int, seconds: float
) -> float:
    async def run_receiver() -> float:
        webhook_ids, loop = set[bytes](), asyncio.get_running_loop()
        server = await loop.create_server(lambda: _Receiver(webhook_ids), HOST, 0)
        url = f"http://{HOST}:{server.sockets[0].getsockname()[1]}/"
        target = f'url = "{url}"\nsecret_env = "SINK_SECRET"'
        arguments = harness, settings, target, webhook_ids.__len__, event_count, seconds
        try:
            return await asyncio.to_thread(_measure_sink, *arguments)
        finally:
            server.close()

    return uvloop.run(run_receiver())


def measure_topic(harness: Harness, settings: Settings, event_count: int, seconds: float) -> float:
    # The harness deletes the topics whose names contain the namespace.
    topic, cluster = f"sink{secrets.token_hex(4)}.{settings.namespace}.events", Cluster(settings)

    def count_events() -> int:
        with suppress(KafkaException):
            if metadata := cluster.admin.list_topics(timeout=10).topics.get(topic):
                offsets = cluster.get_end_offsets(topic, list(metadata.partitions), committed=False)
                return sum(offsets.values())
        return 0

    target = f'topic = "{topic}"'
    return _measure_sink(harness, settings, target, count_events, event_count, seconds)


def _measure_sink(
    harness: Harness,
    settings: Settings,
    target: str,
    count_events: Callable[[], int],
    event_count: int,
    seconds: float,
) -> float:
    """Returns events per second from the first delivery, for `seconds` or `event_count` events.

    The rate is 0 if the backlog is too short to measure.
    """
    path = harness.work_directory / "sinks.toml"
    path.write_text(f'[sinks.sink{secrets.token_hex(4)}]\n{target}\nstart = "earliest"\n')
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    command = harness.start_command(settings, "forward", str(path), SINK_SECRET=secret)
    with stop_on_exit(command):
        deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
        while not (start_count := count_events()):
            if command.poll() is not None or time.monotonic() > deadline:
                log = harness.log_path.read_text()[-2000:]
                raise InvalidRun(f"forward delivered no event:\n{log}")
            time.sleep(_POLL_SECONDS)
        start_time = time.monotonic()
        while (count := count_events()) < event_count and time.monotonic() < start_time + seconds:
            time.sleep(_POLL_SECONDS)
        return (count - start_count) / (time.monotonic() - start_time)
