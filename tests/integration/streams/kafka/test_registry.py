"""Tests Confluent's wire format against a real schema registry."""

import json
from dataclasses import replace

import pytest
import urllib3

from orderlane import streams
from orderlane.schemas.codecs.framing import build_avro_header, load_schema_versions
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.kafka.reader import scan_partition
from tests.support import reference_avro as reference
from tests.support.command_line import assert_command_fails, format_json_lines, parse_stdout_lines
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_decision_end_offsets,
    read_outcome_end_offsets,
    read_projected_rows,
    read_stored_halts,
)
from tests.support.foreign import (
    FLAT_SCHEMA,
    NEWER_SCHEMA,
    OLDER_SCHEMA,
    build_array_schema,
    build_record_schema,
    encode_with_schema,
    set_time_logical_type,
)
from tests.support.registry import register_schema
from tests.support.wire import (
    JSON,
    SCHEMA,
    encode_as_avro,
    encode_as_json,
    encode_avro_long,
)

pytestmark = pytest.mark.single_server


def get_outcome_summaries(ns):
    return [(outcome.status, outcome.reason, outcome.duplicate) for outcome in ns.read_outcomes()]


def read_decision_values(ns):
    chunks = scan_partition(
        ns.settings, ns.settings.decisions_topic, 0, 0, read_decision_end_offsets(ns)[0]
    )
    return [message.value() for chunk in chunks for message in chunk]


def produce_with_schema(ns, registry, schema, *decisions):
    header = register_schema(registry, schema)
    ns.produce(0, [header + encode_with_schema(schema, step) for step in decisions], "mitte")


def assert_restore_matches(ns):
    expected_rows, end_offsets = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    ns.init(1)
    ns.process()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns), read_stored_halts(ns)) == (
        expected_rows,
        end_offsets,
        {},
    )


def test_init_registers_the_schema_once_and_producers_write_its_id(registry_ns, registry, tmp_path):
    ns, (first, second) = registry_ns, build_decisions(MERCHANT_ACTIONS[:2])
    taxed = build_decision("F-SUBMIT", "taxed", tax=175)
    amendment = build_decision("AMEND", "taxed", tax=0)
    subject = f"{registry}/subjects/{ns.name}.decisions-value/versions"

    assert ns.run_command("init").returncode == 0
    assert ns.run_command("send", "-", input=format_json_lines([first, taxed])).returncode == 0
    with ns.run_worker_thread(), streams.Client(replace(ns.settings, home=tmp_path)) as client:
        receipts = client.submit_all([amendment, second])
        assert [receipt.outcome(90).status for receipt in receipts] == ["applied"] * 2

    assert urllib3.request("GET", subject).json() == [1, 2]
    configuration, *sent_values = read_decision_values(ns)
    assert reference.read("configuration", configuration, version=2)["partitions"] == 1
    expected_values = (first, 1), (taxed, 2), (amendment, 2), (second, 1)
    for value, (decision, version) in zip(sent_values, expected_values, strict=True):
        registration = urllib3.request("GET", f"{subject}/{version}").json()
        header = build_avro_header(json.loads(registration["schema"]))
        assert value[:5] == b"\0" + registration["id"].to_bytes(4)
        record = reference.read("decision", header + value[5:], version)
        assert record["action"] == decision["action"]
    _, *outcomes = (reference.read("outcome", value, 2) for value in ns.read_outcome_values(0))
    assert [outcome["tax"] for outcome in outcomes] == [0, 175, 0, 0]


@pytest.mark.slow
def test_a_producer_can_be_upgraded_before_init_registers_the_second_schema(
    empty_ns, registry, monkeypatch, tmp_path
):
    ns, (first, second) = empty_ns, build_decisions(MERCHANT_ACTIONS[:2])
    ns.init(1)
    subject = f"{registry}/subjects/{ns.name}.decisions-value"
    # Release 0.1 registers and looks up its schema with this request body.
    old_body = {"schema": json.dumps(load_schema_versions("decision")[0])}
    old_id = urllib3.request("POST", f"{subject}/versions", json=old_body).json()["id"]
    compatibility_url = subject.replace("/subjects/", "/config/")
    assert urllib3.request("PUT", compatibility_url, json={"compatibility": "FULL"}).status == 200
    monkeypatch.setenv("ORDERLANE_SCHEMA_REGISTRY", registry)
    ns.settings = replace(ns.settings, schema_registry=registry)

    with streams.Client(replace(ns.settings, home=tmp_path)) as client:
        client.submit(first).sent(90)
        with pytest.raises(OrderlaneError, match=r"lacks decision schema v2.*orderlane init"):
            ns.process()
        ns.init(1)
        client.submit_all([build_decision("AMEND", tax=175), second])[-1].sent(90)
    ns.process()

    assert urllib3.request("POST", subject, json=old_body).json()["id"] == old_id
    schema_ids = [int.from_bytes(value[:5]) for value in read_decision_values(ns)[1:]]
    assert [schema_id == old_id for schema_id in schema_ids] == [True, False, True]
    assert get_outcome_summaries(ns) == [("applied", None, False)] * 3


def test_a_decision_is_deduplicated_across_encodings_and_the_log_restores(registry_ns, registry):
    ns, millis_schema = registry_ns, set_time_logical_type("timestamp-millis")
    order = build_decision("F-SUBMIT")
    for index, schema in enumerate(
        [SCHEMA, OLDER_SCHEMA, NEWER_SCHEMA, FLAT_SCHEMA, millis_schema]
    ):
        produce_with_schema(ns, registry, schema, build_decision("F-SUBMIT", f"o-{index}"), order)
    ns.produce(0, [encode_as_avro(order)], "mitte")
    ns.produce(0, [encode_as_json(order)], "mitte", JSON)
    ns.send([order])
    produce_with_schema(ns, registry, FLAT_SCHEMA, order | {"tip": 101})
    produce_with_schema(
        ns, registry, millis_schema, build_decision("F-SUBMIT", "timed", at=1_714_564_800_123)
    )

    ns.process()

    applied_result, duplicate = ("applied", None, False), ("applied", None, True)
    conflict = "rejected", "operation_conflict", False
    assert get_outcome_summaries(ns) == [
        applied_result,
        applied_result,
        *[applied_result, duplicate] * 4,
        *[duplicate] * 3,
        conflict,
        applied_result,
    ]
    assert {outcome.total for outcome in ns.read_outcomes() if not outcome.duplicate} <= {
        3399,
        None,
    }
    assert ns.read_outcomes()[-1].at.isoformat() == "2024-05-01T12:00:00.123000+00:00"
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed
    assert_restore_matches(ns)


def test_an_unknown_or_unusable_schema_is_a_dead_letter_and_does_not_block(registry_ns, registry):
    ns, order = registry_ns, build_decision("F-SUBMIT")
    unbounded_schemas = [
        build_record_schema(x=build_array_schema("null")),
        build_record_schema(x=build_array_schema(build_record_schema("Empty"))),
        build_record_schema("Node", a="long", next=["null", "Node"]),
        build_record_schema(x="long") | {"doc": "x" * 100_000},
        build_record_schema(x="long") | {"doc": "x" * 2_000_000},
    ]
    headers = [
        *(b"\0" + index.to_bytes(4, signed=True) for index in (0, -1, 2**31 - 1)),
        *(register_schema(registry, schema) for schema in unbounded_schemas),
        register_schema(
            registry, 'syntax = "proto3"; message A { string a = 1; }', schemaType="PROTOBUF"
        ),
    ]
    ns.produce(0, [header + encode_avro_long(2**40) + b"\0" for header in headers], "mitte")
    produce_with_schema(ns, registry, NEWER_SCHEMA, order | {"deposit": 25}, order)

    ns.process()

    dead_letter = "dead_letter", "unknown_schema", False
    assert get_outcome_summaries(ns) == [
        *[dead_letter] * (len(headers) + 1),
        ("applied", None, False),
    ]
    assert "2147483647" in ns.read_outcomes()[2].detail
    assert "deposit" in ns.read_outcomes()[-2].detail
    ns.assert_consistent()
    assert_restore_matches(ns)


def test_framing_without_a_registry_is_a_dead_letter_that_can_be_resent(
    empty_ns, registry, monkeypatch
):
    ns, (first, second) = empty_ns, build_decisions(MERCHANT_ACTIONS[:2])
    ns.init(1)
    produce_with_schema(ns, registry, SCHEMA, first)
    produce_with_schema(ns, registry, FLAT_SCHEMA, second)
    ns.process()
    assert get_outcome_summaries(ns) == [("dead_letter", "unknown_encoding", False)] * 2
    assert "ORDERLANE_SCHEMA_REGISTRY" in ns.read_outcomes()[0].detail

    monkeypatch.setenv("ORDERLANE_SCHEMA_REGISTRY", registry)
    ns.settings = replace(ns.settings)
    assert_command_fails(ns.run_command("dead-letters", "--resend"), 1, "orderlane init")
    ns.init(1)
    [dead_letters] = parse_stdout_lines(ns.run_command("dead-letters", "--resend", "--json"))
    ns.process()

    assert [dead_letter["standing"] for dead_letter in dead_letters] == ["resent"] * 2
    assert get_outcome_summaries(ns)[2:] == [("applied", None, False)] * 2
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed
    assert_restore_matches(ns)


def test_a_restore_halts_without_a_registry_and_resumes_with_one(registry_ns, monkeypatch):
    ns = registry_ns
    ns.send_and_process(build_decisions(MERCHANT_ACTIONS))
    expected_rows, end_offsets = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    ns.init(1)
    monkeypatch.delenv("ORDERLANE_SCHEMA_REGISTRY")

    with ns.run_worker_thread(settings=replace(ns.settings, schema_registry=None)):
        wait_until(lambda: read_stored_halts(ns))
    ns.process()

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns), read_stored_halts(ns)) == (
        expected_rows,
        end_offsets,
        {},
    )
