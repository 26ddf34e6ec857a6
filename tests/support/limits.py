"""Builds decisions with the last valid and the first invalid value of each limit."""

from tests.support.decisions import build_decision, set_courier

MAX_INTEGER_VALUE = 10**15
KIB_256 = 256 * 1024
NO_FEES = {"delivery_fee": 0, "tip": 0, "service_fee": 0, "discount": 0}


def build_field_factory(action, field):
    return lambda value: build_decision(action) | {field: value}


def build_line_factory(field):
    line = {"sku": "a", "quantity": 1, "unit_price": 1}
    return lambda value: build_decision("F-SUBMIT", **NO_FEES, lines=[line | {field: value}])


def build_decision_with_lines(count):
    lines = [{"sku": index, "quantity": 1, "unit_price": 500} for index in range(count)]
    return build_decision("F-SUBMIT", lines=lines)


def build_decision_with_fulfilled(count, quantity=0):
    items = [{"sku": index, "quantity": quantity} for index in range(count)]
    return build_decision("F-PAY-PARTIAL", fulfilled=items)


def build_decision_of_size(size, encode, **fields):
    def create_padded_decision(length):
        return build_decision("F-READY", operation_id="k", metadata={"pad": "x" * length}, **fields)

    return create_padded_decision(size - (len(encode(create_padded_decision(100_000))) - 100_000))


def build_charge_factory(field):
    charge = {"code": "fee", "payer": "merchant", "payee": "platform"}
    price = {} if field == "rate_bps" else {"amount": 1}
    return lambda value: build_decision("F-SUBMIT", charges=[charge | price | {field: value}])


def build_decision_with_charges(count):
    charge = {"payer": "merchant", "payee": "platform", "amount": 1}
    charges = [charge | {"code": f"fee_{index}"} for index in range(count)]
    return build_decision("F-SUBMIT", charges=charges)


def build_decision_with_attributes(count):
    return build_decision("F-SUBMIT", attributes=dict.fromkeys(map(str, range(count)), "a"))


def build_party_factory(action, field, **fields):
    party = {"merchant_id": "m", "currency": "EUR", "amount": 1} if field == "amount" else {}
    return lambda value: build_decision(action, None, **party | fields | {field: value})


IDS = {
    **{
        field: build_field_factory("F-SUBMIT", field)
        for field in (
            *("tenant", "lane", "operation_id", "order_id", "merchant_id"),
            *("customer_id", "payment_ref", "promotion"),
        )
    },
    "action": build_field_factory("F-READY", "action"),
    "courier_id": build_field_factory("ALLOCATE", "courier_id"),
    "lines[0].sku": build_line_factory("sku"),
    "lines[0].line_id": build_line_factory("line_id"),
    "lines[0].name": build_line_factory("name"),
    "attributes key": lambda key: build_decision("F-SUBMIT", attributes={key: "a"}),
    "attributes['a']": lambda text: build_decision("F-SUBMIT", attributes={"a": text}),
    "payout_id": build_party_factory("PAYOUT-FAILED", "payout_id"),
    "fulfilled[0].line_id": lambda line_id: build_decision(
        "F-PAY-PARTIAL", fulfilled=[{"line_id": line_id, "quantity": 1}]
    ),
    "fulfilled[0].sku": lambda sku: build_decision(
        "F-PAY-PARTIAL", fulfilled=[{"sku": sku, "quantity": 1}]
    ),
}
# Each entry is (field named in the error, decision factory, last valid value, first invalid value).
LIMITS = [
    *((field, build_input, "🍜" * 200, "x" * 201) for field, build_input in IDS.items()),
    *((field, build_input, "a\1b", "a\0b") for field, build_input in IDS.items()),
    ("metadata", build_field_factory("F-READY", "metadata"), {"a": "\1"}, {"a": "\0"}),
    ("metadata", build_field_factory("F-READY", "metadata"), {"\1": "a"}, {"\0": "a"}),
    ("lines", build_decision_with_lines, 500, 501),
    ("lines", build_decision_with_lines, 1, 0),
    ("fulfilled", build_decision_with_fulfilled, 500, 501),
    ("fulfilled[0].quantity", lambda quantity: build_decision_with_fulfilled(1, quantity), 0, -1),
    ("lines[0].quantity", build_line_factory("quantity"), 1, 0),
    ("lines[0].quantity", build_line_factory("quantity"), MAX_INTEGER_VALUE, MAX_INTEGER_VALUE + 1),
    ("lines[0].unit_price", build_line_factory("unit_price"), 0, -1),
    (
        "lines[0].unit_price",
        build_line_factory("unit_price"),
        MAX_INTEGER_VALUE,
        MAX_INTEGER_VALUE + 1,
    ),
    (
        "lines and fees",
        build_field_factory("F-SUBMIT", "tip"),
        MAX_INTEGER_VALUE - 3299,
        MAX_INTEGER_VALUE - 3298,
    ),
    *((fee, build_field_factory("F-SUBMIT", fee), 0, -1) for fee in NO_FEES),
    ("total", build_field_factory("F-SUBMIT", "discount"), 3549, 3550),
    ("tax", build_field_factory("F-SUBMIT", "tax"), 0, -1),
    ("tax", build_field_factory("AMEND", "tax"), MAX_INTEGER_VALUE, MAX_INTEGER_VALUE + 1),
    ("payment_method", build_field_factory("F-SUBMIT", "payment_method"), "cash", "cheque"),
    ("lines[0].options", build_line_factory("options"), "🍜" * 1000, "x" * 1001),
    ("lines[0].options", build_line_factory("options"), "a\1b", "a\0b"),
    ("attributes", build_decision_with_attributes, 50, 51),
    ("merchant_id", build_field_factory("F-READY", "merchant_id"), "m", ""),
    ("customer_id", build_field_factory("F-READY", "customer_id"), "u", ""),
    (
        "actor",
        lambda actor: build_decision("F-READY", actor=actor, merchant_id="m"),
        "merchant",
        "service",
    ),
    ("charges", build_decision_with_charges, 50, 51),
    ("charges[0].code", build_charge_factory("code"), "x" * 60, "x" * 61),
    ("charges[0].code", build_charge_factory("code"), "fee_2", "fee-2"),
    ("charges[0].code", build_charge_factory("code"), "late_tip", "tip"),
    ("charges[0].payer", build_charge_factory("payer"), "wallet", "clearing"),
    ("charges[0].payee", build_charge_factory("payee"), "tax", "merchant"),
    ("charges[0].amount", build_charge_factory("amount"), 0, -1),
    ("charges[0].amount", build_charge_factory("amount"), MAX_INTEGER_VALUE, MAX_INTEGER_VALUE + 1),
    ("charges[0].rate_bps", build_charge_factory("rate_bps"), 0, -1),
    ("charges[0].rate_bps", build_charge_factory("rate_bps"), 10_000, 10_001),
    ("amount", build_party_factory("PAY-IN", "amount"), 1, 0),
    ("amount", build_party_factory("PAYOUT", "amount"), 1, 0),
    ("amount", build_party_factory("PAYOUT", "amount", historical=True), 0, -1),
    ("amount", build_field_factory("REFUND", "amount"), 1, 0),
    ("amount", build_field_factory("REFUND", "amount"), MAX_INTEGER_VALUE, MAX_INTEGER_VALUE + 1),
    ("capacity", set_courier, 0, -1),
    ("capacity", set_courier, MAX_INTEGER_VALUE, MAX_INTEGER_VALUE + 1),
    (
        "fulfilled[0].quantity",
        lambda quantity: build_decision_with_fulfilled(1, quantity),
        MAX_INTEGER_VALUE,
        MAX_INTEGER_VALUE + 1,
    ),
    ("currency", build_field_factory("F-SUBMIT", "currency"), "EUR", "EU"),
    ("currency", build_field_factory("F-SUBMIT", "currency"), "EUR", "EURO"),
    (
        "expected_version",
        build_field_factory("F-READY", "expected_version"),
        MAX_INTEGER_VALUE,
        MAX_INTEGER_VALUE + 1,
    ),
    ("expected_version", build_field_factory("F-READY", "expected_version"), 0, -1),
    ("wait_seconds", build_field_factory("F-READY", "wait_seconds"), 0, -1),
    ("wait_seconds", build_field_factory("F-READY", "wait_seconds"), 86_400, 86_401),
    *(
        (field, build_field_factory("F-SCH-CREATE", field), valid_value, invalid_value)
        for field in ("at", "expires_at", "deadline", "activate_at", "ready_at")
        for valid_value, invalid_value in (
            ("9999-12-31T23:59:59.999999Z", "9999-12-31T23:59:00-00:01"),
            ("0001-01-01T00:00:00.000001Z", "0001-01-01T00:00:59.999999+00:01"),
        )
    ),
]
