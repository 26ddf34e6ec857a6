"""An order's lines and charges, and the arithmetic that gives each account's net from them."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .decision import Charge, Details, Line

CUSTOMER = "customer"
MERCHANT = "merchant"
COURIER = "courier"
PLATFORM = "platform"
TAX = "tax"
WALLET = "wallet"
SETTLED_ACCOUNTS = (MERCHANT, COURIER, PLATFORM, TAX, WALLET)
"""The accounts that a settlement pays, in the order of its ledger entries."""
CHARGE_ACCOUNTS = (CUSTOMER, *SETTLED_ACCOUNTS)

SHORTHAND_CHARGES = frozendict(
    goods=(CUSTOMER, MERCHANT),
    delivery_fee=(CUSTOMER, COURIER),
    tip=(CUSTOMER, COURIER),
    service_fee=(CUSTOMER, PLATFORM),
    tax=(CUSTOMER, TAX),
    discount=(PLATFORM, CUSTOMER),
)
"""Maps each plain field, whose name is its charge's code, to its payer and payee."""
AMOUNT_FIELDS = tuple(code for code in SHORTHAND_CHARGES if code != "goods")
FULL_RATE_BPS = 10_000

_ZERO_NETS = dict.fromkeys(CHARGE_ACCOUNTS, 0)
_SHORTHAND_ITEMS = tuple((code, *accounts) for code, accounts in SHORTHAND_CHARGES.items())


class Terms(Struct, omit_defaults=True, gc=False):
    """The prices of an order. The JSON of a root edge's `Details` also decodes to this type."""

    goods: int = 0
    """The sum of `lines`. The terms of a partial capture have the fulfilled sum, and no lines."""
    delivery_fee: int = 0
    tip: int = 0
    service_fee: int = 0
    tax: int = 0
    discount: int = 0
    lines: list[Line] | None = None
    charges: list[Charge] | None = None

    def __post_init__(self) -> None:
        if self.lines:
            goods = 0
            for line in self.lines:
                goods += line.quantity * line.unit_price
            self.goods = goods

    def compute_nets(self) -> dict[str, int]:
        """Returns what each of `CHARGE_ACCOUNTS` receives, less what it pays."""
        nets = _ZERO_NETS.copy()
        for code, payer, payee in _SHORTHAND_ITEMS:
            if amount := getattr(self, code):
                nets[payer] -= amount
                nets[payee] += amount
        for charge in self.charges or ():
            amount = compute_charge_amount(charge, self.goods)
            nets[charge.payer] -= amount
            nets[charge.payee] += amount
        return nets

    def compute_total(self) -> int:
        return -self.compute_nets()[CUSTOMER]

    def list_charges(self) -> list[Charge]:
        """Returns the nonzero plain fields and then `charges`, each with its amount."""
        shorthand_charges = [
            Charge(code, payer, payee, amount)
            for code, payer, payee in _SHORTHAND_ITEMS
            if (amount := getattr(self, code))
        ]
        return shorthand_charges + resolve_charges(self.charges or (), self.goods)


decode_terms = msgspec.json.Decoder(Terms).decode
decode_charges = msgspec.json.Decoder(list[Charge]).decode


def extract_terms(details: Details) -> Terms:
    return Terms(
        0,
        details.delivery_fee,
        details.tip,
        details.service_fee,
        details.tax,
        details.discount,
        details.lines,
        details.charges,
    )


def amend_terms(terms: Terms, details: Details) -> Terms:
    """Returns `terms` with the lines, amounts and charges that `details` gives."""
    amounts = dict.fromkeys(details.zeroed_fields or (), 0)
    amounts |= {field: amount for field in AMOUNT_FIELDS if (amount := getattr(details, field))}
    charges = {charge.code: charge for charge in terms.charges or ()}
    for charge in details.charges or ():
        if charge.amount == 0:
            charges.pop(charge.code, None)
        else:
            charges[charge.code] = charge
    return replace(
        terms,
        **amounts,
        lines=details.lines or terms.lines,
        charges=list(charges.values()) or None,
    )


def merge_attributes(attributes: dict[str, str] | None, details: Details) -> dict[str, str]:
    return (attributes or {}) | (details.attributes or {})


def compute_charge_amount(charge: Charge, goods: int) -> int:
    """Returns the charge's amount, or its rate of `goods`, rounded half up."""
    if charge.rate_bps is None:
        return charge.amount or 0
    return (goods * charge.rate_bps + FULL_RATE_BPS // 2) // FULL_RATE_BPS


def resolve_charges(charges: Iterable[Charge], goods: int) -> list[Charge]:
    """Returns `charges` with an amount beside each rate."""
    return [
        charge
        if charge.rate_bps is None
        else replace(charge, amount=compute_charge_amount(charge, goods))
        for charge in charges
    ]


def get_line_ids(lines: Sequence[Line]) -> list[str]:
    """Returns each line's id, which defaults to its sku, and for repeats to `sku#2`, `sku#3`."""
    counts: dict[str, int] = {}
    line_ids = []
    for line in lines:
        count = counts[line.sku] = counts.get(line.sku, 0) + 1
        line_ids.append(line.line_id or (line.sku if count == 1 else f"{line.sku}#{count}"))
    return line_ids
