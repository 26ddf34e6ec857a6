"""PgBouncer in transaction mode, from the PATH or else from Debian."""

import re
import shutil
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psycopg

from orderlane.compose.packages import fetch_cached
from orderlane.compose.ports import HOST, choose_ports
from orderlane.compose.privileges import get_command_prefix
from orderlane.compose.processes import spawn_process
from tests.support.debian import open_apt_client
from tests.support.deployment import wait_until

# Sessions are reset after each transaction, so any reliance on session state always fails.
_CONFIGURATION = """
[databases]
* = host={host} port={target}

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 5
server_round_robin = 1
server_reset_query = DISCARD ALL
server_reset_query_always = 1
"""


@contextmanager
def run_pgbouncer(url, directory):
    """Yields a URL that reaches the database of `url` through PgBouncer."""
    parts, [port] = urlsplit(url), choose_ports(directory / "ports.json", 1)
    text = _CONFIGURATION.format(host=HOST, target=parts.port, port=port)
    (directory / "pgbouncer.ini").write_text(text)
    (directory / "users").write_text(f'"{parts.username}" "{parts.password}"\n')
    pooler_url, log = url.replace(f":{parts.port}/", f":{port}/"), directory / "pgbouncer.log"
    program, environment = _find_pgbouncer()
    child = spawn_process(
        [*_get_pgbouncer_prefix(), program, "pgbouncer.ini"], directory, log, environment
    )

    def is_ready():
        assert child.poll() is None, log.read_text()
        with suppress(psycopg.OperationalError), psycopg.connect(pooler_url):
            return True

    try:
        wait_until(is_ready)
        yield pooler_url
    finally:
        child.kill()
        child.wait()


def _find_pgbouncer():
    if executable := shutil.which("pgbouncer"):
        return executable, {}
    entry = fetch_cached("apt", ["pgbouncer"], _download_pgbouncer)
    return str(entry / "pgbouncer"), {"LD_LIBRARY_PATH": str(entry)}


def _download_pgbouncer(_, entry, __):
    with open_apt_client(entry, "pgbouncer") as debian:
        # A base system has every dependency except libevent and c-ares, whose package names vary by
        # Debian release.
        dependencies = debian.query_cache("depends", "pgbouncer")
        libraries = re.findall(r"Depends: (lib(?:event|c-?ares)\S*)", dependencies)
        files = debian.extract_packages("pgbouncer", *libraries)
        for file in [files / "usr" / "sbin" / "pgbouncer", *files.rglob("lib*.so.*")]:
            file.rename(entry / file.name)


def _get_pgbouncer_prefix():
    """Returns the command prefix that drops root but keeps access to root's temporary files."""
    prefix = [option for option in get_command_prefix() if not option.endswith("=-all")]
    capability = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    return [*prefix, *capability] if prefix else []
