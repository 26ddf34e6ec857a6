"""A Kafka cluster of three nodes, each both broker and controller."""

import base64
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from orderlane.compose import kafka
from orderlane.compose.ports import HOST, choose_ports

REPLICATION_PROPERTIES = {
    "default.replication.factor": "3",
    "min.insync.replicas": "2",
    "offsets.topic.replication.factor": "3",
}


class _Node(kafka.Kafka):
    def __init__(self, directory, node_id, ports, cluster_id):
        super().__init__(directory / str(node_id), {})
        self._cluster_id = cluster_id
        self.node_ports = ports[2 * node_id : 2 * node_id + 2]
        voters = ",".join(f"{node_id}@{HOST}:{port}" for node_id, port in enumerate(ports[1::2]))
        self.settings = REPLICATION_PROPERTIES | {
            "node.id": str(node_id),
            "controller.quorum.voters": voters,
        }

    def get_address(self, _):
        return super().get_address(self.node_ports)

    def launch_process(self, _):
        return super().launch_process(self.node_ports)

    def format_storage(self, ports):
        config = self.directory / "format.properties"
        self.write_config(config, ports, self.data_directory)
        options = f"--cluster-id={self._cluster_id}", f"--config={config.name}"
        self.wait_for_initialization(
            self.spawn_java(*kafka.STORAGE_TOOL_ARGUMENTS, "format", *options)
        )


def create_three_nodes(directory, ports):
    """Returns three unstarted nodes. Each uses two of `ports`."""
    cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    return [_Node(directory, node_id, ports, cluster_id) for node_id in range(3)]


@contextmanager
def run_three_brokers(directory):
    """Yields the nodes, by their ids, and the bootstrap servers."""
    nodes = create_three_nodes(directory, choose_ports(directory / "ports.json", 6))
    try:
        # Start the nodes concurrently, because none responds until there is a quorum.
        with ThreadPoolExecutor(3) as pool:
            addresses = list(pool.map(_Node.start, nodes))
        yield nodes, ",".join(addresses)
    finally:
        for node in nodes:
            node.kill()
