"""Maps the outcomes of submitted decisions to a status and a body."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from ...schemas import outcome as outcomes
from ...schemas.messages.decision import Decision
from ...schemas.outcome import Outcome
from .callers import Caller
from .endpoint import encode_path_segment
from .problems import Problem, create_json_response, create_not_found
from .visibility import NOT_OWNED_REASONS, select_detail, select_outcome_fields

_PENDING_STATUSES = (outcomes.WAITING, outcomes.PARKED)
_STATUS_BY_REASON = frozendict(
    {
        outcomes.OPERATION_CONFLICT: 422,
        outcomes.ORDER_ARCHIVED: 410,
        "not_allowed": 403,
        "unknown_order": 404,
    }
)


class Undecided(Struct, frozen=True):
    """Kafka has the decision, and the processor has not published an outcome yet."""

    lane: str
    operation_id: str | None
    status: Literal["undecided"] = "undecided"


def create_decision_response(
    caller: Caller, decision: Decision, outcome: Outcome | None
) -> Response:
    """Returns a 200 or 202 response. Raises a `Problem` for a stale or rejected decision."""
    body = _build_result(caller, decision, outcome)
    if outcome is None or outcome.status in _PENDING_STATUSES:
        names = decision.lane, caller.to_own_id(decision.operation_id) or ""
        location = "/v1/lanes/{}/operations/{}".format(*map(encode_path_segment, names))
        if outcome is None and decision.order_id and not caller.party_id:
            # The outcome may be `order_archived`, which is not stored under the operation id.
            location += f"?order_id={encode_path_segment(decision.order_id)}"
        return create_json_response(body, 202, {"Location": location})
    if outcome.status == outcomes.APPLIED:
        return create_json_response(body)
    if caller.party_id and outcome.reason in NOT_OWNED_REASONS:
        raise create_not_found("order", may_be_archived=True)
    reason, detail = outcome.reason or outcome.status, select_detail(caller, outcome)
    raise Problem(_STATUS_BY_REASON.get(reason, 409), reason, detail, outcome=body)


def create_batch_response(
    caller: Caller, decisions: Sequence[Decision], results: Sequence[Outcome | None]
) -> Response:
    body = [_build_result(caller, *pair) for pair in zip(decisions, results, strict=True)]
    is_pending = any(item is None or item.status in _PENDING_STATUSES for item in results)
    return create_json_response(body, 202 if is_pending else 200)


def _build_result(caller: Caller, decision: Decision, outcome: Outcome | None) -> object:
    if outcome is None:
        return Undecided(decision.lane, caller.to_own_id(decision.operation_id))
    return select_outcome_fields(caller, outcome)
