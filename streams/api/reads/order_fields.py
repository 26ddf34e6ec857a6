"""Builds the representation of an order that a caller may see."""

from typing import Any

from msgspec.structs import asdict

from ....projector.queries.orders import ChargeRow, EventRow, OrderContents, decode_metadata
from ....projector.rules import model
from ....schemas.lifecycle.catalog import Catalog
from ....schemas.lifecycle.effects import RELEASED_STATUSES
from ....schemas.messages.terms import COURIER, CUSTOMER
from ....schemas.times import to_datetime
from ..callers import Caller
from ..visibility import ORDER_FIELDS, is_cash_collector, is_own_charge, select_line_fields
from .responses import Order, OrderCharge, OrderEdge, OrderEvent, OrderLine, OrderSummary

_TIME_FIELDS = ("created_at", "updated_at", "ready_at", "activate_at", "deadline")
_PROGRESS_FIELDS = (
    *("tenant", "lane", "order_id", "lifecycle", "active", "delivery"),
    *("created_at", "updated_at", "activate_at", "deadline"),
)
_PAYMENT_FIELDS = ("payment_status", "open_hold")
_FIELDS_BY_PARTY = frozendict(
    {
        role: frozenset((*_PROGRESS_FIELDS, *names, *(_PAYMENT_FIELDS if role == CUSTOMER else ())))
        for role, names in ORDER_FIELDS.items()
    }
)


def can_see_field(caller: Caller, name: str) -> bool:
    return not caller.party_id or name in _FIELDS_BY_PARTY[caller.role]


def can_see_order(caller: Caller, order: model.Order) -> bool:
    """Checks the party only. A courier sees an order only while it has that order."""
    return not caller.party_id or getattr(order, caller.party_field) == caller.party_id


def build_order_summary(caller: Caller, order: model.Order, catalog: Catalog) -> OrderSummary:
    return OrderSummary(**_select_summary_fields(caller, order, catalog))


def build_order(
    caller: Caller, order: model.Order, contents: OrderContents, catalog: Catalog
) -> Order:
    return Order(
        **_select_summary_fields(caller, order, catalog),
        lines=[OrderLine(**select_line_fields(caller, asdict(row))) for row in contents.lines],
        charges=[
            _build_charge(caller, row) for row in contents.charges if _can_see_charge(caller, row)
        ],
        events=[_build_event(caller, row) for row in contents.events],
        edges=list_edges(caller, order, catalog),
    )


def list_edges(caller: Caller, order: model.Order, catalog: Catalog) -> list[OrderEdge]:
    """Returns the edges that the order's state and resources allow. No guard is evaluated."""
    # The catalog lacks a new lifecycle until the next probe of Kafka.
    if caller.role == "reader" or order.lifecycle not in catalog.lifecycles:
        return []
    edges = catalog.get_order_lifecycle(order).get_outgoing_edges(order.state)
    return [
        OrderEdge(
            action=action,
            to=edge.get_target(order.state),
            description=edge.description,
            attribute_keys=sorted(edge.actor_attributes) if caller.party_id else None,
        )
        for action, edge in edges.items()
        if edge.get_next_resources(order.resource_state) is not None
        and (not caller.party_id or caller.role in edge.get_actors(order.state))
    ]


def _select_summary_fields(caller: Caller, order: model.Order, catalog: Catalog) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: getattr(order, name) if can_see_field(caller, name) else None
        for name in OrderSummary.__struct_fields__
    }
    fields["attributes"] = fields["attributes"] or {}
    for name in _TIME_FIELDS:
        if fields[name] is not None:
            fields[name] = to_datetime(fields[name])
    if is_cash_collector(caller, order, is_collector_known=_is_collector_known(order, catalog)):
        fields["total"] = order.total
    return fields


def _is_collector_known(order: model.Order, catalog: Catalog) -> bool:
    """Returns whether the payment is due, or the order's lifecycle has no couriers."""
    lifecycle = catalog.lifecycles.get(order.lifecycle)
    is_due = order.payment_status not in (None, "authorized", *RELEASED_STATUSES)
    return is_due or (lifecycle is not None and not lifecycle.has_couriers)


def _can_see_charge(caller: Caller, row: ChargeRow) -> bool:
    if caller.role == COURIER and row.is_adjustment and row.adjusted_courier_id != caller.party_id:
        return False
    return not caller.party_id or is_own_charge(caller, row.payer, row.payee)


def _build_charge(caller: Caller, row: ChargeRow) -> OrderCharge:
    return OrderCharge(
        code=row.code,
        payer=row.payer,
        payee=row.payee,
        amount=row.amount,
        is_adjustment=row.is_adjustment,
        operation_id=caller.to_own_id(row.operation_id),
    )


def _build_event(caller: Caller, row: EventRow) -> OrderEvent:
    operation_id = caller.to_own_id(row.operation_id)
    return OrderEvent(
        version=row.version,
        action=row.action,
        from_state=row.from_state,
        state=row.state,
        at=to_datetime(row.at),
        recorded_at=to_datetime(row.recorded_at),
        operation_id=operation_id,
        metadata=None if operation_id is None else decode_metadata(row.metadata_json),
    )
