"""The OpenAPI document is valid, and its limits are those of the parser."""

import json
import re

import jsonschema_rs
import pytest
import schemathesis

from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.errors import InvalidDecision
from orderlane.schemas.messages.validation import check_limits
from orderlane.streams.api.app import ENDPOINTS
from orderlane.streams.api.openapi import build_openapi_document

DOCUMENT = json.loads(json.dumps(build_openapi_document(ENDPOINTS)))
SCHEMAS = DOCUMENT["components"]["schemas"]
DECISION_VALIDATOR = jsonschema_rs.validator_for(
    {"$ref": "#/components/schemas/Decision", "components": DOCUMENT["components"]}
)
NAMES = {"lane": "l", "operation_id": "1", "action": "A"}
ITEMS = {
    "lines": {"sku": "a", "quantity": 1, "unit_price": 0},
    "fulfilled": {"sku": "a", "quantity": 1, "line_id": "a"},
    "charges": {"code": "a", "payer": "tax", "payee": "wallet", "amount": 1},
}


def is_parsed(fields):
    try:
        check_limits(parse_decision(fields))
    except InvalidDecision:
        return False
    return True


def iterate_boundary_values(schema):
    """Yields values on both sides of each limit of `schema`."""
    if "enum" in schema:
        yield from (*filter(None, schema["enum"]), "other")
    if "maximum" in schema:
        yield from (-1, max(schema["minimum"], 1), schema["maximum"], schema["maximum"] + 1)
    if "maxLength" in schema:
        yield from ("A" * schema["maxLength"], "A" * (schema["maxLength"] + 1), "\0", "1" * 60)
    if "maxProperties" in schema:
        for count in schema["maxProperties"], schema["maxProperties"] + 1:
            yield {str(index): "" for index in range(count)}


def iterate_boundary_decisions():
    for name, schema in SCHEMAS["Decision"]["properties"].items():
        yield from (NAMES | {name: value} for value in iterate_boundary_values(schema))
        if item := ITEMS.get(name):
            key = "code" if name == "charges" else "line_id"
            for count in schema["maxItems"], schema["maxItems"] + 1:
                yield NAMES | {name: [item | {key: str(index)} for index in range(count)]}
            item_schema = SCHEMAS[schema["items"]["$ref"].rpartition("/")[2]]
            for field, field_schema in item_schema["properties"].items():
                for value in iterate_boundary_values(field_schema):
                    changed_item = item | {field: value}
                    if field == "rate_bps":
                        del changed_item["amount"]
                    # The schema cannot express that the payer and the payee must differ.
                    if name != "charges" or changed_item["payer"] != changed_item["payee"]:
                        yield NAMES | {name: [changed_item]}


def test_the_document_is_valid_and_has_every_endpoint():
    schemathesis.openapi.from_dict(DOCUMENT).validate()
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(DOCUMENT))) == set(SCHEMAS)
    for endpoint in ENDPOINTS:
        operation = DOCUMENT["paths"][endpoint.path][endpoint.method.lower()]
        names = [item["name"] for item in operation["parameters"] if item["in"] == "path"]
        assert sorted(names) == sorted(re.findall(r"{(\w+)}", endpoint.path))
        assert operation["summary"]


def test_the_schema_and_the_parser_agree_on_each_limit():
    decisions = list(iterate_boundary_decisions())
    assert len(decisions) > 150
    assert [
        item for item in decisions if DECISION_VALIDATOR.is_valid(item) != is_parsed(item)
    ] == []


@pytest.mark.parametrize("name", SCHEMAS)
def test_no_property_has_a_default_which_a_generator_would_make_required(name):
    assert not any("default" in item for item in SCHEMAS[name].get("properties", {}).values())
