"""Kafka is restored from an older copy, so a log is truncated and then grows again."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_stored_halts
from tests.support.kafka_backup import RestorableBroker
from tests.support.policies.workers import Worker
from tests.support.processors import Processor
from tests.support.subscribers import Subscriber

LANE = find_lane_for_partition(0)
POLICIES_PROGRAM = """
from orderlane.streams import Policies

policies = Policies(name="shop")

@policies.app.agent(policies.outcomes)
async def announce(outcomes):
    async for outcome in outcomes:
        print("agent received", outcome.order_id, flush=True)

policies.run()
"""


@pytest.fixture
def broker(empty_ns, tmp_path):
    with closing(RestorableBroker(tmp_path)) as broker:
        broker.attach(empty_ns)
        yield broker


def create_orders(prefix, count, action="F-SUBMIT"):
    return [build_decision(action, f"{prefix}-{index}", LANE) for index in range(count)]


def count_orders(ns, prefix):
    return ns.execute_sql("SELECT count(*) FROM orders WHERE starts_with(order_id, %s)", prefix)[0][
        0
    ]


def run_adopt(ns):
    return streams.adopt(confirm=lambda plan: True, settings=ns.settings)


@pytest.mark.parametrize("is_full_restore", [True, False])
@pytest.mark.slow
def test_a_refilled_log_halts_at_start_and_applies_completely_after_adopt(
    empty_ns, broker, is_full_restore
):
    ns = empty_ns
    ns.send_and_process(create_orders("kept", 10))
    broker.create_backup(ns)
    ns.send_and_process(create_orders("lost", 20))
    broker.restore_backup(ns, "" if is_full_restore else f"{ns.settings.decisions_topic}-0")
    ns.send(create_orders("new", 30))

    status = ns.run_command("status")
    with pytest.raises(OrderlaneError, match="truncated and refilled"):
        ns.process()
    assert count_orders(ns, "new") == 0
    [intervention] = run_adopt(ns)
    ns.process()

    assert (status.returncode, "truncated and refilled" in status.stdout) == (1, True)
    assert intervention.resume_offset == 11
    assert [count_orders(ns, prefix) for prefix in ("kept", "lost", "new")] == [10, 20, 30]
    assert streams.verify(settings=ns.settings).passed
    assert streams.replay(settings=ns.settings).findings == []


@pytest.mark.slow
def test_a_running_processor_detects_a_log_that_was_refilled_past_its_position(empty_ns, broker):
    ns = empty_ns
    processor = Processor(ns, "--partitions", "0-1")
    ns.send(create_orders("kept", 10), wait=True)
    broker.create_backup(ns)
    ns.send(create_orders("lost", 20), wait=True)
    ns.wait_until_idle()

    processor.child.send_signal(signal.SIGSTOP)
    broker.restore_backup(ns, f"{ns.settings.decisions_topic}-0")
    ns.send(create_orders("new", 30))
    processor.child.send_signal(signal.SIGCONT)

    assert "truncated and refilled" in wait_until(lambda: read_stored_halts(ns))[0]
    assert count_orders(ns, "new") == 0
    run_adopt(ns)
    wait_until(lambda: count_orders(ns, "new") == 30)


@pytest.mark.slow
def test_a_running_processor_detects_lost_outcomes(empty_ns, broker):
    ns = empty_ns
    Processor(ns, "--partitions", "0-1")
    ns.send(create_orders("kept", 10), wait=True)
    broker.create_backup(ns)
    ns.send(create_orders("lost", 20), wait=True)
    ns.wait_until_idle()

    broker.restore_backup(ns, f"{ns.settings.outcomes_topic}-0")

    assert "has lost outcomes" in wait_until(lambda: read_stored_halts(ns))[0]


@pytest.mark.slow
def test_every_running_reader_of_outcomes_continues_or_reports_the_cause(
    empty_ns, broker, tmp_path
):
    ns = empty_ns
    ns.send_and_process(create_orders("kept", 10))
    broker.create_backup(ns)
    Processor(ns, "--partitions", "0-1")
    policies = Worker(ns, tmp_path / "policies", program=[sys.executable, "-c", POLICIES_PROGRAM])
    timers = Worker(ns, tmp_path / "timers", "--timers")
    outbox = f"sqlite:///{tmp_path}/outbox.sqlite"
    with (
        Subscriber(ns) as subscriber,
        streams.Client(ns.settings, outbox=outbox) as client,
        ThreadPoolExecutor() as executor,
    ):
        # `tail_outcomes` is not iterated during the restore, because an outage would end it.
        tail_outcomes = streams.tail(stop=subscriber.stop, settings=ns.settings)
        try:
            # A Faust agent starts at the end of the topic, so send probe orders until the agent has
            # joined its group.
            policies.wait_until(
                lambda: ns.send(create_orders("probe", 1), wait=True) and "probe" in policies.log
            )
            for receipt in client.submit_all(create_orders("lost", 20)):
                receipt.outcome(90)
            subscriber.wait_until(
                lambda: "lost-19" in {outcome.order_id for outcome in subscriber.calls}
            )
            policies.wait_until(lambda: "lost-19" in policies.log)
            assert "lost-19" in (outcome.order_id for outcome in tail_outcomes)
            ns.wait_until_idle()

            broker.restore_backup(ns)
            run_adopt(ns)
            receipts = client.submit_all(create_orders("new", 40, "F-SCH-CREATE"))

            assert {receipt.outcome(90).status for receipt in receipts} == {"applied"}
            activation_query = "SELECT count(*) FROM order_events WHERE edge = 'F-SCH-ACT'"
            timers.wait_until(lambda: ns.execute_sql(activation_query) == [(40,)])
            expected = {f"new-{index}" for index in range(40)}
            subscriber.wait_until(
                lambda: expected <= {outcome.order_id for outcome in subscriber.calls}
            )
            assert policies.child.wait(90) == 1
            assert "Agents would miss outcomes" in policies.log
            assert "partition 0 no longer" in str(
                executor.submit(list, tail_outcomes).exception(90)
            )
        finally:
            subscriber.stop.set()


@pytest.mark.slow
def test_a_stopped_subscriber_reports_outcomes_that_were_lost_before_it_ran(empty_ns, broker):
    ns = empty_ns
    ns.send_and_process(create_orders("kept", 10))
    with Subscriber(ns) as subscriber:
        subscriber.wait_until_caught_up()
    broker.create_backup(ns)
    ns.send_and_process(create_orders("lost", 20))
    broker.restore_backup(ns)
    run_adopt(ns)
    ns.send(create_orders("new", 1))
    ns.process()

    with (
        pytest.raises(OrderlaneError, match="has lost outcomes 12 to 31"),
        Subscriber(ns) as restarted_subscriber,
    ):
        restarted_subscriber.wait_until_caught_up()
    assert restarted_subscriber.calls == []
