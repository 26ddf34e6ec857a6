"""Converts a decision result to (table name, row) pairs for the tables of tables.sql."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from rules import DecisionResult

Rows = Iterator[tuple[str, dict]]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
UPSERT_KEYS = {
    "orders": ("order_id", "lane", "tenant"),
    "merchants": ("merchant_id", "lane", "tenant"),
    "couriers": ("courier_id", "lane", "tenant"),
    "deliveries": ("order_id", "lane", "tenant", "attempt"),
    "progress": ("kafka_partition",),
}
"""The primary key columns of the tables that are written by upsert."""

_ORDER_COLUMNS = "state", "version", "merchant_id", "courier_id", "customer_id", "currency"
_AMOUNT_COLUMNS = "total", "captured", "refunded"
_PAYMENT_STATUS_BY_ACTION = {
    "F-PAYABLE": "capture_pending",
    "F-PAY-OK": "captured",
    "F-SETTLE": "settled",
}
_DELIVERY_COLUMNS = "assignment", "trip", "leg", "pickup_stop", "dropoff_stop", "financial_outcome"
_DELIVERY_VALUES_BY_ACTION = {
    "ALLOCATE": ("proposed", "proposed", "pending", "pending", "pending", "open"),
    "F-ASSIGN": ("committed", "active", "pending", "pending", "pending", "open"),
    "F-ARRIVE": ("committed", "active", "pending", "arrived", "pending", "open"),
    "F-PICKUP": ("committed", "active", "picked_up", "completed", "pending", "open"),
    "F-DELIVERING": ("committed", "in_delivery", "in_delivery", "completed", "pending", "open"),
    "F-PAYABLE": ("completed", "completed", "delivered", "completed", "completed", "open"),
    "F-PAY-OK": ("completed", "completed", "delivered", "completed", "completed", "settled"),
}
_CAPACITY_DELTA_BY_ACTION = {"F-MERCHANT-ACCEPT": 1, "F-READY": -1, "F-ASSIGN": 1, "F-PAYABLE": -1}


def build_rows(result: DecisionResult) -> Rows:
    outcome = result.outcome
    if result.fact is None:
        return
    yield "operation_facts", _build_fact_row(result)
    if result.resource:
        yield _build_resource_row(outcome, *result.resource)
    if outcome["status"] != "applied" or "state" not in outcome:
        return
    yield "orders", _build_order_row(outcome)
    if delivery := _DELIVERY_VALUES_BY_ACTION.get(outcome["action"]):
        stages = dict(zip(_DELIVERY_COLUMNS, delivery, strict=True))
        yield "deliveries", build_row(outcome, "courier_id", attempt=1, **stages)
    if outcome["action"] != "ALLOCATE":
        yield from _build_history_rows(result)


def build_progress_row(partition: int, offset: int) -> dict:
    """Offset 0 is Orderlane's configuration record, so an offset is also a count of decisions."""
    return {"kafka_partition": partition, "next_offset": offset + 1, "decisions": offset}


def build_row(outcome: dict, /, *copied_columns: str, **values: object) -> dict:
    for column in "tenant", "lane", "order_id", *copied_columns:
        values[column] = outcome[column]
    return values


def _build_fact_row(result: DecisionResult) -> dict:
    outcome = result.outcome
    fact = build_row(outcome, "operation_id", "action", "status", "reason")
    fact.update(kafka_partition=outcome["partition"], kafka_offset=outcome["offset"])
    fact["recorded_at"] = _to_datetime(result.recorded_at)
    return fact


def _build_resource_row(outcome: dict, kind: str, resource: dict) -> tuple[str, dict]:
    values = {column: outcome[column] for column in UPSERT_KEYS[f"{kind}s"]} | resource
    if kind == "courier":
        availability = "available" if resource["in_use"] < resource["capacity"] else "busy"
        values["availability"] = availability if resource["capacity"] else "off_shift"
    return f"{kind}s", values


def _build_order_row(outcome: dict) -> dict:
    order = build_row(outcome, *_ORDER_COLUMNS, *_AMOUNT_COLUMNS)
    order["payment_status"] = _PAYMENT_STATUS_BY_ACTION.get(outcome["action"], "authorized")
    order["open_hold"] = outcome["total"] - outcome["captured"]
    order.update(
        created_at=_to_datetime(outcome["created_at"]),
        updated_at=_to_datetime(outcome["updated_at"]),
    )
    return order


def _build_history_rows(result: DecisionResult) -> Rows:
    outcome, action = result.outcome, result.outcome["action"]
    event = {"edge": action, "to_state": outcome["state"], "at": _to_datetime(outcome["at"])}
    yield "order_events", build_row(outcome, "version", "from_state", "operation_id", **event)
    if delta := _CAPACITY_DELTA_BY_ACTION.get(action):
        kind = result.resource[0]
        entry = {"kind": kind, "resource_id": outcome[f"{kind}_id"], "delta": delta}
        yield "capacity_entries", build_row(outcome, "operation_id", **entry)
    elif action == "F-SUBMIT":
        for line in result.decision["details"]["lines"]:
            yield "order_lines", build_row(outcome, **line)
        yield from _build_ledger_rows(result, [(outcome["total"], "customer", "hold")])
    elif action == "F-PAY-OK":
        yield from _build_ledger_rows(result, [(outcome["total"], "hold", "clearing")])
    elif action == "F-SETTLE":
        yield from _build_settlement_rows(result)


def _build_settlement_rows(result: DecisionResult) -> Rows:
    outcome = result.outcome
    shares = {
        "merchant": outcome["goods"],
        "courier": outcome["delivery_fee"] + outcome["tip"],
        "platform": outcome["service_fee"] - outcome["discount"],
    }
    yield from _build_ledger_rows(
        result, [(amount, "clearing", payee) for payee, amount in shares.items()]
    )
    amounts = {f"{payee}_amount": amount for payee, amount in shares.items()}
    yield "settlements", build_row(outcome, "currency", **amounts, **_build_timestamps(result))


def _build_ledger_rows(result: DecisionResult, transfers: list[tuple[int, str, str]]) -> Rows:
    common_columns = build_row(
        result.outcome, "operation_id", "currency", **_build_timestamps(result)
    )
    postings = (
        posting
        for amount, payer, payee in transfers
        if amount
        for posting in ((payer, -amount), (payee, amount))
    )
    for ordinal, (account, amount) in enumerate(postings):
        party = result.outcome.get(f"{account}_id")
        entry = {"ordinal": ordinal, "account": account, "party": party, "amount": amount}
        yield "ledger_entries", common_columns | entry


def _build_timestamps(result: DecisionResult) -> dict[str, datetime]:
    return {
        "at": _to_datetime(result.outcome["at"]),
        "recorded_at": _to_datetime(result.recorded_at),
    }


def _to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(0, 0, micros)
