"""Reads /metrics and /healthz as Prometheus would."""

import secrets
from contextlib import contextmanager, suppress

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from orderlane.compose.ports import HOST, choose_ports
from tests.support.deployment import wait_until


class Endpoint:
    def __init__(self, ports_file):
        [self.port] = choose_ports(ports_file, 1)
        self.flags = "--metrics-port", str(self.port)

    def get(self, path):
        """Requests `path`, retrying until the port accepts connections."""

        def try_request():
            with suppress(urllib3.exceptions.NewConnectionError):
                url = f"http://{HOST}:{self.port}{path}"
                return [urllib3.request("GET", url, timeout=90, retries=False)]

        return wait_until(try_request)[0]

    def fetch_metrics_text(self):
        return self.get("/metrics").data.decode()

    def fetch_samples(self):
        families = text_string_to_metric_families(self.fetch_metrics_text())
        return [sample for family in families for sample in family.samples]

    def read_metric(self, name, *labels):
        """Returns the sums of metric `name`, keyed by one label value or a tuple of several."""
        values = {}
        for sample in self.fetch_samples():
            if sample.name == f"orderlane_{name}":
                key = tuple(sample.labels[label] for label in labels)
                key = key[0] if len(key) == 1 else key
                values[key] = values.get(key, 0) + sample.value
        return values

    def read_total(self, name):
        return self.read_metric(name)[()]

    def get_reported_partitions(self):
        return {
            sample.labels["partition"]
            for sample in self.fetch_samples()
            if "partition" in sample.labels
        }

    def wait_for_health(self, state, cause=""):
        def has_expected_health():
            response = self.get("/healthz")
            health = response.json()
            assert response.status == (503 if health["state"] == "stalled" else 200)
            return health["state"] == state and cause in (health["cause"] or "")

        wait_until(has_expected_health)


@contextmanager
def create_revocable_role(ns):
    """Yields a new role's URL, and a context manager that disconnects it and blocks logins."""

    @contextmanager
    def block_logins():
        ns.execute_sql(f"ALTER ROLE {ns.name} NOLOGIN")
        terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s"
        wait_until(lambda: not ns.execute_sql(terminate, ns.name))
        yield
        ns.execute_sql(f"ALTER ROLE {ns.name} LOGIN")

    password = secrets.token_hex(8)
    ns.execute_sql(f"CREATE ROLE {ns.name} LOGIN PASSWORD '{password}' IN ROLE orderlane")
    try:
        yield (
            f"postgresql://{ns.name}:{password}@{ns.settings.database.split('@')[1]}",
            block_logins,
        )
    finally:
        ns.execute_sql(f"DROP ROLE {ns.name}")
