"""Splits a decision file, JSON Lines or one JSON array, into numbered JSON values."""

import json
import re
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from typing import BinaryIO, TextIO

from ..errors import InputError, InvalidDecision
from ..messages.validation import MAX_DECISION_BYTES
from .envelopes import unwrap_envelopes
from .json_decision import JSON_DECODER

# JSON can be six times the size of a valid decision, because one byte may become \u0001.
_MAX_LINE_LENGTH = 8 * MAX_DECISION_BYTES
_SPACE = re.compile(r"\s*")
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


def read_json_values(source: BinaryIO) -> Iterator[tuple[int, object]]:
    """Yields (line number, value). Raises `InputError` at the first invalid JSON."""
    # surrogateescape defers an invalid byte to the parser, so the error can name its line.
    text = TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
    try:
        has_read_value = False
        for line_number, line in enumerate(iter(partial(text.readline, _MAX_LINE_LENGTH), ""), 1):
            if line.isspace():
                continue
            if not has_read_value and line.lstrip().startswith("["):
                yield from _ArrayReader(text, line, line_number).read_elements()
                return
            has_read_value = True
            yield line_number, _parse_line(line, line_number)
    finally:
        if not source.closed:
            text.detach()


def _parse_line(line: str, line_number: int) -> object:
    if len(line) == _MAX_LINE_LENGTH:
        raise InputError(f"line {line_number}: the line is too long; a decision's limit is 256 KiB")
    line = line.strip()
    try:
        value, end = _decode_value(line, 0, line_number)
    except json.JSONDecodeError as error:
        message = _describe_syntax_error(error, error.colno)
        raise InputError(f"line {line_number}: {message}") from None
    if end < len(line):
        raise InputError(
            f"line {line_number}: {line[end : end + 20].strip()!r} follows the decision; "
            "write one decision on each line, with no commas between, or one JSON array"
        )
    return value


class _ArrayReader:
    """Reads a JSON array of any length, and buffers at most twice `_MAX_LINE_LENGTH` characters."""

    def __init__(self, stream: TextIO, first_line: str, line_number: int) -> None:
        self._stream, self._is_exhausted = stream, False
        self._buffer, self._position = first_line, first_line.index("[") + 1
        self._line_number = line_number
        self._column_offset = 0
        """The number of characters discarded from the buffer's first line."""

    def read_elements(self) -> Iterator[tuple[int, object]]:
        while (token := self._peek_token()) not in ("]", ""):
            yield self._line_number, self._read_element()
            if (token := self._peek_token()) == ",":
                self._position += 1
            elif token not in ("]", ""):
                raise self._build_error("a comma is missing before this decision")
        if not token:
            raise self._build_error("the array has no closing ]; the file may be truncated")
        self._position += 1
        if self._peek_token():
            raise self._build_error("text follows the array; a file has one array")

    def _peek_token(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the stream."""
        while True:
            if space := _SPACE.match(self._buffer, self._position):
                self._advance_position(space.end())
            if self._is_exhausted or len(self._buffer) - self._position >= _MAX_LINE_LENGTH:
                return self._buffer[self._position : self._position + 1]
            self._column_offset = self._get_column(self._position) - 1
            chunk = self._stream.read(_MAX_LINE_LENGTH)
            self._buffer, self._position = self._buffer[self._position :] + chunk, 0
            self._is_exhausted = len(chunk) < _MAX_LINE_LENGTH

    def _read_element(self) -> object:
        try:
            value, end = _decode_value(self._buffer, self._position, self._line_number)
        except json.JSONDecodeError as error:
            # `error.pos` is the start of an unterminated string. Any other truncated token starts
            # within 16 characters of the buffer's end.
            at_buffer_end = error.msg.startswith("Unterminated") or error.pos + 16 > len(error.doc)
            if at_buffer_end and not self._is_exhausted:
                message = "the array element is too long; a decision's limit is 256 KiB"
            else:
                self._advance_position(error.pos)
                message = _describe_syntax_error(error, self._get_column(error.pos))
            raise self._build_error(message) from None
        self._advance_position(end)
        return value

    def _advance_position(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _get_column(self, position: int) -> int:
        newline = self._buffer.rfind("\n", 0, position)
        return position - newline + (self._column_offset if newline < 0 else 0)

    def _build_error(self, message: str) -> InputError:
        return InputError(f"line {self._line_number}: {message}")


def _decode_value(text: str, start: int, line_number: int) -> tuple[object, int]:
    """Returns the unwrapped value and its end index. A `JSONDecodeError` reaches the caller."""
    try:
        value, end = JSON_DECODER.raw_decode(text, start)
        try:
            return unwrap_envelopes(value), end
        except ValueError as error:
            raise InvalidDecision(f"the embedded decision is not valid JSON: {error}") from None
    except json.JSONDecodeError:
        raise
    except InvalidDecision as error:
        raise InputError(f"line {line_number}: {error}") from None
    except RecursionError, ValueError:
        message = f"line {line_number}: a value is nested too deeply or is too long"
        raise InputError(message) from None


def _describe_syntax_error(error: json.JSONDecodeError, column: int) -> str:
    if _NOT_UTF8.search(error.doc, error.pos, error.pos + 4):
        return f"the text at column {column} is not UTF-8; save the file as UTF-8"
    excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if not excerpt:
        return "the decision is truncated; write each on one line, or all in one JSON array"
    return f"invalid JSON at column {column}, {excerpt!r}: {error.msg.removesuffix(' at').lower()}"
