"""The `forward` command, which delivers events to sinks and manages the failed events."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ... import streams
from ...schemas.errors import InputError, OrderlaneError
from ...streams.settings import Settings
from ..options import Json
from ..render import format_count, print_json, print_rows
from .services import LogFormat, MetricsHost, MetricsPort, configure_service_process
lazy from ...streams.sinks.failed_event_store import FailedEvent
lazy from ...streams.sinks.failed_events import EventIds
lazy from ...streams.sinks.forwarder import check_sinks

_SINK_HELP = "Only this sink. Can be repeated."
_RESEND_HELP = "Send a failed event again. Can be repeated."
_DISCARD_HELP = "Remove a failed event without sending it. Can be repeated."
_FILTER_KEYS = ("tenant", "lane", "merchant", "action", "state")

Check = Annotated[bool, Option("--check", help="Validate the file and the secrets, and exit.")]
ListFailed = Annotated[bool, Option("--list-failed", help="List the events that were set aside.")]


def forward(
    settings: Settings,
    file: Annotated[Path, Argument(metavar="FILE", help="A TOML file of sinks.")],
    sink: Annotated[list[str] | None, Option(metavar="NAME", help=_SINK_HELP)] = None,
    check: Check = False,
    list_failed: ListFailed = False,
    resend: Annotated[list[str] | None, Option(metavar="ID|all", help=_RESEND_HELP)] = None,
    discard: Annotated[list[str] | None, Option(metavar="ID|all", help=_DISCARD_HELP)] = None,
    json: Json = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: LogFormat = None,
) -> None:
    """Deliver applied outcomes to webhooks and JSON topics."""
    mode_count = sum(map(bool, (check, list_failed, resend, discard)))
    if mode_count > 1:
        raise InputError("pass only one of --check, --list-failed, --resend and --discard")
    if json and not mode_count:
        raise InputError("--json needs --check, --list-failed, --resend or --discard")
    names = sink or None
    if check:
        _print_sinks(file, names, json)
    elif list_failed:
        events = streams.list_failed_events(file, sinks=names, settings=settings)
        _print_events(events, json, "No event is set aside.")
    elif resend:
        _resend_events(file, _parse_ids(resend), names, json, settings)
    elif discard:
        ids = _parse_ids(discard)
        events = streams.discard_failed_events(file, ids, sinks=names, settings=settings)
        if json:
            print_json([events])
        else:
            print(f"Discarded {format_count(len(events), 'event')}.")
    else:
        streams.forward(
            file,
            sinks=names,
            metrics_port=metrics_port,
            metrics_host=metrics_host,
            stop=configure_service_process(log_format),
            settings=settings,
        )


def _parse_ids(values: list[str]) -> EventIds:
    return "all" if "all" in values else values


def _print_sinks(file: Path, names: list[str] | None, json: bool) -> None:
    rows = [
        {"sink": name, "destination": config.destination, "start": config.start}
        | {key: list(getattr(config, key) or ()) for key in _FILTER_KEYS}
        | {"view": "merchant" if config.has_merchant_view else "full"}
        for name, config in check_sinks(file, names).items()
    ]
    print_rows(rows, " ".join(rows[0]), json)


def _print_events(events: list[FailedEvent], json: bool, empty_message: str) -> None:
    rows = [
        {"sink": entry.sink, "id": entry.id, "set_aside_at": entry.set_aside_at}
        | {"type": entry.event["type"], "order": entry.event.get("subject"), "error": entry.error}
        for entry in events
    ]
    print_rows(
        events if json else rows, "sink id set_aside_at type order error", json, empty_message
    )


def _resend_events(
    file: Path, ids: EventIds, names: list[str] | None, json: bool, settings: Settings
) -> None:
    result = streams.resend_failed_events(file, ids, sinks=names, settings=settings)
    if json:
        print_json([result])
    else:
        print(f"Delivered {format_count(len(result.delivered), 'event')}.")
        if result.failed:
            _print_events(result.failed, json, "")
    if result.failed:
        raise OrderlaneError(f"could not deliver {format_count(len(result.failed), 'event')}")
