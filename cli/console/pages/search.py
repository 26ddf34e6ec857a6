"""The search page."""

from functools import partial

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from ....projector.queries.archived_orders import count_archived_orders
from ....projector.queries.dead_letter_search import search_dead_letters
from ....projector.queries.dead_letters import DeadLetterId
from ....projector.queries.search import search_by_id
from ....projector.storage.selection import Selection
from ..order_pager import build_order_rows
from ..renderer import Renderer, get_query_parameters


def create_routes(renderer: Renderer) -> list[Route]:
    return [Route("/search", partial(_render_search, renderer))]


def _render_search(renderer: Renderer, request: Request) -> Response:
    search_text = get_query_parameters(request).get("q", "")
    letters = None
    with renderer.open_snapshot() as connection:
        archived_count = count_archived_orders(connection, Selection())
    render_page = partial(renderer.render_page, request, "search", archived_count=archived_count)
    # Retry without surrounding whitespace, which is usually a copy-paste artifact.
    for name in filter(None, dict.fromkeys((search_text, search_text.strip()))):
        with renderer.open_snapshot() as connection:
            result = search_by_id(connection, name, renderer.sampler.lanes)
            orders = build_order_rows(connection, result.orders)
            related_orders = build_order_rows(connection, result.related_orders)
            letters = search_dead_letters(connection, name)
        if len(orders) == result.match_count == 1 and not letters.rows:
            return RedirectResponse(renderer.templates.filters["order_url"](orders[0]), 303)
        if result.match_count or letters.rows:
            values: dict[str, object] = {
                "orders": orders,
                "related_orders": related_orders,
                "letters": letters,
            }
            values["letter_ids"] = [str(DeadLetterId.from_row(row)) for row in letters.rows]
            return render_page(name=name, result=result, **values)
    return render_page(result=None, letters=letters)
