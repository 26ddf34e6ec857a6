"""Encodes decisions as a third-party producer would, without our validation or encoder."""

import json
from io import BytesIO

import fastavro

from orderlane.schemas.codecs.framing import build_avro_header, load_schema_versions

JSON = [("content-type", b"application/json")]
V1_SCHEMA, SCHEMA = load_schema_versions("decision")
HEADER = build_avro_header(SCHEMA)
CLOUD_EVENT = {"specversion": "1.0", "id": "42", "source": "/shop", "type": "decision"}
ENVELOPES = {
    "connect struct": lambda content: {"schema": {"type": "struct"}, "payload": content},
    "connect string": lambda content: {"schema": None, "payload": json.dumps(content)},
    "string": json.dumps,
    "cloud event": lambda content: CLOUD_EVENT | {"data": content},
    "cloud event string": lambda content: CLOUD_EVENT | {"data": json.dumps(content)},
}


def encode_as_json(decision):
    return json.dumps(decision).encode()


def encode_as_avro(decision, schema=SCHEMA):
    """Encodes `decision`, whose times are in microseconds."""
    names = {field["name"] for field in schema["fields"]}
    record = {name: value for name, value in decision.items() if name in names}
    details = {name: value for name, value in decision.items() if name not in names}
    stream = BytesIO()
    fastavro.schemaless_writer(stream, schema, {**record, "details": details or None})
    return build_avro_header(schema) + stream.getvalue()


def encode_avro_long(number):
    stream = BytesIO()
    fastavro.schemaless_writer(stream, "long", number)
    return stream.getvalue()
