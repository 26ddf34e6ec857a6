"""A history with every kind of archived and erased row, and copies of its topics."""

from confluent_kafka import Producer

from orderlane import streams
from orderlane.streams.kafka.reader import scan_partition
from tests.support.archives import run_archive
from tests.support.decisions import build_decision, build_decisions, find_lane_for_partition
from tests.support.history import JSON_HEADERS, LANES, create_ledger_decisions, encode_as_json

LANE = LANES[0]
ARCHIVED_LANE = find_lane_for_partition(1, prefix="archived")
"""Every order of this lane is archived, and the lane has no other facts."""
CUSTOMER = "erased-customer"
CANCELLED = ["F-SUBMIT", "F-CANCEL-C"]


def write_history(ns, archive_directory):
    """Archives some orders, and then erases the data of `CUSTOMER`."""
    first_use = build_decision("F-SUBMIT", "gone", LANE, operation_id="reused")
    orphaned_use = build_decision("F-CANCEL-C", "gone", LANE, operation_id="orphaned")
    with ns.run_worker_thread():
        ns.send(
            [
                build_decision("F-READY", "gone", LANE, operation_id="early"),
                *(first_use, first_use, {**first_use, "tip": 1}, orphaned_use),
                # These two conflict with facts that are then archived.
                {**first_use, "order_id": "never", "operation_id": "orphaned"},
                {**first_use, "order_id": "kept"},
                *create_ledger_decisions(LANE),
                *build_decisions(CANCELLED, "only", ARCHIVED_LANE, tenant="closed"),
            ],
            wait=True,
        )
        run_archive(ns, archive_directory)
        personal = {"customer_id": CUSTOMER, "payment_ref": "card", "metadata": {"phone": "555"}}
        line = {"sku": "ramen", "quantity": 1, "unit_price": 900, "options": "door 7"}
        root = build_decision("F-SUBMIT", "erased", LANE, lines=[line], **personal)
        dead_letter = {name: value for name, value in root.items() if name != "operation_id"}
        ns.produce(0, encode_as_json(dead_letter), LANE, JSON_HEADERS)
        ns.send(
            [
                first_use,
                {**first_use, "order_id": "kept"},
                {**root, "operation_id": "erased-root"},
                build_decision("AMEND", "erased", LANE, attributes={"table": "4"}),
                build_decision("F-CANCEL-C", "erased", LANE),
                build_decision("F-READY", "erased", LANE, metadata={"phone": "555"}),
                build_decision("F-SUBMIT", "kept", LANE, operation_id="erased-alone", **personal),
            ],
            wait=True,
        )
        result = streams.erase(
            "default", CUSTOMER, lane=LANE, confirm=lambda _: True, settings=ns.settings
        )
        plan = result.plan
        assert plan.order_count and plan.fact_count and plan.dead_letter_count, plan
        ns.produce(0, [b"{"], LANE, JSON_HEADERS)
        late_decision = build_decision("REFUND", "erased", LANE, metadata={"late": "kept"})
        ns.send([late_decision], wait=True)
        ns.wait_until_idle()


def read_records(ns, topic):
    """Returns the retained records of `topic`, by partition."""
    starts = ns.cluster.get_start_offsets(topic, ns.partitions)
    ends = ns.cluster.get_end_offsets(topic, ns.partitions)
    return {
        partition: [
            message
            for chunk in scan_partition(ns.settings, topic, partition, start, ends[partition])
            for message in chunk
        ]
        for partition, start in starts.items()
    }


def mirror_records(ns, topic, records_by_partition):
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True})
    for partition, messages in records_by_partition.items():
        for message in messages:
            producer.produce(
                topic, message.value(), message.key(), partition, headers=message.headers()
            )
    assert producer.flush(60) == 0
