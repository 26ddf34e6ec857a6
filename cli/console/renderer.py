"""The state and helpers that every page of the console shares."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from ...projector.storage.database import Database, limit_query_resources
from ...schemas.errors import InputError
from ...streams.settings import Settings
from . import suggested_fixes
from .lane_shard import enter_requested_shard
from .sampler import OverviewSampler
from .templating import create_template_environment

QUERY_TIMEOUT_SECONDS = 10
_MAX_PARAMETER_LENGTH = 1000


class Renderer:
    def __init__(self, settings: Settings, database: Database, sampler: OverviewSampler) -> None:
        self.settings, self.database, self.sampler = settings, database, sampler
        self.templates = create_template_environment()
        self.templates.globals.update(
            namespace=settings.namespace, fixes=suggested_fixes, sampler=sampler
        )

    def render_page(
        self, request: Request, name: str, status: int = 200, /, **values: object
    ) -> Response:
        template = self.templates.get_template(f"{name}.html")
        search_text = request.query_params.get("q", "")
        page = template.render(path=request.url.path, search_text=search_text, **values)
        return HTMLResponse(page, status)

    @contextmanager
    def open_snapshot(
        self, timeout_seconds: int = QUERY_TIMEOUT_SECONDS, *, lane: str | None = None
    ) -> Iterator[Connection]:
        """Opens a snapshot. With the query parameter `lane`, it may see only that lane's shard."""
        with self.database.snapshot() as connection:
            limit_query_resources(connection, seconds=timeout_seconds)
            with enter_requested_shard(connection, lane):
                yield connection


def get_query_parameters(request: Request) -> Mapping[str, str]:
    for name, value in request.query_params.items():
        if len(value) > _MAX_PARAMETER_LENGTH:
            message = f"parameter {name[:40]!r} has {len(value):,} characters"
            raise InputError(f"{message}; the maximum is {_MAX_PARAMETER_LENGTH:,}")
    return request.query_params


def get_choice(query: Mapping[str, str], name: str, *choices: str) -> str:
    """Returns the trimmed parameter `name`, whose default is the first of `choices`."""
    if (value := query.get(name, "").strip() or choices[0]) not in choices:
        raise InputError(f"{name} is {value[:50]!r}; expected {' or '.join(filter(None, choices))}")
    return value
