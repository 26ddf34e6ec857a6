"""`checkpoint` and `init --from` under SIGKILL, a full disk, a lost connection, a pooler and S3."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from threading import Event, Thread

import pytest

from orderlane import streams
from orderlane.projector.retention.checkpoint_load import AFTER_LOAD_STEP
from orderlane.projector.retention.location import FileError, Location
from orderlane.projector.retention.manifest import CheckpointError, list_checkpoints
from orderlane.schemas.errors import OrderlaneError, UnavailableError
from orderlane.streams.admin.retention import checkpoint
from tests.support.checkpoints import build_interrupted_command, has_schema, read_schema_contents
from tests.support.decisions import MERCHANT_ACTIONS, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import drop_namespace_schema, read_projected_rows
from tests.support.history import LANES, run_first_phase
from tests.support.pgbouncer import run_pgbouncer
from tests.support.s3 import SECRET_KEY, run_s3_server

pytestmark = pytest.mark.slow

ADVISORY_LOCKS = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted = %s
        AND (classid::bigint << 32 | objid::bigint)
            IN (SELECT hashtextextended('orderlane ' || name, 0) FROM unnest(%s::text[]) AS name)
"""
SIZE_LIMITED_PROGRAM = """
import resource
from orderlane.cli.main import main

resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
main()
"""


def list_lock_sessions(ns, is_granted=True):
    """Returns the backends that hold or await the lock of `init` or of `checkpoint`."""
    names = [ns.name, f"{ns.name}.checkpoint"]
    return [pid for (pid,) in ns.execute_sql(ADVISORY_LOCKS, is_granted, names)]


@contextmanager
def run_traffic(ns):
    """Sends and processes orders until the block exits."""
    stop = Event()

    def send_orders():
        for index in count():
            ns.send(build_decisions(MERCHANT_ACTIONS, f"live-{index}", LANES[index % 2]))
            if stop.wait(0.1):
                return

    sender = Thread(target=send_orders)
    with ns.run_worker_thread():
        sender.start()
        try:
            yield
        finally:
            stop.set()
            sender.join()
        ns.wait_until_idle()


def run_until_killed(ns, step, *arguments):
    child = ns.start_process(*arguments, program=build_interrupted_command(step))
    assert child.wait() == -signal.SIGKILL
    wait_until(lambda: not list_lock_sessions(ns))


def test_a_killed_checkpoint_is_never_used_and_is_deleted_by_the_next_run(ns, tmp_path):
    location = Location.parse(tmp_path)
    foreign_directory = tmp_path / "other-20270101T000000000000Z-00000000"
    foreign_directory.mkdir()
    run_first_phase(ns)
    first = streams.checkpoint(tmp_path, settings=ns.settings)

    with run_traffic(ns):
        for step in "snapshot", "verify", "fact_rows.00000.parquet", "export":
            run_until_killed(ns, step, "checkpoint", "--to", tmp_path)
            listing = list_checkpoints(location, ns.name)
            assert (listing.complete_names, len(listing.incomplete_names)) == ([first.name], 1)
        result = streams.rebuild(from_location=tmp_path, settings=ns.settings)
        assert (result.differences, result.checkpoint) == ([], first.location)
        run_until_killed(ns, "manifest", "checkpoint", "--to", tmp_path)
        streams.checkpoint(tmp_path, settings=ns.settings)

    listing, rows = list_checkpoints(location, ns.name), read_projected_rows(ns)
    assert (len(listing.complete_names), listing.incomplete_names) == (3, [])
    assert foreign_directory.exists()
    for name in listing.complete_names:
        drop_namespace_schema(ns)
        streams.init(from_location=tmp_path / name, settings=ns.settings)
        ns.process()
        assert read_projected_rows(ns) == rows
    ns.assert_consistent()


def test_a_killed_load_leaves_the_database_empty_for_a_waiting_processor(ns, tmp_path):
    run_first_phase(ns)
    streams.checkpoint(tmp_path, settings=ns.settings)
    visible_steps = []

    with run_traffic(ns):
        wait_until(lambda: all(status.owner for status in ns.get_status()))
        drop_namespace_schema(ns)
        for step in "schema", "fact_rows.00000.parquet", "indexes", "analyze":
            run_until_killed(ns, step, "init", "--from", tmp_path)
            assert not has_schema(ns)
        with AFTER_LOAD_STEP.inject(lambda _: visible_steps.append(has_schema(ns))):
            streams.init(from_location=tmp_path, settings=ns.settings)

    assert set(visible_steps) == {False}
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


def test_only_one_of_two_concurrent_loads_succeeds(ns, tmp_path):
    run_first_phase(ns)
    streams.checkpoint(tmp_path, settings=ns.settings)
    contents, children = read_schema_contents(ns), []
    drop_namespace_schema(ns)

    def start_second_load(step):
        if step == "indexes":
            children.append(ns.start_process("init", "--from", tmp_path, stderr=subprocess.PIPE))
            wait_until(lambda: list_lock_sessions(ns, is_granted=False))

    with AFTER_LOAD_STEP.inject(start_second_load):
        streams.init(from_location=tmp_path, settings=ns.settings)

    assert children[0].wait() == 1
    assert b"already has namespace" in children[0].stderr.read()
    assert read_schema_contents(ns) == contents


def test_a_failed_checkpoint_names_its_cause_and_keeps_the_earlier_one(ns, tmp_path):
    run_first_phase(ns)
    first = streams.checkpoint(tmp_path, settings=ns.settings)

    program = [sys.executable, "-P", "-B", "-c", SIZE_LIMITED_PROGRAM]
    options = {"program": program, "stderr": subprocess.PIPE, "text": True}
    child = ns.start_process("checkpoint", "--to", tmp_path, **options)
    message = child.stderr.read()
    assert child.wait() == 1
    assert "cannot write" in message and "File too large" in message
    assert "Traceback" not in message

    def find_new_directory():
        return max(tmp_path.iterdir())

    def fill_disk():
        (find_new_directory() / "manifest.json.partial").symlink_to("/dev/full")

    def damage_file():
        (find_new_directory() / "order_rows.00000.parquet").write_bytes(b"damaged")

    def terminate_lock_holder():
        [pid] = list_lock_sessions(ns)
        ns.execute_sql("SELECT pg_terminate_backend(%s::int, 60000)", pid)

    for fault_step, inject_fault, error_type, cause in (
        ("export", fill_disk, FileError, "No space left on device"),
        ("export", damage_file, CheckpointError, "order_rows.00000.parquet is damaged"),
        ("verify", terminate_lock_holder, UnavailableError, "PostgreSQL"),
        ("fact_rows.00000.parquet", terminate_lock_holder, UnavailableError, "PostgreSQL"),
        ("manifest", terminate_lock_holder, UnavailableError, "PostgreSQL"),
    ):

        def run_fault(step, fault_step=fault_step, inject_fault=inject_fault):
            if step == fault_step:
                inject_fault()

        with checkpoint.AFTER_STEP.inject(run_fault), pytest.raises(error_type, match=cause):
            streams.checkpoint(tmp_path, settings=ns.settings)
        assert list(tmp_path.iterdir()) == [Path(first.location)]

    drop_namespace_schema(ns)

    def delete_file(step):
        if step == "schema":
            Path(first.location, "order_rows.00000.parquet").unlink()

    with AFTER_LOAD_STEP.inject(delete_file), pytest.raises(CheckpointError, match="is missing"):
        streams.init(from_location=tmp_path, settings=ns.settings)
    assert not has_schema(ns)


@pytest.mark.single_server
def test_a_checkpoint_reads_one_snapshot_through_a_pooler(empty_ns, tmp_path):
    ns, root = empty_ns, tmp_path / "checkpoints"
    with run_pgbouncer(ns.settings.database, tmp_path) as url:
        ns.settings = replace(ns.settings, database=url)
        ns.init()
        run_first_phase(ns)
        contents = read_schema_contents(ns)

        def delete_orders(step):
            if step == "snapshot":
                ns.execute_sql("DELETE FROM order_rows")

        with checkpoint.AFTER_STEP.inject(delete_orders):
            streams.checkpoint(root, settings=ns.settings)
        drop_namespace_schema(ns)
        streams.init(from_location=root, settings=ns.settings)

        assert read_schema_contents(ns) == contents


def test_a_checkpoint_on_s3_restores_the_namespace(ns, tmp_path):
    run_first_phase(ns)
    contents = read_schema_contents(ns)
    with run_s3_server(tmp_path) as server:
        url = server.build_url("checkpoints")
        location = Location.parse(url)
        older = streams.checkpoint(url, settings=ns.settings)
        run_until_killed(ns, "export", "checkpoint", "--to", url)
        assert len(list_checkpoints(location, ns.name).incomplete_names) == 1
        latest = streams.checkpoint(url, settings=ns.settings)
        assert latest.location == f"s3://bucket/checkpoints/{latest.name}"
        assert location.list_names() == [older.name, latest.name]
        assert SECRET_KEY.encode() not in (location / latest.name).read_bytes("manifest.json")
        with pytest.raises(OrderlaneError, match="s3://bucket/checkpoints") as error:
            streams.checkpoint(server.build_url("checkpoints", "wrong-key"), settings=ns.settings)
        assert "wrong-key" not in str(error.value)

        drop_namespace_schema(ns)
        streams.init(from_location=url, settings=ns.settings)
        assert read_schema_contents(ns) == contents
        (location / latest.name).delete_file("fact_rows.00000.parquet")
        with pytest.raises(CheckpointError, match=rf"is missing.*--from {older.location}"):
            streams.rebuild(from_location=url, settings=ns.settings)
        older_url = server.build_url(f"checkpoints/{older.name}")
        assert streams.rebuild(from_location=older_url, settings=ns.settings).passed
