"""Tests the decoding and the limits of maintenance records."""

import pytest

from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import Undecodable
from orderlane.schemas.messages.control import DISMISS, ERASE, DeadLetterKey, Maintenance

KEY = DeadLetterKey(3, 2**40)


def decode_maintenance(record, rules_version):
    return decode_entry(encode_control(record), False, 7, 0, None, rules_version)


@pytest.mark.parametrize("rules_version", [2, 3])
def test_largest_record_round_trips_without_a_lane(rules_version):
    record = Maintenance(ERASE, (KEY,) * 1000, operation_keys=("0f" * 16,) * 2000)
    entry, lane = decode_maintenance(record, rules_version)
    assert (entry.record, lane) == (record, None)


@pytest.mark.parametrize(
    ("record", "rules_version", "reason", "detail"),
    [
        (Maintenance(DISMISS, (KEY,)), 1, "unknown_schema", "No known schema has the fingerprint"),
        (Maintenance("drop\0"), 2, "invalid_maintenance", r"action is 'drop\\x00', expected"),
        (Maintenance(DISMISS, (KEY,) * 1001), 2, "invalid_maintenance", "has 1,001 items"),
        (Maintenance(DISMISS, (DeadLetterKey(-1, 0),)), 2, "invalid_maintenance", "negative"),
        (Maintenance(ERASE, operation_keys=("0f" * 16,) * 2001), 2, "invalid_maintenance", "2,001"),
        (Maintenance(ERASE, operation_keys=("0g" * 16,)), 2, "invalid_maintenance", "not match"),
    ],
)
def test_unsupported_record_is_a_dead_letter(record, rules_version, reason, detail):
    with pytest.raises(Undecodable, match=detail) as error:
        decode_maintenance(record, rules_version)
    assert error.value.reason == reason
