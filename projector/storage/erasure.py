"""Applies an ERASE record. Every statement is idempotent."""

from itertools import batched

from sqlalchemy import Connection, text

from ...schemas.messages.control import DeadLetterKey, Maintenance
from ...schemas.messages.erasure import (
    ERASED_DETAIL,
    PERSONAL_FIELDS,
    PERSONAL_LINE_FIELD,
    erase_details_json,
)
from ..rules.model import Fact
from .archive import find_unchanged_orders
from .bulk import build_input_relation, build_key_condition, encode_column_arrays

_FACTS_PER_QUERY = 100
"""Bounds the size of a result, which the driver buffers."""

_ORDER_KEY = {"order_key": "bigint"}
_OPERATION_KEY = {"operation_key": "uuid"}
_FACT_COLUMNS = _OPERATION_KEY | {"details": "text", "terms": "text"}
_LETTER_KEY = {"generation": "integer", "kafka_offset": "bigint"}
_IN_PARTITION = "kafka_partition = CAST(:partition_id AS numeric)"
"""No index supports a comparison with a `numeric`, so the planner must look up each row by key."""

HAS_PERSONAL_FIELDS = f"""(
    metadata IS NOT NULL
    OR concat(details, terms) ~ '"({"|".join((*PERSONAL_FIELDS, PERSONAL_LINE_FIELD))})" *:'
)"""
"""A condition on a row of `fact_rows`. It must be false after erasure, or `erase` never ends."""

# OFFSET 0 forces one index lookup per key. An applied fact is erased only with its whole order,
# because `verify` derives the order's row from its applied facts.
_SELECTED_FACTS = f"""(
    SELECT f.* FROM {build_input_relation(_ORDER_KEY)}, LATERAL (
        SELECT * FROM fact_rows
        WHERE (order_key, kafka_partition) = (input.order_key, :partition_id) OFFSET 0
    ) f
    UNION ALL
    SELECT f.* FROM {build_input_relation(_OPERATION_KEY)}, LATERAL (
        SELECT * FROM fact_rows
        WHERE (operation_key, kafka_partition) = (input.operation_key, :partition_id) OFFSET 0
    ) f WHERE status <> 'applied'
) facts"""
_MARK_FACTS = text(f"""
    INSERT INTO erased_fact_rows (operation_key, order_key, kafka_partition)
    SELECT operation_key, order_key, kafka_partition FROM {_SELECTED_FACTS} ON CONFLICT DO NOTHING
""")
_FACTS_TO_REWRITE = text(f"""
    SELECT DISTINCT operation_key FROM {_SELECTED_FACTS}
    WHERE status <> 'applied' OR {HAS_PERSONAL_FIELDS}
""")
_READ_FACTS = text(f"""
    SELECT f.* FROM {build_input_relation(_OPERATION_KEY)}, LATERAL (
        SELECT operation_key, CAST(details AS text), CAST(terms AS text) FROM fact_rows
        WHERE (operation_key, kafka_partition) = (input.operation_key, :partition_id) OFFSET 0
    ) f
""")
_UPDATE_FACTS = text(f"""
    UPDATE fact_rows stored
    SET metadata = NULL, details = CAST(input.details AS json), terms = CAST(input.terms AS json),
        detail = CASE WHEN status = 'applied' THEN detail ELSE :detail END
    FROM {build_input_relation(_FACT_COLUMNS)}
    WHERE {build_key_condition(_OPERATION_KEY)} AND {_IN_PARTITION}
""")
_UPDATE_ORDERS = text(f"""
    UPDATE order_rows stored SET {", ".join(f"{name} = NULL" for name in PERSONAL_FIELDS)}
    FROM {build_input_relation(_ORDER_KEY)}
    WHERE {build_key_condition(_ORDER_KEY)} AND {_IN_PARTITION}
""")
_ERASE_DEAD_LETTERS = text(f"""
    WITH updated AS (
        UPDATE dead_letter_rows stored SET key = NULL, value = NULL, detail = :detail,
            dismissed_at = coalesce(dismissed_at, :recorded_at)
        FROM {build_input_relation(_LETTER_KEY)}
        WHERE kafka_partition = :partition_id AND {build_key_condition(_LETTER_KEY)}
        RETURNING kafka_partition, stored.generation, stored.kafka_offset
    )
    INSERT INTO erased_dead_letter_rows (kafka_partition, generation, kafka_offset)
    SELECT * FROM updated ON CONFLICT DO NOTHING
""")


def erase_rows(connection: Connection, record: Maintenance, outcome: Fact, generation: int) -> None:
    """Erases the record's unchanged orders, its unapplied facts and its earlier dead letters."""
    constants = {"partition_id": outcome.kafka_partition, "detail": ERASED_DETAIL}
    order_keys = find_unchanged_orders(connection, outcome.kafka_partition, record)
    orders = encode_column_arrays(_ORDER_KEY, zip(order_keys, strict=True))
    operations = encode_column_arrays(_OPERATION_KEY, zip(record.operation_keys, strict=True))
    connection.execute(_UPDATE_ORDERS, constants | orders)
    connection.execute(_MARK_FACTS, constants | orders | operations)
    fact_keys = connection.scalars(_FACTS_TO_REWRITE, constants | orders | operations).all()
    for chunk in batched(fact_keys, _FACTS_PER_QUERY, strict=False):
        keys = encode_column_arrays(_OPERATION_KEY, zip(chunk, strict=True))
        rows = [
            (key, erase_details_json(details), erase_details_json(terms))
            for key, details, terms in connection.execute(_READ_FACTS, constants | keys)
        ]
        connection.execute(_UPDATE_FACTS, constants | encode_column_arrays(_FACT_COLUMNS, rows))

    # A later dead letter exists only after a rewind, and a restore would not erase it.
    record_key = DeadLetterKey(generation, outcome.kafka_offset)
    letter_keys = [(key.generation, key.offset) for key in record.dead_letters if key < record_key]
    parameters = constants | encode_column_arrays(_LETTER_KEY, letter_keys)
    connection.execute(_ERASE_DEAD_LETTERS, parameters | {"recorded_at": outcome.recorded_at})
