"""Selects a sink's outcomes, and encodes each as a CloudEvents 1.0 event in JSON."""

import logging
import math
from datetime import datetime

import msgspec
from msgspec import Struct

from ...schemas.messages.terms import MERCHANT
from ...schemas.outcome import Outcome
from ..api.callers import Caller
from ..api.visibility import can_see_event, select_outcome_fields
from .config import SinkConfig

CONTENT_TYPE = "application/cloudevents+json"
MAX_EVENT_BYTES = 900_000
"""A larger event would not fit in a Kafka record, and would block its partition forever."""

_encode_json = msgspec.json.Encoder().encode

log = logging.getLogger("orderlane")


class _CloudEvent(Struct, kw_only=True, omit_defaults=True):
    specversion: str
    id: str
    source: str
    type: str
    subject: str | None = None
    time: datetime
    datacontenttype: str
    data: object = None


class EventEncoder:
    def __init__(self, config: SinkConfig) -> None:
        filters = {key: getattr(config, key) for key in ("tenant", "lane", "action", "state")}
        self._filters = [(key, frozenset(names)) for key, names in filters.items() if names]
        self._has_merchant_view = config.has_merchant_view
        self._merchants = {
            merchant_id: Caller(tenant, "merchant", None, merchant_id, math.inf)
            for tenant in config.tenant or ()
            for merchant_id in config.merchant or ()
        }

    def encode_event(self, outcome: Outcome) -> bytes | None:
        """Returns the event for the applied `outcome`, or None if a filter excludes `outcome`."""
        for field, names in self._filters:
            if getattr(outcome, field) not in names:
                return None
        if not self._merchants:
            return _encode_event(outcome, outcome)
        if (merchant := self._find_merchant(outcome)) is None:
            return None
        data = select_outcome_fields(merchant, outcome) if self._has_merchant_view else outcome
        return _encode_event(outcome, data)

    def _find_merchant(self, outcome: Outcome) -> Caller | None:
        payees = (entry.party for entry in outcome.postings or () if entry.account == MERCHANT)
        for merchant_id in (outcome.merchant_id, *payees):
            merchant = self._merchants.get(merchant_id or "")
            if merchant and can_see_event(merchant, outcome):
                return merchant
        return None


def _encode_event(outcome: Outcome, data: object) -> bytes:
    order_id = outcome.order_id
    event = _CloudEvent(
        specversion="1.0",
        id=outcome.idempotency_key,
        source=f"/orderlane/{outcome.namespace}",
        type=f"orderlane.outcome.{(outcome.action or '').lower()}",
        # CloudEvents forbids control characters in an attribute.
        subject=order_id if order_id and order_id.isprintable() else None,
        time=outcome.at,
        datacontenttype="application/json",
        data=data,
    )
    if len(body := _encode_json(event)) <= MAX_EVENT_BYTES:
        return body
    message = "event %s has %d bytes and the limit is %d; omitting its data"
    log.warning(message, event.id, len(body), MAX_EVENT_BYTES)
    event.data = None
    return _encode_json(event)
