"""Tests that `erase` removes one customer's data from every row, and nothing else."""

import json
import logging
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Barrier, Event

import pytest

from orderlane import streams
from orderlane.projector.storage.locks import try_advisory_lock
from orderlane.schemas.errors import InputError, NotKnownYet, OrderlaneError, UnavailableError
from orderlane.schemas.messages.control import ERASE, DeadLetterKey, Maintenance, OrderVersion
from orderlane.streams.admin.maintenance import send_maintenance
from orderlane.streams.admin.retention import erase
from orderlane.streams.projection import open_snapshot
from tests.support.archives import run_archive
from tests.support.command_line import assert_command_fails
from tests.support.decisions import build_charge, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.erasure import (
    CUSTOMER,
    EXPIRY,
    LANES,
    OTHER_CUSTOMER,
    TOKEN_SUFFIXES,
    build_customer_decisions,
    erase_customer,
    find_tokens,
    read_database_bytes,
    send_customer_data,
)
from tests.support.fault_injection import drop_namespace_schema, read_projected_rows
from tests.support.trimming import read_end_offsets

_KILLED_COMMAND = """
import signal, sys
from orderlane.cli.main import main
from orderlane.streams.admin.retention import erase

erase.ORDERS_PER_RECORD = erase.RECORDS_PER_SEND = 1
last_step = sys.argv.pop(1)
with erase.AFTER_STEP.inject(lambda step: step == last_step and signal.raise_signal(9)):
    main()
"""
ARGUMENTS = "erase", "--tenant", "default", "--customer", CUSTOMER, "--all-lanes"


def copy_rows_to_replaced_rows(ns):
    """Stores a copy of every row in the format of `rebuild --repair`."""
    for table in "order_rows", "fact_rows", "pending_rows", "dead_letter_rows":
        ns.execute_sql(f"""
            INSERT INTO replaced_rows SELECT now(), '{table}', to_json(t), kafka_partition
            FROM {table} t
        """)


def build_finished_order(order_id, customer_id=CUSTOMER):
    submit, cancel = build_decisions(["F-SUBMIT", "F-CANCEL-C"], order_id, LANES[0])
    return [submit | {"customer_id": customer_id}, cancel]


def read_money_rows(ns):
    return [
        ns.execute_sql(f"SELECT t::text FROM ({query}) t ORDER BY 1")
        for query in (
            "SELECT * FROM balance_rows",
            "SELECT operation_id, ordinal, account, amount FROM ledger_entries",
            "SELECT * FROM order_charges",
            "SELECT order_id, sku, quantity, unit_price, fulfilled_quantity FROM order_lines",
        )
    ]


def assert_only_the_customer_is_erased(ns):
    data = read_database_bytes(ns)
    assert (find_tokens(data, "alice"), find_tokens(data, "bob")) == (set(), TOKEN_SUFFIXES)


@contextmanager
def run_live_traffic(ns):
    stop = Event()

    def send_orders():
        order_count = 0
        while not stop.wait(0.1):
            ns.send(build_finished_order(f"live-{(order_count := order_count + 1)}", "live"))
        return order_count

    with ThreadPoolExecutor() as pool:
        future = pool.submit(send_orders)
        try:
            yield
        finally:
            stop.set()
    ns.wait_until_idle()
    query = "SELECT count(*) FROM orders WHERE customer_id = 'live' AND NOT active"
    assert ns.execute_sql(query) == [(future.result(),)]


@pytest.fixture
def customers(ns):
    """Returns a namespace that has the data of two customers, with a copy of every row."""
    for name in "alice", "bob":
        send_customer_data(ns, name)
    ns.process()
    copy_rows_to_replaced_rows(ns)
    return ns


def test_erasure_removes_every_copy_and_survives_a_restore_and_a_rebuild(customers, caplog):
    ns = customers
    caplog.set_level(logging.DEBUG, "orderlane")
    ns.execute_sql("ANALYZE order_rows, fact_rows, dead_letter_rows")
    ns.execute_sql(f'CREATE SCHEMA "{ns.name}.rebuild" CREATE TABLE order_rows ()')
    assert find_tokens(read_database_bytes(ns), "alice") == TOKEN_SUFFIXES
    money_rows, rows = read_money_rows(ns), read_projected_rows(ns)
    end_offsets = read_end_offsets(ns)
    with pytest.raises(UnavailableError, match=r"no processor owns partitions \[0, 1\]"):
        erase_customer(ns, timeout=0.01)
    assert read_end_offsets(ns) == end_offsets

    with ns.run_worker_thread():
        assert not erase_customer(ns, confirm=lambda _: False).is_complete
        assert read_projected_rows(ns) == rows

        result = erase_customer(ns)

        plan = result.plan
        assert (plan.order_count, plan.fact_count, plan.dead_letter_count) == (2, 6, 4)
        assert (plan.open_dead_letter_count, plan.unattributed_count) == (4, 0)
        assert result.is_complete and result.is_customer_found
        assert result.remaining_copies == list(erase.REMAINING_COPIES)
        assert ns.execute_sql("SELECT to_regnamespace(%s)", f'"{ns.name}.rebuild"') == [(None,)]
        assert_only_the_customer_is_erased(ns)
        assert read_money_rows(ns) == money_rows
        assert CUSTOMER not in f"{caplog.text}{result}"
        second_result = erase_customer(ns)
        assert (second_result.is_customer_found, second_result.plan.row_count) == (False, 0)

    letters = streams.dead_letters(settings=ns.settings)
    erased_letters = [letter for letter in letters if letter.dismissed_at]
    assert [letter.standing for letter in erased_letters] == ["unreadable"] * 4
    assert len(letters) == 8

    charges = [build_charge("customer", "courier", 5)]
    outcomes = ns.send_and_process(
        [
            build_decision("REFUND", "alice-done", LANES[0]),
            build_decision("ADJUST", "alice-done", LANES[0], charges=charges),
            build_decision("AMEND", "alice-done", LANES[0], tip=1),
        ]
    )
    assert [outcome.reason for outcome in outcomes] == [None, None, "illegal_transition"]
    assert {outcome.customer_id for outcome in outcomes} == {None}
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed
    rows = read_projected_rows(ns)
    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert read_projected_rows(ns) == rows
    assert_only_the_customer_is_erased(ns)


def test_open_and_changed_orders_are_erased_once_they_are_finished_and_unchanged(ns):
    lane, waiting = LANES[0], {"wait_seconds": 3600, "customer_id": CUSTOMER}
    metadata = {"note": "zqalicemetadata"}
    late_decisions = [build_decision("F-READY", "changed", lane, metadata=metadata)]

    def change_order(_):
        ns.send(late_decisions)
        return True

    ns.send(
        [
            *build_finished_order("changed"),
            build_decision("F-SUBMIT", "open", lane, customer_id=CUSTOMER),
            *build_decisions(["F-CANCEL-C"] * 2, "missing", lane, metadata=metadata, **waiting),
            build_decision("F-SUBMIT", "elsewhere", LANES[1], customer_id=CUSTOMER),
            build_decision("F-SUBMIT", "open", lane, customer_id=CUSTOMER, tenant="other"),
        ]
    )
    letter = json.dumps(build_decision("F-CANCEL-C", "open", lane, metadata=metadata))
    ns.produce(1, [letter.encode()])
    with ns.run_worker_thread():
        result = erase_customer(ns, lane=lane, confirm=change_order)

        assert not result.is_complete
        assert result.open_orders == [erase.OpenOrder(lane, "open", "submitted")]
        assert [operation.order_id for operation in result.pending_operations] == ["missing"] * 2
        assert (result.plan.row_count, result.plan.deferred_dead_letter_count) == (1, 1)
        assert ns.execute_sql("SELECT 1 FROM fact_rows WHERE metadata IS NOT NULL") == []
        assert len(ns.execute_sql("SELECT 1 FROM orders WHERE customer_id = %s", CUSTOMER)) == 3

        streams.dead_letters(resend=True, settings=ns.settings)
        ns.send([build_decision("F-SUBMIT", "missing", lane, customer_id=CUSTOMER)])
        assert erase_customer(ns, lane=lane).is_complete

    orders = ns.execute_sql("SELECT tenant, order_id FROM orders WHERE customer_id IS NOT NULL")
    assert sorted(orders) == [("default", "elsewhere"), ("other", "open")]
    assert find_tokens(read_database_bytes(ns), "alice") == {"id"}
    ns.assert_consistent()


def test_a_record_cannot_erase_an_open_order_an_applied_fact_or_a_later_dead_letter(ns):
    ns.send_and_process([build_decision("F-SUBMIT", "open", LANES[0], metadata={"a": "b"})])
    [fact] = ns.execute_sql("SELECT * FROM fact_rows")
    record = Maintenance(
        ERASE,
        dead_letters=tuple(DeadLetterKey(0, offset) for offset in range(10)),
        orders=(OrderVersion(fact.order_key, fact.sequence),),
        operation_keys=(fact.operation_key.hex,),
    )
    send_maintenance(ns.settings, [(0, record)], None, wait=False)
    ns.produce(0, [b"junk"])
    ns.process()

    assert ns.execute_sql("SELECT * FROM fact_rows") == [fact]
    assert ns.execute_sql("SELECT customer_id FROM orders") == [("u",)]
    assert ns.execute_sql("SELECT value FROM dead_letters") == [(b"junk",)]
    assert ns.execute_sql("SELECT 1 FROM erased_fact_rows") == []

    for customer_id, options, message in (
        ("u", {"lane": "typo"}, "no rows are stored for tenant 'default', lane 'typo'"),
        ("u", {"lane": LANES[0], "all_lanes": True}, "exactly one of lane"),
        ("u", {"all_lanes": False}, "exactly one of lane"),
        ("u\n", {}, "leading or trailing whitespace"),
        ("", {}, "is empty"),
        ("u\0", {}, "NUL"),
        ("\udcff", {}, "not valid UTF-8"),
        (42, {}, "has type int"),
    ):
        with pytest.raises(InputError, match=message):
            erase_customer(ns, customer_id, **options)
    assert not erase_customer(ns, "u' OR '%' = '%").is_customer_found


@pytest.mark.slow
def test_duplicates_and_a_rewind_do_not_bring_the_data_back(ns):
    decisions = build_customer_decisions("alice")
    first_outcomes = ns.send_and_process(decisions)
    ns.produce(0, [f"customer_id={CUSTOMER}".encode()])
    with ns.run_worker_thread():
        erase_customer(ns)

    duplicates = ns.send_and_process(decisions)
    ns.execute_sql("UPDATE partitions SET answered_to = next_offset, next_offset = 0")
    ns.process()

    assert all(outcome.duplicate for outcome in duplicates)
    expected, actual = (
        [(row.status, row.reason, row.version, row.total) for row in outcomes]
        for outcomes in (first_outcomes, duplicates)
    )
    assert actual == expected
    assert find_tokens(read_database_bytes(ns), "alice") == {"afterletter"}
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


@pytest.mark.slow
def test_rows_left_by_archived_orders_are_erased(customers, tmp_path):
    ns = customers
    with ns.run_worker_thread():
        run_archive(ns, tmp_path)
        assert ns.execute_sql("SELECT 1 FROM order_rows WHERE customer_id <> 'third'") == []
        assert {"early", "idless", "payment"} < find_tokens(read_database_bytes(ns), "alice")

        assert erase_customer(ns).plan.unattributed_count > 0

    data = read_database_bytes(ns)
    assert find_tokens(data, "alice") == set()
    assert {"id", "payment", "avro", "expired", "foreign"} < find_tokens(data, "bob")
    ns.assert_consistent()


@pytest.mark.slow
def test_a_value_that_equals_a_personal_field_name_does_not_prevent_completion(ns, tmp_path):
    lines = [{"sku": "options", "quantity": 1, "unit_price": 900, "options": "zqaliceoptions"}]
    expired = build_decision(
        "F-SUBMIT", "o", LANES[0], customer_id=CUSTOMER, lines=lines, expires_at=EXPIRY
    )
    ns.send([expired, *build_finished_order("o")])
    with ns.run_worker_thread():
        ns.wait_until_idle()
        assert run_archive(ns, tmp_path).orders == 1

        assert erase_customer(ns).plan.fact_count == 1
        assert erase_customer(ns).plan.row_count == 0

    assert ns.execute_sql("SELECT details #>> '{lines,0,sku}' FROM fact_rows") == [("options",)]
    assert find_tokens(read_database_bytes(ns), "alice") == set()


@pytest.mark.slow
def test_a_record_is_bounded_by_its_order_count_and_its_fact_count(ns, monkeypatch):
    monkeypatch.setattr(erase, "ORDERS_PER_RECORD", 2)
    monkeypatch.setattr(erase, "FACTS_PER_RECORD", 6)
    for order_id, count in {"a": 0, "b": 0, "c": 0, "d": 3, "oversized": 5, "e": 0}.items():
        rejections = build_decisions(["F-READY"] * count, order_id, LANES[0])
        ns.send([*build_finished_order(order_id), *rejections])
    with ns.run_worker_thread():
        assert erase_customer(ns, lane=LANES[0]).is_complete

    assert [outcome.action for outcome in ns.read_outcomes(control=True)].count(ERASE) == 5


@pytest.mark.slow
@pytest.mark.parametrize("step", ["search", "replaced_rows", "indirect_rows", "direct_rows"])
def test_a_killed_erasure_is_completed_by_the_next_one(customers, step):
    ns, program = customers, [sys.executable, "-P", "-c", _KILLED_COMMAND]
    with ns.run_worker_thread(), run_live_traffic(ns):
        options = {"program": program, "stdout": subprocess.PIPE}
        assert ns.start_process(step, *ARGUMENTS, "--yes", **options).wait(90) == -signal.SIGKILL
        assert "id" in find_tokens(read_database_bytes(ns), "alice")

        assert erase_customer(ns).is_complete

    assert_only_the_customer_is_erased(ns)
    ns.assert_consistent()


@pytest.mark.slow
def test_concurrent_erasures_all_complete(customers):
    ns, barrier = customers, Barrier(3)

    def erase_with_others(customer_id):
        return erase_customer(ns, customer_id, confirm=lambda _: barrier.wait(90) >= 0)

    with ns.run_worker_thread(), run_live_traffic(ns), ThreadPoolExecutor() as pool:
        results = list(pool.map(erase_with_others, [CUSTOMER, CUSTOMER, OTHER_CUSTOMER]))

    assert all(result.is_complete and result.plan.order_count == 2 for result in results)
    data = read_database_bytes(ns)
    assert find_tokens(data, "alice") == find_tokens(data, "bob") == set()
    ns.assert_consistent()


@pytest.mark.slow
def test_a_timeout_reports_that_the_erasure_is_queued(ns):
    def stop_processor(_plan):
        stack.close()
        return True

    ns.send_and_process(build_finished_order("o"))
    with ExitStack() as stack:
        stack.enter_context(ns.run_worker_thread())
        wait_until(lambda: all(status.owner for status in ns.get_status()))
        with pytest.raises(NotKnownYet, match="the erasure is queued"):
            erase_customer(ns, confirm=stop_processor, timeout=3)

    assert ns.execute_sql("SELECT customer_id FROM orders") == [(CUSTOMER,)]
    ns.process()
    assert ns.execute_sql("SELECT customer_id FROM orders") == [(None,)]


@pytest.mark.slow
def test_an_order_that_keeps_changing_is_reported(ns, monkeypatch):
    monkeypatch.setattr(erase, "MAX_ROUNDS", 2)
    ns.send(build_finished_order("o"))

    def change_order(step):
        if step == "search":
            ns.send([build_decision("F-READY", "o", LANES[0])])

    with (
        ns.run_worker_thread(),
        erase.AFTER_STEP.inject(change_order),
        pytest.raises(OrderlaneError, match="1 of the customer's rows remain after 2 attempts"),
    ):
        erase_customer(ns)


@pytest.mark.slow
def test_the_command_prints_its_plan_the_open_orders_and_the_remaining_copies(customers):
    ns, schema = customers, f"{customers.name}.rebuild"
    ns.send([build_decision("F-SUBMIT", "open\x1b", LANES[0], customer_id=CUSTOMER)])
    ns.execute_sql(f'CREATE SCHEMA "{schema}"')
    with ns.run_worker_thread(), open_snapshot(ns.settings) as rebuild_connection:
        assert try_advisory_lock(rebuild_connection, schema)
        declined = ns.run_command(*ARGUMENTS)
        assert (declined.returncode, "pass --yes" in declined.stderr) == (1, True)
        assert "2 finished orders, 6 other facts, 4 dead letters" in declined.stdout
        assert_command_fails(ns.run_command(*ARGUMENTS[:-1]), 2, "--all-lanes")

        partial = ns.run_command(*ARGUMENTS, "--yes")
        ns.send([build_decision("F-CANCEL-C", "open\x1b", LANES[0])])
        complete = ns.run_command(*ARGUMENTS, "--yes", "--json")
        repeated = ns.run_command(*ARGUMENTS)
        mistyped = ns.run_command(*ARGUMENTS[:4], "typo", "--all-lanes", "--yes", "--json")

    assert [run.returncode for run in (partial, complete, repeated, mistyped)] == [1, 0, 2, 2]
    for expected_text in "still open", "open\\x1b", "`orderlane trim`", "checkpoints", schema:
        assert expected_text in partial.stdout
    assert json.loads(complete.stdout)["plan"]["order_count"] == 1
    for expected_text in "no stored row has", "mistyped", "erased before", "only archived orders":
        assert expected_text in repeated.stderr and expected_text in mistyped.stderr
    assert repeated.stdout == ""
    mistyped_result = json.loads(mistyped.stdout)
    assert (mistyped_result["passed"], mistyped_result["is_customer_found"]) == (False, False)
    assert all(CUSTOMER not in run.stdout + run.stderr for run in (declined, partial, complete))
    assert_only_the_customer_is_erased(ns)
