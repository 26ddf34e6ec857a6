"""The bounds of a period resolve to instants."""

from datetime import UTC, date, datetime

import pytest

from orderlane.schemas.errors import InputError
from orderlane.schemas.times import format_timestamp, to_datetime
from orderlane.streams.admin.periods import load_time_zone, resolve_bound


@pytest.mark.parametrize(
    ("bound", "zone_name", "is_end", "expected"),
    [
        ("2027-01-31", "UTC", False, "2027-01-31T00:00:00Z"),
        (date(2027, 1, 31), "UTC", True, "2027-02-01T00:00:00Z"),
        # This day has 23 hours.
        ("2025-03-30", "Europe/Berlin", False, "2025-03-29T23:00:00Z"),
        ("2025-03-30", "Europe/Berlin", True, "2025-03-30T22:00:00Z"),
        # This day starts at 01:00.
        ("2025-09-07", "America/Santiago", False, "2025-09-07T04:00:00Z"),
        ("2027-01-31T18:00:00+01:00", "Asia/Tokyo", True, "2027-01-31T17:00:00Z"),
        (datetime(2027, 1, 31, tzinfo=UTC), "Asia/Tokyo", True, "2027-01-31T00:00:00Z"),
        ("now", "Asia/Tokyo", True, "1970-01-01T00:00:05Z"),
    ],
)
def test_a_bound_resolves_to_an_instant(bound, zone_name, is_end, expected):
    micros = resolve_bound("end", bound, load_time_zone(zone_name), 5_000_000, is_end=is_end)
    assert format_timestamp(micros) == expected


@pytest.mark.parametrize("zone_name", ["Pacific/Kiritimati", "America/Anchorage"])
@pytest.mark.parametrize("day", [date.min, date.max])
def test_an_extreme_day_can_be_shown_in_its_time_zone(day, zone_name):
    zone = load_time_zone(zone_name)
    micros = resolve_bound("end", day, zone, 0, is_end=day == date.max)
    assert to_datetime(micros).astimezone(zone).year == day.year


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2027-02-30", "end is '2027-02-30'; expected a date such as"),
        ("", "end is ''; expected a date such as"),
        ("2027-01-31T18:00:00", "end has no time zone"),
    ],
)
def test_an_invalid_bound_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        resolve_bound("end", text, load_time_zone("UTC"), 0, is_end=True)


@pytest.mark.parametrize("name", ["Berlin", "Europe", "", "../UTC"])
def test_an_unknown_time_zone_is_rejected(name):
    with pytest.raises(InputError, match="expected an IANA name"):
        load_time_zone(name)
