"""The endpoint that reads an operation's outcome."""

import asyncio
from functools import partial
from typing import Annotated

from msgspec import Meta
from sqlalchemy import Connection
from starlette.responses import Response

from ....projector.queries.archived_orders import find_archived_lanes
from ....projector.queries.operations import look_up_operation
from ....projector.storage.selection import Selection
from ....schemas.outcome import Outcome, decode_outcome
from ...kafka.clients import get_lane_partition
from ..decision_responses import Undecided
from ..endpoint import Call, Endpoint, Id, Parameters
from ..problems import (
    RETRY_AFTER,
    Problem,
    create_json_response,
    create_not_found,
    create_order_archived,
)
from ..visibility import NOT_OWNED_REASONS, select_outcome_fields

_POLL_DELAYS_SECONDS = (0.01, 0.03, 0.06, 0.15, 0.25, 0.5)
"""The waits for the processor to reach the end of the log. They sum to 1 s."""
_ORDER_ID_DESCRIPTION = (
    "The operation's order. With it, the response is 410 and not 404 if that order is archived. "
    "It is ignored for a party."
)


class OperationParameters(Parameters, frozen=True, kw_only=True):
    lane: Id
    operation_id: Id
    order_id: Annotated[Id, Meta(description=_ORDER_ID_DESCRIPTION)] | None = None


async def get_operation(call: Call[OperationParameters]) -> Response:
    """Read an operation's current outcome, whatever its status."""
    caller, backend, lane = call.caller, call.backend, call.parameters.lane
    if not caller.can_use_lane(lane):
        raise create_not_found("operation")
    partition_id = get_lane_partition(lane, backend.dependencies.partition_count)
    look_up = partial(
        look_up_operation,
        tenant=caller.tenant,
        lane=lane,
        operation_id=caller.to_stored_id(call.parameters.operation_id),
        partition_id=partition_id,
    )
    value, next_offset = await backend.run_query(caller, look_up, lane=lane)
    if value is None:
        # A 404 stops the caller's polling, so it must not be sent while Kafka has the decision.
        end_offset = await _fetch_end_offset(call, partition_id)
        for delay in _POLL_DELAYS_SECONDS:
            if value is not None or next_offset >= end_offset:
                break
            await asyncio.sleep(delay)
            value, next_offset = await backend.run_query(caller, look_up, lane=lane)
        if value is None:
            if next_offset >= end_offset:
                explain = partial(_explain_missing_operation, call)
                raise await backend.run_query(caller, explain, lane=lane)
            undecided = Undecided(lane, call.parameters.operation_id)
            return create_json_response(undecided, 202, RETRY_AFTER)
    outcome = decode_outcome(value, backend.settings.namespace)
    if caller.party_id and outcome.reason in NOT_OWNED_REASONS:
        raise create_not_found("order")
    return create_json_response(select_outcome_fields(caller, outcome))


def _explain_missing_operation(call: Call[OperationParameters], connection: Connection) -> Problem:
    """An archived operation leaves no row, so only the marker of its order can identify it."""
    caller, query = call.caller, call.parameters
    selection = Selection(caller.tenant, query.lane, query.order_id)
    if query.order_id and not caller.party_id and find_archived_lanes(connection, selection):
        return create_order_archived()
    return create_not_found("operation")


async def _fetch_end_offset(call: Call[OperationParameters], partition_id: int) -> int:
    """Returns the high watermark, since an open transaction can precede the decision."""
    topic = call.backend.settings.decisions_topic
    with call.backend.quotas.queries.reserve(call.caller):
        offsets = await call.backend.kafka_queries.run_query(
            lambda cluster: cluster.get_end_offsets(topic, [partition_id], committed=False)
        )
    return offsets[partition_id]


_PATH = "/v1/lanes/{lane}/operations/{operation_id}"
ENDPOINTS = (
    Endpoint("GET", _PATH, get_operation, OperationParameters, Outcome, can_be_archived=True),
)
