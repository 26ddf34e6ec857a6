"""Tests handlers that raise, are asynchronous, set `stop` or are slow."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from orderlane import streams
from orderlane.streams.consumer import subscription
from orderlane.streams.runtime import timeouts
from tests.support.decisions import find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.subscribers import (
    Subscriber,
    build_submit_decisions,
    consume_all_outcomes,
    has_caught_up,
    sort_by_partition,
)

pytestmark = pytest.mark.single_server


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(timeouts, "INITIAL_BACKOFF_SECONDS", 0.02)
    monkeypatch.setattr(timeouts, "MAX_BACKOFF_DELAY_SECONDS", 0.1)


def test_a_failed_call_is_retried_and_blocks_only_its_partition(ns, caplog):
    outcomes, attempts, recovery_event = ns.send_and_process(build_submit_decisions(3)), [], Event()

    def handler(outcome):
        if outcome == outcomes[1] and not recovery_event.is_set():
            attempts.append(outcome)
            raise ConnectionError("the provider is down")

    with Subscriber(ns, handler) as subscriber:
        subscriber.wait_until(lambda: len(attempts) >= 3)
        new_outcomes = ns.send_and_process(build_submit_decisions(1, "new"))
        subscriber.wait_until(lambda: new_outcomes[1] in subscriber.calls)
        assert sort_by_partition(subscriber.calls) == [outcomes[0], *outcomes[3:], new_outcomes[1]]

        recovery_event.set()
        assert sort_by_partition(subscriber.wait_until_caught_up()) == ns.read_outcomes()
    assert "the provider is down" in caplog.text


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_restart_resumes_at_the_incomplete_call(ns, error):
    outcomes, stop = ns.send_and_process(build_submit_decisions(3, lanes=["mitte"])), Event()

    def handler(outcome):
        if outcome == outcomes[1]:
            stop.set()
            raise error

    try:
        streams.subscribe("g", handler, start="earliest", stop=stop, settings=ns.settings)
    except KeyboardInterrupt:
        assert error is KeyboardInterrupt
    else:
        assert error is ValueError

    assert consume_all_outcomes(ns) == outcomes[1:]


def test_no_call_begins_once_stop_is_set(ns):
    outcomes = ns.send_and_process(build_submit_decisions(5))

    with Subscriber(ns, lambda outcome: first.stop.set()) as first:
        first.completion.result(90)

    assert len(first.calls) == 1
    assert sort_by_partition(first.calls + consume_all_outcomes(ns)) == outcomes


def test_an_async_handler_is_awaited_on_one_loop_and_retried(ns):
    outcomes, calls, loops, stop = ns.send_and_process(build_submit_decisions(3)), [], [], Event()

    async def handler(outcome):
        await asyncio.sleep(0.001)
        loops.append(asyncio.get_running_loop())
        if len(loops) == 2:
            raise TimeoutError
        calls.append(outcome)
        if len(calls) == len(outcomes):
            stop.set()

    streams.subscribe("g", handler, start="earliest", stop=stop, settings=ns.settings)

    assert sort_by_partition(calls) == outcomes
    assert loops == loops[:1] * 7


class Awaitable:
    def __init__(self, coroutine):
        self.coroutine = coroutine

    def __await__(self):
        return self.coroutine.__await__()


@pytest.mark.parametrize("kind", ["awaitable", "nested coroutine", "thread future"])
def test_a_returned_awaitable_or_future_is_awaited_and_retried(ns, kind):
    outcomes, attempts, calls = ns.send_and_process(build_submit_decisions(1)), [], []

    async def handle_outcome(outcome):
        await asyncio.sleep(0.001)
        attempts.append(outcome)
        if len(attempts) == 1:
            raise TimeoutError
        calls.append(outcome)

    async def return_coroutine(outcome):
        return handle_outcome(outcome)

    with ThreadPoolExecutor() as executor:
        handler = {
            "awaitable": lambda outcome: Awaitable(handle_outcome(outcome)),
            "nested coroutine": return_coroutine,
            "thread future": lambda outcome: executor.submit(asyncio.run, handle_outcome(outcome)),
        }[kind]
        options = {"start": "earliest", "stop": (stop := Event()), "settings": ns.settings}
        completion = executor.submit(streams.subscribe, "g", handler, **options)
        try:
            wait_until(lambda: has_caught_up(ns))
        finally:
            stop.set()
        completion.result()

    assert sort_by_partition(calls) == outcomes


def test_a_slow_handler_does_not_starve_other_partitions(ns, monkeypatch):
    monkeypatch.setattr(subscription, "MAX_ITERATION_SECONDS", 0)
    monkeypatch.setattr(subscription, "COMMIT_INTERVAL_SECONDS", 0)
    ns.send_and_process(build_submit_decisions(2500, lanes=[find_lane_for_partition(0)]))
    second_partition_handled = Event()

    def handler(outcome):
        if outcome.partition == 1:
            second_partition_handled.set()
        second_partition_handled.wait(0.05)

    with Subscriber(ns, handler) as subscriber:
        subscriber.wait_until(lambda: subscriber.calls)
        [late_outcome] = ns.send_and_process(
            build_submit_decisions(1, lanes=[find_lane_for_partition(1)])
        )
        subscriber.wait_until(second_partition_handled.is_set)
        monkeypatch.undo()

        assert sort_by_partition(subscriber.wait_until_caught_up()) == ns.read_outcomes()
        assert subscriber.calls.index(late_outcome) < 2000


@pytest.mark.slow
def test_calls_whose_total_time_exceeds_the_poll_interval_cause_no_rebalance(empty_ns, monkeypatch):
    create_consumer = subscription.create_group_consumer
    monkeypatch.setattr(
        subscription,
        "create_group_consumer",
        lambda settings, properties: create_consumer(
            settings, properties | {"max.poll.interval.ms": 6000}
        ),
    )
    monkeypatch.setattr(subscription, "MAX_ITERATION_SECONDS", 0.1)
    empty_ns.init(12)
    outcomes = empty_ns.send_and_process(
        build_submit_decisions(1, lanes=[find_lane_for_partition(index, 12) for index in range(12)])
    )

    assert consume_all_outcomes(empty_ns, handler=lambda outcome: time.sleep(1)) == outcomes
