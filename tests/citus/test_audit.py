"""`verify`, `replay` and `rebuild` are correct for rows outside their shard, and across a move."""

import pytest

from orderlane import streams
from orderlane.projector.audit import verifier
from orderlane.projector.storage.selection import Selection
from orderlane.projector.storage.shards import ShardMoved
from orderlane.streams.admin import dead_letters, rebuild, verify
from orderlane.streams.admin.audit import decisions
from orderlane.streams.projection import open_snapshot
from tests.support.citus_nodes import move_shard
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.fault_injection import read_projected_rows
from tests.support.history import JSON_HEADERS, LANES, encode_as_json


@pytest.fixture
def ns(empty_ns):
    """Returns a namespace with one order in each partition. No other test reuses its shards."""
    empty_ns.init()
    empty_ns.send_and_process(
        [decision for lane in LANES for decision in build_decisions(MERCHANT_ACTIONS, lane=lane)]
    )
    return empty_ns


def move_shard_before_first_call(ns, monkeypatch, module, function_name):
    """Moves partition 0 inside the caller's snapshot. Returns a list with one item per call."""
    function, calls = getattr(module, function_name), []

    def call_after_move(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            move_shard(ns, 0)
        return function(*arguments)

    monkeypatch.setattr(module, function_name, call_after_move)
    return calls


def test_a_snapshot_that_lost_a_shard_raises_instead_of_passing(ns, monkeypatch):
    ns.execute_sql("UPDATE order_rows SET version = 7 WHERE kafka_partition = 0")
    move_shard_before_first_call(ns, monkeypatch, verify, "check_ledger")

    with open_snapshot(ns.settings) as connection:
        with pytest.raises(ShardMoved, match="moved partition 0"):
            verify.verify_snapshot(connection)
        assert verifier.count_rows(connection, Selection()) == (1, 4)


def test_verify_repeats_only_the_task_whose_shard_moved(ns, monkeypatch):
    ns.execute_sql("UPDATE order_rows SET tip = 7 WHERE kafka_partition = 0")
    expected_result = streams.verify(settings=ns.settings)
    calls = move_shard_before_first_call(ns, monkeypatch, verify, "check_ledger")

    assert streams.verify(settings=ns.settings) == expected_result
    assert (len(expected_result.findings), len(calls)) == (1, 3)


def test_replay_repeats_only_the_partition_that_moved(ns, monkeypatch):
    calls = move_shard_before_first_call(ns, monkeypatch, decisions, "_find_start_position")

    result = streams.replay(settings=ns.settings)

    assert (result.findings, result.records, len(calls)) == ([], 10, 3)


@pytest.mark.parametrize(("resend", "standing"), [(False, "resendable"), (True, "resent")])
def test_dead_letters_repeats_a_snapshot_during_which_a_shard_moved(
    ns, monkeypatch, resend, standing
):
    decision = build_decision("F-SUBMIT", "misrouted", LANES[1])
    ns.produce(0, encode_as_json(decision), LANES[1], JSON_HEADERS)
    ns.process()
    calls = move_shard_before_first_call(ns, monkeypatch, dead_letters, "_classify_chunks")

    [report] = streams.dead_letters(resend=resend, settings=ns.settings)

    assert (report.operation_id, report.standing, len(calls)) == (
        decision["operation_id"],
        standing,
        2,
    )
    ns.process()
    assert len(ns.execute_sql("SELECT 1 FROM orders WHERE order_id = 'misrouted'")) == resend


def test_rebuild_repeats_a_comparison_during_which_a_shard_moved(ns, monkeypatch):
    ns.execute_sql("UPDATE order_rows SET tip = 7 WHERE kafka_partition = 0")
    calls = move_shard_before_first_call(ns, monkeypatch, rebuild, "find_row_differences")

    result = streams.rebuild(settings=ns.settings)

    assert [(row.partition, row.columns) for row in result.differences] == [(0, ["tip"])]
    assert len(calls) == 2


def test_a_row_of_an_unknown_partition_is_reported_and_repaired(ns, tmp_path):
    rows_before = read_projected_rows(ns)
    ns.execute_sql("""
        CREATE TEMPORARY TABLE extra AS SELECT * FROM order_rows WHERE kafka_partition = 0;
        UPDATE extra SET kafka_partition = 9;
        INSERT INTO order_rows TABLE extra
    """)

    for lane, expected_count in (None, 1), (LANES[0], 1), (LANES[1], 0):
        findings = streams.verify(lane=lane, settings=ns.settings).findings
        assert [(row.rule, row.name) for row in findings] == [
            ("shard", "partition 9")
        ] * expected_count
    result = streams.rebuild(repair=True, settings=ns.settings)

    assert [(row.kind, row.partition) for row in result.repaired] == [("extra", 9)]
    assert read_projected_rows(ns) == rows_before
    # `erase` and `checkpoint` read the copy through a shard schema.
    query = f"""SELECT content ->> 'kafka_partition' FROM "{ns.name}.0".replaced_rows"""
    assert ns.execute_sql(query) == [("9",)]
    streams.checkpoint(tmp_path, settings=ns.settings)


def test_a_view_that_differs_from_its_shard_copies_is_reported(ns):
    [(definition,)] = ns.execute_sql("SELECT pg_get_viewdef('balances')")
    definition = definition.replace("NOT historical", "historical")
    ns.execute_sql(f"CREATE OR REPLACE VIEW balances AS {definition}")

    findings = streams.verify(settings=ns.settings).findings

    assert [(row.name, "view balances differs" in row.problem) for row in findings] == [
        ("partition 0", True),
        ("partition 1", True),
    ]
