"""Tests `subscribe_async` and `tail_async`."""

import asyncio
import threading
from contextlib import aclosing

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from tests.support.deployment import wait_until
from tests.support.subscribers import LANES, build_submit_decisions, has_caught_up

pytestmark = pytest.mark.single_server


def has_reader_thread():
    return any(thread.name == "orderlane-reader" for thread in threading.enumerate())


def test_outcome_is_acknowledged_only_after_the_loop_body_finishes(ns):
    ns.send_and_process(build_submit_decisions(6, lanes=LANES[:1]))
    order_ids = []

    async def consume_until(last_order_id, exit_method):
        stop = asyncio.Event()
        outcomes = streams.subscribe_async("g", start="earliest", stop=stop, settings=ns.settings)
        async with aclosing(outcomes):
            async for outcome in outcomes:
                order_ids.append(outcome.order_id)
                if outcome.order_id != last_order_id:
                    continue
                match exit_method:
                    case "break":
                        break
                    case "raise":
                        raise ZeroDivisionError
                    case "cancel":
                        asyncio.current_task().cancel()
                        await asyncio.Event().wait()
                    case "stop":
                        stop.set()

    asyncio.run(consume_until("o1", "break"))
    with pytest.raises(ZeroDivisionError):
        asyncio.run(consume_until("o2", "raise"))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(consume_until("o3", "cancel"))
    asyncio.run(consume_until("o4", "stop"))
    asyncio.run(consume_until("o5", "stop"))

    assert order_ids == ["o0", "o1", "o1", "o2", "o2", "o3", "o3", "o4", "o5"]
    wait_until(lambda: not has_reader_thread())


def test_idle_subscription_commits_and_stops_when_cancelled(ns):
    expected_outcomes = ns.send_and_process(build_submit_decisions(200))
    outcomes = []

    async def consume_outcomes():
        async for outcome in streams.subscribe_async("g", start="earliest", settings=ns.settings):
            outcomes.append(outcome)

    async def run_until_caught_up():
        task = asyncio.create_task(consume_outcomes())
        await asyncio.to_thread(wait_until, lambda: task.done() or has_caught_up(ns))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(wait_until, lambda: not has_reader_thread())

    asyncio.run(run_until_caught_up())

    assert sorted(outcomes, key=lambda outcome: outcome.partition) == expected_outcomes


def test_tail_filters_outcomes_and_its_thread_ends_with_the_iteration(ns):
    expected_outcomes = ns.send_and_process(build_submit_decisions(50))[:50]
    options = {"lane": LANES[0], "start": "earliest", "settings": ns.settings}

    async def read_outcomes():
        outcomes = [outcome async for outcome in streams.tail_async(follow=False, **options)]
        assert outcomes == expected_outcomes
        async for _ in streams.tail_async(**options):
            assert has_reader_thread()
            break
        await asyncio.to_thread(wait_until, lambda: not has_reader_thread())
        with pytest.raises(InputError, match="aplied"):
            await anext(streams.tail_async(statuses=["aplied"], **options))

    asyncio.run(read_outcomes())

    # This loop is closed without finalizing its generators.
    loop, abandoned_outcomes = asyncio.new_event_loop(), streams.tail_async(**options)
    assert loop.run_until_complete(anext(abandoned_outcomes)) == expected_outcomes[0]
    loop.close()
    wait_until(lambda: not has_reader_thread())
