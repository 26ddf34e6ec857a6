"""The read-only commands: `show`, `tail`, `pending` and `watermark`."""

import sys
from typing import Annotated, cast

from typer import Argument, Option

from ... import streams
from ...schemas.errors import InputError
from ...schemas.outcome import APPLIED, STATUSES, Outcome, Status
from ...schemas.times import format_timestamp, to_micros
from ...streams.settings import Settings
from ..options import Json, Lane, RequiredTenant, Tenant, parse_time
from ..render import format_plain_text, print_json, print_rows, print_table
lazy from ...projector.queries.reports import OrderDetails
lazy from ...streams.consumer.start_offsets import Start

_START_HELP = "A timestamp, earliest or latest. Default: latest, if following."
_PROGRESS_COLUMNS = "delivery ready_at overdue_at description"

OrderId = Annotated[str, Argument(help="The order's id.")]
Follow = Annotated[bool, Option(help="Wait for new outcomes, or exit at the end offset.")]


def show(
    settings: Settings, order: OrderId, tenant: Tenant = None, lane: Lane = None, json: Json = False
) -> None:
    """Print an order's state, lines, charges, operations, deliveries and ledger entries."""
    details = streams.show(order, tenant=tenant, lane=lane, settings=settings)
    if json:
        print_json([details])
    else:
        print_order_details(details)


def tail(
    settings: Settings,
    tenant: Tenant = None,
    lane: Lane = None,
    order: Annotated[str | None, Option(metavar="ID", help="Only this order.")] = None,
    status: Annotated[list[str] | None, Option(help="Only this status. May be repeated.")] = None,
    start: Annotated[str | None, Option("--from", metavar="TIME", help=_START_HELP)] = None,
    follow: Follow = True,
    json: Json = False,
) -> None:
    """Print the outcomes as they are published, one per line."""
    statuses = [name.strip().lower() for name in ",".join(status or STATUSES).split(",")]
    outcomes = streams.tail(
        tenant=tenant,
        lane=lane,
        order_id=order,
        statuses=cast(list[Status], statuses),  # `tail` validates the values.
        start=_parse_start(start or ("latest" if follow else "earliest")),
        follow=follow,
        settings=settings,
    )
    if follow:
        print(f"following {settings.outcomes_topic}", file=sys.stderr, flush=True)
    for outcome in outcomes:
        if json:
            print_json([outcome])
        else:
            print(_format_outcome(outcome))
        if follow:
            sys.stdout.flush()
    # Flush explicitly: a broken pipe at interpreter exit would print an unhandled exception.
    sys.stdout.flush()


def pending(
    settings: Settings, tenant: Tenant = None, lane: Lane = None, json: Json = False
) -> None:
    """List the waiting and parked operations."""
    rows = streams.pending(tenant=tenant, lane=lane, settings=settings)
    columns = "tenant lane operation_id order_id action status reason error_class wait_until detail"
    print_rows(rows, columns, json, "no pending operations")


def watermark(settings: Settings, tenant: RequiredTenant, json: Json = False) -> None:
    """Print the tenant's latest timestamp, including future activations."""
    latest_time = streams.watermark(tenant, settings=settings)
    if json:
        print_json([{"tenant": tenant, "watermark": latest_time}])
    elif latest_time:
        print(format_timestamp(to_micros(latest_time)))
    if latest_time is None:
        raise InputError(f"tenant {tenant!r} has no stored operations; check --tenant")


def print_order_details(details: OrderDetails) -> None:
    if order := details.order:
        order_columns = "order_id tenant lane state version merchant_id courier_id customer_id"
        print_table([order], order_columns)
        progress = order | {
            "overdue_at": details.overdue_at,
            "description": details.state_description or None,
        }
        if any(progress[name] for name in _PROGRESS_COLUMNS.split()):
            print()
            print_table([progress], _PROGRESS_COLUMNS)
        print()
        amount_columns = "total tax open_hold captured refunded adjusted"
        print_table([order], f"payment_method payment_status payment_ref currency {amount_columns}")
    else:
        print("No order was created with this id.")
    fact_columns = "at operation_id action status state version reason winner error_class"
    delivery_columns = "attempt courier_id assignment trip leg pickup_stop dropoff_stop"
    attributes = (order["attributes"] or {}).items() if order else ()
    charges = [
        row | {"kind": "adjustment" if row["is_adjustment"] else "charge"}
        for row in details.order_charges
    ]
    facts = [
        row | {"description": details.edge_descriptions.get(row["action"])}
        for row in details.operation_facts
    ]
    conflicts = [row | {"reason": "operation_conflict"} for row in details.operation_conflicts]
    for rows, columns in (
        ([{"attribute": name, "value": value} for name, value in attributes], "attribute value"),
        (details.order_lines, "line_id sku name options quantity unit_price fulfilled_quantity"),
        (charges, "kind operation_id code payer payee amount"),
        (facts, f"{fact_columns} description"),
        (details.pending_operations, "operation_id action status reason error_class wait_until"),
        (conflicts, "recorded_at operation_id action order_id reason"),
        (details.deliveries, f"{delivery_columns} financial_outcome"),
        (details.ledger_entries, "posted_at operation_id kind account party amount"),
    ):
        if rows:
            print()
            print_table(rows, columns, limit=None)


def _parse_start(text: str) -> Start:
    if text.lower() in ("earliest", "latest"):
        return "earliest" if text.lower() == "earliest" else "latest"
    try:
        return parse_time("--from", text)
    except InputError as error:
        raise InputError(f"{error}; --from also accepts earliest or latest") from None


def _format_outcome(outcome: Outcome) -> str:
    status_text = outcome.status + (" before" if outcome.duplicate else "")
    detail = outcome.state if outcome.status == APPLIED else outcome.detail
    fields = outcome.at, outcome.lane, outcome.order_id, outcome.operation_id, outcome.action
    parts = *fields, status_text, outcome.reason or detail
    return "  ".join(format_plain_text(part or "-") for part in parts)
