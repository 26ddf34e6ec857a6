"""The connections and threads that one API worker's requests share."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Event, Thread

from sqlalchemy import Connection

from ..admin.stable_snapshot import run_in_stable_snapshot
from ..kafka.clients import get_lane_partition
from ..kafka.cluster import Cluster
from ..projection import create_database_handle
from ..runtime import metrics
from ..runtime.metrics import Health
from ..settings import Settings
from .callers import Caller
from .dependencies import Dependencies
from .event_hub import EventHub
from .feed import OutcomeFeed
from .kafka_queries import KafkaQueries
from .limits import Quotas
from .monitor import RequestLog
from .presence import PresenceReporter
from .problems import Problem
from .submissions import Submitter
from .thread_pool import ThreadPool
from .tokens import TokenSettings, TokenVerifier

QUERY_TIMEOUT_SECONDS = 10
_QUERY_THREADS = 4
_JOIN_SECONDS = 1


class Backend:
    def __init__(self, settings: Settings, token_settings: TokenSettings) -> None:
        """Raises `OrderlaneError` unless Kafka and PostgreSQL are reachable."""
        self.settings = settings
        self.verifier = TokenVerifier(token_settings, settings.namespace)
        self._database = create_database_handle(settings)
        # After a timeout, a `Cluster` replaces its client, so each thread has its own.
        self.dependencies = Dependencies(Cluster(settings), self._database)
        self.submitter, self._feed = Submitter(settings), OutcomeFeed(Cluster(settings))
        self.event_hub = EventHub(self._feed, settings)
        self.kafka_queries = KafkaQueries(settings, self.dependencies)
        self._feed.on_records.append(self.submitter.match_records)
        self.quotas = Quotas()
        self.request_log: RequestLog = []
        self._query_pool = ThreadPool("orderlane-query", _QUERY_THREADS)
        # A statement is slow, so on the shared pool one party's statements would block all reads.
        self._statement_pool = ThreadPool("orderlane-statement", 1)
        self._threads: list[Thread] = []

    @property
    def has_crashed(self) -> bool:
        return not all(thread.is_alive() for thread in self._threads)

    @contextmanager
    def run_threads(self) -> Iterator[None]:
        """Runs the background threads for the running event loop."""
        loop, stop = asyncio.get_running_loop(), Event()
        targets = (
            partial(self._feed.run, loop),
            partial(self.submitter.run, loop),
            PresenceReporter(self.settings, self._feed).run,
            self.dependencies.watch_kafka,
            self.dependencies.watch_database,
        )
        self._threads = [Thread(target=target, args=(stop,), daemon=True) for target in targets]
        for thread in self._threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            self.abort_requests()
            deadline = time.monotonic() + _JOIN_SECONDS
            for thread in self._threads:
                thread.join(deadline - time.monotonic())
            self._database.disconnect()
            self.dependencies.node_probe.disconnect()

    def finish_requests(self) -> None:
        """Ends the event streams, and makes each acknowledged submission respond now."""
        self.submitter.end_waits()
        self.event_hub.close()

    def abort_requests(self) -> None:
        """Makes each request that still waits for Kafka or PostgreSQL respond with 503."""
        self.submitter.end_waits(include_acknowledgements=True)
        self.event_hub.close()
        self.kafka_queries.close()
        self._query_pool.close()
        self._statement_pool.close()

    def get_health(self) -> Health:
        """The cause names no address, since /healthz needs no token."""
        failed_servers = sorted(self.dependencies.failed_servers)
        cause = f"cannot use {' or '.join(failed_servers)}"
        if "Kafka" in failed_servers:
            return Health(metrics.STALLED, cause)
        if self._feed.error:
            return Health(metrics.STALLED, "cannot read the outcomes topic")
        # Without PostgreSQL, the server still accepts decisions and must stay in its load balancer.
        if failed_servers:
            return Health(metrics.DEGRADED, cause)
        if self.dependencies.node_probe.failed_partition_ids:
            return Health(metrics.DEGRADED, "cannot use a PostgreSQL worker node")
        return Health(metrics.WORKING if self.quotas.requests.in_use else metrics.IDLE)

    async def run_query[Result](
        self,
        caller: Caller,
        query: Callable[[Connection], Result],
        *,
        lane: str | None = None,
        is_statement: bool = False,
    ) -> Result:
        """Runs `query` on a thread, in a read-only snapshot of the shard of `lane` or of all.

        `query` is called again after a shard move, so it must have no side effects.
        """
        partition_count = self.dependencies.partition_count
        partition_id = None if lane is None else get_lane_partition(lane, partition_count)

        def run_in_snapshot() -> Result:
            # Without the timeout, a slow query would occupy the thread after its request has ended.
            return run_in_stable_snapshot(
                self._database,
                query,
                partition_id,
                by_key=True,
                timeout_seconds=QUERY_TIMEOUT_SECONDS,
            )

        if not self.dependencies.is_database_available(partition_id):
            raise Problem(503, "unavailable", "PostgreSQL is unavailable. Retry the request.")
        pool = self._statement_pool if is_statement else self._query_pool
        with self.quotas.queries.reserve(caller):
            try:
                async with asyncio.timeout(QUERY_TIMEOUT_SECONDS):
                    return await pool.run_job(run_in_snapshot)
            except TimeoutError:
                detail = f"The read did not finish in {QUERY_TIMEOUT_SECONDS} s."
                raise Problem(503, "unavailable", detail) from None
