"""Applies a maintenance record, both when deciding and when restoring from outcomes."""

from ...schemas.messages.control import DISMISS, DeadLetterKey, Maintenance
from ...schemas.messages.entries import Control
from ...schemas.outcome import CONTROL
from .batch import Batch
from .model import RuleResult


def apply_maintenance(batch: Batch, control: Control, record: Maintenance) -> None:
    """Adds the record's changes and its outcome to `batch`.

    The changes are idempotent, so a record that is reread after a rewind is applied again. The
    outcome depends on no stored row.
    """
    if record.action == DISMISS:
        _dismiss_dead_letters(batch, control, record)
    result = RuleResult(CONTROL, None, f"The {record.action} record was applied.")
    outcome = batch.add_record_outcome(control, result)
    outcome.action = record.action
    if record.action != DISMISS:
        batch.maintenance = record, outcome


def _dismiss_dead_letters(batch: Batch, control: Control, record: Maintenance) -> None:
    # Ignore later offsets: the effect on them would depend on the batch boundaries.
    record_key = DeadLetterKey(batch.partition.generation, control.offset)
    for key in record.dead_letters:
        if key < record_key:
            batch.dismissals.setdefault(key, control.recorded_at)
