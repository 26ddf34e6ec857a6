"""Checks when a failing event is retried and set aside, on a simulated clock."""

from orderlane.streams.sinks.config import WebhookConfig
from orderlane.streams.sinks.retry_policy import RetryPolicy
from orderlane.streams.sinks.webhook_client import Failure

REJECTED = Failure("500", "HTTP 500")
UNAVAILABLE = Failure("503", "HTTP 503", is_unavailable=True)


def create_policy(**keys):
    return RetryPolicy(WebhookConfig(start="latest", url="", secret_env=(), **keys))


def record_failures(policy, *attempts, event_id="e"):
    """Returns whether the event has expired after each `(failure, time)` on partition 0."""
    results = []
    for failure, now in attempts:
        policy.record_failure(0, event_id, failure, now)
        results.append(policy.has_expired(0))
    return results


def test_event_expires_after_an_hour_of_rejections():
    policy = create_policy()
    attempts = [(REJECTED, now) for now in (0, 3599, 3600)]
    assert record_failures(policy, *attempts) == [False, False, True]
    assert record_failures(policy, (REJECTED, 3601), event_id="next") == [False]


def test_outage_does_not_count_towards_expiry():
    attempts = (UNAVAILABLE, 0), (UNAVAILABLE, 9000), (REJECTED, 9060), (REJECTED, 12_660)
    assert record_failures(create_policy(), *attempts) == [False, False, False, True]
    assert record_failures(create_policy(set_aside_seconds=0), *attempts[:3])[1:] == [False, True]


def test_unavailable_status_counts_while_other_events_are_delivered():
    policy = create_policy(set_aside_seconds=60)
    record_failures(policy, (UNAVAILABLE, 0))
    policy.record_delivery(1, 30)
    assert record_failures(policy, (UNAVAILABLE, 60)) == [True]


def test_limit_on_consecutive_events_lasts_until_a_delivery():
    policy = create_policy(set_aside_seconds=0, max_consecutive_set_aside=2)
    for now in range(2):
        assert not policy.has_reached_limit
        record_failures(policy, (REJECTED, now))
        policy.record_set_aside(0)
    assert policy.has_reached_limit
    policy.record_delivery(1, 3)
    assert not policy.has_reached_limit


def test_delay_doubles_and_retry_after_pauses_the_whole_sink():
    policy, delays = create_policy(), []
    for now in range(8):
        record_failures(policy, (REJECTED, now))
        delays.append(policy.get_delay_seconds(0, now, 0))
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]
    record_failures(policy, (Failure("429", "HTTP 429", True, 300), 10))
    assert (policy.paused_until, policy.get_delay_seconds(0, 10, 1)) == (310, 301)


def test_retry_after_of_an_unavailable_receiver_does_not_count_towards_expiry():
    rate_limited = Failure("429", "HTTP 429", True, 3600)
    policy = create_policy()
    record_failures(policy, (rate_limited, 0))
    policy.record_delivery(1, 3600)
    assert record_failures(policy, (rate_limited, 3601)) == [False]

    policy = create_policy()
    record_failures(policy, (REJECTED, 0))
    policy.record_failure(1, "other", rate_limited, 0)
    attempts = [(REJECTED, now) for now in (3601, 7199, 7200)]
    assert record_failures(policy, *attempts) == [False, False, True]


def test_retry_after_of_a_rejection_counts_towards_expiry():
    rejected = Failure("500", "HTTP 500", False, 3600)
    assert record_failures(create_policy(), (rejected, 0), (rejected, 3601)) == [False, True]
