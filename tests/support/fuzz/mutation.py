"""Random mutations of bytes and of parsed JSON and TOML trees."""

import copy
import json

from tests.support.wire import encode_avro_long

LONGS = (0, 1, -1, -2, -3, 2, 64, -65, 2**31, 2**40, 2**63 - 1, -(2**63))
SPLICES = (
    *map(encode_avro_long, LONGS),
    *(b"\x8a" + b"\x80" * 8 + b"\x02", b"\xff" * 12, b"\x80" * 11, b"\x80\0", b"\x80"),
    *(b"\xed\xa0\x80", b"\xc0\x80", b"\xef\xbb\xbf", "\u2028".encode(), "\xa0".encode()),
    *(rb"\ud800", rb"\u0000", b"\\", b"\r", b"\n", b"\r\n", b"\x0c", b"\x1c", b"#", b"."),
    *(b"[", b"]", b"{", b"}", b",", b'"', b"'", b'"""', b"'''", b"=", b"e9", b"-", b"null"),
)


class RawText(str):
    """Text that is serialized verbatim, for output that no encoder would produce."""


class KeyValuePairs(list):
    """An object as key-value pairs, which allows duplicate keys."""


NUMBERS = (*LONGS, 86_400, 86_401, 10**15, 10**15 + 1, 2**63, -(2**64), 10**400, 1.5, 2.0)
TEXTS = (
    *("", " ", "\0", "a\0b", "\ud800", "\udc80", "\u2028", "\x1b[2J", "'; --", "\\N", "a\tb\n"),
    *("x" * 200, "x" * 201, "🍜" * 200, "ß" * 200, "İ" * 200, "\1" * 200, "eur", "Courier", "7"),
)
TIMES = (
    *("0001-01-01T00:00:00Z", "0001-01-01T00:00:00+23:59", "1969-12-31T23:59:59.999999Z"),
    *("9999-12-31T23:59:59.999999Z", "9999-12-31T23:59:59-23:59", "9999-12-31T24:00:00Z"),
    *("9999-12-31T23:59:60Z", "2027-02-30T12:00:00Z", "2027-01-04T12:00:00+99:99", "2027-01-04"),
    *("2027-01-04T12:00:00", "2027-01-04T12:00:00.25-05:30", f"2027-01-04T12.{'9' * 5000}Z"),
)
STRUCTURES = (
    None,
    True,
    False,
    [],
    [None],
    [[]],
    [{}],
    {},
    {"\0": "\0"},
    {"a": 1},
    {"a": {"b": []}},
)
RAW_TEXTS = tuple(
    map(RawText, ("NaN", "-Infinity", "1e999", "-0", "1E2", "9" * 5000, "0x" + "f" * 5000))
)
# The last three values grow sixfold when escaped.
LARGE_VALUES = ("x" * 300_000, "\1" * 40_000, "\x7f" * 250_000, {"k": "\x01" * 43_000})


def choose_edge_case_value(random):
    if random.random() < 0.004:
        return random.choice(LARGE_VALUES)
    if random.random() < 0.04:
        # Python's parsers hit the recursion limit in these ranges, depending on stack depth.
        depth = random.choice((5, 40, random.randrange(300, 1010), 20_000))
        return RawText("[" * depth + "]" * depth)
    return copy.deepcopy(
        random.choice(random.choice((NUMBERS, TEXTS, TIMES, STRUCTURES, RAW_TEXTS)))
    )


def mutate_bytes(value, random):
    value = bytearray(value)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        start = random.randrange(len(value) + 1)
        end = start + random.choice((0, 1, 1, 1, 1, 1, 5, 1000))
        new_byte = bytes(byte ^ 1 << random.randrange(8) for byte in value[start : start + 1])
        patches = new_byte, random.randbytes(1), random.choice(SPLICES), value[start:end] * 2, b""
        value[start:end] = random.choice(patches)
    return bytes(value)


def mutate_tree(tree, random, names, generate_value=choose_edge_case_value):
    """Returns a copy with nodes replaced, added under one of `names`, deleted or copied."""
    tree = copy.deepcopy(tree)
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        node = random.choice([tree, *_iter_containers(tree)])
        keys = [*node] if isinstance(node, dict) else range(len(node))
        change = random.choice(("replace", "replace", "add", "add", "drop", "copy"))
        if change == "add" or not keys:
            if isinstance(node, dict):
                node[random.choice(names)] = generate_value(random)
            else:
                node.append(copy.deepcopy(random.choice([*node, generate_value(random)])))
        elif change == "drop":
            del node[random.choice(keys)]
        else:
            other = copy.deepcopy(node[random.choice(keys)])
            node[random.choice(keys)] = other if change == "copy" else generate_value(random)
    return tree


def _iter_containers(node):
    if isinstance(node, dict | list):
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iter_containers(child)


def serialize_tree(node, escaped=True, separator=":"):
    """Serializes `node` as JSON, or as a TOML value if `separator` is "="."""
    if isinstance(node, RawText):
        return node
    if isinstance(node, dict | KeyValuePairs):
        pairs = node.items() if isinstance(node, dict) else node
        parts = (
            separator.join(serialize_tree(element, escaped, separator) for element in pair)
            for pair in pairs
        )
        return "{" + ",".join(parts) + "}"
    if isinstance(node, list):
        return "[" + ",".join(serialize_tree(element, escaped, separator) for element in node) + "]"
    return json.dumps(node, ensure_ascii=escaped)
