"""Schemas that other producers might register, and values encoded with Apache's Avro library."""

import json
from io import BytesIO

import avro.schema
from avro.io import BinaryEncoder, DatumWriter

from tests.support.wire import SCHEMA

REQUIRED_FIELD_TYPES = {
    "operation_id": "string",
    "lane": "string",
    "action": "string",
    "order_id": "string",
}


def build_record_schema(name="Foreign", /, **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


def build_array_schema(items):
    return {"type": "array", "items": items}


def change_record_fields(name, change, schema=SCHEMA):
    """Returns a copy of `schema` with `change` applied to the fields of the record `name`."""

    def transform_node(node):
        if node.get("type") == "record" and node["name"] == name:
            node["fields"] = change(node["fields"])
        return node

    return json.loads(json.dumps(schema), object_hook=transform_node)


def add_record_field(name, schema=SCHEMA, /, **field):
    return change_record_fields(name, lambda fields: [*fields, field], schema)


def remove_record_fields(name, *field_names):
    return change_record_fields(
        name, lambda fields: [field for field in fields if field["name"] not in field_names]
    )


def set_time_logical_type(logical_type):
    """Returns the decision schema with `logical_type` for times. The fingerprint is unchanged."""

    def transform_node(node):
        if node.pop("logicalType", None) and logical_type:
            node["logicalType"] = logical_type
        return node

    return json.loads(json.dumps(SCHEMA), object_hook=transform_node)


def encode_with_schema(schema, decision):
    """Encodes `decision`, with numeric times. Fields not at the top level go into `details`."""

    def strip_logical_type(node):
        return node["type"] if "logicalType" in node else node

    writer = avro.schema.parse(
        json.dumps(json.loads(json.dumps(schema), object_hook=strip_logical_type))
    )
    details = {name: value for name, value in decision.items() if name not in writer.fields_dict}
    stream = BytesIO()
    datum = _fill_defaults(writer, decision | {"details": details or None})
    DatumWriter(writer).write(datum, BinaryEncoder(stream))
    return stream.getvalue()


def _fill_defaults(schema, value):
    if value is None:
        return None
    match schema.type:
        case "union":
            return _fill_defaults(schema.schemas[-1], value)
        case "array":
            return [_fill_defaults(schema.items, element) for element in value]
        case "record":
            return {
                field.name: _fill_defaults(field.type, value.get(field.name, field.default))
                for field in schema.fields
            }
    return value


FLAT_SCHEMA = build_record_schema(
    **REQUIRED_FIELD_TYPES,
    merchant_id=["null", "string"],
    customer_id=["null", "string"],
    currency=["null", {"type": "enum", "name": "Currency", "symbols": ["USD", "EUR"]}],
    lines=[
        "null",
        build_array_schema(
            build_record_schema("Item", unit_price="int", quantity="int", sku="string")
        ),
    ],
    **dict.fromkeys(("delivery_fee", "tip", "service_fee", "discount"), ("null", "int")),
)
# As in a schema derived from protobuf, no field is nullable, and a zero value means unset.
NON_NULLABLE_SCHEMA = {
    "type": "record",
    "name": "Foreign",
    "fields": [
        *build_record_schema(**REQUIRED_FIELD_TYPES)["fields"],
        *(
            {"name": name, "type": "long", "default": 0}
            for name in ("delivery_fee", "tip", "service_fee", "tax", "discount")
        ),
        {"name": "payment_method", "type": "string", "default": ""},
        {"name": "external", "type": "boolean", "default": False},
        {"name": "zeroed_fields", "type": build_array_schema("string"), "default": []},
    ],
}
OLDER_SCHEMA = remove_record_fields("Details", "promotion", "payer", "capacity")
NEWER_SCHEMA = add_record_field("Decision", name="channel", type=["null", "string"], default=None)
NEWER_SCHEMA = add_record_field("Details", NEWER_SCHEMA, name="deposit", type="long", default=0)
NEWER_SCHEMA = add_record_field("Line", NEWER_SCHEMA, name="tax", type="long", default=0)
NULLABLE_AMOUNTS_SCHEMA = change_record_fields(
    "Details",
    lambda fields: [
        field | {"type": ["null", "long"], "default": None} if field["type"] == "long" else field
        for field in fields
    ],
)
