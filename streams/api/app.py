"""Routes a request, authenticates it, and maps each error to a problem response."""

import logging
import time
from contextlib import ExitStack
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ...schemas.errors import UnavailableError
from ..runtime import metrics
from . import decisions, events, reads
from .backend import Backend
from .endpoint import TOKEN_PARAMETER, Call, Endpoint, parse_parameters, parse_query
from .openapi import build_openapi_document
from .problems import Problem, create_json_response, create_unauthorized

ENDPOINTS = (*decisions.ENDPOINTS, *reads.ENDPOINTS, *events.ENDPOINTS)
_RESPONSE_HEADERS = (b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")
_CLIENT_CLOSED = 499

log = logging.getLogger("orderlane")


def create_app(backend: Backend) -> ASGIApp:
    document = build_openapi_document(ENDPOINTS)

    async def get_openapi_document(_: Request) -> Response:
        return create_json_response(document)

    async def get_health(_: Request) -> Response:
        health = backend.get_health()
        return create_json_response(
            health._asdict(), 503 if health.state == metrics.STALLED else 200
        )

    routes = [
        *(_create_route(endpoint, backend) for endpoint in ENDPOINTS),
        Route("/openapi.json", get_openapi_document),
        Route("/healthz", get_health),
    ]
    router = Starlette(routes=routes, exception_handlers={HTTPException: _handle_routing_error})
    router.router.redirect_slashes = False

    async def route_raw_path(scope: Scope, receive: Receive, send: Send) -> None:
        # Route before decoding, so that an id can contain an encoded slash.
        scope["path"] = scope["raw_path"].decode("latin-1")
        await router(scope, receive, send)

    # Any origin is safe, because a browser never adds a bearer token by itself.
    return CORSMiddleware(
        route_raw_path,
        allow_origins=["*"],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Location", "Retry-After"],
    )


def _create_route(endpoint: Endpoint, backend: Backend) -> Route:
    route = Route(endpoint.path, _EndpointApp(endpoint, backend), methods=[endpoint.method])
    if endpoint.is_stream:
        route.methods = {endpoint.method}  # Starlette adds HEAD, whose response would never end.
    return route


async def _handle_routing_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if allowed_methods := (error.headers or {}).get("Allow"):
        detail = f"This path does not allow the method. It allows {allowed_methods}."
    else:
        detail = "No endpoint has this path. See /openapi.json, and write / in an id as %2F."
    return Problem(error.status_code, "no_endpoint", detail, headers=error.headers).to_response()


class _EndpointApp:
    def __init__(self, endpoint: Endpoint, backend: Backend) -> None:
        self._endpoint, self._backend, self._name = endpoint, backend, endpoint.handle.__name__
        self._quota = backend.quotas.streams if endpoint.is_stream else backend.quotas.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()
        with ExitStack() as reservations:
            try:
                response = await self._handle_request(Request(scope, receive), reservations)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_CLOSED)
            except Exception as error:
                response = self._to_problem(error).to_response()
            duration = time.monotonic() - start_time
            self._backend.request_log.append((self._name, response.status_code, duration))
            response.raw_headers += _RESPONSE_HEADERS
            await response(scope, receive, send)

    async def _handle_request(self, request: Request, reservations: ExitStack) -> Response:
        query = parse_query(request) if request.scope["query_string"] else {}
        query_token = query.pop(TOKEN_PARAMETER, None) if self._endpoint.is_stream else None
        scheme, _, header_token = request.headers.get("authorization", "").partition(" ")
        token = header_token.strip() if scheme.lower() == "bearer" else query_token
        if not token:
            hint = f", or the parameter {TOKEN_PARAMETER}" if self._endpoint.is_stream else ""
            raise create_unauthorized(f"Send the header `Authorization: Bearer TOKEN`{hint}.")
        verify_token = partial(self._backend.verifier.verify_token, token)
        caller = await verify_token()
        reservations.enter_context(self._quota.reserve(caller))
        parameters = parse_parameters(self._endpoint, request, query)
        call = Call(self._backend, caller, parameters, request, verify_token)
        return await self._endpoint.handle(call)

    def _to_problem(self, error: Exception) -> Problem:
        """Logs the cause and not the URL, which can contain a token. The caller sees neither."""
        if isinstance(error, Problem):
            return error
        if isinstance(error, UnavailableError):
            log.warning("request %s failed: %s", self._name, error)
            return Problem(503, "unavailable", "A server is unavailable. Retry the request.")
        log.error("request %s failed", self._name, exc_info=error)
        return Problem(500, "internal", "The request failed. The server's log has the cause.")
