"""The timeout of `Client.close` also limits its wait for asynchronous submissions."""

import asyncio
from threading import Event

import pytest

from orderlane.schemas.errors import OrderlaneError
from orderlane.streams import Client
from tests.support.decisions import build_decision


def test_close_returns_at_its_timeout_while_a_submission_is_blocked(tmp_path):
    closed_event = Event()

    def generate_decisions():
        assert closed_event.wait(20), "close waited for the blocked submission"
        yield build_decision("F-READY")

    async def run_scenario():
        client = Client(home=tmp_path)
        submission = asyncio.create_task(client.submit_all_async(generate_decisions()))
        await asyncio.sleep(0)
        await client.close_async(timeout=0.05)
        closed_event.set()
        with pytest.raises(OrderlaneError, match="the client is closed"):
            await submission

    asyncio.run(run_scenario())
