"""Reads and writes the rules' state with SQLAlchemy Core, which is faster than the ORM."""

from datetime import timedelta

import projection
import rules
from sqlalchemy import Connection, Insert, MetaData, Select, Table, and_, bindparam, select
from sqlalchemy.dialects.postgresql import insert

_TERM_COLUMNS = (
    "goods",
    "discount",
    "delivery_fee",
    "tip",
    "service_fee",
    "payment_ref",
    "historical",
)
_SCOPE_COLUMNS = "tenant", "lane"
_MICROSECOND = timedelta(microseconds=1)


def build_statements(
    connection: Connection, schema: str
) -> tuple[dict[str, Select], dict[str, Insert]]:
    """Returns the queries by kind of state, and the writes by table."""
    metadata = MetaData(schema=schema)
    with connection.begin():
        metadata.reflect(connection)
    tables = {table.name: table for table in metadata.tables.values()}
    writes = {name: _build_write_statement(table) for name, table in tables.items()}
    return _build_read_statements(tables), writes


def read_state(
    connection: Connection, queries: dict[str, Select], decision: dict, kind: str, name: str
) -> dict | None:
    scope = {column: decision[column] for column in _SCOPE_COLUMNS}
    row = connection.execute(queries[kind], scope | {"name": name}).first()
    if row is None:
        return None
    value = row._asdict()
    if kind == "order":
        for column in "created_at", "updated_at":
            value[column] = (value[column] - projection.EPOCH) // _MICROSECOND
    return value


def group_rows_by_table(result: rules.DecisionResult) -> dict[str, list[dict]]:
    """Groups the rows by table, and adds the columns that the rules read back as state."""
    tables: dict[str, list[dict]] = {}
    for table, row in projection.build_rows(result):
        tables.setdefault(table, []).append(row)
    if result.fact:
        tables["operation_facts"][0]["digest"] = result.fact["digest"]
    if "orders" in tables and result.outcome["action"] == "F-SUBMIT":
        tables["order_terms"] = [projection.build_row(result.outcome, *_TERM_COLUMNS)]
    return tables


def _build_write_statement(table: Table) -> Insert:
    if not (key := projection.UPSERT_KEYS.get(table.name)):
        return table.insert()
    statement = insert(table)
    changes = {column.name: column for column in statement.excluded if column.name not in key}
    return statement.on_conflict_do_update(index_elements=key, set_=changes)


def _build_read_statements(tables: dict[str, Table]) -> dict[str, Select]:
    facts, orders, terms = tables["operation_facts"], tables["orders"], tables["order_terms"]
    join_condition = and_(
        *(orders.c[column] == terms.c[column] for column in projection.UPSERT_KEYS["orders"])
    )
    order = select(orders, terms.c[_TERM_COLUMNS]).join(terms, join_condition)
    return {
        "operation": _filter_by_id(
            select(facts.c["digest", "status", "reason"]), facts, "operation_id"
        ),
        "order": _filter_by_id(order, orders, "order_id"),
        "merchant": _filter_by_id(select(tables["merchants"]), tables["merchants"], "merchant_id"),
        "courier": _filter_by_id(select(tables["couriers"]), tables["couriers"], "courier_id"),
    }


def _filter_by_id(query: Select, table: Table, id_column: str) -> Select:
    scope = (table.c[column] == bindparam(column) for column in _SCOPE_COLUMNS)
    return query.where(table.c[id_column] == bindparam("name"), *scope)
