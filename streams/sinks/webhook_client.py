"""Signs and sends one webhook request, as the Standard Webhooks specification describes."""

import asyncio
import hmac
import os
import re
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from threading import Event
from urllib.request import getproxies, proxy_bypass

import httpx2
from msgspec import Struct

from ...schemas.errors import InputError
from ...schemas.messages.validation import truncate_text
from ..runtime.addresses import is_loopback
from .cloud_events import CONTENT_TYPE
from .config import SECRET_PREFIX, WebhookConfig
from .deadlines import Deadline

MIN_SECRET_BYTES = 24
MAX_RETRY_AFTER_SECONDS = 3600
MAX_RESPONSE_BYTES = 64 * 1024
_RESPONSE_BODY_SECONDS = 1
_UNAVAILABLE_STATUSES = (429, 503)


class Failure(Struct, frozen=True):
    """The result of an attempt that got no 2xx response."""

    reason: str
    """The HTTP status, `connection`, `timeout` or `protocol`. The value is a metric label."""
    message: str
    is_unavailable: bool = False
    """Whether the receiver is down or overloaded, as opposed to rejecting this event."""
    retry_after_seconds: float = 0


def read_secrets(sink: str, variables: Iterable[str]) -> list[bytes]:
    """Returns the signing keys in the environment `variables`. No error quotes a value."""
    keys = []
    for variable in variables:
        text, key = os.environ.get(variable, "").strip(), b""
        if text.startswith(SECRET_PREFIX):
            encoded_key = text.removeprefix(SECRET_PREFIX).rstrip("=")
            with suppress(ValueError):
                key = b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)
        if len(key) < MIN_SECRET_BYTES:
            raise InputError(
                f"sink {sink}: {variable} is {'invalid' if text else 'not set'}; expected "
                f"{SECRET_PREFIX} and at least {MIN_SECRET_BYTES} bytes in base64, as from "
                f"`echo {SECRET_PREFIX}$(openssl rand -base64 32)`"
            )
        keys.append(key)
    return keys


def parse_retry_after(value: str, now: float) -> float:
    """Returns the bounded delay that a Retry-After `value` requests, or 0 if it is invalid."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := value.strip()):
        return min(float(value), MAX_RETRY_AFTER_SECONDS)
    try:
        date = parsedate_to_datetime(value)
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    except ValueError, OverflowError:
        return 0
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)


class WebhookClient:
    """Sends one request at a time, on a persistent connection.

    The requests are asynchronous because only cancellation bounds a whole attempt: a socket timeout
    restarts with each byte. They bypass `httpx2.AsyncClient`, which logs URLs and stores cookies.
    """

    def __init__(self, sink: str, config: WebhookConfig) -> None:
        self._keys = read_secrets(sink, config.secret_env)
        self.timeout_seconds = config.timeout_seconds
        url = httpx2.URL(config.url)
        self._url = url.copy_with(userinfo=b"")
        self._headers = {"content-type": CONTENT_TYPE, "user-agent": "orderlane"}
        if url.userinfo:
            credentials = b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {credentials}"
        self._transport = _create_transport(sink, url)
        self._runner = asyncio.Runner()

    def send_event(self, event_id: str, body: bytes, stop: Event) -> Failure | None:
        """Makes one attempt. Returns None if the receiver responds with a 2xx status."""
        return self._runner.run(self._send_until_deadline(event_id, body, stop))

    def close(self) -> None:
        with self._runner:
            self._runner.run(self._transport.aclose())

    async def _send_until_deadline(self, event_id: str, body: bytes, stop: Event) -> Failure | None:
        attempt = _Attempt(self._transport, self._build_request(event_id, body))
        task = asyncio.create_task(attempt.send_request())
        deadline = Deadline(self.timeout_seconds, stop)
        while not task.done() and (poll_seconds := deadline.get_poll_seconds()):
            await asyncio.wait([task], timeout=poll_seconds)
        task.cancel()
        try:
            await task
        except asyncio.CancelledError:
            step = "response" if attempt.is_connected else "connection"
            reason, message = "timeout", f"no {step} within {self.timeout_seconds:g} s"
        except (httpx2.TransportError, OSError) as error:
            cause = truncate_text(str(error) or type(error).__name__)
            reason = "protocol" if attempt.is_connected else "connection"
            message = f"{reason} error: {cause}"
        # The status is the result, even if the response's body is incomplete.
        if attempt.response is not None:
            return _classify_response(attempt.response)
        return Failure(reason, message, is_unavailable=not attempt.is_connected)

    def _build_request(self, event_id: str, body: bytes) -> httpx2.Request:
        timestamp = str(int(time.time()))
        content = f"{event_id}.{timestamp}.".encode() + body
        digests = (b64encode(hmac.digest(key, content, "sha256")).decode() for key in self._keys)
        headers = self._headers | {
            "webhook-id": event_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{digest}" for digest in digests),
        }
        return httpx2.Request("POST", self._url, headers=headers, content=body)


class _Attempt:
    """Records how far one request got, which the caller reads after an error or a cancellation."""

    def __init__(self, transport: httpx2.AsyncHTTPTransport, request: httpx2.Request) -> None:
        self.is_connected = False
        self.response: httpx2.Response | None = None
        self._transport, self._request = transport, request

    async def send_request(self) -> None:
        self._request.extensions["trace"] = self._record_step
        response = self.response = await self._transport.handle_async_request(self._request)
        # The body is unused, but the connection is reusable only after the body has been read.
        try:
            async with asyncio.timeout(_RESPONSE_BODY_SECONDS):
                byte_count = 0
                async for chunk in response.aiter_raw():
                    if (byte_count := byte_count + len(chunk)) > MAX_RESPONSE_BYTES:
                        break
        finally:
            await response.aclose()

    async def _record_step(self, step: str, details: dict[str, object]) -> None:
        if step == "http11.send_request_headers.started":
            # A proxy tunnel's CONNECT request does not reach the receiver.
            self.is_connected = getattr(details["request"], "method", None) == b"POST"


def _classify_response(response: httpx2.Response) -> Failure | None:
    if response.is_success:
        return None
    status = response.status_code
    note = "; redirects are not followed" if response.is_redirect else ""
    delay = parse_retry_after(response.headers.get("retry-after", ""), time.time())
    return Failure(str(status), f"HTTP {status}{note}", status in _UNAVAILABLE_STATUSES, delay)


def _create_transport(sink: str, url: httpx2.URL) -> httpx2.AsyncHTTPTransport:
    # A NO_PROXY entry can be `host` or `host:port`.
    is_direct = is_loopback(url.host) or proxy_bypass(url.host) or proxy_bypass(url.netloc.decode())
    proxy = None if is_direct else getproxies().get(url.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    try:
        return httpx2.AsyncHTTPTransport(proxy=proxy)
    except ValueError, ImportError, httpx2.InvalidURL:
        variable = f"{url.scheme.upper()}_PROXY"
        raise InputError(f"sink {sink}: {variable} is not an http or https URL") from None
