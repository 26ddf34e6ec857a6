"""The `resume` command sends RESUME directives for parked operations, and reports the results."""

from msgspec import Struct

from ...projector.queries import reports
from ...projector.queries.reports import PendingOperation
from ...projector.storage.selection import Selection
from ...schemas.codecs.records import encode_control
from ...schemas.errors import InputError
from ...schemas.messages.control import RESUME, Directive
from ...schemas.outcome import PARKED
from ..producer.sender import Sender
from ..projection import open_snapshot
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings


class ResumeResult(Struct, frozen=True):
    tenant: str
    lane: str
    operation_id: str
    status: str
    """The operation's current status. `parked` means that nothing changed."""
    reason: str | None
    detail: str


def resume(
    operation_id: str | None = None,
    *,
    all: bool = False,
    tenant: str | None = None,
    lane: str | None = None,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> list[ResumeResult]:
    """Resumes `operation_id` or, with `all`, the first parked operation of each order.

    The call blocks until a processor publishes the outcomes.
    """
    if all == (operation_id is not None):
        arguments = "both" if all else "neither"
        raise InputError(f"specify exactly one of operation_id and all (--all), got {arguments}")
    settings = settings or Settings()
    with open_snapshot(settings) as connection:
        pending_operations = reports.read_pending_operations(connection, Selection(tenant, lane))
    parked_operations = [row for row in pending_operations if row.status == PARKED]
    if operation_id is None:
        targets = _select_first_per_order(parked_operations)
    else:
        targets = [_find_by_operation_id(parked_operations, operation_id)]
    if not targets:
        return []
    directives = [Directive(row.tenant, row.lane, row.operation_id, RESUME) for row in targets]
    with Sender(settings, WaitTimeout(timeout), track_offsets=True) as sender:
        sender.send((directive.lane, encode_control(directive)) for directive in directives)
        outcomes = sender.wait_for_outcomes()
    results = []
    with open_snapshot(settings) as connection:
        for operation, outcome in zip(targets, outcomes, strict=True):
            status, reason = reports.read_operation_status(connection, operation)
            identifiers = operation.tenant, operation.lane, operation.operation_id
            reason = outcome.reason or reason
            results.append(ResumeResult(*identifiers, status, reason, outcome.detail))
    return results


def _select_first_per_order(operations: list[PendingOperation]) -> list[PendingOperation]:
    operations_by_order: dict[object, PendingOperation] = {}
    for operation in operations:
        order = operation.tenant, operation.lane, operation.order_id
        operations_by_order.setdefault(order if operation.order_id else operation, operation)
    return list(operations_by_order.values())


def _find_by_operation_id(rows: list[PendingOperation], operation_id: str) -> PendingOperation:
    matches = [operation for operation in rows if operation.operation_id == operation_id]
    if not matches:
        raise InputError(f"no operation {operation_id!r} is parked; see `orderlane pending`")
    if len(matches) > 1:
        lanes = [(operation.tenant, operation.lane) for operation in matches]
        raise reports.create_ambiguity_error(f"operation {operation_id!r}", lanes)
    return matches[0]
