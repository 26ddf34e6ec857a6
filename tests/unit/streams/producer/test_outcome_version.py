"""Tests how producers treat ledger decisions, and edges that have a ledger action's name."""

from contextlib import closing

import pytest

from orderlane import streams
from orderlane.schemas.errors import InvalidDecision, SendError
from orderlane.schemas.lifecycle.catalog import get_cached_catalog, get_shipped_catalog
from orderlane.schemas.messages.control import Configuration
from orderlane.streams.producer import outcome_version
from orderlane.streams.producer.outbox import leader, storage
from orderlane.streams.producer.outbox.tables import NewRow
from orderlane.streams.producer.outcome_version import OutcomeVersionError, OutcomeVersionGate
from orderlane.streams.producer.validation import DecisionValidator
from tests.support.decisions import HAPPY_PATH, TERMS, build_decision, build_decisions
from tests.support.lifecycles import FOOD, LAUNDRY

FEE = {"code": "fee", "payer": "customer", "payee": "platform"}
PAYMENT = {"merchant_id": "m", "currency": "EUR", "amount": 5}
LEDGER_DECISIONS = [
    build_decision("F-SUBMIT", tax=1),
    build_decision("F-SUBMIT", lines=[TERMS["lines"][0] | {"name": "Ramen"}]),
    build_decision("F-CANCEL-C", charges=[FEE | {"amount": 1}]),
    build_decision("F-PAY-PARTIAL", discount=1),
    build_decision("F-PAY-PARTIAL", discount=1, merchant_id="m"),
    build_decision("F-READY", attributes={"bag": "1"}),
    build_decision("F-READY", ready_at="2030-01-01T00:00:00Z"),
    build_decision("F-READY", actor="merchant", merchant_id="m"),
    build_decision("AMEND", tip=1),
    build_decision("ADJUST", charges=[FEE | {"amount": 1}]),
    build_decision("PAYOUT", None, **PAYMENT),
    build_decision("PAY-IN", None, **PAYMENT),
    build_decision("PAYOUT-FAILED", None, payout_id="p"),
]


def encode_for_client(decision):
    validator = DecisionValidator(get_shipped_catalog(), "decision", partial=True)
    return validator.validate_and_encode(None, decision)[1]


@pytest.mark.parametrize("decision", LEDGER_DECISIONS, ids=lambda decision: decision["action"])
@pytest.mark.parametrize("rules_version", [1, 2])
def test_send_and_the_outbox_name_the_command(decision, rules_version, monkeypatch):
    configuration = Configuration(1, (FOOD,), rules_version)
    monkeypatch.setattr(outcome_version, "read_producer_configuration", lambda *_: configuration)
    validator = DecisionValidator(get_shipped_catalog(), "line", rules_version=rules_version)

    with pytest.raises(InvalidDecision, match="orderlane init --outcome-version 2"):
        validator.validate_and_encode(1, decision)
    error = OutcomeVersionGate(None, configuration).find_error(encode_for_client(decision))
    assert "orderlane init --outcome-version 2" in str(error)


def test_the_gate_passes_other_decisions_without_a_cluster():
    gate = OutcomeVersionGate(None, Configuration(1, (FOOD,), 2))
    decisions = build_decisions([*HAPPY_PATH, "F-PAY-PARTIAL", "REFUND"], order_id="PAYOUT-1")

    assert not any(gate.find_error(encode_for_client(decision)) for decision in decisions)


@pytest.mark.parametrize(
    ("error", "expected_lanes"), [(OutcomeVersionError(), ["other"]), (SendError("failed"), [])]
)
def test_only_a_failed_lane_limits_the_look_ahead(error, expected_lanes, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_LOOK_AHEAD", 2)
    monkeypatch.setattr(leader.time, "monotonic", lambda: 0)
    outbox = storage.Storage(streams.Settings(outbox=f"sqlite:///{tmp_path}/outbox.sqlite"))
    retries = leader.RetryScheduler(None)
    with closing(outbox.database):
        lanes = "blocked", "blocked", "other"
        outbox.insert_rows([NewRow(index, lane, 1, b"x") for index, lane in enumerate(lanes)])
        retries.record_failures([(outbox.read_batch([])[0], error)])

        rows = outbox.read_batch(retries.get_blocked_lanes())

    assert [row.lane for row in rows] == expected_lanes


@pytest.mark.parametrize("action", ["AMEND", "ADJUST", "PAYOUT", "PAYOUT-FAILED", "PAY-IN"])
def test_a_client_accepts_an_edge_that_has_the_name_of_a_ledger_action(action, caplog):
    fulfilled = [{"sku": "ramen", "quantity": 1}]
    for fields in {}, {"courier_id": "c", "expected_version": 1}, {"fulfilled": fulfilled}, TERMS:
        assert encode_for_client(build_decision(action, **fields))
    assert encode_for_client(
        streams.Transition(operation_id="k", lane="mitte", order_id="o", action=action)
    )
    assert f"unless a lifecycle has an edge named {action}" in caplog.text


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        (streams.Amend(operation_id="k", lane="mitte", order_id="o"), "changes nothing"),
        (build_decision("AMEND", tip=1, promotion="p"), "promotion is invalid"),
        (build_decision("ADJUST", charges=[FEE | {"rate_bps": 1}]), "rate_bps is invalid"),
        (build_decision("PAYOUT", **PAYMENT), "order_id is invalid"),
        (build_decision("PAYOUT", None, currency="EUR", amount=5), "exactly one of"),
        (build_decision("PAYOUT-FAILED", None), "payout_id is missing"),
    ],
)
def test_a_client_rejects_a_ledger_action_that_no_edge_could_accept(decision, message):
    with pytest.raises(InvalidDecision, match=message):
        encode_for_client(decision)


def test_a_payout_can_use_the_custom_currency_of_any_lifecycle():
    validator = DecisionValidator(
        get_cached_catalog((FOOD, f'currencies = ["PTS"]\n{LAUNDRY}')), "line"
    )
    payout = build_decision("PAYOUT", None, **PAYMENT)

    assert validator.validate_and_encode(1, payout | {"currency": "PTS"})
    with pytest.raises(InvalidDecision, match="not in ISO 4217"):
        validator.validate_and_encode(1, payout | {"currency": "ZZZ"})
