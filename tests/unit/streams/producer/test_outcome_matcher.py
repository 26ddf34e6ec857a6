"""`OutcomeMatcher` finds a record's outcome by offset, or through its waiting operation."""

from types import SimpleNamespace

import pytest

from orderlane.schemas.outcome import DEAD_LETTER, OPERATION_CONFLICT, WAITING
from orderlane.streams.producer.outcome_matcher import OutcomeMatcher


def build_outcome(offset, status="applied", **fields):
    defaults = {
        "tenant": "t",
        "lane": "l",
        "operation_id": "op",
        "duplicate": False,
        "reason": None,
    }
    return SimpleNamespace(offset=offset, status=status, **defaults | fields)


def list_matches(matcher, *outcomes):
    return list(matcher.match_outcomes(outcomes, outcomes.__getitem__))


def test_only_outcomes_at_the_sent_offsets_match():
    outcomes = [build_outcome(offset) for offset in range(6)]

    assert list_matches(OutcomeMatcher([1, 4]), *outcomes) == [(0, 1, False), (1, 4, False)]


def test_a_waiting_record_matches_its_final_outcome_in_a_later_batch():
    matcher = OutcomeMatcher([3])

    assert list_matches(matcher, build_outcome(3, WAITING)) == []
    assert list_matches(matcher, build_outcome(3))[0] == (0, 0, False)


@pytest.mark.parametrize(
    "unrelated_fields",
    [
        {"tenant": "other"},
        {"lane": "other"},
        {"operation_id": "other"},
        {"duplicate": True},
        {"reason": OPERATION_CONFLICT},
        {"status": DEAD_LETTER},
    ],
    ids=str,
)
def test_a_duplicate_of_a_waiting_operation_matches_only_its_final_outcome(unrelated_fields):
    duplicate = build_outcome(5, WAITING, duplicate=True)
    unrelated_outcome, final_outcome = build_outcome(6, **unrelated_fields), build_outcome(2)

    assert list_matches(OutcomeMatcher([5]), duplicate, unrelated_outcome, final_outcome) == [
        (0, 2, True)
    ]
