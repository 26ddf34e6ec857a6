"""The `erase` command."""

import sys
from typing import Annotated, TextIO

from typer import Option

from ... import streams
from ...schemas.errors import InputError
from ...streams.settings import Settings
from ..options import Json, Lane, Timeout, Yes, require_confirmation
from ..render import format_count, print_table
from .audit import print_check_result, report_result
lazy from ...streams.admin.retention.erase import ErasurePlan, ErasureResult

_NOT_FOUND = (
    "no stored row has this customer id in the selected tenant and lanes: the id, tenant or lane "
    "is mistyped, the customer was erased before, or the customer has only archived orders"
)


def erase(
    settings: Settings,
    tenant: Annotated[str, Option(help="The customer's tenant.")],
    customer: Annotated[str, Option(metavar="ID", help="The customer's id.")],
    lane: Lane = None,
    all_lanes: Annotated[bool, Option("--all-lanes", help="Every lane of the tenant.")] = False,
    yes: Yes = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Erase a customer's personal data. Requires a running processor."""

    def confirm_plan(plan: ErasurePlan) -> bool:
        if plan.is_customer_found or plan.row_count:
            _print_plan(plan, sys.stderr if json else sys.stdout)
        return require_confirmation(yes or not plan.row_count)

    result = streams.erase(
        tenant,
        customer,
        confirm=confirm_plan,
        lane=lane,
        all_lanes=all_lanes,
        timeout=timeout,
        settings=settings,
    )
    if not result.is_customer_found:
        if json:
            print_check_result(result, False)
        elif result.plan.row_count:
            print("erased only the rows left by archived or erased orders")
        raise InputError(_NOT_FOUND)
    if not json:
        _print_result(result)
    report_result(result, result.is_complete, json)


def _print_plan(plan: ErasurePlan, output: TextIO) -> None:
    lines = [] if plan.is_customer_found else [_NOT_FOUND]
    if plan.row_count:
        counts = (
            format_count(plan.order_count, "finished order"),
            format_count(plan.fact_count, "other fact"),
            format_count(plan.dead_letter_count, "dead letter"),
            format_count(plan.replaced_row_count, "replaced row"),
        )
        lines.append(f"to erase permanently: {', '.join(counts)}")
    if count := plan.unattributed_count:
        lines.append(f"  including {format_count(count, 'row')} left by archived or erased orders")
    if count := plan.open_dead_letter_count:
        letters = format_count(count, "open dead letter")
        lines.append(f"  including {letters}, which can then never be resent")
    if plan.open_orders or plan.pending_operations:
        open_counts = (
            format_count(len(plan.open_orders), "open order"),
            format_count(len(plan.pending_operations), "pending operation"),
            format_count(plan.deferred_dead_letter_count, "dead letter"),
        )
        lines.append(f"to keep for now: {', '.join(open_counts)}")
    print(*lines, sep="\n", file=output, flush=True)


def _print_result(result: ErasureResult) -> None:
    if result.plan.row_count:
        print("erased")
    if result.open_orders:
        print("these orders are still open; run `orderlane erase` again after they end:")
        print_table(result.open_orders, "lane order_id state")
    if result.pending_operations:
        print("these operations are still pending; run `orderlane erase` again after they end:")
        print_table(result.pending_operations, "lane order_id operation_id status")
    print("copies can remain in:", *result.remaining_copies, sep="\n  ")
