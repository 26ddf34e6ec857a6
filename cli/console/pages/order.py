"""The page of one order."""

from collections.abc import Collection, Iterable
from functools import partial
from operator import itemgetter

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....projector.queries import reports
from ....projector.queries.operation_inputs import read_operation_inputs
from ....projector.storage.selection import Selection
from ....schemas.messages.decision import ALLOCATE, POLICY_PREFIX
from ....schemas.outcome import APPLIED
from ....streams.projection import enter_lane_shard
from ..order_money import summarize_ledger_entries
from ..renderer import Renderer, get_query_parameters


def create_routes(renderer: Renderer) -> list[Route]:
    return [Route("/order", partial(_render_order, renderer))]


def _render_order(renderer: Renderer, request: Request) -> Response:
    query = get_query_parameters(request)
    selection = Selection(query.get("tenant"), query.get("lane"), query.get("id", ""))
    with renderer.open_snapshot(lane=selection.lane) as connection:
        selection = reports.locate_order(connection, selection)
        with enter_lane_shard(connection, selection.lane):
            details = reports.read_order_details(connection, selection)
            facts = details.operation_facts
            inputs = read_operation_inputs(connection, [fact["operation_key"] for fact in facts])
            release_actions = reports.read_courier_release_actions(connection, selection)
    timeline = sorted(facts + details.operation_conflicts, key=itemgetter("sequence"))
    return renderer.render_page(
        request,
        "order",
        details=details,
        order=details.order,
        key=selection,
        timeline=timeline,
        inputs=inputs,
        money=summarize_ledger_entries(details.ledger_entries),
        policy_prefix=POLICY_PREFIX,
        released_couriers=_find_released_couriers(facts, release_actions),
    )


def _find_released_couriers(
    facts: Iterable[reports.Row], release_actions: Collection[str]
) -> dict[str, str]:
    """Returns the id of the courier that each operation released, by operation id."""
    released_couriers, courier_id = {}, None
    for fact in facts:
        is_allocation = fact["action"] == ALLOCATE
        if fact["status"] == APPLIED and (is_allocation or fact["action"] in release_actions):
            next_courier_id = fact["courier_id"] if is_allocation else None
            if courier_id and courier_id != next_courier_id:
                released_couriers[fact["operation_id"]] = courier_id
            courier_id = next_courier_id
    return released_couriers
