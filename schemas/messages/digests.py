"""An operation's key and content digest. Both are stored, so the algorithms must not change."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from itertools import product
from operator import attrgetter
from struct import Struct
from typing import TYPE_CHECKING

import msgspec

from ..times import UNSET_TIMES
from .control import Directive
from .decision import NO_DETAILS, Decision, Details, Fulfilled, Line
from .validation import MAX_ID_CHARACTERS

if TYPE_CHECKING:
    from _hashlib import HASH

NON_CONTENT_FIELDS = ("at", "expires_at", "wait_seconds", "metadata")
"""A retry may differ in these fields and still be the same decision."""

_to_json = msgspec.json.Encoder().encode
_unpack_int64: Callable[[bytes], tuple[int]] = Struct(">q").unpack_from
_EMPTY_HASH = sha256()
_get_code = attrgetter("code")


def compute_operation_key(decision: Decision | Directive) -> bytes:
    """Hashes (tenant, lane, operation id) to 16 bytes, like the SQL function of the same name."""
    tenant, lane = decision.tenant, decision.lane
    is_cacheable = len(tenant) + len(lane) <= 2 * MAX_ID_CHARACTERS
    prefix, lane_hash = (_start_cached_key if is_cacheable else _start_key)(tenant, lane)
    name_hash = lane_hash.copy()
    name_hash.update(decision.operation_id.encode())
    return prefix + name_hash.digest()[:12]


def compute_key_range(lane: str) -> tuple[bytes, bytes]:
    """Returns the minimum and the maximum operation key of `lane`."""
    prefix = _hash_lane(lane)
    return prefix.ljust(16, b"\0"), prefix.ljust(16, b"\xff")


def compute_content_digest(decision: Decision) -> int:
    """Returns an encoding-independent digest that distinguishes a retry from a reused id."""
    details = decision.details and _normalize_details(decision.details)
    version, courier_id = decision.expected_version, decision.courier_id
    content = _to_json((decision.action, decision.order_id, version, courier_id, details))
    return compute_digest(content)


def get_v1_digests(decision: Decision) -> list[int]:
    """Returns the other digests that a retry can have been stored with under rules version 1.

    Version 1 kept an unset `deadline` or `activate_at` as a time, whereas later versions use None.
    It also read the `discount` 0 of a partial capture as absent.
    """
    details, replace = decision.details, msgspec.structs.replace
    if details is None:
        return []
    times = details.deadline, details.activate_at
    candidates = [[None, *UNSET_TIMES] if time is None else [time] for time in times]
    variants = (
        replace(details, deadline=deadline, activate_at=activate_at)
        for deadline, activate_at in product(*candidates)
    )
    decisions = [replace(decision, details=variant) for variant in variants if variant != details]
    if details.fulfilled is not None and details.zeroed_fields:
        decisions.append(replace(decision, details=replace(details, zeroed_fields=None)))
    return list(map(compute_content_digest, decisions))


def compute_digest(content: bytes) -> int:
    # Copying an empty hash is faster than looking up the algorithm in OpenSSL again.
    content_hash = _EMPTY_HASH.copy()
    content_hash.update(content)
    return _unpack_int64(content_hash.digest())[0]


def _hash_lane(lane: str) -> bytes:
    return sha256(lane.encode()).digest()[:4]


def _start_key(tenant: str, lane: str) -> tuple[bytes, HASH]:
    """Returns a key's prefix, and the hash of the name up to the operation id."""
    return _hash_lane(lane), sha256(f"{tenant}\0{lane}\0".encode())


_start_cached_key = lru_cache(maxsize=4096)(_start_key)


def _normalize_details(details: Details) -> Details | None:
    if details == NO_DETAILS:
        return None
    # The sort is stable, because the order of the lines of one sku determines default ids.
    return msgspec.structs.replace(
        details,
        lines=details.lines and sorted(details.lines, key=_get_line_name),
        fulfilled=details.fulfilled and _normalize_fulfilled(details.fulfilled),
        charges=details.charges and sorted(details.charges, key=_get_code),
        attributes=details.attributes and dict(sorted(details.attributes.items())),
        zeroed_fields=details.zeroed_fields and sorted(set(details.zeroed_fields)),
    )


def _normalize_fulfilled(items: list[Fulfilled]) -> list[object]:
    # Release 0.1 hashed an empty sku, which is now a default that the encoder would omit.
    return [
        item if item.sku or item.line_id else {"sku": "", "quantity": item.quantity}
        for item in sorted(items, key=_get_line_name)
    ]


def _get_line_name(item: Line | Fulfilled) -> tuple[str, str]:
    return item.sku, item.line_id or ""
