"""Apache Kafka as one KRaft node that is both broker and controller."""

import base64
import logging
import signal
import socket
import subprocess
import uuid
from collections.abc import Sequence
from pathlib import Path

import javaproperties
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from .files import create_directory_atomically, write_private_file
from .packages import fetch_java_home, fetch_maven_jars
from .ports import HOST
from .processes import spawn_process
from .server import LocalServer
from .threads import run_jobs_concurrently

KAFKA = ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")
PROBE_TIMEOUT_SECONDS = 2

DEFAULT_PROPERTIES = {
    "auto.create.topics.enable": "false",
    # After a crash the broker cannot register until its old session has expired: 9 s by default.
    # With a much shorter timeout, the broker would be fenced on a busy machine.
    "broker.session.timeout.ms": "6000",
    "broker.heartbeat.interval.ms": "500",
    "group.initial.rebalance.delay.ms": "0",
    # Only small internal topics are compacted. The default buffer would use half the initial heap.
    "log.cleaner.dedupe.buffer.size": str(8 * 1024 * 1024),
    "offsets.topic.num.partitions": "2",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.num.partitions": "2",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "share.coordinator.state.topic.num.partitions": "2",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
}

JAVA_OPTIONS = (
    "-XX:-UsePerfData",  # The hsperfdata file would remain after SIGKILL.
    "-XX:+UseSerialGC",  # On a small heap, the serial collector has shorter pauses than G1.
    "--sun-misc-unsafe-memory-access=allow",  # Suppresses a warning at startup.
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
)
_BROKER_ARGUMENTS = ("-Xms256m", "-Xmx1g", "-XX:+ExitOnOutOfMemoryError", "kafka.Kafka")
STORAGE_TOOL_ARGUMENTS = ("-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool")

# Refused connections are expected while the broker starts.
_SILENT_LOGGER = logging.Logger("orderlane.compose.probe", logging.CRITICAL + 1)


class Kafka(LocalServer):
    name = "kafka"
    title = "Kafka"
    port_count = 2
    stop_signal = signal.SIGTERM
    reserved_settings = ("listeners", "log.dir", "log.dirs", "node.id", "controller.quorum.voters")

    @property
    def _identifying_path(self) -> str:
        return str(self.directory / "server.properties")

    def _is_server(self, command: Sequence[str]) -> bool:
        return list(command[-2:]) == ["kafka.Kafka", self._identifying_path]

    def get_address(self, ports: Sequence[int]) -> str:
        return f"{HOST}:{ports[0]}"

    def _fetch_packages(self) -> None:
        run_jobs_concurrently(fetch_java_home, lambda: fetch_maven_jars(*KAFKA))

    def launch_process(self, ports: Sequence[int]) -> subprocess.Popen[bytes]:
        if not self.data_directory.exists():
            self.format_storage(ports)
        self.write_config(Path(self._identifying_path), ports, self.data_directory)
        return self.spawn_java(*_BROKER_ARGUMENTS, self._identifying_path)

    def format_storage(self, ports: Sequence[int]) -> None:
        config_file = self.directory / "format.properties"
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        with create_directory_atomically(self.data_directory) as temporary_directory:
            self.write_config(config_file, ports, temporary_directory)
            options = f"--cluster-id={cluster_id}", f"--config={config_file.name}"
            child = self.spawn_java(*STORAGE_TOOL_ARGUMENTS, "format", *options)
            self.wait_for_initialization(child)
        config_file.unlink()

    def write_config(self, config_file: Path, ports: Sequence[int], data_directory: Path) -> None:
        broker, controller = (f"{HOST}:{port}" for port in ports)
        node_properties = {
            "node.id": "1",
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{broker},CONTROLLER://{controller}",
            "advertised.listeners": f"PLAINTEXT://{broker}",
            "controller.listener.names": "CONTROLLER",
            # A dynamic quorum would store the controller's port with the data permanently.
            "controller.quorum.voters": f"1@{controller}",
            # Use a relative path, because Kafka would split `home` at any comma.
            "log.dirs": data_directory.name,
        }
        properties = node_properties | DEFAULT_PROPERTIES | self.settings
        write_private_file(config_file, javaproperties.dumps(properties, timestamp=False).encode())

    def spawn_java(self, *arguments: str) -> subprocess.Popen[bytes]:
        command = [str(fetch_java_home() / "bin" / "java"), *JAVA_OPTIONS, *arguments]
        classpath = ":".join(map(str, fetch_maven_jars(*KAFKA)))
        # In the plain C locale Java cannot open a path that is not ASCII.
        environment = {"CLASSPATH": classpath, "LC_ALL": "C.UTF-8"}
        return spawn_process(command, self.directory, self.log_file, environment)

    def probe_readiness(self, address: str) -> str | None:
        port = int(address.split(":")[1])
        try:
            # A TCP connect is cheaper than an `AdminClient`, and fails fast on a closed port.
            socket.create_connection((HOST, port), PROBE_TIMEOUT_SECONDS).close()
            admin = AdminClient({"bootstrap.servers": address}, logger=_SILENT_LOGGER)
            cluster = admin.list_topics(timeout=PROBE_TIMEOUT_SECONDS)
        except (OSError, KafkaException) as error:
            return str(error)
        metadata = (self.data_directory / "meta.properties").read_text()
        if f"cluster.id={cluster.cluster_id}" not in metadata:
            return f"address {address} belongs to another cluster, with id {cluster.cluster_id}"
        return None if cluster.brokers else f"the broker at {address} is not registered"
