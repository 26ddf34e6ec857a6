"""Encodes and decodes one schema in Avro's single-object encoding."""

import json
from io import BytesIO
from pathlib import Path

from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import fingerprint, to_parsing_canonical_form


class Codec:
    def __init__(self, schema_path: Path) -> None:
        canonical_form = to_parsing_canonical_form(json.loads(schema_path.read_text()))
        self._header = b"\xc3\x01" + bytes.fromhex(fingerprint(canonical_form, "CRC-64-AVRO"))
        # The canonical form has no logical types, so timestamps stay integer microseconds.
        self._schema = parse_schema(json.loads(canonical_form))

    def decode(self, value: bytes) -> dict | None:
        """Returns None if `value` has another schema, as a configuration record does."""
        if not value.startswith(self._header):
            return None
        return schemaless_reader(BytesIO(value[len(self._header) :]), self._schema)

    def encode(self, record: dict) -> bytes:
        buffer = BytesIO()
        schemaless_writer(buffer, self._schema, record)
        return self._header + buffer.getvalue()
