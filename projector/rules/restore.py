"""Derives the effects of published outcomes, without deciding again, for restore and rebuild."""

from operator import attrgetter

import msgspec

from ...schemas.messages.control import RESUME, Configuration, Directive, Maintenance
from ...schemas.messages.entries import Control, DeadLetter, Entry, Operation, get_entry_key
from ...schemas.outcome import (
    APPLIED,
    CONTROL,
    DEAD_LETTER,
    OPERATION_CONFLICT,
    PARKED,
    WAITING,
    OutcomePrefix,
    Posting,
)
from .batch import Batch
from .errors import IrreproducibleOutcome
from .guards import check_order_guards, check_stateless_guards
from .ledger import list_postings
from .maintenance import apply_maintenance
from .model import Fact, RuleResult
from .operations import apply_operation, find_retained_failure
from .pending import drain_queue

# No effects can be derived after a rejection with one of these reasons. For any other reason,
# the published outcome takes precedence over the guards of this release.
_UNDERIVABLE_REASONS = {
    *("invalid", "unknown_action", "order_exists", "unknown_order"),
    *("illegal_transition", "no_allocation", "unknown_payout"),
}
_get_order_state = attrgetter("from_state", "state", "version", "courier_id")


def restore_from_outcomes(batch: Batch) -> None:
    entries = {entry.offset: entry for entry in batch.work.entries}
    pending_operations: dict[tuple[int, str | None], Operation] = {
        (pending.operation.offset, pending.operation.decision.operation_id): pending.operation
        for pending in batch.pending.values()
    }
    # After a rewind the rows are ahead of `next_offset`, and an ended wait has no pending row.
    is_rewound = batch.partition.next_offset < batch.partition.answered_to
    operation, read_count = None, 0
    for published in batch.work.published or ():
        # If a record has several outcomes, the later outcomes belong to its pending operation.
        record_key = published.offset, published.operation_id
        operation = pending_operations.pop(record_key, None) if published.sets_status else None
        entry = operation or entries.pop(published.offset, None)
        if entry and not operation:
            batch.log_time = entry.recorded_at
            read_count += 1
        elif operation:
            _apply_resume_time(batch, operation, read_count)
        if published.sets_status and (entry or not is_rewound):
            operation = _require_operation(batch, published, entry)
            _restore_operation(batch, published, operation)
            if not published.has_fact:
                pending_operations[record_key] = operation
        elif entry:
            _restore_non_operation(batch, published, entry)
        batch.sequence = published.sequence
    batch.outcomes.clear()
    if batch.work.is_end_of_log and operation:
        lane = batch.partition.get_or_create_lane(operation.decision)
        if operation.decision.order_id in lane.queues:
            drain_queue(batch, lane, operation.decision.order_id)


def _apply_resume_time(batch: Batch, operation: Operation, entry_index: int) -> None:
    """Looks ahead for a RESUME of `operation`, whose outcome follows those that it caused."""
    entries = batch.work.entries
    entry = entries[entry_index] if entry_index < len(entries) else batch.work.next_entry
    match entry:
        case Control(record=Directive(action=action)) if get_entry_key(entry) == operation.key:
            if action == RESUME:
                batch.advance_posting_time(entry.recorded_at)


def _require_operation(batch: Batch, published: OutcomePrefix, entry: Entry | None) -> Operation:
    if isinstance(entry, Operation) and entry.decision.operation_id == published.operation_id:
        return entry
    cause = "the log has another record at that offset" if entry else "the record is missing"
    if isinstance(entry, DeadLetter):
        cause = f"the record cannot be decoded ({entry.detail.rstrip('.')})"
    raise IrreproducibleOutcome(batch.partition_id, published, cause)


def _restore_non_operation(batch: Batch, published: OutcomePrefix, entry: Entry) -> None:
    if isinstance(entry, DeadLetter) and published.status == DEAD_LETTER:
        batch.add_dead_letter(entry)
    elif isinstance(entry, Control) and published.status == CONTROL:
        if isinstance(entry.record, Configuration):
            batch.apply_configuration(entry, entry.record)
        elif isinstance(entry.record, Maintenance):
            apply_maintenance(batch, entry, entry.record)
        else:
            batch.restart_timeout(entry.record, published.reason, entry.recorded_at)
    else:
        operation = _require_operation(batch, published, entry)
        is_conflict = published.reason == OPERATION_CONFLICT and not published.duplicate
        # After a rewind, the order can already be archived with its conflicts.
        if is_conflict and not batch.is_archived(operation.decision):
            batch.record_conflict(operation, published.sequence)


def _restore_operation(batch: Batch, published: OutcomePrefix, operation: Operation) -> None:
    is_before_archive = published.sequence < batch.partition.last_archive_sequence
    if is_before_archive and batch.is_archived(operation.decision):
        return  # The stored offset was rewound, and the order was archived after this outcome.
    if stored_fact := batch.facts_by_key.get(operation.key):
        if stored_fact.sequence >= published.sequence:
            return  # The stored offset was rewound, and the rows already include this outcome.
        if stored_fact.status == APPLIED and (stored_fact.order_key or stored_fact.posted_at):
            cause = "the operation was already applied"
            raise IrreproducibleOutcome(batch.partition_id, published, cause)
        # The operation was decided again because its first fact had been deleted.
        batch.supersede_fact(operation.key)
    if published.status == APPLIED:
        _reapply_operation(batch, published, operation)
        return
    lane = batch.partition.get_or_create_lane(operation.decision)
    result = msgspec.convert(published, RuleResult, from_attributes=True)
    if published.status in (WAITING, PARKED):
        batch.add_pending(operation, lane, result)
        return
    fact = batch.add_rejection(operation, lane, result)
    fact.from_state, fact.state, fact.version, fact.courier_id = _get_order_state(published)
    fact.at = published.at
    fact.order_captured = published.captured or None
    fact.order_refunded = published.refunded or None


def _reapply_operation(batch: Batch, published: OutcomePrefix, operation: Operation) -> None:
    lane = batch.partition.get_or_create_lane(operation.decision)
    order = lane.orders.get(operation.decision.order_id)
    if failure := find_retained_failure(batch, operation, order):
        raise IrreproducibleOutcome(batch.partition_id, published, failure.detail)
    try:
        rejection = check_stateless_guards(batch, operation)
        rejection = rejection or check_order_guards(batch, operation, lane, order)
        is_derivable = rejection is None or rejection.reason not in _UNDERIVABLE_REASONS
        fact = apply_operation(batch, operation, lane, order) if is_derivable else None
    except Exception as error:
        cause = f"the rules raised {error!r}"
        raise IrreproducibleOutcome(batch.partition_id, published, cause) from error
    if fact is None:
        cause = rejection.detail if rejection else ""
        raise IrreproducibleOutcome(batch.partition_id, published, cause)
    fact.detail = fact.detail and published.detail  # The wording can differ between releases.
    derived_row = (*_get_order_state(fact), fact.order_captured or 0, fact.order_refunded or 0)
    published_row = (*_get_order_state(published), published.captured or 0, published.refunded or 0)
    if derived_row != published_row:
        cause = f"derived {derived_row}, expected {published_row}"
        raise IrreproducibleOutcome(batch.partition_id, published, cause)
    if published.postings is not None:
        _check_postings(batch, published, fact)


def _check_postings(batch: Batch, published: OutcomePrefix, fact: Fact) -> None:
    """Halts if the rules of this release would move other money than the outcome reported."""
    postings = list_postings(fact) if fact.transfers else []
    if postings != published.postings:
        derived, expected = map(_format_postings, (postings, published.postings or []))
        cause = f"derived the postings [{derived}], expected [{expected}]"
        raise IrreproducibleOutcome(batch.partition_id, published, cause)
    if published.posted_at is not None:
        fact.posted_at = batch.last_posted_at = published.posted_at


def _format_postings(postings: list[Posting]) -> str:
    return ", ".join(
        " ".join(filter(None, (posting.account, posting.party, str(posting.amount))))
        for posting in postings
    )
