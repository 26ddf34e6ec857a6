"""Three brokers and a PostgreSQL server, each behind a proxy for the processes under test."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlsplit

from orderlane.compose import kafka
from orderlane.compose.ports import HOST, choose_ports
from orderlane.compose.postgres import Postgres
from tests.support.outbox.brokers import create_three_nodes
from tests.support.proxy import FaultProxy

BROKERS = "broker-0", "broker-1", "broker-2"
DATABASE = "postgres"

_LOW_CPU_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"
# A small WAL between checkpoints keeps crash recovery short.
_DATABASE_SETTINGS = {"max_wal_size": "512MB"}


class Servers:
    """`up` returns the direct addresses. `proxy_environment` has the proxy addresses."""

    def __init__(self, directory, stack):
        ports = choose_ports(directory / "ports.json", 9)
        self.by_name = dict(zip(BROKERS, create_three_nodes(directory, ports[:6]), strict=True))
        self.proxies = {}
        for name, port in zip(BROKERS, ports[6:], strict=True):
            self.proxies[name] = stack.enter_context(FaultProxy(f"//{HOST}:{port}"))
            _add_listener(self.by_name[name], port, self.proxies[name].port)
        self.by_name[DATABASE] = Postgres(directory / DATABASE, _DATABASE_SETTINGS)
        for server in self.by_name.values():
            stack.callback(server.kill)
        with ThreadPoolExecutor(4) as pool:
            *brokers, database = pool.map(lambda server: server.start(), self.by_name.values())
        self.proxies[DATABASE] = stack.enter_context(FaultProxy(database))
        self._direct_addresses = SimpleNamespace(kafka=",".join(brokers), database=database)

    def up(self):
        return self._direct_addresses

    @property
    def proxy_environment(self):
        url, port = self._direct_addresses.database, self.proxies[DATABASE].port
        return {
            "ORDERLANE_KAFKA": ",".join(f"{HOST}:{self.proxies[name].port}" for name in BROKERS),
            "ORDERLANE_DATABASE": url.replace(f":{urlsplit(url).port}/", f":{port}/"),
        }


@contextmanager
def run_servers(directory):
    directory.mkdir()
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(kafka, "JAVA_OPTIONS", (*kafka.JAVA_OPTIONS, *_LOW_CPU_JAVA_OPTIONS))
        )
        yield Servers(directory, stack)


def _add_listener(node, port, advertised_port):
    """Adds a listener that advertises the proxy to clients. Replication bypasses the proxy."""
    broker, controller = (f"{HOST}:{node_port}" for node_port in node.node_ports)
    node.settings |= {
        "listeners": f"PLAINTEXT://{broker},CONTROLLER://{controller},PROXIED://{HOST}:{port}",
        "advertised.listeners": f"PLAINTEXT://{broker},PROXIED://{HOST}:{advertised_port}",
        "listener.security.protocol.map": ",".join(
            f"{name}:PLAINTEXT" for name in ("PLAINTEXT", "CONTROLLER", "PROXIED")
        ),
    }
