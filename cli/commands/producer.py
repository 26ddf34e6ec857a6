"""The `send` and `outbox` commands, which publish decisions."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Annotated

from msgspec.structs import asdict
from typer import Argument, Option

from ... import streams
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.outcome import APPLIED, ORDER_ARCHIVED, REJECTED, Outcome
from ...streams.settings import Settings
from ..options import Json, Timeout
from ..render import MAX_ROWS, format_count, format_plain_text, print_json, print_table
lazy from ...streams.kafka.cluster import Cluster
lazy from ...streams.kafka.topics import require_topics
lazy from ...streams.producer.outbox.inspection import Outbox

_ARCHIVED_NOTICE = (
    f"{ORDER_ARCHIVED}: these decisions had no effect now. If one was sent before, its first "
    "outcome stands, and is in the archive."
)

Adopt = Annotated[bool, Option("--adopt", help="Bind the outbox to the configured Kafka cluster.")]


def send(
    settings: Settings,
    file: Annotated[str, Argument(help="JSON Lines or one JSON array. - is standard input.")],
    wait: Annotated[bool, Option("--wait", help="Print the outcomes.")] = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """Send decisions. A file with any error sends nothing."""
    source = sys.stdin.buffer if file == "-" else file
    result = streams.send(source, wait=wait, timeout=timeout, settings=settings)
    if not wait:
        _print_count("sent", result.count, json)
    elif json:
        print_json(result.outcomes)
    else:
        _print_outcomes(result.outcomes)


def outbox(
    settings: Settings,
    outbox: Annotated[
        str | None, Option(metavar="URL", help="SQLite or PostgreSQL. [ORDERLANE_OUTBOX]")
    ] = None,
    rejected: Annotated[bool, Option("--rejected", help="Select the rejected decisions.")] = False,
    count_only: Annotated[bool, Option("--count", help="Print only the row count.")] = False,
    remove: Annotated[
        list[int] | None,
        Option(min=1, max=2**62, metavar="N", help="Remove this row. May be repeated."),
    ] = None,
    send: Annotated[bool, Option("--send", help="Send the stored decisions.")] = False,
    adopt: Adopt = False,
    timeout: Timeout = None,
    json: Json = False,
) -> None:
    """List, count, send or remove the decisions in the producers' outbox."""
    settings = replace(settings, outbox=outbox or settings.outbox)
    if send + count_only + adopt + bool(remove) > 1 or ((send or adopt) and rejected):
        raise InputError(
            "--count, --remove, --send and --adopt are mutually exclusive, "
            "and --rejected is valid only with --count or --remove"
        )
    # Create only the default outbox, so that a mistyped URL is not reported as empty.
    with streams.Outbox(settings, create=not settings.outbox) as store:
        if send:
            _flush_outbox(settings, store, timeout, json)
        elif adopt:
            store.adopt()
            _print_count("adopted", store.count(), json)
        elif remove:
            removed_count = (store.discard if rejected else store.remove)(remove)
            _print_count("removed", removed_count, json)
            if missing_count := len(set(remove)) - removed_count:
                row_text = format_count(missing_count, "row")
                raise InputError(f"--remove {remove[:20]}: {row_text} not found in the outbox")
        elif count_only:
            print(store.count(rejected=rejected))
        elif json:
            print_json(store.rejected() if rejected else store.rows())
        else:
            _print_outbox_rows(store, rejected)


def _print_outcomes(outcomes: Sequence[Outcome]) -> None:
    """Prints the outcomes, then their counts by status.

    With more than `MAX_ROWS` outcomes, lists only the first `MAX_ROWS` that were not applied.
    """
    counts, rows = Counter[tuple[str, str | None, bool]](), list[dict[str, object]]()
    fits_in_table = len(outcomes) <= MAX_ROWS
    for outcome in outcomes:  # Iterate only once, because `outcomes` is decoded from a file.
        counts[outcome.status, outcome.reason, outcome.duplicate] += 1
        if len(rows) < MAX_ROWS and (fits_in_table or outcome.status != APPLIED):
            rows.append(asdict(outcome))
    for row in rows:
        row["duplicate"] = "yes" if row["duplicate"] else None
        if row["status"] == APPLIED:
            row["detail"] = None
    print_table(rows, "operation_id action order_id status duplicate state reason winner detail")
    summary = ", ".join(
        f"{total:,} {status}{f' ({reason})' if reason else ''}{' before' if is_duplicate else ''}"
        for (status, reason, is_duplicate), total in counts.most_common()
    )
    print(summary or "sent 0 decisions")
    if counts[REJECTED, ORDER_ARCHIVED, False]:
        print(_ARCHIVED_NOTICE)


def _flush_outbox(settings: Settings, store: Outbox, timeout: float | None, json: bool) -> None:
    require_topics(Cluster(settings))
    stored_count, rejected_count = store.count(), store.count(rejected=True)
    client = streams.Client(settings)
    try:
        unsent_count = client.flush(timeout)
    finally:
        client.close(0)
    rejected_count = store.count(rejected=True) - rejected_count
    _print_count("sent", max(stored_count - unsent_count - rejected_count, 0), json)
    if unsent_count or rejected_count > 0:
        raise OrderlaneError(
            f"--send failed: {unsent_count:,} decisions unsent, {rejected_count:,} rejected"
        )


def _print_count(verb: str, decision_count: int, json: bool) -> None:
    if json:
        print_json([{verb: decision_count}])
    else:
        print(f"{verb} {format_count(decision_count, 'decision')}")


def _print_outbox_rows(store: Outbox, rejected: bool) -> None:
    decision_fields = "lane", "operation_id", "action", "order_id"
    rows = [
        asdict(row) | {name: row.decision.get(name) for name in decision_fields}
        for row in islice(store.rejected() if rejected else store.rows(), MAX_ROWS)
    ]
    print_table(rows, "sequence stored_at phase lane operation_id action order_id error")
    unsent_count, rejected_count = store.count(), store.count(rejected=True)
    is_truncated = (rejected_count if rejected else unsent_count) > len(rows)
    hint = "; --json prints all rows" if is_truncated else ""
    print(f"{format_count(unsent_count, 'decision')} unsent, {rejected_count:,} rejected{hint}")
    if unsent_count and (last_error := store.get_last_error()):
        print(f"last send error: {format_plain_text(last_error)}")
