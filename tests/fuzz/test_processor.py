"""On real servers, each mutated record gets an outcome and the next valid record applies."""

import json
import resource
from collections import Counter
from dataclasses import replace
from itertools import islice
from random import Random

import pytest
from confluent_kafka import Producer

from orderlane.schemas.codecs.framing import build_confluent_header
from orderlane.schemas.messages.entries import DeadLetter
from tests.support import reference_avro
from tests.support.decisions import build_decision
from tests.support.fuzz.lifecycle_files import build_mutated_configuration
from tests.support.fuzz.record_checks import decode_fuzz_record
from tests.support.fuzz.records import (
    RECORD_GENERATORS,
    Record,
    add_key_and_headers,
    generate_valid_decisions,
)
from tests.support.fuzz.registry import serve_schemas
from tests.support.lifecycles import FOOD
from tests.support.rules import encode_avro_record
from tests.support.wire import SCHEMA

# The limit is far above a worker's resident memory, because each thread reserves a stack and a
# malloc arena.
ADDRESS_BYTES = 2 * 2**30
CPU_SECONDS = 120
_DEFAULT_CONFIGURATION = Record(
    reference_avro.write("configuration", {"partitions": 1, "lifecycles": [FOOD]})
)


def generate_records(random, count):
    """Yields (record, must_apply) pairs."""
    generators = [*RECORD_GENERATORS.values()]
    for index, decision in enumerate(islice(generate_valid_decisions(random), count)):
        if random.random() < 0.03:
            yield add_key_and_headers(build_mutated_configuration(random), random), False
            yield _DEFAULT_CONFIGURATION, False
        else:
            yield add_key_and_headers(random.choice(generators)(decision, random), random), False
        yield Record(encode_avro_record(decision)), False
        yield (
            Record(encode_avro_record(build_decision("F-SUBMIT", f"o{index}", tenant="neighbour"))),
            True,
        )


def produce_records(ns, records):
    """Produces `records` and returns the schemas that they reference, ordered by id."""
    large_message_config = {
        "compression.type": "lz4",
        "message.max.bytes": 10**7,
        "batch.size": 500_000,
    }
    producer = Producer(
        {"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True} | large_message_config
    )
    ids = {json.dumps(SCHEMA): 0}
    for record in records:
        if record.schema:
            header = build_confluent_header(ids.setdefault(record.schema, len(ids)))
            record.value = header + record.value[len(header) :]
        topic = ns.settings.decisions_topic
        producer.produce(topic, record.value, record.key, 0, headers=record.headers)
        producer.poll(0)
    assert producer.flush(60) == 0
    return [*ids]


def process_with_resource_limits(ns, registry):
    environment = ns.environment | {"ORDERLANE_SCHEMA_REGISTRY": registry}
    worker = ns.start_process("process", "--until-idle", "--partitions", "0", env=environment)
    for resource_id, limit in (
        (resource.RLIMIT_AS, ADDRESS_BYTES),
        (resource.RLIMIT_CPU, CPU_SECONDS),
    ):
        resource.prlimit(worker.pid, resource_id, (limit, limit))
    assert worker.wait(180) == 0


def run_fuzzer(ns, seed, count):
    ns.init(1)
    records, must_apply = zip(*generate_records(Random(seed), count), strict=True)
    with serve_schemas(produce_records(ns, records)) as registry:
        process_with_resource_limits(ns, registry)
        ns.settings = replace(ns.settings, schema_registry=registry)
        ns.assert_consistent()

    # `init` wrote the record at offset 0. A decision that waited has a second outcome.
    first_outcomes = {
        outcome.offset - 1: outcome
        for outcome in reversed(ns.read_outcomes(control=True))
        if outcome.offset
    }
    assert sorted(first_outcomes) == list(range(len(records)))
    for index, record in enumerate(records):
        outcome = first_outcomes[index]
        assert outcome.status != "parked", outcome
        assert outcome.status == "applied" or not must_apply[index], outcome
        assert (outcome.status == "dead_letter") == isinstance(
            decode_fuzz_record(record), DeadLetter
        )
    statuses = Counter(
        first_outcomes[index].status for index in first_outcomes if not must_apply[index]
    )
    print(seed, count, dict(statuses))
    assert statuses.keys() >= {"applied", "rejected", "dead_letter", "control"}


def test_each_mutated_record_gets_an_outcome_in_a_short_run(empty_ns, seed):
    run_fuzzer(empty_ns, seed, 300)


@pytest.mark.slow
def test_each_mutated_record_gets_an_outcome_in_a_long_run(empty_ns, seed, count):
    run_fuzzer(empty_ns, f"{seed} long", min(count // 2, 20_000))
