"""Runs a record through decoding, the rules and outcome encoding, and checks each step."""

from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace

import msgspec

from orderlane.projector.storage.outcome_encoder import encode_outcome
from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.messages.control import RULES_VERSION
from orderlane.schemas.messages.entries import Control, DeadLetter
from orderlane.streams.processor.record_decoder import read_entry
from tests.support import reference_avro
from tests.support.fuzz import oracle
from tests.support.fuzz.records import (
    RECORD_GENERATORS,
    add_key_and_headers,
    generate_valid_decisions,
    parse_reference_schema,
)
from tests.support.manual import read_doc_page
from tests.support.rules import NOW, Rules

_get_reader = lru_cache(16)(build_framed_reader)
_get_schema = lru_cache(16)(parse_reference_schema)
_DOCUMENTED_REASONS = read_doc_page("docs/reference/wire.md").partition("## Dead letters")[2]
_DECODE_ERROR_REASONS = (
    "malformed_json",
    "truncated",
    "trailing_bytes",
    "malformed",
    "unknown_encoding",
)
_KINDS = ("decision", "directive", "configuration")
_MAX_KAFKA_RECORD_BYTES = 1_000_000
_DECISION_FIELDS = (*oracle.FIELDS, "details")
_ITEM_FIELDS = {
    "lines": ("sku", "quantity", "unit_price", "line_id", "name", "options"),
    "fulfilled": ("sku", "quantity", "line_id"),
    "charges": ("code", "payer", "payee", "amount", "rate_bps"),
}


def decode_fuzz_record(record, offset=0, rules_version=RULES_VERSION):
    message = SimpleNamespace(
        value=lambda: record.value,
        key=lambda: record.key,
        headers=lambda: record.headers,
        offset=lambda: offset,
        timestamp=lambda: (2, int(NOW.timestamp() * 1000)),
    )
    registry = SimpleNamespace(
        decode_value=lambda value, version: _get_reader(record.schema)(value, version)
    )
    return read_entry(message, 0, 1, registry if record.schema else None, rules_version)


def flatten_decision(decision):
    fields = msgspec.to_builtins(decision)
    fields |= fields.pop("details") or {}
    fields["zeroed_fields"] = set(fields.get("zeroed_fields", ()))
    return oracle.DEFAULTS | {name: value for name, value in fields.items() if value is not None}


def read_with_reference(record):
    """Returns the record's kind and fields. Raises `UnreadableError` or `UndecidableError`."""
    if record.is_json or record.value.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b'"')):
        with suppress(UnicodeDecodeError):
            mapping = oracle.unwrap_envelopes(oracle.parse_json(record.value.decode("utf-8-sig")))
            if isinstance(mapping, dict):
                return "json", mapping
    elif record.schema:
        if not (schema := _get_schema(record.schema)):
            raise oracle.UndecidableError
        fields = oracle.parse_avro(schema, record.value[5:])
        oracle.require_valid(isinstance(fields, dict))
        return "foreign", _flatten_value(schema, fields)
    else:
        for kind in _KINDS:
            if version := reference_avro.find_version(kind, record.value):
                schema = reference_avro.load_reference_schema(kind, version)
                fields = oracle.parse_avro(schema, record.value[10:])
                return kind, _convert_times_to_micros(fields) if kind == "decision" else fields
    raise oracle.UnreadableError


def _convert_times_to_micros(fields):
    fields |= fields.pop("details") or {}
    return fields | {
        name: oracle.Micros(fields[name]) for name in oracle.TIMES if fields.get(name) is not None
    }


def _is_unset_amount(field, value):
    is_nullable = any(branch.type == "null" for branch in getattr(field.type, "schemas", ()))
    return field.name in oracle.FEES and not is_nullable and (not value or value == "0")


def _flatten_value(schema, value, known_fields=_DECISION_FIELDS):
    """Converts times to microseconds, and clears unknown fields and amounts that are unset."""
    if schema.type == "union":
        kinds = {dict: "record", list: "array", int: "long"}
        branches = [branch for branch in schema.schemas if branch.type == kinds.get(type(value))]
        return _flatten_value(branches[0], value, known_fields) if branches else value
    if schema.type == "array":
        return [_flatten_value(schema.items, element, known_fields) for element in value]
    if schema.type == "record":
        fields = {
            field.name: None
            if _is_unset_amount(field, value[field.name])
            else _flatten_value(
                field.type, value[field.name], _ITEM_FIELDS.get(field.name, _DECISION_FIELDS)
            )
            for field in schema.fields
            if field.name in known_fields or value[field.name]
        }
        details = fields.pop("details", None) or {}
        oracle.require_valid(isinstance(details, dict) and not details.keys() & fields.keys())
        return fields | details
    scale = {"timestamp-millis": 1000, "timestamp-micros": 1}.get(str(schema.get_prop("unit")))
    return oracle.Micros(value * scale) if scale and schema.type == "long" else value


def check_decoded_entry(record, entry):
    """Asserts that `entry` matches the reference parser, and returns the result category."""
    if isinstance(entry, DeadLetter):
        assert f"`{entry.reason}`" in _DOCUMENTED_REASONS, (
            f"reason {entry.reason} is not in docs/reference/wire.md"
        )
        result = entry.reason
    else:
        result = (
            "control"
            if isinstance(entry, Control)
            else "invalid"
            if entry.validation_error
            else "read"
        )
    try:
        _assert_matches_reference(*read_with_reference(record), record, entry, result)
    except oracle.UnreadableError:
        assert isinstance(entry, DeadLetter), f"an unreadable record has result {result}"
    except oracle.InvalidError:
        assert result != "read", "an invalid decision was accepted"
    except oracle.UndecidableError:
        return f"{result}, undecidable"
    return result


def _assert_matches_reference(kind, fields, record, entry, result):
    if kind in _KINDS:
        assert result not in _DECODE_ERROR_REASONS, f"a valid Avro {kind} was rejected as {result}"
    if kind in ("directive", "configuration"):
        if result != "invalid_configuration":
            fields = {"rules_version": 1} | fields if kind == "configuration" else fields
            assert msgspec.json.decode(msgspec.json.encode(entry.record)) == fields
        return
    expected = oracle.interpret_decision(fields, kind)
    oracle.require_valid(
        len(record.value) <= 2**18 and sum(map(len, expected["metadata"].values())) < 2**18
    )
    if not (result == "unknown_schema" and "is unsupported" in entry.detail):
        assert result == "read", f"a valid decision was rejected as {result}"
        assert flatten_decision(entry.decision) == expected, f"the decision differs from {expected}"


def check_entry_outcome(rules, entry):
    """Applies `entry` and checks that Kafka, PostgreSQL and Apache Avro accept its outcome."""
    facts = rules.decide([entry]).outcomes
    [fact] = [candidate for candidate in facts if candidate.kafka_offset == entry.offset]
    _, value = encode_outcome(fact)
    assert len(value) < _MAX_KAFKA_RECORD_BYTES, (
        f"the outcome's {len(value)} bytes exceed Kafka's limit"
    )
    outcome = reference_avro.read("outcome", value, 2)
    assert sum(posting["amount"] for posting in outcome["postings"]) == 0, "postings do not balance"
    assert outcome["status"] == "applied" or not outcome["postings"], "a rejection has postings"
    assert oracle.MIN_TIME_MICROS <= outcome["at"] <= oracle.MAX_TIME_MICROS
    texts = [field_value for field_value in outcome.values() if isinstance(field_value, str)]
    assert "\0" not in "".join(texts), "the outcome contains NUL, which PostgreSQL rejects"
    assert max(map(len, texts)) < 2000, "an outcome field has 2000 or more characters"


def build_trial_generator(kind):
    def generate_trials(random):
        rules = Rules()

        def check_record(record):
            entry = decode_fuzz_record(record, rules.partition.next_offset)
            result = check_decoded_entry(record, entry)
            check_entry_outcome(rules, entry)
            return result

        for index, decision in enumerate(generate_valid_decisions(random)):
            if index % 200 == 0:
                rules = Rules()
            yield (
                check_record,
                add_key_and_headers(RECORD_GENERATORS[kind](decision, random), random),
            )
            rules.send(decision)

    return generate_trials
