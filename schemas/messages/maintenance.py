"""Validates a maintenance record."""

import re

from ..errors import Undecodable
from .control import (
    ARCHIVE,
    MAINTENANCE_ACTIONS,
    MAX_DEAD_LETTER_KEYS,
    MAX_MAINTENANCE_ORDERS,
    MAX_OPERATION_KEYS,
    Maintenance,
)
from .validation import truncate_text

_ARCHIVE_ID_PATTERN = re.compile("[0-9A-Za-z._-]{1,100}")
_OPERATION_KEY_PATTERN = re.compile("[0-9a-f]{32}")
_MAX_LOCATION_LENGTH = 4096


def check_maintenance(record: Maintenance) -> None:
    """Raises `Undecodable` if `record` has an unknown action or exceeds a limit."""
    if record.action not in MAINTENANCE_ACTIONS:
        action = truncate_text(repr(record.action))
        problem = f"action is {action}, expected {' or '.join(MAINTENANCE_ACTIONS)}"
    elif (key_count := len(record.dead_letters)) > MAX_DEAD_LETTER_KEYS:
        problem = f"dead_letters has {key_count:,} items; the limit is {MAX_DEAD_LETTER_KEYS:,}"
    elif any(min(key.generation, key.offset) < 0 for key in record.dead_letters):
        problem = "dead_letters has a negative generation or offset"
    elif (order_count := len(record.orders)) > MAX_MAINTENANCE_ORDERS:
        problem = f"orders has {order_count:,} items; the limit is {MAX_MAINTENANCE_ORDERS:,}"
    elif record.action == ARCHIVE and not _ARCHIVE_ID_PATTERN.fullmatch(record.archive_id):
        problem = f"archive_id does not match {_ARCHIVE_ID_PATTERN.pattern}"
    elif len(record.location) > _MAX_LOCATION_LENGTH or "\0" in record.location:
        problem = f"location has a NUL or more than {_MAX_LOCATION_LENGTH:,} characters"
    elif (key_count := len(record.operation_keys)) > MAX_OPERATION_KEYS:
        problem = f"operation_keys has {key_count:,} items; the limit is {MAX_OPERATION_KEYS:,}"
    elif not all(map(_OPERATION_KEY_PATTERN.fullmatch, record.operation_keys)):
        problem = f"an item of operation_keys does not match {_OPERATION_KEY_PATTERN.pattern}"
    else:
        return
    raise Undecodable("invalid_maintenance", f"{problem}.")
