"""Builds the order that a root edge creates."""

from ...schemas.messages.decision import NO_DETAILS
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import extract_terms
from .model import Lane, Order
from .pricing import split_nets


def build_order(operation: Operation, lane: Lane, key: int, partition_id: int, at: int) -> Order:
    """Returns the order as it is before the root edge's effects, without adding it to `lane`."""
    details = operation.decision.details or NO_DETAILS
    terms = extract_terms(details)
    total, nets = split_nets(terms)
    # msgspec searches all the fields for each keyword, so the arguments are positional.
    order = Order(
        key,
        partition_id,
        lane.tenant,
        lane.name,
        operation.decision.order_id or "",
        details.lifecycle,
        # Share the cached merchant's string, instead of keeping a copy for each order.
        lane.merchants[details.merchant_id].resource_id,
        details.customer_id,
        details.payment_ref,
        details.currency or "",
        details.historical,
        details.payment_method,
        terms.goods,
        details.discount,
        details.delivery_fee,
        details.tip,
        details.service_fee,
        details.tax,
        total,
        details.deadline,
        details.activate_at,
        created_at=at,
        updated_at=at,
        entered_at=operation.recorded_at,
        state="",
    )
    order.charges, order.attributes = details.charges, details.attributes
    order.ready_at, order.nets, order.terms = details.ready_at, nets, terms
    return order
