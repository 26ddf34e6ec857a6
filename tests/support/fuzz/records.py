"""Generators of mutated records for the decisions topic."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import avro.schema

from tests.support import foreign, reference_avro
from tests.support.fuzz import oracle
from tests.support.fuzz.mutation import (
    LONGS,
    TEXTS,
    KeyValuePairs,
    mutate_bytes,
    mutate_tree,
    serialize_tree,
)
from tests.support.ledger_decisions import LEDGER_DECISIONS
from tests.support.rules import encode_avro_record
from tests.support.traffic import generate_random_stream
from tests.support.wire import ENVELOPES, JSON

_ITEM_NAMES = ("sku", "line_id", "name", "options", "rate_bps")
NAMES = (*oracle.FIELDS, *_ITEM_NAMES, "details", "Tip", "\0", "\ud800", "x" * 300)
_UNUSUAL_HEADERS = [
    ("trace", b"\xff\0"),
    ("", None),
    ("content-type", None),
    ("é" * 500, b"x" * 5000),
]
_JSON_HEADERS = (
    JSON,
    [("Content-Type", b" Application/JSON; charset=utf-8")],
    [*_UNUSUAL_HEADERS, *JSON, *JSON],
)
_NON_JSON_HEADERS = (
    None,
    None,
    _UNUSUAL_HEADERS,
    [("content-type", b"application/jsonl")],
    [("type", JSON[0][1])],
)
_KEYS = (None, b"", b"\0", b"\xff\xfe", b"elsewhere", b"k" * 20_000)
_TIME_FORMATS = (
    *("0001-01-01T00:00:00Z", "1970-01-01T00:00:00.000Z", "0001-01-01T00:00:00+01:00"),
    *("1970-01-01T01:00:00+01:00", "2027-01-04T13:00:00+01:00[Europe/Paris]"),
)
_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")


@dataclass
class Record:
    value: bytes
    is_json: bool = False
    schema: str | None = None
    """The writer schema, as a registry would return it."""
    key: bytes | None = None
    headers: list | None = None


def generate_valid_decisions(random, lane="mitte"):
    """Yields decisions that advance orders, so that mutations are tested in every order state."""
    for stream_index in count():
        stream = [decision for decision, _ in generate_random_stream(random.random(), 200, lane)]
        for prefix, decisions in ("ledger", LEDGER_DECISIONS), ("random", stream):
            for decision in decisions:
                ids = {
                    name: f"{prefix}-{stream_index}-{decision[name]}"
                    for name in ("operation_id", "order_id", "payout_id")
                    if decision.get(name)
                }
                yield {"tenant": prefix} | decision | ids | {"lane": lane}


def spell_out_defaults(decision):
    """Returns `decision` as protobuf writes it when it emits every default value."""
    zeroable_names = {"AMEND": oracle.FEES, "F-PAY-PARTIAL": ("discount", "tax")}
    zeroed_fields = [
        name for name in zeroable_names.get(decision["action"], ()) if decision.get(name) == 0
    ]
    fields = {
        **dict.fromkeys(oracle.FEES, "0"),
        **dict.fromkeys(("payer", "lifecycle", "payment_method", "payout_id", "actor"), ""),
        **dict.fromkeys(("historical", "external"), False),
        "attributes": {},
        "metadata": {},
        "zeroed_fields": zeroed_fields,
        **{name: value for name, value in decision.items() if value is not None},
    }
    for name, defaults in (
        ("lines", {"line_id": "", "name": "", "options": ""}),
        ("fulfilled", {"sku": "", "line_id": ""}),
        ("charges", {"amount": "0", "rate_bps": 0}),
    ):
        fields[name] = [defaults | item for item in fields.get(name, ())]
    return fields


def _convert_representations(decision, random):
    """Returns the decision with the numbers and times that other languages write."""
    number_type = random.choice((float, str))
    counts = ("expected_version", "wait_seconds", "capacity", "amount")
    fields = {name: number_type(decision[name]) for name in counts if decision.get(name)}
    if lines := decision.get("lines"):
        fields["lines"] = [line | {"quantity": number_type(line["quantity"])} for line in lines]
    return decision | fields | {random.choice(oracle.TIMES): random.choice(_TIME_FORMATS)}


def build_mutated_json(decision, random):
    if random.random() < 0.2:
        decision = _convert_representations(decision, random)
    if random.random() < 0.25:
        # A random subset of the defaults leaves some zero amounts ambiguous.
        probability, fields = random.choice((0.1, 0.8, 1)), spell_out_defaults(decision).items()
        decision = decision | {
            name: value for name, value in fields if random.random() < probability
        }
        if random.random() < 0.5:
            return json.dumps(decision).encode()
    if random.random() < 0.15:
        value = json.dumps(random.choice([*ENVELOPES.values()])(decision)).encode()
        return mutate_bytes(value, random) if random.random() < 0.5 else value
    if random.random() < 0.3:
        return mutate_bytes(json.dumps(decision).encode(), random)
    tree = mutate_tree(decision, random, NAMES)
    if tree and random.random() < 0.05:
        tree = KeyValuePairs([*tree.items(), random.choice([*tree.items()])])
    return serialize_tree(tree, escaped=random.random() < 0.7).encode(errors="surrogatepass")


def build_mutated_json_record(decision, random):
    return Record(build_mutated_json(decision, random), is_json=True)


def build_mutated_avro_record(decision, random):
    value = encode_avro_record(decision)
    if random.random() < 0.6:
        return Record(mutate_bytes(value, random))
    written_version = reference_avro.find_version("decision", value)
    version = random.choice((written_version, 2))
    record = reference_avro.read("decision", value, written_version, version)
    while True:
        # Most mutations violate the schema, so retry until a mutated record can be encoded.
        with suppress(Exception):
            mutated_record = mutate_tree(record, random, [*record], _choose_scalar)
            return Record(reference_avro.write("decision", mutated_record, version))


def _choose_scalar(random):
    return random.choice(
        (
            *LONGS,
            *TEXTS,
            oracle.MIN_TIME_MICROS,
            oracle.MAX_TIME_MICROS,
            oracle.MAX_TIME_MICROS + 1,
            0,
            None,
        )
    )


def build_mutated_directive_record(decision, random):
    fields = {name: decision[name] for name in ("tenant", "lane", "operation_id")}
    fields["action"] = random.choice(("RESUME", "END-WAIT"))
    if random.random() < 0.5:
        fields[random.choice([*fields])] = random.choice(("", "\0", "🍜" * 201, "x" * 100_000))
    value = reference_avro.write("directive", fields)
    return Record(mutate_bytes(value, random) if random.random() < 0.5 else value)


def build_mutated_foreign_record(decision, random):
    decision = {name: value for name, value in decision.items() if name not in oracle.TIMES}
    if fulfilled := decision.get("fulfilled"):
        decision["fulfilled"] = [{"sku": ""} | item for item in fulfilled]
    decision = {name: value for name, value in decision.items() if value is not None}
    schema = random.choice(
        (
            foreign.NEWER_SCHEMA,
            foreign.OLDER_SCHEMA,
            foreign.NULLABLE_AMOUNTS_SCHEMA,
            foreign.set_time_logical_type("timestamp-millis"),
        )
    )
    if random.random() < 0.03:
        schema, body = _build_expanding_record(decision, random)
    else:
        body = foreign.encode_with_schema(
            schema, decision | {"at": random.choice((None, 1_714_564_800_123))}
        )
        if random.random() < 0.3:
            names = ("type", "name", "default", "logicalType", "namespace", "size", "symbols")
            schema = mutate_tree(schema, random, names, _choose_avro_type)
        elif random.random() < 0.9:
            body = mutate_bytes(body, random)
    return Record(b"\0\0\0\0\1" + body, schema=json.dumps(schema))


def _choose_avro_type(random):
    enum = {"type": "enum", "name": "E", "symbols": ["A", "B"]}
    fixed_schema = {"type": "fixed", "name": "F", "size": random.choice((0, 1, -1, 2**40, 1.5))}
    kinds = (
        *_PRIMITIVES,
        enum,
        fixed_schema,
        "Line",
        "Decision",
        "tip",
        "timestamp-micros",
        [],
        {},
        0,
    )
    kind = random.choice(kinds)
    return random.choice((kind, kind, ["null", kind], foreign.build_array_schema(kind)))


def _build_expanding_record(decision, random):
    """Returns a schema and a body in which one byte expands to a long enum symbol."""
    enum = {"type": "enum", "name": "E", "symbols": ["x" * random.choice((9, 3000, 60_000))]}
    symbols = enum["symbols"] * random.choice((3, 100, 200))
    symbols_by_index = {str(index): symbol for index, symbol in enumerate(symbols)}
    field, kind, field_value = random.choice(
        (
            ("metadata", {"type": "map", "values": enum}, symbols_by_index),
            ("tip", foreign.build_array_schema(enum), symbols),
        )
    )
    schema = foreign.build_record_schema(**foreign.REQUIRED_FIELD_TYPES, **{field: kind})
    return schema, foreign.encode_with_schema(
        schema, decision | {"order_id": "o", field: field_value}
    )


def add_key_and_headers(record, random):
    """Sets a random key and headers. For 2% of records, the content type is wrong."""
    record.is_json ^= random.random() < 0.02
    record.headers = random.choice(_JSON_HEADERS if record.is_json else _NON_JSON_HEADERS)
    record.key = random.choice(_KEYS)
    return record


def parse_reference_schema(text):
    """Parses with Apache Avro, or returns None. Timestamps stay integers, tagged with `unit`."""

    def replace_logical_type(node):
        if unit := node.pop("logicalType", None):
            node["unit"] = unit
        return node

    with suppress(Exception):
        return avro.schema.parse(json.dumps(json.loads(text, object_hook=replace_logical_type)))


RECORD_GENERATORS = {
    "json": build_mutated_json_record,
    "avro": build_mutated_avro_record,
    "foreign": build_mutated_foreign_record,
    "directives": build_mutated_directive_record,
}
