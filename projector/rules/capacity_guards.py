"""The rejection checks of merchants' and couriers' capacity."""

from ...schemas.lifecycle import effects
from ...schemas.messages.decision import ALLOCATE
from ...schemas.messages.entries import Operation
from .model import Lane, Order, Resource, RuleResult, make_rejection


def check_merchant_slot(operation: Operation, lane: Lane, order: Order) -> RuleResult | None:
    # An order that frees its slot and reserves again needs no additional capacity.
    merchant = lane.merchants[order.merchant_id]
    return None if order.merchant_slot else check_merchant_capacity(merchant)


def check_merchant_capacity(merchant: Resource) -> RuleResult | None:
    if merchant.capacity is not None and merchant.in_use >= merchant.capacity:
        return reject_at_capacity(merchant, merchant.in_use)
    return None


def check_allocation(courier: Resource, order: Order) -> RuleResult | None:
    """Checks an ALLOCATE in a state that has `allocate`."""
    if not effects.can_allocate(resource_state := order.resource_state):
        detail = f"Action {ALLOCATE} is not legal in state {order.state}"
        cause = effects.describe_resource_state(resource_state)
        return make_rejection("illegal_transition", f"{detail} with {cause}.")
    if courier.capacity is None:
        detail = f"Courier {courier.resource_id!r} does not exist; send SET-COURIER first."
        return make_rejection("unknown_courier", detail)
    # Exclude the slot of the proposal that this allocation would replace.
    in_use = courier.in_use - (order.courier_id == courier.resource_id)
    return reject_at_capacity(courier, in_use) if in_use >= courier.capacity else None


def reject_at_capacity(resource: Resource, in_use: int) -> RuleResult:
    kind = resource.kind
    detail = f"The {kind} {resource.resource_id} uses {in_use} of {resource.capacity} slots."
    return make_rejection(f"{kind}_full", detail)
