"""Encodes the positions of an order list as an opaque cursor.

A position is a sequence, which would reveal to a party how many operations other parties have sent,
so the cursor is encrypted. It is valid only for the filter that it was issued for.
"""

from collections.abc import Sequence
from itertools import batched

import msgspec

from ....projector.queries.order_list import OrderFilter, Positions
from ....projector.rules.model import SEQUENCE_BITS
from ....schemas.errors import InputError
from ..cursor_cipher import CursorCipher

_POSITION_BYTES = SEQUENCE_BITS // 8
"""The width is fixed, so that the cursor's length does not reveal a position."""


class CursorCodec:
    def __init__(
        self, log_id: str, order_filter: OrderFilter, partition_ids: Sequence[int]
    ) -> None:
        """`log_id` provides the key: it is random, shared by all replicas, and in no response."""
        context = msgspec.json.encode((order_filter, list(partition_ids)))
        self._cipher = CursorCipher(f"order list cursor:{log_id}", context)
        self._partition_ids = partition_ids

    def encode_positions(self, positions: Positions) -> str:
        content = b"".join(positions[key].to_bytes(_POSITION_BYTES) for key in self._partition_ids)
        return self._cipher.encrypt_cursor(content)

    def decode_positions(self, cursor: str) -> Positions:
        """Raises `InputError` unless this codec could have returned `cursor`."""
        try:
            content = self._cipher.decrypt_cursor(cursor)
        except ValueError:
            hint = (
                "pass a `next_cursor` unchanged, with the filters of the request that returned it"
            )
            raise InputError(f"cursor is invalid; {hint}") from None
        sequences = map(int.from_bytes, batched(content, _POSITION_BYTES, strict=True))
        return dict(zip(self._partition_ids, sequences, strict=True))
