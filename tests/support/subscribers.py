"""Runs `subscribe` on a thread, and inspects and alters consumer group offsets."""

from concurrent.futures import Future
from threading import Event, Thread

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from orderlane import streams
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_outcome_end_offsets

LANES = [find_lane_for_partition(0), find_lane_for_partition(1)]


class Subscriber:
    """A subscriber thread. `calls` lists each outcome for which the handler returned."""

    def __init__(self, ns, handler=None, group="g", **options):
        self.calls, self.stop, self.completion = [], Event(), Future()
        self._ns, self._group, self._handler = ns, group, handler
        self._options = {"start": "earliest", **options}

    def __enter__(self):
        Thread(target=self._run_subscriber, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop.set()
        self.completion.result(90)

    def wait_until(self, condition):
        wait_until(lambda: self.completion.done() or condition())
        if self.completion.done():
            self.completion.result()
            assert condition()

    def wait_until_caught_up(self):
        self.wait_until(lambda: has_caught_up(self._ns, self._group))
        return self.calls

    def _handle_outcome(self, outcome):
        if self._handler:
            self._handler(outcome)
        self.calls.append(outcome)

    def _run_subscriber(self):
        options = {"stop": self.stop, "settings": self._ns.settings, **self._options}
        try:
            self.completion.set_result(
                streams.subscribe(self._group, self._handle_outcome, **options)
            )
        except BaseException as error:
            self.completion.set_exception(error)


def consume_all_outcomes(ns, **options):
    """Runs a subscriber to the current end offsets, and returns the outcomes it received."""
    with Subscriber(ns, **options) as subscriber:
        return sort_by_partition(subscriber.wait_until_caught_up())


def read_group_offsets(ns, group="g"):
    request = ConsumerGroupTopicPartitions(f"{ns.name}.subscriber.{group}")
    (future,) = ns.cluster.admin.list_consumer_group_offsets([request]).values()
    if future.exception():  # The coordinator is still loading.
        return None
    return {entry.partition: entry.offset for entry in future.result().topic_partitions}


def alter_group_offsets(ns, offsets, group="g"):
    topic_partitions = [
        TopicPartition(ns.settings.outcomes_topic, *entry) for entry in offsets.items()
    ]
    request = ConsumerGroupTopicPartitions(f"{ns.name}.subscriber.{group}", topic_partitions)
    (future,) = ns.cluster.admin.alter_consumer_group_offsets([request]).values()
    future.result()


def delete_subscriber_group(ns, group="g"):
    """Deletes `group`, as the broker does after `offsets.retention.minutes`."""
    (future,) = ns.cluster.admin.delete_consumer_groups([f"{ns.name}.subscriber.{group}"]).values()
    future.result()


def has_caught_up(ns, group="g"):
    return read_group_offsets(ns, group) == read_outcome_end_offsets(ns)


def sort_by_partition(outcomes):
    """Sorts `outcomes` by partition, and preserves their order within each partition."""
    return sorted(outcomes, key=lambda outcome: outcome.partition)


def build_submit_decisions(count, prefix="o", lanes=LANES):
    return [
        build_decision("F-SUBMIT", f"{prefix}{index}", lane)
        for index in range(count)
        for lane in lanes
    ]
