"""A check's pause scales with its duration, and a late or failed result is never current."""

from types import SimpleNamespace

import pytest

from orderlane.cli.console import periodic_check
from orderlane.schemas.errors import OrderlaneError, UnavailableError

INTERVAL_SECONDS, TIMEOUT_SECONDS = 2, 10


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(periodic_check, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def run_check(clock, durations):
    """Runs a check once for each duration or exception. Returns the check and each pause."""
    remaining_durations = list(durations)

    def count_orders():
        if isinstance(duration := remaining_durations.pop(0), Exception):
            raise duration
        clock.now += duration

    check = periodic_check.PeriodicCheck(
        "the counts", count_orders, INTERVAL_SECONDS, TIMEOUT_SECONDS, 100
    )
    return check, [check.run_once() for _ in durations]


@pytest.mark.parametrize("durations", [[5, 0], [0, 5, 0], [0, 5, 5, 0], [30, 0]])
def test_a_blocked_query_does_not_increase_the_pause(clock, durations):
    assert set(run_check(clock, durations)[1]) == {INTERVAL_SECONDS}


@pytest.mark.parametrize(("duration", "expected_pause"), [(1, 100), (3, 300), (30, 300)])
def test_the_pause_scales_with_the_duration_up_to_a_maximum(clock, duration, expected_pause):
    check, pauses = run_check(clock, [duration] * 3)

    assert pauses[1:] == [expected_pause] * 2
    clock.now += expected_pause + duration
    assert check.is_current


def test_the_result_of_a_blocked_query_is_stale_and_is_read_again_immediately(clock):
    check, pauses = run_check(clock, [0, 30])

    assert (check.has_failed, check.is_current, pauses[-1]) == (True, False, 0)


@pytest.mark.parametrize("durations", [[], [0]])
def test_a_check_fails_if_its_thread_stops(clock, durations):
    check, _ = run_check(clock, durations)
    assert (check.has_failed, check.is_current) == (False, bool(durations))

    clock.now += INTERVAL_SECONDS + TIMEOUT_SECONDS + 1

    assert (check.has_failed, check.is_current) == (True, False)


@pytest.mark.parametrize(
    ("error", "expected_cause", "expected_log_count"),
    [
        (OrderlaneError("bad statement"), "bad statement", 1),
        (KeyError("bug"), "Unexpected KeyError; see the log.", 1),
        (UnavailableError("no response"), "no response", 0),
    ],
)
def test_any_error_fails_the_check_and_is_retried(
    clock, caplog, error, expected_cause, expected_log_count
):
    check, pauses = run_check(clock, [1, 1, error, error])

    assert (check.error, check.is_current) == (expected_cause, False)
    assert pauses[2:] == [INTERVAL_SECONDS] * 2
    assert len(caplog.records) == expected_log_count
    assert run_check(clock, [error, 0])[0].is_current
