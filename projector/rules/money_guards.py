"""The rejection checks of the decisions that change an order's money or pay a party."""

from ...schemas.errors import InvalidDecision
from ...schemas.lifecycle import effects
from ...schemas.lifecycle.model import Edge, Lifecycle
from ...schemas.messages.decision import (
    ADJUST,
    AMEND,
    CASH,
    NO_DETAILS,
    PAYOUT,
    PAYOUT_FAILED,
    REFUND,
    Charge,
    Decision,
)
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import COURIER, SETTLED_ACCOUNTS, WALLET, Terms, amend_terms
from ...schemas.messages.validation import MAX_AMOUNT, MAX_CHARGES
from .batch import Batch
from .effects.payouts import extract_payout
from .model import Lane, Order, RuleResult, make_rejection
from .pricing import compute_closing_terms, compute_fulfilled_terms, match_fulfilled_lines

LEGAL_PAYMENT_STATUSES = frozendict(
    {
        AMEND: ("authorized",),
        ADJUST: ("captured", "settled", *effects.RELEASED_STATUSES),
        REFUND: ("captured", "settled"),
    }
)


def check_money_action(batch: Batch, decision: Decision, order: Order) -> RuleResult | None:
    """Checks an AMEND, an ADJUST or a REFUND."""
    action, details = decision.action, decision.details or NO_DETAILS
    if order.payment_status not in (statuses := LEGAL_PAYMENT_STATUSES[action]):
        detail = f"Action {action} is not legal in state {order.state}"
        cause = f"payment_status is {order.payment_status}, expected {' or '.join(statuses)}"
        return make_rejection("illegal_transition", f"{detail}: {cause}.")
    if action == AMEND:
        return _check_new_terms(amend_terms(order.get_terms(), details), MAX_AMOUNT, "the limit")
    courier_id, charges = decision.courier_id, details.charges or []
    if courier_id is not None and (order.order_key, courier_id) not in batch.allocated_couriers:
        detail = f"Courier {courier_id!r} had no attempt on order {order.order_id!r}."
        return make_rejection("wrong_courier", detail)
    # Rules version 1 accepts a refund from a courier account that has no party.
    is_courier_refund = details.payer == COURIER and batch.rules_version > 1
    if not (courier_id or order.courier_id) and (is_courier_refund or _names_courier(charges)):
        return _reject_missing_courier(order)
    refundable = order.captured + order.adjusted - order.refunded
    if details.amount and details.amount > refundable:
        detail = f"Refund amount {details.amount} exceeds the refundable amount {refundable}."
        return make_rejection("exceeds_order", detail)
    adjustment = Terms(charges=charges)
    if abs(adjusted := order.adjusted + adjustment.compute_total()) > MAX_AMOUNT:
        return make_rejection("exceeds_order", f"Adjusted would be {adjusted}; the limit is 10^15.")
    # A captured order's wallet payment is posted only at settlement.
    is_unsettled = order.payment_status == "captured"
    wallet_net = order.wallet_net + is_unsettled * order.nets[SETTLED_ACCOUNTS.index(WALLET)]
    return _check_wallet_credit(adjustment, max(0, -wallet_net))


def check_cash_capture(lifecycle: Lifecycle, edge: Edge, order: Order) -> RuleResult | None:
    """Rejects a capture of cash that no courier can have collected yet."""
    is_delivered = order.delivery == "delivered" or effects.DELIVER in edge.effects
    if (
        is_delivered
        or effects.CAPTURE_EFFECTS.isdisjoint(edge.effects)
        or not lifecycle.has_couriers
    ):
        return None
    detail = f"Order {order.order_id!r} is paid in cash, which is captured only after delivery."
    return make_rejection("illegal_transition", detail)


def check_fulfilment(operation: Operation, lane: Lane, order: Order) -> RuleResult | None:
    details, terms = operation.decision.details or NO_DETAILS, order.get_terms()
    try:
        matches = match_fulfilled_lines(terms.lines or (), details.fulfilled or ())
    except InvalidDecision as error:
        return make_rejection("invalid", f"{error}.")
    for item, line in matches:
        if (item.quantity or 0) > (quantity := line.quantity if line else 0):
            subject = f"Line {item.line_id!r}" if item.line_id else f"SKU {item.sku!r}"
            detail = f"{subject} has {item.quantity} units fulfilled, {quantity} ordered."
            return make_rejection("exceeds_order", detail)
    fulfilled_terms = compute_fulfilled_terms(terms, details)
    return _check_new_terms(fulfilled_terms, order.total, "the order's total")


def check_closing_charges(operation: Operation, lane: Lane, order: Order) -> RuleResult | None:
    if not (charges := (operation.decision.details or NO_DETAILS).charges):
        return None
    # A proposed courier has not accepted the order, and may never have seen it.
    if order.delivery in (None, "proposed") and _names_courier(charges):
        return _reject_missing_courier(order)
    terms = compute_closing_terms(order, charges)
    limit_name = "a cash order's hold" if order.payment_method == CASH else "the open hold"
    rejection = _check_new_terms(terms, order.open_hold, limit_name)
    return rejection or _check_wallet_credit(terms, paid_amount=0)


def check_party_action(batch: Batch, decision: Decision, lane: Lane) -> RuleResult | None:
    details = decision.details or NO_DETAILS
    if decision.action == PAYOUT_FAILED:
        if (payout := batch.payouts.get((lane, details.payout_id))) is None:
            scope = f"tenant {lane.tenant!r}, lane {lane.name!r}"
            detail = f"Operation {details.payout_id!r} is not an applied payout in {scope}."
            return make_rejection("unknown_payout", detail)
        if payout.has_failed:
            detail = f"Payout {details.payout_id!r} was already reversed."
            return make_rejection("already_failed", detail)
    # A payout that was made elsewhere is recorded even if later refunds have reduced the balance.
    elif (
        decision.action == PAYOUT
        and details.amount
        and not (details.historical and details.external)
    ):
        payout = extract_payout(decision)
        balance = batch.get_balance((lane, payout.account, payout.party, payout.currency, False))
        if payout.amount > balance:
            owner = f"{payout.account} {payout.party!r}"
            detail = f"Amount {payout.amount} exceeds the {payout.currency} balance {balance}"
            return make_rejection("exceeds_balance", f"{detail} of {owner}.")
    return None


def _check_new_terms(terms: Terms, max_total: int, limit_name: str) -> RuleResult | None:
    if (count := len(terms.charges or ())) > MAX_CHARGES:
        detail = f"The order would have {count} charges; the limit is {MAX_CHARGES}."
        return make_rejection("invalid", detail)
    if (total := terms.compute_total()) < 0:
        return make_rejection("negative_total", f"The customer's total would be {total}.")
    if total > max_total:
        detail = f"The customer's total {total} would exceed {limit_name}, {max_total}."
        return make_rejection("exceeds_order", detail)
    return None


def _check_wallet_credit(terms: Terms, paid_amount: int) -> RuleResult | None:
    if (credit := terms.compute_nets()[WALLET]) > paid_amount:
        detail = f"The wallet would receive {credit}, but it has paid {paid_amount} on this order."
        return make_rejection("exceeds_order", detail)
    return None


def _names_courier(charges: list[Charge]) -> bool:
    return any(COURIER in (charge.payer, charge.payee) for charge in charges)


def _reject_missing_courier(order: Order) -> RuleResult:
    detail = f"The decision names the courier account, but order {order.order_id!r} has no courier."
    return make_rejection("no_courier", detail)
