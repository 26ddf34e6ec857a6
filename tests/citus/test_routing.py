"""A worker follows its shards, falls back to the coordinator, and starts while a node is down."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import text

from orderlane import streams
from orderlane.projector.storage import routing
from orderlane.projector.storage.database import Database
from orderlane.projector.writer import batch_writer, transaction
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.citus import create_role
from tests.support.citus_nodes import (
    kill_node,
    move_shard,
    read_shards,
    read_worker_nodes,
    suspend_node,
)
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.monitoring import Endpoint
from tests.support.processors import Processor
from tests.support.traffic import generate_mixed_traffic, take_decisions

LANES = [find_lane_for_partition(partition_id) for partition_id in range(2)]
ORDER_ROWS_READ = text("""
    SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index
    WHERE CAST(CAST(indrelid AS regclass) AS text) ~ '^order_rows_[0-9]+$'
""")


def is_any_move_blocked():
    query = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    for node in read_worker_nodes():
        with node.connect() as connection:
            if connection.execute(query).fetchone():
                return True
    return False


def test_an_update_reads_one_index_entry_for_each_key_in_a_shard_without_statistics(empty_ns):
    ns, order_count, row_counts = empty_ns, 300, []
    ns.init()
    names = [f"o{index}" for index in range(order_count)]
    ns.send_and_process([build_decision("F-SUBMIT", name, LANES[0]) for name in names])
    load_state, write_batches = transaction.load_batch_state, batch_writer.write_batches

    def load_and_subtract(connection, batches):
        load_state(connection, batches)
        row_counts.append(-connection.scalar(ORDER_ROWS_READ))

    def write_and_add(connection, *arguments):
        outcomes = write_batches(connection, *arguments)
        row_counts.append(connection.scalar(ORDER_ROWS_READ))
        return outcomes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transaction, "load_batch_state", load_and_subtract)
        patch.setattr(batch_writer, "write_batches", write_and_add)
        ns.send_and_process([build_decision("F-CANCEL-C", names[0], LANES[0])])

    assert 0 < sum(row_counts) < 10


def test_an_unreachable_node_address_falls_back_to_the_coordinator(ns, monkeypatch, caplog):
    create_node_handle = Database.create_node_handle
    ns.send(decisions := take_decisions(generate_mixed_traffic(), 500))

    with socket.socket() as closed_socket, monkeypatch.context() as patch:
        closed_socket.bind(("127.0.0.1", 0))
        patch.setattr(routing, "REFRESH_SECONDS", 0.2)
        patch.setattr(
            Database,
            "create_node_handle",
            lambda database, _host, _port, timeout: create_node_handle(
                database, *closed_socket.getsockname(), timeout
            ),
        )
        ns.process()

    node_count = len({shard.node for shard in read_shards(ns).values()})
    assert caplog.text.count("written through the coordinator") == node_count
    assert_matches_fault_free_run(ns, decisions)


def test_the_processor_role_writes_directly_unless_a_node_lacks_its_grants(empty_ns, caplog):
    ns = empty_ns
    url = create_role(ns, "processor", "SELECT, INSERT, UPDATE, DELETE")
    ns.init()

    def count_fallbacks(order_id):
        caplog.clear()
        ns.send([build_decision("F-SUBMIT", order_id, lane) for lane in LANES])
        ns.process(settings=replace(ns.settings, database=url))
        return caplog.text.count("written through the coordinator")

    assert count_fallbacks("first") == 0
    with read_shards(ns)[0].node.connect() as connection:
        connection.execute("SET citus.enable_ddl_propagation = off")
        connection.execute(f'REVOKE SELECT ON ALL TABLES IN SCHEMA "{ns.name}.0" FROM PUBLIC')
    assert count_fallbacks("second") == 1
    ns.init()
    assert count_fallbacks("third") == 0
    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"] * 6


@pytest.mark.timeout(400)
def test_moves_between_a_read_and_its_write_park_nothing_and_the_route_follows(
    empty_ns, monkeypatch
):
    ns, moves, ports = empty_ns, [], []
    ns.init()
    ns.send_and_process([build_decision("F-SUBMIT", "o", LANES[0])])
    decide_batch = transaction.decide_batch

    def move_and_decide(batch):
        if batch.work.entries and len(moves) < 3:
            wait_until(lambda: all(move.done() for move in moves))
            moves.append(pool.submit(move_shard, ns, 0))
            wait_until(lambda: moves[-1].done() or is_any_move_blocked())
        decide_batch(batch)

    def record_port(connection, batches):
        if batches[0].partition.kafka_partition == 0:
            ports.append(connection.engine.url.port)

    monkeypatch.setattr(transaction, "decide_batch", move_and_decide)
    with (
        ThreadPoolExecutor(1) as pool,
        batch_writer.BEFORE_WRITE.inject(record_port),
        ns.run_worker_thread(),
    ):
        [outcome] = ns.send([build_decision("F-CANCEL-C", "o", LANES[0])], wait=True).outcomes
        assert outcome.status == "applied"
        moves[-1].result()
        target = move_shard(ns, 0)
        wait_until(lambda: ports[-1] == target.port)
    ns.assert_consistent()


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("inject_fault", [kill_node, suspend_node])
def test_a_processor_starts_and_status_reports_while_a_node_is_unavailable(
    ns, inject_fault, tmp_path
):
    endpoint = Endpoint(tmp_path / "port")
    ns.send([build_decision("F-SUBMIT", "o", lane) for lane in LANES])

    with inject_fault(read_shards(ns)[0].node):
        ns.process(partitions=[1])
        assert [outcome.partition for outcome in ns.read_outcomes()] == [1]
        ns.send([build_decision("F-CANCEL-C", "o", LANES[1])])
        processor = Processor(ns, "--partitions=0-1", *endpoint.flags)
        wait_until(lambda: len(ns.read_outcomes()) == 2)
        endpoint.wait_for_health("stalled", "partitions [0] are unavailable")
        wait_until(lambda: endpoint.get_reported_partitions() == {"1"})
        result = ns.run_command("status")
        assert result.returncode == 1 and "partition 0 is unavailable: node " in result.stdout
        assert "partition 1 is unavailable" not in result.stdout

    ns.wait_until_idle()
    endpoint.wait_for_health("idle")
    assert processor.terminate() == 0
    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"] * 3


@pytest.mark.slow
def test_a_disabled_durability_setting_of_a_node_is_reported(ns):
    node = read_shards(ns)[0].node
    expected_text = f"PostgreSQL node {node.host}:{node.port} has fsync=off"

    with node.connect() as connection:
        try:
            connection.execute("ALTER SYSTEM SET fsync = off")
            connection.execute("SELECT pg_reload_conf()")
            wait_until(lambda: expected_text in "".join(streams.weaknesses(settings=ns.settings)))
        finally:
            connection.execute("ALTER SYSTEM RESET fsync")
            connection.execute("SELECT pg_reload_conf()")
