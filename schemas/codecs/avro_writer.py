"""Builds writers of Avro's binary encoding from a schema.

fastavro tries each union branch in turn, so encoding an outcome would cost as much as deciding it.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, cast

from ..attribute_access import build_attribute_getter

type Write = Callable[[Any], bytes]

# These tables map a 14-bit chunk to its varint bytes. Only a final chunk ends the varint.
_CONTINUATION_CHUNKS = [bytes((n & 127 | 128, n >> 7 | 128)) for n in range(2**14)]
_FINAL_CHUNKS = [bytes((n,) if n < 128 else (n & 127 | 128, n >> 7)) for n in range(2**14)]
_LOW_CHUNKS = _CONTINUATION_CHUNKS[::2]
"""The first chunk of a positive value, by the value's low 13 bits."""
_SMALL_LONGS = _FINAL_CHUNKS[::2] + _FINAL_CHUNKS[::-2]
"""The encoding of each value from -8192 to 8191. A negative value indexes from the end."""
_OPTIONAL_LONGS = [b"\2" + encoding for encoding in _SMALL_LONGS]
"""The index of the second branch of a union with null, followed by a long or a string's size."""


def build_avro_writer(schema: Any, attributes: Mapping[str, str] = frozendict()) -> Write:
    """Builds a writer for a record that has only the types that Orderlane's own schemas use.

    The writer reads each field from the attribute of the same name, unless `attributes` maps the
    field to another name.
    """
    names = _get_attribute_names(schema, attributes)
    return _compile_record_writer(schema, [f"record.{name}" for name in names])


def build_tuple_writer(schema: Any) -> Callable[[tuple[Any, ...]], bytes]:
    """Builds a writer for a record whose values are passed as a tuple, a valid cache key."""
    expressions = [f"record[{index}]" for index in range(len(schema["fields"]))]
    return _compile_record_writer(schema, expressions)


def build_field_getter(schema: Any, attributes: Mapping[str, str] = frozendict()) -> Any:
    """Builds a function that returns the values of a record's fields as a tuple."""
    return build_attribute_getter(_get_attribute_names(schema, attributes))


def _get_attribute_names(schema: Any, attributes: Mapping[str, str]) -> list[str]:
    return [attributes.get(field["name"], field["name"]) for field in schema["fields"]]


def _compile_record_writer(schema: Any, expressions: list[str]) -> Write:
    """Compiles one expression for the whole record, which avoids a function call for each field.

    The source contains only field names from the packaged schema files, and never user input.
    """
    scope: dict[str, object] = {
        "join": b"".join,
        "SMALL_LONGS": _SMALL_LONGS,
        "LOW_CHUNKS": _LOW_CHUNKS,
        "FINAL_CHUNKS": _FINAL_CHUNKS,
        "CHUNKS": _CONTINUATION_CHUNKS,
        "write_long": _write_long,
        "write_high_bits": _write_high_bits,
        "OPTIONAL_LONGS": _OPTIONAL_LONGS,
        "write_block": _write_block,
        "write_map": _write_map,
    }
    fields = zip(schema["fields"], expressions, strict=True)
    parts = [_build_expression(field["type"], value, scope) for field, value in fields]
    return cast(Write, eval(f"lambda record: join(({', '.join(parts)},))", scope))


def _build_expression(schema: Any, value: str, scope: dict[str, object]) -> str:
    """Returns Python source that encodes the expression `value`, and adds its names to `scope`."""
    match schema:
        case "boolean":
            return rf"(b'\1' if {value} else b'\0')"
        case "int" | "long":
            return _build_long_expression(value, "SMALL_LONGS", "")
        case "string":
            return _build_text_expression(value, "SMALL_LONGS", "write_long(n)")
        case ["null", branch]:
            present = rf"b'\2' + {_build_expression(branch, 'item', scope)}"
            if branch in ("int", "long"):
                present = _build_long_expression("item", "OPTIONAL_LONGS", r"b'\2' + ")
            elif branch == "string":
                present = _build_text_expression("item", "OPTIONAL_LONGS", r"b'\2' + write_long(n)")
            return rf"(b'\0' if (item := {value}) is None else {present})"
        case {"type": "map", "values": "string"}:
            return rf"(write_map({value}) if {value} else b'\0')"
        case {"type": "array", "items": item_schema}:
            name = f"write_{len(scope)}"
            scope[name] = (
                write_string if item_schema == "string" else build_avro_writer(item_schema)
            )
            return f"write_block([*map({name}, {value})])"
        case {"type": "record"}:
            name = f"write_{len(scope)}"
            scope[name] = build_avro_writer(schema)
            return f"{name}({value})"
    raise ValueError(f"cannot build a writer for the Avro type {schema!r}")


def _build_long_expression(value: str, table: str, prefix: str) -> str:
    high_chunks = "CHUNKS[n >> 13 & 16383] + write_high_bits(n >> 27)"
    positive = f"LOW_CHUNKS[n & 8191] + (FINAL_CHUNKS[n >> 13] if n < 2**27 else {high_chunks})"
    others = f"{table}[n] if n >= -8192 else {prefix}write_long(n)"
    return f"({prefix}{positive} if (n := {value}) >= 8192 else {others})"


def _build_text_expression(value: str, prefixes: str, long_prefix: str) -> str:
    """Returns source for a string of `n` bytes, with a prefix from a table if `n` is below 256."""
    return (
        f"({prefixes}[n] if (n := len(text := {value}.encode())) < 256 else {long_prefix}) + text"
    )


def _write_long(value: int) -> bytes:
    bits = value * 2 if value >= 0 else ~(value * 2)
    if bits < 2**14:
        return _FINAL_CHUNKS[bits]
    if bits < 2**28:
        return _CONTINUATION_CHUNKS[bits & 16383] + _FINAL_CHUNKS[bits >> 14]
    low_bits = bits & 2**28 - 1
    low_chunks = _CONTINUATION_CHUNKS[low_bits & 16383] + _CONTINUATION_CHUNKS[low_bits >> 14]
    return low_chunks + _write_high_bits(bits >> 28)


@lru_cache(maxsize=1024)  # Timestamps that are minutes apart have the same high bits.
def _write_high_bits(bits: int) -> bytes:
    return _write_long(~(bits >> 1) if bits & 1 else bits >> 1)


def write_string(text: str) -> bytes:
    text_bytes = text.encode()
    return _write_long(len(text_bytes)) + text_bytes


def _write_map(pairs: Mapping[str, str]) -> bytes:
    return _write_block([write_string(name) + write_string(text) for name, text in pairs.items()])


def _write_block(items: list[bytes]) -> bytes:
    """Writes `items` as one block, if there are any, followed by the terminating empty block."""
    return b"".join((_write_long(len(items)), *items, b"\0")) if items else b"\0"
