"""Searches one snapshot for the rows that hold a customer's data.

Orders are found through an index. The other searches scan `fact_rows` once (or one lane's range of
its primary key), `pending_rows`, `dead_letter_rows` and `replaced_rows`. Memory is proportional to
the number of the customer's own rows.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct, field
from sqlalchemy import Connection, Row, TextClause, text

from ...schemas.messages.control import DeadLetterKey, OrderVersion
from ...schemas.messages.digests import compute_key_range
from ...schemas.postgres.pipeline import Parameters
from ..storage.archive import build_marker_condition, find_archived_orders
from ..storage.bulk import build_input_relation, encode_column_arrays
from ..storage.erasure import HAS_PERSONAL_FIELDS
from ..storage.shards import execute_on_shards, iterate_shards
from .erasure_copies import find_copies
from .erasure_subject import LaneAndOrderId, Match, Subject

_NAME_COLUMNS = {"lane": "text", "order_id": "text"}
_NAMES = build_input_relation(_NAME_COLUMNS)
_HAS_NAME = "(order_id, lane, tenant) = (input.order_id, input.lane, :tenant)"
_IS_NOT_ERASED = """NOT EXISTS (
    SELECT FROM erased_fact_rows e
    WHERE (e.operation_key, e.kafka_partition) = (f.operation_key, f.kafka_partition) OFFSET 0
)"""
_HAS_NO_OWNER = "f.order_key IS NULL AND coalesce(details ->> 'customer_id', '') = ''"

_ORDERS = """
    SELECT lane, order_id, order_key, kafka_partition, state, active, last_sequence, fact_count
    FROM (SELECT * FROM order_rows WHERE customer_id = :customer_id OFFSET 0) o, LATERAL (
        SELECT coalesce(max(sequence), 0) AS last_sequence, count(*) AS fact_count FROM fact_rows f
        WHERE (f.order_key, f.kafka_partition) = (o.order_key, o.kafka_partition)
    ) facts
    WHERE {scope} ORDER BY order_key
"""
# An invalid decision is stored without `details`, so only its other texts can have the id.
_UNAPPLIED_FACTS = f"""
    SELECT operation_key, kafka_partition, lane, order_id, order_key, reason, is_archived,
        details ->> 'customer_id' AS customer_id, detail,
        CASE WHEN reason = 'invalid' THEN CAST(metadata AS text) END AS metadata
    FROM fact_rows f, LATERAL (
        SELECT CASE WHEN {_HAS_NO_OWNER} AND {HAS_PERSONAL_FIELDS}
            THEN {build_marker_condition("f")}
        END AS is_archived
    ) marker
    WHERE status <> 'applied' AND {{scope}} AND CASE WHEN status <> 'applied' THEN
        details ->> 'customer_id' = :customer_id OR is_archived OR reason = 'invalid'
            AND (strpos(detail, :customer_id) > 0 OR strpos(CAST(metadata AS text), :json_id) > 0)
    END
"""
_IN_KEY_RANGE = " AND operation_key BETWEEN :min_key AND :max_key"
_FACTS_WITHOUT_ORDER = text(f"""
    SELECT operation_key, kafka_partition FROM {_NAMES}, LATERAL (
        SELECT * FROM fact_rows WHERE {_HAS_NAME} AND event_version IS NULL OFFSET 0
    ) f WHERE status <> 'applied' AND {_HAS_NO_OWNER} AND {_IS_NOT_ERASED}
""")
_EXISTING_ORDERS = text(f"""
    SELECT lane, order_id FROM {_NAMES}
    WHERE EXISTS (SELECT FROM order_rows WHERE {_HAS_NAME} OFFSET 0)
""")
_PENDING_BY_ID = """
    SELECT lane, order_id, operation_id, status, decision FROM pending_rows p
    WHERE {scope} AND position(convert_to(:customer_id, 'UTF8') IN decision) > 0
"""
_PENDING_BY_ORDER = text(f"""
    SELECT p.* FROM {_NAMES}, LATERAL (
        SELECT lane, order_id, operation_id, status FROM pending_rows WHERE {_HAS_NAME} OFFSET 0
    ) p
""")
_DEAD_LETTERS = text("""
    SELECT kafka_partition, generation, kafka_offset, dismissed_at, key, value
    FROM dead_letter_rows WHERE key IS NOT NULL OR value IS NOT NULL
""")
_ARCHIVING_PARTITIONS = text("SELECT DISTINCT kafka_partition FROM archive_rows")
_ROWS_PER_FETCH = 50
"""A dead letter can have several megabytes."""


class OpenOrder(Struct, frozen=True):
    """An order that keeps its data, because it is active or has a pending operation."""

    lane: str
    order_id: str
    state: str


class PendingOperation(Struct, frozen=True, order=True):
    """A waiting or parked operation that keeps its data."""

    lane: str
    order_id: str
    operation_id: str
    status: str


class RowKeys(Struct):
    """The rows to erase in one partition."""

    orders: dict[OrderVersion, int] = {}
    """The number of facts of each order."""
    operation_keys: set[str] = set()
    dead_letters: list[DeadLetterKey] = []


class SearchResult(Struct):
    direct_rows: defaultdict[int, RowKeys] = field(default_factory=lambda: defaultdict(RowKeys))
    """The rows that have the customer's id, by partition."""
    indirect_rows: defaultdict[int, RowKeys] = field(default_factory=lambda: defaultdict(RowKeys))
    """The other rows, which can be found only while `direct_rows` are not erased."""
    copy_count: int = 0
    unattributed_count: int = 0
    """The number of the rows to erase whose customer is unknown, such as an archived order's."""
    open_dead_letter_count: int = 0
    deferred_dead_letter_count: int = 0
    open_orders: list[OpenOrder] = []
    pending_operations: list[PendingOperation] = []


def search_customer_rows(
    connection: Connection, subject: Subject, report_progress: Callable[[int], None]
) -> SearchResult:
    """Also adds the orders to `subject`. `report_progress` receives a count of dead letters."""
    return _Search(connection, subject, report_progress).find_rows()


def _to_pending_operation(row: Row[Any]) -> PendingOperation:
    return PendingOperation(row.lane, row.order_id, row.operation_id, row.status)


class _Search:
    def __init__(
        self, connection: Connection, subject: Subject, report_progress: Callable[[int], None]
    ) -> None:
        self._connection, self._subject = connection, subject
        self._report_progress, self._result = report_progress, SearchResult()

    def find_rows(self) -> SearchResult:
        subject, result = self._subject, self._result
        orders = list(self._stream_rows(_ORDERS, "o"))
        subject.add_names([(order.lane, order.order_id) for order in orders])
        # The facts of the customer's own orders are erased with those orders.
        facts, archived_facts = self._find_unapplied_facts({order.order_key for order in orders})
        pending_operations = self._find_pending_operations()
        names = {(row.lane, row.order_id) for row in facts}
        names |= {(operation.lane, operation.order_id) for operation in pending_operations}
        self._add_missing_orders(names | self._find_dead_letter_orders())

        rows = self._look_up_names(_PENDING_BY_ORDER, subject.names)
        own_operations = {_to_pending_operation(row) for row in rows}
        result.pending_operations = sorted(own_operations | pending_operations)
        subject.open_names = {(operation.lane, operation.order_id) for operation in own_operations}
        subject.open_names |= {(order.lane, order.order_id) for order in orders if order.active}
        for order in orders:
            if (order.lane, order.order_id) in subject.open_names:
                result.open_orders.append(OpenOrder(order.lane, order.order_id, order.state))
            else:
                version = OrderVersion(order.order_key, order.last_sequence)
                result.direct_rows[order.kafka_partition].orders[version] = order.fact_count
        self._add_facts(facts, archived_facts)
        self._add_dead_letters()
        for copy in find_copies(self._connection, subject):
            result.copy_count += 1
            result.unattributed_count += copy.is_unattributed
        return result

    def _find_unapplied_facts(self, order_keys: set[int]) -> tuple[list[Row[Any]], list[Row[Any]]]:
        """Returns the facts that have the customer's id, and those left by any archived order."""
        subject, query = self._subject, _UNAPPLIED_FACTS
        parameters: dict[str, object] = {
            "json_id": msgspec.json.encode(subject.customer_id).decode()[1:-1]
        }
        if (lane := subject.selection.lane) is not None:
            min_key, max_key = compute_key_range(lane)
            parameters |= {"min_key": UUID(bytes=min_key), "max_key": UUID(bytes=max_key)}
            query += _IN_KEY_RANGE
        facts, archived_facts = [], []
        for row in self._stream_rows(query, "f", parameters):
            references = subject.create_references()
            references.add_document({"customer_id": row.customer_id})
            if row.reason == "invalid":
                metadata = msgspec.json.decode(row.metadata or "null")
                references.add_document({"metadata": metadata, "detail": row.detail})
            if references.has_customer and row.order_key not in order_keys:
                facts.append(row)
            elif row.is_archived:
                archived_facts.append(row)
        return facts, archived_facts

    def _find_pending_operations(self) -> set[PendingOperation]:
        """Returns the pending operations whose decision has the customer's id."""
        operations = set()
        for row in self._stream_rows(_PENDING_BY_ID, "p"):
            references = self._subject.create_references()
            references.add_record(None, row.decision)
            if references.has_customer and row.order_id is not None:
                operations.add(_to_pending_operation(row))
        return operations

    def _find_dead_letter_orders(self) -> set[LaneAndOrderId]:
        """Returns the order of each dead letter that has the customer's id."""
        subject, names = self._subject, set()
        for row in self._stream_dead_letters():
            references = subject.create_references()
            references.add_record(row.key, row.value)
            is_own = references.has_customer and not references.has_other_customer
            if is_own and subject.is_in_scope(references):
                names.add(subject.get_order_name(references))
        return {name for name in names if name}

    def _add_missing_orders(self, names: Collection[tuple[str, str | None]]) -> None:
        """Attributes to the customer the orders in `names` that do not exist."""
        order_names = {(lane, order_id) for lane, order_id in names if order_id}
        rows = self._look_up_names(_EXISTING_ORDERS, order_names)
        self._subject.add_names(order_names - {(row.lane, row.order_id) for row in rows})

    def _add_facts(self, facts: list[Row[Any]], archived_facts: list[Row[Any]]) -> None:
        subject, result = self._subject, self._result
        for row in facts:
            if (row.lane, row.order_id) not in subject.open_names:
                result.direct_rows[row.kafka_partition].operation_keys.add(row.operation_key.hex)
        direct_keys = {row.operation_key for row in facts}
        for row in self._look_up_names(_FACTS_WITHOUT_ORDER, subject.names - subject.open_names):
            if row.operation_key not in direct_keys:
                result.indirect_rows[row.kafka_partition].operation_keys.add(row.operation_key.hex)
        for row in archived_facts:
            result.indirect_rows[row.kafka_partition].operation_keys.add(row.operation_key.hex)
            result.unattributed_count += (row.lane, row.order_id) not in subject.names

    def _add_dead_letters(self) -> None:
        subject, result = self._subject, self._result
        partition_ids = self._connection.scalars(_ARCHIVING_PARTITIONS).all()
        for rows in batched(self._stream_dead_letters(), _ROWS_PER_FETCH, strict=False):
            rows_by_name: defaultdict[LaneAndOrderId, list[Row[Any]]] = defaultdict(list)
            for row in rows:
                references = subject.create_references()
                references.add_record(row.key, row.value)
                if (match := subject.match_references(references)) is Match.DEFERRED:
                    result.deferred_dead_letter_count += 1
                elif match:
                    self._add_dead_letter(row, is_direct=match is Match.DIRECT)
                elif (
                    not references.has_other_customer
                    and subject.is_in_scope(references)
                    and (name := subject.get_order_name(references))
                ):
                    rows_by_name[name].append(row)
            for name in self._find_archived_names(rows_by_name, partition_ids):
                for row in rows_by_name[name]:
                    self._add_dead_letter(row, is_direct=False)
                    result.unattributed_count += 1

    def _find_archived_names(
        self, names: Collection[LaneAndOrderId], partition_ids: Collection[int]
    ) -> list[LaneAndOrderId]:
        """Searches each of `partition_ids`, because a dead letter can be on any partition."""
        tenant, archived_names = self._subject.selection.tenant, set[LaneAndOrderId]()
        for shard_id in iterate_shards(self._connection, partition_ids) if names else ():
            shard_partition_ids = partition_ids if shard_id is None else [shard_id]
            keys = [(tenant, *name, key) for name in names for key in shard_partition_ids]
            rows = find_archived_orders(self._connection, keys)
            archived_names.update((lane, order_id) for _, lane, order_id in rows)
        return [name for name in names if name in archived_names]

    def _add_dead_letter(self, row: Row[Any], *, is_direct: bool) -> None:
        rows = self._result.direct_rows if is_direct else self._result.indirect_rows
        key = DeadLetterKey(row.generation, row.kafka_offset)
        rows[row.kafka_partition].dead_letters.append(key)
        self._result.open_dead_letter_count += row.dismissed_at is None

    def _stream_dead_letters(self) -> Iterator[Row[Any]]:
        """Reads outside any shard, so that the caller can query every shard between rows."""
        for index, row in enumerate(self._stream_statement(_DEAD_LETTERS, {})):
            self._report_progress(index)
            yield row

    def _stream_rows(
        self, query: str, alias: str, parameters: dict[str, object] | None = None
    ) -> Iterator[Row[Any]]:
        """Runs `query` on each shard. `{scope}` is the tenant and lane of the relation `alias`."""
        statement = text(query.format(scope=self._subject.selection.to_sql(alias)))
        values = {**self._subject.parameters, **(parameters or {})}
        for _ in iterate_shards(self._connection):
            yield from self._stream_statement(statement, values)

    def _stream_statement(self, statement: TextClause, values: Parameters) -> Iterator[Row[Any]]:
        options = {"yield_per": _ROWS_PER_FETCH}
        with self._connection.execute(statement, values, execution_options=options) as rows:
            yield from rows

    def _look_up_names(
        self, query: TextClause, names: Collection[Sequence[object]]
    ) -> Iterable[Row[Any]]:
        parameters = self._subject.selection.parameters | encode_column_arrays(_NAME_COLUMNS, names)
        return execute_on_shards(self._connection, query, parameters)
