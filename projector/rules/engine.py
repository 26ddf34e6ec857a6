"""The rules' entry point: decides a partition's records in log order, with no clock or I/O."""

from msgspec.structs import replace

from ...schemas.messages.control import Configuration, Maintenance
from ...schemas.messages.decision import AMEND
from ...schemas.messages.digests import get_v1_digests
from ...schemas.messages.entries import Control, DeadLetter, Operation
from ...schemas.messages.validation import truncate_text
from ...schemas.outcome import APPLIED, CONTROL
from .batch import Batch
from .guards import (
    ARCHIVED,
    BLOCKED,
    CONFLICT,
    ID_CONSUMED_HINT,
    INVALID_ID_CONFLICT,
    check_stateless_guards,
)
from .maintenance import apply_maintenance
from .model import Fact, Lane, RuleResult
from .operations import attempt_operation, reject_non_owner
from .pending import apply_directive, can_overtake, drain_queue, expire_waits


def decide_batch(batch: Batch) -> None:
    for entry in batch.work.entries:
        if batch.wait_deadlines:
            expire_waits(batch, entry.recorded_at)
        if isinstance(entry, Operation):
            batch.log_time = entry.recorded_at
            _process_operation(batch, entry)
        else:
            if isinstance(entry, DeadLetter):
                batch.add_dead_letter(entry)
            else:
                _process_control(batch, entry)
            # Update `log_time` last, because a restore reads a directive's outcome after the
            # outcomes that the directive caused.
            batch.log_time = entry.recorded_at
    if batch.work.clock is not None:
        expire_waits(batch, batch.work.clock)
    batch.work.last_applied = None
    for fact in reversed(batch.facts):
        if fact.status == APPLIED:
            batch.work.last_applied = fact.operation_key
            break


def _process_operation(batch: Batch, operation: Operation) -> None:
    lane = batch.partition.get_or_create_lane(operation.decision)
    if batch.archived_orders and batch.is_archived(operation.decision):
        batch.add_unapplied_outcome(operation, lane, ARCHIVED)
    elif operation.key in batch.facts_by_key or operation.key in batch.pending:
        _process_repeated_id(batch, operation, lane)
    elif result := check_stateless_guards(batch, operation):
        batch.add_rejection(operation, lane, result)
    elif operation.decision.order_id in lane.queues:
        _process_with_queue(batch, operation, lane)
    else:
        attempt_operation(batch, operation, lane)


def _process_repeated_id(batch: Batch, operation: Operation, lane: Lane) -> None:
    fact, decision = batch.facts_by_key.get(operation.key), operation.decision
    first_use = fact or batch.pending[operation.key].operation
    was_invalid = fact is not None and fact.reason == "invalid"
    if first_use.content != operation.content and first_use.content not in get_v1_digests(decision):
        already_processed = operation.offset < batch.partition.answered_to
        result = INVALID_ID_CONFLICT if was_invalid else CONFLICT
        batch.add_unapplied_outcome(operation, lane, result).duplicate = already_processed
        batch.record_conflict(operation, batch.sequence)
    elif fact:
        # A correction of a field outside the content digest, such as `at`, is a duplicate.
        if was_invalid and not operation.validation_error:
            fact = replace(fact, detail=f"{fact.detail} {ID_CONSUMED_HINT}")
        _add_duplicate_outcome(batch, operation, lane, fact)
    else:
        result = batch.pending[operation.key].result
        batch.add_unapplied_outcome(operation, lane, result).duplicate = True


def _add_duplicate_outcome(batch: Batch, operation: Operation, lane: Lane, fact: Fact) -> None:
    batch.sequence += 1
    duplicate = replace(
        fact,
        duplicate=True,
        sequence=batch.sequence,
        kafka_offset=operation.offset,
        decision=operation.decision,
        order=lane.orders.get(operation.decision.order_id) if fact.order_key else None,
        is_amendment=fact.action == AMEND and AMEND in batch.catalog.built_in_actions,
    )
    batch.outcomes.append(duplicate)


def _process_with_queue(batch: Batch, operation: Operation, lane: Lane) -> None:
    """Processes an operation whose order already has pending operations."""
    decision = operation.decision
    order = lane.orders.get(decision.order_id)
    if reject_non_owner(batch, operation, lane, order):
        return
    can_overtake_parked = order and can_overtake(batch, decision.action, order, order.state)
    if lane.queues[decision.order_id].parked and not can_overtake_parked:
        batch.add_pending(operation, lane, BLOCKED)
        return
    attempt_operation(batch, operation, lane)
    fact = batch.facts_by_key.get(operation.key)
    if fact and fact.order in batch.orders:
        drain_queue(batch, lane, decision.order_id)


def _process_control(batch: Batch, control: Control) -> None:
    if isinstance(control.record, Configuration):
        batch.apply_configuration(control, control.record)
        return
    if isinstance(control.record, Maintenance):
        apply_maintenance(batch, control, control.record)
        return
    if control.offset < batch.partition.answered_to:
        result = RuleResult(CONTROL, "answered_before", "The directive was already processed.")
    else:
        result = apply_directive(batch, control.record, control.recorded_at)
        batch.restart_timeout(control.record, result.reason, control.recorded_at)
    # Append the directive's outcome last, so that consumers read the directive's effects first.
    batch.add_record_outcome(control, result).action = truncate_text(control.record.action)
