"""No call hangs if PostgreSQL keeps its connections open but stops responding."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from orderlane.schemas.errors import StorageError
from orderlane.schemas.postgres import connection
from orderlane.streams import Client, Outbox
from tests.support.outbox.helpers import (
    build_unique_orders,
    deduplicate_ids,
    extract_operation_ids,
    read_logged_ids,
)
from tests.support.outbox.sql import on_postgresql
from tests.support.proxy import FaultProxy

pytestmark = [pytest.mark.single_server, on_postgresql]


@pytest.fixture
def proxy(settings, monkeypatch):
    monkeypatch.setattr(connection, "RESPONSE_TIMEOUT_SECONDS", 2)
    with FaultProxy(settings.outbox) as proxy:
        yield proxy


def get_error_while_stalled(proxy, call, *arguments):
    with ThreadPoolExecutor(1) as pool, proxy.stall_connections():
        return pool.submit(call, *arguments).exception(40)


def test_submit_raises_and_recovers_when_the_server_responds(shared_ns, settings, proxy, lane):
    [decision] = build_unique_orders(1, lane)
    with Client(settings, outbox=f"{proxy.url}?connect_timeout=2") as client:
        assert isinstance(get_error_while_stalled(proxy, client.submit, decision), StorageError)

        client.submit(decision).sent()

    assert deduplicate_ids(read_logged_ids(shared_ns, lane)) == extract_operation_ids([decision])


def test_the_error_reports_the_address_and_the_timeout(settings, proxy):
    with Outbox(replace(settings, outbox=proxy.url)) as outbox:
        error = get_error_while_stalled(proxy, outbox.count)

        assert str(error) == (
            f"outbox database error: no response from 127.0.0.1:{proxy.port} for 2 s"
        )
        assert outbox.count() == 0
