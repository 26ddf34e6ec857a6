"""The endpoint that lists orders."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace
from sqlalchemy import Connection
from starlette.responses import Response

from ....projector.queries.archived_orders import count_archived_orders
from ....projector.queries.order_list import OrderFilter, create_start_positions, read_order_page
from ....projector.storage.partitions import read_log_id
from ....projector.storage.selection import Selection
from ...kafka.clients import get_lane_partition
from ..callers import Caller
from ..endpoint import Call, Endpoint, Id, Parameters
from ..problems import create_forbidden, create_json_response, create_not_found
from .input_errors import translate_input_errors
from .list_cursor import CursorCodec
from .order_fields import build_order_summary, can_see_field
from .responses import OrderPage

MAX_PAGE_SIZE = 200


class ListParameters(Parameters, frozen=True, kw_only=True):
    lane: Id | None = None
    merchant_id: Id | None = None
    courier_id: Annotated[Id, Meta(description="The order's current courier.")] | None = None
    customer_id: Id | None = None
    payment_ref: Id | None = None
    state: Id | None = None
    active: bool | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)] = 50
    cursor: Annotated[str, Meta(min_length=1, description="A page's `next_cursor`.")] | None = None


async def list_orders(call: Call[ListParameters]) -> Response:
    """List orders, newest first."""
    caller, query, dependencies = call.caller, call.parameters, call.backend.dependencies
    order_filter, catalog = _build_filter(caller, query), dependencies.catalog
    lane, count = order_filter.lane, dependencies.partition_count
    partition_ids = range(count) if lane is None else [get_lane_partition(lane, count)]

    def read_page(connection: Connection) -> OrderPage:
        resolved_filter = order_filter.resolve_state(catalog)
        codec = CursorCodec(read_log_id(connection, partition_ids[0]), order_filter, partition_ids)
        cursor = query.cursor
        start = codec.decode_positions(cursor) if cursor else create_start_positions(partition_ids)
        orders, positions = read_order_page(connection, resolved_filter, start, query.limit)
        items = [build_order_summary(caller, order, catalog) for order in orders]
        next_cursor = codec.encode_positions(positions) if positions else None
        selection = Selection(caller.tenant, lane)
        archived_count = None if caller.party_id else count_archived_orders(connection, selection)
        return OrderPage(items, next_cursor, archived_count)

    with translate_input_errors():
        return create_json_response(await call.backend.run_query(caller, read_page, lane=lane))


def _build_filter(caller: Caller, query: ListParameters) -> OrderFilter:
    """Adds the token's tenant, lane and party to the requested conditions."""
    names = (name for name in OrderFilter.__struct_fields__ if hasattr(query, name))
    order_filter = OrderFilter(
        tenant=caller.tenant, **{name: getattr(query, name) for name in names}
    )
    for name in order_filter.parameters:
        if not can_see_field(caller, name):
            raise create_forbidden(f"A {caller.role} may not filter by {name}.")
    if not caller.can_use_lane(lane := query.lane or caller.lane):
        raise create_not_found("lane")
    if not caller.party_id:
        return replace(order_filter, lane=lane)
    if getattr(query, caller.party_field) not in (None, caller.party_id):
        raise create_not_found(caller.role)
    return replace(order_filter, lane=lane, **{caller.party_field: caller.party_id})


ENDPOINTS = (Endpoint("GET", "/v1/orders", list_orders, ListParameters, OrderPage),)
