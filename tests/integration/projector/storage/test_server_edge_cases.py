"""Tests edge cases in the behaviour of Kafka, PostgreSQL and their drivers."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event

import pytest
from confluent_kafka import Consumer

from orderlane import streams
from orderlane.projector.storage import server
from orderlane.projector.storage.database import Database, get_driver_connection
from orderlane.projector.storage.leases import Lease
from orderlane.schemas.errors import OrderlaneError
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.history import JSON_HEADERS, encode_as_json
from tests.support.processors import Processor, read_lease_owner_pids
from tests.support.proxy import Proxy, receive_chunks

LANE = find_lane_for_partition(0)


def test_a_record_with_a_crc_error_is_not_applied(ns, caplog):
    ns.produce(
        0, encode_as_json(build_decision("F-SUBMIT", lane=LANE, tip=74873)), LANE, JSON_HEADERS
    )
    [segment] = ns.servers.kafka.data_directory.glob(f"{ns.settings.decisions_topic}-0/*.log")
    position = segment.read_bytes().rindex(b"4873")  # Compression preserves these bytes.

    def write_digit(digit):
        with segment.open("r+b") as file:
            file.seek(position)
            file.write(digit)

    write_digit(b"9")
    with ns.run_worker_thread():
        wait_until(lambda: "CRC" in caplog.text or ns.execute_sql("SELECT 1 FROM orders"))
        write_digit(b"4")
        ns.wait_until_idle()

    assert [outcome.tip for outcome in ns.read_outcomes()] == [74873]


def test_the_session_datestyle_does_not_affect_results(ns):
    ns.send_and_process([build_decision("F-SUBMIT", "o", LANE)])
    options = "-c%20DateStyle%3DGerman%20-c%20IntervalStyle%3Diso_8601"
    foreign_settings = replace(ns.settings, database=f"{ns.settings.database}?options={options}")

    assert streams.show("o", settings=foreign_settings) == streams.show("o", settings=ns.settings)


def test_an_oversized_index_row_parks_only_its_operation(ns):
    ns.execute_sql("CREATE INDEX ON fact_rows (CAST(metadata AS text)) WHERE status = 'applied'")
    oversized_decision = build_decision(
        "F-SUBMIT", "wide", LANE, metadata={"note": secrets.token_hex(5000)}
    )

    outcomes = ns.send_and_process([oversized_decision, build_decision("F-SUBMIT", "next", LANE)])

    assert [outcome.status for outcome in outcomes] == ["parked", "applied"]


@pytest.mark.single_server
def test_a_deferred_constraint_violation_parks_only_its_operation(ns):
    ns.execute_sql("ALTER TABLE order_rows ADD UNIQUE (payment_ref) DEFERRABLE INITIALLY DEFERRED")
    references = {"first": "card", "second": "card", "third": "cash"}

    outcomes = ns.send_and_process(
        [
            build_decision("F-SUBMIT", name, LANE, payment_ref=payment_ref)
            for name, payment_ref in references.items()
        ]
    )

    assert [outcome.status for outcome in outcomes] == ["applied", "parked", "applied"]


def test_init_rejects_an_unsupported_postgresql_version(empty_ns, monkeypatch):
    [(version,)] = empty_ns.execute_sql("SHOW server_version_num")
    monkeypatch.setattr(
        server, "MIN_POSTGRES_VERSION", required_version := int(version) // 10_000 + 1
    )

    with pytest.raises(OrderlaneError, match=f"PostgreSQL {required_version} or later"):
        empty_ns.init()


class DiscardingProxy(Proxy):
    """Discards all bytes once `is_discarding` is set, which TCP keepalive does not detect."""

    def __init__(self, url):
        self.is_discarding = Event()
        super().__init__(url)

    def _copy_bytes(self, source, target):
        for data in receive_chunks(source):
            if not self.is_discarding.is_set():
                target.sendall(data)


@pytest.mark.slow
@pytest.mark.single_server
def test_a_worker_that_hangs_on_the_database_loses_its_partitions_to_a_peer(ns):
    direct_settings = ns.settings
    with DiscardingProxy(direct_settings.database) as proxy:
        ns.settings = replace(direct_settings, database=proxy.url)
        blocked_processor = Processor(ns)
        ns.settings = direct_settings
        peer = Processor(ns)
        wait_until(lambda: set(read_lease_owner_pids(ns)) == {blocked_processor.pid, peer.pid})

        proxy.is_discarding.set()

        wait_until(lambda: read_lease_owner_pids(ns) == [peer.pid] * 2, 60)


def test_a_worker_logs_the_cause_of_a_rejected_group_join(ns, caplog):
    config = {"group.id": f"{ns.name}.processor", "partition.assignment.strategy": "range"}
    with closing(Consumer({"bootstrap.servers": ns.settings.kafka} | config)) as foreign_consumer:
        foreign_consumer.subscribe([ns.settings.decisions_topic])
        wait_until(lambda: foreign_consumer.poll(0.1) or foreign_consumer.assignment())

        with ns.run_worker_thread(partitions=None):
            wait_until(lambda: "Inconsistent group protocol" in caplog.text, 20)


def test_a_terminated_connection_is_reported_with_the_server_message(ns):
    with Database(ns.settings.database, ns.name) as database:
        with database.transaction() as connection:
            pid = get_driver_connection(connection).info.backend_pid
        ns.execute_sql("SELECT pg_terminate_backend(%s::integer, 60000)", pid)

        with pytest.raises(OrderlaneError, match="administrator command"), database.transaction():
            pass
        with database.transaction() as connection:
            assert get_driver_connection(connection).info.backend_pid != pid


@pytest.mark.single_server
def test_concurrent_renewals_of_one_lease_both_succeed(ns):
    lease = Lease(60)

    def renew_lease():
        with database.transaction() as connection:
            lease.renew(connection, partitions)

    with Database(ns.settings.database, ns.name) as database, ThreadPoolExecutor(1) as pool:
        with database.transaction() as connection:
            partitions = lease.acquire(connection, [0])
        with database.transaction() as connection:
            lease.renew(connection, partitions)
            second = pool.submit(renew_lease)
            wait_until(lambda: ns.execute_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))

        assert second.exception() is None
