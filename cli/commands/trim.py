"""The `trim` command, and the text of its plan."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from ... import streams
from ...streams.settings import Settings
from ..options import Json, Timeout, Yes, parse_duration, require_confirmation
from ..render import format_count, format_plain_text, print_json
lazy from ...streams.admin.retention.trim_plan import TrimPlan

Checkpoints = Annotated[
    str, Option("--from", metavar="LOCATION", help="The directory or URL of the checkpoints.")
]
Keep = Annotated[str, Option(metavar="30d", help="Keep the records younger than this.")]


def trim(
    settings: Settings,
    from_location: Checkpoints,
    keep: Keep,
    yes: Yes = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Delete old records that two checkpoints cover. Requires a running processor."""

    def confirm_plan(plan: TrimPlan) -> bool:
        lines = map(format_plain_text, _generate_plan_lines(plan))
        print(*lines, sep="\n", file=sys.stderr if json else sys.stdout, flush=True)
        return require_confirmation(yes or not plan.offset_count)

    result = streams.trim(
        from_location,
        keep=parse_duration("--keep", keep),
        confirm=confirm_plan,
        timeout=timeout,
        settings=settings,
    )
    if json:
        print_json([result])
        return
    print(f"{format_count(result.offset_count, 'record')} deleted")
    if (kept_count := result.plan.offset_count - result.offset_count) > 0:
        print(f"{format_count(kept_count, 'record')} of the plan kept; run trim again to see why")


def _generate_plan_lines(plan: TrimPlan) -> Iterator[str]:
    yield f"Trim plan, for records appended before {plan.cutoff_time:%Y-%m-%dT%H:%M:%SZ}:"
    yield from (f"  covered by checkpoint {name}" for name in plan.checkpoints)
    yield from (f"  ignored: {reason}" for reason in plan.ignored_checkpoints)
    for cut in plan.cuts:
        action = "delete nothing"
        if cut.offset_count:
            action = f"delete offsets {cut.start_offset} to {cut.cut_offset - 1}"
        suffix = "" if cut.limits else "; --keep retains the rest"
        yield f"  {cut.topic} partition {cut.partition}: {action}{suffix}"
        for limit in cut.limits:
            subject = f"{limit.kind.replace('_', ' ')} {limit.name}"
            yield f"    held at offset {limit.offset} by {subject}; {limit.hint}"
