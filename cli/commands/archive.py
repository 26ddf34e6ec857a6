"""The `archive` command."""

import sys
from typing import Annotated

from typer import Option

from ... import streams
from ...schemas.times import format_timestamp, to_micros
from ...streams.settings import Settings
from ..options import Json, Timeout, Yes, parse_duration, require_confirmation
from ..render import format_count, format_plain_text, print_json
lazy from ...streams.admin.retention.archive import ArchivePlan

_OLDER_THAN_HELP = "Minimum time since an order's last change."


def archive(
    settings: Settings,
    to: Annotated[str, Option(metavar="LOCATION", help="A directory, or a URL such as s3://.")],
    older_than: Annotated[str, Option(metavar="400d", help=_OLDER_THAN_HELP)],
    yes: Yes = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Move finished orders from PostgreSQL to Parquet. Requires a running processor."""

    def confirm_plan(plan: ArchivePlan) -> bool:
        lines = map(format_plain_text, _describe_plan(plan))
        print("Archive plan:", *lines, sep="\n  ", file=sys.stderr if json else None, flush=True)
        return require_confirmation(yes or not (plan.orders or plan.unfinished_batches))

    result = streams.archive(
        to,
        older_than=parse_duration("--older-than", older_than),
        confirm=confirm_plan,
        timeout=timeout,
        settings=settings,
    )
    if json:
        print_json([result])
        return
    orders, facts = format_count(result.orders, "order"), format_count(result.facts, "fact")
    print(f"archived {orders} with {facts}, in {result.size:,} bytes")
    if result.skipped:
        print(f"skipped {format_count(result.skipped, 'order')} that changed after the export")


def _describe_plan(plan: ArchivePlan) -> list[str]:
    orders, facts = format_count(plan.orders, "finished order"), format_count(plan.facts, "fact")
    cutoff = format_timestamp(to_micros(plan.cutoff))
    lines = [f"{orders} with {facts}, unchanged since {cutoff}"]
    if plan.orders:
        lines.append(f"written to {plan.location} without personal data, then deleted")
    if plan.unfinished_batches:
        lines.append(f"batches of an interrupted run to finish first: {plan.unfinished_batches:,}")
    if plan.oversized_orders:
        orders = format_count(plan.oversized_orders, "order")
        lines.append(f"not archived: {orders} with too many facts for one transaction")
    if plan.orders_elsewhere:
        orders = format_count(plan.orders_elsewhere, "earlier order")
        lines.append(
            f"warning: {orders} archived elsewhere; {plan.location} is new or empty, so a query "
            "on this location alone returns incomplete results"
        )
    return lines
