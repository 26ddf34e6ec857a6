"""Sends batches of outbox rows to the Kafka cluster that the outbox is bound to."""

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import copy

import msgspec
from confluent_kafka import KafkaError
from sqlalchemy import func, select, update

from ....schemas import errors
from ...kafka.cluster import Cluster
from ...kafka.writer import DEFAULT_LINGER_MS
from ...runtime.timeouts import WaitTimeout
from ...settings import Settings, parse_hosts
from ..outcome_version import OutcomeVersionGate
from ..sender import Position, Sender
from .connection import build_skipped_rows_error
from .storage import MAX_BATCH_ROWS, Storage
from .tables import Row, RowKey

DELIVERY_TIMEOUT_SECONDS = 10
"""An attempt fails if Kafka acknowledges no record for this duration."""

_PROBE_TIMEOUT_SECONDS = 0.5
CLUSTER_CHECK_INTERVAL_SECONDS = 1
_NON_RETRIABLE_CODES = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
)

_LOCAL_STACK_NAME = "the local stack"
_ADOPT_HINT = (
    "Give each deployment its own ORDERLANE_OUTBOX or, if this deployment has moved, "
    "run `orderlane outbox --adopt`"
)

type SendResult = Position | Exception | None
"""None means that the row was not attempted."""


class Transport:
    """Sends batches of rows through a `Sender`, and replaces the `Sender` after any error."""

    def __init__(self, settings: Settings, destination: Destination) -> None:
        self._settings, self._destination = settings, destination
        self._sender: Sender | None = None
        self._gate: OutcomeVersionGate | None = None
        self._next_cluster_check_at = 0.0
        self._cluster: Cluster | None = None
        self._batch_limit = MAX_BATCH_ROWS

    def send(self, rows: Sequence[Row]) -> list[SendResult]:
        """Returns one result per row, or raises if Kafka is unreachable.

        Within a lane, no row is delivered after a row that failed.
        """
        try:
            sender, gate = self._connect()
            if not (held_results := _find_held_rows(gate, rows)):
                return self._send_rows(sender, rows)
            ready_rows = [row for row in rows if row.key not in held_results]
            results = iter(self._send_rows(sender, ready_rows))
        except errors.OrderlaneError:
            self.close()
            raise
        return [held_results[row.key] if row.key in held_results else next(results) for row in rows]

    def is_reachable(self) -> bool:
        with suppress(errors.OrderlaneError):
            cluster = self._cluster = self._cluster or Cluster(self._settings)
            return cluster.is_serving_topics(_PROBE_TIMEOUT_SECONDS)
        return False

    def close(self) -> None:
        if self._sender:
            self._sender.abandon()
        self._sender = self._gate = self._cluster = None
        self._next_cluster_check_at = 0.0

    def _connect(self) -> tuple[Sender, OutcomeVersionGate]:
        sender = self._sender = self._sender or Sender(
            self._settings,
            WaitTimeout(seconds=DELIVERY_TIMEOUT_SECONDS),
            track_offsets=True,
            linger_ms=DEFAULT_LINGER_MS,
        )
        cluster = self._cluster = sender.cluster
        # Recheck the cluster id periodically: librdkafka may reconnect to another cluster.
        if time.monotonic() > self._next_cluster_check_at:
            self._destination.check_cluster_id(cluster.get_cluster_id())
            self._next_cluster_check_at = time.monotonic() + CLUSTER_CHECK_INTERVAL_SECONDS
        self._gate = self._gate or OutcomeVersionGate(cluster, sender.configuration)
        return sender, self._gate

    def _send_rows(self, sender: Sender, rows: Sequence[Row]) -> list[SendResult]:
        batch = rows[: self._batch_limit]
        positions, error = _send_batch(sender, batch)
        skipped_results: list[SendResult] = [None] * (len(rows) - len(batch))
        if error is None:
            self._batch_limit = min(2 * self._batch_limit, MAX_BATCH_ROWS)
            return [*positions, *skipped_results]
        self.close()
        if error.code in _NON_RETRIABLE_CODES:
            if len(batch) == 1:
                return [errors.NonRetriableError(str(error)), *skipped_results]
            # Kafka rejects the whole batch, so halve `_batch_limit` to isolate the invalid row.
            self._batch_limit = len(batch) // 2
            return [*positions, *skipped_results]
        if not any(positions) and not self.is_reachable():
            raise error
        return [*(position or error for position in positions), *skipped_results]


def _find_held_rows(gate: OutcomeVersionGate, rows: Sequence[Row]) -> dict[RowKey, SendResult]:
    """Returns the results of the rows that `gate` stops, and of the later rows of their lanes."""
    results: dict[RowKey, SendResult] = {}
    held_lanes = set()
    for row in () if gate.is_open else rows:
        if row.lane in held_lanes:
            results[row.key] = None
        elif error := gate.find_error(row.value):
            results[row.key] = error
            held_lanes.add(row.lane)
    return results


def _send_batch(
    sender: Sender, rows: Sequence[Row]
) -> tuple[list[Position | None], errors.SendError | None]:
    error = None
    try:
        sender.enqueue([(row.lane, row.value) for row in rows])
        if sender.drain():
            message = f"Kafka acknowledged no record for {DELIVERY_TIMEOUT_SECONDS} s"
            error = errors.SendError(message, KafkaError._MSG_TIMED_OUT)
    except errors.SendError as send_error:
        error = copy(send_error)  # The copy omits the traceback, which references the producer.
    return sender.take_positions(), error


class Destination:
    """Binds an outbox to one Kafka cluster, so that rows for staging never reach production.

    A client must store rows while Kafka is down, so `check_servers` compares server addresses. Rows
    are sent only to the cluster id that the first send recorded.
    """

    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._database, self._leader_table = storage.database, storage.tables.leader
        self._settings = settings

    def check_servers(self) -> None:
        """Raises `InputError` unless the configured servers belong to the outbox's cluster.

        This check precedes any insert, because any process's leader may send a stored row.
        """
        servers = _get_servers(self._settings)
        encoded_servers = self._get_or_set_column("servers", _encode_servers(servers))
        known_servers = msgspec.json.decode(encoded_servers, type=set[str])
        if servers & known_servers:
            return
        if not self._is_same_cluster():
            raise errors.InputError(
                f"the outbox of namespace {self._settings.namespace!r} is bound to servers "
                f"{', '.join(sorted(known_servers))}, and {', '.join(sorted(servers))} "
                f"could not be confirmed as the same Kafka cluster. {_ADOPT_HINT}"
            )
        self._update_columns(servers=_encode_servers(servers | known_servers))

    def check_cluster_id(self, cluster_id: str) -> None:
        """Checks `cluster_id` before a send, since an address can move to another cluster."""
        if (bound_id := self._get_or_set_column("cluster", cluster_id)) != cluster_id:
            message = f"the Kafka cluster id is {cluster_id}, but the outbox is bound to {bound_id}"
            raise errors.OrderlaneError(f"{message}. {_ADOPT_HINT}")

    def adopt(self) -> None:
        self._update_columns(servers=_encode_servers(_get_servers(self._settings)), cluster=None)

    def _is_same_cluster(self) -> bool:
        with suppress(errors.UnavailableError):
            stored_id = self._read_column("cluster")
            return stored_id is not None and stored_id == Cluster(self._settings).get_cluster_id()
        return False

    def _get_or_set_column(self, column: str, default: str) -> str:
        """Sets `column` to `default` if it is NULL, atomically, and returns its value."""
        if (stored_value := self._read_column(column)) is None:
            first_value = func.coalesce(self._leader_table.c[column], default)
            stored_value = self._update_columns(**{column: first_value})[column]
        return stored_value

    def _read_column(self, column: str) -> str | None:
        stored_value: str | None = self._database.fetch_scalar(select(self._leader_table.c[column]))
        return stored_value

    def _update_columns(self, **values: object) -> dict[str, str]:
        """Updates the columns named in `values`, and returns their new values."""
        columns = [self._leader_table.c[name] for name in values]
        with self._database.transaction() as connection:
            statement = update(self._leader_table).values(values).returning(*columns)
            if not (rows := connection.execute(statement).all()):
                raise build_skipped_rows_error("UPDATE", self._leader_table.fullname)
        return dict(zip(values, rows[0], strict=True))


def _get_servers(settings: Settings) -> set[str]:
    """Returns the server addresses, or a fixed name for the local stack, whose ports can change."""
    return set(parse_hosts((settings.get_configured_kafka() or _LOCAL_STACK_NAME).lower()))


def _encode_servers(servers: set[str]) -> str:
    return msgspec.json.encode(sorted(servers)).decode()
