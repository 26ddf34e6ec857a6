"""Erases a customer's data from `replaced_rows`, which no log record can change."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, text

from ...schemas.messages.erasure import ERASED_DETAIL, PERSONAL_FIELDS, erase_details_fields
from ..storage.archive import build_marker_condition
from ..storage.database import get_scope
from ..storage.shards import IN_SHARD, enter_shard, iterate_shards
from .erasure_references import References
from .erasure_subject import Match, Subject

_ERASED_COLUMNS = {
    "order_rows": PERSONAL_FIELDS,
    "fact_rows": ("metadata",),
    "pending_rows": ("decision", "metadata"),
    "dead_letter_rows": ("key", "value"),
}
# The name of `replaced_rows` is qualified, because a shard's view has no `ctid`.
_COPIES = f"""
    SELECT stored.kafka_partition, CAST(stored.ctid AS text) AS row_id,
        CAST(stored.xmin AS text) AS row_version, table_name,
        CAST(content AS text) AS content, coalesce(o.order_id, copy.order_id) AS order_id,
        copy.order_key IS NOT NULL AND o.order_key IS NULL
            OR {build_marker_condition("copy", partition_id="stored.kafka_partition")}
            AS is_order_deleted,
        EXISTS (
            SELECT FROM erased_fact_rows e WHERE (e.operation_key, e.kafka_partition)
                = (copy.operation_key, stored.kafka_partition) OFFSET 0
        ) OR table_name = 'dead_letter_rows' AND EXISTS (
            SELECT FROM erased_dead_letter_rows e
            WHERE (e.kafka_partition, e.generation, e.kafka_offset)
                = (stored.kafka_partition, copy.generation, copy.kafka_offset) OFFSET 0
        ) AS is_original_erased
    FROM {{schema}}.replaced_rows stored
    CROSS JOIN json_to_record(content) AS copy (
        tenant text, lane text, order_id text, order_key bigint, operation_key uuid,
        generation integer, kafka_offset bigint
    )
    LEFT JOIN order_rows o
        ON (o.order_key, o.kafka_partition) = (copy.order_key, stored.kafka_partition)
    WHERE table_name = ANY(:table_names) AND {IN_SHARD}
        AND (table_name = 'dead_letter_rows' OR {{scope}})
"""
# The table has no key. `xmin` detects a row that a concurrent erasure has rewritten.
_UPDATE_COPY = text("""
    UPDATE replaced_rows SET content = CAST(:erased_content AS json)
    WHERE kafka_partition = :partition_id
        AND ctid = CAST(:row_id AS tid) AND xmin = CAST(:row_version AS xid)
""")


class RowCopy(NamedTuple):
    partition_id: int
    row_id: str
    row_version: str
    erased_content: str
    is_unattributed: bool


def find_copies(connection: Connection, subject: Subject) -> Iterator[RowCopy]:
    """Yields the customer's copies that have data, and the copies whose owner cannot be known."""
    for shard_id in iterate_shards(connection):
        yield from _find_shard_copies(connection, subject, shard_id)


def _find_shard_copies(
    connection: Connection, subject: Subject, shard_id: int | None
) -> Iterator[RowCopy]:
    schema = connection.dialect.identifier_preparer.quote_identifier(get_scope(connection).schema)
    query = text(_COPIES.format(schema=schema, scope=subject.selection.to_sql("copy")))
    parameters = {
        **subject.selection.parameters,
        "table_names": list(_ERASED_COLUMNS),
        "shard": shard_id,
    }
    with connection.execute(query, parameters, execution_options={"yield_per": 50}) as rows:
        for row in rows:
            content = msgspec.json.decode(row.content)
            if (erased_content := _erase_content(row.table_name, content)) == content:
                continue
            references = _read_references(subject, row.table_name, content, row.order_id)
            match = subject.match_references(references)
            is_unattributed = match is None and (
                row.is_original_erased
                or (row.is_order_deleted and not references.has_other_customer)
            )
            if is_unattributed or match in (Match.DIRECT, Match.INDIRECT):
                encoded_content = msgspec.json.encode(erased_content).decode()
                yield RowCopy(
                    row.kafka_partition,
                    row.row_id,
                    row.row_version,
                    encoded_content,
                    is_unattributed,
                )


def erase_copies(connection: Connection, subject: Subject) -> None:
    for copy in find_copies(connection, subject):
        with enter_shard(connection, None):
            connection.execute(_UPDATE_COPY, copy._asdict())


def _erase_content(table_name: str, content: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, object] = dict.fromkeys(_ERASED_COLUMNS[table_name])
    changes |= {name: erase_details_fields(content.get(name)) for name in ("details", "terms")}
    if content.get("status") != "applied":
        changes["detail"] = ERASED_DETAIL
    return {name: changes.get(name, value) for name, value in content.items()}


def _read_references(
    subject: Subject, table_name: str, content: dict[str, Any], order_id: str | None
) -> References:
    references = subject.create_references(content.get("tenant"), content.get("lane"), order_id)
    if table_name in ("order_rows", "fact_rows"):
        references.add_document(
            [content.get("details"), {"customer_id": content.get("customer_id")}]
        )
        if content.get("reason") == "invalid":
            references.add_document({name: content.get(name) for name in ("metadata", "detail")})
    else:
        value = content.get("value") or content.get("decision")
        references.add_record(_decode_bytea(content.get("key")), _decode_bytea(value))
    return references


def _decode_bytea(value: str | None) -> bytes | None:
    """Decodes either format of `bytea_output`."""
    if value is None:
        return None
    if value.startswith("\\x"):
        return bytes.fromhex(value[2:])
    return value.encode().decode("unicode_escape").encode("latin-1")
