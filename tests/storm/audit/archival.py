"""Derives from the log alone which orders each ARCHIVE record removes from the database."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.support.food import ACTIVE


@dataclass(slots=True)
class _StoredOrder:
    key: tuple[str, str, str]
    """The tenant, lane and order id."""
    state: str | None = None
    last_sequence: int = 0
    operation_keys: list[tuple] = field(default_factory=list)


class ExpectedArchive:
    """Tracks the archive as of the latest outcome that was added for each partition."""

    def __init__(self):
        self.orders, self.operations = set(), set()
        """The keys of the archived orders, and of the operations whose facts they had."""
        self._stored_orders, self._orders_by_number = {}, {}
        self._waiting_operations = defaultdict(set)
        self._archive_ids = set()

    def add_waiting_operation(self, operation_key):
        self._waiting_operations[get_order_key(operation_key)].add(operation_key)

    def add_fact(self, outcome):
        key, (status, _, _, state, _) = get_order_key(outcome.key), outcome.result
        if key in self._waiting_operations:
            self._waiting_operations[key].discard(outcome.key)
        if not (order := self._stored_orders.get(key)):
            # A payout has no order, nor has a rejection that precedes the order's creation.
            if status != "applied" or key[2] is None:
                return
            order = self._stored_orders[key] = _StoredOrder(key)
            # An ARCHIVE record identifies an order by its partition and its first sequence.
            self._orders_by_number[outcome.position[0] << 48 | outcome.sequence] = order
        if status == "applied":
            order.state = state
        order.last_sequence = outcome.sequence
        order.operation_keys.append(outcome.key)

    def apply_record(self, partition, record):
        """Archives the eligible orders of `record`. Returns the keys of their operations."""
        if (partition, record.archive_id) in self._archive_ids:
            return []
        self._archive_ids.add((partition, record.archive_id))
        operation_keys = []
        for order_number, last_sequence in record.orders:
            order = self._orders_by_number.get(order_number)
            if order and order.last_sequence == last_sequence and self._is_finished(order):
                del self._orders_by_number[order_number], self._stored_orders[order.key]
                self.orders.add(order.key)
                operation_keys += order.operation_keys
        self.operations.update(operation_keys)
        return operation_keys

    def _is_finished(self, order):
        return order.state not in ACTIVE and not self._waiting_operations.get(order.key)


def get_order_key(operation_key):
    tenant, lane, _, order_id = operation_key
    return tenant, lane, order_id
