"""Runs the programs of release 0.1 through the upgrade in docs/how-to/production.md."""

import json
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

from orderlane import streams
from tests.support.command_line import format_json_lines
from tests.support.decisions import HAPPY_PATH, TERMS, build_decision, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.releases import assert_ledger_views_match
from tests.support.subscribers import LANES, consume_all_outcomes
from tests.support.trimming import read_end_offsets, read_start_offsets, run_trim, take_checkpoints

RELEASE_COMMIT = "c2ea1a5"
CUSTOM_LIFECYCLE = """
name = "custom"
states = { opened = { cleanup = "CLOSE" }, closed = { terminal = true } }

[edges]
OPEN = { to = "opened", effects = ["hold"] }
CLOSE = { from = ["opened"], to = "closed", effects = ["release_hold"], overtakes = true }
"""
PRODUCER = """
import json, sys
from orderlane import streams

assert not hasattr(streams, "Amend"), streams.__file__
with streams.Client() as client:
    for method, decisions in map(json.loads, sys.stdin):
        results = [getattr(receipt, method)(90) for receipt in client.submit_all(decisions)]
        print(json.dumps([result and result.status for result in results]), flush=True)
"""
SUBSCRIBER = """
import sys
from orderlane import streams

with open(sys.argv[1], "a", buffering=1) as file:
    streams.subscribe(
        "g", lambda outcome: print(outcome.operation_id, file=file), start="earliest"
    )
"""


def run_upgrade(ns, old_python, old_environment, directory):
    """Upgrades `ns` from the release that `old_python` runs with `old_environment`."""
    outbox_url, ids_path = f"sqlite:///{directory}/outbox.sqlite", directory / "handled_ids.txt"
    environment = ns.environment | old_environment | {"ORDERLANE_OUTBOX": outbox_url}
    ids_path.touch()

    def start_old_program(*arguments, **options):
        program = [old_python, "-P"]
        return ns.start_process(*arguments, program=program, env=environment, text=True, **options)

    def run_old_command(*arguments, input=""):
        command = start_old_program("-m", "orderlane.cli", *arguments, stdin=subprocess.PIPE)
        command.communicate(input)
        assert command.returncode == 0

    def submit_steps(method, actions, **fields):
        decisions = [
            step for lane in LANES for step in build_decisions(actions, lane=lane, **fields)
        ]
        print(json.dumps([method, decisions]), file=producer.stdin, flush=True)
        expected_result = "applied" if method == "outcome" else None
        assert json.loads(producer.stdout.readline()) == [expected_result] * len(decisions)

    def read_applied_ids():
        outcomes = [outcome for outcome in ns.read_outcomes() if outcome.status != "waiting"]
        assert {outcome.status for outcome in outcomes} == {"applied"}
        return [outcome.operation_id for outcome in outcomes]

    run_old_command("init", "--partitions", "2")
    (custom_path := directory / "custom.toml").write_text(CUSTOM_LIFECYCLE)
    run_old_command("init", "--lifecycle", custom_path)
    ns.partitions = range(2)
    processor = start_old_program("-m", "orderlane.cli", "process", "--partitions", "0-1")
    subscriber = start_old_program("-c", SUBSCRIBER, ids_path, stderr=subprocess.PIPE)
    producer = start_old_program("-c", PRODUCER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # The cancellation waits for its order, so it is posted later than it was recorded.
    submit_steps("sent", ["F-CANCEL-C"], order_id="late", wait_seconds=600)
    submit_steps("outcome", HAPPY_PATH[:2])
    submit_steps("outcome", ["F-SUBMIT"], order_id="late")
    # A producer of this release can precede the processors.
    outcomes = ns.send([set_courier(lane=lane) for lane in LANES], wait=True).outcomes
    assert [outcome.status for outcome in outcomes] == ["applied"] * 2

    processor.terminate()
    assert processor.wait(90) == 0
    submit_steps("sent", HAPPY_PATH[2:4])
    namespace = streams.init(settings=ns.settings)
    assert (namespace.migrated, namespace.outcome_version) == (True, 1)

    with ns.run_worker_thread():
        submit_steps("outcome", [*HAPPY_PATH[4:], "REFUND"])
        custom_order = build_decision("OPEN", "custom", lifecycle="custom", **TERMS)
        run_old_command("send", "-", input=format_json_lines([custom_order]))
        wait_until(lambda: len(ids_path.read_text().split()) >= 33)
        assert sorted(ids_path.read_text().split()) == sorted(read_applied_ids())
        assert subscriber.poll() is None

        streams.init(lifecycle="pickup", outcome_version=2, settings=ns.settings)

        streams.init(lifecycle="delivery", settings=ns.settings)

        submit_steps("sent", ["REFUND"])
        pickup_order = build_decision("F-SUBMIT", "pickup", lifecycle="pickup")
        decisions = [
            pickup_order,
            build_decision("CLOSE", "custom"),
            build_decision("PLACE-ORDER", "delivery", lifecycle="delivery", **TERMS),
            build_decision("ACCEPT-ORDER", "delivery"),
            build_decision("UPDATE-READY-TIME", "delivery"),
        ]
        run_old_command("send", "-", input=format_json_lines(decisions))
        _, subscriber_errors = subscriber.communicate(timeout=90)
        assert subscriber.returncode == 1 and "upgrade Orderlane" in subscriber_errors
        ns.wait_until_idle()

    new_ids = [outcome.operation_id for outcome in consume_all_outcomes(ns)]
    assert len(new_ids) == 7
    assert sorted(ids_path.read_text().split() + new_ids) == sorted(read_applied_ids())
    assert_ledger_views_match(ns)
    late_entries = ns.execute_sql("SELECT kind FROM ledger_entries WHERE posted_at > recorded_at")
    assert late_entries == [("release",)] * 4
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed

    # The old release can decode neither version 2 of the configuration nor the delivery lifecycle.
    take_checkpoints(ns, directory / "checkpoints")
    with ns.run_worker_thread():
        run_trim(ns, directory / "checkpoints")
        assert [end - 1 for end in read_end_offsets(ns)[0].values()] == [
            *read_start_offsets(ns)[0].values()
        ]
        decision = build_decision("PLACE-ORDER", "trimmed", lifecycle="delivery", **TERMS)
        run_old_command("send", "-", input=format_json_lines([decision]))
        ns.wait_until_idle()
    assert streams.show("trimmed", settings=ns.settings).order["lifecycle"] == "delivery"


@pytest.mark.slow
def test_a_producer_and_a_subscriber_keep_working_through_the_upgrade(empty_ns, tmp_path):
    command = "git", "-C", Path(__file__).parents[2], "archive", RELEASE_COMMIT
    with tarfile.open(fileobj=BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(tmp_path / "orderlane")

    run_upgrade(empty_ns, sys.executable, {"PYTHONPATH": str(tmp_path)}, tmp_path)
