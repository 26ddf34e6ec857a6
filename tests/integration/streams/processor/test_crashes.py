"""A processor killed at any step of the commit sequence loses and duplicates nothing."""

import dataclasses
import signal

import pytest

from orderlane.streams.processor import worker
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.processors import Processor, read_committed_sequences
from tests.support.proxy import DatabaseProxy
from tests.support.traffic import generate_mixed_traffic, take_decisions


@pytest.mark.parametrize(
    ("point", "is_stored", "is_published"),
    [
        pytest.param("before_commit", False, False, marks=pytest.mark.slow),
        ("after_commit", True, False),
        ("after_acknowledgement", True, True),
    ],
)
def test_a_killed_processor_does_not_change_the_result(ns, point, is_stored, is_published):
    ns.send(decisions := take_decisions(generate_mixed_traffic(), 1000))

    processor = Processor(ns, "--partitions", "0-1", lease_seconds=1, interrupt=(point, "SIGKILL"))
    batch = processor.wait_for_interruption()

    assert processor.wait_for_exit() == -signal.SIGKILL
    outbox = ns.execute_sql("SELECT kafka_partition, last_sequence FROM outbox")
    for partition, sequence in batch.items():
        assert (read_committed_sequences(ns)[partition] == sequence) == is_stored
        assert ((partition, sequence) in outbox) == is_stored
        assert (len(set(ns.read_outcome_values(partition))) == sequence) == is_published

    ns.process()

    assert_matches_fault_free_run(ns, decisions)
    posted_actions = ns.execute_sql("SELECT DISTINCT action FROM fact_rows WHERE posted_at > 0")
    assert {"AMEND", "ADJUST", "PAYOUT"} <= {row.action for row in posted_actions}


@pytest.mark.single_server
def test_disconnects_around_commits_do_not_change_the_result(ns, monkeypatch):
    monkeypatch.setattr(worker, "MAX_BATCH", 100)
    ns.send(decisions := take_decisions(generate_mixed_traffic(), 1000))

    with DatabaseProxy(ns.settings.database) as proxy:
        for commit_phase in "after", "before", "after":
            proxy.schedule_disconnect(commit_phase, statement=b"UPDATE order_rows")
        proxy.schedule_disconnect("after", statement=b"SET lease_token")
        proxy.schedule_disconnect("before", statement=b"DELETE FROM outbox")
        proxy.schedule_disconnect("after", statement=b"DELETE FROM outbox")
        ns.process(settings=dataclasses.replace(ns.settings, database=proxy.url))

    assert proxy.disconnect_count == 6
    assert_matches_fault_free_run(ns, decisions)
