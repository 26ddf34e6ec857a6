"""Compares Kafka, a worker and PostgreSQL with the independent model on random streams."""

from collections import Counter, defaultdict
from contextlib import nullcontext
from itertools import chain

import pytest
from confluent_kafka import Producer, murmur2

from orderlane.projector.writer import batch_writer, cache
from orderlane.schemas.codecs.records import decode_record
from orderlane.schemas.messages.control import Configuration
from orderlane.schemas.times import to_datetime
from orderlane.streams.kafka.reader import scan_partition
from orderlane.streams.processor import worker
from tests.support.history import JSON_HEADERS
from tests.support.model import Model
from tests.support.model_rows import COLUMNS, build_model_rows, extract_modelled_fields
from tests.support.rules import encode_avro_record, encode_json_record
from tests.support.traffic import DAY, generate_random_stream

LANE_COUNT, STREAM_LENGTH = 10, 400


def build_partition_logs(seed):
    """Returns each partition's decisions, with lanes interleaved. No wait expires in the test."""
    streams = defaultdict(list)
    for lane in (f"lane-{index}" for index in range(LANE_COUNT)):
        stream = generate_random_stream(f"{seed} {lane}", STREAM_LENGTH, lane, waits=(0, DAY))
        streams[murmur2(lane.encode(), 2)].append([decision for decision, _ in stream])
    return {
        index: list(chain(*zip(*lane_streams, strict=True)))
        for index, lane_streams in streams.items()
    }


def send_round(ns, producer, logs, round_index, rounds):
    """Produces Avro and JSON directly, because `send` would reject the invalid decisions."""
    for partition, log in logs.items():
        for index in range(
            len(log) * round_index // rounds, len(log) * (round_index + 1) // rounds
        ):
            encode, headers = (
                (encode_avro_record, None) if index % 5 < 3 else (encode_json_record, JSON_HEADERS)
            )
            value, key = encode(log[index]), log[index]["lane"]
            producer.produce(ns.settings.decisions_topic, value, key, partition, headers=headers)
    assert producer.flush(60) == 0


def iter_positions(ns, partition):
    """Yields the offset and broker timestamp of each decision."""
    topic = ns.settings.decisions_topic
    end = ns.cluster.get_end_offsets(topic, [partition])[partition]
    for message in chain.from_iterable(scan_partition(ns.settings, topic, partition, 0, end)):
        if message.headers() or not isinstance(decode_record(message.value()), Configuration):
            yield message.offset(), to_datetime(message.timestamp()[1] * 1000)


@pytest.mark.parametrize(
    ("workers", "rounds"),
    [
        ("fresh each round", 5),
        pytest.param("one throughout", 12, marks=pytest.mark.slow),
        pytest.param("evicting", 1, marks=pytest.mark.slow),
    ],
)
def test_outcomes_and_views_agree_with_the_model(ns, monkeypatch, workers, rounds):
    if workers == "evicting":
        monkeypatch.setattr(worker, "MAX_BATCH", 40)
        monkeypatch.setattr(batch_writer, "LOADS_PER_EVICTION", 1)
        monkeypatch.setattr(cache, "MAX_ORDERS", 2)
    logs, is_long_running = build_partition_logs(workers), workers == "one throughout"
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True})

    with ns.run_worker_thread() if is_long_running else nullcontext():
        for round_index in range(rounds):
            send_round(ns, producer, logs, round_index, rounds)
            ns.wait_until_idle() if is_long_running else ns.process()

    models, expected, lane_partitions = defaultdict(Model), [], set()
    for partition, log in sorted(logs.items()):
        for decision, (offset, recorded_at) in zip(log, iter_positions(ns, partition), strict=True):
            expected += models[partition].process_record(decision, recorded_at, offset)
            lane_partitions.add((decision["lane"], partition))
    for outcome, prediction in zip(ns.read_outcomes(), expected, strict=True):
        assert extract_modelled_fields(outcome) == prediction
    partition_rows = [build_model_rows(model) for model in models.values()]
    for view, columns in COLUMNS.items():
        db_rows = Counter(map(tuple, ns.execute_sql(f"SELECT tenant, lane, {columns} FROM {view}")))
        predicted_rows = sum((rows[view] for rows in partition_rows), Counter())
        assert predicted_rows, f"the streams leave {view} empty"
        assert (view, db_rows - predicted_rows, predicted_rows - db_rows) == (view, {}, {})
    assert (
        set(ns.execute_sql("SELECT DISTINCT lane, kafka_partition FROM operation_facts"))
        == lane_partitions
    )
    assert ns.execute_sql("SELECT * FROM dead_letters") == []
    ns.assert_consistent()
