"""The running Kafka and PostgreSQL servers have the requested versions."""

import re

import psutil
import pytest

from tests.support import versions

pytestmark = pytest.mark.single_server


def test_servers_have_the_requested_versions(empty_ns):
    [(postgres,)] = empty_ns.execute_sql("SHOW server_version")
    open_paths = " ".join(
        open_file.path for open_file in psutil.Process(empty_ns.servers.kafka.pid).open_files()
    )

    assert f"{postgres}.".startswith(f"{versions.POSTGRES}.")
    assert set(re.findall(r"/kafka_[\d.]+-([\d.]+)\.jar", open_paths)) == {versions.KAFKA}
