"""Records that are decoded during a commit are returned once, in order, by the next batch."""

from contextlib import closing

import pytest

from orderlane.projector.storage.database import Database, get_driver_connection
from orderlane.projector.storage.partitions import read_partitions
from orderlane.schemas.errors import UnavailableError
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.processor.batch_reader import BatchReader
from orderlane.streams.processor.record_decoder import EntryDecoder
from tests.support.decisions import set_courier
from tests.support.deployment import wait_until

pytestmark = pytest.mark.single_server

LIMIT = 10


@pytest.fixture
def backlog(ns):
    """Yields a reader that has just returned a full batch, its partition and its next offset."""
    ns.send([set_courier() for _ in range(10 * LIMIT)])
    with Database(ns.settings.database, ns.name) as database, database.transaction() as connection:
        partitions = read_partitions(connection)
    partition = partitions[max(ns.get_status(), key=lambda status: status.lag).partition]
    with closing(BatchReader(Cluster(ns.settings), None)) as reader:
        reader.start(partition)
        offsets = []
        while len(batch_offsets := read_offsets(reader)) < LIMIT:
            offsets += batch_offsets
        yield reader, partition, len(offsets) + LIMIT


def read_offsets(reader, limit=LIMIT):
    batches = reader.read_batch(5, limit).values()
    return [entry.offset for batch in batches for entry in batch.entries]


def read_ahead_fully(reader):
    wait_until(reader.read_ahead)
    while reader.read_ahead():
        pass


def test_at_most_half_of_the_next_batch_is_read_ahead(backlog):
    reader, _, next_offset = backlog

    read_ahead_fully(reader)

    assert read_offsets(reader, limit=1) == list(range(next_offset, next_offset + LIMIT // 2))
    assert wait_until(lambda: read_offsets(reader))[0] == next_offset + LIMIT // 2


def test_a_restarted_partition_discards_the_records_that_were_read_ahead(backlog):
    reader, partition, _ = backlog
    read_ahead_fully(reader)

    reader.stop([partition.kafka_partition])
    reader.start(partition)

    assert wait_until(lambda: read_offsets(reader, limit=1)) == [partition.next_offset]


def test_an_error_while_reading_ahead_is_raised_by_the_next_read(backlog, monkeypatch):
    reader, errors = backlog[0], []

    def fail_decoding(*_):
        errors.append(UnavailableError("the registry is down"))
        raise errors[0]

    with monkeypatch.context() as patch:
        patch.setattr(EntryDecoder, "decode", fail_decoding)
        wait_until(lambda: not reader.read_ahead() and errors)

    with pytest.raises(UnavailableError, match="the registry is down"):
        read_offsets(reader)


def test_the_idle_task_runs_only_during_its_own_transaction(ns):
    calls = []
    with Database(ns.settings.database, ns.name) as database:
        with database.transaction() as connection:
            driver = get_driver_connection(connection)
            driver.idle_task = lambda: calls.append(None) or True
            driver.execute("SELECT pg_sleep(0.3)")
        call_count = len(calls)
        with database.transaction() as connection:
            get_driver_connection(connection).execute("SELECT pg_sleep(0.05)")

    assert len(calls) == call_count > 0
