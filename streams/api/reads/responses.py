"""The response bodies of the reads. A field that the caller may not see is null."""

from datetime import datetime

from msgspec import Struct


class OrderSummary(Struct, frozen=True, kw_only=True):
    """An order's current values. Amounts are in minor units, and null if hidden from the caller."""

    tenant: str
    lane: str
    order_id: str
    lifecycle: str
    state: str
    version: int
    active: bool
    delivery: str | None
    created_at: datetime
    updated_at: datetime
    merchant_id: str
    courier_id: str | None
    currency: str
    payment_method: str
    attributes: dict[str, str]
    ready_at: datetime | None
    activate_at: datetime | None
    deadline: datetime | None
    customer_id: str | None
    payment_ref: str | None
    payment_status: str | None
    historical: bool | None
    goods: int | None
    discount: int | None
    delivery_fee: int | None
    tip: int | None
    service_fee: int | None
    tax: int | None
    total: int | None
    open_hold: int | None
    captured: int | None
    refunded: int | None
    adjusted: int | None


class OrderLine(Struct, frozen=True, kw_only=True):
    line_id: str
    sku: str
    name: str | None
    options: str | None
    quantity: int
    unit_price: int | None
    fulfilled_quantity: int | None


class OrderCharge(Struct, frozen=True, kw_only=True):
    code: str
    payer: str
    payee: str
    amount: int
    is_adjustment: bool
    operation_id: str | None


class OrderEvent(Struct, frozen=True, kw_only=True):
    """An applied operation. A party sees `operation_id` and `metadata` only if it sent them."""

    version: int
    action: str
    from_state: str | None
    state: str
    at: datetime
    recorded_at: datetime
    operation_id: str | None
    metadata: dict[str, str] | None


class OrderEdge(Struct, frozen=True, kw_only=True):
    """An edge that the caller may take now. Guards are evaluated when a decision is submitted.

    `attribute_keys` are the attributes that a party may set. It is null for a service.
    """

    action: str
    to: str
    description: str
    attribute_keys: list[str] | None


class Order(OrderSummary, frozen=True, kw_only=True):
    """An order and its contents. `events` has the latest 1,000 at most, oldest first."""

    lines: list[OrderLine]
    charges: list[OrderCharge]
    events: list[OrderEvent]
    edges: list[OrderEdge]


class OrderPage(Struct, frozen=True):
    """Orders, newest first. A page can be short or empty, so follow `next_cursor` until null.

    `archived_count` is the number of archived orders in the tenant, or in the selected lane. No
    page lists them, and other filters do not apply to the count. It is null for a party.
    """

    items: list[OrderSummary]
    next_cursor: str | None
    archived_count: int | None


class Balance(Struct, frozen=True):
    """A positive balance is owed to the party."""

    currency: str
    balance: int


class Merchant(Struct, frozen=True, kw_only=True):
    """A merchant's load and balances. `capacity` is null if it has no limit."""

    tenant: str
    lane: str
    merchant_id: str
    capacity: int | None
    in_use: int
    reserved: int
    occupied: int
    balances: list[Balance]


class Courier(Struct, frozen=True, kw_only=True):
    """A courier's load and balances. `availability` is available, busy or off_shift."""

    tenant: str
    lane: str
    courier_id: str
    capacity: int
    in_use: int
    proposed: int
    committed: int
    occupied: int
    availability: str
    balances: list[Balance]
