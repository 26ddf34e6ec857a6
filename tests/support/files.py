"""Reads and validates decision files as `send` does."""

from io import BytesIO

import pytest

from orderlane.schemas.codecs.decision_file import read_json_values
from orderlane.schemas.codecs.records import decode_record
from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.catalog import get_cached_catalog
from orderlane.streams.producer.validation import DecisionValidator
from tests.support.rules import FOOD


def parse_decision_file(content):
    source = BytesIO(content.encode() if isinstance(content, str) else content)
    records = DecisionValidator(get_cached_catalog(FOOD), "line").validate_all(
        read_json_values(source)
    )
    return [decode_record(value) for _, value, _ in records]


def collect_file_errors(content):
    with pytest.raises(InputError) as exc_info:
        parse_decision_file(content)
    *errors, last_line = str(exc_info.value).split("\n")
    assert last_line == "no decision was sent"
    return errors
