"""Fuzzes decision files, comparing the reader of `send` with the standard `json` module."""

import json
import re
from codecs import BOM_UTF8
from contextlib import suppress
from itertools import islice

from orderlane.schemas.errors import InputError
from tests.support.files import parse_decision_file
from tests.support.fuzz import oracle
from tests.support.fuzz.mutation import mutate_bytes
from tests.support.fuzz.record_checks import (
    check_entry_outcome,
    decode_fuzz_record,
    flatten_decision,
)
from tests.support.fuzz.records import Record, build_mutated_json, generate_valid_decisions
from tests.support.rules import Rules, encode_avro_record

# The oracle does not check which fields an action allows, or which currencies exist.
_SEMANTIC_ERRORS = re.compile(
    "requires the field|invalid for action|lifecycle is|ISO 4217|no active lifecycle|"
    "the limit is 256 KiB|changes nothing|requires exactly one of"
)


def generate_decision_file_trials(random):
    decisions = generate_valid_decisions(random)
    while True:
        yield (
            check_decision_file,
            _build_mutated_file(list(islice(decisions, random.choice((1, 2, 4)))), random),
        )


def _build_mutated_file(decisions, random):
    values = [json.dumps(decision, ensure_ascii=False).encode() for decision in decisions]
    mutate_whole_file = random.random() < 0.4
    if not mutate_whole_file:
        index = random.randrange(len(values))
        values[index] = build_mutated_json(decisions[index], random)
    newline = random.choice((b"\n", b"\r\n", b"\n \n", b"\r"))
    as_array = b"[" + newline + (b"," + newline).join(values) + b"]"
    content = random.choice((b"", BOM_UTF8)) + random.choice((newline.join(values), as_array))
    return mutate_bytes(content, random) if mutate_whole_file else content


def _parse_reference_values(content):
    if BOM_UTF8.startswith(content):
        return []  # Python's streams read a file with only a truncated BOM as empty.
    # A byte that is not UTF-8 is invalid in a decision, and ignored in the rest of an envelope.
    text = content.decode("utf-8-sig", errors="surrogateescape")
    if not text.lstrip().startswith("["):
        lines = (line.strip() for line in re.split("[\r\n]", text))
        return [oracle.parse_json(line) for line in lines if line]
    with suppress(oracle.UnreadableError):
        return oracle.parse_json(text)
    # A trailing comma or non-JSON whitespace between decisions does not change the meaning.
    normalized_text = "".join(_normalize_outer_whitespace(text.strip()))
    return oracle.parse_json(re.sub(r'(?<=[}"]) ?, ?]$', "]", normalized_text))


def _normalize_outer_whitespace(text):
    """Yields the tokens of `text`, with one space for each run of whitespace at depth 1."""
    depth = 0
    for token in re.findall(r'(?s)"(?:\\.|[^"\\])*"|\s+|.', text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        yield " " if depth == 1 and token.isspace() else token


def check_decision_file(content):
    try:
        result, errors = parse_decision_file(content), []
    except InputError as error:
        result, errors = None, str(error).split("\n")[:-1]
        assert errors and all(re.match(r"line \d+: .{5,1000}$", error) for error in errors), errors
    try:
        expected = [
            oracle.interpret_decision(oracle.unwrap_envelopes(reference_value))
            for reference_value in _parse_reference_values(content)
        ]
    except oracle.UnreadableError, oracle.InvalidError:
        assert errors, "an invalid file was accepted"
        return "rejected"
    except oracle.UndecidableError:
        return "undecidable"
    if errors:
        assert all(map(_SEMANTIC_ERRORS.search, errors)), f"a valid file was rejected: {errors}"
        return "semantic error"
    assert list(map(flatten_decision, result)) == expected, f"the decisions differ from {expected}"
    rules = Rules()
    for offset, value in enumerate(_parse_reference_values(content)):
        check_entry_outcome(
            rules,
            decode_fuzz_record(Record(encode_avro_record(oracle.unwrap_envelopes(value))), offset),
        )
    return "read"
