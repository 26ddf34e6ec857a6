"""The bounds of a connection, with a minimal application behind the API's HTTP protocol."""

import asyncio
import json
import socket
import time
from contextlib import ExitStack, suppress
from threading import Event

import pytest
import uvicorn
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from orderlane.streams.api import limits
from orderlane.streams.api.protocol import BoundedHttpProtocol
from orderlane.streams.runtime.threads import start_thread
from tests.support.deployment import wait_until
from tests.support.raw_http import RawConnection, format_chunk, format_request

SHORT_TIMEOUT_SECONDS = 0.15
ECHO_REQUEST = format_request("POST", "/echo", b"hello")
CHUNKED_HEADERS = format_request("POST", "/echo", transfer_encoding="chunked")
LARGE_BODY = b"x" * 2**24
"""This body exceeds the socket buffers, so the client is still sending when the server responds."""


class Server:
    def __init__(self, listener):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.release = Event()
        options = {"lifespan": "off", "log_config": None, "ws": "none", "interface": "asgi3"}
        config = uvicorn.Config(
            self.handle_request, http=BoundedHttpProtocol, timeout_keep_alive=75, **options
        )
        self.uvicorn = uvicorn.Server(config)

    async def handle_request(self, scope, receive, send):
        response = Response(b"", 401)  # The default response precedes the request's body.
        match scope["path"]:
            case "/echo":
                with suppress(ClientDisconnect):
                    response = Response(await Request(scope, receive).body())
            case "/large":
                response = Response(LARGE_BODY)
            case "/hold":
                while not self.release.is_set():
                    await asyncio.sleep(0.005)
                response = Response(b"released")
            case "/stream":
                await send({"type": "http.response.start", "status": 200})
                while (await receive())["type"] != "http.disconnect":
                    pass
        await response(scope, receive, send)

    def connect(self, data=b""):
        return RawConnection(self.url, data)

    def wait_for_connection_count(self, count):
        wait_until(lambda: len(self.uvicorn.server_state.connections) == count, 30)

    def wait_for_completed_requests(self):
        """A client can read a response before the server has started the connection's timers."""
        wait_until(lambda: not self.uvicorn.server_state.tasks, 30)


@pytest.fixture(scope="module")
def running_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener)
        serving = start_thread("api", lambda: uvloop.run(server.uvicorn.serve([listener])))
        wait_until(lambda: server.uvicorn.started)
        yield server
        server.uvicorn.should_exit = server.uvicorn.force_exit = True
        serving.result(30)


@pytest.fixture
def server(running_server, caplog, monkeypatch):
    """Asserts that the test leaves no connection, task or error, and that the server works."""
    running_server.release.clear()
    yield running_server
    monkeypatch.undo()  # The final request needs the default timeouts and limits.
    running_server.release.set()
    running_server.wait_for_connection_count(0)
    with running_server.connect(ECHO_REQUEST) as connection:
        assert connection.read_response().body == b"hello"
    running_server.wait_for_connection_count(0)
    running_server.wait_for_completed_requests()
    assert caplog.get_records("call") == []


@pytest.fixture
def short_timeouts(server, monkeypatch):
    monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)


def assert_rejected(connection, expected_status):
    response = connection.read_response()
    assert (response.status, json.loads(response.body)["status"]) == (expected_status,) * 2
    assert response.headers["content-type"] == "application/problem+json"
    assert response.headers["access-control-allow-origin"] == "*"
    assert connection.read_until_closed() == b""


@pytest.mark.parametrize(
    ("data", "expected_status"),
    [
        (format_request("GET", "/", padding="x" * limits.MAX_HEADER_BYTES), 413),
        (format_request("GET", "/" + "x" * limits.MAX_HEADER_BYTES), 413),
        (b"GET / HTTP/1.1\r\npadding: " + LARGE_BODY, 413),
        (b"\r\n" * limits.MAX_HEADER_BYTES, 413),
        (CHUNKED_HEADERS + b"0\r\ntrailer: " + LARGE_BODY, 413),
        (CHUNKED_HEADERS + b"no size\r\n", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (format_request("CONNECT", "test:80"), 400),
        (b"not HTTP" + LARGE_BODY, 400),
    ],
    ids=["header", "url", "endless", "blank", "trailer", "chunk", "no_host", "connect", "text"],
)
def test_client_can_read_a_rejection_after_sending_all_its_data(server, data, expected_status):
    with server.connect(data) as connection:
        assert_rejected(connection, expected_status)


@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
def test_client_can_read_a_response_that_precedes_a_large_body(server, connection_header):
    request = format_request("POST", "/", LARGE_BODY, connection=connection_header)
    with server.connect(request) as connection:
        assert connection.read_response().status == 401
        if connection_header == "close":
            assert connection.read_until_closed() == b""
        else:
            connection.send(ECHO_REQUEST)
            assert connection.read_response().body == b"hello"


def test_body_does_not_count_as_headers(server):
    body = b"x" * 3 * limits.MAX_HEADER_BYTES
    chunks = format_chunk(b"x") * len(body) + format_chunk(b"")
    padding = "x" * (limits.MAX_HEADER_BYTES - 100)
    with server.connect() as connection:
        for request in (
            format_request("POST", "/echo", body, padding=padding),
            CHUNKED_HEADERS + chunks,
            format_request("POST", "/echo", body),
        ):
            connection.send(request)
            assert connection.read_response().body == body


def test_request_that_offers_an_upgrade_keeps_its_body(server):
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AA"}
    request = format_request("POST", "/echo", b"hello", **headers)
    with server.connect(request * 2 + request[:-3]) as connection:
        assert [connection.read_response().body for _ in range(2)] == [b"hello"] * 2
        connection.send(request[-3:])
        assert connection.read_response().body == b"hello"


def test_idle_connection_has_the_keep_alive_timeout(server, monkeypatch):
    early_request = format_request("POST", "/", b"hello")
    with server.connect(ECHO_REQUEST) as first, server.connect(early_request[:-3]) as second:
        assert (first.read_response().status, second.read_response().status) == (200, 401)
        server.wait_for_completed_requests()
        monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
        first.send(ECHO_REQUEST)
        assert first.read_response().status == 200
        second.send(early_request[-3:])
        time.sleep(3 * SHORT_TIMEOUT_SECONDS)
        for connection in first, second:
            connection.send(ECHO_REQUEST)
            assert connection.read_response().body == b"hello"

    monkeypatch.undo()
    with server.connect(ECHO_REQUEST) as first, server.connect(early_request[:-3]) as second:
        assert (first.read_response().status, second.read_response().status) == (200, 401)
        # Shorten the timeout only now, so that it cannot expire while the body is incomplete.
        server.wait_for_completed_requests()
        for protocol in server.uvicorn.server_state.connections.copy():
            protocol.timeout_keep_alive = SHORT_TIMEOUT_SECONDS
        first.send(ECHO_REQUEST)
        assert first.read_response().status == 200
        second.send(early_request[-3:])
        assert (first.read_until_closed(), second.read_until_closed()) == (b"", b"")


@pytest.mark.usefixtures("short_timeouts")
def test_server_closes_the_connections_of_slow_clients(server):
    inputs = {
        "no request": b"",
        "incomplete headers": ECHO_REQUEST[:20],
        "incomplete second request": ECHO_REQUEST + ECHO_REQUEST[:20],
        "incomplete body after the response": format_request("POST", "/", content_length=9),
        "open after a rejection": b"not HTTP",
        "unread response": format_request("GET", "/large"),
    }
    with ExitStack() as stack:
        for data in inputs.values():
            stack.enter_context(server.connect(data))
        with server.connect(b"GET /") as connection, pytest.raises(ConnectionError):
            for _ in range(3000):  # More input must not extend the deadline.
                connection.send(b"x")
                time.sleep(0.01)
        server.wait_for_connection_count(0)


def test_slow_response_has_no_read_timeout(server, monkeypatch):
    with server.connect(ECHO_REQUEST) as connection:
        connection.read_response()
        monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", SHORT_TIMEOUT_SECONDS)
        connection.send(format_request("GET", "/hold"))
        time.sleep(2 * SHORT_TIMEOUT_SECONDS)
        server.release.set()
        assert connection.read_response().body == b"released"


@pytest.mark.parametrize(
    ("last_data", "expected_status"),
    [(ECHO_REQUEST * 1000, 429), (b"not HTTP", 400)],
    ids=["excess", "invalid"],
)
def test_rejection_follows_the_responses_to_earlier_requests(server, last_data, expected_status):
    bodies = [b"%d" % index for index in range(limits.MAX_PIPELINED_REQUESTS)]
    requests = b"".join(format_request("POST", "/echo", body) for body in bodies)
    with server.connect(format_request("GET", "/hold") + requests + last_data) as connection:
        server.release.set()
        for expected_body in b"released", *bodies:
            assert connection.read_response().body == expected_body
        assert_rejected(connection, expected_status)


def test_disconnect_ends_a_stream_that_has_a_pipelined_request_behind_it(server):
    with server.connect(format_request("GET", "/stream") + ECHO_REQUEST) as connection:
        assert connection.read_response().status == 200
    server.wait_for_completed_requests()


def test_excess_connections_get_429_and_further_ones_are_closed(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(limits, "MAX_EXCESS_CONNECTIONS", 1)
    with server.connect() as accepted, server.connect() as excess, server.connect() as further:
        assert further.read_until_closed() == b""
        excess.send(format_request("POST", "/echo", LARGE_BODY))
        assert_rejected(excess, 429)
        accepted.send(ECHO_REQUEST)
        assert accepted.read_response().body == b"hello"
