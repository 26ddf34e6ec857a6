"""Group members join, leave and crash, and the broker restarts."""

import random
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from confluent_kafka import ConsumerGroupState

from orderlane.schemas.errors import UnavailableError
from tests.support.deployment import wait_until
from tests.support.monitoring import Endpoint
from tests.support.subscribers import (
    Subscriber,
    build_submit_decisions,
    consume_all_outcomes,
    has_caught_up,
    sort_by_partition,
)

pytestmark = pytest.mark.single_server

PRINTING_PROGRAM = """
import time
from orderlane.streams import subscribe

def handler(outcome):
    time.sleep(0.004)
    print(outcome.partition, outcome.sequence, flush=True)

subscribe("g", handler, start="earliest")
"""


def count_members(ns):
    """Returns the group's member count, or 0 until the group is stable."""
    (future,) = ns.cluster.admin.describe_consumer_groups([f"{ns.name}.subscriber.g"]).values()
    group = None if future.exception() else future.result()
    return len(group.members) if group and group.state == ConsumerGroupState.STABLE else 0


def test_members_share_partitions_and_rebalance_without_gaps_or_duplicates(ns):
    calls, skip_delay = [], []

    def handler(outcome):
        calls.append(outcome)
        time.sleep(0 if skip_delay else 0.02)

    ns.send_and_process(build_submit_decisions(1500))
    with Subscriber(ns, handler) as first:
        first.wait_until(lambda: first.calls)
        with Subscriber(ns, handler) as second:
            second.wait_until(lambda: second.calls)
            call_count = len(first.calls)
            first.wait_until(lambda: len(first.calls) > call_count + 5)
            first_calls, second_calls = first.calls[call_count:], second.calls[:]
        assert len({outcome.partition for outcome in first_calls}) == 1
        assert {outcome.partition for outcome in second_calls} == {1 - first_calls[0].partition}
        skip_delay.append(True)
        first.wait_until_caught_up()

    assert sort_by_partition(calls) == ns.read_outcomes()


def test_a_standby_member_is_assigned_the_partition_of_a_stopped_member(empty_ns):
    empty_ns.init(1)
    with Subscriber(empty_ns) as first, Subscriber(empty_ns) as second:
        first.wait_until(lambda: count_members(empty_ns) == 2)
        first_outcomes = empty_ns.send_and_process(build_submit_decisions(1))
        first.wait_until_caught_up()
        active_member, standby = (first, second) if first.calls else (second, first)
        active_member.stop.set()
        active_member.completion.result(90)
        outcomes = empty_ns.send_and_process(build_submit_decisions(1, "new"))

        assert (active_member.calls, standby.wait_until_caught_up()) == (first_outcomes, outcomes)


@pytest.mark.slow
def test_sigkill_may_repeat_calls_and_never_skips_one(ns):
    outcomes, runs, rng = ns.send_and_process(build_submit_decisions(800)), [], random.Random(1)

    for _ in range(4):
        child = ns.start_process(
            "-P", "-c", PRINTING_PROGRAM, program=[sys.executable], stdout=subprocess.PIPE
        )
        lines = [child.stdout.readline() for _ in range(rng.randrange(100, 200))]
        child.kill()
        runs.append([tuple(map(int, line.split())) for line in [*lines, *child.stdout]])
    runs.append([(outcome.partition, outcome.sequence) for outcome in consume_all_outcomes(ns)])

    unique_calls = dict.fromkeys(call for run in runs for call in run)
    assert sorted(unique_calls, key=lambda call: call[0]) == [
        (outcome.partition, outcome.sequence) for outcome in outcomes
    ]
    assert 0 < len(runs[-1]) < len(outcomes)


@pytest.mark.slow
def test_a_broker_outage_is_retried_until_stop_is_set(ns, servers, tmp_path):
    def try_read_status():
        with suppress(UnavailableError):
            return ns.get_status()

    ns.send_and_process(build_submit_decisions(3))
    endpoint = Endpoint(tmp_path / "ports")
    with Subscriber(ns, metrics_port=endpoint.port) as subscriber:
        subscriber.wait_until_caught_up()
        try:
            with Subscriber(ns, group="leaving") as stopped_subscriber:
                stopped_subscriber.wait_until_caught_up()
                servers.kafka.kill()
            # Exceed the session timeout, so that the member loses its partitions.
            time.sleep(7)
            wait_until(lambda: endpoint.get("/healthz").status == 503)
        finally:
            servers.kafka.start()
        wait_until(try_read_status)
        ns.send_and_process(build_submit_decisions(3, "new"))
        subscriber.wait_until(lambda: has_caught_up(ns))
        wait_until(lambda: endpoint.get("/healthz").status == 200)

    assert sort_by_partition(subscriber.calls) == ns.read_outcomes()
