"""A private broker whose data directory can be backed up and restored."""

import shutil
from dataclasses import replace

from orderlane.compose.kafka import Kafka
from orderlane.streams.kafka.cluster import Cluster
from tests.support.deployment import wait_until
from tests.support.fault_injection import try_read_statuses


class RestorableBroker:
    def __init__(self, directory):
        self._server = Kafka(directory / "home", {})
        self._backup = directory / "backup"

    def attach(self, ns):
        """Points the namespace at this broker, and initializes it."""
        self.redirect_namespace(ns)
        ns.init()

    def redirect_namespace(self, ns):
        ns.settings = replace(ns.settings, kafka=self._server.start())
        ns.cluster = Cluster(ns.settings)

    def create_backup(self, ns):
        self._server.kill()
        shutil.rmtree(self._backup, ignore_errors=True)
        shutil.copytree(self._server.data_directory, self._backup)
        self._restart_broker(ns)

    def restore_backup(self, ns, partition_directory=""):
        """Restores only `partition_directory`, or all data if `partition_directory` is empty."""
        self._server.kill()
        shutil.rmtree(self._server.data_directory / partition_directory)
        shutil.copytree(
            self._backup / partition_directory, self._server.data_directory / partition_directory
        )
        self._restart_broker(ns)

    def close(self):
        self._server.kill()
        shutil.rmtree(self._server.home, ignore_errors=True)

    def _restart_broker(self, ns):
        assert self._server.start() == ns.settings.kafka
        ns.cluster = Cluster(ns.settings)
        wait_until(lambda: try_read_statuses(ns))
