"""The endpoints that accept decisions."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from starlette.responses import Response

from ...schemas.outcome import Outcome
from . import limits
from .decision_parser import DecisionParser, ParsedDecision
from .decision_responses import create_batch_response, create_decision_response
from .endpoint import Call, Endpoint, Parameters
from .permissions import authorize_sender
from .request_input import parse_idempotency_key, parse_wait_seconds, read_body
from .submissions import create_unacknowledged

# More threads would compete with the event loop for the GIL, and multiply the peak memory.
_parser_pool = ThreadPoolExecutor(1, "orderlane-parser")


async def submit_decision(call: Call[Parameters]) -> Response:
    """Submit one decision, and wait for its outcome."""
    key = parse_idempotency_key(call.request.headers)
    with ExitStack() as reservations:
        parse = partial(DecisionParser.parse_single, idempotency_key=key)
        decision, value = await _parse_body(call, reservations, parse)
        [outcome] = await _submit_all(call, [(decision, value)])
    return create_decision_response(call.caller, decision, outcome)


async def submit_batch(call: Call[Parameters]) -> Response:
    """Submit up to 1,000 decisions, which apply in order within a lane."""
    with ExitStack() as reservations:
        items = await _parse_body(call, reservations, DecisionParser.parse_batch)
        outcomes = await _submit_all(call, items) if items else []
    return create_batch_response(call.caller, [decision for decision, _ in items], outcomes)


async def _parse_body[Result](
    call: Call[Parameters],
    reservations: ExitStack,
    parse: Callable[[DecisionParser, bytes], Result],
) -> Result:
    authorize_sender(call.caller)
    body = await read_body(call.request, call.caller, call.backend.quotas.body_bytes, reservations)
    dependencies = call.backend.dependencies
    parser = DecisionParser(call.caller, dependencies.catalog, dependencies.validator)
    if len(body) <= limits.MAX_INLINE_BODY_BYTES:
        return parse(parser, body)
    return await asyncio.wrap_future(_parser_pool.submit(parse, parser, body))


async def _submit_all(
    call: Call[Parameters], items: Sequence[ParsedDecision]
) -> list[Outcome | None]:
    backend = call.backend
    if "Kafka" in backend.dependencies.failed_servers:
        raise create_unacknowledged()
    decisions, values = zip(*items, strict=True)
    wait_seconds = parse_wait_seconds(call.request.headers)
    with backend.quotas.decisions.reserve(call.caller, len(items)):
        return await backend.submitter.submit_decisions(decisions, values, wait_seconds)


ENDPOINTS = (
    Endpoint("POST", "/v1/decisions", submit_decision, response_type=Outcome, can_be_archived=True),
    Endpoint("POST", "/v1/decisions/batch", submit_batch, response_type=list[Outcome]),
)
