"""The reference model's price arithmetic, which imports no product code.

Terms are JSON objects with a root edge's fields. A bill is a list of `BilledCharge`.
"""

from collections import Counter, namedtuple
from fractions import Fraction
from math import floor

SETTLED_ACCOUNTS = ("merchant", "courier", "platform", "tax", "wallet")
ACCOUNTS = ("customer", *SETTLED_ACCOUNTS)
PLAIN_FIELDS = {
    "delivery_fee": ("customer", "courier"),
    "tip": ("customer", "courier"),
    "service_fee": ("customer", "platform"),
    "tax": ("customer", "tax"),
    "discount": ("platform", "customer"),
}
AMENDED_FIELDS = ("lines", *PLAIN_FIELDS, "charges", "attributes")

BilledCharge = namedtuple("BilledCharge", "code payer payee amount")


def index_lines(terms):
    """Returns the lines of `terms`, keyed by line id."""
    lines_by_id, sku_counts = {}, Counter()
    for line in terms["lines"]:
        sku = line["sku"]
        sku_counts[sku] += 1
        default_id = f"{sku}#{sku_counts[sku]}" if sku_counts[sku] > 1 else sku
        lines_by_id[line.get("line_id", default_id)] = line
    return lines_by_id


def compute_goods(terms):
    return sum(line["quantity"] * line["unit_price"] for line in terms["lines"])


def bill_charges(charges, goods=None):
    """Returns the bill for `charges` alone. A rate applies to `goods` and rounds half up."""
    return [
        BilledCharge(
            charge["code"],
            charge["payer"],
            charge["payee"],
            charge["amount"]
            if "amount" in charge
            else floor(Fraction(charge["rate_bps"], 10_000) * goods + Fraction(1, 2)),
        )
        for charge in charges
    ]


def bill_terms(terms):
    """Returns the bill for the goods, the nonzero plain fields and the charges of `terms`."""
    goods = compute_goods(terms)
    plain_charges = [
        BilledCharge("goods", "customer", "merchant", goods),
        *(BilledCharge(code, *PLAIN_FIELDS[code], terms.get(code, 0)) for code in PLAIN_FIELDS),
    ]
    custom_charges = bill_charges(terms.get("charges", ()), goods)
    return [charge for charge in plain_charges if charge.amount] + custom_charges


def compute_net(bill, account):
    received_amount = sum(charge.amount for charge in bill if charge.payee == account)
    return received_amount - sum(charge.amount for charge in bill if charge.payer == account)


def compute_total(bill):
    return -compute_net(bill, "customer")


def amend_terms(terms, decision):
    """Returns `terms` with the lines, plain fields and charges of `decision`."""
    replaced_fields = {
        name: decision[name] for name in ("lines", *PLAIN_FIELDS) if name in decision
    }
    new_charges = decision.get("charges", [])
    charges = {charge["code"]: charge for charge in [*terms.get("charges", []), *new_charges]}
    removed_codes = {charge["code"] for charge in new_charges if charge.get("amount") == 0}
    return {
        **terms,
        **replaced_fields,
        "charges": [charge for code, charge in charges.items() if code not in removed_codes],
    }


def resolve_fulfilled(terms, fulfilled):
    """Returns the quantities by line id, or None if a sku is ambiguous or a line is named twice.

    An entry that matches no line is keyed by its index, which equals no line id.
    """
    lines_by_id, quantities = index_lines(terms), Counter()
    for index, item in enumerate(fulfilled):
        line_ids = [
            line_id
            for line_id, line in lines_by_id.items()
            if (item["line_id"] == line_id if "line_id" in item else item["sku"] == line["sku"])
        ] or [index]
        if len(line_ids) > 1 or line_ids[0] in quantities:
            return None
        quantities[line_ids[0]] = item["quantity"]
    return quantities


def reduce_to_fulfilled(terms, decision):
    """Returns the terms that the partial capture `decision` bills."""
    quantities = resolve_fulfilled(terms, decision["fulfilled"])
    lines = [line | {"quantity": quantities[key]} for key, line in index_lines(terms).items()]
    discount, reduced_terms = terms.get("discount", 0), terms | {"lines": lines}
    excess_discount = max(0, discount - compute_goods(terms))
    reduced_terms["discount"] = min(discount, compute_goods(reduced_terms) + excess_discount)
    return amend_terms(reduced_terms, decision)
