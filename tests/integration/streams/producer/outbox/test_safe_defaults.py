"""The defaults protect a SQLite outbox from ephemeral storage and unsafe checkpoints."""

import sqlite3
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from sqlalchemy import NullPool, create_engine

from orderlane.streams import Client
from tests.support.outbox.helpers import build_unique_orders

pytestmark = pytest.mark.single_server


@pytest.mark.parametrize(("home_type", "expects_warning"), [("overlay", True), ("ext4", False)])
def test_a_default_outbox_on_an_ephemeral_file_system_logs_a_warning(
    settings, tmp_path, monkeypatch, caplog, home_type, expects_warning
):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="overlay"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype=home_type),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    Client(replace(settings, outbox=None, home=tmp_path)).close()

    assert ("mount a volume" in caplog.text) == expects_warning


@pytest.mark.parametrize(("version", "expected_pages"), [((3, 51, 2), 0), ((3, 51, 3), 1000)])
def test_a_callers_connection_does_not_checkpoint_where_that_can_lose_a_commit(
    settings, create_client, lane, monkeypatch, version, expected_pages
):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    client = create_client()

    with create_engine(settings.outbox, poolclass=NullPool).begin() as connection:
        receipt = client.submit(build_unique_orders(1, lane)[0], connection=connection)
        assert connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == expected_pages

    receipt.sent()
