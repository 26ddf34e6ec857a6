"""A JSON array is read incrementally, so memory use does not depend on its length."""

import io
import json
from itertools import chain, islice, repeat

import pytest

from orderlane.schemas.codecs.decision_file import read_json_values
from orderlane.schemas.errors import InputError
from tests.support.decisions import build_decision
from tests.support.files import collect_file_errors

ELEMENT = build_decision("F-READY", metadata={"note": "é" * 1000})
TEXT = json.dumps(ELEMENT, ensure_ascii=False)
MAX_READ_BYTES = 20 * 2**20


class InfiniteStream(io.RawIOBase):
    """Yields `start`, then `repeated` indefinitely, and fails at `MAX_READ_BYTES`."""

    def __init__(self, start, repeated_chunk):
        self._chunks = chain([start.encode()], repeat(repeated_chunk.encode()))
        self._byte_count = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        chunk = next(self._chunks)
        self._byte_count += len(chunk)
        assert self._byte_count < MAX_READ_BYTES, "the reader is loading the whole array"
        buffer[: len(chunk)] = chunk
        return len(chunk)


@pytest.mark.parametrize("separator", [",", ",\n"])
def test_elements_are_yielded_before_the_array_ends(separator):
    values = read_json_values(io.BufferedReader(InfiniteStream("[", TEXT + separator)))

    assert list(islice(values, 5000)) == [
        (1 + index * separator.count("\n"), ELEMENT) for index in range(5000)
    ]


@pytest.mark.parametrize(("start", "chunk"), [('[\n"', "x"), ("[\n[", "true,"), ("[\n{", " ")])
def test_an_unbounded_element_is_one_error(start, chunk):
    with pytest.raises(InputError, match=r"^line 2: the array element is too long"):
        list(read_json_values(io.BufferedReader(InfiniteStream(start, chunk * 1000))))


def test_a_syntax_error_in_a_long_line_reports_its_column():
    start = "[" + f"{TEXT}," * 6000

    [error] = collect_file_errors(f"{start}?,{TEXT}]")

    assert error.startswith(f"line 1: invalid JSON at column {len(start) + 1},")
