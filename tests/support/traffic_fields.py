"""Builds each action's random fields for the traffic generator. A field set to None is omitted.

A builder of `ACTION_FIELD_BUILDERS` takes the model's order, or None if the order is unknown, and
returns fields that pass validation. `INVALID_FIELDS` has the overrides that do not.
"""

from tests.support.decisions import TERMS
from tests.support.food import ROOTS
from tests.support.model_money import (
    CLOSING_EDGES,
    compute_refundable_amount,
    compute_wallet_payment,
)
from tests.support.model_terms import (
    ACCOUNTS,
    AMENDED_FIELDS,
    PLAIN_FIELDS,
    bill_terms,
    compute_goods,
    compute_total,
    index_lines,
)

CURRENCIES = ("EUR", "JPY")
_REPEATED_SKU = "ramen"
_SKUS = (_REPEATED_SKU, "gyoza", "茶")
# There are few codes, so that an amendment often replaces or removes a charge.
_CODES = ("commission", "promo", "courier_pay", "credit")
_AMOUNTS = (0, 1, 299, 450)
_RATES_BPS = (0, 1, 1000, 2500, 3333, 5000, 10_000)


def omit_none(fields):
    return {name: value for name, value in fields.items() if value is not None}


def build_lines(random, profile):
    lines = [{"sku": sku} for sku in random.sample(_SKUS, random.randint(1, 3))]
    if random.random() < 0.3:
        lines += [
            {"sku": _REPEATED_SKU, "line_id": random.choice((None, f"line-{index}"))}
            | {"name": random.choice((None, "Ramen")), "options": random.choice((None, "辛い"))}
            for index in range(random.randint(1, 2))
        ]
        random.shuffle(lines)
    return [
        omit_none(line)
        | {"quantity": random.randint(1, 3), "unit_price": random.choice(profile.unit_prices)}
        for line in lines
    ]


def build_charges(random, amounts=_AMOUNTS, rate_probability=0.4):
    charges = []
    for code in random.sample(_CODES, random.choice((1, 1, 2, 3))):
        payer, payee = random.sample(ACCOUNTS, 2)
        is_rate = random.random() < rate_probability
        price = {"rate_bps": random.choice(_RATES_BPS)} if is_rate else {}
        price = price or {"amount": random.choice(amounts)}
        charges.append({"code": code, "payer": payer, "payee": payee, **price})
    return charges


def build_attributes(random, profile):
    """Returns few keys, which often overwrite the order's, or enough keys to reach the limit."""
    if profile.invalid_rate and random.random() < 0.1:
        return {f"key-{index}": "" for index in range(random.choice((48, 49, 50)))}
    names = random.sample(("table", "floor", "年齢"), random.randint(1, 2))
    return {name: random.choice(("2", "9", "", "辛い")) for name in names}


def build_order_terms(random, profile, order=None):
    terms = {
        "merchant_id": random.choice(profile.merchants),
        "currency": random.choice(CURRENCIES),
        "lines": build_lines(random, profile),
    }
    goods = compute_goods(terms)
    optional_fields = {
        **{name: TERMS[name] for name in ("delivery_fee", "tip", "service_fee", "customer_id")},
        "discount": random.choice((1, goods // 2, goods, goods + 299)) or None,
        "tax": 175,
        "charges": build_charges(random),
        "attributes": {"table": "7"},
        "payment_method": random.choice(("cash", None)),
        "historical": random.random() < 0.2 or None,
    }
    terms |= omit_none(
        {name: random.choice((value, None)) for name, value in optional_fields.items()}
    )
    # `build_decision` fills a root edge's omitted fields, so set each explicitly.
    is_valid = compute_total(bill_terms(terms)) >= 0
    return (
        dict.fromkeys(optional_fields) | terms if is_valid else build_order_terms(random, profile)
    )


def build_allocation_fields(random, profile, order):
    return {"courier_id": random.choice((*profile.couriers, *profile.unregistered_couriers))}


def build_amendment_fields(random, profile, order):
    total = order["total"] if order else 2000
    fields = {
        **{name: random.choice(_AMOUNTS) for name in PLAIN_FIELDS},
        "discount": _choose_near(
            random, total + (order["terms"].get("discount", 0) if order else 0)
        ),
        "lines": build_lines(random, profile),
        "charges": build_charges(random),
        "attributes": {random.choice(("table", "floor")): random.choice(("2", "9"))},
    }
    names = random.choices((*AMENDED_FIELDS, "lines", "charges"), k=random.randint(1, 3))
    return {name: fields[name] for name in names}


def build_closing_fields(random, profile, order):
    if random.random() < 0.5:
        return {}
    amounts = (*_AMOUNTS, _choose_near(random, order["open_hold"] if order else 0))
    fee = {
        "code": "fee",
        "payer": "customer",
        "payee": "merchant",
        "amount": random.choice(amounts),
    }
    other_charges = build_charges(random)
    return {"charges": random.choice(([fee], other_charges, [fee, *other_charges]))}


def build_partial_payment_fields(random, profile, order):
    names = [{"line_id" if sku == _REPEATED_SKU else "sku": sku} for sku in _SKUS]
    if order and random.random() < 0.8:
        lines = index_lines(order["terms"]).items()
        choices = [({"line_id": line_id}, {"sku": line["sku"]}) for line_id, line in lines]
        names = [random.choice(pair) for pair in choices]
    quantities = (0, 1, 1, 1, 2)
    fields = {
        "discount": random.choice(_AMOUNTS),
        "tax": random.choice(_AMOUNTS),
        "charges": build_charges(random),
    }
    return {name: value for name, value in fields.items() if random.random() < 0.3} | {
        "fulfilled": [
            name | {"quantity": random.choice(quantities)}
            for name in names
            if random.random() < 0.5
        ]
    }


def build_refund_fields(random, profile, order):
    amount = _choose_near(random, compute_refundable_amount(order) if order else 2000)
    return {
        "amount": max(1, amount),
        "payer": random.choice((None, "merchant", "courier")),
        "charges": random.choice((None, _build_adjustments(random, order))),
    }


def build_adjustment_fields(random, profile, order):
    return {
        "charges": _build_adjustments(random, order),
        "courier_id": random.choice((None, random.choice(profile.couriers))),
        "external": random.choice((None, True)),
        "payment_ref": random.choice((None, "dispute-1")),
    }


def build_party_fields(random, action, party_key, balance):
    """Returns the fields of a PAYOUT or PAY-IN. `party_key` is (account, party, currency)."""
    account, party, currency = party_key
    fields = {f"{account}_id": party, "currency": currency}
    fields["amount"] = max(1, _choose_near(random, balance))
    if action == "PAYOUT" and random.random() < 0.25:
        fields |= {"historical": True, "external": random.choice((None, True))}
        fields["amount"] *= random.choice((0, 1, 1))
    return fields


def _build_adjustments(random, order):
    charges = build_charges(random, rate_probability=0)
    if order and (wallet_payment := compute_wallet_payment(order)) and random.random() < 0.7:
        amount = _choose_near(random, wallet_payment)
        charges.append({"code": "return", "payer": "platform", "payee": "wallet", "amount": amount})
    return charges


def _choose_near(random, bound):
    """Returns a valid amount below, at or just above `bound`."""
    return min(max(0, random.choice((1, bound // 2, bound, bound + 1))), 10**14)


ACTION_FIELD_BUILDERS = {
    **dict.fromkeys(ROOTS, build_order_terms),
    **dict.fromkeys(CLOSING_EDGES, build_closing_fields),
    "ALLOCATE": build_allocation_fields,
    "AMEND": build_amendment_fields,
    "ADJUST": build_adjustment_fields,
    "F-PAY-PARTIAL": build_partial_payment_fields,
    "REFUND": build_refund_fields,
}

_FEE = {"code": "fee", "payer": "customer", "payee": "platform"}
_INVALID_CHARGES = tuple(
    {"charges": charges}
    for charges in (
        [_FEE],
        [_FEE | {"amount": 1, "rate_bps": 1}],
        [_FEE | {"amount": -1}],
        [_FEE | {"rate_bps": 10_001}],
        [_FEE | {"amount": 1, "code": "tip"}],
        [_FEE | {"amount": 1, "code": "Late fee"}],
        [_FEE | {"amount": 1, "payee": "customer"}],
        [_FEE | {"amount": 1, "payee": "clearing"}],
        [_FEE | {"amount": 1}] * 2,
    )
)
_RATE_CHARGE = {"charges": [_FEE | {"rate_bps": 100}]}
INVALID_FIELDS = {
    **dict.fromkeys(CLOSING_EDGES, _INVALID_CHARGES),
    **dict.fromkeys(
        ROOTS,
        (
            {"discount": 10**15},
            {"expected_version": 1},
            {"payment_method": "iou"},
            *_INVALID_CHARGES,
        ),
    ),
    "ALLOCATE": ({"courier_id": None}, {"actor": "courier"}),
    "F-READY": ({"wait_seconds": 86_401}, {"actor": "merchant", "merchant_id": None}),
    "AMEND": (dict.fromkeys(AMENDED_FIELDS), *_INVALID_CHARGES),
    "ADJUST": ({"charges": None}, _RATE_CHARGE, *_INVALID_CHARGES),
    "REFUND": ({"amount": 0}, _RATE_CHARGE),
    **dict.fromkeys(
        ("PAYOUT", "PAY-IN"),
        (
            {"merchant_id": "m1", "courier_id": "c1"},
            {"merchant_id": None, "courier_id": None},
            {"amount": 0, "historical": None},
        ),
    ),
    "PAYOUT-FAILED": ({"payout_id": None},),
}
