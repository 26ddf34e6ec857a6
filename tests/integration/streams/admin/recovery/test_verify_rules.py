"""Each `verify` rule detects the corruption that it targets and names the affected row."""

from functools import partial

import pytest

from orderlane import streams
from orderlane.projector.audit.ledger_check import check_ledger
from orderlane.projector.audit.shard_check import find_cross_partition_duplicates
from orderlane.projector.audit.verifier import CONSISTENCY_CHECKS, READINESS_CHECK, run_check
from orderlane.projector.storage.database import Database
from orderlane.projector.storage.selection import Selection
from orderlane.projector.storage.shards import iterate_shards
from tests.support.corruption import RETENTION_CHECKS, list_check_messages
from tests.support.decisions import (
    COURIER_ACTIONS,
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    set_courier,
)
from tests.support.delivery_orders import OFFERED, build_delivery_decisions
from tests.support.deployment import Deployment
from tests.support.history import create_ledger_decisions

ORDER_ACTIONS = {
    "done": [*HAPPY_PATH, "REFUND", "F-PREPARE"],
    "paid": HAPPY_PATH[:-1],
    "partial": [*MERCHANT_ACTIONS, *COURIER_ACTIONS, "F-PAY-PARTIAL"],
    "cancelled": ["F-SUBMIT", "F-CANCEL-C"],
    "preparing": MERCHANT_ACTIONS[:3],
    "delivering": [*MERCHANT_ACTIONS, *COURIER_ACTIONS[:2]],
}


def build_fact_update(name, change):
    return f"UPDATE fact_rows SET {change} WHERE operation_id = '{name}' AND {_SCOPE}"


def build_order_update(name, change):
    return f"UPDATE order_rows SET {change} WHERE order_id = '{name}' AND {_SCOPE}"


def build_resource_update(name, change):
    return f"UPDATE resource_rows SET {change} WHERE resource_id = '{name}' AND {_SCOPE}"


def build_delete(table, column, name):
    return f"DELETE FROM {table} WHERE {column} = '{name}' AND {_SCOPE}"


def build_move(table, column, name):
    """Returns SQL that moves a row to the other partition. Citus rejects an UPDATE that does so."""
    return f"""
        CREATE TEMPORARY TABLE moved AS
            SELECT * FROM {table} WHERE {column} = '{name}' AND {_SCOPE};
        UPDATE moved SET kafka_partition = 1 - kafka_partition;
        {build_delete(table, column, name)};
        INSERT INTO {table} TABLE moved
    """


_SCOPE = "tenant = 'default' AND lane = 'mitte'"
_PENDING_FACT = f"""
    UPDATE pending_rows SET operation_key = operation_key('default', 'mitte', 'done.0')
    WHERE {_SCOPE}
"""
_NO_POSTINGS = "postings = NULL, posted_at = NULL, posted_merchant = NULL, posted_courier = NULL"


def build_lookup_update(table, name, change):
    order_key = f"(SELECT order_key FROM order_rows WHERE order_id = '{name}' AND {_SCOPE})"
    return f"UPDATE {table} SET {change} WHERE order_key = {order_key}"


def build_json_replacement(name, column, old_text, new_text):
    value = f"CAST(replace(CAST({column} AS text), '{old_text}', '{new_text}') AS json)"
    return build_fact_update(name, f"{column} = {value}")


def build_view_replacement(view, old_text, new_text):
    """Returns SQL that replaces `old_text` in the definition of `view`."""
    return f"""DO $$ BEGIN EXECUTE 'CREATE OR REPLACE VIEW {view} AS '
        || replace(pg_get_viewdef('{view}'), $a${old_text}$a$, $a${new_text}$a$); END $$"""


# Each case is (rule, expected row name, expected message fragment, corrupting SQL).
CORRUPTION_CASES = [
    (
        "event_chain",
        "done.2",
        "is not consecutive",
        build_delete("fact_rows", "operation_id", "done.1"),
    ),
    (
        "event_chain",
        "done.2",
        "but the previous state is",
        build_fact_update("done.2", "from_state = 'ready'"),
    ),
    (
        "event_chain",
        "done.2",
        "has no transition from",
        build_fact_update("done.2", "action = 'F-READY'"),
    ),
    (
        "event_chain",
        "done.2",
        "earlier than the previous event",
        build_fact_update("done.2", "at = 0"),
    ),
    ("fact_pairing", "stale", "is not final", build_fact_update("stale", "status = 'parked'")),
    (
        "fact_pairing",
        "done.2",
        "has no row in this tenant",
        build_delete("order_rows", "order_id", "done"),
    ),
    *(
        (
            "fact_pairing",
            "done.13",
            "has an event or an effect",
            build_fact_update("done.13", f"{effect} = '{value}'"),
        )
        for effect, value in (
            *dict.fromkeys(("event_version", "attempt", "merchant_delta", "terms"), 99).items(),
            *dict.fromkeys(("courier_delta", "postings", "posted_merchant"), 99).items(),
            ("is_capture", True),
        )
    ),
    (
        "fact_pairing",
        "done.0",
        "but the order row has",
        build_order_update("done", "order_id = 'other'"),
    ),
    (
        "fact_pairing",
        "stale",
        "is not an event of this order",
        build_fact_update("stale", "winner = 'paid.1'"),
    ),
    ("fact_pairing", "done.4", "is not an edge", build_fact_update("done.4", "event_version = 99")),
    ("fact_pairing", "PAYOUT", "has no order", build_fact_update("PAYOUT", "order_adjusted = 1")),
    (
        "fact_pairing",
        "done.2",
        "has no event_version or",
        build_fact_update("done.2", "event_version = NULL"),
    ),
    ("fact_pairing", "waits", "both a pending row and a fact", _PENDING_FACT),
    (
        "fact_pairing",
        "done.2",
        "but event_version is not 1",
        build_fact_update("done.2", "order_id = 'done'"),
    ),
    (
        "fact_pairing",
        "done.12",
        "has an effect that",
        build_fact_update("done.12", "is_capture = true"),
    ),
    (
        "fact_pairing",
        "done.2",
        "the fact has event_version",
        build_fact_update("done.2", "version = 9"),
    ),
    ("fact_effects", "done.5", "the fact has attempt", build_fact_update("done.5", "attempt = 1")),
    (
        "fact_effects",
        "done.11",
        "are impossible in state",
        build_fact_update("done.11", "is_settlement = NULL"),
    ),
    ("order_row", "done", "but the first event", build_order_update("done", "created_at = 0")),
    ("order_row", "done", "not match order_key", build_move("order_rows", "order_id", "done")),
    ("in_use", "c", "not match resource_key", build_move("resource_rows", "resource_id", "c")),
    (
        "fact_pairing",
        "waits",
        "and a fact in partition",
        f"{_PENDING_FACT}; {build_move('pending_rows', 'operation_id', 'waits')}",
    ),
    (
        "order_row",
        "done",
        "not the log time",
        build_order_update("done", "entered_at = entered_at + 1"),
    ),
    *(
        ("order_row", name, fragment, build_order_update(name, change))
        for name, fragment, change in (
            ("offered", "not the log time", "entered_at = stage_entered_at"),
            ("offered", "not the start of delivery stage", "stage_entered_at = entered_at"),
            ("preparing", "not the start of delivery stage", "stage_entered_at = entered_at"),
        )
    ),
    *(
        (
            "order_terms",
            "offered",
            f"{column} is ",
            build_order_update("offered", f"{column} = {value}"),
        )
        for column, value in (
            ("attributes", """'{"door": "1", "floor": "2"}'"""),
            ("attributes", "'[]'"),
            ("ready_at", "ready_at - 60000000"),
            ("charges", "NULL"),
        )
    ),
    *(
        (
            "open_order",
            "offered",
            "open_order_rows has",
            build_lookup_update("open_order_rows", "offered", change),
        )
        for change in ("queue = 'dispatch'", "queue_time = queue_time + 1")
    ),
    ("in_use", "c", "not match resource_key", build_resource_update("c", "resource_key = -1")),
    (
        "in_use",
        "c",
        "but its first fact has key",
        build_resource_update("c", "resource_key = resource_key + 1000"),
    ),
    (
        "order_row",
        "done",
        "the order has no event",
        build_order_update("done", "order_key = order_key + 1000"),
    ),
    *(
        ("order_row", "done", "but the last event has", build_order_update("done", change))
        for change in ("version = 10", "state = 'completed'", "updated_at = 0")
    ),
    *(
        (
            "order_terms",
            "amended",
            f"{column} is ",
            build_order_update("amended", f"{column} = '7'"),
        )
        for column in ("merchant_id", "payment_method", "goods", "tip", "total", "terms_version")
    ),
    *(
        ("order_terms", "done", f"{column} is 1,", build_order_update("done", f"{column} = 1"))
        for column in ("open_hold", "captured", "refunded", "adjusted")
    ),
    *(
        (
            "order_terms",
            name,
            "according to",
            build_order_update(name, "payment_status = 'released'"),
        )
        for name in ("paid", "preparing", "closed")
    ),
    *(
        ("ledger", name, "postings is None", build_fact_update(name, _NO_POSTINGS))
        for name in ("done.0", "done.11", "cancelled.1", "amended.AMEND", "PAY-IN")
    ),
    *(
        ("ledger", name, "postings is [", build_json_replacement(name, column, old_text, new_text))
        for name, column, old_text, new_text in (
            ("done.11", "postings", "3100", "3101"),
            ("done.12", "details", "100", "99"),
            ("closed.F-CANCEL-C", "details", "1250", "1249"),
            ("cash.F-PAY-PARTIAL", "details", "ramen#2", "ramen#3"),
            ("PAYOUT-FAILED", "postings", "merchant", "courier"),
        )
    ),
    ("ledger", "partial.10", "terms is", build_fact_update("partial.10", "details = NULL")),
    (
        "ledger",
        "amended.AMEND",
        "terms is",
        build_json_replacement("amended.AMEND", "terms", "1250", "1240"),
    ),
    (
        "ledger",
        "done.12",
        "exceeds the refundable",
        build_json_replacement("done.12", "details", "100", "9000"),
    ),
    *(
        ("ledger", name, f"{column} is ", build_fact_update(name, f"{column} = {value}"))
        for name, column, value in (
            ("amended.ADJUST", "posted_courier", "'c'"),
            ("done.11", "posted_merchant", "'shop'"),
            ("amended.rejected", "order_adjusted", "NULL"),
            ("done.10", "order_captured", "1"),
            ("PAY-IN", "currency", "'USD'"),
            ("PAYOUT", "payout_id", "'other'"),
        )
    ),
    (
        "ledger",
        "PAYOUT-FAILED",
        "is not an applied payout",
        build_delete("fact_rows", "operation_id", "PAYOUT"),
    ),
    *(
        ("ledger", name, f"{column} is ", build_fact_update(name, f"{column} = '{value}'"))
        for name, column, value in (
            ("done.0", "postings", "7"),
            ("done.0", "postings", '[["hold","customer","hold","x"]]'),
            ("done.0", "details", '{"lines": 7}'),
            ("done.0", "details", '"\\ud800"'),
            ("PAYOUT", "details", "[]"),
            ("amended.AMEND", "terms", "1e999999"),
        )
    ),
    *(
        ("posting_time", name, fragment, build_fact_update(name, change))
        for name, fragment, change in (
            ("done.11", "earlier than recorded_at", "posted_at = recorded_at - 1"),
            ("done.11", "earlier than the previous entry", "posted_at = 1, recorded_at = 1"),
            ("PAY-IN", "later than partitions.last_posted_at", "posted_at = posted_at * 2"),
        )
    ),
    *(
        ("balance", name, fragment, f"{statement} WHERE party = '{party}' AND {_SCOPE}")
        for name, party, fragment, statement in (
            ("shop", "shop", "balances has balance=1 ", "UPDATE balance_rows SET balance = 1"),
            ("shop", "shop", "expected no row", "UPDATE balance_rows SET historical = true"),
            ("tax", "", "entry_count=99", "UPDATE balance_rows SET entry_count = 99"),
            ("rider", "rider", "balance_rows has no row", "DELETE FROM balance_rows"),
        )
    ),
    (
        "open_order",
        "paid",
        "open_order_rows has",
        build_lookup_update("open_order_rows", "paid", "state = NULL"),
    ),
    ("open_order", "done", "no row, expected", build_order_update("done", "active = true")),
    (
        "allocation",
        "done",
        "allocation_rows has",
        build_lookup_update("allocation_rows", "done", "courier_id = 'x'"),
    ),
    (
        "capacity_entries",
        "done",
        "merchant entries sum",
        build_fact_update("done.3", "merchant_delta = NULL"),
    ),
    (
        "capacity_entries",
        "done",
        "courier entries sum",
        build_fact_update("done.4", "courier_delta = 1"),
    ),
    *(
        ("delivery", "delivering", "are invalid", build_order_update("delivering", change))
        for change in ("delivery = 'arrived'", "active = false", "merchant_slot = 'reserved'")
    ),
    (
        "delivery",
        "delivering",
        "but the order has",
        build_order_update("delivering", "attempt = 2"),
    ),
    (
        "delivery",
        "delivering",
        "does not match the allocation",
        build_order_update("delivering", "courier_id = 'x'"),
    ),
    ("in_use", "m", "has no row", build_delete("resource_rows", "resource_id", "m")),
    ("in_use", "c", "has no row", build_delete("resource_rows", "resource_id", "c")),
    ("in_use", "m", "its orders hold", build_resource_update("m", "reserved = 1, occupied = 0")),
    ("in_use", "c", "its orders hold", build_resource_update("c", "reserved = 1")),
    ("in_use", "m", "capacity entries sum", build_fact_update("done.3", "merchant_delta = NULL")),
    ("in_use", "c", "capacity entries sum", build_fact_update("done.4", "courier_delta = 1")),
    ("in_use", "c", "the last capacity set is", build_resource_update("c", "capacity = 5")),
    ("in_use", "m", "the last capacity set is", build_resource_update("m", "capacity = 5")),
]
_PENDING_LANE_UPDATE = f"UPDATE pending_rows SET lane = 'idle' WHERE {_SCOPE}"
_build_idle_lane_update = "UPDATE {} SET {} WHERE lane = 'idle'".format
READINESS_CASES = [
    ("active_order", "done", _build_idle_lane_update("order_rows", "active = true")),
    ("money_held", "done", _build_idle_lane_update("order_rows", "open_hold = 1")),
    (
        "unfinished_delivery",
        "done",
        _build_idle_lane_update("order_rows", "delivery = 'in_delivery'"),
    ),
    ("pending_operation", "waits", _PENDING_LANE_UPDATE),
    *(
        (
            "slot_in_use",
            "c",
            _build_idle_lane_update("resource_rows", f"{counter_name} = 1")
            + " AND kind = 'courier'",
        )
        for counter_name in ("reserved", "committed", "occupied")
    ),
]


def generate_decisions(order_actions, **scope):
    yield set_courier(5, **scope)
    yield set_courier(9, **scope)
    for name, actions in order_actions.items():
        for step, action in enumerate(actions):
            yield build_decision(action, name, operation_id=f"{name}.{step}", **scope)
    yield build_decision("F-CANCEL-C", "done", operation_id="stale", expected_version=1, **scope)


@pytest.fixture(scope="module")
def database(servers):
    """The same ids also exist in another tenant and another lane, as an uncorrupted control."""
    with Deployment(servers) as ns:
        ns.init()
        streams.init(lifecycle="delivery", settings=ns.settings)
        # Two sends give the offer a later log time than the state's entry.
        decisions = build_delivery_decisions(OFFERED, "offered", merchant_id="m2", courier_id="c2")
        ns.send(decisions[:2])
        ns.send([set_courier(courier_id="c2"), *decisions[2:]])
        ns.send_and_process(
            [
                *generate_decisions(ORDER_ACTIONS, tenant="other"),
                *create_ledger_decisions("mitte", tenant="other"),
                *generate_decisions({"done": ORDER_ACTIONS["done"]}, lane="idle"),
                *generate_decisions(ORDER_ACTIONS),
                *create_ledger_decisions("mitte"),
                build_decision("F-READY", "absent", operation_id="waits", wait_seconds=3600),
            ]
        )
        with Database(ns.settings.database, ns.name) as database:
            yield database


def run_named_check(name, connection, selection):
    return run_check(connection, name, selection)


CHECK_FUNCTIONS = [
    check_ledger,
    *(partial(run_named_check, name) for name in CONSISTENCY_CHECKS),
    find_cross_partition_duplicates,
]


def run_checks(connection, checks=CHECK_FUNCTIONS, **filters):
    return [finding for check in checks for finding in check(connection, Selection(**filters))]


@pytest.mark.parametrize(
    "filters_every_check",
    [
        pytest.param(False, id="failing checks"),
        pytest.param(True, id="all checks", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("rule", "name", "fragment", "corruption"),
    CORRUPTION_CASES,
    ids=[f"{case[0]}: {case[2]}" for case in CORRUPTION_CASES],
)
def test_corruption_is_reported_only_in_its_tenant_and_lane(
    database, rule, name, fragment, corruption, filters_every_check
):
    with database.transaction() as connection, connection.begin_nested() as savepoint:
        connection.exec_driver_sql(corruption)
        findings_by_check = {check: check(connection, Selection()) for check in CHECK_FUNCTIONS}
        findings = [finding for group in findings_by_check.values() for finding in group]
        checks = [
            check for check, group in findings_by_check.items() if group or filters_every_check
        ]
        results = run_checks(connection, checks, tenant="default", lane="mitte")
        other_findings = run_checks(connection, checks, tenant="other")
        other_findings += run_checks(connection, checks, lane="idle")
        savepoint.rollback()

    assert (rule, name) in [
        (finding.rule, finding.name) for finding in findings if fragment in finding.problem
    ]
    # A row whose order does not exist has no tenant or lane.
    orphans = {finding for finding in findings if (finding.name or "").startswith("order_key ")}
    assert set(results) == set(findings) - orphans
    assert other_findings == []


@pytest.mark.parametrize(
    "scope",
    [
        *({}, {"tenant": "other"}, {"lane": "idle"}, {"tenant": "default", "lane": "mitte"}),
        *(
            {"tenant": "default", "lane": "mitte", "order_id": order_id}
            for order_id in ("done", "amended", "closed", "cash", "offered")
        ),
    ],
    ids=lambda scope: "/".join(scope.values()) or "all",
)
def test_uncorrupted_rows_have_no_finding(database, scope):
    with database.transaction() as connection:
        assert run_checks(connection, **scope) == []


@pytest.mark.parametrize(
    ("view", "old_text", "new_text", "fragment"),
    [
        ("ledger_entries", "o.customer_id", "o.merchant_id", "has ['1 hold customer m -3399"),
        ("ledger_entries", "(o.currency, f.currency)", "(o.currency, '')", "currency is ''"),
        ("ledger_entries", "instant(f.posted_at)", "instant(0)", "posted_at differs"),
        ("balances", "NOT historical", "historical", "balances has no row"),
    ],
)
def test_a_view_that_misreports_correct_rows_is_reported(
    database, view, old_text, new_text, fragment
):
    with database.transaction() as connection, connection.begin_nested() as savepoint:
        for _ in iterate_shards(connection):
            connection.exec_driver_sql(build_view_replacement(view, old_text, new_text))
        findings = check_ledger(connection, Selection())
        savepoint.rollback()

    assert any(fragment in finding.problem for finding in findings)


def test_a_value_that_fails_a_query_is_a_finding(database):
    change = """details = '{"merchant_id": "\\u0000"}'"""
    with database.transaction() as connection, connection.begin_nested() as savepoint:
        connection.exec_driver_sql(build_fact_update("set-rider", change))
        findings = run_checks(connection)
        savepoint.rollback()

    assert "unreadable_value" in [finding.rule for finding in findings]


@pytest.mark.parametrize(
    ("rule", "name", "corruption"), READINESS_CASES, ids=[case[0] for case in READINESS_CASES]
)
def test_unfinished_work_is_a_readiness_finding(database, rule, name, corruption):
    with database.transaction() as connection:
        with connection.begin_nested() as savepoint:
            connection.exec_driver_sql(corruption)
            findings = run_check(connection, READINESS_CHECK, Selection(lane="idle"))
            savepoint.rollback()
        after_rollback = run_check(connection, READINESS_CHECK, Selection(lane="idle"))

    assert [(finding.rule, finding.name) for finding in findings] == [(rule, name)]
    assert after_rollback == []


def test_every_check_message_has_a_test_case():
    messages = list_check_messages(set(CONSISTENCY_CHECKS) - set(RETENTION_CHECKS))

    assert len(messages) > 25
    assert [
        text for text in messages if not any(case[2] in text for case in CORRUPTION_CASES)
    ] == []
