"""Converts a CSV of past deliveries into decisions. Copy it and adapt it to your columns.

    python examples/import_history.py deliveries.csv --month 2026-10 > history.jsonl
    orderlane send history.jsonl --wait

Each id is derived from its row, so the import is idempotent, in any row order.
"""

import argparse
import csv
import json
import re
import sys
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

PLACED_COLUMN = "customer_placed_order_datetime"
ACCEPTED_COLUMN = "placed_order_with_restaurant_datetime"
ARRIVED_COLUMN = "driver_at_restaurant_datetime"
DELIVERED_COLUMN = "delivered_to_consumer_datetime"
ID_COLUMNS = COURIER_COLUMN, MERCHANT_COLUMN, CUSTOMER_COLUMN = (
    "driver_id",
    "restaurant_id",
    "consumer_id",
)
AMOUNT_COLUMNS = "order_total", "amount_of_discount", "amount_of_tip", "refunded_amount"

# A separate lane keeps the import from using the capacity of live couriers.
LANE = "history"
CURRENCY = "USD"

type Row = dict[str, str]
type Decision = dict[str, object]


def build_order_decisions(row: Row, month: date, zone: tzinfo) -> Iterator[Decision]:
    # A spreadsheet may have saved the id 12 as 12.0.
    row = row | {column: row[column].removesuffix(".0") for column in ID_COLUMNS}
    for column in (PLACED_COLUMN, DELIVERED_COLUMN, *ID_COLUMNS):
        if not row[column]:
            raise ValueError(f"{column} is empty")
    goods, discount, tip, refund = (parse_cents(row, column) for column in AMOUNT_COLUMNS)
    placed_at = parse_timestamp(row, PLACED_COLUMN, month, zone)
    accepted_at, arrived_at, delivered_at = (
        parse_timestamp(row, column, month, zone, reference_time=placed_at)
        if row[column]
        else placed_at
        for column in (ACCEPTED_COLUMN, ARRIVED_COLUMN, DELIVERED_COLUMN)
    )
    order_id = (
        f"{row[CUSTOMER_COLUMN]}-{row[MERCHANT_COLUMN]}-{placed_at.astimezone(UTC):%Y%m%dT%H%M%S}"
    )

    def build_decision(action: str, at: datetime, **fields: object) -> Decision:
        key_fields = {"operation_id": f"{order_id}:{action}", "lane": LANE, "order_id": order_id}
        return {**key_fields, "action": action, "at": at.isoformat(), **fields}

    key_fields = {
        "operation_id": f"courier:{row[COURIER_COLUMN]}",
        "lane": LANE,
        "action": "SET-COURIER",
    }
    yield {**key_fields, "courier_id": row[COURIER_COLUMN], "capacity": 1}
    yield build_decision(
        "F-SUBMIT",
        placed_at,
        historical=True,
        merchant_id=row[MERCHANT_COLUMN],
        customer_id=row[CUSTOMER_COLUMN],
        currency=CURRENCY,
        lines=[{"sku": "order", "quantity": 1, "unit_price": goods}],
        discount=discount,
        tip=tip,
    )
    # Event times never decrease, so a missing time becomes that of the previous event.
    yield from (
        build_decision(action, accepted_at)
        for action in ("F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY")
    )
    yield build_decision("ALLOCATE", accepted_at, courier_id=row[COURIER_COLUMN])
    yield build_decision("F-ASSIGN", accepted_at)
    yield from (
        build_decision(action, arrived_at) for action in ("F-ARRIVE", "F-PICKUP", "F-DELIVERING")
    )
    yield from (
        build_decision(action, delivered_at) for action in ("F-PAYABLE", "F-PAY-OK", "F-SETTLE")
    )
    if refund:
        yield build_decision("REFUND", delivered_at, amount=refund)


def parse_cents(row: Row, column: str) -> int:
    """Parses an amount with Decimal, since 19.99 * 100 is 1998.99... as a float."""
    match = re.fullmatch(r"\$?(\d+(?:\.\d{0,2})?|\.\d{1,2})", row[column])
    if not match:
        raise ValueError(f"{column} is {row[column]!r}; expected an amount such as 1234.50, or 0")
    return int(Decimal(match[1]) * 100)


def parse_timestamp(
    row: Row, column: str, month: date, zone: tzinfo, reference_time: datetime | None = None
) -> datetime:
    """Parses a day and a time, in the adjacent month if that is nearer to `reference_time`."""
    try:
        day, time_text = row[column].split()
        hour, minute, second = map(int, time_text.split(":"))
        if reference_time and reference_time.day - int(day) > 15:
            month = month + timedelta(days=31)
        elif reference_time and int(day) - reference_time.day > 15:
            month = month - timedelta(days=1)
        return datetime.combine(month.replace(day=int(day)), time(hour, minute, second), zone)
    except ValueError, OverflowError:
        raise ValueError(
            f"{column} is {row[column]!r}; expected a day of {month:%Y-%m} "
            "and a time, such as 14 20:27:45"
        ) from None


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(",;\t", key=file.read(2000).count)
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        rows = ([cell.strip() for cell in cells] for cells in reader if "".join(cells).strip())
        header = [name.lower().replace(" ", "_") for name in next(rows, [])]
        for column in (
            PLACED_COLUMN,
            ACCEPTED_COLUMN,
            ARRIVED_COLUMN,
            DELIVERED_COLUMN,
            *ID_COLUMNS,
            *AMOUNT_COLUMNS,
        ):
            if header.count(column) != 1:
                raise ValueError(f"the header must contain column {column} exactly once")
        for cells in rows:
            if len(cells) != len(header):
                raise ValueError(
                    f"line {reader.line_num}: {len(cells)} cells, expected {len(header)}"
                )
            yield reader.line_num, dict(zip(header, cells, strict=True))


def convert_file(path: Path, month: date, zone: tzinfo) -> list[str]:
    """Returns JSON lines. Orders are not interleaved, so each courier needs only one slot."""
    line_numbers_by_order: dict[object, int] = {}
    lines: dict[object, str] = {}
    for line_number, row in read_rows(path):
        try:
            decisions = list(build_order_decisions(row, month, zone))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
        if (
            first_line := line_numbers_by_order.setdefault(decisions[-1]["order_id"], line_number)
        ) != line_number:
            raise ValueError(
                f"line {line_number}: duplicate customer, merchant and time of line {first_line}"
            )
        lines.update((decision["operation_id"], json.dumps(decision)) for decision in decisions)
    if not lines:
        raise ValueError("the file has no rows after the header")
    return list(lines.values())


def parse_month(text: str) -> date:
    return date.fromisoformat(f"{text}-01")


def main() -> None:
    parser = argparse.ArgumentParser(description="Convert a CSV of past deliveries into decisions.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--month", required=True, type=parse_month, metavar="YYYY-MM")
    parser.add_argument("--zone", default="UTC", help="time zone of the file; default: UTC")
    options = parser.parse_args()
    try:
        lines = convert_file(options.file, options.month, ZoneInfo(options.zone))
    except UnicodeDecodeError:
        parser.exit(2, f"{options.file}: invalid UTF-8; save it as CSV UTF-8\n")
    except (ValueError, KeyError, OSError, csv.Error) as error:
        parser.exit(2, f"{options.file}: {error}\n")
    sys.stdout.writelines(f"{line}\n" for line in lines)


if __name__ == "__main__":
    main()
