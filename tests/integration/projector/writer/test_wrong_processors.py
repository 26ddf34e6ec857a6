"""Mutation tests: the matrix must fail a faulty processor, with a message that names the fault."""

import pytest
from sqlalchemy import text

from orderlane.projector.rules.effects import capacity
from orderlane.projector.storage.leases import Lease
from orderlane.projector.writer import batch_writer
from orderlane.streams.kafka.writer import LogWriter
from tests.support.matrix import transitions
from tests.support.matrix.transitions import run_every_transition

UPDATE_OFFSET = text("""
    UPDATE partitions SET next_offset = :offset, last_sequence = :sequence
    WHERE kafka_partition = :partition_id RETURNING xmin::text::bigint
""")


def update_offset_unfenced(executor, partition, offset, sequence, *_):
    parameters = {"partition_id": partition.kafka_partition, "offset": offset, "sequence": sequence}
    return executor.execute(UPDATE_OFFSET, parameters)


@pytest.mark.single_server
def test_storing_the_offset_outside_the_transaction_is_detected(ns, monkeypatch):
    def store_offset_first(connection, batches):
        with connection.engine.begin() as other_connection:
            other_connection.execute(text(f"SET LOCAL search_path = {ns.name}"))
            for batch in filter(lambda candidate: candidate.entries, batches):
                partition = batch.partition
                partition.next_offset = batch.entries[-1].offset + 1
                update_offset_unfenced(
                    other_connection, partition, partition.next_offset, partition.last_sequence
                )

    with (
        batch_writer.BEFORE_WRITE.inject(store_offset_first),
        pytest.raises(AssertionError, match="a transition was not applied exactly once"),
    ):
        run_every_transition(ns, transitions.process_with_disconnect_before_commit)


@pytest.mark.single_server
def test_publishing_before_the_commit_is_detected(ns):
    writer = LogWriter(ns.settings, ns.settings.outcomes_topic)

    def publish_before_commit(outcome_batches):
        for outcome_batch in outcome_batches:
            writer.write(outcome_batch.kafka_partition, outcome_batch.outcomes)
        while writer.drain(1):
            pass

    with (
        batch_writer.BEFORE_COMMIT.inject(publish_before_commit),
        pytest.raises(AssertionError, match="an outcome was published before its commit"),
    ):
        run_every_transition(ns, transitions.process_with_disconnect_before_commit)


def test_committing_without_a_fence_is_detected(ns, monkeypatch):
    fence = Lease.fence

    def skip_fence(lease, pipeline, updates):
        updates = list(updates)
        # An empty batch only renews the lease. Without fencing, its commit would rewind the
        # partition offset.
        if all(partition.last_sequence == sequence for partition, _, sequence, *_ in updates):
            return fence(lease, pipeline, updates)
        requests = [update_offset_unfenced(pipeline, *update) for update in updates]
        return lambda: next(requests[0].iterate_rows())[0]

    monkeypatch.setattr(Lease, "fence", skip_fence)

    with pytest.raises(AssertionError, match="differs from the first record with its sequence"):
        run_every_transition(ns, transitions.process_with_stale_owner)


def test_a_capacity_entry_for_a_proposal_is_detected(ns, monkeypatch):
    monkeypatch.setattr(capacity, "LEDGER_COUNTERS", ("reserved", "committed", "occupied"))

    with pytest.raises(AssertionError, match="wrong capacity entries"):
        run_every_transition(ns, transitions.process_without_fault)
