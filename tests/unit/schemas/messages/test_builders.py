"""A typed decision, its JSON mapping and its Avro record are the same decision."""

import json

import msgspec
import pytest

from orderlane import streams
from orderlane.schemas.codecs.json_decision import parse_decision, to_json_mapping
from orderlane.schemas.codecs.records import decode_record, encode_decision
from orderlane.schemas.lifecycle.catalog import get_shipped_catalog
from tests.support.ledger_decisions import LEDGER_DECISIONS

BUILDERS = {
    "F-SUBMIT": streams.Submit,
    "ALLOCATE": streams.Allocate,
    "REFUND": streams.Refund,
    "AMEND": streams.Amend,
    "ADJUST": streams.Adjust,
    "PAYOUT": streams.Payout,
    "PAYOUT-FAILED": streams.PayoutFailed,
    "PAY-IN": streams.PayIn,
    "SET-COURIER": streams.SetCourier,
    "SET-MERCHANT": streams.SetMerchant,
}
parametrize_decisions = pytest.mark.parametrize(
    "mapping", LEDGER_DECISIONS, ids=lambda mapping: mapping["action"]
)


@parametrize_decisions
def test_a_typed_decision_equals_its_mapping(mapping):
    typed_decision = msgspec.convert(mapping, BUILDERS.get(mapping["action"], streams.Transition))

    assert parse_decision(typed_decision) == parse_decision(mapping)


@parametrize_decisions
def test_a_decision_round_trips_through_avro_and_json(mapping):
    decision = decode_record(encode_decision(parse_decision(mapping)))

    assert json.loads(json.dumps(to_json_mapping(decision))) == {"tenant": "default"} | {
        name: value for name, value in mapping.items() if value is not None
    }


def test_a_builder_has_every_field_of_its_action():
    for action, schema in get_shipped_catalog().action_schemas_by_name.items():
        builder = streams.Submit if schema.is_root else BUILDERS.get(action, streams.Transition)

        assert set(schema.fields) <= set(builder.__struct_fields__), action


def test_a_builder_defaults_to_its_action():
    for action, builder in BUILDERS.items():
        defaults = {field.name: field.default for field in msgspec.structs.fields(builder)}

        assert defaults["action"] == action
