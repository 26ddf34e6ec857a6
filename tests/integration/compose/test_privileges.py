"""PostgreSQL runs with no capability, for any user and data directory."""

from pathlib import Path

import psutil
import psycopg
import pytest

from orderlane.compose.packages import fetch_conda_environment
from orderlane.compose.postgres import POSTGRES_SPEC, Postgres

pytestmark = pytest.mark.single_server


def read_process_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def test_postgresql_has_no_capability_under_a_private_home_and_cache(tmp_path, monkeypatch):
    private_directory = tmp_path / "private"
    private_directory.mkdir(mode=0o700)
    (cache := private_directory / "cache").mkdir()
    entry = fetch_conda_environment(POSTGRES_SPEC).parent
    (cache / entry.name).symlink_to(entry)
    monkeypatch.setenv("ORDERLANE_CACHE", str(cache))
    server = Postgres(private_directory / "home", {})
    try:
        with psycopg.connect(server.start(), autocommit=True) as connection:
            for pid in server.pid, connection.info.backend_pid:
                status = read_process_status(pid)
                assert [int(status[name][0], 16) for name in ("CapPrm", "CapAmb")] == [0, 0]
                assert 0 not in psutil.Process(pid).uids()
            # These statements read installation files, and the configuration by absolute path.
            connection.execute("SET timezone = 'Europe/Berlin'")
            connection.execute("DO $$ BEGIN END $$")
            connection.execute("ALTER SYSTEM SET work_mem = '5MB'")
            query = "SELECT setting FROM pg_file_settings WHERE name = 'work_mem'"
            assert connection.execute(query).fetchall() == [("5MB",)]
    finally:
        server.stop()
    assert server.pid is None
