"""Reconstructs an operation's outcome from the stored rows, with the processor's own encoder."""

from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, text

from ...schemas.messages.control import LEDGER_RULES_VERSION, Directive
from ...schemas.messages.decision import AMEND, Decision, Details
from ...schemas.messages.digests import compute_operation_key
from ...schemas.messages.terms import decode_terms
from ..rules.batch import copy_order_state
from ..rules.event_time import cap_time
from ..rules.model import Fact, Order, decode_transfers
from ..storage import tables
from ..storage.database import run_prepared
from ..storage.outcome_encoder import encode_outcome
from ..storage.pending import read_pending_by_key
from ..storage.shards import enter_shard
from .orders import ORDER_COLUMNS, decode_metadata, find_order

_HAS_KEY = "operation_key = CAST(:key AS uuid)"
_FACT_COLUMNS = {name: name for name in Fact.__struct_fields__[: len(tables.facts.columns)]} | {
    "operation_key": "uuid_send(operation_key)",
    **{
        name: f"convert_to(CAST({name} AS text), 'UTF8')"
        for name in ("postings", "terms", "details", "metadata")
    },
}
_FACT = text(f"SELECT {', '.join(_FACT_COLUMNS.values())} FROM fact_rows WHERE {_HAS_KEY}")
_PENDING_METADATA = text(f"SELECT metadata FROM pending_rows WHERE {_HAS_KEY}")
_ORDER = text(f"SELECT {ORDER_COLUMNS} FROM order_rows WHERE order_key = :order_key")
_TERMS = text("""
    SELECT CAST(coalesce(terms, details) AS text) FROM fact_rows
    WHERE order_key = :order_key AND event_version <= :version
        AND (terms IS NOT NULL OR event_version = 1)
    ORDER BY event_version DESC LIMIT 1
""")
_PARTITION = text("""
    SELECT next_offset, 1 + cardinality(rules_offsets)
    FROM partitions JOIN configurations USING (kafka_partition)
    WHERE kafka_partition = :partition_id
""")
_decode_details = msgspec.json.Decoder(Details).decode


class OperationLookup(NamedTuple):
    outcome: bytes | None
    """The outcome in Avro, or None if no record before `next_offset` has the operation id."""
    next_offset: int


def look_up_operation(
    connection: Connection, tenant: str, lane: str, operation_id: str, partition_id: int
) -> OperationLookup:
    """Returns a final outcome as it was published, or a pending one with the order's current state.

    As for a duplicate, the outcome has the schema version that the partition publishes now.
    """
    key = compute_operation_key(Directive(tenant, lane, operation_id, ""))
    with enter_shard(connection, partition_id):
        partition = connection.execute(_PARTITION, {"partition_id": partition_id})
        next_offset, rules_version = partition.one()
        fact = _find_final_fact(connection, key) or _find_pending_fact(
            connection, key, partition_id, rules_version
        )
    outcome = encode_outcome(fact, rules_version < LEDGER_RULES_VERSION)[1] if fact else None
    return OperationLookup(outcome, next_offset)


def _find_final_fact(connection: Connection, key: bytes) -> Fact | None:
    if not (row := next(run_prepared(connection, _FACT, {"key": key.hex()}), None)):
        return None
    fact = Fact(*row)
    fact.transfers = decode_transfers(fact.postings) if fact.postings else None
    fact.decision = Decision(
        tenant=fact.tenant or "",
        lane=fact.lane or "",
        operation_id=fact.operation_id or "",
        action=fact.action or "",
        order_id=fact.order_id,
        metadata=decode_metadata(fact.metadata),
        details=_decode_details(fact.details) if fact.details else None,
    )
    if fact.order_key is not None:
        _attach_order(connection, fact)
    return fact


def _attach_order(connection: Connection, fact: Fact) -> None:
    """Sets `fact.order`, with the terms that applied at `fact.version`."""
    version = fact.version or 0
    parameters = {"order_key": fact.order_key, "version": version}
    fact.order = order = Order(*connection.execute(_ORDER, parameters).one())
    if version < order.terms_version:
        order.past_terms = {version: decode_terms(connection.scalar(_TERMS, parameters))}
    # A lifecycle's own edge named AMEND has terms only if it settles.
    if fact.action == AMEND and fact.terms and not fact.is_settlement:
        fact.is_amendment, order.terms = True, decode_terms(fact.terms)


def _find_pending_fact(
    connection: Connection, key: bytes, partition_id: int, rules_version: int
) -> Fact | None:
    if not (rows := read_pending_by_key(connection, [key], is_bounded=False)):
        return None
    operation, result = rows[0].operation, rows[0].result
    decision = operation.decision
    decision.metadata = decode_metadata(connection.scalar(_PENDING_METADATA, {"key": key.hex()}))
    fact = Fact(
        *(partition_id, operation.offset, rows[0].sequence, operation.recorded_at, operation.at),
        operation_id=decision.operation_id,
        action=decision.action,
        decision=decision,
        **msgspec.structs.asdict(result),
    )
    if order := find_order(connection, decision.tenant, decision.lane, decision.order_id):
        fact.from_state = order.state
        copy_order_state(fact, order)
    else:
        fact.courier_id = decision.courier_id
    if rules_version > 1:
        cap_time(fact, order.activate_at if order else None)
    return fact
