"""The tests share one namespace; each test has its own lanes and outbox."""

import secrets
from contextlib import closing
from dataclasses import replace

import pytest

from orderlane.streams import Client, Outbox
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.outbox.transport import Transport
from tests.support.deployment import Deployment
from tests.support.outbox.helpers import capture_sessions, send_with_errors


@pytest.fixture(scope="session")
def shared_ns(servers):
    """The namespace has one partition, so log order equals send order."""
    with Deployment(servers) as deployment:
        deployment.init(1)
        yield deployment


@pytest.fixture
def lane():
    return secrets.token_hex(4)


@pytest.fixture
def settings(request, shared_ns, tmp_path):
    """The outbox is empty. It uses SQLite unless the parameter is "postgresql"."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return replace(shared_ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite")
    shared_ns.execute_sql(f'DROP SCHEMA IF EXISTS "{shared_ns.name}.outbox" CASCADE')
    return replace(shared_ns.settings, outbox=shared_ns.settings.database)


@pytest.fixture
def outbox(settings):
    with Outbox(settings) as outbox:
        yield outbox


@pytest.fixture
def storage(settings):
    storage = Storage(settings)
    with closing(storage.database):
        yield storage


@pytest.fixture
def sessions():
    """Lists the `Session` of each client that the test creates, in order."""
    with capture_sessions() as sessions:
        yield sessions


@pytest.fixture
def create_client(settings):
    """Creates clients and closes them at teardown without waiting for unsent rows."""
    clients = []

    def create_and_track(**options):
        clients.append(Client(settings, **options))
        return clients[-1]

    yield create_and_track
    for client in clients:
        client.close(0)


@pytest.fixture
def send_errors(monkeypatch):
    """Maps operation ids to injected send errors. Other rows are sent to Kafka."""
    errors, send = {}, Transport.send

    def send_or_fail(transport, rows):
        return send_with_errors(lambda rows: send(transport, rows), rows, errors.get)

    monkeypatch.setattr(Transport, "send", send_or_fail)
    return errors
