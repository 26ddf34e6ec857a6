"""Reads Avro's binary encoding, and rejects anything that the specification does not allow.

fastavro accepts a negative union or enum index, and drops the high bits of an overlong varint.
Either behavior would decode a corrupt value as a different decision.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from struct import Struct
from textwrap import indent
from typing import Any, cast

from ..times import to_datetime

type Read = Callable[[bytes, int], tuple[Any, int]]
"""A reader takes the data and an offset, and returns the decoded value and the next offset.

It raises `IndexError` for truncated data, and `ValueError` or `OverflowError` for invalid data.
"""
type RecordTypes = Mapping[str, Any]
"""Maps the full name of an Avro record to a `msgspec.Struct` class, or to `tuple`."""

# The statements that read `{value}`. They inline a varint of one byte, which nearly all are.
_CALL_TEMPLATE = "{value}, offset = {read}(data, offset)"
_TEMPLATES = {
    "long": """\
if (byte := data[offset]) & 0x81:
    {value}, offset = {read}(data, offset)
else:
    {value} = byte >> 1
    offset += 1""",
    "string": """\
if (byte := data[offset]) & 0x81 or (end := offset + 1 + (byte >> 1)) > len(data):
    {value}, offset = {read}(data, offset)
else:
    {value} = data[offset + 1 : end].decode()
    offset = end""",
}
_OPTIONAL_TEMPLATE = """\
if not (byte := data[offset]):
    {value} = None
    offset += 1
elif byte == 2:
    offset += 1
{branch}
else:
    {value}, offset = {read}_union(data, offset)"""
TIME_UNITS = {"timestamp-micros": 1, "timestamp-millis": 1000}


def build_avro_reader(
    schema: Any, named_schemas: Mapping[str, Any], record_types: RecordTypes = frozendict()
) -> Read:
    """Builds a reader for `schema`, which must be parsed by fastavro and not be recursive.

    A record is decoded to the struct that `record_types` has for its name, or else to a dict.
    """
    build = partial(build_avro_reader, named_schemas=named_schemas, record_types=record_types)
    if isinstance(schema, str):
        return _PRIMITIVES.get(schema) or build(named_schemas[schema])
    if isinstance(schema, list):
        return _build_union_reader([*map(build, schema)])
    match schema["type"]:
        case "record":
            return _compile_record_reader(schema["fields"], record_types.get(schema["name"]), build)
        case "array":
            return _build_array_reader(build(schema["items"]))
        case "map":
            return _build_map_reader(build(schema["values"]))
        case "enum":
            return _build_union_reader([*map(_build_constant_reader, schema["symbols"])])
        case "fixed":
            return lambda data, offset: _read_fixed(data, offset, schema["size"])
        case "long" if unit := TIME_UNITS.get(schema.get("logicalType")):
            return _build_timestamp_reader(unit)
    return _PRIMITIVES[schema["type"]]


def read_long(data: bytes, offset: int) -> tuple[int, int]:
    # The loop is unrolled. Each subtraction removes the previous byte's continuation bit.
    if (bits := data[offset]) < 128:
        offset += 1
    elif (bits := bits + data[offset + 1] * 2**7 - 2**7) < 2**14:
        offset += 2
    elif (bits := bits + data[offset + 2] * 2**14 - 2**14) < 2**21:
        offset += 3
    elif (bits := bits + data[offset + 3] * 2**21 - 2**21) < 2**28:
        offset += 4
    else:
        high_bits, byte_count = _read_high_bits(data[offset + 4 : offset + 10])
        bits = bits - 2**28 + high_bits
        offset += 4 + byte_count
    return ~(bits >> 1) if bits & 1 else bits >> 1, offset


@lru_cache(maxsize=1024)  # Timestamps that are minutes apart have the same high bits.
def _read_high_bits(data: bytes) -> tuple[int, int]:
    """Reads a varint from its fifth byte on. Returns the value of those bytes, and their count."""
    bits = 0
    for index in range(6):
        bits += (data[index] & 127) << 28 + 7 * index
        if data[index] < 128 and bits < 2**64:
            return bits, index + 1
        if bits >= 2**64:
            break
    raise ValueError("a long has more than 64 bits")


def _read_int(data: bytes, offset: int) -> tuple[int, int]:
    value, offset = read_long(data, offset)
    if not -(2**31) <= value < 2**31:
        raise ValueError(f"the int {value} has more than 32 bits")
    return value, offset


def _read_boolean(data: bytes, offset: int) -> tuple[bool, int]:
    if data[offset] > 1:
        raise ValueError(f"a boolean byte is {data[offset]}, expected 0 or 1")
    return data[offset] == 1, offset + 1


def _read_fixed(data: bytes, offset: int, size: int) -> tuple[bytes, int]:
    if not 0 <= size <= len(data) - offset:
        raise IndexError
    return data[offset : offset + size], offset + size


def _read_bytes(data: bytes, offset: int) -> tuple[bytes, int]:
    size, offset = read_long(data, offset)
    return _read_fixed(data, offset, size)


def _read_string(data: bytes, offset: int) -> tuple[str, int]:
    size, offset = read_long(data, offset)
    content, offset = _read_fixed(data, offset, size)
    return content.decode(), offset


def _build_constant_reader(value: object) -> Read:
    return lambda _, offset: (value, offset)


def _build_float_reader(layout: Struct) -> Read:
    return lambda data, offset: (
        layout.unpack(_read_fixed(data, offset, layout.size)[0])[0],
        offset + layout.size,
    )


def _build_timestamp_reader(unit: int) -> Read:
    def read(data: bytes, offset: int) -> tuple[object, int]:
        value, offset = read_long(data, offset)
        return to_datetime(value * unit), offset

    return read


def _build_union_reader(branches: list[Read]) -> Read:
    branch_by_byte = {2 * index: branch for index, branch in enumerate(branches[:64])}

    def read(data: bytes, offset: int) -> tuple[object, int]:
        if branch := branch_by_byte.get(data[offset]):
            return branch(data, offset + 1)
        index, offset = read_long(data, offset)
        if not 0 <= index < len(branches):
            raise ValueError(f"union or enum index is {index}, expected 0 to {len(branches) - 1}")
        return branches[index](data, offset)

    return read


def _compile_record_reader(fields: Any, record_type: Any, build: Callable[[Any], Read]) -> Read:
    """Compiles one function for the whole record, which avoids a function call for each field.

    A producer's schema is untrusted, so its field names are passed in `scope`, not in the source.
    """
    names = [field["name"] for field in fields]
    scope: dict[str, object] = {"record_type": record_type}
    statements = []
    for index, field in enumerate(fields):
        schema, value, read = field["type"], f"value_{index}", f"read_{index}"
        is_optional = isinstance(schema, list) and len(schema) == 2 and schema[0] == "null"
        if is_optional:
            schema = schema[1]
        scope[read], scope[f"name_{index}"] = (read_value := build(schema)), names[index]
        template = _TEMPLATES.get(schema if isinstance(schema, str) else "", _CALL_TEMPLATE)
        statement = template.format(value=value, read=read)
        if is_optional:
            scope[f"{read}_union"] = _build_union_reader([_PRIMITIVES["null"], read_value])
            branch = indent(statement, "    ")
            statement = _OPTIONAL_TEMPLATE.format(value=value, read=read, branch=branch)
        statements.append(statement)
    statements.append(f"return {_build_result_expression(names, record_type)}, offset")
    exec(f"def read(data, offset):\n{indent('\n'.join(statements), '    ')}", scope)
    return cast(Read, scope["read"])


def _build_result_expression(names: list[str], record_type: Any) -> str:
    indexes = range(len(names))
    if record_type is None:
        return f"{{{', '.join(f'name_{index}: value_{index}' for index in indexes)}}}"
    values = "".join(f"value_{index}, " for index in indexes)
    if record_type is tuple:
        return f"({values})"
    if record_type.__match_args__[: len(names)] == tuple(names):
        return f"record_type({values})"
    # Each keyword is a field of the struct, and a field that the struct lacks is dropped.
    keywords = [name for name in record_type.__struct_fields__ if name in names]
    return f"record_type({', '.join(f'{name}=value_{names.index(name)}' for name in keywords)})"


def _build_array_reader(read_item: Read) -> Read:
    def read(data: bytes, offset: int) -> tuple[object, int]:
        items: list[object] = []
        while True:
            count, offset = read_long(data, offset)
            if not count:
                return items, offset
            if count < 0:
                # A negative count is followed by the block's size in bytes, which is unused.
                _, offset = read_long(data, offset)
            for _ in range(abs(count)):
                item, offset = read_item(data, offset)
                items.append(item)

    return read


def _build_map_reader(read_value: Read) -> Read:
    def read_pair(data: bytes, offset: int) -> tuple[object, int]:
        name, offset = _read_string(data, offset)
        value, offset = read_value(data, offset)
        return (name, value), offset

    read_pairs = _build_array_reader(read_pair)

    def read(data: bytes, offset: int) -> tuple[object, int]:
        pairs, offset = read_pairs(data, offset)
        return dict(pairs), offset

    return read


_PRIMITIVES: dict[str, Read] = {
    "null": _build_constant_reader(None),
    "boolean": _read_boolean,
    "int": _read_int,
    "long": read_long,
    "float": _build_float_reader(Struct("<f")),
    "double": _build_float_reader(Struct("<d")),
    "bytes": _read_bytes,
    "string": _read_string,
}
