"""The `payouts` command."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from typing import Annotated, Literal

from typer import Option

from ... import streams
from ...schemas.times import format_timestamp, to_micros
from ...streams.settings import Settings
from ..options import Json, Timeout, TimeZone, Yes, require_confirmation
from ..render import format_count, print_table
from .audit import report_result
lazy from ...projector.queries.payout_plan import PayoutPlan

_COLUMNS = "lane account party currency amount"
_THROUGH_HELP = "The last day to pay, an instant, or now."
_ALREADY_PAID_HELP = "Only record what SQL paid through the date, cutting by this column."
_NOTHING_PAID_HELP = "State that no settlement from before the upgrade was paid."


def payouts(
    settings: Settings,
    tenant: Annotated[str, Option(help="The tenant of the parties.")],
    through: Annotated[str, Option(metavar="DATE", help=_THROUGH_HELP)],
    time_zone: TimeZone = "UTC",
    already_paid: Annotated[
        Literal["at", "recorded_at"] | None, Option(help=_ALREADY_PAID_HELP)
    ] = None,
    nothing_paid: Annotated[bool, Option("--nothing-paid", help=_NOTHING_PAID_HELP)] = False,
    yes: Yes = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Pay what merchants and couriers are owed. Requires a running processor."""

    def confirm_plan(plan: PayoutPlan) -> bool:
        with redirect_stdout(sys.stderr if json else sys.stdout):
            _print_plan(plan)
        return require_confirmation(yes or not (plan.payouts or plan.sets_marker))

    result = streams.payouts(
        tenant,
        through=through,
        confirm=confirm_plan,
        time_zone=time_zone,
        already_paid=already_paid,
        nothing_paid=nothing_paid,
        timeout=timeout,
        settings=settings,
    )
    if not json:
        print(f"{format_count(result.applied, 'payout')} applied")
        if result.duplicates:
            print(f"{format_count(result.duplicates, 'payout')} already applied by another run")
        if result.unpaid:
            print(f"{format_count(len(result.unpaid), 'payout')} not applied; rerun the command:")
            print_table(result.unpaid, f"{_COLUMNS} reason detail", limit=None)
    report_result(result, result.passed, json)


def _print_plan(plan: PayoutPlan) -> None:
    subject = "Historical payouts, which move no money," if plan.historical else "Payouts"
    print(f"{subject} for entries before {format_timestamp(to_micros(plan.end))}:")
    print_table(plan.payouts, _COLUMNS, limit=None)
    totals = Counter[str]()
    for payout in plan.payouts:
        totals[payout.currency] += payout.amount
    for currency, amount in sorted(totals.items()):
        print(f"total: {amount:,} minor units of {currency}")
    if not totals:
        print("none")
    if plan.withheld:
        print(f"withheld: {format_count(len(plan.withheld), 'payout')}")
    if plan.sets_marker:
        print("Later runs for this tenant will need neither --already-paid nor --nothing-paid.")
    sys.stdout.flush()
