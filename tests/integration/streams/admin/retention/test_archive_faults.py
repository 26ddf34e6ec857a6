"""`archive` loses and duplicates no order after a crash, a damaged file or a concurrent run."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from orderlane import streams
from orderlane.projector.retention import archive_files
from orderlane.projector.retention.location import FileError
from orderlane.schemas.errors import OrderlaneError, UnavailableError
from orderlane.streams.admin.retention import archive_batches
from tests.support.archives import (
    assert_archive_complete,
    list_archived_ids,
    list_stored_ids,
    read_all_rows,
    run_archive,
)
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import Deployment, wait_until
from tests.support.fault_injection import (
    drop_namespace_schema,
    dump_namespace_schema,
    load_sql_dump,
    recreate_topic,
)
from tests.support.history import LANES
from tests.support.traffic import send_background_traffic

KILLED_PROGRAM = """
import os, pkgutil, signal, sys
from orderlane.cli.main import main

with pkgutil.resolve_name(sys.argv.pop(1)).inject(lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
    main()
"""
FULL_DISK_PROGRAM = """
import resource, sys
from orderlane.cli.main import main

sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
main()
"""
KILL_POINTS = [
    *(
        f"{archive_batches.__name__}:{name}"
        for name in ("AFTER_EXPORT", "AFTER_STAGING", "BEFORE_SEND", "AFTER_APPLIED")
    ),
    f"{archive_files.__name__}:AFTER_FILE_PUBLISHED",
    f"{archive_files.__name__}:AFTER_MANIFEST_PUBLISHED",
    f"{archive_batches.__name__}:BEFORE_CONFIRM",
]


class InterruptionError(Exception):
    """Stops a run at a fault point, with no cleanup."""


def send_settled_orders(ns, *order_ids):
    decisions = [
        step for order_id in order_ids for step in build_decisions(HAPPY_PATH, order_id, LANES[0])
    ]
    ns.send([set_courier(lane=LANES[0]), *decisions], wait=True)


def interrupt_archive(ns, location, fault_point):
    """Returns the directory of the batch that is left staged."""

    def interrupt(*_):
        raise InterruptionError

    with fault_point.inject(interrupt), pytest.raises(InterruptionError):
        run_archive(ns, location)
    [directory] = location.glob("staging/*")
    return directory


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def start_archive(ns, location, program, *arguments, **options):
    command = "archive", "--to", str(location), "--older-than", "0s", "--yes"
    program = [sys.executable, "-P", "-c", program, *arguments]
    return ns.start_process(*command, program=program, **options)


@contextmanager
def run_owning_worker(ns):
    """Runs a worker, and waits until it owns every partition."""
    with ns.run_worker_thread():
        wait_until(lambda: all(status.owner and not status.lag for status in ns.get_status()))
        yield


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_step_is_finished_by_the_next_run(ns, tmp_path):
    with ns.run_worker_thread():
        with send_background_traffic(ns):
            for index, point in enumerate(KILL_POINTS):
                send_settled_orders(ns, f"unchanged-{index}", f"refunded-{index}")
                child = start_archive(ns, tmp_path, KILLED_PROGRAM, point)
                assert child.wait() == -signal.SIGKILL, point
                ns.send([build_decision("REFUND", f"refunded-{index}", LANES[0])], wait=True)
                assert run_archive(ns, tmp_path).plan.unfinished_batches > 0, point
                assert {f"unchanged-{index}", f"refunded-{index}"} <= {*list_archived_ids(tmp_path)}
        ns.wait_until_idle()
    assert_archive_complete(ns, tmp_path)
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).differences == []


@pytest.mark.slow
def test_a_full_disk_or_a_bad_export_deletes_nothing(ns, tmp_path):
    with ns.run_worker_thread():
        send_settled_orders(ns, "o")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        child = start_archive(ns, tmp_path, FULL_DISK_PROGRAM, **pipes)
        assert "orders.parquet" in (message := child.communicate()[1])
        assert "File too large" in message
        assert (child.returncode, list(tmp_path.glob("staging/*"))) == (1, [])

        with (
            archive_batches.AFTER_STAGING.inject(
                lambda directory: flip_bit(Path(directory.path, "order_lines.parquet"))
            ),
            pytest.raises(OrderlaneError, match=r"order_lines.parquet is damaged.*not archived"),
        ):
            run_archive(ns, tmp_path)

        # On Citus, each shard has its own copy of the views.
        query = "SELECT quote_ident(nspname) FROM pg_namespace WHERE starts_with(nspname, %s)"
        schemas = [schema for (schema,) in ns.execute_sql(query, ns.name)]
        for view, condition, problem in (
            ("ledger_entries", "account <> 'merchant'", "a sum of 0 for account merchant in EUR"),
            ("operation_facts", "action <> 'F-READY'", "11 rows of order 'o'"),
        ):
            for schema in schemas:
                ns.execute_sql(f"""
                    SET search_path = {schema}; ALTER VIEW {view} RENAME TO original;
                    CREATE VIEW {view} AS SELECT * FROM original WHERE {condition}
                """)
            with pytest.raises(OrderlaneError, match=f"{view}.parquet has {problem}"):
                run_archive(ns, tmp_path)
            for schema in schemas:
                ns.execute_sql(
                    f"DROP VIEW {schema}.{view}; ALTER VIEW {schema}.original RENAME TO {view}"
                )

        assert (list_stored_ids(ns), list_archived_ids(tmp_path)) == (["o"], [])
        assert run_archive(ns, tmp_path).orders == 1
    assert_archive_complete(ns, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("damage_file", [flip_bit, Path.unlink])
def test_a_damaged_batch_is_exported_again_if_unapplied_and_else_named(ns, tmp_path, damage_file):
    location = tmp_path / "archive"
    with ns.run_worker_thread():
        for name in "ledger_entries.parquet", "manifest.json":
            send_settled_orders(ns, f"unapplied-{name}")
            damage_file(interrupt_archive(ns, location, archive_batches.BEFORE_SEND) / name)
            assert run_archive(ns, location).orders == 1

            send_settled_orders(ns, f"applied-{name}")
            expected_rows = read_all_rows(ns, location)
            path = interrupt_archive(ns, location, archive_batches.AFTER_APPLIED) / name
            content = path.read_bytes()
            damage_file(path)
            with pytest.raises(OrderlaneError, match=f"{path}.*no longer in PostgreSQL"):
                run_archive(ns, location)
            assert f"applied-{name}" not in list_archived_ids(location)
            path.write_bytes(content)
            assert run_archive(ns, location).orders == 1
            assert read_all_rows(ns, location) == expected_rows
    assert_archive_complete(ns, location)


@pytest.mark.slow
def test_an_unfinished_batch_is_reported_elsewhere_and_survives_a_move(ns, tmp_path):
    first, moved, other = (tmp_path / name for name in ("first", "moved", "other"))
    with ns.run_worker_thread():
        send_settled_orders(ns, "o")
        directory = interrupt_archive(ns, first, archive_batches.AFTER_APPLIED)
        [batch] = run_archive(ns, other).plan.batches_elsewhere
        assert (batch.archive_id, batch.location, batch.orders) == (directory.name, str(first), 1)
        shutil.move(first, moved)
        with pytest.raises(OrderlaneError, match=f"{directory}.*is missing"):
            run_archive(ns, first)
        assert run_archive(ns, moved).orders == 1
        assert run_archive(ns, other).plan.batches_elsewhere == []
    assert_archive_complete(ns, moved)


@pytest.mark.slow
def test_a_record_that_is_unapplied_or_lost_with_the_database_applies_once(ns, tmp_path):
    with ExitStack() as worker:
        worker.enter_context(ns.run_worker_thread())
        send_settled_orders(ns, "o")
        expected_rows, backup = read_all_rows(ns), dump_namespace_schema(ns)
        stop_worker = archive_batches.AFTER_STAGING.inject(lambda _: worker.close())
        with stop_worker, pytest.raises(UnavailableError):
            run_archive(ns, tmp_path, timeout=1)
    assert (list_stored_ids(ns), ns.get_status()[0].lag) == (["o"], 1)
    with pytest.raises(OrderlaneError, match="no processor"):
        run_archive(ns, tmp_path)
    ns.process()

    drop_namespace_schema(ns)
    load_sql_dump(ns, backup)
    ns.execute_sql("UPDATE partitions SET lease_token = NULL, lease_expires = NULL")
    with pytest.raises(OrderlaneError, match="lags the published outcomes"):
        run_archive(ns, tmp_path)
    with run_owning_worker(ns):
        assert run_archive(ns, tmp_path).orders == 1
    assert read_all_rows(ns, tmp_path) == expected_rows
    assert_archive_complete(ns, tmp_path)


@pytest.mark.slow
def test_a_location_belongs_to_one_history_which_can_include_an_adopt(ns, servers, tmp_path):
    with ns.run_worker_thread():
        send_settled_orders(ns, "first")
        run_archive(ns, tmp_path)
        ns.wait_until_idle()
    with Deployment(servers) as other:
        other.init()
        with pytest.raises(OrderlaneError, match=f"archive of namespace '{ns.name}'"):
            run_archive(other, tmp_path)
        (tmp_path / "archive.json").rename(tmp_path / "hidden")
        with pytest.raises(OrderlaneError, match="which this database has not applied"):
            run_archive(other, tmp_path)
        (tmp_path / "hidden").rename(tmp_path / "archive.json")

    for topic in ns.cluster.topic_names[:2]:
        recreate_topic(ns, topic)
    streams.adopt(confirm=lambda _: True, settings=ns.settings)
    with ns.run_worker_thread():
        send_settled_orders(ns, "second")
        run_archive(ns, tmp_path)
    assert list_archived_ids(tmp_path) == ["first", "second"]

    for topic in ns.cluster.topic_names[:2]:
        recreate_topic(ns, topic)
    drop_namespace_schema(ns)
    ns.init()
    with pytest.raises(OrderlaneError, match="another deployment's namespace"):
        run_archive(ns, tmp_path)


@pytest.mark.slow
def test_a_second_run_is_rejected_and_is_harmless_if_the_lock_is_lost(ns, tmp_path):
    second_runs = []

    def start_second_run(*_):
        if second_runs:
            return
        second_runs.append(None)
        with pytest.raises(OrderlaneError, match=r"another archive .* is running"):
            run_archive(ns, tmp_path)
        ns.execute_sql(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_locks WHERE locktype = 'advisory'"
            " AND (classid::bigint << 32 | objid::bigint) = hashtextextended(%s, 0)",
            f"orderlane {ns.name}.archive",
        )
        assert run_archive(ns, tmp_path).orders == 1

    with ns.run_worker_thread():
        for name in "AFTER_EXPORT", "AFTER_STAGING", "BEFORE_SEND", "AFTER_APPLIED":
            send_settled_orders(ns, name)
            second_runs.clear()
            # The first run fails if the second has removed the files that it is about to check.
            with getattr(archive_batches, name).inject(start_second_run), suppress(FileError):
                run_archive(ns, tmp_path)
            assert list_stored_ids(ns) == []
            assert_archive_complete(ns, tmp_path)
