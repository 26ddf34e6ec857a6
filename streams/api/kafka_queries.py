"""Runs the Kafka admin requests of the read endpoints."""

import asyncio
from collections.abc import Callable

from ...schemas.errors import UnavailableError
from ..kafka.cluster import TIMEOUT_SECONDS, Cluster
from ..settings import Settings
from .dependencies import Dependencies
from .thread_pool import ThreadPool


class KafkaQueries:
    """Uses one thread, since a `Cluster` is not thread-safe, and connects on first use."""

    def __init__(self, settings: Settings, dependencies: Dependencies) -> None:
        self._settings, self._dependencies = settings, dependencies
        self._pool = ThreadPool("orderlane-kafka-query", 1)
        self._cluster: Cluster | None = None

    async def run_query[Result](self, query: Callable[[Cluster], Result]) -> Result:
        """Raises `UnavailableError` if Kafka is known to be down, or does not respond in time."""
        if "Kafka" in self._dependencies.failed_servers:
            raise UnavailableError("Kafka failed its last probe")
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._pool.run_job(lambda: query(self._get_cluster()))
        except TimeoutError:
            raise UnavailableError(f"Kafka did not respond in {TIMEOUT_SECONDS} s") from None

    def close(self) -> None:
        self._pool.close()

    def _get_cluster(self) -> Cluster:
        self._cluster = self._cluster or Cluster(self._settings)
        return self._cluster
