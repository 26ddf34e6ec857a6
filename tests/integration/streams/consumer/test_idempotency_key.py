"""`Outcome.idempotency_key` identifies one outcome among all namespaces."""

from hashlib import sha256

import pytest
from msgspec.structs import replace

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.schemas.outcome import decode_outcome
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import Deployment
from tests.support.subscribers import consume_all_outcomes

SUBMIT = build_decision(
    "F-SUBMIT", lane=find_lane_for_partition(0), operation_id="k", at="2027-01-01T00:00:00Z"
)


def test_identical_outcomes_of_two_namespaces_have_different_keys(ns, servers):
    with Deployment(servers) as other:
        other.init()
        [first], [second] = ns.send_and_process([SUBMIT]), other.send_and_process([SUBMIT])

    assert replace(second, namespace=first.namespace, posted_at=first.posted_at) == first
    assert first.idempotency_key != second.idempotency_key
    assert first.idempotency_key == sha256(f"{ns.name}:0:2:k".encode()).hexdigest()[:32]
    with pytest.raises(InputError, match="needs the namespace"):
        _ = decode_outcome(ns.read_outcome_values(0)[1]).idempotency_key


def test_every_outcome_api_returns_the_same_key(ns, tmp_path):
    outbox = f"sqlite:///{tmp_path}/outbox.sqlite"
    with ns.run_worker_thread(), streams.Client(ns.settings, outbox=outbox) as client:
        outcomes = [client.submit(SUBMIT).outcome(90)]
        outcomes += ns.send([SUBMIT | {"operation_id": "k2", "order_id": "o2"}], wait=True).outcomes
    tail_outcomes = streams.tail(start="earliest", follow=False, settings=ns.settings)

    keys = [outcome.idempotency_key for outcome in outcomes]
    assert [outcome.idempotency_key for outcome in tail_outcomes] == keys
    assert [outcome.idempotency_key for outcome in consume_all_outcomes(ns)] == keys
    assert len(set(keys)) == 2
