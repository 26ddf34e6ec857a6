"""Resolves pending operations: retry, wait expiry, resumption and overtaking."""

from heapq import heappop

from msgspec.structs import replace

from ...schemas.messages.control import END_WAIT, NOT_PENDING, RESUME, Directive
from ...schemas.messages.digests import compute_operation_key
from ...schemas.outcome import CONTROL, PARKED, REJECTED, STALE, WAITING
from .actor_guards import check_ownership
from .batch import Batch
from .errors import RuleExecutionError
from .guards import check_order_guards
from .model import Fact, Lane, Order, Pending, RuleResult
from .operations import attempt_operation, find_retained_failure


def can_overtake(batch: Batch, action: str | None, order: Order, state: str | None) -> bool:
    """Returns whether `action` is an edge from `state` that may overtake parked operations."""
    versions = reversed(batch.catalog.versions)
    lifecycles = (lifecycle for lifecycle in versions if lifecycle.name == order.lifecycle)
    edges = (lifecycle.edges.get(action or "") for lifecycle in lifecycles)
    return next((edge.overtakes for edge in edges if edge and state in edge.sources), False)


def drain_queue(batch: Batch, lane: Lane, order_id: str | None, *, resume: bool = False) -> None:
    """Retries an order's pending operations until none progresses. The call is idempotent.

    With `resume`, an operation that is parked with an `error_class` is also retried, once.
    """
    queue = lane.queues[order_id]
    resumed_keys = set(queue.parked if resume else ())
    while True:
        head = next(iter(queue.parked.values()), None)
        order = lane.orders.get(order_id)
        if head and (winner := _find_overtaking_event(batch, head, order)):
            detail = f"The parked operation was superseded by action {winner.action}."
            stale_result = RuleResult(STALE, None, detail, winner.operation_id)
            result = check_ownership(head.operation.decision, order) or stale_result
            batch.add_rejection(head.operation, lane, result)
            continue
        if head and head.result.error_class and head.operation.key not in resumed_keys:
            return
        waiters = list(queue.waiting.values())
        if not any(attempt_operation(batch, pending.operation, lane) for pending in waiters):
            if head is None:
                return
            resumed_keys.discard(head.operation.key)
            attempt_operation(batch, head.operation, lane)


def expire_waits(batch: Batch, now: int) -> None:
    while batch.wait_deadlines and batch.wait_deadlines[0][0] < now:
        pending = batch.pending.get(heappop(batch.wait_deadlines)[2])
        if pending and pending.result.status == WAITING:
            _end_wait(batch, pending)


def apply_directive(batch: Batch, directive: Directive, recorded_at: int) -> RuleResult:
    """Applies a directive. The result's `reason` is None on success."""
    pending = batch.pending.get(compute_operation_key(directive))
    if directive.action == END_WAIT and pending and pending.result.status == WAITING:
        _end_wait(batch, pending)
        return RuleResult(CONTROL, None, f"Operation {directive.operation_id!r} stopped waiting.")
    if directive.action == RESUME and pending and pending.result.status == PARKED:
        return _resume_operation(batch, pending, recorded_at)
    return RuleResult(CONTROL, NOT_PENDING, "The operation is no longer waiting or parked.")


def _end_wait(batch: Batch, pending: Pending) -> None:
    operation = pending.operation
    lane = batch.partition.get_or_create_lane(operation.decision)
    order = lane.orders.get(operation.decision.order_id)
    rejection = check_ownership(operation.decision, order)
    if rejection is None and not find_retained_failure(batch, operation, order):
        try:
            # The order may have changed since the wait began, so recompute the rejection.
            rejection = check_order_guards(batch, operation, lane, order)
        except Exception as error:
            raise RuleExecutionError(operation.key, error) from error
    batch.add_rejection(operation, lane, rejection or replace(pending.result, status=REJECTED))


def _resume_operation(batch: Batch, pending: Pending, resumed_at: int) -> RuleResult:
    operation = pending.operation
    lane = batch.partition.get_or_create_lane(operation.decision)
    order_id = operation.decision.order_id
    queue = lane.queues.get(order_id)
    if queue and (head := next(iter(queue.parked.values()))) is not pending:
        head_id = head.operation.decision.operation_id
        detail = f"The operation is blocked by parked operation {head_id}; resume {head_id} first."
        return RuleResult(CONTROL, "blocked", detail)
    if blocker := _find_resume_blocker(batch, pending, lane.orders.get(order_id)):
        return RuleResult(CONTROL, "no_proof", blocker)
    batch.advance_posting_time(resumed_at)
    if queue:
        drain_queue(batch, lane, order_id, resume=True)
    else:
        attempt_operation(batch, operation, lane)
    return RuleResult(CONTROL, None, f"Operation {operation.decision.operation_id!r} was resumed.")


def _find_resume_blocker(batch: Batch, pending: Pending, order: Order | None) -> str | None:
    """Returns why the parked operation cannot be proven to have had no effect, or None."""
    if pending.operation.key in batch.facts_by_key:
        return f"Operation {pending.operation.decision.operation_id!r} already has a stored fact."
    if failure := find_retained_failure(batch, pending.operation, order):
        return failure.detail
    if _find_later_event(batch, pending, order):
        return "The order has a new event since the operation was parked."
    return None


def _find_overtaking_event(batch: Batch, pending: Pending, order: Order | None) -> Fact | None:
    event = _find_later_event(batch, pending, order)
    if order is None or event is None or order.integrity_error:
        return None
    return event if can_overtake(batch, event.action, order, event.from_state) else None


def _find_later_event(batch: Batch, pending: Pending, order: Order | None) -> Fact | None:
    event = batch.get_event(order, order.version) if order else None
    return event if event and event.sequence > pending.sequence else None
