"""Probes Kafka and PostgreSQL for the health check, and keeps the active lifecycles current."""

import logging
from collections.abc import Callable
from threading import Event

from ...projector.storage.database import Database
from ...schemas.errors import OrderlaneError
from ...schemas.lifecycle.catalog import Catalog, get_cached_catalog
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_producer_configuration, require_configuration
from ..kafka.topics import require_topics
from ..producer.validation import DecisionValidator
from ..projection import create_database_handle
from .node_probe import NodeProbe

PROBE_INTERVAL_SECONDS = 1

log = logging.getLogger("orderlane")


class Dependencies:
    """Each `watch_` method runs on its own thread, so a hung server delays only its own probe."""

    catalog: Catalog
    validator: DecisionValidator

    def __init__(self, cluster: Cluster, database: Database) -> None:
        """Raises `OrderlaneError` unless both servers have the namespace."""
        self._cluster, self._database = cluster, database
        self._initial_configuration = require_configuration(cluster)
        self.partition_count = self._initial_configuration.partitions
        self._lifecycles_offset: int | None = None
        self.node_probe = NodeProbe(create_database_handle(cluster.settings))
        self._probe_kafka()
        self._probe_database()
        self.failed_servers: set[str] = set()

    def watch_kafka(self, stop: Event) -> None:
        self._watch_server("Kafka", self._probe_kafka, stop)

    def watch_database(self, stop: Event) -> None:
        self._watch_server("PostgreSQL", self._probe_database, stop)

    def is_database_available(self, partition_id: int | None) -> bool:
        """Returns whether the last probes reached `partition_id`, or every partition if None."""
        failed_ids = self.node_probe.failed_partition_ids
        has_failed_node = bool(failed_ids) if partition_id is None else partition_id in failed_ids
        return "PostgreSQL" not in self.failed_servers and not has_failed_node

    def _watch_server(self, name: str, probe: Callable[[], None], stop: Event) -> None:
        while not stop.wait(PROBE_INTERVAL_SECONDS):
            try:
                probe()
            except OrderlaneError as error:
                if name not in self.failed_servers:
                    log.warning("%s is unavailable: %s", name, error)
                self.failed_servers |= {name}
            else:
                if name in self.failed_servers:
                    log.info("%s is available again", name)
                self.failed_servers.discard(name)

    def _probe_kafka(self) -> None:
        cluster, topic = self._cluster, self._cluster.settings.lifecycles_topic
        require_topics(cluster)
        end_offset = cluster.get_end_offset(topic, 0) if cluster.has_topic(topic) else 0
        if end_offset != self._lifecycles_offset:
            configuration = read_producer_configuration(cluster, self._initial_configuration)
            self.catalog = catalog = get_cached_catalog(configuration.lifecycles)
            rules_version = configuration.rules_version
            self.validator = DecisionValidator(catalog, "decision", rules_version=rules_version)
            self._lifecycles_offset = end_offset

    def _probe_database(self) -> None:
        with self._database.snapshot() as connection:  # Raises unless the schema is current.
            self.node_probe.poll_nodes(connection)
