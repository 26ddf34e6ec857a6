"""Tests `init --outcome-version`, and what producers do with ledger decisions until then."""

import json
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from orderlane import streams
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import InputError, NotKnownYet
from orderlane.schemas.messages.control import Configuration
from orderlane.streams.kafka import configuration
from orderlane.streams.kafka.writer import LogWriter
from tests.support.command_line import assert_command_fails, format_json_lines
from tests.support.decisions import (
    HAPPY_PATH,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_decision_end_offsets,
    recreate_topic,
)
from tests.support.lifecycles import FOOD, LAUNDRY, apply_replacements, install_lifecycle_text
from tests.support.wire import JSON, encode_as_json

COMMAND = "orderlane init --outcome-version 2"
LANES = [find_lane_for_partition(0), find_lane_for_partition(1)]
PAYOUT_EDGE_LIFECYCLE = apply_replacements(LAUNDRY, ("L-WASH", "PAYOUT"))


@pytest.fixture
def v1_ns(empty_ns, tmp_path):
    """Returns a namespace with two partitions that publishes outcome version 1."""
    assert streams.init(2, outcome_version=1, settings=empty_ns.settings).outcome_version == 1
    empty_ns.partitions = range(2)
    empty_ns.settings = replace(empty_ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite")
    return empty_ns


def run_init(ns, outcome_version=None):
    return streams.init(outcome_version=outcome_version, settings=ns.settings).outcome_version


def build_pay_in(lane):
    return build_decision("PAY-IN", None, lane, courier_id="c", currency="EUR", amount=5)


def assert_ledger_enabled(ns):
    with ns.run_worker_thread():
        outcomes = ns.send(list(map(build_pay_in, LANES)), wait=True).outcomes
    assert [(outcome.status, len(outcome.postings)) for outcome in outcomes] == [("applied", 2)] * 2


def test_send_rejects_and_the_log_dead_letters_until_the_raise(v1_ns):
    ns, lane = v1_ns, LANES[0]
    taxed_order = build_decision("F-SUBMIT", "taxed", lane, tax=175)
    lines = format_json_lines([build_decision("F-SUBMIT"), taxed_order, build_pay_in(lane)])
    assert_command_fails(
        ns.run_command("send", "/dev/stdin", input=lines), 2, "line 2: ", "line 3: ", COMMAND
    )
    assert COMMAND in ns.run_command("init").stdout
    # Under rules version 2, a partial capture's `discount` of 0 is absent, as in release 0.1.
    steps = [set_courier(), *build_decisions(HAPPY_PATH[:-2])]
    *_, capture = ns.send_and_process([*steps, build_decision("F-PAY-PARTIAL", discount=0)])
    assert (capture.status, capture.captured, capture.postings) == ("applied", 1549, None)

    ns.produce(0, map(encode_as_json, [taxed_order, build_pay_in(lane)]), lane, JSON)
    ns.process()
    end_offsets = read_decision_end_offsets(ns)
    reports = streams.dead_letters(resend=True, settings=ns.settings)
    assert [(report.reason, report.standing, COMMAND in report.detail) for report in reports] == [
        ("outcome_version", "needs_upgrade", True)
    ] * 2
    assert read_decision_end_offsets(ns) == end_offsets

    result = ns.run_command("init", "--outcome-version", "2", "--json")
    assert json.loads(result.stdout)["outcome_version"] == 2
    for expected_standing in "resent", "answered":
        reports = streams.dead_letters(resend=True, settings=ns.settings)
        assert [report.standing for report in reports] == [expected_standing] * 2
        ns.process()
    assert ns.execute_sql("SELECT tax FROM orders WHERE order_id = 'taxed'") == [(175,)]
    ns.assert_consistent()


def test_the_outbox_holds_only_the_lane_and_sends_it_after_the_raise(v1_ns, caplog):
    ns, should_retry = v1_ns, Mock(return_value=False)
    held_steps = [
        build_decision("F-SUBMIT", lane="held"),
        build_decision("AMEND", lane="held", tip=500),
        build_decision("F-MERCHANT-ACCEPT", lane="held"),
    ]
    with ns.run_worker_thread(), streams.Client(ns.settings, should_retry=should_retry) as client:
        first, *held_receipts = client.submit_all(held_steps)
        assert first.outcome(90).postings is None
        for step in build_decisions(HAPPY_PATH[:4], lane="other"):
            assert client.submit(step).outcome(90).status == "applied"
        with pytest.raises(NotKnownYet, match=f"lane 'held' is blocked.*{COMMAND}"):
            held_receipts[-1].sent(0)
        listing = ns.run_command("outbox", "--outbox", ns.settings.outbox).stdout
        assert "2 decisions unsent, 0 rejected" in listing and COMMAND in listing
        assert COMMAND in caplog.text

        run_init(ns, 2)

        outcomes = [receipt.outcome(90) for receipt in held_receipts]
    assert [(outcome.status, outcome.version, outcome.tip) for outcome in outcomes] == [
        ("applied", 2, 500),
        ("applied", 3, 500),
    ]
    should_retry.assert_not_called()
    assert streams.dead_letters(settings=ns.settings) == []


@pytest.mark.parametrize(
    "step", ["first partition", pytest.param("every partition", marks=pytest.mark.slow)]
)
def test_producers_do_not_see_an_interrupted_raise_and_the_next_init_completes_it(v1_ns, step):
    ns, drain = v1_ns, LogWriter.drain

    def drain_and_interrupt(writer, timeout):
        drain(writer, timeout)
        raise KeyboardInterrupt

    interruption = (
        patch.object(LogWriter, "drain", drain_and_interrupt)
        if step == "first partition"
        else patch.object(
            configuration, "publish_producer_configuration", side_effect=KeyboardInterrupt
        )
    )
    with interruption, pytest.raises(KeyboardInterrupt):
        run_init(ns, 2)
    ns.process()
    with pytest.raises(InputError, match=COMMAND):
        ns.send([build_pay_in(LANES[0])])

    assert run_init(ns) == 2

    assert_ledger_enabled(ns)


@pytest.mark.slow
def test_the_outcome_version_is_never_lowered(v1_ns, tmp_path, caplog):
    ns = v1_ns
    with pytest.raises(InputError, match="outcome_version must be 1 or 2, got 3"):
        run_init(ns, 3)
    assert [run_init(ns), run_init(ns, 2)] == [1, 2]
    end_offsets = read_decision_end_offsets(ns)
    assert [run_init(ns, 2), run_init(ns, 1), run_init(ns)] == [2, 2, 2]
    assert "cannot be lowered" in caplog.text
    assert read_decision_end_offsets(ns) == end_offsets

    # The raise is lost with the log before any processor applies it.
    recreate_topic(ns, ns.settings.decisions_topic)
    streams.adopt(confirm=lambda _: True, settings=ns.settings)
    assert_ledger_enabled(ns)

    ns.produce(0, [encode_control(Configuration(2, (FOOD,)))])
    assert install_lifecycle_text(ns, LAUNDRY, tmp_path) == "laundry"
    assert_ledger_enabled(ns)


@pytest.mark.slow
def test_a_restore_keeps_the_outcome_version_of_each_record(v1_ns):
    ns = v1_ns
    ns.send_and_process([build_decision("F-SUBMIT")])
    drop_namespace_schema(ns)
    assert [run_init(ns), run_init(ns, 2)] == [1, 2]
    drop_namespace_schema(ns)

    assert run_init(ns, 1) == 2

    assert_ledger_enabled(ns)
    ns.assert_consistent()


def test_an_edge_named_like_a_ledger_action_is_sent_before_the_raise(v1_ns, tmp_path, caplog):
    ns = v1_ns
    assert install_lifecycle_text(ns, PAYOUT_EDGE_LIFECYCLE, tmp_path) == "laundry"
    assert "edge PAYOUT permanently replaces the built-in action" in caplog.text
    root = build_decision("F-SUBMIT", lifecycle="laundry") | {"action": "L-DROP"}

    with ns.run_worker_thread(), streams.Client(ns.settings) as client:
        outcome = client.submit_all([root, build_decision("PAYOUT")])[-1].outcome(90)

    assert (outcome.status, outcome.state) == ("applied", "washing")


def test_an_edge_cannot_take_the_name_of_a_ledger_action_that_is_in_use(ns, tmp_path):
    file = apply_replacements(LAUNDRY, ("L-WASH", "PAY-IN"))
    ns.send([build_pay_in(LANES[1])])
    end_offsets = read_decision_end_offsets(ns)

    for _ in "on the log", "applied":
        with pytest.raises(InputError, match="PAY-IN, which this namespace already uses"):
            install_lifecycle_text(ns, file, tmp_path)
        ns.process()

    assert read_decision_end_offsets(ns) == end_offsets
    assert install_lifecycle_text(ns, PAYOUT_EDGE_LIFECYCLE, tmp_path) == "laundry"
