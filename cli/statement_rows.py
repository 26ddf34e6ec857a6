"""Flattens a statement into rows, for the `statement` command and the console."""

from collections.abc import Iterator
from datetime import datetime
lazy from zoneinfo import ZoneInfo

from msgspec.structs import asdict

lazy from ..projector.queries.statement import CurrencyStatement
lazy from ..streams.admin.statement import Statement

ENTRY_COLUMNS = "posted_at order_id operation_id kind code amount"
CSV_COLUMNS = f"tenant lane account party currency {ENTRY_COLUMNS} provisional"


def generate_csv_rows(result: Statement, zone: ZoneInfo) -> Iterator[dict[str, object]]:
    common_fields = asdict(result)
    for section in result.currencies:
        for row in generate_section_rows(result, section, zone):
            yield {**common_fields, "currency": section.currency, **row}


def generate_section_rows(
    result: Statement, section: CurrencyStatement, zone: ZoneInfo
) -> Iterator[dict[str, object]]:
    """Yields the opening balance, the entries and the closing balance, with times in `zone`."""

    def build_balance_row(kind: str, timestamp: datetime, amount: int) -> dict[str, object]:
        fields = {"posted_at": format_local_time(timestamp, zone), "kind": kind, "amount": amount}
        return {**dict.fromkeys(ENTRY_COLUMNS.split()), **fields}

    yield build_balance_row("opening_balance", result.start, section.opening_balance)
    for entry in section.entries:
        yield {**asdict(entry), "posted_at": format_local_time(entry.posted_at, zone)}
    yield build_balance_row("closing_balance", result.end, section.closing_balance)


def format_local_time(timestamp: datetime, zone: ZoneInfo) -> str:
    return timestamp.astimezone(zone).isoformat(timespec="seconds").replace("+00:00", "Z")
