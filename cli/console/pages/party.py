"""The page of a merchant, a courier or a customer."""

from collections.abc import Mapping
from functools import partial

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....projector.queries.customers import read_customer_totals
from ....projector.queries.order_list import OrderFilter
from ....projector.queries.parties import find_party_status, read_payouts
from ....schemas.messages.terms import COURIER, CUSTOMER, MERCHANT
from ....streams.projection import enter_lane_shard
from ..order_pager import get_sort_order, read_order_listing
from ..party_lookup import PartyKey, find_matching_parties
from ..renderer import Renderer, get_query_parameters
from .statement import exceeds_customer_order_limit, get_statement_form

MAX_PAYOUTS = 10
MAX_EXPANDED_PAYOUTS = 500
"""The limit with `payouts=all`."""


def create_routes(renderer: Renderer) -> list[Route]:
    return [Route("/party", partial(_render_party, renderer))]


def _render_party(renderer: Renderer, request: Request) -> Response:
    query = get_query_parameters(request)
    with renderer.open_snapshot(lane=query.get("lane")) as connection:
        party, *others = parties = find_matching_parties(connection, query, renderer.sampler.lanes)
        if others:
            return renderer.render_page(request, "party_choice", parties=parties)
        with enter_lane_shard(connection, party.lane):
            listing = read_order_listing(connection, _build_order_filter(party), query)
            finances = _read_finances(connection, party, query)
    return renderer.render_page(
        request,
        "party",
        party=party,
        key=party._asdict(),
        listing=listing,
        sort=get_sort_order(query),
        form=get_statement_form({}, party),
        **finances,
    )


def _build_order_filter(party: PartyKey) -> OrderFilter:
    return OrderFilter(
        tenant=party.tenant,
        lane=party.lane,
        merchant_id=party.id if party.kind == MERCHANT else None,
        allocated_courier_id=party.id if party.kind == COURIER else None,
        customer_id=party.id if party.kind == CUSTOMER else None,
    )


def _read_finances(
    connection: Connection, party: PartyKey, query: Mapping[str, str]
) -> dict[str, object]:
    if party.kind == CUSTOMER:
        if exceeds_customer_order_limit(connection, party):
            return {"totals": None}
        return {"totals": read_customer_totals(connection, party.tenant, party.lane, party.id)}
    names = party.tenant, party.lane, party.kind, party.id
    is_expanded = query.get("payouts") == "all"
    limit = MAX_EXPANDED_PAYOUTS if is_expanded else MAX_PAYOUTS
    payouts = read_payouts(connection, *names, limit + 1)
    return {
        "status": find_party_status(connection, *names),
        "payouts": payouts[:limit],
        "has_more_payouts": len(payouts) > limit,
        "is_expanded": is_expanded,
    }
