"""A subscriber logs a rejected group join and retries until it succeeds."""

from contextlib import closing

import pytest
from confluent_kafka import Consumer

from tests.support.deployment import wait_until
from tests.support.subscribers import (
    Subscriber,
    build_submit_decisions,
    consume_all_outcomes,
    sort_by_partition,
)

pytestmark = pytest.mark.single_server


def test_a_rejected_group_join_is_logged_and_retried(ns, caplog):
    consume_all_outcomes(ns)
    outcomes = ns.send_and_process(build_submit_decisions(1))
    properties = {
        "bootstrap.servers": ns.settings.kafka,
        "group.id": f"{ns.name}.subscriber.g",
        "partition.assignment.strategy": "range",
        "enable.auto.commit": False,
    }
    with closing(Consumer(properties)) as incompatible_consumer:
        incompatible_consumer.subscribe([ns.settings.outcomes_topic])
        wait_until(lambda: incompatible_consumer.poll(0.1) is not None)

        with Subscriber(ns) as subscriber:
            wait_until(lambda: "Inconsistent group protocol; retrying" in caplog.text, 20)
            incompatible_consumer.close()

            assert sort_by_partition(subscriber.wait_until_caught_up()) == outcomes
