"""After SIGTERM, a processor in any state exits before an orchestrator would send SIGKILL."""

from contextlib import closing, contextmanager

import pytest
from confluent_kafka import ConsumerGroupState

from orderlane.streams.kafka.clients import create_group_consumer
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.deployment import wait_until
from tests.support.fault_injection import try_read_statuses
from tests.support.postgres_faults import suspend_server
from tests.support.processors import Processor
from tests.support.traffic import generate_mixed_traffic, take_decisions

pytestmark = pytest.mark.slow

EXIT_SECONDS = 10
"""The documented shutdown limit, which a timer enforces regardless of machine speed."""


@contextmanager
def wait_for_idle(ns):
    ns.wait_until_idle()
    yield


@contextmanager
def hold_rebalance(ns):
    """Starts a rebalance with a new member, and prolongs it with a member that does not poll."""

    def get_group_state():
        (future,) = ns.cluster.admin.describe_consumer_groups([f"{ns.name}.processor"]).values()
        return future.result().state

    with (
        closing(create_group_consumer(ns.settings, {})) as new_member,
        closing(create_group_consumer(ns.settings, {})) as stalled_member,
    ):
        assignments = []
        stalled_member.subscribe(
            [ns.settings.decisions_topic], on_assign=lambda *_: assignments.append(True)
        )
        wait_until(lambda: (stalled_member.poll(0), assignments)[1])
        new_member.subscribe([ns.settings.decisions_topic])
        wait_until(lambda: get_group_state() == ConsumerGroupState.PREPARING_REBALANCING)
        yield
        assert get_group_state() == ConsumerGroupState.PREPARING_REBALANCING


def create_outage(name):
    @contextmanager
    def kill_server(ns):
        server = getattr(ns.servers, name)
        server.kill()
        try:
            yield
        finally:
            server.start()

    return kill_server


def create_suspension(name):
    return lambda ns: suspend_server(getattr(ns.servers, name))


SCENARIOS = {
    "rebalancing": hold_rebalance,
    "postgres down": create_outage("postgres"),
    "postgres suspended": create_suspension("postgres"),
    "kafka down": create_outage("kafka"),
    "kafka suspended": create_suspension("kafka"),
}


def assert_exits_in_time(processor):
    processor.child.wait(EXIT_SECONDS)
    processor_status = processor.wait_for_exit()
    assert processor_status == int("shutdown timed out" in processor.log)


def assert_consistent_after_restart(ns, decisions):
    wait_until(lambda: try_read_statuses(ns))
    ns.send(decisions[500:])
    ns.process()
    assert_matches_fault_free_run(ns, decisions)


@pytest.mark.parametrize("scenario", [wait_for_idle, *SCENARIOS.values()], ids=["idle", *SCENARIOS])
def test_the_processor_exits_in_time_and_restarts_consistently(ns, scenario):
    decisions, processor = take_decisions(generate_mixed_traffic(), 1000), Processor(ns)
    processor.wait_for_log("owns partitions")
    ns.send(decisions[:500])

    with scenario(ns):
        assert processor.child.poll() is None
        processor.child.terminate()
        assert_exits_in_time(processor)
    if scenario is wait_for_idle:
        assert processor.child.returncode == 0

    assert_consistent_after_restart(ns, decisions)


@pytest.mark.parametrize("point", ["inside_copy", "after_commit"])
def test_the_processor_exits_in_time_during_a_batch(ns, point):
    decisions = take_decisions(generate_mixed_traffic(), 1000)
    ns.send(decisions[:500])
    processor = Processor(ns, interrupt=(point, "SIGTERM"))

    assert processor.child.stdout.readline(), f"the processor exited before reaching {point}"
    assert_exits_in_time(processor)

    assert_consistent_after_restart(ns, decisions)
