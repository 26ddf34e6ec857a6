"""Checks the stored rows against each other in SQL, independently of the rules' code."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Row, TextClause, exc, text

from ...schemas.errors import InputError
from ...schemas.lifecycle.catalog import (
    Catalog,
    get_cached_catalog,
)
from ...schemas.lifecycle.effects import ResourceState
from ...schemas.messages.erasure import ERASED_DETAIL, PERSONAL_FIELDS, PERSONAL_LINE_FIELD
from ..rules.model import SEQUENCE_BITS
from ..storage.open_orders import EXPECTED_OPEN_ORDERS, encode_polling_tables
from ..storage.partitions import list_overdue_limits
from ..storage.selection import Selection
from ..storage.shards import execute_on_shards, iterate_shards

type StoredRow = Row[*tuple[Any, ...]]

CONSISTENCY_CHECKS = (
    *("chains", "facts", "effects", "orders", "resources"),
    *("lookup_rows", "posting_times", "archives", "erasures"),
)
READINESS_CHECK = "readiness"

SET_WORK_MEMORY = text("SET LOCAL work_mem = '64MB'")
_LIFECYCLES = text("SELECT lifecycles, array_agg(kafka_partition) FROM configurations GROUP BY 1")
_OVERDUE_LIMITS = text("SELECT kafka_partition, overdue_limits FROM configurations ORDER BY 1")
_ERASURE_PARAMETERS = frozendict(
    erased_detail=ERASED_DETAIL,
    personal_key_pattern=f'"({"|".join((*PERSONAL_FIELDS, PERSONAL_LINE_FIELD))})"\\s*:',
)


class Finding(Struct, frozen=True):
    rule: str
    tenant: str | None
    lane: str | None
    order_id: str | None
    name: str | None
    """The id of the inconsistent order, operation, merchant or courier."""
    problem: str


def create_partition_finding(rule: str, partition_id: int, problem: str) -> Finding:
    return Finding(rule, None, None, None, f"partition {partition_id}", problem)


def create_unreadable_finding(reader: str, error: exc.DataError) -> Finding:
    cause = str(error.orig).partition("\n")[0]
    problem = f"{reader} cannot read a corrupt value: {cause}"
    return Finding("unreadable_value", None, None, None, None, problem)


def run_check(connection: Connection, check: str, selection: Selection) -> list[Finding]:
    """Runs checks/`check`.sql on each shard."""
    shards = iterate_shards(connection)
    return [finding for _ in shards for finding in _check_shard(connection, check, selection)]


def _check_shard(connection: Connection, check: str, selection: Selection) -> list[Finding]:
    catalogs, _ = read_catalogs(connection)
    parameters = {
        **selection.parameters,
        **_build_lifecycle_parameters(catalogs),
        **_ERASURE_PARAMETERS,
    }
    connection.execute(SET_WORK_MEMORY)
    try:
        with connection.begin_nested():
            rows = connection.execute(build_query(check, selection), parameters)
            return [Finding(*row) for row in rows]
    except exc.DataError as error:
        return [create_unreadable_finding(f"the check {check!r}", error)]


def build_query(name: str, selection: Selection, **conditions: str) -> TextClause:
    """Returns the query of checks/`name`.sql, to be bound with `selection.parameters`."""
    return text(expand_sql(_read_sql(name), **_build_conditions(selection), **conditions))


def expand_sql(template: str, **conditions: str) -> str:
    """Substitutes a query's conditions, and the fragments that several checks share."""
    is_money_action = _read_sql("is_money_action")
    order_history = _read_sql("order_history").format(is_money_action=is_money_action)
    return template.format(
        **conditions,
        is_money_action=is_money_action,
        event_log_times=_read_sql("event_log_times").format(order_history=order_history),
        stage_log_times=_read_sql("stage_log_times").format(order_history=order_history),
        parked_orders=_read_sql("parked_orders"),
        sequence_bits=SEQUENCE_BITS,
        fact_key=f"CAST(f.kafka_partition AS bigint) << {SEQUENCE_BITS} | f.sequence",
    )


def stream_rows(
    connection: Connection, query: TextClause, parameters: Mapping[str, object]
) -> Iterator[StoredRow]:
    return iter(connection.execute(query, parameters, execution_options={"yield_per": 10_000}))


def read_catalogs(connection: Connection) -> tuple[dict[int, Catalog], list[Finding]]:
    """Returns each partition's catalog, and a finding for each partition with invalid files."""
    catalogs, findings = dict[int, Catalog](), []
    for lifecycle_files, partition_ids in connection.execute(_LIFECYCLES):
        try:
            catalog = get_cached_catalog(tuple(file or "" for file in lifecycle_files))
            catalogs |= dict.fromkeys(partition_ids, catalog)
        except InputError as error:
            problem = f"configurations.lifecycles is invalid: {error}"
            for partition_id in sorted(partition_ids):
                findings.append(create_partition_finding("configuration", partition_id, problem))
    return catalogs, findings


def check_overdue_limits(connection: Connection, catalogs: Mapping[int, Catalog]) -> list[Finding]:
    """Checks that `configurations.overdue_limits` matches each partition's lifecycles."""
    findings = []
    for partition_id, limits in connection.execute(_OVERDUE_LIMITS):
        catalog = catalogs.get(partition_id)
        if catalog and limits != (expected := list_overdue_limits(catalog)):
            problem = f"configurations.overdue_limits is {limits}, expected {expected}"
            findings.append(create_partition_finding("configuration", partition_id, problem))
    return findings


def build_loop_parameters(catalogs: Iterable[Catalog]) -> dict[str, list[str]]:
    """Returns the `loop_key` values that checks/event_log_times.sql is bound with."""
    parameters: dict[str, list[str]] = {"stationary_edges": [], "self_loops": []}
    for lifecycle in (version for catalog in set(catalogs) for version in catalog.versions):
        for name, source, target in lifecycle.get_transitions():
            if source == target:
                is_stationary = lifecycle.edges[name].is_stationary(source)
                keys = parameters["stationary_edges" if is_stationary else "self_loops"]
                keys.append(f"{lifecycle.name} {name} {source}")
    return parameters


def count_rows(connection: Connection, selection: Selection) -> tuple[int, int]:
    """Returns the order count and the fact count of `selection`."""
    query = """
        SELECT (SELECT count(*) FROM order_rows o WHERE {orders}),
            (SELECT count(*) FROM fact_rows f WHERE {facts})
    """
    statement = text(query.format(**_build_conditions(selection)))
    rows = execute_on_shards(connection, statement, selection.parameters)
    return sum(row[0] for row in rows), sum(row[1] for row in rows)


def _read_sql(name: str) -> str:
    return (files(__package__) / "checks" / f"{name}.sql").read_text(encoding="utf-8")


def _build_conditions(selection: Selection) -> dict[str, str]:
    lanes = selection.get_lane_selection()
    in_orders = f"order_key IN (SELECT order_key FROM order_rows o WHERE {selection.to_sql('o')})"
    return {
        "is_unfiltered": str(not selection.parameters),
        "orders": selection.to_sql("o"),
        "expected_open_orders": EXPECTED_OPEN_ORDERS.format(
            orders=f"(SELECT * FROM order_rows o WHERE active AND {selection.to_sql('o')})"
        ),
        "pending": selection.to_sql("p"),
        "facts": lanes.to_sql("f") if selection.order_id is None else f"f.{in_orders}",
        "allocations": f"a.{in_orders}" if selection.parameters else "true",
        "entries": selection.to_sql("e"),
        "resources": lanes.to_sql("r"),
        "order_lanes": lanes.to_sql("o"),
        "fact_lanes": lanes.to_sql("f"),
    }


def _build_lifecycle_parameters(catalogs_by_partition: dict[int, Catalog]) -> dict[str, object]:
    catalogs = set(catalogs_by_partition.values())
    transitions = {
        (lifecycle.name, edge, source or "", target)
        for catalog in catalogs
        for lifecycle in catalog.versions
        for edge, source, target in lifecycle.get_transitions()
    }
    resource_states = {
        (name, state, active, *(part or "" for part in resource_state))
        for catalog in catalogs
        for name, state, active, resource_state in catalog.lifecycles_by_state_key
    }
    state_columns = ("lifecycle", "state", "active", *ResourceState._fields)
    return {
        "transitions": _encode_rows(("lifecycle", "edge", "source", "target"), transitions),
        "resource_states": _encode_rows(state_columns, resource_states),
        "polling_table": encode_polling_tables(catalogs_by_partition),
        **build_loop_parameters(catalogs),
    }


def _encode_rows(names: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> str:
    return msgspec.json.encode([dict(zip(names, row, strict=True)) for row in rows]).decode()
