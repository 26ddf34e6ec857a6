"""An event's id, from which any replica can resume the stream.

The id is the topic's digest, a dot, and the encrypted positions. The key derives from the topic id,
which is random, shared by all replicas, and in no response. The digest is not encrypted, so that
the id of a replaced topic can be distinguished from an invalid id.
"""

import re
import struct
from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256

from ..kafka.cluster import Cluster
from ..kafka.continuity import find_replaced_partitions
from .cursor_cipher import CursorCipher
from .feed import FeedPosition, get_previous_records
from .problems import Problem

type Cursor = dict[int, FeedPosition]
"""The position after the last event, in each partition that the stream reads."""

GONE_ID = "gone"
"""The last id of a stream that found outcomes missing, so that its reconnection gets 410."""

_ID_PATTERN = re.compile(r"([0-9a-f]{8})\.(.+)")
_POSITION_FORMAT = struct.Struct(">Hqqq")
"""A partition and the fields of its `FeedPosition`."""


def encode_cursor(topic_id: str, cursor: Cursor) -> bytes:
    topic_digest, cipher = _derive_digest_and_cipher(topic_id)
    plaintext = b"".join(_POSITION_FORMAT.pack(key, *position) for key, position in cursor.items())
    return f"{topic_digest}.{cipher.encrypt_cursor(plaintext)}".encode()


def decode_cursor(topic_id: str, event_id: str, partitions: Collection[int]) -> Cursor:
    """Raises a 400 or 410 `Problem` unless `event_id` has a position in each of `partitions`."""
    topic_digest, cipher = _derive_digest_and_cipher(topic_id)
    match = _ID_PATTERN.fullmatch(event_id)
    if event_id == GONE_ID or (match and match[1] != topic_digest):
        raise create_gone()
    try:
        rows = _POSITION_FORMAT.iter_unpack(cipher.decrypt_cursor(match[2] if match else ""))
        positions = {partition: FeedPosition(*fields) for partition, *fields in rows}
        return {partition: positions[partition] for partition in partitions}
    except ValueError, KeyError:
        detail = "Last-Event-ID is not the id of an event of a stream with this lane."
        raise Problem(400, "malformed", detail) from None


@lru_cache(maxsize=16)
def _derive_digest_and_cipher(topic_id: str) -> tuple[str, CursorCipher]:
    topic_digest = sha256(f"event id digest:{topic_id}".encode()).hexdigest()[:8]
    return topic_digest, CursorCipher(f"event id key:{topic_id}")


def verify_cursor(cluster: Cluster, cursor: Cursor) -> None:
    """Raises a 410 `Problem` if the records after `cursor` were deleted, or the log replaced."""
    topic = cluster.settings.outcomes_topic
    starts, ends = cluster.get_start_offsets(topic, cursor), cluster.get_end_offsets(topic, cursor)
    is_in_range = all(starts[key] <= cursor[key].offset <= ends[key] for key in cursor)
    if not is_in_range or find_replaced_partitions(cluster, topic, get_previous_records(cursor)):
        raise create_gone()


def create_gone() -> Problem:
    detail = "The events after Last-Event-ID are gone. Open a new stream, then read the orders."
    return Problem(410, "events_gone", detail)
