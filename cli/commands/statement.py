"""The `statement` command."""

import sys
from typing import Annotated
lazy from zoneinfo import ZoneInfo

from typer import Option

from ... import streams
from ...schemas.errors import InputError
from ...streams.settings import Settings
from ..options import Json, Lane, Tenant, TimeZone
from ..render import format_plain_text, print_csv, print_json, print_table
from ..statement_rows import (
    CSV_COLUMNS,
    ENTRY_COLUMNS,
    format_local_time,
    generate_csv_rows,
    generate_section_rows,
)
lazy from ...streams.admin.statement import Statement

_PROVISIONAL_NOTICE = "This statement is provisional: entries may still be posted in its period."

Start = Annotated[str, Option("--from", metavar="DATE", help="The first day, or an instant.")]
End = Annotated[str, Option("--to", metavar="DATE", help="The last day, an instant, or now.")]


def statement(
    settings: Settings,
    start: Start,
    end: End,
    merchant: Annotated[str | None, Option(metavar="ID", help="The merchant.")] = None,
    courier: Annotated[str | None, Option(metavar="ID", help="The courier.")] = None,
    tenant: Tenant = None,
    lane: Lane = None,
    currency: Annotated[str | None, Option(metavar="CODE", help="Only this currency.")] = None,
    time_zone: TimeZone = "UTC",
    json: Json = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Print a merchant's or a courier's balances, charges and payouts for a period."""
    if json and csv:
        raise InputError("specify at most one of --json and --csv")
    result = streams.statement(
        merchant_id=merchant,
        courier_id=courier,
        start=start,
        end=end,
        tenant=tenant,
        lane=lane,
        currency=currency,
        time_zone=time_zone,
        settings=settings,
    )
    if json:
        print_json([result])
    elif csv:
        print_csv(generate_csv_rows(result, ZoneInfo(time_zone)), CSV_COLUMNS)
    else:
        _print_tables(result, ZoneInfo(time_zone))
    if result.provisional:
        print(_PROVISIONAL_NOTICE, file=sys.stderr if json or csv else sys.stdout)


def _print_tables(result: Statement, zone: ZoneInfo) -> None:
    title = f"Statement of {result.account} {result.party}"
    print(format_plain_text(f"{title} (tenant {result.tenant}, lane {result.lane})"))
    print(
        f"From {format_local_time(result.start, zone)} until {format_local_time(result.end, zone)}"
    )
    for section in result.currencies:
        opening_row, *entry_rows, closing_row = generate_section_rows(result, section, zone)
        print(f"\nMinor units of {section.currency}")
        if entry_rows:
            print_table(entry_rows, ENTRY_COLUMNS, limit=None)
            print()
        print_table([opening_row, *section.totals, closing_row], "kind code amount", limit=None)
