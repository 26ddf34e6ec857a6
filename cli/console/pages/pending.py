"""The pending page."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....projector.queries.pending_list import count_pending_operations, read_pending_page
from ..keyset_paging import PAGE_SIZE, build_page_links, parse_cursor
from ..renderer import Renderer
from ..snapshot_time import SnapshotTime


def create_routes(renderer: Renderer) -> list[Route]:
    return [Route("/pending", partial(_render_list, renderer))]


def _render_list(renderer: Renderer, request: Request) -> Response:
    after = parse_cursor(request, length=5)
    with renderer.open_snapshot() as connection:
        snapshot = SnapshotTime(connection)
        counts = count_pending_operations(connection)
        rows = read_pending_page(connection, after, PAGE_SIZE + 1)
    links = build_page_links(request, [row["sort_key"] for row in rows])
    return renderer.render_page(
        request, "pending", rows=rows[:PAGE_SIZE], counts=counts, links=links, snapshot=snapshot
    )
