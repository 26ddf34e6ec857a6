"""Detects retained failures: system faults for which an operation is parked."""

import msgspec
from msgspec import Struct

from ...schemas.lifecycle.catalog import Catalog, get_state_key
from ...schemas.lifecycle.effects import UNCAPTURED_STATUSES
from ...schemas.messages.decision import CASH
from ...schemas.messages.terms import CUSTOMER, WALLET, Terms, decode_charges
from ...schemas.outcome import PARKED
from .effects.capacity import COURIER_COUNTERS
from .ledger import HOLD_ACCOUNT, TransferKind
from .model import Lane, Order, RuleResult, decode_postings
from .pricing import split_nets

EVIDENCE = "evidence"
STATE_VERSION = "state_version"
PROOF_CONFLICT = "proof_conflict"
INTERNAL = "internal"


class FactSummary(Struct, gc=False):
    """The aggregates of an order's facts."""

    event_count: int
    last_version: int
    has_unpaired_fact: bool
    """Whether a fact is an applied edge with no event, or an event with no applied edge."""
    has_current_event: bool
    """Whether an event has the version and the state of the order's row."""
    attempt_count: int
    postings: str | None
    """A JSON array of each fact's transfers."""
    charges: str | None
    """The JSON of the order's current charges."""
    is_money_consistent: bool = False


def make_parked_result(error_class: str, detail: str) -> RuleResult:
    return RuleResult(PARKED, None, detail, error_class=error_class)


def find_integrity_error(
    order: Order, history: FactSummary, lane: Lane, catalog: Catalog
) -> RuleResult | None:
    """Returns the integrity error of an `order` just loaded from the database, or None."""
    if history.has_unpaired_fact or history.event_count != history.last_version:
        detail = f"The facts and events of order {order.order_id!r} do not match."
        return make_parked_result(PROOF_CONFLICT, detail)
    if history.last_version != order.version or not history.has_current_event:
        row = f"order {order.order_id!r} (state {order.state}, version {order.version})"
        return make_parked_result(STATE_VERSION, f"The row of {row} differs from its last event.")
    if get_state_key(order) not in catalog.lifecycles_by_state_key:
        detail = f"Order {order.order_id!r} has a resource state invalid for state {order.state}."
    elif not history.is_money_consistent:
        detail = f"The amounts of order {order.order_id!r} do not match its ledger."
    elif order.attempt != history.attempt_count or not _are_slots_consistent(order, lane):
        detail = f"The attempt or slots of order {order.order_id!r} do not match the stored counts."
    else:
        return None
    return make_parked_result(EVIDENCE, detail)


def find_line_integrity_error(order: Order) -> RuleResult | None:
    if not (order.terms and order.terms.lines and order.terms.goods == order.goods):
        detail = f"The lines of order {order.order_id!r} do not sum to goods={order.goods}."
        return make_parked_result(EVIDENCE, detail)
    return None


def derive_money_state(order: Order, history: FactSummary) -> None:
    """Sets the nets of an `order` just loaded, and `history.is_money_consistent`."""
    try:
        charges = decode_charges(history.charges) if history.charges else None
        postings = decode_postings(history.postings) if history.postings else ()
        fees = order.delivery_fee, order.tip, order.service_fee, order.tax
        total, order.nets = split_nets(Terms(order.goods, *fees, order.discount, None, charges))
    except msgspec.DecodeError, KeyError:
        return
    open_hold = captured = refunded = adjusted = 0
    for transfers in postings:
        for transfer in transfers:
            kind, source, target, amount = msgspec.structs.astuple(transfer)
            open_hold += amount * ((target == HOLD_ACCOUNT) - (source == HOLD_ACCOUNT))
            order.wallet_net += amount * ((target == WALLET) - (source == WALLET))
            if kind == TransferKind.CAPTURE:
                captured += amount
            elif kind == TransferKind.REFUND:
                refunded += amount
            elif kind == TransferKind.ADJUSTMENT:
                adjusted += amount * ((source == CUSTOMER) - (target == CUSTOMER))
    is_held = order.payment_status in UNCAPTURED_STATUSES and order.payment_method != CASH
    history.is_money_consistent = (
        order.total == total
        and order.open_hold == open_hold == total * is_held
        and (order.captured, order.refunded, order.adjusted) == (captured, refunded, adjusted)
    )


def _are_slots_consistent(order: Order, lane: Lane) -> bool:
    if (order.delivery is None) != (order.courier_id is None):
        return False
    if order.merchant_slot and getattr(lane.merchants[order.merchant_id], order.merchant_slot) < 1:
        return False
    counter = COURIER_COUNTERS.get(order.delivery)
    return not counter or getattr(lane.couriers[order.courier_id], counter) >= 1
