"""The incident response commands: `resume`, `cleanup`, `dead-letters`, `skip` and `adopt`."""

import sys
from functools import partial
from typing import Annotated, TextIO

import typer
from typer import Argument, Option

from ... import streams
from ...schemas.outcome import PARKED
from ...streams.settings import Settings
from ..options import (
    Json,
    Lane,
    RequiredTenant,
    Tenant,
    Timeout,
    Yes,
    parse_duration,
    parse_time,
    require_confirmation,
)
from ..render import format_count, format_plain_text, print_rows
from .audit import print_verification, report_result
lazy from ...projector.queries.cleanup_plan import CleanupPlan, SkippedOrder
lazy from ...streams.admin.dead_letter_standing import ANSWERED, RESENT

IdleFor = Annotated[str | None, Option(metavar="2h", help="Minimum idle time of an order.")]
At = Annotated[str | None, Option(metavar="TIME", help="Decision timestamp. Default: now.")]
Partition = Annotated[int, Option(metavar="P", help="The halted partition.")]


def resume(
    settings: Settings,
    operation: Annotated[str | None, Argument(help="A parked operation's id.")] = None,
    all: Annotated[bool, Option("--all", help="Each order's first parked operation.")] = False,
    tenant: Tenant = None,
    lane: Lane = None,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Retry a parked operation, after verifying that it had no effect."""
    results = streams.resume(
        operation, all=all, tenant=tenant, lane=lane, timeout=timeout, settings=settings
    )
    columns = "tenant lane operation_id status reason detail"
    print_rows(results, columns, json, "no parked operations")
    if any(result.status == PARKED for result in results):
        raise typer.Exit(1)


def cleanup(
    settings: Settings,
    tenant: RequiredTenant,
    lane: Lane = None,
    order: Annotated[str | None, Option(metavar="ID", help="Only this order.")] = None,
    idle_for: IdleFor = None,
    all: Annotated[bool, Option("--all", help="All orders, including scheduled.")] = False,
    at: At = None,
    yes: Yes = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Move abandoned orders to a terminal state. Requires a running processor."""

    def confirm_plan(plan: CleanupPlan) -> bool:
        _print_plan(plan, sys.stderr if json else sys.stdout)
        return require_confirmation(yes or not (plan.orders or plan.waiting or plan.parked))

    result = streams.cleanup(
        tenant,
        confirm=confirm_plan,
        lane=lane,
        order_id=order,
        idle_for=None if idle_for is None else parse_duration("--idle-for", idle_for),
        all=all,
        at=None if at is None else parse_time("--at", at),
        timeout=timeout,
        settings=settings,
    )
    if not json:
        print(f"{format_count(result.applied, 'decision')} applied")
        if result.verification:
            for change in result.changed_orders:
                label, state = _format_order(change), change.state or "not created"
                print(f"skipped: {label} changed after planning; its state is {state}")
            for cash_order in result.cash_orders:
                subject = f"{_format_order(cash_order)} is {cash_order.state}"
                hint = "capture or fail the payment yourself; until then, the check below fails"
                print(f"skipped: {subject} and its cash may have been collected; {hint}")
            print_verification(result.verification, ready=result.at_rest)
    report_result(result, bool(result.verification and result.verification.passed), json)


def dead_letters(
    settings: Settings,
    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="Only these, such as 3:120.")
    ] = None,
    reason: Annotated[str | None, Option(help="Only this reason.")] = None,
    only_open: Annotated[bool, Option("--open", help="Only those not dismissed.")] = False,
    resend: Annotated[bool, Option("--resend", help="Resend the decodable records.")] = False,
    dismiss: Annotated[bool, Option("--dismiss", help="Stop warning about the records.")] = False,
    all: Annotated[bool, Option("--all", help="With --dismiss: every dead letter.")] = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """List, resend or dismiss the records that contained no valid decision."""
    rows = streams.dead_letters(
        ids or None,
        reason=reason,
        only_open=only_open,
        resend=resend,
        dismiss=dismiss,
        all=all,
        timeout=timeout,
        settings=settings,
    )
    generation = "generation" if any(row.generation for row in rows) else ""
    columns = f"partition offset {generation} reason standing dismissed_at lane operation_id detail"
    is_filtered = ids or reason is not None or only_open
    print_rows(rows, columns, json, f"no {'matching ' if is_filtered else ''}dead letters")
    if resend and ids and any(row.standing not in (RESENT, ANSWERED) for row in rows):
        raise typer.Exit(1)


def skip(settings: Settings, partition: Partition, yes: Yes = False, json: Json = False) -> None:
    """Skip offsets that were deleted before they were applied."""
    confirm = partial(require_confirmation, yes)
    interventions = streams.skip(partition, confirm=confirm, settings=settings)
    print_rows(interventions, "kafka_partition generation detail", json)


def adopt(settings: Settings, yes: Yes = False, json: Json = False) -> None:
    """Switch the namespace to a recreated topic or another cluster."""
    interventions = streams.adopt(confirm=partial(require_confirmation, yes), settings=settings)
    print_rows(interventions, "kafka_partition generation detail", json)


def _print_plan(plan: CleanupPlan, file: TextIO) -> None:
    lines = [f"{format_count(total, 'order')} in {state}" for state, total in plan.orders.items()]
    for label, amounts in ("holds released", plan.released), ("payments reversed", plan.reversed):
        for currency, amount in amounts.items():
            lines.append(f"{label}: {amount:,} minor units of {currency}")
    for status, total in ("waiting", plan.waiting), ("parked", plan.parked):
        lines += [format_count(total, f"{status} operation")] if total else []
    lines = [format_plain_text(line) for line in lines or ["nothing"]]
    for order in plan.cash_orders:
        lines.append(f"stays open: cash {_format_order(order)}, in {order.state}")
    print("Cleanup plan:", *lines, sep="\n  ", file=file, flush=True)


def _format_order(order: SkippedOrder) -> str:
    return format_plain_text(f"order {order.order_id} in lane {order.lane}")
