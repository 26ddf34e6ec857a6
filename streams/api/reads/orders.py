"""The endpoint that reads one order."""

from sqlalchemy import Connection
from starlette.responses import Response

from ....projector.queries.archived_orders import find_archived_lanes
from ....projector.queries.orders import find_order, read_order_contents
from ....projector.storage.selection import Selection
from ..endpoint import Call, Endpoint, Id, Parameters
from ..problems import create_json_response, create_not_found, create_order_archived
from .order_fields import build_order, can_see_order
from .responses import Order


class OrderParameters(Parameters, frozen=True, kw_only=True):
    lane: Id
    order_id: Id


async def get_order(call: Call[OrderParameters]) -> Response:
    """Read an order with its lines, charges, events and the edges that the caller may take."""
    caller, query, catalog = call.caller, call.parameters, call.backend.dependencies.catalog

    def read_order(connection: Connection) -> Order | None:
        order = find_order(connection, caller.tenant, query.lane, query.order_id)
        # A marker names no party, so a party cannot be told whether the order was its own.
        selection = Selection(caller.tenant, query.lane, query.order_id)
        if order is None and not caller.party_id and find_archived_lanes(connection, selection):
            raise create_order_archived()
        if order is None or not can_see_order(caller, order):
            return None
        return build_order(caller, order, read_order_contents(connection, order), catalog)

    if caller.can_use_lane(query.lane) and (
        body := await call.backend.run_query(caller, read_order, lane=query.lane)
    ):
        return create_json_response(body)
    raise create_not_found("order")


_PATH = "/v1/lanes/{lane}/orders/{order_id}"
ENDPOINTS = (Endpoint("GET", _PATH, get_order, OrderParameters, Order, can_be_archived=True),)
