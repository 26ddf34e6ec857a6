"""Adds the bounds that uvicorn lacks: connections, header size, pipelining and slow clients."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast, override

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from . import limits
from .problems import Problem, create_too_large, create_too_many

_REJECTION_HEADERS = (b"connection", b"close"), (b"access-control-allow-origin", b"*")


class _Timer:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._handle: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        """A running timer keeps its deadline."""
        if self._handle is None:
            self._handle = asyncio.get_running_loop().call_later(seconds, self._callback)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = None


class BoundedHttpProtocol(HttpToolsProtocol):
    _active_cycle: RequestResponseCycle | None = None
    """The request that was started last. `cycle` is a later one if requests are pipelined."""
    _is_in_request = _is_in_body = _is_closing = False
    _header_bytes = 0
    """The bytes since the last headers or body data ended, so chunk trailers count too."""
    _rejection: Problem | None = None
    """The connection's last response. Once it is set, further input is discarded."""

    @override
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # A URL can contain a token, and uvicorn logs URLs if its logger has any handler.
        self.access_log = False
        self._read_timer, self._write_timer = _Timer(transport.abort), _Timer(transport.abort)
        self._cycle_transport = SimpleNamespace(
            write=transport.write,
            close=self._close_gracefully,
            is_closing=lambda: self._is_closing or transport.is_closing(),
        )
        self._excess_count = len(self.connections) - limits.MAX_CONNECTIONS
        if self._excess_count > limits.MAX_EXCESS_CONNECTIONS:
            transport.abort()
        self._update_timers()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._read_timer.cancel()
        self._write_timer.cancel()
        self._disconnect_active_cycle()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._rejection or self._is_closing:
            return
        if self._excess_count > 0:
            self._reject(create_too_many("The server has too many connections."))
            return
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        self._parse_data(data)
        if self._header_bytes > limits.MAX_HEADER_BYTES:
            self._reject(_create_headers_too_large())
        self._update_timers()

    def _parse_data(self, data: bytes | memoryview) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # httptools skips the body of a request that offers an upgrade, as Java's HttpClient
            # does by default. Decline the offer by parsing the request again without that header.
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            headers = [header for header in self.headers if header[0] != b"upgrade"]
            head = b"%s %s HTTP/%s\r\n%s" % (method, self.url, version, _format_headers(headers))
            self.parser = httptools.HttpRequestParser(self)
            self._parse_data(head + data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(problem := error.__context__, Problem):  # A callback raised it.
                self._reject(problem)
            else:
                self._reject(Problem(400, "malformed", "The request is not valid HTTP/1.1."))

    @override
    def on_message_begin(self) -> None:
        self._is_in_request = True
        super().on_message_begin()

    @override
    def on_headers_complete(self) -> None:
        byte_count = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if byte_count > limits.MAX_HEADER_BYTES:
            raise _create_headers_too_large()
        if len(self.pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            limit = limits.MAX_PIPELINED_REQUESTS
            raise create_too_many(f"The limit is {limit} pipelined requests.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._header_bytes, self._is_in_body = 0, True
            self._read_timer.cancel()
        elif self.parser.get_method() == b"CONNECT":
            raise Problem(400, "malformed", "The method CONNECT is not supported.")

    @override
    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        if self._is_in_body:
            self._header_bytes, self._is_in_request, self._is_in_body = 0, False, False
            self._read_timer.cancel()
            super().on_message_complete()

    @override
    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        cycle.transport = cast(asyncio.Transport, self._cycle_transport)
        super()._start_asgi_task(cycle, app)

    @override
    def on_response_complete(self) -> None:
        if self._is_closing:
            return
        is_last_response = not self.pipeline
        super().on_response_complete()
        if self._rejection and is_last_response:
            self._send_rejection(self._rejection)
        self._update_timers()

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer.start(limits.WRITE_TIMEOUT_SECONDS)

    @override
    def resume_writing(self) -> None:
        self._write_timer.cancel()
        super().resume_writing()

    @override
    def timeout_keep_alive_handler(self) -> None:
        self.transport.abort()  # `close` would wait forever for a client that does not read.

    def _update_timers(self) -> None:
        """Between responses, runs the read timer inside a request, and else the idle timer."""
        if self._is_closing or (self.cycle and not self.cycle.response_complete):
            return
        if self._is_in_request or self.cycle is None:
            self._read_timer.start(limits.READ_TIMEOUT_SECONDS)
        elif self.timeout_keep_alive_task is None:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _reject(self, problem: Problem) -> None:
        """Responds to the request that is being parsed, after each earlier request's response."""
        if self._rejection:
            return
        self._rejection, cycle = problem, self._active_cycle
        if cycle and cycle is self.cycle and self._is_in_body:
            self._disconnect_active_cycle()
            if cycle.response_started:
                self._close_gracefully()
            else:
                self._send_rejection(problem)
        elif cycle is None or cycle.response_complete:
            self._send_rejection(problem)

    def _send_rejection(self, problem: Problem) -> None:
        if not self.transport.is_closing():
            response = problem.to_response()
            headers = _format_headers([*response.raw_headers, *_REJECTION_HEADERS])
            self.transport.write(STATUS_LINE[response.status_code] + headers + response.body)
        self._close_gracefully()

    def _close_gracefully(self) -> None:
        if self._is_closing or self.transport.is_closing():
            return
        self._is_closing = True
        self._read_timer.cancel()
        self._read_timer.start(limits.READ_TIMEOUT_SECONDS)
        if self._rejection or self._is_in_request or self.pipeline:
            # Closing with unread input sends a TCP reset, and the client would lose the response.
            self.flow.resume_reading()
            self.transport.write_eof()
        else:
            self.transport.close()

    def _disconnect_active_cycle(self) -> None:
        if (cycle := self._active_cycle) and not cycle.response_complete:
            cycle.disconnected = True
            cycle.message_event.set()


def _format_headers(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"


def _create_headers_too_large() -> Problem:
    return create_too_large(f"The URL and the headers exceed {limits.MAX_HEADER_BYTES:,} bytes.")
