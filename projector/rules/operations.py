"""Attempts one operation. Only the guards can reject; all later steps only write state."""

from msgspec.structs import replace

from ...schemas.messages.control import LEDGER_RULES_VERSION
from ...schemas.messages.decision import (
    ALLOCATE,
    AMEND,
    NO_DETAILS,
    REFUND,
    SET_COURIER,
    SET_MERCHANT,
    Decision,
    Details,
)
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import merge_attributes
from ...schemas.messages.validation import MAX_WAITING
from ...schemas.outcome import WAITING
from .actor_guards import check_ownership
from .batch import Batch, copy_order_state
from .effects import HANDLERS, capacity, money, payouts
from .errors import RuleExecutionError
from .event_time import add_event, set_entry_time
from .expression_guard import check_expression_guard
from .guards import can_wait, check_order_guards
from .integrity import EVIDENCE, make_parked_result
from .ledger import post_transfers
from .model import Fact, Lane, Order, RuleResult
from .new_order import build_order


def attempt_operation(batch: Batch, operation: Operation, lane: Lane) -> bool:
    """Applies, rejects or parks `operation`, or marks `operation` as waiting.

    Returns False if the operation was already waiting and must keep waiting.
    """
    order = lane.orders.get(operation.decision.order_id)
    if operation.decision.details and reject_non_owner(batch, operation, lane, order):
        return True
    if failure := find_retained_failure(batch, operation, order):
        batch.add_pending(operation, lane, failure)
        return True
    try:
        rejection = check_order_guards(batch, operation, lane, order)
        if rejection is None and batch.catalog.has_guards:
            rejection = check_expression_guard(batch, operation, lane, order)
        if rejection is None:
            apply_operation(batch, operation, lane, order)
            return True
    except Exception as error:
        raise RuleExecutionError(operation.key, error) from error
    if not (operation.decision.wait_seconds and can_wait(rejection, order)):
        batch.add_rejection(operation, lane, rejection)
        return True
    pending = batch.pending.get(operation.key)
    if pending and pending.result.status == WAITING:
        return False
    queue = lane.queues.get(operation.decision.order_id)
    if queue and len(queue.waiting) >= MAX_WAITING:
        detail = f"{rejection.detail} The limit of {MAX_WAITING} waiting operations is reached."
        batch.add_rejection(operation, lane, replace(rejection, detail=detail))
    else:
        batch.add_pending(operation, lane, replace(rejection, status=WAITING))
    return True


def reject_non_owner(batch: Batch, operation: Operation, lane: Lane, order: Order | None) -> bool:
    """Rejects `operation` if its `actor` does not own `order`. Returns whether it was rejected."""
    rejection = check_ownership(operation.decision, order)
    # If the rejection itself cannot be stored, only parking keeps the partition from halting.
    if rejection is None or operation.key in batch.failures:
        return False
    batch.add_rejection(operation, lane, rejection)
    return True


def find_retained_failure(
    batch: Batch, operation: Operation, order: Order | None
) -> RuleResult | None:
    decision = operation.decision
    if order is None and (decision.tenant, decision.lane, decision.order_id) in batch.lost_orders:
        return make_parked_result(EVIDENCE, f"The row of order {decision.order_id!r} is missing.")
    return (order and order.integrity_error) or batch.failures.get(operation.key)


def apply_operation(batch: Batch, operation: Operation, lane: Lane, order: Order | None) -> Fact:
    decision = operation.decision
    fact = batch.add_operation_outcome(operation)
    if decision.order_id is None:
        _apply_orderless_action(batch, lane, fact, decision)
    else:
        if order:
            fact.from_state = order.state
            if decision.details:
                _merge_details(batch, order, decision.details)
        else:
            fact.order_id = decision.order_id
            order = build_order(operation, lane, fact.row_key, fact.kafka_partition, fact.at)
            lane.orders[decision.order_id] = order
        if decision.action not in batch.catalog.built_in_actions:
            _apply_edge(batch, lane, order, fact, decision.action)
        elif decision.action == ALLOCATE:
            capacity.allocate_courier(batch, lane, order, fact, decision.courier_id)
        else:
            _apply_money_action(batch, order, fact, decision)
        copy_order_state(fact, order)
        if fact.transfers:
            # Only an ADJUST can name a courier other than the order's.
            courier_id = decision.courier_id or fact.courier_id
            post_transfers(batch, lane, fact, order.merchant_id, courier_id)
        batch.orders.add(order)
    batch.record_fact(fact, operation, lane)
    return fact


def _apply_orderless_action(batch: Batch, lane: Lane, fact: Fact, decision: Decision) -> None:
    details = decision.details or NO_DETAILS
    if decision.action == SET_COURIER:
        resource, fact.courier_id = lane.couriers[decision.courier_id], decision.courier_id
    elif decision.action == SET_MERCHANT:
        resource = lane.merchants[details.merchant_id]
    else:
        payouts.apply_party_action(batch, lane, fact, decision)
        return
    capacity.mark_modified(batch, fact, resource).capacity = details.capacity


def _apply_money_action(batch: Batch, order: Order, fact: Fact, decision: Decision) -> None:
    details = decision.details or NO_DETAILS
    if decision.action == AMEND:
        money.amend_order(order, fact, details)
        batch.amended_orders.add(order)
    elif decision.action == REFUND:
        money.refund_order(order, fact, details)
    else:
        money.adjust_order(order, fact, details)
    batch.revised_orders.add(order)
    # Under earlier rules, the only money action is a refund, which is no event.
    if batch.rules_version >= LEDGER_RULES_VERSION:
        add_event(fact, order, batch.log_time, batch.rules_version)


def _apply_edge(batch: Batch, lane: Lane, order: Order, fact: Fact, action: str) -> None:
    lifecycle = batch.catalog.get_order_lifecycle(order)
    edge = lifecycle.edges[action]
    for effect in edge.effects:
        if handler := HANDLERS[effect]:
            handler(batch, lane, order, fact)
    if edge.to is not None and order.state not in edge.stay_in:
        order.state = edge.to
        order.active = not lifecycle.states[edge.to].terminal
        set_entry_time(fact, order, batch.log_time, batch.rules_version)
    add_event(fact, order, batch.log_time, batch.rules_version)


def _merge_details(batch: Batch, order: Order, details: Details) -> None:
    if details.attributes:
        order.attributes = merge_attributes(order.attributes, details)
        batch.revised_orders.add(order)
    if details.ready_at is not None:
        order.ready_at = details.ready_at
        batch.revised_orders.add(order)
