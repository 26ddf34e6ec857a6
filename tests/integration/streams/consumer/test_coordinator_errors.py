"""`subscribe` retries group coordinator errors at startup, until its timeout expires."""

import time
from itertools import repeat
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, KafkaError, KafkaException

from orderlane.schemas.errors import UnavailableError
from orderlane.streams.consumer import positions
from orderlane.streams.kafka import clients
from tests.support.subscribers import build_submit_decisions, consume_all_outcomes

COORDINATOR_ERROR_CODES = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError._WAIT_COORD,
)

pytestmark = [
    pytest.mark.single_server,
    pytest.mark.parametrize("method_name", ["committed", "commit"]),
]


def inject_errors(monkeypatch, method_name, error_codes, *, is_partition_error=False):
    """Fails one call of `Consumer.<method_name>` per error code. Returns the codes injected."""
    remaining_codes, injected_codes = iter(error_codes), []

    def call_or_fail(consumer, *arguments, **options):
        if (code := next(remaining_codes, None)) is None:
            return getattr(Consumer, method_name)(consumer, *arguments, **options)
        injected_codes.append(code)
        if is_partition_error:
            return [SimpleNamespace(error=KafkaError(code))]
        raise KafkaException(KafkaError(code))

    consumer_class = type("FailingConsumer", (Consumer,), {method_name: call_or_fail})
    monkeypatch.setattr(clients, "Consumer", consumer_class)
    return injected_codes


@pytest.mark.parametrize("is_partition_error", [False, True])
def test_coordinator_errors_are_retried(ns, monkeypatch, method_name, is_partition_error):
    outcomes = ns.send_and_process(build_submit_decisions(1))
    injected_codes = inject_errors(
        monkeypatch, method_name, COORDINATOR_ERROR_CODES, is_partition_error=is_partition_error
    )

    assert consume_all_outcomes(ns) == outcomes
    assert injected_codes == list(COORDINATOR_ERROR_CODES)


def test_a_persistent_coordinator_error_is_raised_after_the_timeout(ns, monkeypatch, method_name):
    consume_all_outcomes(ns, group="other")  # Loads the coordinator before the timeout is reduced.
    monkeypatch.setattr(positions, "TIMEOUT_SECONDS", 1.5)
    inject_errors(monkeypatch, method_name, repeat(KafkaError.NOT_COORDINATOR))
    start_time = time.monotonic()

    with pytest.raises(UnavailableError, match="Not coordinator"):
        consume_all_outcomes(ns)

    assert 2.5 < time.monotonic() - start_time < 30


def test_other_errors_are_not_retried(ns, monkeypatch, method_name):
    code = KafkaError.GROUP_AUTHORIZATION_FAILED
    injected_codes = inject_errors(monkeypatch, method_name, repeat(code))

    with pytest.raises(UnavailableError, match="Group authorization failed"):
        consume_all_outcomes(ns)

    assert injected_codes == [code]
