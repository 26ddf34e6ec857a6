"""Reads which of some orders are overdue."""

from collections.abc import Iterable
from datetime import datetime

from sqlalchemy import Connection, text

from ..rules.model import SEQUENCE_BITS
from ..storage.bulk import build_input_relation
from ..storage.clock import SERVER_TIME
from .shard_rows import KEY_COLUMNS, look_up_order_keys

_OVERDUE_TIMES = text(f"""
    SELECT input.order_key, instant(o.entered_at + seconds * 1000000)
    FROM {build_input_relation(KEY_COLUMNS)}
    CROSS JOIN LATERAL (
        SELECT kafka_partition, lifecycle, polled.state, polled.entered_at
        FROM open_order_rows polled JOIN order_rows USING (order_key, kafka_partition)
        WHERE (order_key, kafka_partition) = (input.order_key, input.order_key >> {SEQUENCE_BITS})
        OFFSET 0
    ) o
    JOIN configurations USING (kafka_partition)
    CROSS JOIN jsonb_to_recordset(overdue_limits)
        AS state_limit (lifecycle text, state text, seconds bigint)
    WHERE (state_limit.lifecycle, state_limit.state) = (o.lifecycle, o.state)
        AND o.entered_at + seconds * 1000000 <= {SERVER_TIME}
""")


def read_overdue_times(connection: Connection, order_keys: Iterable[int]) -> dict[int, datetime]:
    """Returns `overdue_at` by order key. The view `overdue_orders` reads every overdue order."""
    return {row[0]: row[1] for row in look_up_order_keys(connection, _OVERDUE_TIMES, order_keys)}
