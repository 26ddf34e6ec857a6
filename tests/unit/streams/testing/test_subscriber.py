"""The engine drives handlers as `subscribe` does."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.payments import PaymentService
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.testing import Engine, event_loops
from orderlane.streams.testing import engine as engine_module
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier


def test_handler_gets_later_outcomes_of_its_statuses_without_duplicates_and_history():
    engine, applied, rejected = Engine(), [], []
    engine.submit(set_courier())
    engine.subscribe(applied.append)
    engine.subscribe(rejected.append, statuses=["rejected"])
    submission = build_decision("F-SUBMIT")

    engine.submit_all([submission, submission, build_decision("F-SUBMIT", "old", historical=True)])
    engine.submit(build_decision("F-SETTLE"))

    assert (applied, rejected) == ([engine.outcomes[1]], [engine.outcomes[-1]])
    with pytest.raises(InputError, match="statuses must be"):
        engine.subscribe(print, statuses=["aplied"])
    with pytest.raises(InputError, match="handler must be a function"):
        engine.subscribe(None)


def test_payment_example_captures_an_order_that_the_policies_dispatch_and_settle():
    engine, requests = Engine(dispatch=True, settle=True), []
    service = PaymentService(engine, "")
    service.send_request = lambda resource, key, body: (
        not requests.append((resource, body["amount"]))
    )
    engine.subscribe(service.process_outcome, statuses=("applied", "rejected", "stale"))

    engine.submit_all([set_courier(), *build_decisions(HAPPY_PATH[:4])])
    engine.submit_all(build_decisions(HAPPY_PATH[6:10]))
    engine.submit(build_decision("REFUND", amount=500))

    assert [outcome.action for outcome in engine.outcomes] == ["SET-COURIER", *HAPPY_PATH, "REFUND"]
    assert requests == [("captures", 3399), ("refunds", 500)]


def test_handler_that_waits_for_a_receipt_is_not_reentered():
    engine, calls = Engine(), []

    def handle_outcome(outcome):
        calls.append(outcome.action)
        if outcome.action == "F-SUBMIT":
            receipt = engine.submit(build_decision("F-READY", wait_seconds=5))
            calls.append(receipt.outcome().status)

    engine.subscribe(handle_outcome, statuses=("applied", "rejected"))
    engine.submit(build_decision("F-SUBMIT"))

    assert calls == ["F-SUBMIT", "rejected", "F-READY"]


def test_handler_exception_is_raised_and_the_outcome_is_retried():
    engine, order_ids = Engine(), []

    def handle_outcome(outcome):
        order_ids.append(outcome.order_id)
        if len(order_ids) == 2:
            raise ConnectionError

    engine.subscribe(handle_outcome)
    with pytest.raises(ConnectionError):
        engine.submit_all(build_decision("F-SUBMIT", order_id) for order_id in "abc")
    engine.advance()

    assert order_ids == ["a", "b", "b", "c"]


def test_async_handler_is_awaited_even_in_an_async_test():
    engine = Engine()

    async def accept_order(outcome):
        await asyncio.sleep(0)
        if outcome.action == "F-SUBMIT":
            await engine.submit_async(build_decision("F-MERCHANT-ACCEPT", outcome.order_id))

    engine.subscribe(accept_order)
    engine.submit(build_decision("F-SUBMIT", "a"))
    asyncio.run(engine.submit_async(build_decision("F-SUBMIT", "b")))

    assert [order.version for order in engine.list_orders()] == [2, 2]


@pytest.mark.parametrize("uses_future", [False, True])
def test_async_methods_let_a_handler_await_a_task_of_the_callers_loop(uses_future):
    engine, actions = Engine(), []

    async def run_scenario():
        loop, queue = asyncio.get_running_loop(), asyncio.Queue()

        async def run_worker():
            while True:
                actions.append((await queue.get()).action)
                queue.task_done()

        async def handle_outcome(outcome):
            queue.put_nowait(outcome)
            await asyncio.wait_for(queue.join(), 10)

        def schedule_handler(outcome):
            return asyncio.run_coroutine_threadsafe(handle_outcome(outcome), loop)

        worker = asyncio.create_task(run_worker())
        handler = schedule_handler if uses_future else handle_outcome
        engine.subscribe(handler, statuses=("applied", "rejected"))
        await engine.submit_async(build_decision("F-SUBMIT"))
        await engine.submit_all_async([build_decision("F-READY", wait_seconds=5)])
        await engine.advance_async(seconds=6)
        await (await engine.submit_async(build_decision("F-SETTLE", wait_seconds=5)))
        worker.cancel()

    asyncio.run(run_scenario())

    assert actions == ["F-SUBMIT", "F-READY", "F-SETTLE"]


@pytest.mark.parametrize("uses_task", [False, True])
def test_synchronous_call_that_would_deadlock_raises(monkeypatch, uses_task):
    monkeypatch.setattr(event_loops, "BLOCKED_LOOP_TIMEOUT_SECONDS", 0.01)
    engine, actions = Engine(), []

    async def handle_outcome(outcome):
        actions.append(outcome.action)

    async def run_scenario():
        loop = asyncio.get_running_loop()

        def schedule_handler(outcome):
            if uses_task:
                return loop.create_task(handle_outcome(outcome))
            return asyncio.run_coroutine_threadsafe(handle_outcome(outcome), loop)

        engine.subscribe(schedule_handler)
        with pytest.raises(OrderlaneError, match="use submit_async"):
            engine.submit(set_courier())
        await engine.advance_to_async(engine.now)

    asyncio.run(run_scenario())

    assert actions == ["SET-COURIER"]


def test_concurrent_submissions_are_each_handled_once_and_in_order():
    engine, sequences = Engine(), []
    engine.subscribe(lambda outcome: sequences.append(outcome.sequence))
    decisions = [build_decision("F-SUBMIT", str(index)) for index in range(500)]

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(engine.submit, decisions))

    assert sequences == list(range(1, 501))


def test_handler_that_reacts_to_itself_forever_is_reported(monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_ROUNDS", 20)
    engine = Engine()
    engine.subscribe(lambda outcome: engine.submit(set_courier()))

    with pytest.raises(OrderlaneError, match="reacts to its own SET-COURIER"):
        engine.submit(set_courier())
