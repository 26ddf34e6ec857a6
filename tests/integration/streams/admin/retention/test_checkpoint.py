"""`checkpoint`, and the commands that start from a checkpoint."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from sqlalchemy import text

from orderlane import streams
from orderlane.projector.retention import checkpoint_export
from orderlane.projector.retention.location import Location
from orderlane.projector.retention.manifest import Checkpoint, CheckpointError
from orderlane.projector.retention.parquet import export_query, import_file, read_column_types
from orderlane.projector.storage.tables import VERSION_TABLE
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.admin.retention.checkpoint import AFTER_STEP
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.configuration import read_configuration, write_configuration
from orderlane.streams.projection import create_database_handle
from tests.support.checkpoints import (
    delete_records_before,
    has_schema,
    read_end_offsets,
    read_planner_statistics,
    read_schema_contents,
)
from tests.support.decisions import build_decision, build_decisions
from tests.support.fault_injection import (
    commit_without_publishing,
    delete_records,
    delete_topic,
    drop_namespace_schema,
    dump_namespace_schema,
    load_sql_dump,
    publish_outcome_values,
    read_projected_rows,
    recreate_topic,
)
from tests.support.history import HOUR, LANES, run_first_phase, run_second_phase
from tests.support.releases import load_database, load_topics

UNUSUAL_TEXTS = [
    *("\ufeffmark", "", None, "NULL", "\\N", "\\.", "\n\\.\n", " a ", "a,b", '"', '""'),
    *("\r", "a\r\nb", "\\x00", "'; --", "\t", "\U0001f35c\u202e", "x" * 100_000),
]


def submit_orders(ns, order_id):
    return ns.send_and_process([build_decision("F-SUBMIT", order_id, lane) for lane in LANES])


def confirm_plan(_):
    return True


def test_every_column_type_round_trips_exactly(empty_ns, tmp_path):
    ns, location = empty_ns, Location.parse(tmp_path)
    ns.execute_sql(f"CREATE SCHEMA {ns.name}")
    ns.execute_sql(
        """
        CREATE TABLE source AS SELECT value, convert_to(value, 'UTF8') || '\\x00ff' AS bytes,
            convert_to(value, 'UTF8') AS plain_bytes,
            CAST('{ "b":1.50,\r\n"b": "\\u00e9", "a":' || to_json(value) || '} ' AS json) AS json,
            jsonb_build_array(value, 1.50) AS jsonb, CAST('null' AS json) AS json_null,
            ARRAY[value, NULL, ''] AS texts, CAST('{}' AS bigint[]) AS integers,
            -1e30 + length(value) * 0.10 AS numeric, CAST(md5(value) AS uuid) AS uuid,
            9223372036854775807 - length(value) AS bigint, CAST(-32768 AS smallint) AS smallint,
            length(value) > 1 AS boolean,
            timestamptz '2027-01-01Z' + length(value) * interval '1 microsecond' AS time
        FROM unnest(CAST(%s AS text[])) AS value
        """,
        UNUSUAL_TEXTS,
    )
    with create_database_handle(ns.settings) as database, database.transaction() as connection:
        connection.execute(text("CREATE TABLE target (LIKE source)"))
        columns = read_column_types(connection, "source")
        export_query(connection, "SELECT * FROM source", columns, location, "rows")
        import_file(connection, "target", location, "rows", freeze=True)

    query = "SELECT count(*) FROM source s JOIN target t ON s *= t"
    assert ns.execute_sql(query) == [(len(UNUSUAL_TEXTS),)]


def test_a_checkpoint_restores_and_rebuilds_a_trimmed_namespace(ns, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_export, "PAGES_PER_FILE", 1)
    root, settings = tmp_path / "checkpoints", ns.settings
    run_first_phase(ns)
    older = streams.checkpoint(root, settings=settings)
    submit_orders(ns, "before")
    trim_offsets, contents = read_end_offsets(ns), read_schema_contents(ns)
    write_configuration(ns.cluster, read_configuration(ns.cluster))  # `trim` also does this.

    def change_rows(step):
        if step == "snapshot":
            ns.send_and_process([build_decision("F-SUBMIT", "early", lane) for lane in LANES])
            ns.execute_sql(
                "UPDATE order_rows SET open_hold = open_hold + 1 WHERE order_id = 'before'"
            )
            with pytest.raises(OrderlaneError, match="another checkpoint of namespace"):
                streams.checkpoint(root, settings=settings)

    # Neither `verify` nor the export sees the changes that follow the snapshot.
    with AFTER_STEP.inject(change_rows):
        latest = streams.checkpoint(root, settings=settings)
    with pytest.raises(CheckpointError, match=r"`verify` failed.*'before'"):
        streams.checkpoint(root, settings=settings)
    assert sorted(path.name for path in root.iterdir()) == [older.name, latest.name]
    assert {path.stat().st_mode & 0o077 for path in (root, *root.rglob("*"))} == {0}
    assert len(list(Path(latest.location).glob("fact_rows.*"))) > 1

    delete_records_before(ns, trim_offsets)
    with pytest.raises(OrderlaneError, match=r"logs are incomplete.*rebuild --from"):
        streams.rebuild(settings=settings)
    result = streams.rebuild(from_location=root, repair=True, settings=settings)
    assert (result.passed, result.checkpoint) == (True, latest.location)
    assert [(row.name, row.columns) for row in result.repaired] == [("before", ["open_hold"])] * 2
    final_rows, end_offsets = read_projected_rows(ns), read_end_offsets(ns)

    with pytest.raises(OrderlaneError, match="already has namespace"):
        streams.init(from_location=root, settings=settings)
    drop_namespace_schema(ns)
    with pytest.raises(OrderlaneError, match=r"was trimmed.*init --from"):
        streams.init(settings=settings)
    with pytest.raises(CheckpointError, match=rf"{older.name} is older than the trimmed topics"):
        streams.init(from_location=older.location, settings=settings)
    assert not has_schema(ns)
    assert streams.init(from_location=root, settings=settings).checkpoint == latest.location
    assert read_schema_contents(ns) == contents
    ns.process()
    assert (read_projected_rows(ns), read_end_offsets(ns)) == (final_rows, end_offsets)


@pytest.mark.slow
def test_the_commands_restore_an_outbox_and_clear_leases_and_halts(ns, tmp_path):
    run_first_phase(ns)
    older = streams.checkpoint(tmp_path, settings=ns.settings)
    run_second_phase(ns)
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1 WHERE order_id = 'stuck'")
    streams.rebuild(repair=True, from_location=tmp_path, settings=ns.settings)
    ns.send([build_decision("F-SUBMIT", "unpublished", lane) for lane in LANES])
    commit_without_publishing(ns)
    ns.execute_sql(
        "UPDATE partitions SET halt = 'x', lease_token = 't', lease_expires = now() + '1 day'"
    )
    contents = read_schema_contents(ns)
    assert contents["outbox"] and contents["replaced_rows"]

    written = json.loads(ns.run_command("checkpoint", "--to", tmp_path, "--json").stdout)
    with pytest.raises(InputError, match="is a checkpoint"):
        streams.checkpoint(written["location"], settings=ns.settings)
    drop_namespace_schema(ns)
    output = ns.run_command("init", "--from", tmp_path).stdout

    assert f"loaded checkpoint {written['location']}; next, run `orderlane process`" in output
    assert read_schema_contents(ns) == contents | {"replaced_rows": []}
    assert ns.execute_sql("SELECT DISTINCT halt, lease_token FROM partitions") == [(None, None)]
    assert "fact_rows" in read_planner_statistics(ns)
    ns.process()
    ns.assert_consistent()
    for command in "rebuild", "replay":
        result = ns.run_command(command, "--from", older.location)
        assert (result.returncode, f"{command} passed" in result.stdout) == (0, True), result.stderr


@pytest.mark.slow
def test_another_deployments_checkpoint_is_loaded_only_for_adopt(ns, tmp_path):
    waiting = build_decision("F-MERCHANT-ACCEPT", "late", LANES[0], wait_seconds=HOUR)
    ns.send([*build_decisions(["F-SUBMIT", "F-CANCEL-C"], "old", LANES[0]), waiting])
    ns.process()
    original = streams.checkpoint(tmp_path, settings=ns.settings)
    other_settings = replace(ns.settings, namespace=f"{ns.name}-other")
    with pytest.raises(CheckpointError, match=f"belongs to namespace '{ns.name}'"):
        streams.init(from_location=original.location, settings=other_settings)
    assert Cluster(other_settings).get_topics() == (None, None)
    drop_namespace_schema(ns)
    for topic in ns.cluster.topic_names:
        delete_topic(ns, topic)

    with pytest.raises(CheckpointError, match=r"does not match the topics.*--for-adopt"):
        streams.init(from_location=tmp_path, settings=ns.settings)
    assert not has_schema(ns)
    assert streams.init(from_location=tmp_path, for_adopt=True, settings=ns.settings).needs_adopt
    streams.adopt(confirm=confirm_plan, settings=ns.settings)
    with pytest.raises(CheckpointError, match=r"predates the latest `skip` or `adopt`.*new one"):
        streams.rebuild(from_location=tmp_path, settings=ns.settings)
    streams.checkpoint(tmp_path, settings=ns.settings)
    # The waiting operation's offset of the old topic now belongs to another record.
    ns.send([build_decision("F-SUBMIT", name, LANES[0]) for name in ("a", "b", "c", "late")])
    ns.process()
    assert ns.execute_sql("SELECT state FROM orders WHERE order_id = 'late'") == [("accepted",)]
    rows, interventions = read_projected_rows(ns), read_schema_contents(ns)["interventions"]

    ns.execute_sql("DELETE FROM order_rows WHERE order_id IN ('old', 'late')")
    result = streams.rebuild(from_location=tmp_path, repair=True, settings=ns.settings)
    assert (result.passed, sorted(row.name for row in result.repaired)) == (True, ["late", "old"])
    assert read_projected_rows(ns) == rows
    drop_namespace_schema(ns)
    streams.init(from_location=tmp_path, settings=ns.settings)
    ns.process()
    assert read_projected_rows(ns) == rows
    assert read_schema_contents(ns)["interventions"] == interventions != []


@pytest.mark.slow
def test_rebuild_starts_from_a_checkpoint_that_follows_a_skip(ns, tmp_path):
    submit_orders(ns, "applied")
    ns.send([build_decision("F-SUBMIT", "lost", LANES[1])])
    topic = ns.settings.decisions_topic
    delete_records(ns, topic, 1, ns.cluster.get_end_offset(topic, 1))
    streams.skip(1, confirm=confirm_plan, settings=ns.settings)
    streams.checkpoint(tmp_path, settings=ns.settings)
    submit_orders(ns, "later")
    assert streams.rebuild(from_location=tmp_path, settings=ns.settings).passed

    recreate_topic(ns, topic)
    with pytest.raises(CheckpointError, match="recreated"):
        streams.rebuild(from_location=tmp_path, settings=ns.settings)


@pytest.mark.slow
def test_only_deleted_outcomes_that_follow_the_checkpoint_prevent_a_restore(ns, tmp_path):
    submit_orders(ns, "first")
    streams.checkpoint(tmp_path, settings=ns.settings)
    publish_outcome_values(ns, 0, ns.read_outcome_values(0))
    topic = ns.settings.outcomes_topic
    next_outcome_offset = ns.cluster.get_end_offset(topic, 0)
    submit_orders(ns, "second")
    submit_orders(ns, "third")
    rows = read_projected_rows(ns)

    delete_records(ns, topic, 0, next_outcome_offset)
    drop_namespace_schema(ns)
    streams.init(from_location=tmp_path, settings=ns.settings)
    ns.process()
    assert read_projected_rows(ns) == rows

    drop_namespace_schema(ns)
    for deleted_count in 1, 2:  # The second deletion empties the partition.
        delete_records(ns, topic, 0, next_outcome_offset + deleted_count)
        with pytest.raises(CheckpointError, match=rf"of topic {topic}, partition 0, were deleted"):
            streams.init(from_location=tmp_path, for_adopt=True, settings=ns.settings)


@pytest.mark.slow
def test_a_checkpoint_whose_outbox_was_decided_again_differently_is_rejected(ns, tmp_path):
    submit_orders(ns, "o")
    dump = dump_namespace_schema(ns)
    ns.send([build_decision("F-MERCHANT-ACCEPT", "o", LANES[0])])
    commit_without_publishing(ns)
    streams.checkpoint(tmp_path, settings=ns.settings)
    drop_namespace_schema(ns)
    load_sql_dump(ns, dump)
    with pytest.raises(CheckpointError, match="is ahead of the database"):
        streams.rebuild(from_location=tmp_path, settings=ns.settings)
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1")
    assert [outcome.status for outcome in ns.send_and_process([])] == ["parked"]

    with pytest.raises(CheckpointError, match="differs from the published one"):
        streams.rebuild(from_location=tmp_path, settings=ns.settings)
    drop_namespace_schema(ns)
    with pytest.raises(CheckpointError, match="differs from the published one"):
        streams.init(from_location=tmp_path, settings=ns.settings)
    assert not has_schema(ns)


@pytest.mark.slow
def test_a_checkpoint_is_migrated_from_its_schema_version(empty_ns, tmp_path):
    ns, directory = empty_ns, Location.parse(tmp_path / "old")
    load_topics(ns, "v0.1")
    load_database(ns, "v0.1")
    names = ns.execute_sql(
        "SELECT tablename FROM pg_tables WHERE schemaname = %s AND tablename <> %s",
        ns.name,
        VERSION_TABLE,
    )
    with create_database_handle(ns.settings) as database, database.transaction() as connection:
        files = {
            name: [
                export_query(
                    connection,
                    f"TABLE {name}",
                    read_column_types(connection, name),
                    directory,
                    name,
                )
            ]
            for (name,) in names
        }
    streams.init(settings=ns.settings)
    contents = read_schema_contents(ns) | {"replaced_rows": []}
    result = streams.checkpoint(tmp_path / "new", settings=ns.settings)
    manifest = Checkpoint.read(Location.parse(result.location)).manifest
    drop_namespace_schema(ns)

    Checkpoint(directory, structs.replace(manifest, schema_version="9999")).write_manifest()
    shutil.copytree(
        result.location, directory.path, ignore=lambda *_: ["manifest.json"], dirs_exist_ok=True
    )
    with pytest.raises(CheckpointError, match=r"schema version 9999.*upgrade Orderlane"):
        streams.init(from_location=directory.path, settings=ns.settings)
    old_manifest = structs.replace(manifest, schema_version="0004", tables=files)
    Checkpoint(directory, old_manifest).write_manifest()
    streams.init(from_location=directory.path, settings=ns.settings)

    assert read_schema_contents(ns) == contents
