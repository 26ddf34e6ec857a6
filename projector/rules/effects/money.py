"""The effects on an order's money. None of them can reject; `money_guards` runs first."""

from ....schemas.messages.decision import CASH, Details
from ....schemas.messages.terms import (
    AMOUNT_FIELDS,
    COURIER,
    CUSTOMER,
    MERCHANT,
    SETTLED_ACCOUNTS,
    Terms,
    amend_terms,
)
from ..ledger import CLEARING_ACCOUNT, HOLD_ACCOUNT, TransferKind, add_transfer
from ..model import Fact, Order
from ..pricing import compute_closing_terms, compute_fulfilled_terms, split_nets


def place_hold(order: Order, fact: Fact) -> None:
    """Moves the hold up or down to the order's total. A cash order has no hold."""
    if order.payment_method != CASH:
        difference, order.open_hold = order.total - order.open_hold, order.total
        kind = TransferKind.HOLD if difference > 0 else TransferKind.RELEASE
        add_transfer(fact, kind, CUSTOMER, HOLD_ACCOUNT, difference)


def release_hold(order: Order, fact: Fact) -> None:
    """Releases the hold, after capturing and settling the decision's closing charges, if any."""
    if charges := fact.get_details().charges:
        terms = fact.new_terms = compute_closing_terms(order, charges)
        total, nets = split_nets(terms)
        _capture_from_hold(order, fact, total)
        # An earlier effect of the same edge may have released the courier.
        _settle_nets(fact, nets, order.courier_id or fact.courier_id)
        if total:
            order.payment_status = "settled"
    _release_remainder(order, fact)


def capture_total(order: Order, fact: Fact) -> None:
    _capture_payment(order, fact, order.total)


def settle_order(order: Order, fact: Fact) -> None:
    _settle_nets(fact, order.nets, order.courier_id)


def capture_fulfilled(order: Order, fact: Fact) -> None:
    terms = fact.new_terms = compute_fulfilled_terms(order.get_terms(), fact.get_details())
    total, nets = split_nets(terms)
    _capture_payment(order, fact, total)
    _settle_nets(fact, nets, order.courier_id)
    _release_remainder(order, fact)


def amend_order(order: Order, fact: Fact, details: Details) -> None:
    old_terms = order.get_terms()
    order.past_terms = order.past_terms or {}
    order.past_terms[order.terms_version] = old_terms
    order.terms = fact.new_terms = amend_terms(old_terms, details)
    fact.is_amendment = True
    order.terms_version, order.encoded_terms = order.version + 1, None
    order.charges = order.terms.charges
    copy_prices(order, order.terms)
    place_hold(order, fact)


def copy_prices(order: Order, terms: Terms) -> None:
    for field in "goods", *AMOUNT_FIELDS:
        setattr(order, field, getattr(terms, field))
    order.total, order.nets = split_nets(terms)


def refund_order(order: Order, fact: Fact, details: Details) -> None:
    amount = details.amount or 0
    order.refunded += amount
    add_transfer(fact, TransferKind.REFUND, details.payer, CUSTOMER, amount)
    adjust_order(order, fact, details)


def adjust_order(order: Order, fact: Fact, details: Details) -> None:
    for charge in details.charges or ():
        add_transfer(fact, TransferKind.ADJUSTMENT, charge.payer, charge.payee, charge.amount or 0)
    order.adjusted += Terms(charges=details.charges).compute_total()


def _capture_payment(order: Order, fact: Fact, amount: int) -> None:
    fact.is_capture = True
    if order.payment_method == CASH:
        # Debit the party that received the cash, which then owes the amount to the platform.
        collector = MERCHANT if order.courier_id is None else COURIER
        add_transfer(fact, TransferKind.CAPTURE, collector, CLEARING_ACCOUNT, amount)
        order.captured = amount
    else:
        _capture_from_hold(order, fact, amount)


def _capture_from_hold(order: Order, fact: Fact, amount: int) -> None:
    add_transfer(fact, TransferKind.CAPTURE, HOLD_ACCOUNT, CLEARING_ACCOUNT, amount)
    order.captured = amount
    order.open_hold -= amount


def _release_remainder(order: Order, fact: Fact) -> None:
    add_transfer(fact, TransferKind.RELEASE, HOLD_ACCOUNT, CUSTOMER, order.open_hold)
    order.open_hold = 0


def _settle_nets(fact: Fact, nets: tuple[int, ...], courier_id: str | None) -> None:
    fact.is_settlement = True
    if courier_id is None:
        merchant_net, courier_net, *other_nets = nets
        nets = (merchant_net + courier_net, 0, *other_nets)
    for account, net in zip(SETTLED_ACCOUNTS, nets, strict=True):
        if net:
            add_transfer(fact, TransferKind.SETTLEMENT, CLEARING_ACCOUNT, account, net)
