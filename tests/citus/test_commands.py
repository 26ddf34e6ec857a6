"""The commands, the policies and a client's outbox, where Citus differs from one server."""

import socket
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pytest
from sqlalchemy import create_engine, text

from orderlane import streams
from orderlane.projector.queries import payout_plan
from orderlane.projector.queries.ledger import Period, read_balances
from orderlane.projector.storage.database import Database
from orderlane.schemas.errors import UnavailableError
from orderlane.streams.policies.timers import Timers
from orderlane.streams.projection import open_snapshot
from tests.support.citus_nodes import kill_node, read_shards, suspend_node
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.payouts import build_party_decision, send_at_times
from tests.support.policies.driver import PolicyDriver, get_order_states
from tests.support.policies.workers import Worker

LANES = find_lane_for_partition(0), find_lane_for_partition(1)


def credit_merchants(ns, amounts):
    """Credits merchant `m<amount>` with each amount, alternating between the two partitions."""
    decisions = [
        build_party_decision("PAY-IN", amount, LANES[index % 2], merchant_id=f"m{amount}")
        for index, amount in enumerate(amounts)
    ]
    send_at_times(ns, {"2025-03-10T12:00:00Z": decisions})


def test_payouts_omits_no_balance_of_a_shard_that_moves_during_the_plan(empty_ns, monkeypatch):
    ns = empty_ns
    ns.init()
    credit_merchants(ns, [100, 200])
    ns.process()
    shards, read_party_balances = read_shards(ns), payout_plan.read_party_balances

    def move_shard_and_read(*arguments):
        monkeypatch.setattr(payout_plan, "read_party_balances", read_party_balances)
        statement = "SELECT citus_move_shard_placement(%s, %s, %s, %s, %s, 'block_writes')"
        ns.execute_sql(statement, shards[1].shard_id, *shards[1].node, *shards[0].node)
        return read_party_balances(*arguments)

    monkeypatch.setattr(payout_plan, "read_party_balances", move_shard_and_read)
    with ns.run_worker_thread():
        result = streams.payouts(
            "default", through="2025-03-31", confirm=lambda _: True, settings=ns.settings
        )

    assert read_shards(ns)[1].node == shards[0].node
    assert (result.applied, result.passed) == (2, True)
    paid_amounts = ns.execute_sql("SELECT party, amount FROM payouts ORDER BY 1")
    assert paid_amounts == [("m100", 100), ("m200", 200)]


@pytest.mark.parametrize("start_day", [1, 10], ids=["whole_ledger", "period"])
def test_balances_of_different_shards_are_ordered_by_magnitude(ns, start_day):
    early_credit = build_party_decision("PAY-IN", 1, LANES[1], courier_id="c")
    send_at_times(ns, {"2025-03-05T12:00:00Z": [early_credit]})
    credit_merchants(ns, [100, 200, 300, 400])
    ns.process()
    bounds = datetime(2025, 3, start_day, tzinfo=UTC), datetime(2025, 4, 1, tzinfo=UTC)

    with open_snapshot(ns.settings) as connection:
        balances = list(read_balances(connection, Period(*bounds, account="merchant")))

    assert [balance.party for balance in balances] == ["m400", "m300", "m200", "m100"]


def test_an_outbox_on_the_coordinator_commits_with_a_write_to_several_nodes(ns):
    ns.execute_sql("CREATE TABLE checkouts (id integer)")
    ns.execute_sql("SELECT create_distributed_table('checkouts', 'id', shard_count => 2)")
    insertion = text(f"INSERT INTO {ns.name}.checkouts SELECT generate_series(1, 20)")
    engine = create_engine(ns.settings.database.replace("postgresql:", "postgresql+psycopg:"))
    settings = replace(ns.settings, outbox=ns.settings.database)

    with ns.run_worker_thread(), streams.Client(settings) as client, engine.connect() as connection:
        for order_id, end_transaction in (
            ("aborted", connection.rollback),
            ("committed", connection.commit),
        ):
            connection.execute(insertion)
            receipt = client.submit(build_decision("F-SUBMIT", order_id), connection=connection)
            end_transaction()
        assert receipt.outcome(timeout=60).status == "applied"
    engine.dispose()

    assert get_order_states(ns) == {"committed": "submitted"}
    assert ns.execute_sql("SELECT count(*) FROM checkouts") == [(20,)]


def create_due_orders(ns):
    """Stores one order on each partition, whose id is its lane and whose activation is due."""
    ns.init()
    ns.send_and_process([build_decision("F-SCH-CREATE", lane, lane) for lane in LANES])


def test_a_policy_reads_through_the_coordinator_if_it_cannot_reach_the_nodes(empty_ns, monkeypatch):
    create_due_orders(empty_ns)
    create_node_handle = Database.create_node_handle

    with (
        socket.socket() as unreachable,
        closing((timers := PolicyDriver(empty_ns, Timers())).runner),
    ):
        unreachable.bind(("127.0.0.1", 0))  # The socket does not listen, so it refuses connections.
        address = unreachable.getsockname()
        monkeypatch.setattr(
            Database, "create_node_handle", lambda self, *_: create_node_handle(self, *address, 1)
        )

        assert timers.run_round() == 2


@pytest.mark.slow
@pytest.mark.parametrize("inject_fault", [kill_node, suspend_node])
def test_a_policy_skips_only_the_partitions_of_an_unavailable_node(empty_ns, inject_fault):
    ns = empty_ns
    create_due_orders(ns)
    timers = PolicyDriver(ns, Timers())

    with inject_fault(read_shards(ns)[0].node):
        assert timers.run_round() == 1
        [error] = timers.runner.shard_reader.errors.values()
        assert str(error).startswith("partitions [0] are unavailable")

    wait_until(timers.run_round)
    assert timers.runner.shard_reader.errors == {}
    timers.runner.close()
    ns.process()
    activations = ns.execute_sql("SELECT order_id FROM order_events WHERE edge = 'F-SCH-ACT'")
    assert sorted(activations) == sorted((lane,) for lane in LANES)


@pytest.mark.slow
def test_policies_start_and_a_lane_is_readable_while_another_node_is_down(empty_ns, tmp_path):
    ns = empty_ns
    create_due_orders(ns)
    show_order = partial(streams.show, settings=ns.settings)

    with kill_node(read_shards(ns)[0].node), ns.run_worker_thread(partitions=[1]):
        worker = Worker(ns, tmp_path, "--timers")
        worker.wait_until(lambda: show_order(LANES[1], lane=LANES[1]).order["version"] == 2)
        assert streams.pending(lane=LANES[1], settings=ns.settings) == []
        with pytest.raises(UnavailableError):
            show_order(LANES[0], lane=LANES[0])
        assert worker.terminate() == 0
