"""The three kinds of entry that a record of the decisions topic can become."""

from msgspec import Struct

from .control import DISMISS, ControlRecord, Directive, Maintenance
from .decision import Decision
from .digests import compute_operation_key


class Operation(Struct, gc=False):
    """A record that has a lane and an operation id, and therefore produces a fact."""

    offset: int
    recorded_at: int
    decision: Decision
    key: bytes
    content: int
    validation_error: str | None = None
    """The violated limit or format rule. If set, `decision` is reduced to its storable fields."""

    @property
    def at(self) -> int:
        """The event time: `decision.at`, or `recorded_at` if `decision.at` is None."""
        return self.recorded_at if self.decision.at is None else self.decision.at


class DeadLetter(Struct):
    offset: int
    recorded_at: int
    reason: str
    detail: str
    key: bytes | None
    value: bytes | None
    is_json: bool
    decision: Decision | None = None


class Control(Struct):
    offset: int
    recorded_at: int
    record: ControlRecord


type Entry = Operation | DeadLetter | Control


def get_entry_key(entry: Entry) -> bytes | None:
    """Returns the key of an operation or of a directive's target, and otherwise None."""
    if isinstance(entry, Operation):
        return entry.key
    if isinstance(entry, Control) and isinstance(entry.record, Directive):
        return compute_operation_key(entry.record)
    return None


def ends_transaction(entry: Entry) -> bool:
    """Returns whether `entry` changes stored rows that later entries must load afresh."""
    return (
        type(entry) is Control
        and isinstance(entry.record, Maintenance)
        and entry.record.action != DISMISS
    )
