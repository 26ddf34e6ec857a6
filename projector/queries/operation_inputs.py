"""Reads who sent each operation of an order, and the amount that the operation requested."""

from collections.abc import Iterable
from uuid import UUID

import msgspec
from sqlalchemy import Connection, text

from ..storage.bulk import KEYS, encode_key_array

_DETAILS = text(f"""
    SELECT operation_id, CAST(details AS text) FROM fact_rows
    WHERE operation_key = {KEYS} AND details IS NOT NULL
""")


class OperationInput(msgspec.Struct, frozen=True):
    """The fields of a decision that no view has. A rejected decision's values may be invalid."""

    actor: str | None = None
    merchant_id: str | None = None
    customer_id: str | None = None
    amount: int | None = None
    currency: str | None = None


_decode_input = msgspec.json.Decoder(OperationInput).decode


def read_operation_inputs(
    connection: Connection, operation_keys: Iterable[UUID]
) -> dict[str, OperationInput]:
    """Returns the inputs by operation id, omitting the operations that have no details."""
    rows = connection.execute(_DETAILS, encode_key_array(key.bytes for key in operation_keys))
    return {operation_id: _decode_input(details) for operation_id, details in rows}
