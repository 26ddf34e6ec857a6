"""The consistency checks: `verify`, `replay` and `rebuild`."""

from collections import Counter
from typing import Annotated

import typer
from msgspec import Struct
from msgspec.structs import asdict
from typer import Option

from ... import streams
from ...streams.settings import Settings
from ..options import Json, Lane, Tenant
from ..render import format_count, format_plain_text, print_json, print_table
lazy from ...streams.admin.verify import VerificationResult

Repair = Annotated[bool, Option("--repair", help="Replace the rows that differ.")]
FromLocation = Annotated[
    str | None,
    Option(
        "--from", metavar="LOCATION", help="Start from this checkpoint, or the latest one here."
    ),
]


def verify(
    settings: Settings,
    tenant: Tenant = None,
    lane: Lane = None,
    ready: Annotated[
        bool, Option("--ready", help="Also require no open order, pending operation or lag.")
    ] = False,
    json: Json = False,
) -> None:
    """Check that the stored rows are mutually consistent."""
    result = streams.verify(tenant=tenant, lane=lane, ready=ready, settings=settings)
    if not json:
        print_verification(result, ready)
    report_result(result, result.passed, json)


def replay(
    settings: Settings,
    partition: Annotated[int | None, Option(metavar="P", help="Only this partition.")] = None,
    from_offset: Annotated[int, Option(metavar="N", help="Start offset.")] = 0,
    from_location: FromLocation = None,
    json: Json = False,
) -> None:
    """Check the logs against the facts."""
    result = streams.replay(
        partition=partition, from_offset=from_offset, from_location=from_location, settings=settings
    )
    if not json:
        print_table(result.findings, "partition offset operation_id problem")
        for finding in result.unchecked:
            print(f"not checked on partition {finding.partition}: {finding.problem}")
        scope = format_count(result.records, "record")
        scope += f" and {format_count(result.outcomes, 'outcome')}"
        if result.passed:
            print(f"replay passed: {scope} agree with the facts")
        else:
            print(f"replay failed on {scope}: {format_count(len(result.findings), 'finding')}")
    report_result(result, result.passed, json)


def rebuild(
    settings: Settings,
    repair: Repair = False,
    from_location: FromLocation = None,
    json: Json = False,
) -> None:
    """Recompute every row from the logs, and compare it with the stored row."""
    result = streams.rebuild(repair=repair, from_location=from_location, settings=settings)
    if not json:
        if result.checkpoint:
            print(f"started from checkpoint {format_plain_text(result.checkpoint)}")
        columns = "table kind partition tenant lane name columns"
        if result.repaired:
            print_table(result.repaired, columns)
            row_text = format_count(len(result.repaired), "row")
            print(f"repaired {row_text}; the previous rows are in replaced_rows")
        print_table(result.differences, columns)
        if result.passed:
            outcome_text = format_count(result.outcomes, "outcome")
            print(f"rebuild passed: every row matches the {outcome_text}")
        if result.unrestored:
            print(f"partitions {result.unrestored} need a restore; run `orderlane process`")
        if result.differences:
            print(f"rebuild found {format_count(len(result.differences), 'differing row')}")
    report_result(result, result.passed, json)


def print_verification(result: VerificationResult, ready: bool) -> None:
    problems = result.findings + result.readiness_findings
    print_table(problems, "rule tenant lane order_id name problem")
    scope = f"{format_count(result.orders, 'order')} and {format_count(result.facts, 'fact')}"
    if result.passed:
        print(f"verify passed: {scope} are consistent{' and at rest' if ready else ''}")
    else:
        rule_counts = Counter(problem.rule for problem in problems).most_common()
        summary = ", ".join(f"{count:,} {rule}" for rule, count in rule_counts)
        print(f"verify failed on {scope}: {summary}")


def print_check_result(result: Struct, has_passed: bool) -> None:
    print_json([{"passed": has_passed, **asdict(result)}])


def report_result(result: Struct, has_passed: bool, json: bool) -> None:
    """Prints `result` if `json` is set, and exits with status 1 unless `has_passed`."""
    if json:
        print_check_result(result, has_passed)
    if not has_passed:
        raise typer.Exit(1)
