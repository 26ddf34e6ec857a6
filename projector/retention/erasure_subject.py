"""Decides whether a record belongs to the customer whose data is being erased."""

from collections.abc import Collection
from enum import Enum, auto

from ..storage.selection import Selection
from .erasure_references import References

type LaneAndOrderId = tuple[str, str]


class Match(Enum):
    DIRECT = auto()
    """The record has the customer's id."""
    INDIRECT = auto()
    """The record has no customer id, and has the id of one of the customer's finished orders."""
    DEFERRED = auto()
    """The record belongs to one of the customer's open orders, which may still need it."""


class Subject:
    """A customer, and the names of the customer's orders that have been found so far."""

    def __init__(self, selection: Selection, customer_id: str) -> None:
        self.selection, self.customer_id = selection, customer_id
        self.parameters = selection.parameters | {"customer_id": customer_id}
        self.open_names: set[LaneAndOrderId] = set()
        self.names: set[LaneAndOrderId] = set()
        """Also has the orders that were never created, and those that this run has erased."""
        self._lanes: set[str] = set()

    def add_names(self, names: Collection[LaneAndOrderId]) -> None:
        self.names.update(names)
        self._lanes.update(lane for lane, _ in names)

    def create_references(
        self, tenant: str | None = None, lane: str | None = None, order_id: str | None = None
    ) -> References:
        references = References(self.customer_id)
        references.tenants.update([tenant] if tenant else ())
        references.lanes.update([lane] if lane else ())
        references.order_ids.update([order_id] if order_id else ())
        return references

    def is_in_scope(self, references: References) -> bool:
        """A record whose tenant or lane cannot be read is in every tenant or lane."""
        return all(
            expected is None or not actual or expected in actual
            for expected, actual in (
                (self.selection.tenant, references.tenants),
                (self.selection.lane, references.lanes),
            )
        )

    def match_references(self, references: References) -> Match | None:
        if not self.is_in_scope(references):
            return None
        if references.has_other_customer and not references.has_customer:
            return None
        lanes = self._lanes & references.lanes if references.lanes else self._lanes
        names = [(lane, order_id) for lane in lanes for order_id in references.order_ids]
        if not self.open_names.isdisjoint(names):
            return Match.DEFERRED
        if references.has_customer:
            return Match.DIRECT
        return None if self.names.isdisjoint(names) else Match.INDIRECT

    @staticmethod
    def get_order_name(references: References) -> LaneAndOrderId | None:
        """Returns the order of a record that has one lane and one order id, both storable."""
        if len(references.lanes) != 1 or len(references.order_ids) != 1:
            return None
        (lane,), (order_id,) = references.lanes, references.order_ids
        text = lane + order_id
        is_storable = "\0" not in text and text.encode(errors="ignore").decode() == text
        return (lane, order_id) if is_storable else None
