"""`archive` moves exactly the finished orders, and the rest of the system agrees with it."""

import json
from datetime import timedelta
from threading import Event
from unittest.mock import patch

import pytest
from pyarrow import fs

from benchmarks.workload import Workload
from orderlane import streams
from orderlane.projector.retention import archive_queries
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.admin.retention import archive as archive_module
from orderlane.streams.admin.retention import archive_batches
from orderlane.streams.kafka.reader import scan_partition
from tests.support.archives import (
    assert_archive_complete,
    list_archived_ids,
    list_stored_ids,
    query_archive,
    read_all_rows,
    run_archive,
)
from tests.support.command_line import assert_command_fails
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.fault_injection import drop_namespace_schema, read_projected_rows
from tests.support.history import LANES, create_ledger_decisions, park_decisions
from tests.support.postgres_faults import create_role
from tests.support.s3 import SECRET_KEY, run_s3_server

SECRET = "personal-value"
QUOTED_ID = "\ufeffo'\",\n:x%s{}"
ARCHIVE_TABLES = ("marker_rows", "archive_rows", "archived_balance_rows", "archived_lane_rows")


def build_cancelled_order(order_id, lane=LANES[0], **fields):
    submit = build_decision("F-SUBMIT", order_id, lane, **fields)
    return [submit, build_decision("F-CANCEL-C", order_id, lane)]


def read_derived_rows(ns):
    queries = {table: f"SELECT t::text FROM {table} t ORDER BY 1" for table in ARCHIVE_TABLES}
    archive_rows = {table: ns.execute_sql(query) for table, query in queries.items()}
    return read_projected_rows(ns) | archive_rows


def test_duckdb_reads_the_rows_that_the_views_had_and_a_restore_agrees(ns, tmp_path):
    lane = LANES[0]
    personal_fields = {
        **dict.fromkeys(("customer_id", "payment_ref"), SECRET),
        **{name: {"note": SECRET} for name in ("metadata", "attributes")},
        "lines": [{"sku": "a", "quantity": 1, "unit_price": 900, "options": SECRET}],
    }
    decisions = [
        build_decision("F-READY", QUOTED_ID, lane),  # This rejection has no order, so it stays.
        *build_cancelled_order(QUOTED_ID, **personal_fields, at="2020-01-01T00:00:00Z"),
        build_decision("F-READY", QUOTED_ID, lane, customer_id=f"other-{SECRET}"),
        *build_cancelled_order(QUOTED_ID, LANES[1], tenant="other")[:1],
        *build_cancelled_order("parked"),
        *(decision for name in LANES for decision in create_ledger_decisions(name)),
    ]
    ns.send_and_process([*decisions, decisions[2] | {"action": "F-READY"}])
    park_decisions(ns, [build_decision("F-READY", "parked", lane)])
    expected_rows, balances = read_all_rows(ns), ns.execute_sql("SELECT * FROM balances")
    location = tmp_path / "archive"

    with ns.run_worker_thread():
        ns.wait_until_idle()
        recent = run_archive(ns, location, older_than=timedelta(days=1))
        declined = run_archive(ns, location, confirm=lambda _: False)
        assert (recent.plan.orders, declined.plan.orders, declined.orders) == (0, 7, 0)
        assert not location.exists()
        result = run_archive(ns, location)
        repeated = run_archive(ns, location)
        assert (repeated.orders, repeated.plan.orders_elsewhere) == (0, 0)
        assert result.plan.orders_elsewhere == 0
        assert run_archive(ns, tmp_path / "new").plan.orders_elsewhere == 7
        with pytest.raises(InputError, match="is an archive location"):
            streams.checkpoint(location, settings=ns.settings)
        [retry] = ns.send(decisions[1:2], wait=True).outcomes

    assert (retry.status, retry.reason) == ("rejected", "order_archived")
    assert (result.orders, result.facts) == (7, result.plan.facts)
    assert result.size == sum(path.stat().st_size for path in location.glob("*/*.parquet"))
    assert list_stored_ids(ns) == ["parked", QUOTED_ID]
    assert read_all_rows(ns, location) == expected_rows
    assert all(query_archive(location, view) for view in expected_rows)
    assert SECRET not in str([query_archive(location, view) for view in expected_rows])
    assert set(ns.execute_sql("SELECT * FROM balances")) == set(balances)
    assert_archive_complete(ns, location)
    assert streams.rebuild(settings=ns.settings).differences == []

    derived_rows = read_derived_rows(ns)
    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert read_derived_rows(ns) == derived_rows


def test_an_order_that_changes_after_its_export_stays_until_the_next_run(ns, tmp_path):
    orders = [build_decisions(HAPPY_PATH, order_id, LANES[0]) for order_id in ("a", "refunded")]
    ns.send([set_courier(lane=LANES[0]), *orders[0], *orders[1]])

    def send_refund():
        ns.send([build_decision("REFUND", "refunded", LANES[0])])

    with ns.run_worker_thread():
        ns.wait_until_idle()
        with archive_batches.BEFORE_SEND.inject(send_refund):
            result = run_archive(ns, tmp_path)
        assert (result.orders, result.skipped, list_stored_ids(ns)) == (1, 1, ["refunded"])
        assert list_archived_ids(tmp_path) == ["a"]
        expected_rows = read_all_rows(ns, tmp_path)
        assert run_archive(ns, tmp_path).facts == len(HAPPY_PATH) + 1

    assert [row["refunded"] for row in query_archive(tmp_path, "orders")].count(100) == 1
    assert read_all_rows(ns, tmp_path) == expected_rows
    assert_archive_complete(ns, tmp_path)
    ns.assert_consistent()


@pytest.mark.slow
def test_a_batch_is_bounded_by_its_order_count_and_its_fact_count(ns, tmp_path):
    rejection_counts = {"a": 0, "b": 0, "c": 0, "d": 3, "e": 0, "oversized": 5, "f": 0}
    for order_id, count in rejection_counts.items():
        rejections = build_decisions(["F-READY"] * count, order_id, LANES[0])
        ns.send([*build_cancelled_order(order_id), *rejections])
    limits = {"MAX_BATCH_ORDERS": 2, "MAX_BATCH_FACTS": 6, "_MAX_SCANNED_KEYS": 15}

    with ns.run_worker_thread(), patch.multiple(archive_queries, **limits):
        ns.wait_until_idle()
        result = run_archive(ns, tmp_path)

    assert (result.plan.orders, result.plan.oversized_orders) == (6, 1)
    assert list_stored_ids(ns) == ["oversized"]
    order_counts = ns.execute_sql("SELECT order_count FROM archive_rows ORDER BY sequence")
    assert order_counts == [(2,), (1,), (1,), (1,), (1,)]


@pytest.mark.slow
def test_a_rewind_recreates_no_order_and_subscribe_omits_the_rejections(ns, tmp_path):
    ns.send(build_cancelled_order("archived"))
    with ns.run_worker_thread():
        ns.wait_until_idle()
        run_archive(ns, tmp_path)
    for assignments in "next_offset = 0, last_sequence = 0", "next_offset = 0":
        ns.execute_sql(f"UPDATE partitions SET {assignments}, last_record_offset = NULL")
        ns.process()
        assert list_stored_ids(ns) == []
        assert_archive_complete(ns, tmp_path)
    assert [row.reason for row in ns.read_outcomes()[2:]] == ["order_archived"] * 2
    assert streams.verify(settings=ns.settings).findings == []

    ns.send_and_process([build_decision("F-READY", "last", LANES[0])])
    reasons, stop = [], Event()

    def handle_outcome(outcome):
        reasons.append(outcome.reason)
        if outcome.order_id == "last":
            stop.set()

    options = {"statuses": ("applied", "rejected"), "start": "earliest", "stop": stop}
    streams.subscribe("group", handle_outcome, **options, settings=ns.settings)
    assert reasons == [None, None, "unknown_order"]


@pytest.mark.slow
def test_each_unmet_precondition_is_named(empty_ns, tmp_path):
    ns = empty_ns
    streams.init(2, outcome_version=1, settings=ns.settings)
    ns.partitions = range(2)
    ns.send_and_process(build_cancelled_order("o"))
    with pytest.raises(OrderlaneError, match="outcome version 1, expected 2"):
        run_archive(ns, tmp_path)
    streams.init(2, outcome_version=2, settings=ns.settings)
    ns.process()
    with pytest.raises(OrderlaneError, match=r"no processor owns partitions \[0\]"):
        run_archive(ns, tmp_path, timeout=0.01)
    with pytest.raises(InputError, match="must not be negative"):
        run_archive(ns, tmp_path, older_than=timedelta(seconds=-1))
    drop_namespace_schema(ns)
    ns.init()
    with pytest.raises(OrderlaneError, match="lags the published outcomes"):
        run_archive(ns, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_command_shows_its_plan_and_needs_only_read_grants(ns, tmp_path):
    ns.send(build_cancelled_order("o"))
    settings = create_role(ns, "IN ROLE pg_read_all_data")
    command = "archive", "--to", str(tmp_path), "--database", settings.database, "--older-than"
    with ns.run_worker_thread():
        ns.wait_until_idle()
        assert_command_fails(ns.run_command(*command, "400"), 2, "--older-than is '400'")
        declined = ns.run_command(*command, "0s")
        assert (declined.returncode, list_stored_ids(ns)) == (1, ["o"])
        assert "1 finished order with 2 facts" in declined.stdout
        confirmed = ns.run_command(*command, "0s", "--yes", "--json")
        relocated = ns.run_command("archive", "--to", tmp_path / "new", "--older-than", "0s")
    assert "warning: 1 earlier order archived elsewhere" in relocated.stdout
    assert "archived elsewhere" not in declined.stdout
    assert json.loads(confirmed.stdout)["orders"] == 1, confirmed.stderr


@pytest.mark.slow
def test_parallel_threads_archive_to_s3_and_store_no_credentials(ns, tmp_path):
    ns.send_and_process([decision for lane in LANES for decision in create_ledger_decisions(lane)])
    expected_rows, copy_directory = read_all_rows(ns), tmp_path / "copy"
    with (
        run_s3_server(tmp_path) as server,
        ns.run_worker_thread(),
        patch.multiple(archive_module, MIN_PARALLEL_RECORDS=0, count_usable_cpus=lambda: 8),
    ):
        ns.wait_until_idle()
        url = server.build_url("archive")
        assert run_archive(ns, url).plan.location == "s3://bucket/archive"
        assert run_archive(ns, url).plan.unfinished_batches == 0
        fs.copy_files(url, str(copy_directory))
        with pytest.raises(OrderlaneError, match="s3://bucket/archive") as error:
            run_archive(ns, server.build_url("archive", secret_key=f"wrong-{SECRET_KEY}"))
    end_offset = ns.cluster.get_end_offset(topic := ns.settings.decisions_topic, 0)
    chunks = scan_partition(ns.settings, topic, 0, 0, end_offset)
    log_content = b"".join(message.value() for chunk in chunks for message in chunk)
    assert b"s3://bucket/archive" in log_content
    assert SECRET_KEY.encode() not in log_content
    assert SECRET_KEY not in str(error.value)
    assert list_stored_ids(ns) == []
    assert read_all_rows(ns, copy_directory) == expected_rows
    assert_archive_complete(ns, copy_directory)


@pytest.mark.slow
@pytest.mark.single_server
def test_the_database_levels_off_and_the_files_and_markers_are_small(ns, tmp_path):
    order_count, sizes = 1000, []
    size_query = """
        SELECT sum(pg_total_relation_size(name::regclass))
        FROM unnest(ARRAY['fact_rows', 'order_rows', 'allocation_rows']) AS name
    """
    with ns.run_worker_thread():
        for seed in range(6):
            workload = Workload(order_count, 500, lanes=4, merchants=5, couriers=5, seed=seed)
            ns.send(workload.generate_decisions())
            ns.wait_until_idle()
            result = run_archive(ns, tmp_path)
            assert result.orders == order_count
            assert result.size <= 100 * result.facts
            sizes.append(ns.execute_sql(size_query)[0][0])

    # Without reuse, each round would add as much as the first.
    assert sizes[-1] - sizes[2] < sizes[0] / 4, sizes
    # The free space map and the visibility map have a fixed size.
    marker_size = "SELECT pg_relation_size('marker_rows') + pg_indexes_size('marker_rows')"
    assert ns.execute_sql(marker_size)[0][0] <= 100 * order_count * len(sizes)
