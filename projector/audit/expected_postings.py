"""Recomputes postings from the decisions' own terms, for `verify`.

This module repeats the arithmetic of the rules on purpose. It must not import that arithmetic,
because `verify` would then accept a defect in the rules.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ...schemas.messages.decision import CASH, PAY_IN, PAYOUT, Charge, Details, Line

type Transfer = tuple[str, str, str, int]
"""The kind, source account, target account and positive amount of two ledger entries."""

_AMENDABLE_AMOUNTS = ("delivery_fee", "tip", "service_fee", "tax", "discount")
_SETTLED_ACCOUNTS = ("merchant", "courier", "platform", "tax", "wallet")


class Prices(Struct, omit_defaults=True, gc=False):
    """An order's prices. The JSON representation is that of `fact_rows.terms`."""

    goods: int = 0
    delivery_fee: int = 0
    tip: int = 0
    service_fee: int = 0
    tax: int = 0
    discount: int = 0
    lines: list[Line] | None = None
    charges: list[Charge] | None = None

    def compute_nets(self) -> dict[str, int]:
        """Returns what each account receives, less what the account pays."""
        courier_net, platform_net = self.delivery_fee + self.tip, self.service_fee - self.discount
        nets = {
            "customer": -(self.goods + courier_net + platform_net + self.tax),
            "merchant": self.goods,
            "courier": courier_net,
            "platform": platform_net,
            "tax": self.tax,
            "wallet": 0,
        }
        for charge in self.charges or ():
            amount = _compute_amount(charge, self.goods)
            nets[charge.payer] = nets.get(charge.payer, 0) - amount
            nets[charge.payee] = nets.get(charge.payee, 0) + amount
        return nets

    def amend(self, details: Details) -> Prices:
        """Returns these prices with the fields that an AMEND or a partial capture gives."""
        prices = replace(self)
        for field in _AMENDABLE_AMOUNTS:
            if (amount := getattr(details, field)) or field in (details.zeroed_fields or ()):
                setattr(prices, field, amount)
        if details.lines:
            prices.lines, prices.goods = details.lines, _sum_lines(details.lines)
        if details.charges:
            charges = {charge.code: charge for charge in [*(self.charges or ()), *details.charges]}
            removed_codes = {charge.code for charge in details.charges if charge.amount == 0}
            prices.charges = [
                charges[code] for code in charges if code not in removed_codes
            ] or None
        return prices


class ExpectedOrder:
    """One order's expected amounts. Each method applies an effect and returns its transfers."""

    def __init__(self, root: Details) -> None:
        self.root = root
        self.prices = Prices(
            _sum_lines(root.lines or ()),
            root.delivery_fee,
            root.tip,
            root.service_fee,
            root.tax,
            root.discount,
            root.lines,
            root.charges,
        )
        self._nets = self.prices.compute_nets()
        self.total = -self._nets["customer"]
        self.open_hold = self.captured = self.refunded = self.adjusted = 0
        self.terms_version: int | None = 1
        self.phase: str | None = None
        """None before the hold, and then `held`, `captured`, `settled` or `released`."""
        self.attributes, self.ready_at = root.attributes, root.ready_at

    def merge_details(self, details: Details) -> None:
        """Applies the fields that an order takes from any applied decision."""
        if details.attributes:
            self.attributes = {**(self.attributes or {}), **details.attributes}
        if details.ready_at is not None:
            self.ready_at = details.ready_at

    def place_hold(self) -> list[Transfer]:
        self.phase = "held"
        return self._move_hold(0 if self.root.payment_method == CASH else self.total)

    def amend(self, details: Details, version: int | None) -> list[Transfer]:
        self.prices, self.terms_version = self.prices.amend(details), version
        self._nets = self.prices.compute_nets()
        self.total = -self._nets["customer"]
        return self.place_hold()

    def bill_fulfilled(self, details: Details) -> Prices:
        """Makes the fulfilled goods the basis of the capture, and returns the billed prices."""
        ordered = self.prices
        goods = sum(_list_fulfilled_amounts(ordered.lines or (), details))
        discount = min(ordered.discount, goods + max(0, ordered.discount - ordered.goods))
        billed = replace(ordered, goods=goods, discount=discount, lines=None)
        return self._bill(billed.amend(details))

    def bill_closing_charges(self, charges: list[Charge]) -> Prices:
        """Makes `charges` the basis of the capture, and returns the billed prices."""
        goods = self.prices.goods
        resolved_charges = [
            Charge(charge.code, charge.payer, charge.payee, _compute_amount(charge, goods))
            for charge in charges
        ]
        return self._bill(Prices(charges=resolved_charges))

    def capture(self, *, has_courier: bool) -> list[Transfer]:
        self.phase, self.captured = "captured", -self._nets["customer"]
        if self.root.payment_method == CASH:
            source = "courier" if has_courier else "merchant"
        else:
            source = "hold"
            self.open_hold -= self.captured
        return _create_transfers("capture", source, "clearing", self.captured)

    def settle(self, *, has_courier: bool) -> list[Transfer]:
        self.phase, nets = "settled", self._nets
        if not has_courier:
            nets = nets | {"merchant": nets["merchant"] + nets["courier"], "courier": 0}
        transfers = []
        for account in _SETTLED_ACCOUNTS:
            if net := nets[account]:
                transfers += _create_transfers("settlement", "clearing", account, net)
        return transfers

    def release_hold(self) -> list[Transfer]:
        return self._move_hold(0)

    def refund(self, details: Details) -> list[Transfer]:
        amount = details.amount or 0
        self.refunded += amount
        return _create_transfers("refund", details.payer, "customer", amount) + self.adjust(details)

    def adjust(self, details: Details) -> list[Transfer]:
        transfers = []
        for charge in details.charges or ():
            amount = charge.amount or 0
            self.adjusted += amount * ((charge.payer == "customer") - (charge.payee == "customer"))
            transfers += _create_transfers("adjustment", charge.payer, charge.payee, amount)
        return transfers

    def _bill(self, prices: Prices) -> Prices:
        self._nets = prices.compute_nets()
        return prices

    def _move_hold(self, amount: int) -> list[Transfer]:
        increase, self.open_hold = amount - self.open_hold, amount
        return _create_transfers(
            "hold" if increase > 0 else "release", "customer", "hold", increase
        )


def list_party_transfers(action: str, account: str, amount: int) -> list[Transfer]:
    """Returns the transfers of a PAYOUT, a PAY-IN or a PAYOUT-FAILED."""
    if action == PAYOUT:
        return _create_transfers("payout", account, "payout", amount)
    kind = "pay_in" if action == PAY_IN else "payout_failure"
    return _create_transfers(kind, "payout", account, amount)


def _create_transfers(kind: str, source: str, target: str, amount: int) -> list[Transfer]:
    """Returns one transfer, which is reversed if `amount` is negative, or none if it is 0."""
    if amount > 0:
        return [(kind, source, target, amount)]
    return [(kind, target, source, -amount)] if amount else []


def _compute_amount(charge: Charge, goods: int) -> int:
    if charge.rate_bps is None:
        return charge.amount or 0
    amount, remainder = divmod(goods * charge.rate_bps, 10_000)
    return amount + (remainder >= 5_000)


def _sum_lines(lines: Iterable[Line]) -> int:
    return sum([line.quantity * line.unit_price for line in lines])


def _list_fulfilled_amounts(lines: Iterable[Line], details: Details) -> Iterator[int]:
    items = details.fulfilled or ()
    quantities_by_id = {item.line_id: item.quantity for item in items if item.line_id}
    quantities_by_sku = {item.sku: item.quantity for item in items if not item.line_id}
    sku_counts: defaultdict[str, int] = defaultdict(int)
    for line in lines:
        sku_counts[line.sku] += 1
        suffix = f"#{sku_counts[line.sku]}" if sku_counts[line.sku] > 1 else ""
        line_id = line.line_id or line.sku + suffix
        yield line.unit_price * (
            quantities_by_id.get(line_id, quantities_by_sku.get(line.sku)) or 0
        )
