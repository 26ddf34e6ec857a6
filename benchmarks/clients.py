"""Benchmarks the client's outbox, with synchronous writes, and `subscribe`."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median
from threading import Event

import psycopg

from orderlane.streams import Client, Settings, subscribe

from .harness import ORDERLANE, Harness, Record, encode_decisions, encode_workload
from .operations import PROCESS_ARGUMENTS, Timing, time_command
from .workload import Decision, Workload

_BATCHED_DECISION_COUNT = 200_000
_BATCH_SIZE = 1000
_SINGLE_DECISION_COUNT = 2000
_ROUND_COUNT = 4
_THREAD_COUNT = 16


def measure_submit(harness: Harness, workload: Workload, backend: str) -> dict[str, float]:
    """Measures submit rates. Timing stops when Kafka has acknowledged every outbox row."""
    decisions = workload.generate_decisions()
    with _create_outbox_namespace(harness, backend) as settings, Client(settings) as client:
        client.submit(next(decisions)).sent()

        def measure_rate(submit, submissions: list, count: int, thread_count: int = 1) -> float:
            chunks = [submissions[index::thread_count] for index in range(thread_count)]
            start_time = time.perf_counter()
            with ThreadPoolExecutor(thread_count) as pool:
                list(
                    pool.map(
                        lambda chunk: [None for submission in chunk if not submit(submission)],
                        chunks,
                    )
                )
            if unsent_count := client.flush():
                raise SystemExit(f"the outbox has {unsent_count:,} rows after flush(), expected 0")
            return count / (time.perf_counter() - start_time)

        batches = [
            list(islice(decisions, _BATCH_SIZE))
            for _ in range(_BATCHED_DECISION_COUNT // _BATCH_SIZE)
        ]
        results = {"batched/s": measure_rate(client.submit_all, batches, sum(map(len, batches)))}
        bare_rates, single_rates, threaded_rates = [], [], []
        for _ in range(_ROUND_COUNT):
            submissions = list(islice(decisions, _SINGLE_DECISION_COUNT))
            bare_rates.append(_measure_bare_commit_rate(harness, backend, submissions))
            single_rates.append(measure_rate(client.submit, submissions, len(submissions)))
            submissions = list(islice(decisions, _SINGLE_DECISION_COUNT))
            threaded_rates.append(
                measure_rate(client.submit, submissions, len(submissions), _THREAD_COUNT)
            )
        results["single/s"] = median(single_rates)
        results[f"bare {backend} commits/s"] = median(bare_rates)
        results["ratio"] = median(
            rate / bare_rate for rate, bare_rate in zip(single_rates, bare_rates, strict=True)
        )
        results[f"from {_THREAD_COUNT} threads/s"] = median(threaded_rates)
    return results | {"ms to outcome": _measure_round_trip(harness, backend)}


def _measure_round_trip(harness: Harness, backend: str) -> float:
    durations = []
    with (
        _create_outbox_namespace(harness, backend) as settings,
        harness.run_system(ORDERLANE, settings),
        Client(settings) as client,
    ):
        for decision in islice(Workload(50, 10, merchants=1, couriers=1).generate_decisions(), 300):
            time.sleep(0.03)
            start_time = time.perf_counter()
            client.submit(decision).outcome()
            durations.append(time.perf_counter() - start_time)
    return median(durations) * 1000


def _measure_bare_commit_rate(harness: Harness, backend: str, decisions: list[Decision]) -> float:
    """Returns the rate of durable one-row commits that store `decisions`, encoded in advance."""
    records = list(encode_decisions(decisions))
    open_table = _open_sqlite_table if backend == "SQLite" else _open_postgres_table
    with open_table(harness) as insert_record:
        start_time = time.perf_counter()
        for record in records:
            insert_record(record)
        return len(records) / (time.perf_counter() - start_time)


@contextmanager
def _open_sqlite_table(harness: Harness) -> Iterator[Callable[[Record], object]]:
    """Yields a function that commits one row in SQLite's fastest durable mode."""
    path = harness.work_directory / "bare.sqlite"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE TABLE IF NOT EXISTS rows (sequence INTEGER PRIMARY KEY, lane TEXT, value BLOB)
        """)
        yield partial(database.execute, "INSERT INTO rows (lane, value) VALUES (?, ?)")


@contextmanager
def _open_postgres_table(harness: Harness) -> Iterator[Callable[[Record], object]]:
    """Yields a function that commits one row in one round trip: prepared, on a reused cursor."""
    with psycopg.connect(harness.addresses.database, autocommit=True) as connection:
        cursor = connection.execute("""
            SET synchronous_commit = on;
            CREATE TABLE bare_commits (
                sequence bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, lane text, value bytea
            )
        """)
        try:
            statement = "INSERT INTO bare_commits (lane, value) VALUES (%s, %s)"
            yield partial(cursor.execute, statement, prepare=True)
        finally:
            connection.execute("DROP TABLE bare_commits")


def measure_outbox_drain(harness: Harness, row_count: int) -> Timing:
    """Times `outbox --send` on `row_count` rows that a client stored while offline."""
    decisions = islice(Workload(orders=row_count // 12 + 1).generate_decisions(), row_count)
    with _create_outbox_namespace(harness, "SQLite") as settings:
        logging.disable(logging.WARNING)
        client = Client(replace(settings, kafka=None, database=None, home=harness.work_directory))
        while batch := list(islice(decisions, 10 * _BATCH_SIZE)):
            client.submit_all(batch)
        stored_count = client.close(0)
        logging.disable(logging.NOTSET)
        if stored_count != row_count:
            raise SystemExit(f"the outbox has {stored_count:,} rows, expected {row_count:,}")
        time_command(harness, settings, "outbox", "--adopt", "--outbox", settings.outbox)
        return time_command(harness, settings, "outbox", "--send", "--outbox", settings.outbox)


def measure_subscribe(harness: Harness, workload: Workload, run_count: int) -> list[float]:
    with harness.create_namespace(encode_workload(workload)) as settings:
        time_command(harness, settings, *PROCESS_ARGUMENTS)
        return [
            _measure_delivery_rate(settings, f"run{run}", workload.decision_count)
            for run in range(run_count)
        ]


def _measure_delivery_rate(settings: Settings, group: str, outcome_count: int) -> float:
    """Returns outcomes per second, including the time to join the consumer group."""
    stop, remaining_count = Event(), outcome_count

    def handle_outcome(outcome: object) -> None:
        nonlocal remaining_count
        if (remaining_count := remaining_count - 1) == 0:
            stop.set()

    start_time = time.perf_counter()
    subscribe(group, handle_outcome, start="earliest", stop=stop, settings=settings)
    return outcome_count / (time.perf_counter() - start_time)


@contextmanager
def _create_outbox_namespace(harness: Harness, backend: str) -> Iterator[Settings]:
    with harness.create_namespace() as settings:
        sqlite_url = f"sqlite:///{harness.work_directory / settings.namespace}.sqlite"
        yield replace(settings, outbox=sqlite_url if backend == "SQLite" else settings.database)
