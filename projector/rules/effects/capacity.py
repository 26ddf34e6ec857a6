"""The effects on merchants' and couriers' capacity."""

from ..batch import Batch
from ..model import Fact, Lane, Order, Resource

# Maps each delivery stage to the courier counter in use. A finished attempt uses no counter.
COURIER_COUNTERS: dict[str | None, str] = {
    "proposed": "reserved",
    "committed": "committed",
    "arrived": "committed",
    "picked_up": "occupied",
    "in_delivery": "occupied",
}
LEDGER_COUNTERS = ("committed", "occupied")


def mark_modified(batch: Batch, fact: Fact, resource: Resource) -> Resource:
    if resource.resource_key is None:
        resource.resource_key, resource.kafka_partition = fact.row_key, fact.kafka_partition
    batch.resources.add(resource)
    return resource


def set_merchant_slot(slot: str | None, batch: Batch, lane: Lane, order: Order, fact: Fact) -> None:
    if (old_slot := order.merchant_slot) != slot:
        merchant = mark_modified(batch, fact, lane.merchants[order.merchant_id])
        _transfer_slot(merchant, old_slot, slot)
        order.merchant_slot = slot
        if delta := (slot is not None) - (old_slot is not None):
            fact.merchant_delta = (fact.merchant_delta or 0) + delta


def set_delivery(stage: str | None, batch: Batch, lane: Lane, order: Order, fact: Fact) -> None:
    source, target = COURIER_COUNTERS.get(order.delivery), COURIER_COUNTERS.get(stage)
    if order.stage_entered_at is not None or batch.catalog.timed_stages:
        _restart_stage_timeout(batch, order, stage)
    order.delivery = stage
    if source != target:
        _transfer_slot(mark_modified(batch, fact, lane.couriers[order.courier_id]), source, target)
        # Creating or releasing a proposal does not count toward `courier_delta`.
        if delta := (target in LEDGER_COUNTERS) - (source in LEDGER_COUNTERS):
            fact.courier_delta = (fact.courier_delta or 0) + delta
    if stage is None:
        fact.courier_id, order.courier_id = order.courier_id, None


def allocate_courier(
    batch: Batch, lane: Lane, order: Order, fact: Fact, courier_id: str | None
) -> None:
    set_delivery(None, batch, lane, order, fact)
    order.courier_id = lane.couriers[courier_id].resource_id
    order.attempt = fact.attempt = order.attempt + 1
    batch.allocated_couriers.add((order.order_key, order.courier_id))
    set_delivery("proposed", batch, lane, order, fact)


def _restart_stage_timeout(batch: Batch, order: Order, stage: str | None) -> None:
    is_timed = (order.lifecycle, stage) in batch.catalog.timed_stages
    if is_timed or order.stage_entered_at is not None:
        order.stage_entered_at = batch.log_time if is_timed else None
        batch.revised_orders.add(order)


def _transfer_slot(resource: Resource, source: str | None, target: str | None) -> None:
    if source:
        setattr(resource, source, getattr(resource, source) - 1)
    if target:
        setattr(resource, target, getattr(resource, target) + 1)
