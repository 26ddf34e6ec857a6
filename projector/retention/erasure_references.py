"""Finds the tenant, lane, order and customer that a record refers to, in any encoding.

A dead letter can be any bytes. A value that can be parsed is matched by field. In any other value,
an id matches after its field name or as a whole Avro string. Only a distinctive id also matches as
a word anywhere, so customer "42" does not match an amount or an order id of 42.
"""

import json
import re
from base64 import b64decode
from contextlib import suppress
from functools import lru_cache

from ...schemas.codecs import framing
from ...schemas.codecs.avro_reader import build_avro_reader
from ...schemas.codecs.avro_writer import write_string
from ...schemas.codecs.records import AVRO_READ_ERRORS
from ...schemas.messages.decision import DEFAULT_TENANT

_MIN_DISTINCTIVE_LENGTH = 8
_MIN_DISTINCTIVE_DIGITS = 12
_MAX_SEARCHED_BYTES = 1024
"""The length of the prefix of an unknown binary value that is searched for order ids."""

_CUSTOMER_FIELDS = ("customerid", "customer")
_MAP_FIELDS = ("metadata", "attributes")
_WRAPPER_FIELDS = ("id", "string", "int", "long")
"""The fields whose value belongs to the enclosing field, as in Avro's JSON encoding of a union."""
_FIELD_PATTERN = re.compile(
    r"""(?<![a-z])(customer(?:[_ -]?id)?|order[_ -]?id|tenant|lane)["']?\s*[:=>]\s*
    (?:"((?:[^"\\]|\\.){0,1200})|'([^']{0,200})|([^\s,;&<{}\[\]]{1,200}))""",
    re.IGNORECASE | re.VERBOSE,
)
_BINARY_PATTERN = re.compile(b"[\0-\x08]")

_SCHEMAS = framing.load_schema_versions("decision")
_DECISION_READERS = {
    framing.build_avro_header(schema): [
        build_avro_reader(framing.slice_schema(schema, stop=stop), {}) for stop in (None, "action")
    ]
    for schema in _SCHEMAS
}
"""The readers of a whole decision and of its ids, by header."""
_read_stable_fields = build_avro_reader(framing.slice_schema(_SCHEMAS[0], stop="tenant"), {})


class References:
    """The ids in one record. An empty set means that the field could not be read."""

    def __init__(self, customer_id: str) -> None:
        self.tenants: set[str] = set()
        self.lanes: set[str] = set()
        self.order_ids: set[str] = set()
        self.has_other_customer = False
        self._customer_id = customer_id
        self._has_customer_field = self._has_customer_text = False

    @property
    def has_customer(self) -> bool:
        """Whether the record refers to the `customer_id` that was passed to the constructor."""
        return self._has_customer_field or (self._has_customer_text and not self.has_other_customer)

    def add_record(self, key: bytes | None, value: bytes | None) -> None:
        self._add_value(value or b"")
        key_text = (key or b"").decode(errors="replace")
        if key_text not in self.lanes | self.order_ids:
            self._has_customer_text |= key_text == self._customer_id
            self.add_text(key_text)
            if not self.order_ids and _is_distinctive(key_text):
                self.order_ids.add(key_text)

    def add_text(self, text: str) -> None:
        """Searches free text for the customer id, if the id is distinctive."""
        if self._customer_id in text and _is_distinctive(self._customer_id):
            self._has_customer_text |= bool(_compile_word_pattern(self._customer_id).search(text))

    def add_document(self, document: object) -> None:
        """Adds the fields of a parsed document, whose objects are dicts or tuples of pairs."""
        stack: list[tuple[str, object, bool]] = [("", document, False)]
        while stack:
            field, node, is_in_map = stack.pop()
            if isinstance(node, dict | tuple):
                for key, item in node.items() if isinstance(node, dict) else node:
                    name = field if key in _WRAPPER_FIELDS else _normalize_field(key)
                    stack.append((name, item, is_in_map or field in _MAP_FIELDS))
            elif isinstance(node, list):
                stack += [(field, item, is_in_map) for item in node]
            elif isinstance(node, str) and (embedded := _parse_embedded_json(field, node)):
                stack.append((field, embedded, is_in_map))
            elif isinstance(node, str | int):
                self._add_field(field, str(node), is_in_map)

    def _add_field(self, field: str, text: str, is_in_map: bool = False) -> None:
        if field in _CUSTOMER_FIELDS and text == self._customer_id:
            self._has_customer_field = True
        elif is_in_map:
            self.add_text(text)
        elif field == "customerid":
            self.has_other_customer |= bool(text)
        elif field == "tenant":
            self.tenants.add(text)
        elif field == "lane":
            self.lanes.add(text)
        elif field == "orderid":
            self.order_ids.add(text)
        elif field not in ("merchantid", "courierid", "sku"):
            self.add_text(text)

    def _add_value(self, value: bytes) -> None:
        if value.startswith(framing.AVRO_MARKER):
            self._add_unparsed_bytes(value[self._add_avro_fields(value) :], "utf-8")
            return
        encoding = json.detect_encoding(value)
        try:
            document = _parse_json(value.decode(encoding))
        except ValueError, RecursionError:
            self._add_unparsed_bytes(value, encoding)
            return
        if isinstance(document, str) and not _parse_embedded_json("", document):
            self._add_unparsed_text(document)
            return
        self.add_document(document)
        if self.lanes and not self.tenants:
            self.tenants.add(DEFAULT_TENANT)

    def _add_avro_fields(self, value: bytes) -> int:
        """Adds the leading fields of a decision that can be read. Returns their end offset."""
        readers = _DECISION_READERS.get(value[: framing.HEADER_BYTES], [])
        for read in *readers, _read_stable_fields:
            with suppress(*AVRO_READ_ERRORS):
                fields, end = read(value, framing.HEADER_BYTES)
                self.add_document(fields)
                return end
        return 0

    def _add_unparsed_bytes(self, value: bytes, encoding: str) -> None:
        # `detect_encoding` reports UTF-16 or UTF-32 for any value with a leading NUL.
        for candidate in {encoding, "utf-8"}:
            self._add_unparsed_text(value.decode(candidate, errors="replace"))
        if not _BINARY_PATTERN.search(value):
            return
        self._has_customer_text |= write_string(self._customer_id) in value
        if not self.order_ids:
            for start, byte in enumerate(value[:_MAX_SEARCHED_BYTES], 1):
                text = value[start : start + byte // 2].decode(errors="replace")
                if not byte & 0x81 and _is_distinctive(text):
                    self.order_ids.add(text)

    def _add_unparsed_text(self, text: str) -> None:
        self.add_text(text)
        # The replacement exposes the fields of JSON that is embedded in a string.
        for variant in {text, text.replace('\\"', '"')}:
            for field, json_string, quoted, unquoted in _FIELD_PATTERN.findall(variant):
                if unquoted != "null":
                    field_text = _unescape_json(json_string) or quoted or unquoted
                    self._add_field(_normalize_field(field), field_text)


def _is_distinctive(name: str) -> bool:
    """Returns whether `name` is unlikely to equal an unrelated word or number."""
    return len(name) >= (_MIN_DISTINCTIVE_DIGITS if name.isdigit() else _MIN_DISTINCTIVE_LENGTH)


@lru_cache(maxsize=1)
def _compile_word_pattern(word: str) -> re.Pattern[str]:
    """Matches `word`, unless it is part of a longer id such as `word2` or `word-2`."""
    return re.compile(rf"(?<![0-9A-Za-z]){re.escape(word)}(?![-_.]?[0-9A-Za-z])")


def _normalize_field(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _parse_json(text: str) -> object:
    # Tuples of pairs keep the values of duplicate keys.
    return json.loads(text, object_pairs_hook=tuple, parse_int=str, strict=False)


def _parse_embedded_json(field: str, text: str) -> object:
    """Returns the document that an envelope holds as a string, or None."""
    with suppress(ValueError, RecursionError):
        if field == "database64":
            return _parse_json(b64decode(text).decode("utf-8-sig"))
        if field not in _CUSTOMER_FIELDS and text.lstrip().startswith(("{", "[", '"')):
            return _parse_json(text)
    return None


def _unescape_json(text: str) -> str:
    with suppress(ValueError):
        return str(_parse_json(f'"{text}"'))
    return text
