"""A batch reads only the part of an order's pending queue that it processes."""

import pytest

from orderlane import streams
from orderlane.projector.storage import pending
from tests.support.decisions import build_decision
from tests.support.matrix.commands import get_pending_ids, resume
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption


@pytest.fixture
def loaded_sizes(monkeypatch):
    """The size in bytes of each pending decision that is read from the database."""
    sizes, decode = [], pending.decode_record

    def decode_and_record(value):
        sizes.append(len(value))
        return decode(value)

    monkeypatch.setattr(pending, "decode_record", decode_and_record)
    return sizes


def test_large_waiting_decisions_are_read_without_their_metadata(ns, loaded_sizes):
    metadata = {"note": "x" * 40_000}
    waiting_decisions = [
        build_decision("F-PREPARE", wait_seconds=3600, metadata=metadata) for _ in range(256)
    ]
    ns.send_and_process([build_decision("F-SUBMIT"), *waiting_decisions])
    loaded_sizes.clear()

    ns.send_and_process([build_decision("F-PICKUP") for _ in range(200)])

    assert 0 < sum(loaded_sizes) < 200_000
    [_, prepare_outcome] = ns.send_and_process([build_decision("F-MERCHANT-ACCEPT")])
    assert (prepare_outcome.status, prepare_outcome.metadata) == ("applied", metadata)
    query = "SELECT metadata FROM operation_facts WHERE operation_id = %s"
    assert ns.execute_sql(query, prepare_outcome.operation_id) == [(metadata,)]
    assert streams.rebuild(settings=ns.settings).passed


@pytest.mark.slow
def test_a_decision_behind_parked_operations_reads_only_the_first(ns, loaded_sizes):
    ns.send_and_process([build_decision("F-SUBMIT")])
    corrupt_lanes(ns, "evidence", ["mitte"])
    ns.send_and_process(
        [build_decision("F-MERCHANT-ACCEPT", operation_id="first", metadata={"n": "1"})]
    )
    repair_corruption(ns, "evidence", ["mitte"])
    ns.send_and_process([build_decision("F-PICKUP") for _ in range(1000)])
    loaded_sizes.clear()

    [blocked_outcome] = ns.send_and_process([build_decision("F-PREPARE")])

    assert (blocked_outcome.reason, len(loaded_sizes)) == ("blocked", 1)
    with ns.run_worker_thread():
        resume(ns, "first")
    assert (get_pending_ids(ns), ns.execute_sql("SELECT state FROM orders")) == (
        [],
        [("preparing",)],
    )
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed
