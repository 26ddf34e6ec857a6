"""An error in a decision file reports the line number, the field and a hint."""

import json

import pytest

from tests.support.decisions import build_decision, set_courier, set_merchant
from tests.support.files import collect_file_errors

VALID_LINE = json.dumps(build_decision("F-READY", operation_id="k"))
LINE = {"sku": "a", "quantity": 1, "unit_price": 500}
CHARGE = {"code": "fee", "payer": "merchant", "payee": "platform", "amount": 30}
PAYOUT = build_decision("PAYOUT", None, merchant_id="m", currency="EUR", amount=100)


def build_submit(**fields):
    return build_decision("F-SUBMIT", **fields)


INVALID_DECISIONS = [
    (build_submit(tipp=1), '"tipp"', "did you mean tip?"),
    (build_submit(weather="rain"), '"weather"', "move it into metadata"),
    (build_submit(weather=None), '"weather"', "remove it"),
    (build_submit(lines=[LINE | {"skuu": 1}]), '"lines[0].skuu"', "did you mean sku?"),
    *((build_submit(tip=money), "tip", "1250 for 12.50") for money in (12.50, 12.0, "12.50", True)),
    (build_submit(lines=[LINE | {"unit_price": 12.50}]), "lines[0].unit_price", "minor units"),
    (build_decision("REFUND", amount=0.5), "amount", "minor units"),
    (build_submit(tip=-1), "tip", "must be 0 to"),
    (build_submit(lines=[LINE | {"quantity": 1.5}]), "lines[0].quantity", "whole number"),
    *(
        (build_decision("F-SCH-CREATE", **{field: "2027-01-04T12:00:05"}), field, "add Z")
        for field in ("at", "expires_at", "deadline", "activate_at")
    ),
    (build_submit(at="2027-01-04"), "at", "add Z"),
    *(
        (build_submit(at=time), "at", "ISO 8601")
        for time in ("noon", 1799064000, "2027-02-30T12:00Z")
    ),
    *((build_submit(order_id=name), "order_id", "as text") for name in (1.5, True, ["o"])),
    (build_submit(order_id=""), "order_id", "set a value"),
    (build_submit(order_id="\ud800"), "order_id", "save the input as UTF-8"),
    (build_submit(historical="yes"), "historical", "true or false"),
    (build_submit(metadata=["a"]), "metadata", "object of text"),
    (build_submit(metadata={"a": {}}), 'metadata["a"]', "as text"),
    (build_submit(currency="euro"), "currency", "such as EUR"),
    (build_decision("F-REDDY"), "action", "did you mean F-READY?"),
    (build_decision("L-WASH"), "action", "init --lifecycle"),
    (build_submit(tip=1250.0), "tip", "decimal point could be in major units"),
    (build_submit(lines=[LINE | {"quantity": 1.5}]), "lines[0].quantity", "sold by weight"),
    (build_submit(lines=[LINE | {"quantity": "0.25"}]), "lines[0].quantity", "sold by weight"),
    (build_submit(lifecycle="parcel"), "lifecycle", "is in food"),
    (build_submit(lines=LINE), "lines", "write a list"),
    (build_submit(lines=["a"]), "lines[0]", "write an object"),
    (build_submit(lines=[]), "lines", "at least one"),
    (build_submit(lines=[LINE, LINE | {"line_id": "a"}]), "lines", "duplicate line_id 'a'"),
    (build_submit(lines=[LINE | {"options": ["spicy"]}]), "lines[0].options", "as text"),
    (build_submit(discount=9000), "total", "reduce the discount"),
    (build_submit(payment_method="paypal"), "payment_method", "card or cash"),
    (build_submit(zeroed_fields=["tax"]), "zeroed_fields", "invalid for action F-SUBMIT"),
    (build_submit(charges=CHARGE), "charges", "write a list"),
    (build_submit(charges=[CHARGE, CHARGE]), "charges", "duplicate code 'fee'"),
    (build_submit(charges=[CHARGE | {"rate": 25}]), '"charges[0].rate"', "remove it"),
    *(
        (build_submit(charges=[CHARGE | change]), f"charges[0].{field}", hint)
        for change, field, hint in (
            ({"code": "Fee"}, "code", "a-z, 0-9 and _"),
            ({"code": "goods"}, "code", "use another code"),
            ({"payer": None}, "payer", "the field is required"),
            ({"payee": "driver"}, "payee", "customer, merchant, courier, platform, tax, wallet"),
            ({"payee": "merchant"}, "payee", "use two accounts"),
            ({"amount": None}, "amount", "missing; set exactly one of amount and rate_bps"),
            ({"rate_bps": 2500}, "amount", "beside rate_bps; set exactly one"),
            ({"amount": 2.99}, "amount", "minor units"),
            *(
                ({"amount": None, "rate_bps": rate}, "rate_bps", "2500 for 25%")
                for rate in (0.25, "25%", "0.25")
            ),
        )
    ),
    *(
        (
            build_decision(action, charges=[CHARGE | {"amount": None, "rate_bps": 1}]),
            "charges[0].rate_bps",
            "set amount instead",
        )
        for action in ("ADJUST", "REFUND")
    ),
    (build_decision("F-READY", charges=[CHARGE]), "charges", "invalid for action F-READY"),
    (build_decision("F-PAY-PARTIAL", fulfilled=[{"quantity": 1}]), "fulfilled[0].sku", "line_id"),
    (build_decision("AMEND"), "action", "changes nothing; set any of lines"),
    (build_decision("AMEND", lines=[], tip=5), "lines", "at least one"),
    (build_decision("AMEND", tip=5, zeroed_fields=["tip"]), "zeroed_fields", "that are 0"),
    (build_decision("AMEND", zeroed_fields=["lines"]), "zeroed_fields", "only amount fields"),
    (build_decision("AMEND", tip=5, payment_method="cash"), "payment_method", "remove it"),
    (build_decision("ADJUST", charges=[]), "charges", "ADJUST requires the field"),
    (PAYOUT | {"courier_id": "c"}, "action", "exactly one of merchant_id and courier_id"),
    (PAYOUT | {"merchant_id": None}, "action", "exactly one of merchant_id and courier_id"),
    (PAYOUT | {"order_id": "o"}, "order_id", "invalid for action PAYOUT"),
    (PAYOUT | {"action": "PAY-IN", "historical": True}, "historical", "invalid for action PAY-IN"),
    (build_decision("PAYOUT-FAILED", None), "payout_id", "PAYOUT-FAILED requires the field"),
    (
        build_submit(lines=[LINE, {"sku": "b", "quantity": 1}]),
        "lines[1].unit_price",
        "the field is required",
    ),
    (build_decision("REFUND", payer="customer"), "payer", "platform, merchant or courier"),
    *(
        (build_submit() | {field: None}, field, "the field is required")
        for field in ("operation_id", "lane", "action")
    ),
    *(
        (valid_decision | {field: None}, field, f"{valid_decision['action']} requires the field")
        for valid_decision, fields in (
            (build_submit(), ("order_id", "merchant_id", "currency", "lines")),
            (build_decision("F-SCH-CREATE"), ("activate_at",)),
            (build_decision("F-READY"), ("order_id",)),
            (build_decision("ALLOCATE"), ("order_id", "courier_id")),
            (build_decision("F-PAY-PARTIAL"), ("fulfilled",)),
            (build_decision("REFUND"), ("order_id", "amount")),
            (set_merchant(1), ("merchant_id", "capacity")),
            (set_courier(), ("courier_id", "capacity")),
        )
        for field in fields
    ),
    *(
        (
            valid_decision | {field: 1},
            field,
            f"is invalid for action {valid_decision['action']}; remove it",
        )
        for valid_decision, fields in (
            (build_submit(), ("expected_version", "wait_seconds", "courier_id", "amount")),
            (build_decision("F-READY"), ("tip", "payment_ref", "capacity")),
            (build_decision("REFUND"), ("courier_id",)),
            (set_courier(), ("order_id", "merchant_id", "expected_version", "wait_seconds")),
        )
        for field in fields
    ),
]


@pytest.mark.parametrize(
    ("invalid_fields", "field", "hint"),
    INVALID_DECISIONS,
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_an_invalid_field_is_reported_with_its_line_and_a_hint(invalid_fields, field, hint):
    invalid_line = json.dumps(invalid_fields)

    for content in (
        f"{VALID_LINE}\r\n\r\n{invalid_line}\n{VALID_LINE}",
        f"[\n{VALID_LINE},\n{invalid_line},\n{VALID_LINE}]",
    ):
        [error] = collect_file_errors(content)

        assert error.startswith(f"line 3: {field} ")
        assert hint in error


MALFORMED_FILES = {
    "cut short": (f"{VALID_LINE}\n{VALID_LINE[:-1]}\n", 2, "write each on one line"),
    "indented": (json.dumps(json.loads(VALID_LINE), indent=2), 1, "write each on one line"),
    "commas": (f"{VALID_LINE},\n{VALID_LINE}", 1, "no commas between"),
    "single quotes": (f"{VALID_LINE}\n{{'lane': 1}}", 2, "double quotes"),
    "no object": (f"{VALID_LINE}\n12", 2, "write an object"),
    "field twice": (
        f'{VALID_LINE}\n{VALID_LINE[:-1]}, "lane": "x"}}',
        2,
        '"lane" appears twice; remove one',
    ),
    "array unclosed": (f"[{VALID_LINE},\n{VALID_LINE}", 2, "no closing ]"),
    "array lacks comma": (f"[{VALID_LINE}\n{VALID_LINE}]", 2, "comma is missing"),
    "array broken inside": (f'[{VALID_LINE},\n{{\n"lane": ?}}]', 3, "invalid JSON"),
    "two arrays": (f"[{VALID_LINE}]\n[{VALID_LINE}]", 2, "a file has one array"),
    "Latin-1": (
        f"{VALID_LINE}\n{VALID_LINE.replace('mitte', 'köln')}".encode("latin-1"),
        2,
        "as UTF-8",
    ),
    "UTF-16": (VALID_LINE.encode("utf-16"), 1, "as UTF-8"),
    "UTF-16 with no BOM": (VALID_LINE.encode("utf-16-le"), 1, "as UTF-8"),
    "deep": (f'{VALID_LINE}\n{{"lane": {"[" * 100_000}', 2, "nested too deeply"),
    "long number": (f'{VALID_LINE}\n{{"tip": {"9" * 5000}}}', 2, "is too long"),
    "broken embedded JSON": (
        f"{VALID_LINE}\n{json.dumps(VALID_LINE[:-1])}",
        2,
        "embedded decision",
    ),
    "endless line": (f"{VALID_LINE}\n" + "x" * 3_000_000, 2, "256 KiB"),
}


@pytest.mark.parametrize("case", MALFORMED_FILES)
def test_malformed_text_is_reported_with_its_line_and_a_hint(case):
    content, line, hint = MALFORMED_FILES[case]

    [error] = collect_file_errors(content)

    assert error.startswith(f"line {line}: ")
    assert hint in error


def test_one_pass_reports_a_bounded_number_of_errors():
    errors = collect_file_errors(f"{VALID_LINE}\n{json.dumps(build_submit(tip=1.5))}\n" * 100)

    assert [error.partition(":")[0] for error in errors] == [
        f"line {line_number}" for line_number in range(2, 42, 2)
    ]
