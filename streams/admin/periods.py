"""Parses the bounds of an accounting period, and determines whether the period is closed.

A period is closed on a partition once every record from before the period's end is applied.
"""

import time
from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from ...projector.rules.guards import MAX_TIMER_LEAD
from ...projector.storage.clock import read_server_time
from ...projector.storage.partitions import Partition, read_lane_partitions
from ...schemas.codecs.json_decision import read_time
from ...schemas.errors import InputError, OrderlaneError, UnavailableError
from ...schemas.times import EARLIEST, LATEST, format_timestamp, to_micros
from ..kafka.cluster import Cluster
from ..projection import open_snapshot
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .backlog import wait_for_offsets

MAX_CLOCK_SKEW_MICROS = MAX_TIMER_LEAD
"""The maximum assumed lead of PostgreSQL's clock over a broker's, which timers also allow for."""

_DAY_MICROS = timedelta(days=1) // timedelta(microseconds=1)

type PeriodBound = date | datetime | str
"""A day, an instant with a time zone, either of those as ISO 8601 text, or "now"."""


class Period(NamedTuple):
    """The bounds of a period, and the time at which they were resolved, in microseconds."""

    start: int
    end: int
    now: int
    zone: tzinfo = UTC
    """The time zone of the dates in messages about the period."""


def load_time_zone(name: str, parameter: str = "time_zone (--time-zone)") -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        hint = "expected an IANA name such as Europe/Berlin"
        raise InputError(f"{parameter} is {name!r}; {hint}") from None


def resolve_bound(name: str, bound: PeriodBound, zone: ZoneInfo, now: int, *, is_end: bool) -> int:
    """Converts `bound` to microseconds. A day resolves to its start, or with `is_end` to its end.

    `name` is the parameter's name in error messages.
    """
    if isinstance(bound, str):
        if bound.lower() == "now":
            return now
        bound = _parse_bound(name, bound)
    if isinstance(bound, datetime):
        micros = read_time(name, bound)
    else:
        day = bound + timedelta(days=1) if is_end and bound < date.max else bound
        micros = to_micros(datetime(day.year, day.month, day.day, tzinfo=zone))
    # The margin keeps the bound within the range of `datetime` in every time zone.
    return min(max(micros, EARLIEST + _DAY_MICROS), LATEST - _DAY_MICROS)


def resolve_period(
    start: PeriodBound, end: PeriodBound, zone: ZoneInfo, now: int, names: tuple[str, str]
) -> Period:
    """`names` are the names of `start` and `end` in error messages."""
    start_time = resolve_bound(names[0], start, zone, now, is_end=False)
    end_time = resolve_bound(names[1], end, zone, now, is_end=True)
    if start_time >= end_time:
        raise InputError(f"{names[0]} is {start}, and must precede {names[1]}, {end}")
    return Period(start_time, end_time, now, zone)


def infer_period_closed(partition: Partition, period: Period) -> bool | None:
    """Returns whether `period` was closed on `partition` when its row was read, at `period.now`.

    Returns None if only `confirm_period_closed` can decide: the period has ended, and `partition`
    has applied no later record.
    """
    if partition.configuration.rules_version == 1 and partition.has_pending:
        return False  # These rules post a pending operation at the time of its own record.
    if _has_applied_later_record(partition, period.end):
        return True
    return False if period.now < period.end + MAX_CLOCK_SKEW_MICROS else None


def confirm_period_closed(cluster: Cluster, partition: Partition, period: Period) -> bool:
    offsets = _find_closing_offsets(cluster, [partition], period.end)
    return partition.next_offset >= offsets[partition.kafka_partition]


def wait_until_period_closed(settings: Settings, end: int, deadline: WaitTimeout) -> None:
    """Waits until the period is closed on every partition, or raises `UnavailableError`."""
    problem = f"the period that ends at {format_timestamp(end)} is not closed"
    while True:
        with open_snapshot(settings) as connection:
            partitions, now = read_lane_partitions(connection), read_server_time(connection)
        partitions = [row for row in partitions if not _has_applied_later_record(row, end)]
        if not partitions:
            return
        if (remaining_seconds := (end + MAX_CLOCK_SKEW_MICROS - now) / 1e6) <= 0:
            break
        deadline.record_progress()
        if deadline.has_expired():
            hint = f"retry in {remaining_seconds + 0.5:.0f} s, or raise the timeout"
            raise UnavailableError(f"{problem}; {hint}")
        time.sleep(min(remaining_seconds, 1))
    offsets = _find_closing_offsets(Cluster(settings), partitions, end)
    try:
        wait_for_offsets(settings, offsets, deadline)
    except UnavailableError as error:
        raise UnavailableError(f"{problem}: {error}") from None


def _parse_bound(name: str, text: str) -> date | datetime:
    for parse in date.fromisoformat, datetime.fromisoformat:
        try:
            return parse(text)
        except ValueError:
            pass
    examples = "a date such as 2027-01-31, an instant such as 2027-01-31T18:00:00Z, or now"
    raise InputError(f"{name} is {text!r}; expected {examples}")


def _has_applied_later_record(partition: Partition, end: int) -> bool:
    """Allows for a new leader whose clock is behind, unless an entry is already posted later."""
    return (
        max(partition.last_posted_at, (partition.last_record_time or 0) - MAX_CLOCK_SKEW_MICROS)
        >= end
    )


def _find_closing_offsets(
    cluster: Cluster, partitions: Collection[Partition], end: int
) -> dict[int, int]:
    """Returns the offset that each partition must reach. The brokers' clocks must be past `end`."""
    topic, (decisions, _) = cluster.settings.decisions_topic, cluster.get_topics()
    if decisions is None or any(row.decisions_topic_id != decisions.id for row in partitions):
        problem = f"topic {topic} is missing, or is not the topic that this database has applied"
        raise OrderlaneError(f"{problem}; see `orderlane status`")
    partition_ids = [partition.kafka_partition for partition in partitions]
    # Read the high watermarks first, so that they cannot include a record that the search missed.
    high_watermarks = cluster.get_end_offsets(topic, partition_ids, committed=False)
    # Append times are whole milliseconds, so round `end` up.
    return high_watermarks | cluster.find_offsets(topic, dict.fromkeys(partition_ids, end + 999))
