"""Provides the servers, preloaded namespaces and the systems under test."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import psycopg
from psycopg import sql

from orderlane.compose.stack import LocalStack
from orderlane.projector.storage.database import Database
from orderlane.projector.storage.distribution import drop_namespace_schemas
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from orderlane.streams import Settings, init, status
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.producer.sender import Sender
from orderlane.streams.runtime.timeouts import WaitTimeout

from .peers import PEERS
from .workload import PARTITIONS, Decision, Workload

ORDERLANE = "Orderlane"
LATENCY_PEER = "kafka-streams"
"""The only peer whose latency is measured."""

_STALL_TIMEOUT_SECONDS = 180
_EXIT_TIMEOUT_SECONDS = 30
_namespace_ids = itertools.count()

type Record = tuple[str, bytes]
type Records = list[Record]


@dataclass(frozen=True)
class RunningSystem:
    process: subprocess.Popen[bytes]
    count_stored: Callable[[], int]
    """Returns the number of records committed to PostgreSQL."""
    configuration_count: int
    """The number of configuration records included in the record and outcome counts."""
    count_outcomes: Callable[[], int] = int
    """Returns the number of committed outcomes, which can exceed the number of records."""


def encode_workload(workload: Workload) -> Records:
    return list(encode_decisions(workload.generate_decisions()))


def encode_decisions(decisions: Iterable[Decision]) -> Iterator[Record]:
    for decision in map(parse_decision, decisions):
        yield decision.lane, encode_decision(decision)


def send_records(settings: Settings, records: Iterable[Record], *, is_json: bool = False) -> None:
    with Sender(settings, WaitTimeout()) as sender:
        for chunk in itertools.batched(records, 5000, strict=False):
            sender.send(chunk, is_json=is_json)


class Harness:
    def __init__(
        self, stack: LocalStack, work_directory: Path, database: str | None = None
    ) -> None:
        """`database` is the URL of a database to use in place of the stack's PostgreSQL."""
        self.stack, self.addresses, self.work_directory = stack, stack.up(), work_directory
        if database:
            self.addresses = replace(self.addresses, database=database)
        self.connection = psycopg.connect(self.addresses.database, autocommit=True)
        self.log_path = work_directory / "orderlane.log"

    @contextmanager
    def create_namespace(
        self,
        records: Iterable[Record] = (),
        partitions: int = PARTITIONS,
        lifecycle: str | Path | None = None,
    ) -> Iterator[Settings]:
        """Yields a temporary namespace whose decisions topic contains `records`."""
        name = f"bench{os.getpid()}x{next(_namespace_ids)}"
        settings = Settings(
            kafka=self.addresses.kafka, database=self.addresses.database, namespace=name
        )
        self.initialize_namespace(settings, partitions, lifecycle)
        try:
            send_records(settings, records)
            self.connection.execute("CHECKPOINT")
            yield settings
        finally:
            self.drop_schema(settings)
            admin = Cluster(settings).admin
            # Match a substring, since Quix Streams adds a prefix to its changelog topic names.
            topics = [
                topic for topic in admin.list_topics(timeout=10).topics if f"{name}." in topic
            ]
            for future in admin.delete_topics(topics).values():
                future.result(timeout=60)

    def initialize_namespace(
        self, settings: Settings, partitions: int, lifecycle: str | Path | None
    ) -> None:
        init(partitions, lifecycle=lifecycle, settings=settings)

    def drop_schema(self, settings: Settings) -> None:
        with (
            Database(self.addresses.database, settings.namespace) as database,
            database.transaction() as connection,
        ):
            drop_namespace_schemas(connection, settings.namespace)

    def run_query(self, settings: Settings, statement: str) -> list[tuple]:
        cursor = self.connection.execute(
            sql.SQL(statement).format(ns=sql.Identifier(settings.namespace))
        )
        return cursor.fetchall() if cursor.description else []

    def count_applied(self, settings: Settings) -> int:
        query = "SELECT sum(next_offset)::bigint FROM {ns}.partitions"
        return self.run_query(settings, query)[0][0]

    def wait_until_applied(self, settings: Settings) -> None:
        offsets = Cluster(settings).get_end_offsets(settings.decisions_topic, range(PARTITIONS))
        count_applied = add_stall_timeout(ORDERLANE, lambda: self.count_applied(settings))
        while count_applied() < sum(offsets.values()):
            time.sleep(0.02)

    def wait_for_owners(self, settings: Settings) -> None:
        deadline = time.monotonic() + _STALL_TIMEOUT_SECONDS
        while not all(partition.owner for partition in status(settings=settings)):
            if time.monotonic() > deadline:
                raise SystemExit(f"a partition has no owner after {_STALL_TIMEOUT_SECONDS} s")
            time.sleep(0.1)

    def start_command(
        self,
        settings: Settings,
        *arguments: str,
        program: Sequence[str] = ("-m", "orderlane.cli"),
        **variables: str,
    ) -> subprocess.Popen[bytes]:
        variables |= {
            "ORDERLANE_KAFKA": settings.kafka,
            "ORDERLANE_DATABASE": settings.database,
            "ORDERLANE_NAMESPACE": settings.namespace,
        }
        with self.log_path.open("ab") as log:
            command = [sys.executable, "-P", *program, *arguments]
            return subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)

    def check_exit_status(self, command: subprocess.Popen[bytes], name: str) -> None:
        if command.returncode:
            log = self.log_path.read_text()
            raise SystemExit(f"{name} exited with status {command.returncode}:\n{log[-2000:]}")

    @contextmanager
    def run_system(
        self, system_name: str, settings: Settings, workers: int = 2, **peer_options: int
    ) -> Iterator[RunningSystem]:
        if system_name == ORDERLANE:
            [(partition_count,)] = self.run_query(settings, "SELECT count(*) FROM {ns}.partitions")
            worker_flags = "--workers", str(workers), "--partitions", f"0-{partition_count - 1}"
            process = self.start_command(settings, "process", *worker_flags)
            count_stored = add_stall_timeout(system_name, lambda: self.count_applied(settings))
            outcome_count_query = "SELECT sum(last_sequence)::bigint FROM {ns}.partitions"
            system = RunningSystem(
                process,
                count_stored,
                partition_count,
                lambda: self.run_query(settings, outcome_count_query)[0][0],
            )
        else:
            peer = PEERS[system_name]
            if not peer.uses_orderlane_tables:
                self.drop_schema(settings)
            process = peer.start(settings, self.work_directory / settings.namespace, **peer_options)
            count_stored = add_stall_timeout(
                system_name, lambda: peer.count_stored(self.connection, settings)
            )
            system = RunningSystem(process, count_stored, 0)
        try:
            yield system
        finally:
            stop_process(process)


def add_stall_timeout(system_name: str, count_stored: Callable[[], int]) -> Callable[[], int]:
    """Wraps `count_stored` to exit if the count is unchanged for `_STALL_TIMEOUT_SECONDS`."""
    last_count, last_change_time = None, 0.0

    def count_with_timeout() -> int:
        nonlocal last_count, last_change_time
        if (count := count_stored()) != last_count:
            last_count, last_change_time = count, time.monotonic()
        elif time.monotonic() - last_change_time > _STALL_TIMEOUT_SECONDS:
            raise SystemExit(
                f"{system_name} stalled at {count:,} decisions for {_STALL_TIMEOUT_SECONDS} s"
            )
        return count

    return count_with_timeout


def stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait(_EXIT_TIMEOUT_SECONDS)
