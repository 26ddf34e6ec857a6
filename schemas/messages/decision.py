"""The decision types, which mirror the Avro record.

Times are in microseconds, and money is in minor units. The JSON reader, the limits and the fields
that an action accepts are derived from the field annotations.
"""

from enum import Enum, auto
from operator import attrgetter
from typing import Annotated, get_args, get_type_hints

from msgspec import Struct

from ..attribute_access import specialize_assignments

ALLOCATE = "ALLOCATE"
REFUND = "REFUND"
SET_MERCHANT = "SET-MERCHANT"
SET_COURIER = "SET-COURIER"
AMEND = "AMEND"
ADJUST = "ADJUST"
PAYOUT = "PAYOUT"
PAYOUT_FAILED = "PAYOUT-FAILED"
PAY_IN = "PAY-IN"

POLICY_PREFIX = "policy:"
"""The prefix of the operation id of every decision that a policy sends."""

DEFAULT_TENANT = "default"
DEFAULT_LIFECYCLE = "food"
DEFAULT_PAYER = "platform"
PAYERS = (DEFAULT_PAYER, "merchant", "courier")
CARD = "card"
CASH = "cash"
ACTOR_FIELDS = frozendict(merchant="merchant_id", courier="courier_id", customer="customer_id")
"""Maps each value of `actor` to the field that identifies the party, in a decision and an order."""


class Kind(Enum):
    """Determines how a field is read from JSON and which limits apply to it."""

    ID = auto()
    TEXT = auto()
    """A `TEXT` field has the limits of an `ID` field, but can be empty."""
    LOWERCASE = auto()
    UPPERCASE = auto()
    MONEY = auto()
    COUNT = auto()
    QUANTITY = auto()
    RATE = auto()
    TIME = auto()
    BOOLEAN = auto()
    METADATA = auto()
    NAMES = auto()


ORDER_TERM = object()
"""Marks a field that every root edge accepts as optional."""
SINCE_V2 = object()
"""Marks a field that version 2 of the Avro schema added."""
OPTIONAL = object()
"""Marks a field that an item of a list can omit."""


class Line(Struct, omit_defaults=True, gc=False):
    sku: Annotated[str, Kind.ID]
    quantity: Annotated[int, Kind.QUANTITY]
    unit_price: Annotated[int, Kind.MONEY]
    line_id: Annotated[str | None, Kind.ID, OPTIONAL, SINCE_V2] = None
    name: Annotated[str | None, Kind.TEXT, OPTIONAL, SINCE_V2] = None
    options: Annotated[str | None, Kind.TEXT, OPTIONAL, SINCE_V2] = None


class Fulfilled(Struct, omit_defaults=True, gc=False):
    """The delivered `quantity`, which is required, of the line that `sku` or `line_id` names."""

    sku: Annotated[str, Kind.ID, OPTIONAL] = ""
    quantity: Annotated[int | None, Kind.QUANTITY] = None
    line_id: Annotated[str | None, Kind.ID, OPTIONAL, SINCE_V2] = None


class Charge(Struct, omit_defaults=True, gc=False):
    """A payment from `payer` to `payee`: an `amount`, or `rate_bps` basis points of the goods."""

    code: Annotated[str, Kind.ID]
    payer: Annotated[str, Kind.LOWERCASE]
    payee: Annotated[str, Kind.LOWERCASE]
    amount: Annotated[int | None, Kind.MONEY, OPTIONAL] = None
    rate_bps: Annotated[int | None, Kind.RATE, OPTIONAL] = None


@specialize_assignments
class Details(Struct, omit_defaults=True, gc=False):
    """Fields that most decisions omit. Append new fields: stored digests depend on this order."""

    merchant_id: Annotated[str | None, Kind.ID] = None
    currency: Annotated[str | None, Kind.UPPERCASE] = None
    lines: Annotated[list[Line] | None, Line] = None
    delivery_fee: Annotated[int, Kind.MONEY, ORDER_TERM] = 0
    tip: Annotated[int, Kind.MONEY, ORDER_TERM] = 0
    service_fee: Annotated[int, Kind.MONEY, ORDER_TERM] = 0
    discount: Annotated[int, Kind.MONEY, ORDER_TERM] = 0
    promotion: Annotated[str | None, Kind.TEXT, ORDER_TERM] = None
    customer_id: Annotated[str | None, Kind.TEXT, ORDER_TERM] = None
    payment_ref: Annotated[str | None, Kind.TEXT, ORDER_TERM] = None
    deadline: Annotated[int | None, Kind.TIME, ORDER_TERM] = None
    historical: Annotated[bool, Kind.BOOLEAN, ORDER_TERM] = False
    lifecycle: Annotated[str, Kind.LOWERCASE, ORDER_TERM] = DEFAULT_LIFECYCLE
    activate_at: Annotated[int | None, Kind.TIME] = None
    fulfilled: Annotated[list[Fulfilled] | None, Fulfilled] = None
    amount: Annotated[int | None, Kind.MONEY] = None
    payer: Annotated[str, Kind.LOWERCASE] = DEFAULT_PAYER
    capacity: Annotated[int | None, Kind.COUNT] = None
    tax: Annotated[int, Kind.MONEY, ORDER_TERM, SINCE_V2] = 0
    payment_method: Annotated[str, Kind.LOWERCASE, ORDER_TERM, SINCE_V2] = CARD
    charges: Annotated[list[Charge] | None, Charge, ORDER_TERM, SINCE_V2] = None
    attributes: Annotated[dict[str, str] | None, Kind.METADATA, ORDER_TERM, SINCE_V2] = None
    zeroed_fields: Annotated[list[str] | None, Kind.NAMES, SINCE_V2] = None
    """The amount fields to set to 0. In those fields, 0 is the default and means absent."""
    external: Annotated[bool, Kind.BOOLEAN, SINCE_V2] = False
    payout_id: Annotated[str | None, Kind.ID, SINCE_V2] = None
    ready_at: Annotated[int | None, Kind.TIME, ORDER_TERM, SINCE_V2] = None
    actor: Annotated[str | None, Kind.LOWERCASE, SINCE_V2] = None

    def __post_init__(self) -> None:
        # msgspec compares defaults by identity, so replace equal strings with the constants.
        if self.lifecycle == DEFAULT_LIFECYCLE:
            self.lifecycle = DEFAULT_LIFECYCLE
        if self.payer == DEFAULT_PAYER:
            self.payer = DEFAULT_PAYER
        if self.payment_method == CARD:
            self.payment_method = CARD
        # An empty collection means the same as an absent one, so both must have the same digest.
        self.charges = self.charges or None
        self.attributes = self.attributes or None
        self.zeroed_fields = self.zeroed_fields or None

    @property
    def needs_v2(self) -> bool:
        """Whether a field is set that version 1 of the Avro schema lacks."""
        if _get_v2_fields(self) != _V2_DEFAULTS:
            return True
        for line in self.lines or ():
            if line.line_id is not None or line.name is not None or line.options is not None:
                return True
        return bool(self.fulfilled and any(item.line_id is not None for item in self.fulfilled))


NO_DETAILS = Details()


@specialize_assignments
class Decision(Struct, kw_only=True, gc=False):
    tenant: Annotated[str, Kind.ID] = DEFAULT_TENANT
    lane: Annotated[str, Kind.ID]
    operation_id: Annotated[str, Kind.ID]
    action: Annotated[str, Kind.UPPERCASE]
    order_id: Annotated[str | None, Kind.ID] = None
    expected_version: Annotated[int | None, Kind.COUNT] = None
    courier_id: Annotated[str | None, Kind.ID] = None
    at: Annotated[int | None, Kind.TIME] = None
    expires_at: Annotated[int | None, Kind.TIME] = None
    wait_seconds: Annotated[int | None, Kind.COUNT] = None
    metadata: Annotated[dict[str, str], Kind.METADATA] = {}
    details: Details | None = None

    def get_wait_deadline(self, recorded_at: int) -> int:
        return recorded_at + (self.wait_seconds or 0) * 1_000_000

    def get_party_id(self, actor: str) -> str | None:
        field = ACTOR_FIELDS[actor]
        party_id: str | None = getattr(self if field == "courier_id" else self.details, field, None)
        return party_id


def get_field_markers(record_type: type[Struct]) -> dict[str, tuple[object, ...]]:
    """Returns each field's markers. The first is its `Kind`, or the item type of a list."""
    hints = get_type_hints(record_type, include_extras=True)
    return {name: get_args(hint)[1:] for name, hint in hints.items() if name != "details"}


def find_fields(record_type: type[Struct], *markers: object) -> tuple[str, ...]:
    """Returns the names of the fields that have any of `markers`."""
    fields = get_field_markers(record_type).items()
    return tuple(name for name, annotations in fields if not set(annotations).isdisjoint(markers))


_get_v2_fields = attrgetter(*find_fields(Details, SINCE_V2))
_V2_DEFAULTS = _get_v2_fields(NO_DETAILS)
