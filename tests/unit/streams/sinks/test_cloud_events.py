"""Checks a sink's filters and the envelope of its events."""

import json
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from orderlane.schemas.outcome import Outcome, Posting
from orderlane.streams.sinks.cloud_events import EventEncoder
from orderlane.streams.sinks.config import TopicConfig

OUTCOME = Outcome(
    tenant="t",
    lane="l",
    order_id="o",
    merchant_id="m",
    version=2,
    action="F-READY",
    state="ready",
    status="applied",
    detail="",
    tip=100,
    partition=0,
    offset=1,
    sequence=2,
    namespace="ns",
    at=datetime(2027, 1, 4, 12, tzinfo=UTC),
)


def encode_event(outcome=OUTCOME, **keys):
    body = EventEncoder(TopicConfig(start="latest", topic="t", **keys)).encode_event(outcome)
    return body and json.loads(body)


def test_event_is_a_cloud_event_with_the_outcome_as_data():
    event = encode_event()
    assert event.pop("data")["tip"] == 100
    assert event == {
        "specversion": "1.0",
        "id": OUTCOME.idempotency_key,
        "source": "/orderlane/ns",
        "type": "orderlane.outcome.f-ready",
        "subject": "o",
        "time": "2027-01-04T12:00:00Z",
        "datacontenttype": "application/json",
    }
    for order_id in None, "a\nb":
        assert "subject" not in encode_event(replace(OUTCOME, order_id=order_id))


@pytest.mark.parametrize("key", ["tenant", "lane", "merchant", "action", "state"])
def test_every_filter_must_match(key):
    filters = {"tenant": ("t",), "lane": ("x", "l"), "merchant": ("x", "m")}
    filters |= {"action": ("F-READY",), "state": ("ready",)}
    assert encode_event(**filters)
    assert encode_event(**filters | {key: ("x",)}) is None


def test_merchant_view_is_the_default_with_a_merchant_filter():
    postings = [Posting("merchant", "m", 5), Posting("courier", "m", 7)]
    outcome, filters = replace(OUTCOME, postings=postings), {"tenant": ("t",), "merchant": ("m",)}
    data = encode_event(outcome, **filters)["data"]
    assert data["postings"] == [{"account": "merchant", "party": "m", "amount": 5}]
    assert "tip" not in data
    assert encode_event(outcome, view="full", **filters) == encode_event(outcome)
    assert encode_event(replace(outcome, merchant_id=None, order_id=None), **filters)


def test_oversized_event_is_sent_without_data():
    event = encode_event(replace(OUTCOME, metadata={"key": "\x01" * 200_000}))
    assert (event["id"], event["subject"]) == (OUTCOME.idempotency_key, "o")
    assert "data" not in event
