"""The `erase` command removes a customer's personal data from the projection."""

from collections.abc import Callable, Iterator, Mapping
from itertools import batched

from msgspec import Struct

from ....projector.queries.dead_letters import count_dead_letters
from ....projector.retention.erasure_catalog import drop_rebuild_schema, refresh_statistics
from ....projector.retention.erasure_copies import erase_copies
from ....projector.retention.erasure_search import (
    OpenOrder,
    PendingOperation,
    RowKeys,
    SearchResult,
    search_customer_rows,
)
from ....projector.retention.erasure_subject import Subject
from ....projector.storage.database import Database
from ....projector.storage.partitions import read_partitions
from ....projector.storage.selection import Selection, check_exists
from ....projector.storage.shards import detect_shard_moves
from ....schemas.errors import InputError, NotKnownYet, OrderlaneError
from ....schemas.fault_points import FaultPoint
from ....schemas.messages.control import (
    ERASE,
    MAX_DEAD_LETTER_KEYS,
    MAX_OPERATION_KEYS,
    Maintenance,
    OrderVersion,
)
from ....schemas.messages.validation import check_id
from ...projection import create_database_handle
from ...runtime.logs import Progress
from ...runtime.timeouts import WaitTimeout
from ...settings import Settings
from ..backlog import select_partitions, wait_for_backlog, wait_for_outboxes
from ..maintenance import send_maintenance
from .processor_check import check_processor

MAX_ROUNDS = 10
"""A round searches for the customer's rows and erases them. It skips an order that has changed."""
ORDERS_PER_RECORD = 200
FACTS_PER_RECORD = 10_000
"""Both limits keep an ERASE transaction short, and well within the partition's lease."""
RECORDS_PER_SEND = 10

REMAINING_COPIES = (
    "both topics, until `orderlane trim` deletes the earlier records",
    "earlier checkpoints, until you delete them",
    "database backups, archived WAL, and dead tuples until PostgreSQL vacuums and reuses them",
    "the sinks' failed-events topic and JSON topics, webhook receivers and other subscribers",
    "client outboxes, for decisions that are unsent or were rejected by Kafka",
)

_QUEUED_MESSAGE = (
    "the wait for the processor timed out, and the erasure is queued: a processor will apply the "
    "records that were sent. See `orderlane status`, then run `orderlane erase` again to erase "
    "any remaining rows"
)

AFTER_STEP = FaultPoint[[str]]()
"""Triggers after each search and each change, with the name of the step."""


class ErasurePlan(Struct, frozen=True):
    """The rows to erase, and the customer's rows that must keep their data for now."""

    order_count: int
    fact_count: int
    """The number of facts outside those orders, such as rejected root edges."""
    dead_letter_count: int
    open_dead_letter_count: int
    """How many of those dead letters are not dismissed. An erased letter cannot be resent."""
    replaced_row_count: int
    unattributed_count: int
    """How many of those rows have no known customer, because their order is archived or erased."""
    open_orders: list[OpenOrder]
    pending_operations: list[PendingOperation]
    deferred_dead_letter_count: int
    """The number of dead letters of open orders."""

    @property
    def row_count(self) -> int:
        return self.order_count + self.fact_count + self.dead_letter_count + self.replaced_row_count

    @property
    def is_customer_found(self) -> bool:
        has_open_rows = bool(self.open_orders or self.pending_operations)
        return has_open_rows or self.row_count > self.unattributed_count


class ErasureResult(Struct, frozen=True):
    plan: ErasurePlan
    is_confirmed: bool
    is_customer_found: bool
    """False if no row had the id: it is mistyped, already erased, or only in archived orders."""
    open_orders: list[OpenOrder]
    """The orders that still have the customer's data. Call `erase` again after they end."""
    pending_operations: list[PendingOperation]
    remaining_copies: list[str] = []

    @property
    def is_complete(self) -> bool:
        """Whether no row of the projection has the id. Check `is_customer_found` for a typo."""
        return self.is_confirmed and not (self.open_orders or self.pending_operations)


def erase(
    tenant: str,
    customer_id: str,
    *,
    confirm: Callable[[ErasurePlan], bool],
    lane: str | None = None,
    all_lanes: bool = False,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> ErasureResult:
    """Passes the plan to `confirm`, and erases the customer's data if `confirm` returns True.

    A processor must be running. Pass exactly one of `lane` and `all_lanes`. `timeout` limits each
    wait for the processors. Every step is idempotent, so concurrent calls need no lock.
    """
    if (lane is not None) == all_lanes:
        raise InputError("specify exactly one of lane (--lane) and all_lanes (--all-lanes)")
    _check_customer_id(customer_id)
    settings, selection = settings or Settings(), Selection(tenant, lane)
    subject = Subject(selection, customer_id)
    with create_database_handle(settings) as database:
        # Without a filter, the wait includes the records that will become dead letters.
        wait_for_backlog(settings, Selection(), WaitTimeout(timeout))
        rows = _search_rows(database, subject)
        plan = current_plan = _build_plan(rows)
        if not plan.is_customer_found:
            _check_spelling(database, subject)
        check_processor(database, _list_partition_ids(rows), timeout)
        if not confirm(plan):
            open_rows = plan.open_orders, plan.pending_operations
            return ErasureResult(plan, False, plan.is_customer_found, *open_rows)
        for _ in range(MAX_ROUNDS):
            if current_plan.row_count:
                _erase_rows(settings, database, subject, rows, timeout)
                rows = _search_rows(database, subject)
                current_plan = _build_plan(rows)
        if current_plan.row_count:
            raise OrderlaneError(
                f"{current_plan.row_count:,} of the customer's rows remain after {MAX_ROUNDS} "
                "attempts, because decisions for them keep arriving; stop the sender and run "
                "`orderlane erase` again"
            )
        with database.snapshot() as connection:
            partitions = select_partitions(read_partitions(connection), selection)
            partition_ids = {partition.kafka_partition for partition in partitions}
        wait_for_outboxes(settings, partition_ids, WaitTimeout(timeout))
        with database.transaction() as connection:
            copies = [*REMAINING_COPIES, *drop_rebuild_schema(connection, settings.namespace)]
        with database.transaction() as connection:
            copies += refresh_statistics(connection, settings.namespace)
        open_rows = rows.open_orders, rows.pending_operations
        return ErasureResult(plan, True, plan.is_customer_found, *open_rows, copies)


def _check_customer_id(customer_id: str) -> None:
    """Raises `InputError` for an id that no decision can have. The message omits the id."""
    if not isinstance(customer_id, str):
        raise InputError(f"customer_id has type {type(customer_id).__name__}, expected str")
    check_id("customer_id (--customer)", customer_id)
    if customer_id.encode(errors="ignore").decode() != customer_id:
        raise InputError("customer_id (--customer) is not valid UTF-8")


def _check_spelling(database: Database, subject: Subject) -> None:
    """Raises `InputError` if the arguments are a likely reason that no row has the customer."""
    with database.snapshot() as connection:
        check_exists(connection, subject.selection)
    if subject.customer_id != subject.customer_id.strip():
        problem = "customer_id (--customer) has leading or trailing whitespace, and matches no row"
        raise InputError(f"{problem}; remove the whitespace")


def _search_rows(database: Database, subject: Subject) -> SearchResult:
    with database.snapshot() as connection, detect_shard_moves(connection):
        counts = (count_dead_letters(connection, is_dismissed=value) for value in (False, True))
        progress = Progress("erase, dead letters searched", sum(counts))
        rows = search_customer_rows(connection, subject, progress.report_count)
    AFTER_STEP.trigger("search")
    return rows


def _build_plan(rows: SearchResult) -> ErasurePlan:
    keys = [*rows.direct_rows.values(), *rows.indirect_rows.values()]
    return ErasurePlan(
        order_count=sum(len(partition.orders) for partition in keys),
        fact_count=sum(len(partition.operation_keys) for partition in keys),
        dead_letter_count=sum(len(partition.dead_letters) for partition in keys),
        open_dead_letter_count=rows.open_dead_letter_count,
        replaced_row_count=rows.copy_count,
        unattributed_count=rows.unattributed_count,
        open_orders=rows.open_orders,
        pending_operations=rows.pending_operations,
        deferred_dead_letter_count=rows.deferred_dead_letter_count,
    )


def _list_partition_ids(rows: SearchResult) -> set[int]:
    """Returns the partitions that need an ERASE record."""
    return {
        partition_id
        for keys in (rows.indirect_rows, rows.direct_rows)
        for partition_id, _ in _build_records(keys)
    }


def _erase_rows(
    settings: Settings,
    database: Database,
    subject: Subject,
    rows: SearchResult,
    timeout: float | None,
) -> None:
    """Erases the rows that have the id last, so that a rerun after a crash finds the others."""
    if rows.copy_count:
        with database.transaction() as connection:
            erase_copies(connection, subject)
        AFTER_STEP.trigger("replaced_rows")
    for step, keys in ("indirect_rows", rows.indirect_rows), ("direct_rows", rows.direct_rows):
        records = list(_build_records(keys))
        progress = Progress("erase, records applied", len(records))
        for start in range(0, len(records), RECORDS_PER_SEND):
            progress.report_count(start)
            try:
                send_maintenance(settings, records[start : start + RECORDS_PER_SEND], timeout)
            except NotKnownYet as error:
                raise NotKnownYet(_QUEUED_MESSAGE) from error
            AFTER_STEP.trigger(step)


def _build_records(keys_by_partition: Mapping[int, RowKeys]) -> Iterator[tuple[int, Maintenance]]:
    for partition_id, keys in keys_by_partition.items():
        for letters in batched(keys.dead_letters, MAX_DEAD_LETTER_KEYS, strict=False):
            yield partition_id, Maintenance(ERASE, dead_letters=letters)
        for facts in batched(sorted(keys.operation_keys), MAX_OPERATION_KEYS, strict=False):
            yield partition_id, Maintenance(ERASE, operation_keys=facts)
        for orders in _split_orders(keys.orders):
            yield partition_id, Maintenance(ERASE, orders=orders)


def _split_orders(fact_counts: Mapping[OrderVersion, int]) -> Iterator[tuple[OrderVersion, ...]]:
    """Yields the orders of each record. An order above `FACTS_PER_RECORD` has its own record."""
    orders: list[OrderVersion] = []
    total = 0
    for order, fact_count in fact_counts.items():
        if orders and (len(orders) == ORDERS_PER_RECORD or total + fact_count > FACTS_PER_RECORD):
            yield tuple(orders)
            orders, total = [], 0
        orders.append(order)
        total += fact_count
    if orders:
        yield tuple(orders)
