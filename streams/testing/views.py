"""Reads the store as immutable rows that have the columns of the SQL views."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import takewhile

from msgspec import Struct

from ...projector.rules import model
from ...projector.rules.pricing import match_fulfilled_lines
from ...schemas.lifecycle.effects import RELEASED_STATUSES
from ...schemas.messages.terms import Terms, extract_terms, get_line_ids
from ...schemas.times import to_datetime
from .store import Store


class OrderLine(Struct, frozen=True):
    """A row of the view `order_lines`. `fulfilled_quantity` is None before the capture."""

    sku: str
    quantity: int
    unit_price: int
    fulfilled_quantity: int | None
    line_id: str
    name: str | None
    options: str | None


class OrderCharge(Struct, frozen=True):
    """A row of the view `order_charges`."""

    operation_id: str
    code: str
    payer: str
    payee: str
    amount: int
    is_adjustment: bool


class Order(Struct, frozen=True, kw_only=True):
    """A row of the view `orders` with its lines and charges. Later decisions do not change it."""

    tenant: str
    lane: str
    order_id: str
    state: str
    version: int
    merchant_id: str
    courier_id: str | None
    customer_id: str | None
    currency: str
    total: int
    captured: int
    refunded: int
    payment_status: str | None
    open_hold: int
    created_at: datetime
    updated_at: datetime
    goods: int
    discount: int
    delivery_fee: int
    tip: int
    service_fee: int
    payment_ref: str | None
    lifecycle: str
    active: bool
    historical: bool
    deadline: datetime | None
    activate_at: datetime | None
    promotion: str | None
    tax: int
    payment_method: str
    adjusted: int
    attributes: Mapping[str, str]
    ready_at: datetime | None
    delivery: str | None
    lines: tuple[OrderLine, ...]
    charges: tuple[OrderCharge, ...]


class OverdueOrder(Struct, frozen=True, kw_only=True):
    """A row of the view `overdue_orders`."""

    tenant: str
    lane: str
    order_id: str
    lifecycle: str
    state: str
    delivery: str | None
    merchant_id: str
    courier_id: str | None
    entered_at: datetime
    overdue_at: datetime


class Balance(Struct, frozen=True):
    """A row of the view `balances`: what a merchant or a courier is owed."""

    tenant: str
    lane: str
    account: str
    party: str
    currency: str
    balance: int


_TIME_FIELDS = ("created_at", "updated_at", "entered_at", "deadline", "activate_at", "ready_at")


def read_order(store: Store, order: model.Order) -> Order:
    events = [fact for fact in store.facts_by_order[order.order_key] if fact.event_version]
    return _build_row(
        Order,
        order,
        promotion=events[0].get_details().promotion,
        attributes=frozendict(order.attributes or {}),
        lines=_read_lines(order, events),
        charges=tuple(_iterate_charges(order, events)),
    )


def read_overdue_orders(store: Store, now: int) -> list[OverdueOrder]:
    """Returns the orders that are overdue at `now`, most overdue first."""
    entries: list[tuple[int, int]] = []
    for lifecycle in store.catalog.lifecycles.values():
        for name, state in lifecycle.states.items():
            if state.overdue_seconds:
                index = store.indexes.get((lifecycle.name, name, "entered_at"), ())
                due_entries = ((time + state.overdue_seconds * 10**6, key) for time, key in index)
                entries += takewhile(lambda entry: entry[0] <= now, due_entries)
    return [
        _build_row(OverdueOrder, store.orders_by_key[key], overdue_at=to_datetime(time))
        for time, key in sorted(entries)
    ]


def read_balances(store: Store) -> list[Balance]:
    return [
        Balance(lane.tenant, lane.name, account, party, currency or "", amount)
        for (lane, account, party, currency, historical), (amount, _) in store.balances.items()
        if party and not historical
    ]


def _build_row[Row: Struct](row_type: type[Row], order: model.Order, **values: object) -> Row:
    """Builds a row from `values`, and from the fields of `order` that have the same names."""
    for name in row_type.__struct_fields__:
        if name not in values:
            value = getattr(order, name)
            is_time = value is not None and name in _TIME_FIELDS
            values[name] = to_datetime(value) if is_time else value
    return row_type(**values)


def _read_lines(order: model.Order, events: list[model.Fact]) -> tuple[OrderLine, ...]:
    lines = order.get_terms().lines or []
    capture = next((fact.get_details() for fact in events if fact.is_capture), None)
    quantities: list[int | None] = [line.quantity if capture else None for line in lines]
    if capture and capture.fulfilled is not None:
        matches = match_fulfilled_lines(lines, capture.fulfilled)
        quantities_by_identity = {id(line): item.quantity for item, line in matches}
        quantities = [quantities_by_identity.get(id(line), 0) for line in lines]
    return tuple(
        OrderLine(
            line.sku, line.quantity, line.unit_price, quantity, line_id, line.name, line.options
        )
        for line, line_id, quantity in zip(lines, get_line_ids(lines), quantities, strict=True)
    )


def _iterate_charges(order: model.Order, events: list[model.Fact]) -> Iterator[OrderCharge]:
    sources = []
    priced_event = next((fact for fact in reversed(events) if fact.new_terms), events[0])
    # The latest terms apply, unless the hold was released with no closing charges.
    if priced_event.is_settlement or order.payment_status not in RELEASED_STATUSES:
        terms = priced_event.new_terms or extract_terms(priced_event.get_details())
        sources.append((priced_event, terms, False))
    for fact in events[1:]:
        if not fact.new_terms and (charges := fact.get_details().charges):
            sources.append((fact, Terms(charges=charges), True))
    for fact, terms, is_adjustment in sources:
        for charge in terms.list_charges():
            values = charge.code, charge.payer, charge.payee, charge.amount or 0
            yield OrderCharge(fact.operation_id or "", *values, is_adjustment)
