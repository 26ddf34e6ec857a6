"""Typed decision classes, for editors and type checkers.

docs/reference/decisions.md explains each field.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct

from .decision import (
    ADJUST,
    ALLOCATE,
    AMEND,
    PAY_IN,
    PAYOUT,
    PAYOUT_FAILED,
    REFUND,
    SET_COURIER,
    SET_MERCHANT,
)
from .decision import Charge as Charge
from .decision import Fulfilled as Fulfilled
from .decision import Line as Line


class TypedDecision(Struct, kw_only=True, frozen=True):
    operation_id: str
    lane: str
    tenant: str | None = None
    at: datetime | None = None
    expires_at: datetime | None = None
    metadata: Mapping[str, str] | None = None


class _OrderDecision(TypedDecision, kw_only=True, frozen=True):
    order_id: str
    expected_version: int | None = None
    wait_seconds: int | None = None
    merchant_id: str | None = None
    customer_id: str | None = None


class Submit(TypedDecision, kw_only=True, frozen=True):
    """A decision for a root edge, which creates an order. Money is in minor units."""

    order_id: str
    merchant_id: str
    currency: str
    lines: Sequence[Line]
    action: str = "F-SUBMIT"
    delivery_fee: int | None = None
    tip: int | None = None
    service_fee: int | None = None
    discount: int | None = None
    promotion: str | None = None
    customer_id: str | None = None
    payment_ref: str | None = None
    deadline: datetime | None = None
    activate_at: datetime | None = None
    historical: bool | None = None
    lifecycle: str | None = None
    tax: int | None = None
    payment_method: Literal["card", "cash"] | None = None
    charges: Sequence[Charge] | None = None
    attributes: Mapping[str, str] | None = None
    ready_at: datetime | None = None


class Transition(_OrderDecision, kw_only=True, frozen=True):
    """A decision for any edge other than a root edge."""

    action: str
    courier_id: str | None = None
    fulfilled: Sequence[Fulfilled] | None = None
    discount: int | None = None
    tax: int | None = None
    charges: Sequence[Charge] | None = None
    attributes: Mapping[str, str] | None = None
    ready_at: datetime | None = None
    actor: Literal["merchant", "courier", "customer"] | None = None
    """The party that sends the decision. It must own the order, and the edge must allow it."""


class Allocate(_OrderDecision, kw_only=True, frozen=True):
    courier_id: str
    action: str = ALLOCATE


class Refund(_OrderDecision, kw_only=True, frozen=True):
    amount: int
    payer: Literal["platform", "merchant", "courier"] | None = None
    charges: Sequence[Charge] | None = None
    action: str = REFUND


class Amend(_OrderDecision, kw_only=True, frozen=True):
    """Changes an order before capture. A field that is None keeps the order's value."""

    lines: Sequence[Line] | None = None
    delivery_fee: int | None = None
    tip: int | None = None
    service_fee: int | None = None
    tax: int | None = None
    discount: int | None = None
    charges: Sequence[Charge] | None = None
    attributes: Mapping[str, str] | None = None
    action: str = AMEND


class Adjust(_OrderDecision, kw_only=True, frozen=True):
    """Moves money between an order's accounts once its payment is captured or released."""

    charges: Sequence[Charge]
    payment_ref: str | None = None
    external: bool | None = None
    courier_id: str | None = None
    action: str = ADJUST


class _PartyDecision(TypedDecision, kw_only=True, frozen=True):
    currency: str
    amount: int
    merchant_id: str | None = None
    courier_id: str | None = None


class Payout(_PartyDecision, kw_only=True, frozen=True):
    """Pays part of the balance of either `merchant_id` or `courier_id`."""

    historical: bool | None = None
    external: bool | None = None
    action: str = PAYOUT


class PayIn(_PartyDecision, kw_only=True, frozen=True):
    """Records money that either `merchant_id` or `courier_id` paid to the platform."""

    action: str = PAY_IN


class PayoutFailed(TypedDecision, kw_only=True, frozen=True):
    """Reverses the payout whose operation id is `payout_id`."""

    payout_id: str
    action: str = PAYOUT_FAILED


class SetMerchant(TypedDecision, kw_only=True, frozen=True):
    merchant_id: str
    capacity: int
    action: str = SET_MERCHANT


class SetCourier(TypedDecision, kw_only=True, frozen=True):
    courier_id: str
    capacity: int
    action: str = SET_COURIER


DecisionLike = TypedDecision | Mapping[str, object]
