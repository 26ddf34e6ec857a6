"""Tests the asynchronous methods of `Client`, and awaiting receipts."""

import asyncio
import threading
from unittest.mock import patch

import pytest

from orderlane.schemas.errors import InputError, NotKnownYet, OrderlaneError
from orderlane.streams import Client
from orderlane.streams.producer import session
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until

pytestmark = pytest.mark.single_server


@pytest.mark.slow
def test_concurrent_calls_share_threads_and_survive_timeouts(shared_ns, settings, lane):
    decisions = [build_decision("F-SUBMIT", f"o{index}", lane) for index in range(2000)]
    initial_thread_count = threading.active_count()

    async def place_orders():
        async with await Client.open_async(settings) as client:
            invalid_decision = build_decision("F-SUBMIT", lane=lane, tip=-1)
            calls = map(client.submit_async, [invalid_decision, *decisions])
            error, *receipts = await asyncio.gather(*calls, return_exceptions=True)
            assert isinstance(error, InputError)

            waits = [asyncio.ensure_future(receipt) for receipt in receipts]
            with pytest.raises(NotKnownYet):
                await receipts[0].outcome_async(timeout=0.01)
            assert threading.active_count() < initial_thread_count + 10
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
            assert not receipts[0]._registry._waiters

            assert await client.flush_async() == 0
            await asyncio.to_thread(shared_ns.process)
            return await asyncio.gather(*(receipt.outcome_async(90) for receipt in receipts))

    outcomes = asyncio.run(place_orders())

    assert [outcome.order_id for outcome in outcomes] == [row["order_id"] for row in decisions]
    assert {outcome.status for outcome in outcomes} == {"applied"}
    assert outcomes == sorted(outcomes, key=lambda outcome: outcome.offset)


def test_cancelled_submission_is_stored_before_the_client_closes(shared_ns, settings, lane):
    may_continue = threading.Event()

    def generate_decisions():
        assert may_continue.wait(90)  # This wait would deadlock on the loop's thread.
        yield build_decision("F-SUBMIT", "first", lane)

    async def cancel_and_close():
        client = await Client.open_async(settings)
        tasks = [
            asyncio.create_task(client.submit_all_async(generate_decisions())),
            asyncio.create_task(client.submit_async(build_decision("F-SUBMIT", "second", lane))),
        ]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        closing = asyncio.create_task(client.close_async(90))
        await asyncio.wait(tasks)
        may_continue.set()
        assert await closing == 0
        with pytest.raises(OrderlaneError, match="the client is closed"):
            await client.submit_async(build_decision("F-SUBMIT", "third", lane))

    asyncio.run(cancel_and_close())

    shared_ns.process()
    query = "SELECT order_id FROM orders WHERE lane = %s ORDER BY 1"
    assert shared_ns.execute_sql(query, lane) == [("first",), ("second",)]


def test_client_is_closed_if_opening_is_cancelled(settings):
    may_continue, sessions = threading.Event(), []

    def create_session(*arguments):
        assert may_continue.wait(90)
        sessions.append(session.Session(*arguments))
        return sessions[0]

    async def cancel_opening():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(Client.open_async(settings), 0.01)
        may_continue.set()

    with patch("orderlane.streams.producer.client.Session", create_session):
        asyncio.run(cancel_opening())
        wait_until(lambda: sessions and sessions[0].leader.close_event.is_set())
