"""Declares the variables, operators and functions of a `when` expression, and their types."""

from typing import NamedTuple

from ..messages.decision import CARD, CASH
from ..messages.validation import MAX_ATTRIBUTES, MAX_CHARGES
from .effects import DELIVERY_STAGES, EFFECTS


class Type(NamedTuple):
    name: str
    size: int = 1
    """The maximum cost of copying or comparing a value. A unit takes about 0.1 microseconds."""
    max_count: int = 0
    """The maximum number of items in a list or a map."""
    item: Type | None = None
    """The type of a list's items, or of a map's keys."""
    value: Type | None = None
    """The type of a map's values."""


BOOL, INT, NULL, TIMESTAMP = Type("bool"), Type("int"), Type("null"), Type("timestamp")
STRING = Type("string", size=2)
CHARGE = Type("charge", size=12)
CHARGE_FIELDS = frozendict(code=STRING, payer=STRING, payee=STRING, amount=INT)


def build_list_type(item: Type, count: int) -> Type:
    return Type("list", 1 + count * item.size, count, item)


def build_map_type(key: Type, value: Type, count: int) -> Type:
    return Type("map", 1 + count * (key.size + value.size), count, key, value)


MONEY_VARIABLES = (
    *("goods", "discount", "delivery_fee", "tip", "service_fee", "tax", "total"),
    *("captured", "refunded"),
)
_NAMES = ("tenant", "lane", "order_id", "merchant_id", "customer_id", "courier_id", "currency")
_ATTRIBUTES = build_map_type(STRING, STRING, MAX_ATTRIBUTES)
TIME_VARIABLES = (
    *("created_at", "entered_at", "ready_at", "deadline", "activate_at"),
    *("now", "decision_at"),
)
VARIABLES = frozendict[str, Type](
    **dict.fromkeys((*MONEY_VARIABLES, "version", "attempt"), INT),
    **dict.fromkeys((*_NAMES, "state", "delivery", "payment_method", "payment_status"), STRING),
    **dict.fromkeys(TIME_VARIABLES, TIMESTAMP),
    historical=BOOL,
    attributes=_ATTRIBUTES,
    decision_courier_id=STRING,
    decision_attributes=_ATTRIBUTES,
    decision_charges=build_list_type(CHARGE, MAX_CHARGES),
)
_PAYMENT_EFFECTS = [effect for effect in EFFECTS.values() if effect.resource == "payment_status"]
VARIABLE_CHOICES = frozendict[str, tuple[str, ...]](
    payment_method=(CARD, CASH),
    delivery=DELIVERY_STAGES,
    payment_status=tuple(dict.fromkeys(str(effect.target) for effect in _PAYMENT_EFFECTS)),
)
"""The values, other than null, of each variable that has a fixed set."""

NUMBERS = ("int", "uint", "double")
_DATE_METHODS = ("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek")
_TIME_METHODS = ("getHours", "getMinutes", "getSeconds", "getMilliseconds")

type _Overloads = dict[tuple[str, ...], str]
"""Maps the type names of the arguments to the type name of the result."""

FUNCTIONS: dict[str, _Overloads] = {
    "size": {(name,): "int" for name in ("string", "list", "map")},
    **{result: {(name,): result for name in (*NUMBERS, "string")} for result in NUMBERS},
    "string": {(name,): "string" for name in (*NUMBERS, "string", "timestamp", "duration")},
    "timestamp": {("string",): "timestamp"},
    "duration": {("string",): "duration"},
}
METHODS: dict[str, _Overloads] = {
    "size": FUNCTIONS["size"],
    **{name: {("string", "string"): "bool"} for name in ("contains", "startsWith", "endsWith")},
    **{name: {("timestamp",): "int"} for name in (*_DATE_METHODS, "getDayOfYear")},
    **{name: {("timestamp",): "int", ("duration",): "int"} for name in _TIME_METHODS},
}
"""The first argument of a method is its receiver."""

_ARITHMETIC: _Overloads = {(name, name): name for name in NUMBERS}
_ADDITIVE: _Overloads = {("timestamp", "duration"): "timestamp", ("duration",) * 2: "duration"}
_ORDERING: _Overloads = {
    **{(left, right): "bool" for left in NUMBERS for right in NUMBERS},
    **{(name, name): "bool" for name in ("string", "timestamp", "duration")},
}
OPERATORS: dict[str, _Overloads] = {
    **{operator: {("bool", "bool"): "bool"} for operator in ("||", "&&")},
    **dict.fromkeys(("<", "<=", ">", ">="), _ORDERING),
    "+": {
        **_ARITHMETIC,
        **_ADDITIVE,
        ("string", "string"): "string",
    },
    "-": {
        **_ARITHMETIC,
        **_ADDITIVE,
        ("timestamp", "timestamp"): "duration",
        ("int",): "int",
        ("double",): "double",
    },
    "*": _ARITHMETIC,
    "/": _ARITHMETIC,
    "%": {("int", "int"): "int", ("uint", "uint"): "uint"},
    "!": {("bool",): "bool"},
}
