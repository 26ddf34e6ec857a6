"""Loads the uncached state that a transaction's batches need, using set-based queries."""

from collections.abc import Sequence
from itertools import starmap

from msgspec.structs import asdict
from sqlalchemy import Connection, text

from ...schemas.messages.control import RESUME, Configuration, Directive
from ...schemas.messages.decision import Decision
from ...schemas.messages.digests import compute_operation_key
from ...schemas.messages.entries import Control, Operation
from ...schemas.messages.terms import COURIER, MERCHANT
from ..rules.batch import Batch, is_divisible
from ..rules.integrity import (
    find_integrity_error,
)
from ..rules.model import Fact, Lane, Pending, Resource
from ..rules.pending import can_overtake
from ..storage import bulk
from ..storage import pending as pending_rows
from ..storage.bulk import KEYS, XMIN, build_lookup_relation, look_up_rows
from ..storage.database import run_prepared
from .money_loader import Lookup, load_money_state
from .order_loader import LoadedOrder, MissingOrders, find_lost_orders, load_markers, load_orders

_OUTCOME_FIELDS = Fact.__struct_fields__[: Fact.__struct_fields__.index("order_id")]
_FACT_COLUMNS = (
    ", ".join(_OUTCOME_FIELDS)
    .replace("operation_key", "uuid_send(operation_key)")
    .replace("postings", "convert_to(CAST(postings AS text), 'UTF8')")
)
_FACTS_BY_KEY = text(f"SELECT {_FACT_COLUMNS} FROM fact_rows WHERE operation_key = {KEYS}")
_EVENT_KEY = {"order_key": "bigint", "event_version": "integer"}
_EVENTS = text(f"SELECT {_FACT_COLUMNS} FROM {build_lookup_relation('fact_rows', _EVENT_KEY)}")
_ORDER_IDS = text(f"""
    SELECT uuid_send(operation_key), order_id FROM pending_rows WHERE operation_key = {KEYS}
    UNION ALL
    SELECT uuid_send(operation_key), o.order_id FROM fact_rows JOIN order_rows o USING (order_key)
    WHERE operation_key = {KEYS}
""")
_RESOURCE_NAME = dict.fromkeys(("kind", "tenant", "lane", "resource_id"), "text")
_RESOURCES = text(f"""
    SELECT kind, tenant, lane, resource_id,
        resource_key, capacity, reserved, committed, occupied, kafka_partition, {XMIN}
    FROM {build_lookup_relation("resource_rows", _RESOURCE_NAME)}
""")

type LanesByResource = dict[tuple[str, ...], Lane]
type OrderNames = set[tuple[str | None, ...]]


def load_batch_state(connection: Connection, batches: Sequence[Batch]) -> None:
    lookups: list[Lookup] = []
    keys = [_scan_entries(batch, lookups) for batch in batches]
    _load_facts(connection, batches, keys)
    can_split = is_divisible(batches)
    for batch, batch_keys in zip(batches, keys, strict=True):
        lookups += _find_resumed_orders(connection, batch)
        if batch.partition.has_pending:
            for pending in _load_affected_pending(connection, batch, batch_keys, can_split):
                lookups.append(_register_pending(batch, pending))
    if not (lookups or batches[0].facts_by_key):
        return
    cache_misses: MissingOrders = {
        (decision.tenant, decision.lane, decision.order_id): (batch, lane)
        for batch, lane, decision in lookups
        if decision.order_id is not None and decision.order_id not in lane.orders
    }
    loaded_orders = load_orders(connection, cache_misses, can_split) if cache_misses else []
    find_lost_orders(connection, cache_misses)
    load_markers(connection, cache_misses)
    releasable_orders = _find_releasable_orders(batches, lookups)
    lookups += _load_queues(connection, cache_misses, releasable_orders, can_split)
    for batch in batches:
        pending_items = batch.pending.items()
        batch.unloaded_metadata = {key: row for key, row in pending_items if row.metadata_size}
    resources = _collect_referenced_resources(lookups) | _collect_order_resources(loaded_orders)
    _load_resources(connection, resources)
    _check_integrity(connection, loaded_orders)
    _load_events(connection, lookups)
    load_money_state(connection, batches, lookups)


def _load_facts(connection: Connection, batches: Sequence[Batch], keys: list[list[bytes]]) -> None:
    parameters = bulk.encode_key_array(map(b"".join, keys))
    rows = run_prepared(connection, _FACTS_BY_KEY, parameters) if any(keys) else ()
    facts_by_key = {fact.operation_key: fact for fact in starmap(Fact, rows)}
    for batch in batches:
        batch.facts_by_key = facts_by_key


def _scan_entries(batch: Batch, lookups: list[Lookup]) -> list[bytes]:
    """Returns the batch's operation keys, and fills `batch.controls`.

    Appends to `lookups` each decision that needs more state than its cached order.
    """
    keys = []
    get_or_create_lane = batch.partition.get_or_create_lane
    for entry in batch.work.entries:
        if type(entry) is Operation:
            keys.append(entry.key)
            decision = entry.decision
            lane = get_or_create_lane(decision)
            order = lane.orders.get(decision.order_id)
            if order is not None:
                # Later lookups then match by identity, and the record's copy of the id is freed.
                decision.order_id = order.order_id
            expected_version = decision.expected_version
            if (
                order is None
                or decision.details
                or decision.courier_id
                or (expected_version is not None and expected_version < order.version)
            ):
                lookups.append((batch, lane, decision))
        elif type(entry) is Control:
            batch.controls.append(entry.record)
    return keys + list(map(compute_operation_key, _get_controls(batch, Directive)))


def _load_affected_pending(
    connection: Connection, batch: Batch, keys: list[bytes], can_split: bool
) -> list[Pending]:
    """Loads the pending operations that `batch` references or whose waits expire in `batch`."""
    work, partition, partition_id = batch.work, batch.partition, batch.partition_id
    operations = pending_rows.read_pending_by_key(connection, keys, can_split) if keys else []
    if work.published is not None:
        earlier_offsets = [
            outcome.offset
            for outcome in work.published
            if outcome.offset < partition.next_offset
            or (outcome.offset, outcome.operation_id) in partition.earlier_generation_pending
        ]
        operations += pending_rows.read_pending_by_offset(connection, partition_id, earlier_offsets)
        return operations
    now = max([work.clock or 0, *(entry.recorded_at for entry in work.entries)])
    if now > partition.next_due:
        # All due waits must expire before a record is decided. If `work.entries` is empty, the
        # waits can expire over several batches.
        require_all = bool(work.entries)
        operations += pending_rows.read_due_pending(connection, partition_id, now, require_all)
    return operations


def _register_pending(batch: Batch, pending: Pending) -> Lookup:
    decision = pending.operation.decision
    batch.pending[pending.operation.key] = pending
    return batch, batch.partition.get_or_create_lane(decision), decision


def _find_releasable_orders(batches: Sequence[Batch], lookups: list[Lookup]) -> OrderNames:
    """Returns the orders whose parked operations the batches can resume or overtake."""
    if not any(batch.partition.has_pending for batch in batches):
        return set()
    releasing_batches = list(filter(_can_release_any_order, batches))
    decisions = [
        decision
        for batch, lane, decision in lookups
        if batch in releasing_batches
        or (
            (order := lane.orders.get(decision.order_id))
            and can_overtake(batch, decision.action, order, order.state)
        )
    ]
    decisions += [
        pending.operation.decision
        for batch in batches
        for directive in _get_resume_directives(batch)
        if (pending := batch.pending.get(compute_operation_key(directive)))
    ]
    return {(decision.tenant, decision.lane, decision.order_id) for decision in decisions}


def _can_release_any_order(batch: Batch) -> bool:
    # A new configuration can make any edge overtake.
    return batch.work.is_end_of_log or bool(_get_controls(batch, Configuration))


def _get_resume_directives(batch: Batch) -> list[Directive]:
    directives = _get_controls(batch, Directive)
    return [directive for directive in directives if directive.action == RESUME]


def _get_controls[Record](batch: Batch, kind: type[Record]) -> list[Record]:
    return [record for record in batch.controls if isinstance(record, kind)]


def _find_resumed_orders(connection: Connection, batch: Batch) -> list[Lookup]:
    """Finds the order of each RESUME, whose operation can be pending, have a fact, or be new."""
    resumes = _get_resume_directives(batch)
    directives = {compute_operation_key(directive): directive for directive in resumes}
    if not directives:
        return []
    # Iterate in reverse, so that the first use of an operation id overwrites the later uses.
    entries = reversed(batch.work.entries)
    operations = (entry for entry in entries if type(entry) is Operation)
    order_ids = {operation.key: operation.decision.order_id for operation in operations}
    order_ids.update(connection.execute(_ORDER_IDS, bulk.encode_key_array(directives)).all())
    lookups = []
    for key, directive in directives.items():
        if order_id := order_ids.get(key):
            batch.resumed_orders[key] = order_id
            decision = Decision(**asdict(directive), order_id=order_id)
            lookups.append((batch, batch.partition.get_or_create_lane(directive), decision))
    return lookups


def _load_queues(
    connection: Connection, cache_misses: MissingOrders, releasable_ids: OrderNames, can_split: bool
) -> list[Lookup]:
    """Loads the queues of the orders in `cache_misses`. An order with a queue is never cached."""
    candidates = (name for name, (batch, _) in cache_misses.items() if batch.partition.has_pending)
    names = {name: name in releasable_ids for name in candidates}
    operations = pending_rows.read_pending_by_order(connection, names, can_split) if names else []
    lookups = []
    for pending in operations:
        decision = pending.operation.decision
        batch, lane = cache_misses[decision.tenant, decision.lane, decision.order_id or ""]
        batch.enqueue_pending(pending, lane)
        lookups.append((batch, lane, decision))
    return lookups


def _collect_referenced_resources(lookups: list[Lookup]) -> LanesByResource:
    resource_lanes: LanesByResource = {}
    for _, lane, decision in lookups:
        merchant_id = decision.details and decision.details.merchant_id
        if merchant_id and merchant_id not in lane.merchants:
            resource_lanes[MERCHANT, lane.tenant, lane.name, merchant_id] = lane
        if decision.courier_id and decision.courier_id not in lane.couriers:
            resource_lanes[COURIER, lane.tenant, lane.name, decision.courier_id] = lane
    return resource_lanes


def _collect_order_resources(orders: list[LoadedOrder], *, reload: bool = False) -> LanesByResource:
    resource_lanes: LanesByResource = {}
    for _, lane, order, _ in orders:
        if reload or order.merchant_id not in lane.merchants:
            resource_lanes[MERCHANT, lane.tenant, lane.name, order.merchant_id] = lane
        if order.courier_id is not None and (reload or order.courier_id not in lane.couriers):
            resource_lanes[COURIER, lane.tenant, lane.name, order.courier_id] = lane
    return resource_lanes


def _check_integrity(connection: Connection, loaded_orders: list[LoadedOrder]) -> None:
    """Sets `order.integrity_error` on the loaded orders that have an integrity error.

    Merchants and couriers are reloaded first, so that stale cache entries never cause an order
    to be parked or resumed.
    """
    orders_to_recheck = [
        (batch, lane, order, history)
        for batch, lane, order, history in loaded_orders
        if order.order_id in lane.queues
        or find_integrity_error(order, history, lane, batch.catalog)
    ]
    _load_resources(connection, _collect_order_resources(orders_to_recheck, reload=True))
    for batch, lane, order, history in orders_to_recheck:
        if order.integrity_error is None:
            order.integrity_error = find_integrity_error(order, history, lane, batch.catalog)


def _load_resources(connection: Connection, resource_lanes: LanesByResource) -> None:
    rows = look_up_rows(connection, _RESOURCES, _RESOURCE_NAME, resource_lanes)
    values = {row[:4]: row[4:] for row in rows}
    for name, lane in resource_lanes.items():
        kind, resource_id = name[0], name[3]
        resource = Resource(kind, lane.tenant, lane.name, resource_id, *values.get(name, ()))
        (lane.merchants if kind == MERCHANT else lane.couriers)[resource_id] = resource


def _load_events(connection: Connection, lookups: list[Lookup]) -> None:
    """Loads the winner of each stale decision and the latest event of each order with a queue."""
    batches_by_event = {}
    for batch, lane, decision in lookups:
        if order := lane.orders.get(decision.order_id):
            if decision.expected_version is not None and decision.expected_version < order.version:
                batches_by_event[order.order_key, decision.expected_version + 1] = batch
            if order.order_id in lane.queues:
                batches_by_event[order.order_key, order.version] = batch
    for fact in starmap(Fact, look_up_rows(connection, _EVENTS, _EVENT_KEY, batches_by_event)):
        if (event := (fact.order_key or 0, fact.version or 0)) in batches_by_event:
            batches_by_event[event].events[event] = fact
