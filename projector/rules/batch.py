"""One partition's part of a transaction: the loaded state and the changes made by the rules."""

from collections.abc import Mapping, Sequence
from heapq import heappush
from typing import Any

import msgspec
from msgspec.structs import replace

from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.messages.control import (
    CONFIGURE,
    LEDGER_RULES_VERSION,
    NOT_PENDING,
    RESUME,
    Configuration,
    ControlRecord,
    DeadLetterKey,
    Directive,
    Maintenance,
)
from ...schemas.messages.decision import Decision
from ...schemas.messages.digests import compute_operation_key
from ...schemas.messages.entries import Control, DeadLetter, Entry, Operation
from ...schemas.outcome import APPLIED, CONTROL, DEAD_LETTER, WAITING, OutcomePrefix
from .event_time import MAX_LEAD, cap_time
from .model import Fact, Lane, Order, PartitionState, Payout, Pending, Queue, Resource, RuleResult

type BalanceKey = tuple[Lane, str, str | None, str | None, bool]
"""Lane, account, merchant or courier, currency, and whether the orders are historical."""


class PartitionWork[State: PartitionState = Any](msgspec.Struct, kw_only=True):
    """One partition's input: entries to decide, or to restore from their `published` outcomes."""

    partition: State
    entries: list[Entry] = []
    next_offset: int = 0
    """The consumer position. Transaction markers can put the position beyond the last entry."""
    clock: int | None = None
    """A wait expires if its deadline precedes `clock`. None unless the partition is caught up."""
    published: Sequence[OutcomePrefix] | None = None
    is_end_of_log: bool = False
    """Whether `published` ends the log. The last outcome may then have operations to release."""
    next_entry: Entry | None = None
    """The record after `entries`, which may have caused the last outcomes in `published`."""
    last_applied: bytes | None = None
    """The key of the last applied operation. Each transaction attempt sets this field."""
    loaded_count: int = 0
    """The number of orders that the last transaction attempt loaded."""

    @property
    def is_divisible(self) -> bool:
        return len(self.entries) > 1 and self.published is None


class Batch[State: PartitionState = Any]:
    # With more than 30 attributes, an instance without slots would need a separate dict.
    __slots__ = (
        "_indexed_count",
        "allocated_couriers",
        "amended_orders",
        "archived_orders",
        "balance_changes",
        "catalog",
        "configuration",
        "conflicts",
        "controls",
        "dead_letters",
        "dismissals",
        "events",
        "facts",
        "facts_by_key",
        "failures",
        "last_posted_at",
        "last_v1_sequence",
        "loaded_orders",
        "log_time",
        "lost_orders",
        "maintenance",
        "next_offset",
        "orders",
        "outcomes",
        "partition",
        "partition_id",
        "payouts",
        "pending",
        "pending_changes",
        "queued_lanes",
        "resources",
        "resumed_orders",
        "revised_orders",
        "rules_offsets",
        "rules_version",
        "sequence",
        "stored_balances",
        "superseded",
        "unloaded_metadata",
        "wait_deadlines",
        "work",
    )

    def __init__(self, work: PartitionWork[State], failures: Mapping[bytes, RuleResult]) -> None:
        self.work = work
        self.failures = failures
        self.partition = work.partition
        self.partition_id = work.partition.kafka_partition
        self.sequence = work.partition.last_sequence
        self.configuration = work.partition.configuration
        self.catalog = get_cached_catalog(self.configuration.lifecycles)
        self.rules_offsets = work.partition.rules_offsets
        self.rules_version = self.configuration.rules_version
        self.log_time = work.partition.last_record_time or 0
        """The append time of the record that is being applied."""
        self.last_posted_at = work.partition.last_posted_at
        self.last_v1_sequence = 0 if self.rules_version >= LEDGER_RULES_VERSION else None
        """The last outcome to publish in version 1 of the schema, or None for every outcome."""
        end_offset = work.entries[-1].offset + 1 if work.entries else 0
        self.next_offset = max(work.partition.next_offset, work.next_offset, end_offset)

        self.controls: list[ControlRecord] = []
        self.facts_by_key: dict[bytes, Fact] = {}
        self.events: dict[tuple[int, int], Fact] = {}
        self.pending: dict[bytes, Pending] = {}
        self.wait_deadlines: list[tuple[int, int, bytes]] = []
        self.unloaded_metadata: dict[bytes, Pending] = {}
        """The loaded pending operations whose stored metadata has not been read, by key."""
        self.resumed_orders: dict[bytes, str] = {}
        """The order id of each operation that a RESUME names, by operation key."""
        self.queued_lanes: set[Lane] = set()
        self.loaded_orders: list[Order] = []
        self.lost_orders: set[tuple[str, str, str | None]] = set()
        self.archived_orders: set[tuple[str, str, str | None]] = set()
        self.allocated_couriers: set[tuple[int, str]] = set()
        """The (order key, courier id) of the attempts that the batch names or makes."""
        self.stored_balances: dict[BalanceKey, int] = {}
        self.payouts: dict[tuple[Lane, str | None], Payout] = {}
        """The payouts that the batch names or makes, by lane and operation id."""

        self.outcomes: list[Fact] = []
        self.facts: list[Fact] = []
        self.orders: set[Order] = set()
        self.revised_orders: set[Order] = set()
        """The orders that changed in a column that few decisions change."""
        self.amended_orders: set[Order] = set()
        self.balance_changes: dict[BalanceKey, list[int]] = {}
        """The amount and the entry count to add to each balance."""
        self.resources: set[Resource] = set()
        self.dead_letters: list[DeadLetter] = []
        self.dismissals: dict[DeadLetterKey, int] = {}
        """The log time at which each dead letter is dismissed."""
        self.maintenance: tuple[Maintenance, Fact] | None = None
        """The ARCHIVE or ERASE record that ends the batch, with its outcome."""
        self.conflicts: dict[int, Operation] = {}
        """The records that reused an operation id with different content, by outcome sequence."""
        self.pending_changes: set[bytes] = set()
        self.superseded: list[bytes] = []
        self._indexed_count = 0

    @property
    def last_record(self) -> tuple[int | None, int | None]:
        """The offset and the append time of the batch's last record, or None for both if empty."""
        entries = self.work.entries
        return (entries[-1].offset, entries[-1].recorded_at) if entries else (None, None)

    def get_event(self, order: Order, version: int) -> Fact | None:
        """Returns the order's event at `version`, if this batch loaded or created the event.

        Few batches call this method, so the index is built lazily.
        """
        for fact in self.facts[self._indexed_count :]:
            if fact.order_key and fact.event_version:
                self.events[fact.order_key, fact.event_version] = fact
        self._indexed_count = len(self.facts)
        return self.events.get((order.order_key, version))

    def is_archived(self, decision: Decision) -> bool:
        return (decision.tenant, decision.lane, decision.order_id) in self.archived_orders

    def get_balance(self, key: BalanceKey) -> int:
        return self.stored_balances.get(key, 0) + self.balance_changes.get(key, [0])[0]

    def advance_posting_time(self, resumed_at: int) -> None:
        """Keeps the entries of resumed operations out of the periods that ended before a RESUME."""
        if self.rules_version > 1:
            self.last_posted_at = max(self.last_posted_at, resumed_at)

    def add_operation_outcome(self, operation: Operation, result: RuleResult | None = None) -> Fact:
        """Appends the operation's next outcome. The status is `applied` if `result` is None."""
        decision = operation.decision
        self.sequence += 1
        fact = Fact(
            self.partition_id,
            operation.offset,
            self.sequence,
            operation.recorded_at,
            operation.at,
            APPLIED,
            operation.key,
            operation.content,
            decision.operation_id,
            decision.action,
            self.partition.generation,
            decision.tenant,
            decision.lane,
        )
        fact.decision = decision
        if result:
            fact.status, fact.reason, fact.detail = result.status, result.reason, result.detail
            fact.winner, fact.error_class = result.winner, result.error_class
        if fact.at - MAX_LEAD > operation.recorded_at and self.rules_version > 1:
            order = self.partition.get_or_create_lane(decision).orders.get(decision.order_id)
            terms = order or (None if result else decision.details)
            cap_time(fact, terms.activate_at if terms else None)
        self.outcomes.append(fact)
        return fact

    def add_rejection(self, operation: Operation, lane: Lane, result: RuleResult) -> Fact:
        fact = self.add_unapplied_outcome(operation, lane, result)
        self.record_fact(fact, operation, lane)
        return fact

    def add_unapplied_outcome(self, operation: Operation, lane: Lane, result: RuleResult) -> Fact:
        """Appends an outcome that reports the order's current state and changes nothing."""
        fact = self.add_operation_outcome(operation, result)
        if order := lane.orders.get(operation.decision.order_id):
            fact.from_state = order.state
            copy_order_state(fact, order)
        else:
            fact.order_id = operation.decision.order_id
            fact.courier_id = operation.decision.courier_id
        return fact

    def record_fact(self, fact: Fact, operation: Operation, lane: Lane) -> None:
        """Records the outcome `fact` as the operation's permanent fact."""
        if self.pending and (pending := self.pending.pop(operation.key, None)):
            fact.generation, fact.error_class = pending.generation, pending.result.error_class
            self._dequeue_pending(pending, lane)
            self.pending_changes.add(operation.key)
        self.facts_by_key[operation.key] = fact
        self.facts.append(fact)

    def record_conflict(self, operation: Operation, sequence: int) -> None:
        """Records a conflict, unless the record is read again after a rewind.

        Release 0.1 stored no conflicts. Rules version 1 stores none either, so that a migration
        and a restore produce the same rows.
        """
        if self.rules_version > 1 and operation.offset >= self.partition.answered_to:
            self.conflicts[sequence] = operation

    def supersede_fact(self, key: bytes) -> None:
        superseded_fact = self.facts_by_key.pop(key)
        self.facts = [fact for fact in self.facts if fact is not superseded_fact]
        self.superseded.append(key)
        self._indexed_count = 0

    def add_pending(self, operation: Operation, lane: Lane, result: RuleResult) -> None:
        """Marks an operation as waiting or parked. The operation keeps its first `error_class`."""
        old_entry = self.pending.get(operation.key)
        if old_entry and old_entry.result.error_class:
            result = replace(result, error_class=old_entry.result.error_class)
        sequence = self.add_unapplied_outcome(operation, lane, result).sequence
        pending = Pending(operation, result, self.partition.generation, sequence, sequence)
        if old_entry:
            pending.generation = old_entry.generation
            if old_entry.result.status == result.status:
                pending.queue_sequence = old_entry.queue_sequence
            else:
                self._dequeue_pending(old_entry, lane)
        self.enqueue_pending(pending, lane)
        self.pending_changes.add(operation.key)

    def enqueue_pending(self, pending: Pending, lane: Lane) -> None:
        key, order_id = pending.operation.key, pending.operation.decision.order_id
        self.pending[key] = pending
        if order_id is None:
            return
        queue = lane.queues.setdefault(order_id, Queue())
        self.queued_lanes.add(lane)
        if pending.result.status == WAITING:
            queue.waiting[key] = pending
            heappush(self.wait_deadlines, (pending.wait_until, pending.queue_sequence, key))
        else:
            queue.parked[key] = pending

    def add_dead_letter(self, dead_letter: DeadLetter) -> None:
        self.dead_letters.append(dead_letter)
        result = RuleResult(DEAD_LETTER, dead_letter.reason, dead_letter.detail)
        fact = self.add_record_outcome(dead_letter, result)
        if decision := dead_letter.decision:
            fact.decision = decision
            fact.operation_id, fact.action = decision.operation_id, decision.action

    def apply_configuration(self, control: Control, configuration: Configuration) -> None:
        self.rules_offsets = configuration.extend_rules_offsets(self.rules_offsets, control.offset)
        self.rules_version = 1 + len(self.rules_offsets)
        if self.last_v1_sequence is None and self.rules_version >= LEDGER_RULES_VERSION:
            self.last_v1_sequence = self.sequence
        self.configuration = replace(configuration, rules_version=self.rules_version)
        self.catalog = get_cached_catalog(configuration.lifecycles)
        result = RuleResult(CONTROL, None, "The configuration is now active.")
        self.add_record_outcome(control, result).action = CONFIGURE

    def restart_timeout(self, directive: Directive, reason: str | None, resumed_at: int) -> None:
        """Restarts the state's timeout after a RESUME, since a parked order could not advance.

        `reason` is the reason in the directive's outcome.
        """
        key = compute_operation_key(directive)
        fact = self.facts_by_key.get(key)
        # A restore can release the operation before reading the corresponding RESUME directive.
        was_resumed = reason is None or (reason == NOT_PENDING and fact and fact.error_class)
        if directive.action != RESUME or not was_resumed or (fact and not fact.order_key):
            return
        lane = self.partition.get_or_create_lane(directive)
        order = lane.orders.get(self.resumed_orders.get(key))
        if order and self.rules_version > 1 and resumed_at > order.entered_at:
            order.entered_at = resumed_at
            self.orders.add(order)
        if order and order.stage_entered_at is not None and resumed_at > order.stage_entered_at:
            order.stage_entered_at = resumed_at
            self.orders.add(order)
            self.revised_orders.add(order)

    def add_record_outcome(self, entry: DeadLetter | Control, result: RuleResult) -> Fact:
        """Appends the outcome of a record that is not an operation."""
        self.sequence += 1
        fact = Fact(
            kafka_offset=entry.offset,
            sequence=self.sequence,
            recorded_at=entry.recorded_at,
            at=entry.recorded_at,
            kafka_partition=self.partition_id,
            status=result.status,
            reason=result.reason,
            detail=result.detail,
            duplicate=entry.offset < self.partition.answered_to,
        )
        self.outcomes.append(fact)
        return fact

    def _dequeue_pending(self, pending: Pending, lane: Lane) -> None:
        if queue := lane.queues.get(pending.operation.decision.order_id):
            queue.waiting.pop(pending.operation.key, None)
            queue.parked.pop(pending.operation.key, None)


def is_divisible(batches: Sequence[Batch]) -> bool:
    """Returns whether a transaction of `batches` can be split into smaller transactions."""
    return len(batches) > 1 or batches[0].work.is_divisible


def copy_order_state(fact: Fact, order: Order) -> None:
    """Copies the order's state to `fact`, so that a later duplicate reports the same state."""
    fact.order = order
    fact.order_key = order.order_key
    fact.state = order.state
    fact.version = order.version
    if order.courier_id:
        fact.courier_id = order.courier_id
    if order.captured:
        fact.order_captured = order.captured
    if order.refunded:
        fact.order_refunded = order.refunded
    if order.adjusted:
        fact.order_adjusted = order.adjusted
