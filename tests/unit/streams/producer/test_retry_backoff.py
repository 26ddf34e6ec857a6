"""The outbox's retry delay grows exponentially up to a limit."""

from orderlane.streams.runtime import timeouts


def test_backoff_doubles_from_one_to_sixty_seconds_minus_jitter():
    delays = [timeouts.get_backoff_seconds(count, 0) for count in (1, 2, 3, 6, 7, 10**6)]

    assert delays == [1, 2, 4, 32, 60, 60]
    assert [timeouts.get_backoff_seconds(count, 1) for count in (1, 7)] == [0.75, 45]
