"""Reference parser for the documented formats. Uses `json` and Apache `avro`, no product code."""

import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from io import BytesIO

from avro.io import BinaryDecoder, DatumReader

MAX_INTEGER = 10**15
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MIN_TIME_MICROS, MAX_TIME_MICROS = -62_135_596_800 * 10**6, 253_402_300_800 * 10**6 - 1
TIMES = ("at", "expires_at", "deadline", "activate_at", "ready_at")
FEES = ("delivery_fee", "tip", "service_fee", "tax", "discount")
ACCOUNTS = "customer|merchant|courier|platform|tax|wallet"
DEFAULTS = {
    "tenant": "default",
    "lifecycle": "food",
    "payer": "platform",
    "metadata": {},
    "historical": False,
    "external": False,
    "payment_method": "card",
    **dict.fromkeys(FEES, 0),
}
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT[01]\d:\d\d:[0-5]\d(\.\d{1,6})?(Z|[+-]\d\d:[0-5]\d)", re.A)


class UnreadableError(Exception):
    """The input is not valid JSON or Avro."""


class InvalidError(Exception):
    """The input violates a rule of docs/reference/decisions.md."""


class UndecidableError(Exception):
    """The input has a timestamp format for which `datetime` is not a reliable reference."""


def require_valid(condition):
    if not condition:
        raise InvalidError


def _reject_duplicate_keys(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a JSON object has a duplicate key")
    return dict(pairs)


def parse_json(text):
    try:
        return json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except ValueError, RecursionError:
        raise UnreadableError from None


def unwrap_envelopes(value):
    """Returns the payload of `value`, removing the envelopes that docs/reference/wire.md lists."""
    if isinstance(value, str) and value.lstrip().startswith(("{", '"')):
        return unwrap_envelopes(parse_json(value))
    if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
        return unwrap_envelopes(value["payload"])
    if isinstance(value, dict) and "specversion" in value and "operation_id" not in value:
        return unwrap_envelopes(value.get("data"))
    return value


class _Decoder(BinaryDecoder):
    """Apache's decoder, plus three rules of the Avro specification that it does not check."""

    skip_long = BinaryDecoder.read_long

    def read_boolean(self):
        return {b"\0": False, b"\1": True}[self.read(1)]

    def read_int(self):
        number = self.read_long()
        require_valid(-(2**31) <= number < 2**31)
        return number


def parse_avro(schema, body):
    stream = BytesIO(body)
    try:
        record = DatumReader(schema).read(_Decoder(stream))
    except Exception:
        raise UnreadableError from None
    if stream.read():
        raise UnreadableError
    return record


def _read_text(value):
    require_valid(type(value) in (str, int) and not re.search("[\0\ud800-\udfff]", str(value)))
    return str(value)


def _build_id_reader(normalize=str, minimum=1, pattern="(?s).*", maximum=200):
    def read(value):
        text = normalize(_read_text(value))
        require_valid(minimum <= len(text) <= maximum and re.fullmatch(pattern, text))
        return text

    return read


def _build_number_reader(minimum=0, maximum=MAX_INTEGER, is_money=False):
    def read(value):
        pattern = r"-?(0|[1-9][0-9]*)" + ("" if is_money else r"(\.0+)?")
        if isinstance(value, str) and re.fullmatch(pattern, value):
            value = int(value.partition(".")[0])
        if type(value) is float and not is_money and value.is_integer():
            value = int(value)
        require_valid(type(value) is int and minimum <= value <= maximum)
        return value

    return read


class Micros(int):
    """A number that its schema declares to be a time."""


def _read_time(value):
    if isinstance(value, str):
        require_valid(re.match(r"\d{4}", value))
        value = re.sub(r"\[[A-Za-z/_]+\]\Z", "", value)
        if not _RFC_3339.fullmatch(value):
            raise UndecidableError
        if re.match(r"(0001|1970)-01-01T00:00:00(\.0+)?[Z+-]", value):
            return None
        try:
            value = Micros((datetime.fromisoformat(value) - EPOCH) // timedelta(microseconds=1))
        except ValueError:
            raise InvalidError from None
    require_valid(type(value) is Micros and MIN_TIME_MICROS <= value <= MAX_TIME_MICROS)
    return None if value in (MIN_TIME_MICROS, 0) else value


def _read_metadata(value):
    require_valid(type(value) is dict)
    return {_read_text(name): _read_text(text) for name, text in value.items() if text is not None}


def _read_object(value, readers, required_names):
    require_valid(type(value) is dict and value.keys() <= readers.keys())
    fields = {
        name: readers[name](field_value)
        for name, field_value in value.items()
        if field_value is not None
    }
    fields = {name: field_value for name, field_value in fields.items() if field_value is not None}
    require_valid(fields.keys() >= set(required_names))
    return fields


def _allow_empty(read):
    return lambda value: None if value == "" else read(value)


def _read_items(value, readers, required_names, maximum=500):
    require_valid(type(value) is list and len(value) <= maximum)
    return [_read_object(element, readers, required_names) for element in value]


def _require_unique(values):
    require_valid(len(set(values)) == len(values))


def _read_lines(value, read_line_id):
    readers = {
        "sku": _read_id,
        "quantity": _build_number_reader(1),
        "unit_price": _read_money,
        "line_id": read_line_id,
        "name": _allow_empty(_read_id),
        "options": _allow_empty(_build_id_reader(maximum=1000)),
    }
    lines, skus, line_ids = _read_items(value, readers, ("sku", "quantity", "unit_price")), [], []
    for line in lines:
        skus.append(line["sku"])
        suffix = f"#{count}" if (count := skus.count(line["sku"])) > 1 else ""
        line_ids.append(line.get("line_id", line["sku"] + suffix))
    _require_unique(line_ids)
    return lines


def _read_fulfilled(value, read_line_id):
    readers = {"sku": _allow_empty(_read_id), "line_id": read_line_id}
    items = _read_items(value, readers | {"quantity": _build_number_reader()}, ("quantity",))
    names = [item.get("line_id", item.get("sku")) for item in items]
    require_valid(all(names))
    _require_unique(names)
    return items


def _read_charges(value, is_json):
    read_account = _build_id_reader(str.lower if is_json else str, pattern=ACCOUNTS)
    readers = {
        "code": _build_id_reader(pattern="[a-z0-9_]+", maximum=60),
        "payer": read_account,
        "payee": read_account,
        "amount": _read_money,
        "rate_bps": _build_number_reader(maximum=10_000),
    }
    charges = _read_items(value, readers, ("code", "payer", "payee"), maximum=50)
    for charge in charges:
        if is_json and charge.keys() >= {"amount", "rate_bps"}:
            require_valid(0 in (charge["amount"], charge["rate_bps"]))
            del charge["amount" if charge["rate_bps"] else "rate_bps"]
        require_valid(("amount" in charge) != ("rate_bps" in charge))
        require_valid(charge["payer"] != charge["payee"] and charge["code"] not in (*FEES, "goods"))
    _require_unique([charge["code"] for charge in charges])
    return charges or None


def _read_attributes(value):
    attributes = _read_metadata(value)
    require_valid(len(attributes) <= 50)
    for name, text in attributes.items():
        require_valid(1 <= len(name) <= 200 and len(text) <= 200)
    return attributes or None


def _read_zeroed_fields(value):
    require_valid(type(value) is list and all(name in FEES for name in value))
    return value or None


def _read_boolean(value):
    require_valid(type(value) is bool)
    return value


_read_id, _read_money = _build_id_reader(), _build_number_reader(is_money=True)
FIELDS = {
    **dict.fromkeys(("tenant", "lane", "operation_id", "order_id"), _build_id_reader()),
    **dict.fromkeys(("courier_id", "merchant_id"), _build_id_reader()),
    **dict.fromkeys(("promotion", "customer_id", "payment_ref"), _build_id_reader(minimum=0)),
    **dict.fromkeys(("expected_version", "capacity"), _build_number_reader()),
    **dict.fromkeys(FEES, _build_number_reader(is_money=True)),
    **dict.fromkeys(TIMES, _read_time),
    "action": _build_id_reader(str.upper),
    "lifecycle": _allow_empty(_build_id_reader(str.lower)),
    "currency": _build_id_reader(str.upper, pattern="[A-Z]{3}"),
    "payer": _allow_empty(_build_id_reader(str.lower, pattern="platform|merchant|courier")),
    "payment_method": _allow_empty(_build_id_reader(str.lower, pattern="card|cash")),
    "payout_id": _allow_empty(_read_id),
    "actor": _allow_empty(_build_id_reader(str.lower, pattern="merchant|courier|customer")),
    "amount": _read_money,
    "wait_seconds": _build_number_reader(maximum=86_400),
    **dict.fromkeys(("historical", "external"), _read_boolean),
    "metadata": _read_metadata,
    "attributes": _read_attributes,
    "zeroed_fields": _read_zeroed_fields,
    "lines": partial(_read_lines, read_line_id=_allow_empty(_read_id)),
    "fulfilled": partial(_read_fulfilled, read_line_id=_allow_empty(_read_id)),
    "charges": partial(_read_charges, is_json=True),
}
# Orderlane's Avro schema accepts only canonical names, and has null or a default for unset.
AVRO_FIELDS = FIELDS | {
    **dict.fromkeys(("action", "lifecycle", "payout_id"), _read_id),
    "payment_method": _build_id_reader(pattern="card|cash"),
    "actor": _build_id_reader(pattern="merchant|courier|customer"),
    "lines": partial(_read_lines, read_line_id=_read_id),
    "fulfilled": partial(_read_fulfilled, read_line_id=_read_id),
    "charges": partial(_read_charges, is_json=False),
    "currency": _build_id_reader(pattern="[A-Z]{3}"),
    "payer": _build_id_reader(pattern="platform|merchant|courier"),
}


def _find_zero_amounts(mapping, fields, has_nullable_amounts):
    """Returns the amounts that a 0 sets to 0, by the table "Zero amounts" of the reference."""
    is_amendment = fields["action"] == "AMEND" and "currency" not in fields
    names = FEES if is_amendment else ("discount", "tax") if "fulfilled" in fields else ()
    zeros = {name for name in names if fields.get(name) == 0}
    zeros -= set(fields.get("zeroed_fields", ()))
    has_null = any(mapping.get(fee, 0) is None for fee in FEES)
    has_other_amount = any(mapping.get(fee) is not None for fee in FEES if fee not in names)
    if not zeros or has_nullable_amounts or (has_null and not has_other_amount):
        return zeros
    if "zeroed_fields" in mapping and fields.keys() >= set(names):
        return set()
    ignored_names = {*names, "charges", "attributes", "tenant", "metadata", "at", "expires_at"}
    if not any(
        value is not None and (name not in fields or fields[name] == DEFAULTS.get(name))
        for name, value in mapping.items()
        if name not in ignored_names
    ):
        return zeros
    require_valid(not is_amendment and "tax" not in mapping)
    return set()


def _check_total(fields):
    goods = sum(line["quantity"] * line["unit_price"] for line in fields["lines"])
    total = goods + sum(fields[fee] for fee in FEES) - 2 * fields["discount"]
    for charge in fields.get("charges", ()):
        amount = charge.get("amount", (goods * charge.get("rate_bps", 0) + 5000) // 10_000)
        total += amount * ((charge["payer"] == "customer") - (charge["payee"] == "customer"))
    require_valid(fields["lines"] and goods <= MAX_INTEGER)
    require_valid("currency" not in fields or 0 <= total <= MAX_INTEGER)


def interpret_decision(mapping, encoding="json"):
    """Returns the fields with defaults applied, without checking which fields the action allows.

    `encoding` is "json", "foreign" for a producer's Avro schema, or "decision" for Orderlane's.
    """
    is_native = encoding == "decision"
    required_names = ("operation_id", "lane", "action")
    fields = _read_object(mapping, AVRO_FIELDS if is_native else FIELDS, required_names)
    if not is_native and fields.keys() >= {"lines", "fulfilled"}:
        fields = {name: value for name, value in fields.items() if value != []}
    if not is_native and (fields["action"] == "AMEND" or "fulfilled" in fields):
        for raw_charge, charge in zip(
            mapping.get("charges") or (), fields.get("charges", ()), strict=True
        ):
            require_valid("amount" in charge or raw_charge.get("amount") is None)
    zeros = set() if is_native else _find_zero_amounts(mapping, fields, encoding == "foreign")
    fields = DEFAULTS | fields
    fields["zeroed_fields"] = zeros.union(fields.get("zeroed_fields", ()))
    require_valid(not any(fields[name] for name in fields["zeroed_fields"]))
    require_valid(fields.get("amount") != 0 or fields["historical"])
    require_valid(fields.get("customer_id") != "" or "currency" in fields)
    if "lines" in fields:
        _check_total(fields)
    return fields
