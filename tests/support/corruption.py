"""Lanes that hold every kind of row, and changes to those rows derived from column types."""

import re
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.resources import files

import psycopg
from confluent_kafka import Producer, murmur2
from sqlalchemy import ARRAY, JSON, Boolean, Integer, LargeBinary, Numeric, Text, Uuid

from orderlane import streams
from orderlane.projector.storage import tables
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.messages.control import RESUME, Directive
from tests.support.decisions import (
    COURIER_ACTIONS,
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    set_courier,
    set_merchant,
)
from tests.support.delivery_orders import OFFERED, build_delivery_decisions
from tests.support.history import HOUR, JSON_HEADERS, create_ledger_decisions, park_decisions

# Maps each table to the column that holds "<lane>/<name>;", or to `order_key` for the order with
# that id, and to the name of one row of each kind.
ROW_KINDS = {
    tables.facts: (
        "operation_id",
        [
            *(f"settled.{action}" for action in ("F-SUBMIT", "F-PREPARE", "ALLOCATE", "F-ASSIGN")),
            *("settled.F-PAY-OK", "settled.F-SETTLE", "settled.REFUND", "partial.F-PAY-PARTIAL"),
            *("cancelled.F-CANCEL-C", "set-courier", "set-merchant", "rejected", "stale"),
            *("absent.F-READY", "capped", "waited.F-MERCHANT-ACCEPT", "resumed.F-MERCHANT-ACCEPT"),
        ],
    ),
    tables.orders: ("order_id", ["settled", "cancelled", "scheduled", "waited", "resumed"]),
    tables.resources: ("resource_id", ["courier", "merchant", "unlimited"]),
    tables.pending: ("operation_id", ["waiting", "parked.F-MERCHANT-ACCEPT", "parked.F-PREPARE"]),
    tables.dead_letters: ("key", ["malformed", "tombstone"]),
    tables.open_orders: ("order_key", ["scheduled", "waited"]),
    tables.allocations: ("order_key", ["settled", "partial"]),
    tables.balances: ("party", ["unlimited"]),
}
# The rows of `populate_ledger_lanes`. They have their own lanes, which keeps the lanes small.
LEDGER_ROW_NAMES = {
    tables.facts: [
        *(f"amended.{name}" for name in ("AMEND", "ADJUST", "REFUND", "rejected")),
        *("closed.F-CANCEL-C", "cash.F-PAY-PARTIAL", "PAYOUT", "PAYOUT-FAILED", "PAY-IN"),
    ],
    tables.orders: ["amended", "closed", "cash", "offered"],
    tables.open_orders: ["offered"],
    tables.balances: ["shop", "rider"],
}
# tests/support/retained_history.py creates the rows of these tables.
RETENTION_TABLES = (
    *(tables.markers, tables.archives, tables.archived_balances, tables.archived_lanes),
    *(tables.erased_facts, tables.erased_dead_letters),
)
# Maps each column type to a SQL expression that differs from {0}, even if {0} is null.
_OTHER_VALUES = {
    Integer: "coalesce({0} + 1, 1)",
    Numeric: "{0} + 1",
    Boolean: "NOT coalesce({0}, false)",
    Text: "coalesce({0}, '') || 'x'",
    LargeBinary: "coalesce({0}, '') || 'x'",
    Uuid: "CAST(md5(CAST({0} AS text)) AS uuid)",
    JSON: """CAST(coalesce(CAST({0} AS jsonb), '{{}}') || '{{"payer": "courier"}}' AS json)""",
    ARRAY: "{0} || {0}",
}


def get_id(lane, name):
    """No id is a substring of another id, so a test can search a finding's text for an id."""
    return f"{lane}/{name};"


def get_other_value(column):
    [template] = [sql for kind, sql in _OTHER_VALUES.items() if isinstance(column.type, kind)]
    return template.format(column.name)


def get_row_condition(table, lane, name):
    if (id_column := ROW_KINDS[table][0]) == "order_key":
        condition = get_row_condition(tables.orders, lane, name)
        return f"order_key = (SELECT order_key FROM order_rows WHERE {condition})"
    return f"{id_column} = '{get_id(lane, name)}'"


def populate_ledger_lanes(ns, lanes):
    """Gives each lane the rows of `LEDGER_ROW_NAMES`. The `delivery` lifecycle must be active."""
    scripts = [create_ledger_decisions(lane, partial(get_id, lane)) for lane in lanes]
    delivery_scripts = [
        build_delivery_decisions(
            OFFERED, get_id(lane, "offered"), lane, courier_id=get_id(lane, "rider")
        )
        for lane in lanes
    ]
    scripts += [script[:-1] for script in delivery_scripts]
    ns.send([decision for script in scripts for decision in script])
    # An offer needs its own log time, or a null `stage_entered_at` would mean the same time.
    ns.send([script[-1] for script in delivery_scripts])
    ns.process()


def populate_lanes(ns, lanes):
    """Gives each lane the rows of `ROW_KINDS`."""
    ns.send([lane_decision for lane in lanes for lane_decision in _create_decisions(lane)])
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True})
    for lane in lanes:
        for name, value, headers in ("malformed", b"{", JSON_HEADERS), ("tombstone", None, None):
            key = get_id(lane, name)
            producer.produce(ns.settings.decisions_topic, value, key, 0, headers=headers)
    assert producer.flush(60) == 0
    ns.process()
    park_decisions(
        ns,
        [
            _create_decision(lane, order, action, metadata={"trace": "t"})
            for lane in lanes
            for order in ("resumed", "parked")
            for action in MERCHANT_ACTIONS[1:3]
        ],
    )
    for partition in ns.partitions:
        directives = [
            Directive("default", lane, get_id(lane, "resumed.F-MERCHANT-ACCEPT"), RESUME)
            for lane in lanes
            if murmur2(lane.encode(), len(ns.partitions)) == partition
        ]
        ns.produce(partition, map(encode_control, directives))
    ns.send([_create_decision(lane, "waited", "F-SUBMIT") for lane in lanes])
    ns.process()


@contextmanager
def restore_tables_on_exit(ns, *table_names):
    for name in table_names:
        ns.execute_sql(f"CREATE TABLE saved_{name} AS TABLE {name}")
    try:
        yield
    finally:
        for name in table_names:
            ns.execute_sql(f"TRUNCATE {name}; INSERT INTO {name} TABLE saved_{name}")
            ns.execute_sql(f"DROP TABLE saved_{name}")


def try_update(connection, table, assignments, condition):
    """Returns whether a row changed: false for a constraint violation or a no-op update."""
    with suppress(psycopg.IntegrityError):
        old_rows = connection.execute(f"SELECT t::text FROM {table} t WHERE {condition}").fetchall()
        assert len(old_rows) == 1, f"{condition} matches {len(old_rows)} rows of {table}"
        statement = f"UPDATE {table} t SET {assignments} WHERE {condition} RETURNING t::text"
        return connection.execute(statement).fetchall() != old_rows
    return False


def collect_findings(ns):
    """Returns the findings of `verify` and the findings of `replay`."""
    settings = ns.settings
    return streams.verify(settings=settings).findings, streams.replay(settings=settings).findings


def _create_decision(lane, order, action, name=None, **fields):
    operation_id = get_id(lane, name or f"{order}.{action}")
    if action in ("F-SUBMIT", "F-SCH-CREATE"):
        fields["merchant_id"] = get_id(lane, "unlimited" if order == "partial" else "merchant")
    elif action == "ALLOCATE":
        fields["courier_id"] = get_id(lane, "courier")
    return build_decision(action, get_id(lane, order), lane, operation_id=operation_id, **fields)


def _create_decisions(lane):
    def create_decision(*arguments, **fields):
        return _create_decision(lane, *arguments, **fields)

    tomorrow = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    optional_terms = {"payment_ref": "card", "deadline": tomorrow, "historical": True}
    return [
        set_courier(5, get_id(lane, "courier"), lane, operation_id=get_id(lane, "set-courier")),
        set_merchant(5, get_id(lane, "merchant"), lane, operation_id=get_id(lane, "set-merchant")),
        create_decision("settled", "F-SUBMIT", metadata={"trace": "t"}, **optional_terms),
        *(create_decision("settled", action) for action in HAPPY_PATH[1:]),
        create_decision("settled", "REFUND", payer="merchant"),
        create_decision("settled", "F-READY", "rejected"),
        create_decision("settled", "F-CANCEL-C", "stale", expected_version=1),
        *(
            create_decision("partial", action)
            for action in [*MERCHANT_ACTIONS, *COURIER_ACTIONS, "F-PAY-PARTIAL"]
        ),
        create_decision("cancelled", "F-SUBMIT", customer_id=None),
        create_decision("cancelled", "F-MERCHANT-ACCEPT", "capped", at=tomorrow),
        create_decision("cancelled", "F-CANCEL-C"),
        create_decision("scheduled", "F-SCH-CREATE"),
        create_decision("absent", "F-READY"),
        create_decision("absent", "F-PREPARE", "waiting", wait_seconds=HOUR),
        create_decision("waited", "F-MERCHANT-ACCEPT", wait_seconds=HOUR),
        *(create_decision(order, "F-SUBMIT") for order in ("resumed", "parked")),
    ]


RETENTION_CHECKS = "archives", "erasures"


def list_check_messages(check_names):
    """Returns the format strings of the problems that the named SQL checks can report."""
    checks_directory = files("orderlane.projector.audit") / "checks"
    source = "".join((checks_directory / f"{name}.sql").read_text() for name in check_names)
    return re.findall(r"THEN (?:format\()?'([^']* [^']* [^']*)'", source)
