"""Creates the Faust app, overriding defaults that stop a worker, hide errors or create topics."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import aiokafka.client  # type: ignore[import-untyped]
import faust
from faust.exceptions import ValueDecodeError
from faust.transport.drivers import aiokafka as driver
from mode import OneForOneSupervisor
from mode.threads import WorkerThread

from ...schemas.errors import Undecodable
from ...schemas.outcome import Outcome, decode_outcome
from ..settings import Settings, parse_hosts
from .credentials import create_faust_credentials

_COMMIT_TIMEOUT_SECONDS = 1

log = logging.getLogger("orderlane")


class _IsolatedApp(faust.App):
    logger = logging.getLogger("faust.app")  # By default a subclass logs under its own module.

    def _init_fixups(self) -> list[Any]:
        """Disables the Django integration, which DJANGO_SETTINGS_MODULE would enable."""
        return []


class _OutcomeSchema(faust.Schema):  # type: ignore[type-arg]
    def loads_value(self, app: Any, message: Any, **_: Any) -> Outcome:
        try:
            return decode_outcome(message.value, message.topic.removesuffix(".outcomes"))
        except Undecodable as error:
            raise ValueDecodeError(str(error)) from None


class _OutcomeTopic(faust.Topic):
    async def on_value_decode_error(self, exc: Exception, message: Any) -> None:
        """Logs and skips the record. By default, Faust raises the error in every agent."""
        template = "skipping the record at topic %s, partition %s, offset %s: %s"
        log.warning(template, *message.tp, message.offset, exc)


def create_outcomes_topic(app: faust.App, name: str) -> Any:
    return _OutcomeTopic(app, topics=[name], schema=_OutcomeSchema(key_serializer="raw"))


class _ThrottlingSupervisor(OneForOneSupervisor):
    """Logs agent crashes, and throttles restarts to 100 per second.

    Faust's default supervisor exits at that rate and does not log the crash.
    """

    logger = logging.getLogger("faust.supervisor")

    def __init__(self, *services: Any, **options: Any) -> None:
        options["raises"] = None
        super().__init__(*services, **options)

    async def restart_service(self, service: Any) -> None:
        if isinstance(error := service.crash_reason, Exception):
            log.error("restarting agent %s after an error", service.agent.name, exc_info=error)
        await super().restart_service(service)


class _DaemonThread(WorkerThread):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.daemon = True


class _StoppableThread(driver.AIOKafkaConsumerThread):
    Worker = _DaemonThread
    logger = logging.getLogger("faust.consumer")

    async def on_thread_stop(self) -> None:
        """Handles the `CancelledError` that aiokafka leaks when it cancels a fetch in backoff."""
        try:
            await super().on_thread_stop()
        except asyncio.CancelledError:
            if self._consumer:
                await self._consumer._client.close()

    async def _commit(self, offsets: Any) -> bool:
        """Limits the commit to `_COMMIT_TIMEOUT_SECONDS`.

        Faust commits before it stops, and aiokafka would retry until Kafka is available.
        """
        try:
            return await asyncio.wait_for(super()._commit(offsets), _COMMIT_TIMEOUT_SECONDS)
        except TimeoutError:
            return False


class _StoppableConsumer(driver.Consumer):
    logger = logging.getLogger("faust.consumer")

    @staticmethod
    def _read_offset_for_position(offset: int | None) -> None:
        """Returns None, so that Faust keeps records below the committed offset after truncation."""

    def _new_consumer_thread(self) -> _StoppableThread:
        return _StoppableThread(self, loop=self.loop, beacon=self.beacon)


def create_app(
    settings: Settings, group_id: str, data_directory: str, loop: asyncio.AbstractEventLoop
) -> faust.App:
    return _IsolatedApp(
        group_id,
        env={},  # Prevents BROKER_URL, APP_VERSION and 78 other variables from overriding settings.
        loop=loop,
        broker=[f"kafka://{host}" for host in parse_hosts(settings.get_bootstrap_servers())],
        broker_credentials=create_faust_credentials(settings),
        datadir=data_directory,
        store="memory://",
        agent_supervisor=_ThrottlingSupervisor,
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        consumer_auto_offset_reset="latest",
        # The partitions of a recreated topic are assigned only after a metadata refresh.
        consumer_metadata_max_age_ms=5000,
        broker_session_timeout=6,
        broker_heartbeat_interval=0.5,
        stream_wait_empty=False,
        stream_recovery_delay=0,
    )


def install_stoppable_consumer(app: faust.App) -> None:
    """Installs a consumer that can stop while Kafka is down."""
    app.transport.Consumer = _StoppableConsumer  # type: ignore[misc]


@contextmanager
def disable_topic_creation() -> Iterator[None]:
    """Disables topic auto-creation, so that a broker does not recreate a deleted topic.

    aiokafka has no setting for this, so its metadata request is patched.
    """
    request = aiokafka.client.MetadataRequest
    aiokafka.client.MetadataRequest = partial(request, allow_auto_topic_creation=False)
    try:
        yield
    finally:
        aiokafka.client.MetadataRequest = request
