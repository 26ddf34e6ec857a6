"""PostgreSQL connections that detect an unresponsive server without limiting query duration.

TCP keepalives are insufficient, because a proxy or a frozen server's kernel acknowledges them.
While a connection receives no data, a separate probe connection checks the connection's backend.
"""

import select
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from threading import Thread
from typing import Any

import psycopg
from psycopg import adapt
from psycopg.abc import PQGen, Transformer
from psycopg.conninfo import make_conninfo
from psycopg.errors import CancellationTimeout, ConnectionTimeout, Diagnostic
from psycopg.pq import PGconn, Ping
from psycopg.waiting import Wait
from sqlalchemy import URL, Engine, create_engine, event

from .url import DRIVER_OPTIONS

type PreparedKey = tuple[bytes, tuple[int, ...] | None]
"""A query and the types of its parameters."""

RESPONSE_TIMEOUT_SECONDS = 15
"""The maximum time with neither data from the server nor a successful probe."""
POOLER_TIMEOUT_SECONDS = 60
"""The timeout while a pooler accepts but does not run the probe, as when the pool is full."""
PROBE_INTERVAL_SECONDS = 3
CLEANUP_TIMEOUT_SECONDS = 1
"""The timeout of a cancel request or rollback, which must not delay an error or Ctrl-C."""
_MIN_PROBE_COUNT = 4
"""The number of probe intervals that a `response_timeout` must span."""
_NODE_COMMIT_FAILURE = "failed to commit transaction on "

# A pooler reports its own process id, so through a pooler this query matches no row.
_CONFIGURE_DIRECT_SESSION = """
    SELECT set_config('idle_session_timeout', '0', false) WHERE pg_backend_pid() = %s
"""
# A backend will never send the awaited response if it has exited, or waits for its client while
# idle, in a COPY, a pipeline or a write. Any other active backend is working, whatever its wait
# event: a Citus coordinator reports 'ClientRead' while it waits for its workers. The state is
# 'disabled' if track_activities is off, and then only the wait event is known.
# One address may balance several standbys, so a standby that lacks the backend is inconclusive.
_IS_BACKEND_WORKING = """
    SELECT coalesce(
        (
            SELECT CASE
                WHEN wait_event = 'ClientWrite' THEN false
                WHEN state <> 'active' OR %(is_pipelined)s
                    OR query ~* '^[[:space:]]*COPY[[:space:]]'
                    THEN wait_event_type IS DISTINCT FROM 'Client'
                ELSE true
            END
            FROM pg_stat_activity WHERE pid = %(pid)s
        ),
        pg_is_in_recovery()
    )
"""


def create_postgres_engine(url: URL, **options: Any) -> Engine:
    """Creates an engine of `MonitoredConnection`s. `options` are passed to `create_engine`."""
    engine = create_engine(
        url, connect_args=DRIVER_OPTIONS, use_native_hstore=False, hide_parameters=True, **options
    )
    event.listen(engine, "do_connect", _open_connection)
    return engine


class MonitoredConnection(psycopg.Connection[Any]):
    """A connection that closes and raises `OperationalError` if its server stops responding."""

    backend_pid: int | None = None
    """The id of this session's backend process, or None behind a pooler."""
    probe_conninfo = ""
    fixed_timeout: float | None = None
    response_timeout: float | None = None
    """Replaces `RESPONSE_TIMEOUT_SECONDS` for this connection."""
    dependency_query: bytes | None = None
    """A probe also needs a response to this query, which reaches a server behind this one."""
    idle_task: Callable[[], bool] | None = None
    """Runs repeatedly while the server is awaited, until it returns False. It must not raise."""
    has_queued_statements = False
    """Whether a pipeline has several statements, between which the backend still appears active."""

    @cached_property
    def prepared_names(self) -> dict[PreparedKey, bytes]:
        return {}

    @cached_property
    def parameter_dumper(self) -> Transformer:
        return adapt.Transformer(self)

    def commit(self) -> None:
        """Raises if a Citus node did not confirm the commit, which is only a warning in Citus."""
        failures = []

        def record_failure(notice: Diagnostic) -> None:
            if (message := notice.message_primary or "").startswith(_NODE_COMMIT_FAILURE):
                failures.append(message)

        self.add_notice_handler(record_failure)
        try:
            super().commit()
        finally:
            self.remove_notice_handler(record_failure)
        if failures:
            raise psycopg.OperationalError(failures[0])

    @contextmanager
    def limit_response_time(self, seconds: float) -> Iterator[None]:
        """Within the block, fail after `seconds` without data, even if the server is busy."""
        previous_timeout, self.fixed_timeout = self.fixed_timeout, seconds
        try:
            yield
        finally:
            self.fixed_timeout = previous_timeout

    def wait[Result](self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        return super().wait(self._monitor_operation(gen), *arguments, **options)

    def cancel_safe(self, *, timeout: float = CLEANUP_TIMEOUT_SECONDS) -> None:
        """Cancels the running query, waiting at most `CLEANUP_TIMEOUT_SECONDS`.

        psycopg calls this method on Ctrl-C, and would otherwise wait 10 s for a frozen server.
        """
        try:
            super().cancel_safe(timeout=min(timeout, CLEANUP_TIMEOUT_SECONDS))
        except CancellationTimeout:
            self.close()

    def _monitor_operation[Result](self, operation: PQGen[Result]) -> PQGen[Result]:
        """Runs `operation`, and checks the response timeout while the socket is not ready.

        psycopg resumes this generator every 0.1 s, even if the socket has no event.
        """
        watchdog = None
        try:
            events = next(operation)
            while True:
                while self.idle_task and not self._is_ready(events) and self.idle_task():
                    pass
                if ready_events := (yield events):
                    watchdog = None
                else:
                    watchdog = watchdog or _Watchdog(self)
                    watchdog.check_timeout()
                events = operation.send(ready_events)
        except StopIteration as stop:
            result: Result = stop.value
            return result

    def _is_ready(self, events: Wait) -> bool:
        poller = select.poll()
        mask = select.POLLIN * bool(events & Wait.R) | select.POLLOUT * bool(events & Wait.W)
        poller.register(self.fileno(), mask)
        return bool(poller.poll(0))


class _Watchdog:
    """Times one period in which a connection receives nothing, and probes the server meanwhile."""

    def __init__(self, connection: MonitoredConnection) -> None:
        self._connection = connection
        self._response_timeout = connection.response_timeout or RESPONSE_TIMEOUT_SECONDS
        self._timeout = connection.fixed_timeout or self._response_timeout
        # On Citus, a backend that waits for another node looks like one that waits for its client.
        self._is_pipelined = connection.has_queued_statements and not connection.dependency_query
        self._checked_at = time.monotonic()
        self._elapsed = self._confirmed_at = self._probed_at = 0.0
        self._probe: Thread | None = None

    def check_timeout(self) -> None:
        now, connection = time.monotonic(), self._connection
        # Count at most 1 s per call, because a longer interval means this process was suspended.
        self._elapsed += min(now - self._checked_at, 1)
        self._checked_at = now
        if self._elapsed - self._confirmed_at > self._timeout:
            address = f"{connection.info.host}:{connection.info.port}"
            if connection.dependency_query:
                address += " or from a node behind it"
            connection.close()
            raise psycopg.OperationalError(f"no response from {address} for {self._timeout:g} s")
        interval = min(PROBE_INTERVAL_SECONDS, self._response_timeout / _MIN_PROBE_COUNT)
        is_probe_due = self._elapsed - self._probed_at > interval
        is_probing = self._probe and self._probe.is_alive()
        if connection.fixed_timeout is None and is_probe_due and not is_probing:
            # Use a thread, so that a blocked probe delays neither the response nor Ctrl-C.
            self._probed_at = self._elapsed
            self._probe = Thread(target=self._run_probe, name="postgres-probe", daemon=True)
            self._probe.start()

    def _run_probe(self) -> None:
        with suppress(psycopg.Error):
            if self._is_server_working():
                self._confirmed_at, self._timeout = self._elapsed, self._response_timeout

    def _is_server_working(self) -> bool:
        conninfo, pid = self._connection.probe_conninfo, self._connection.backend_pid
        try:
            probe = MonitoredConnection.connect(conninfo, autocommit=True, prepare_threshold=None)
        except ConnectionTimeout:
            return False
        except psycopg.OperationalError:
            # A server that rejects the probe, as at max_connections, is responsive.
            if PGconn.ping(conninfo.encode()) not in (Ping.OK, Ping.REJECT):
                return False
            if pid is None:
                self._timeout = POOLER_TIMEOUT_SECONDS
            return pid is not None
        with probe, probe.limit_response_time(POOLER_TIMEOUT_SECONDS):
            if pid is None:
                self._timeout = POOLER_TIMEOUT_SECONDS
            try:
                [(is_working,)] = probe.execute(
                    _IS_BACKEND_WORKING, {"pid": pid, "is_pipelined": self._is_pipelined}
                )
                if is_working and (query := self._connection.dependency_query):
                    probe.execute(query)
            except psycopg.Error:
                return not probe.closed  # A server that returns an error is responsive.
            return is_working or pid is None


def _open_connection(
    _dialect: object, _record: object, _arguments: object, options: dict[str, Any]
) -> MonitoredConnection:
    try:
        connection = MonitoredConnection.connect(**options, autocommit=True)
    except psycopg.OperationalError as error:
        # Callers report the first line, in which psycopg describes only the last host.
        attempts = [line[2:] for line in str(error).splitlines() if line.startswith("- host")]
        if attempts and "," in options.get("host", ""):
            raise psycopg.OperationalError("; ".join(attempts)) from None
        raise
    try:
        info = connection.info
        # The probe must reach this host, whichever of the URL's hosts is the primary by then.
        parameters = info.get_parameters() | {"target_session_attrs": "any"}
        connection.probe_conninfo = make_conninfo(**parameters, password=info.password)
        if connection.execute(_CONFIGURE_DIRECT_SESSION, [info.backend_pid]).fetchone():
            connection.backend_pid = info.backend_pid
        connection.autocommit = False
    except BaseException:
        connection.close()
        raise
    return connection
