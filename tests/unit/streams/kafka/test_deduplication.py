"""Only the first outcome with each sequence passes the filter."""

from types import SimpleNamespace

import pytest

from orderlane.streams.kafka.deduplication import filter_first_appearances


def build_records(sequences):
    return ((SimpleNamespace(sequence=value), offset) for offset, value in enumerate(sequences))


@pytest.mark.parametrize(
    ("sequences", "last_sequence", "expected"),
    [
        ([1, 2, 1, 2, 3], 0, [(1, 0, 0), (2, 1, 0), (3, 4, 0)]),
        ([1, 2, 3], 2, [(3, 2, 0)]),
        ([1, 4, 2, 5], 0, [(1, 0, 0), (4, 1, 2), (5, 3, 0)]),
        ([1, 2], 2, []),
    ],
)
def test_repeats_are_skipped_and_gaps_are_counted(sequences, last_sequence, expected):
    results = filter_first_appearances(build_records(sequences), last_sequence)

    assert [(outcome.sequence, offset, gap) for outcome, offset, gap in results] == expected


def test_no_record_is_read_ahead():
    records = build_records([1, 2, 3])

    next(filter_first_appearances(records, 0))

    assert [offset for _, offset in records] == [1, 2]
