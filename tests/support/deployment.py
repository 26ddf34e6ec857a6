"""A test namespace on the real servers, with helpers to drive and inspect it."""

import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from threading import Event, Thread

import psycopg
from confluent_kafka import Producer
from psycopg.rows import namedtuple_row

from orderlane import streams
from orderlane.schemas.outcome import CONTROL, decode_outcome
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.reader import scan_partition
from tests.support import citus
from tests.support.fork_server import run_forked_command

ORDERLANE = [sys.executable, "-P", "-m", "orderlane.cli"]

# A statement that matches has no side effect, and does not depend on its session.
_PLAIN_READ = re.compile(r"\s*(SELECT|TABLE)\b(?!.*(pg_|_setting|set_config))", re.DOTALL)


def wait_until(condition, seconds=90):
    """Polls `condition` and returns its first truthy result. Fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        started_at = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"{condition} was still false after {seconds} s"
        # Poll a slow condition less often, since it competes for CPU with the work that it awaits.
        time.sleep(min(max(2 * (time.monotonic() - started_at), 0.03), 0.15))


class Deployment:
    def __init__(self, servers, *, is_local=False, name=None):
        """With `is_local`, the projection is on the PostgreSQL of `servers` even in a Citus run."""
        self.servers = servers
        addresses = servers.up()
        self._database = addresses.database if is_local or not citus.DATABASE else citus.DATABASE
        self.name = name or f"t{secrets.token_hex(5)}"
        self.settings = streams.Settings(
            kafka=addresses.kafka, database=self._database, namespace=self.name
        )
        self.cluster = Cluster(self.settings)
        self.partitions = range(0)
        self._children = []
        self._idle_connections = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_children()
        self._close_idle_connections()
        if self._database == citus.DATABASE:
            citus.drop_namespace(self.name)

    def kill_children(self):
        while self._children:
            child = self._children.pop(0)
            child.kill()
            child.communicate()

    def init(self, partitions=2):
        streams.init(partitions, settings=self.settings)
        self.partitions = range(partitions)

    def send(self, decisions, **options):
        return streams.send(decisions, settings=self.settings, **options)

    def produce(self, partition, values, key=None, headers=None):
        """Produces raw `values` to the decisions topic, as a third-party producer would."""
        producer = Producer({"bootstrap.servers": self.settings.kafka, "enable.idempotence": True})
        for value in values:
            producer.produce(self.settings.decisions_topic, value, key, partition, headers=headers)
        assert producer.flush(60) == 0

    def process(self, **options):
        """Applies and publishes the whole backlog, in this process."""
        options = {"partitions": self.partitions, "settings": self.settings, **options}
        streams.process(until_idle=True, **options)

    def send_and_process(self, decisions):
        """Sends and processes `decisions`. Returns the new outcomes, ordered by partition."""
        known_keys = {(outcome.partition, outcome.sequence) for outcome in self.read_outcomes()}
        self.send(decisions)
        self.process()
        return [
            outcome
            for outcome in self.read_outcomes()
            if (outcome.partition, outcome.sequence) not in known_keys
        ]

    @contextmanager
    def run_worker_thread(self, **options):
        """Runs a worker on a thread of this process until the block exits."""
        stop, errors = Event(), []
        options = {"partitions": self.partitions, "settings": self.settings, **options}

        def run_worker():
            try:
                streams.process(stop=stop, **options)
            except BaseException as error:
                errors.append(error)

        thread = Thread(target=run_worker, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(60)
            if errors:
                raise errors[0]

    def wait_until_idle(self):
        wait_until(
            lambda: not any(row.lag or row.outbox or row.unavailable for row in self.get_status())
        )

    def get_status(self):
        return streams.status(settings=self.settings)

    @property
    def environment(self):
        return os.environ | {
            "ORDERLANE_KAFKA": self.settings.kafka,
            "ORDERLANE_DATABASE": self.settings.database,
            "ORDERLANE_NAMESPACE": self.name,
        }

    def run_command(self, *arguments, input=""):
        """Runs `orderlane` with `arguments` and waits for it to exit."""
        return run_forked_command(arguments, self.environment, input)

    def start_process(self, *arguments, program=ORDERLANE, **options):
        """Starts `program` as a child process, which is killed when the test ends."""
        child = subprocess.Popen([*program, *arguments], **{"env": self.environment, **options})
        self._children.append(child)
        return child

    def connect(self):
        """Connects directly to PostgreSQL, even if `settings` point at a pooler."""
        return psycopg.connect(
            self._database,
            autocommit=True,
            row_factory=namedtuple_row,
            options=f"-c search_path={self.name}",
        )

    def execute_sql(self, statement, *parameters):
        """Executes `statement` in the namespace's schema, and returns its rows.

        Consecutive plain reads share a connection, because connecting costs more than most reads.
        Any other statement, and every statement on Citus, runs on a new connection.
        """
        if self._database == citus.DATABASE or not _PLAIN_READ.match(statement):
            self._close_idle_connections()
            with self.connect() as connection:
                cursor = connection.execute(statement, parameters or None)
                return cursor.fetchall() if cursor.description else []
        # The test may have terminated the idle connection, or restarted the server.
        if connection := self._pop_idle_connection():
            with suppress(psycopg.OperationalError):
                return self._read_rows(connection, statement, parameters)
        return self._read_rows(self.connect(), statement, parameters)

    def _read_rows(self, connection, statement, parameters):
        try:
            rows = connection.execute(statement, parameters or None, prepare=False).fetchall()
        except BaseException:
            connection.close()
            raise
        self._idle_connections.append(connection)
        return rows

    def _pop_idle_connection(self):
        with suppress(IndexError):  # A prior length check would race with other threads.
            return self._idle_connections.pop()

    def _close_idle_connections(self):
        while connection := self._pop_idle_connection():
            connection.close()

    def read_outcome_values(self, partition):
        """Returns every value on `partition` of the outcomes topic, including duplicates."""
        topic = self.settings.outcomes_topic
        end = self.cluster.get_end_offsets(topic, [partition])[partition]
        return [
            message.value()
            for chunk in scan_partition(self.settings, topic, partition, 0, end)
            for message in chunk
        ]

    def read_outcomes(self, control=False):
        """Returns deduplicated outcomes. Asserts sequence order and byte-identical duplicates."""
        outcomes = []
        for partition in self.partitions:
            unique_values = []
            for value in self.read_outcome_values(partition):
                outcome = decode_outcome(value, self.name)
                if outcome.sequence <= len(unique_values):
                    assert value == unique_values[outcome.sequence - 1], (
                        f"{outcome} differs from the first record with its sequence"
                    )
                    continue
                assert outcome.sequence == len(unique_values) + 1, (
                    f"{outcome}: expected sequence {len(unique_values) + 1}"
                )
                unique_values.append(value)
                if control or outcome.status != CONTROL:
                    outcomes.append(outcome)
        return outcomes

    def assert_consistent(self, ready=False):
        """Asserts that rows match each other and both topics, and all outcomes are published."""
        verification = streams.verify(ready=ready, settings=self.settings)
        assert verification.findings + verification.readiness_findings == []
        assert streams.replay(settings=self.settings).findings == []
        [(committed_count,)] = self.execute_sql("SELECT sum(last_sequence) FROM partitions")
        assert len(self.read_outcomes(control=True)) == committed_count
