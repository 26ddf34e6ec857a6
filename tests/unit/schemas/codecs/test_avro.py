"""Tests the wire format against Apache's reference implementation, in both directions."""

from datetime import datetime
from random import Random

import msgspec
import pytest
from msgspec.structs import asdict

from orderlane.projector.rules.model import Fact, Order
from orderlane.projector.storage.outcome_encoder import encode_outcome
from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.framing import build_avro_header, load_schema_versions
from orderlane.schemas.codecs.records import decode_record, encode_control, encode_decision
from orderlane.schemas.errors import Undecodable
from orderlane.schemas.messages.control import Configuration, Directive
from orderlane.schemas.messages.decision import Decision, Details
from orderlane.schemas.outcome import decode_outcome, decode_outcome_prefix
from orderlane.schemas.times import EARLIEST, LATEST, to_micros
from tests.support import reference_avro as reference
from tests.support.ledger_decisions import LEDGER_DECISIONS
from tests.support.rules import NOW, Rules, encode_avro_record

FINGERPRINTS = {
    ("decision", 1): "362011f67b113e05",
    ("decision", 2): "b66426ea603ef6b8",
    ("outcome", 1): "ef69e5cb6dc4385a",
    ("outcome", 2): "99902d270ca44e18",
    ("configuration", 1): "66350d2946ad7753",
    ("directive", 1): "076f7dc656d320ac",
}
SAMPLES = {
    "string": ("", "a", "Köln", "東京 🍜", "x" * 63, "x" * 64, "é" * 5000, "a\0b"),
    "long": (0, 1, -1, 63, 64, -64, -65, 2**31, 2**53 + 1, 10**15, 2**63 - 1, -(2**63)),
    "int": (0, 1, 64, 2**31 - 1),
    "boolean": (False, True),
    "null": (None,),
}
TIMES = (EARLIEST, -1, 0, 1_799_064_005_123_456, LATEST - 1, LATEST)


def generate_value(schema, random):
    """Returns a random value that is valid for `schema`."""
    sizes = range(random.choice((0, 1, 3)))
    match schema.type:
        case "record":
            return {field.name: generate_value(field.type, random) for field in schema.fields}
        case "union":
            return generate_value(random.choice(schema.schemas), random)
        case "array":
            return [generate_value(schema.items, random) for _ in sizes]
        case "map":
            return {
                random.choice(SAMPLES["string"]): generate_value(schema.values, random)
                for _ in sizes
            }
    return random.choice(SAMPLES[schema.type])


def generate_records(name, version=1):
    random, schema = Random(name), reference.load_reference_schema(name, version)
    return [generate_value(schema, random) for _ in range(150)]


def build_decision(record):
    return msgspec.convert(record, Decision)


def to_record(value):
    """Returns `value` as the reference represents it, including the fields that hold defaults."""
    if isinstance(value, msgspec.Struct):
        return {name: to_record(item) for name, item in asdict(value).items()}
    if isinstance(value, list):
        return [*map(to_record, value)]
    return to_micros(value) if isinstance(value, datetime) else value


def build_fact(record):
    """Returns the Fact whose encoded outcome equals `record`."""

    def select_fields(kind):
        return {name: record[name] for name in kind.__struct_fields__ if name in record}

    refund = Details(amount=record["amount"], payer=record["payer"])
    return Fact(
        **select_fields(Fact) | {"metadata": None},
        kafka_offset=record["offset"],
        kafka_partition=record["partition"],
        recorded_at=0,
        order_captured=record["captured"],
        order_refunded=record["refunded"],
        decision=Decision(**select_fields(Decision), details=refund),
        order=Order(
            **select_fields(Order),
            order_key=1,
            kafka_partition=0,
            payment_method="card",
            tax=0,
            lifecycle="",
            deadline=0,
            created_at=0,
            updated_at=0,
            entered_at=0,
            activate_at=None,
        ),
    )


@pytest.mark.parametrize(("name", "version"), FINGERPRINTS)
def test_a_released_schema_keeps_its_fingerprint(name, version):
    expected_header = f"c301{FINGERPRINTS[name, version]}"

    assert build_avro_header(load_schema_versions(name)[version - 1]).hex() == expected_header
    assert reference.build_reference_header(name, version).hex() == expected_header


def test_decisions_round_trip_through_the_reference():
    for record in generate_records("decision"):
        decision = build_decision(record)

        assert decode_record(reference.write("decision", record)) == decision
        assert reference.read("decision", encode_decision(decision)) == record


def test_version_2_decisions_round_trip_through_the_reference():
    for record in generate_records("decision", 2):
        decision = build_decision(record)
        value = encode_decision(decision)
        version = reference.find_version("decision", value)

        assert decode_record(reference.write("decision", record, 2)) == decision
        assert reference.read("decision", value, version, reader_version=2) == to_record(decision)


def test_a_decision_is_written_in_version_1_if_that_version_holds_it():
    for record in generate_records("decision"):
        value = reference.write("decision", record)
        upgraded_record = reference.read("decision", value, reader_version=2)

        decision = decode_record(reference.write("decision", upgraded_record, 2))

        assert encode_decision(decision) == value


def test_each_version_2_field_alone_selects_version_2():
    order = LEDGER_DECISIONS[1]
    line, item = {"sku": "a", "quantity": 1, "unit_price": 1}, {"sku": "a", "quantity": 1}
    changes = [
        *({name: order[name]} for name in ("tax", "charges", "attributes")),
        *({"lines": [line, line | {name: "b"}]} for name in ("line_id", "name", "options")),
        {"fulfilled": [item, item | {"line_id": "b"}]},
        *({"payment_method": "cash"}, {"external": True}, {"payout_id": "p"}, {"tip": 0}),
    ]
    for change in changes:
        decision = {"operation_id": "k", "lane": "l", "action": "AMEND"} | change

        assert reference.find_version("decision", encode_avro_record(decision)) == 2, change


@pytest.mark.parametrize("name", ["decision", "outcome"])
def test_a_version_1_reader_resolves_a_version_2_record(name):
    def select_fields(schema, value):
        if value is None or schema.type not in ("record", "union", "array"):
            return value
        if schema.type == "union":
            return select_fields(schema.schemas[-1], value)
        if schema.type == "array":
            return [select_fields(schema.items, item) for item in value]
        return {field.name: select_fields(field.type, value[field.name]) for field in schema.fields}

    for record in generate_records(name, 2):
        resolved_record = reference.read(name, reference.write(name, record, 2), 2, 1)

        assert resolved_record == select_fields(reference.load_reference_schema(name), record)


@pytest.mark.parametrize("kind", [Configuration, Directive])
def test_control_records_round_trip_through_the_reference(kind):
    name = kind.__name__.lower()
    for record in generate_records(name):
        control = kind(
            **{
                field: tuple(value) if isinstance(value, list) else value
                for field, value in record.items()
            }
        )

        assert decode_record(reference.write(name, record)) == control
        assert reference.read(name, encode_control(control)) == record


def test_the_reference_reads_our_version_1_outcomes():
    for record in generate_records("outcome"):
        record |= {"action": "REFUND", "captured": record["captured"] or 0}
        record["refunded"] = record["refunded"] or 0

        key, value = encode_outcome(build_fact(record), is_v1=True)

        assert reference.read("outcome", value) == record
        assert key == (record["lane"] or None)


def test_the_reference_reads_our_version_2_outcomes():
    rules, populated_fields = Rules(), set()
    edge = {"operation_id": "k", "lane": "mitte", "order_id": "cash", "action": "F-PREPARE"}
    for offset, decision in enumerate([*LEDGER_DECISIONS, edge | {"ready_at": NOW}]):
        entry, _ = decode_entry(encode_avro_record(decision), False, offset, to_micros(NOW))
        [fact] = rules.decide([entry]).outcomes
        _, value = encode_outcome(fact)

        record = reference.read("outcome", value, 2)

        assert record["status"] == "applied", record["detail"]
        assert record | {"namespace": None} == to_record(decode_outcome(value))
        populated_fields |= {name for name, field_value in record.items() if field_value}
    v1_fields = reference.load_reference_schema("outcome").fields_dict
    assert populated_fields >= record.keys() - v1_fields.keys()


@pytest.mark.parametrize("version", [1, 2])
def test_the_reference_reads_an_outcome_with_no_identifiers(version):
    fields = {"sequence": 1, "at": 5, "status": "dead_letter", "reason": "empty", "detail": "Why."}

    fact = Fact(**fields, kafka_offset=7, kafka_partition=2, recorded_at=5)

    key, value = encode_outcome(fact, is_v1=version == 1)

    decoded_fields = {
        name: field_value
        for name, field_value in reference.read("outcome", value, version).items()
        if field_value
    }
    assert (key, decoded_fields) == (None, {**fields, "offset": 7, "partition": 2})


@pytest.mark.parametrize("version", [1, 2])
def test_the_codec_decodes_the_outcomes_of_the_reference(version):
    for index, record in enumerate(generate_records("outcome", version)):
        record["at"] = TIMES[index % len(TIMES)]
        for name in "posted_at", "ready_at":
            if record.get(name):
                record[name] = TIMES[-index % len(TIMES)]

        value = reference.write("outcome", record, version)

        expected = reference.read("outcome", value, version, reader_version=2)
        assert expected.items() >= record.items()
        assert to_record(decode_outcome(value, "shop")) == expected | {"namespace": "shop"}
        prefix_fields = to_record(decode_outcome_prefix(value))
        assert prefix_fields == {name: expected[name] for name in prefix_fields}


def test_a_map_encoded_in_sized_blocks_is_decoded():
    decision = Decision(operation_id="k", lane="l", action="A", metadata={"a": "1", "b": "2"})
    value = encode_decision(decision)
    single_block, blocks = (
        b"\x04\x02a\x021\x02b\x022\x00",
        b"\x01\x08\x02a\x021\x01\x08\x02b\x022\x00",
    )

    assert single_block in value
    assert decode_record(value.replace(single_block, blocks)) == decision


@pytest.mark.parametrize("read", [decode_outcome, decode_outcome_prefix])
@pytest.mark.parametrize("value", [None, b"", b"something else"])
def test_decoding_a_value_that_is_not_an_outcome_raises_undecodable(read, value):
    with pytest.raises(Undecodable, match="matches no outcome schema"):
        read(value)
