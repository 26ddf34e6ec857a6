"""Access control and security headers for the console."""

import base64
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...streams.runtime.addresses import is_loopback

_INVALID_HOST_MESSAGE = "Non-loopback Host header. Use localhost or set ORDERLANE_CONSOLE_TOKEN.\n"
_UNAUTHORIZED_MESSAGE = "Send ORDERLANE_CONSOLE_TOKEN as the password, with any user name.\n"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class AccessMiddleware:
    """ASGI middleware that requires `token`, or a loopback Host header if `token` is None."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        rejection = self._check_access(scope["path"], Headers(scope=scope))
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_access(self, path: str, headers: Headers) -> Response | None:
        if self._token is None:
            # Prevents DNS rebinding, where another site resolves its own name to 127.0.0.1.
            if is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
                return None
            return PlainTextResponse(_INVALID_HOST_MESSAGE, 400)
        token = self._token.encode()
        if path == "/healthz" or secrets.compare_digest(_extract_token(headers), token):
            return None
        challenge = {"WWW-Authenticate": 'Basic realm="Orderlane", charset="UTF-8"'}
        return PlainTextResponse(_UNAUTHORIZED_MESSAGE, 401, challenge)


def _extract_token(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""
