"""Maintains and bounds the state that a partition's owner caches between transactions."""

from collections.abc import Collection
from itertools import chain, islice

import msgspec

from ...schemas.messages.control import ARCHIVE
from ..rules.batch import Batch
from ..storage.partitions import Partition

MAX_ORDERS = 75_000
MAX_RESOURCES = 150_000
_MAX_ATTRIBUTE_BYTES = 1000
"""An order whose attributes need more memory is not cached, so that `MAX_ORDERS` bounds memory."""
_BYTES_PER_ATTRIBUTE = 100


def advance_partition(batch: Batch, transaction_id: int) -> None:
    """Updates the cached partition state from a batch that has been written."""
    partition = batch.partition
    has_new_lifecycles = batch.configuration.lifecycles != partition.configuration.lifecycles
    partition.next_offset, partition.last_sequence = batch.next_offset, batch.sequence
    partition.configuration, partition.rules_offsets = batch.configuration, batch.rules_offsets
    partition.last_posted_at = batch.last_posted_at
    if batch.maintenance and batch.maintenance[0].action == ARCHIVE:
        sequence = batch.maintenance[1].sequence
        partition.last_archive_sequence = max(partition.last_archive_sequence, sequence)
    batch.work.loaded_count = len(batch.loaded_orders)
    if batch.work.entries:
        partition.last_record_offset, partition.last_record_time = batch.last_record
    for resource in batch.resources:
        resource.xmin = transaction_id
    for order in batch.orders:
        order.xmin = transaction_id
    for order in chain(batch.orders, batch.loaded_orders):
        if order.terms or order.past_terms:
            order.terms = order.past_terms = order.charges = None
        if (
            order.integrity_error
            or not order.active
            or (order.attributes and _is_large(order.attributes))
        ):
            partition.lanes[order.tenant, order.lane].orders.pop(order.order_id, None)
    for lane in batch.queued_lanes:
        for order_id in lane.queues:
            lane.orders.pop(order_id, None)
        lane.queues.clear()
    if has_new_lifecycles:
        # The cached `polled_state` of each order depends on the lifecycles.
        partition.lanes.clear()


def _is_large(attributes: dict[str, str]) -> bool:
    size = len(msgspec.json.encode(attributes)) + _BYTES_PER_ATTRIBUTE * len(attributes)
    return size > _MAX_ATTRIBUTE_BYTES


def restore_snapshot(partition: Partition, snapshot: Partition) -> None:
    """Restores `snapshot` after a rollback, which a deferred constraint can cause at COMMIT."""
    for name in Partition.__struct_fields__:
        setattr(partition, name, getattr(snapshot, name))
    partition.lanes.clear()


def evict_excess(partitions: Collection[Partition]) -> None:
    lanes = [lane for partition in partitions for lane in partition.lanes.values()]
    if sum(len(lane.merchants) + len(lane.couriers) + 2 for lane in lanes) > MAX_RESOURCES:
        # An order may be cached only with its merchant and courier.
        for partition in partitions:
            partition.lanes.clear()
    elif (order_count := sum(len(lane.orders) for lane in lanes)) > MAX_ORDERS:
        for lane in lanes:
            excess = len(lane.orders) - len(lane.orders) * MAX_ORDERS // order_count
            for order_id in list(islice(lane.orders, excess)):
                del lane.orders[order_id]
