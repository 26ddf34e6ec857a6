"""Lists, resends and discards the events that webhooks have set aside."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...schemas.errors import InputError
from ..settings import Settings
from .config import WebhookConfig, read_sinks
from .failed_event_store import FailedEvent, FailedEventStore
from .webhook_client import WebhookClient

type EventIds = Collection[str] | Literal["all"]


class ResendResult(Struct, frozen=True):
    delivered: list[FailedEvent]
    failed: list[FailedEvent]
    """The events that are still set aside, each with its new `error`."""


def list_failed_events(
    file: str | Path, *, sinks: Collection[str] | None = None, settings: Settings | None = None
) -> list[FailedEvent]:
    """Returns the events that the sinks of `file`, or only `sinks`, have set aside."""
    webhooks = _read_webhooks(file, sinks)
    return FailedEventStore(settings or Settings()).read_events(webhooks)


def resend_failed_events(
    file: str | Path,
    ids: EventIds,
    *,
    sinks: Collection[str] | None = None,
    settings: Settings | None = None,
) -> ResendResult:
    """Sends each event once more, with its `webhook-id`, to the sink's current URL.

    A delivered event is removed from the list. If a receiver is unavailable or sends Retry-After,
    its remaining events are not attempted. An id that is not in the list raises `InputError`.
    """
    webhooks = _read_webhooks(file, sinks)
    store = FailedEventStore(settings or Settings())
    events = _select_events(store.read_events(webhooks), ids)
    result = ResendResult([], [])
    for name, config in webhooks.items():
        if sink_events := [event for event in events if event.sink == name]:
            with closing(WebhookClient(name, config)) as client:
                _resend_events(client, sink_events, store, result)
    return result


def discard_failed_events(
    file: str | Path,
    ids: EventIds,
    *,
    sinks: Collection[str] | None = None,
    settings: Settings | None = None,
) -> list[FailedEvent]:
    """Removes events from the list without sending them, and returns the removed events."""
    webhooks = _read_webhooks(file, sinks)
    store = FailedEventStore(settings or Settings())
    events = _select_events(store.read_events(webhooks), ids)
    store.remove_events(events)
    return events


def _read_webhooks(file: str | Path, names: Collection[str] | None) -> dict[str, WebhookConfig]:
    sinks = read_sinks(file, names)
    return {name: config for name, config in sinks.items() if isinstance(config, WebhookConfig)}


def _select_events(events: list[FailedEvent], ids: EventIds) -> list[FailedEvent]:
    if ids == "all":
        return events
    requested_ids = {ids} if isinstance(ids, str) else set(ids)
    if unknown_ids := requested_ids - {event.id for event in events}:
        raise InputError(f"no failed event has the id {min(unknown_ids)!r}; see --list-failed")
    return [event for event in events if event.id in requested_ids]


def _resend_events(
    client: WebhookClient, events: list[FailedEvent], store: FailedEventStore, result: ResendResult
) -> None:
    delivered_events, skip_reason = [], None
    try:
        for event in events:
            if skip_reason:
                result.failed.append(replace(event, error=skip_reason))
            elif failure := client.send_event(event.id, msgspec.json.encode(event.event), Event()):
                result.failed.append(replace(event, error=failure.message))
                if failure.is_unavailable or failure.retry_after_seconds:
                    skip_reason = f"not attempted after {failure.message}"
            else:
                delivered_events.append(event)
    finally:
        store.remove_events(delivered_events)
    result.delivered.extend(delivered_events)
