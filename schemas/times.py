"""Converts between internal times (microseconds since the Unix epoch) and aware datetimes."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_micros(timestamp: datetime) -> int:
    return (timestamp - _EPOCH) // _MICROSECOND


def to_datetime(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def format_timestamp(micros: int) -> str:
    return to_datetime(micros).isoformat().replace("+00:00", "Z")


EARLIEST = to_micros(datetime.min.replace(tzinfo=UTC))
LATEST = to_micros(datetime.max.replace(tzinfo=UTC))
UNSET_TIMES = frozenset((EARLIEST, 0))
"""The zero values of other languages' time types: the years 1 and 1970."""
