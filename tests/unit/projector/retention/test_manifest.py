"""The selection and validation of checkpoints, without a server."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from msgspec.structs import replace

from orderlane.projector.retention import manifest
from orderlane.projector.retention.location import Location
from orderlane.projector.retention.manifest import (
    Checkpoint,
    CheckpointError,
    Manifest,
    PartitionPosition,
    generate_checkpoint_name,
    select_checkpoint,
)
from orderlane.projector.retention.parquet import ParquetFile
from orderlane.schemas.errors import InputError

NOW = datetime(2027, 1, 1, tzinfo=UTC)
POSITION = PartitionPosition(0, 1, 70, 70, 90, 90, 0, "cluster", "d", "o", 69, 1, 1, (0, 0), 0)


def write_checkpoint(root, namespace="shop", now=NOW):
    location = Location.parse(root)
    existing_names = manifest.list_checkpoints(location, namespace).complete_names
    directory = location / generate_checkpoint_name(namespace, now, existing_names)
    directory.write_bytes("rows.parquet", b"content")
    files = {"rows": [ParquetFile("rows.parquet", 1, directory.compute_digest("rows.parquet"))]}
    checkpoint = Checkpoint(
        directory, Manifest(namespace, now, "0005", 1, [("a",)], [POSITION], files)
    )
    checkpoint.write_manifest()
    return checkpoint


def test_the_latest_complete_checkpoint_of_the_namespace_is_selected(tmp_path, caplog):
    older = write_checkpoint(tmp_path)
    latest = write_checkpoint(tmp_path, now=NOW - timedelta(days=1))  # The clock was set back.
    incomplete = write_checkpoint(tmp_path)
    incomplete.directory.delete_file("manifest.json")
    foreign = write_checkpoint(tmp_path, "shop-2", NOW + timedelta(days=1))
    location = Location.parse(tmp_path)

    assert select_checkpoint(location, "shop") == latest
    assert f"ignoring {incomplete}" in caplog.text
    assert select_checkpoint(older.directory, "shop") == older
    with pytest.raises(CheckpointError, match=re.escape(f"{incomplete} is incomplete")):
        select_checkpoint(incomplete.directory, "shop")
    with pytest.raises(CheckpointError, match="belongs to namespace 'shop-2', expected 'shop'"):
        select_checkpoint(foreign.directory, "shop")
    with pytest.raises(CheckpointError, match=r"no complete checkpoint .*'other'.*'shop-2'"):
        select_checkpoint(location, "other")


@pytest.mark.parametrize(
    ("file_name", "old", "new", "cause"),
    [
        ("rows.parquet", b"content", b"Content", "rows.parquet is damaged"),
        ("rows.parquet", b"content", b"", "rows.parquet is damaged"),
        ("rows.parquet", None, None, "rows.parquet: it is missing"),
        ("manifest.json", b'"next_offset": 70', b'"next_offset": 71', "manifest.json is damaged"),
        ("manifest.json", b"}", b"", "manifest.json is damaged"),
        ("manifest.json", b"shop", b"\xff", "manifest.json is damaged"),
        ("manifest.json", b'"format_version": 1', b'"format_version": 2', "upgrade Orderlane"),
    ],
)
def test_a_damaged_latest_checkpoint_is_rejected_by_name(tmp_path, file_name, old, new, cause):
    older, latest = write_checkpoint(tmp_path), write_checkpoint(tmp_path)
    if old is None:
        latest.directory.delete_file(file_name)
    else:
        content = latest.directory.read_bytes(file_name)
        latest.directory.write_bytes(file_name, content.replace(old, new))

    with pytest.raises(CheckpointError, match=cause) as error:
        select_checkpoint(Location.parse(tmp_path), "shop")

    assert str(error.value).startswith(f"checkpoint {latest} ")
    assert str(error.value).endswith(f"--from {older}")


def test_a_checkpoint_must_be_an_earlier_state_of_the_live_partitions(tmp_path):
    checkpoint = write_checkpoint(tmp_path)
    [live] = checkpoint.manifest.build_partitions()
    added = replace(live, kafka_partition=1, generation=0)

    assert checkpoint.find_history_mismatch([replace(live, last_sequence=91), added]) is None
    for changes, cause in (
        ({"generation": 2}, "predates the latest `skip` or `adopt` of partition 0"),
        ({"kafka_partition": 1}, "predates the latest `skip` or `adopt` of partition 1"),
        ({"outcomes_topic_id": "x"}, "belongs to other topics"),
        ({"last_sequence": 89}, "is ahead of the database"),
        ({"generation": 0}, "is ahead of the database"),
    ):
        assert cause in checkpoint.find_history_mismatch([replace(live, **changes)])


@pytest.mark.parametrize(
    "secret", ["secret", "se/cret", "se?cret", "se#cret", "se@cret", "s@e/cret"]
)
def test_an_invalid_url_is_reported_without_its_credentials(secret):
    with pytest.raises(InputError, match="ftp://bucket/path ") as error:
        Location.parse(f"ftp://key:{secret}@bucket/path?token=secret")

    assert "cret" not in str(error.value)


def test_a_url_in_a_path_object_is_not_taken_for_a_local_directory():
    with pytest.raises(InputError, match="starts with s3:/, expected s3://") as error:
        Location.parse(Path("s3://key:secret@bucket/path"))

    assert "secret" not in str(error.value)
    assert Location.parse("s3").path == str(Path("s3").absolute())
