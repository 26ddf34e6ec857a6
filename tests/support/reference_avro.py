"""Single-object encoding by Apache's own `avro` package, from the published `.avsc` files."""

import json
from functools import cache
from importlib.resources import files
from io import BytesIO

import avro.schema
from avro.io import BinaryDecoder, BinaryEncoder, DatumReader, DatumWriter

NEWEST_VERSIONS = {"decision": 2, "outcome": 2, "configuration": 2, "directive": 1}


@cache
def load_reference_schema(name, version=1):
    """Loads a schema without logical types, since `avro` would round extreme timestamps."""

    def remove_logical_type(node):
        return node["type"] if "logicalType" in node else node

    text = (files("orderlane.schemas") / "avro" / f"{name}.v{version}.avsc").read_text(
        encoding="utf-8"
    )
    return avro.schema.parse(json.dumps(json.loads(text, object_hook=remove_logical_type)))


@cache
def build_reference_header(name, version=1):
    return b"\xc3\x01" + load_reference_schema(name, version).fingerprint("CRC-64-AVRO")


def find_version(name, value):
    """Returns the version of schema `name` whose header `value` has, or None."""
    versions = range(1, NEWEST_VERSIONS[name] + 1)
    return next(
        (item for item in versions if value[:10] == build_reference_header(name, item)), None
    )


def write(name, record, version=1):
    stream = BytesIO()
    DatumWriter(load_reference_schema(name, version)).write(record, BinaryEncoder(stream))
    return build_reference_header(name, version) + stream.getvalue()


def read(name, value, version=1, reader_version=None):
    """Reads a value of schema `version`, and resolves it to `reader_version` if that is given."""
    assert value[:10] == build_reference_header(name, version)
    stream = BytesIO(value[10:])
    schemas = (load_reference_schema(name, item) for item in (version, reader_version or version))
    record = DatumReader(*schemas).read(BinaryDecoder(stream))
    assert stream.read() == b""
    return record
