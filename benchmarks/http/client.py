"""A minimal HTTP/1.1 client, because the load generator shares the cores with the servers."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

import httptools

HOST = "127.0.0.1"
RESPONSE_TIMEOUT_SECONDS = 120


class Response(NamedTuple):
    status: int
    """The HTTP status, or 0 if the server closed the connection."""
    body: bytes

    def check_status(self, expected_status: int = 200) -> Response:
        if self.status != expected_status:
            raise InvalidRun(
                f"HTTP status {self.status}, expected {expected_status}: {self.body[:500]!r}"
            )
        return self


class InvalidRun(Exception):
    """A system returned a wrong result, so its timings do not count."""


def encode_request(path: str, headers: Mapping[str, str], body: bytes | None = None) -> bytes:
    """Encodes a GET request, or a POST request if there is a JSON `body`."""
    if body is not None:
        headers = {**headers, "Content-Type": "application/json", "Content-Length": str(len(body))}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    method = "GET" if body is None else "POST"
    return f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\n{lines}\r\n".encode() + (body or b"")


class Connection(asyncio.Protocol):
    """A keep-alive connection with at most one request in progress."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        """The part of the current response's body that has arrived."""
        self.on_body: Callable[[bytes], None] = self.chunks.append
        self._parser = httptools.HttpResponseParser(self)
        self._response: asyncio.Future[Response] | None = None

    def send_request(self, request: bytes) -> asyncio.Future[Response]:
        self._response = asyncio.get_running_loop().create_future()
        if self._transport.is_closing():
            self._complete_response(0)
        else:
            self._transport.write(request)
        return self._response

    def close(self) -> None:
        self._transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, _: Exception | None) -> None:
        self._complete_response(0)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._complete_response(self._parser.get_status_code())

    def _complete_response(self, status: int) -> None:
        if self._response and not self._response.done():
            self._response.set_result(Response(status, b"".join(self.chunks)))
        self.chunks.clear()


async def open_connection(port: int) -> Connection:
    return (await asyncio.get_running_loop().create_connection(Connection, HOST, port))[1]


async def fetch_response(port: int, request: bytes) -> Response:
    connection = await open_connection(port)
    try:
        return await asyncio.wait_for(connection.send_request(request), RESPONSE_TIMEOUT_SECONDS)
    finally:
        connection.close()
