"""Assembles the console's pages into an application."""

from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from ...schemas.errors import (
    ArchivedError,
    InputError,
    OrderlaneError,
    SqlProgrammingError,
    UnavailableError,
)
from .pages import (
    balances,
    dead_letters,
    order,
    order_list,
    overview,
    party,
    pending,
    search,
    services,
    statement,
)
from .renderer import Renderer

_PAGES = (
    overview,
    services,
    search,
    order,
    order_list,
    party,
    statement,
    pending,
    dead_letters,
    balances,
)


def create_app(renderer: Renderer) -> Starlette:
    routes: list[BaseRoute] = [route for page in _PAGES for route in page.create_routes(renderer)]
    routes += [
        Route("/healthz", lambda _: Response("serving\n", media_type="text/plain")),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]
    render_error = partial(_render_error, renderer)
    return Starlette(
        routes=routes, exception_handlers={OrderlaneError: render_error, 404: render_error}
    )


def _render_error(renderer: Renderer, request: Request, error: Exception) -> Response:
    if not isinstance(error, OrderlaneError):
        status, title, cause = 404, "Page not found", "Search for an id, or go to the overview"
    elif isinstance(error, ArchivedError):
        status, title, cause = 410, "Archived", str(error)
    elif isinstance(error, InputError):
        status, title, cause = 400, "Invalid request", str(error)
    elif isinstance(error, SqlProgrammingError):
        status, title, cause = 500, "A database query failed", str(error)
    elif isinstance(error, UnavailableError):
        status, title, cause = 503, "The database is unavailable", str(error)
    else:
        status, title, cause = 503, "The request failed", str(error)
    return renderer.render_page(request, "error", status, title=title, cause=cause)
