"""Builds the JVM peers. Each peer has a directory, with `Peer.java` as the entry point."""

import hashlib
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from orderlane.compose.packages import fetch_java_home, fetch_maven_jars

from .peer import BUILD_DIRECTORY, BUILD_TIMEOUT_SECONDS, PEERS_DIRECTORY, Peer

_COMMON_COORDINATES = (
    "org.apache.avro:avro:1.12.2",
    "org.postgresql:postgresql:42.7.15",
    "org.slf4j:slf4j-simple:1.7.36",
)
KAFKA_COORDINATES = ("org.apache.kafka:kafka-streams:4.4.0", *_COMMON_COORDINATES)
# The connectors have no release for a later Flink. Each module is listed, because a connector
# would otherwise select an earlier version of that module.
FLINK_COORDINATES = (
    *(
        f"org.apache.flink:flink-{module}:2.2.1"
        for module in (
            *("annotations", "core", "core-api", "metrics-core", "runtime", "streaming-java"),
            *("clients", "connector-base", "connector-datagen"),
        )
    ),
    "org.apache.flink:flink-connector-kafka:5.0.0-2.2",
    "org.apache.flink:flink-connector-jdbc-core:4.1.0-2.2",
    *_COMMON_COORDINATES,
)
JVM_OPTIONS = (
    # Use the parallel collector, because G1's concurrent threads compete with the servers for CPU.
    "-XX:+UseParallelGC",
    "-Xms3g",
    "-Xmx3g",
    # A large young generation reduces the number of collections, which copy in-flight batches.
    "-Xmn2g",
    "--enable-native-access=ALL-UNNAMED",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Djava.io.tmpdir=.",  # RocksDB unpacks its native library into tmpdir.
)
# A long commit interval maximises throughput and increases latency.
THROUGHPUT_COMMIT_INTERVAL_MS = 3000


class KafkaStreams(Peer):
    """Uses exactly-once state stores and a JDBC sink."""

    def build(self) -> list[str]:
        return _build_java_command("kafka_streams", KAFKA_COORDINATES)

    def get_arguments(self, commit_interval_ms: int = THROUGHPUT_COMMIT_INTERVAL_MS) -> list[str]:
        return [str(commit_interval_ms), str(self.uses_orderlane_tables)]


class OneRowKafkaStreams(KafkaStreams):
    """Writes Orderlane's own tables, which have one fact row per decision."""

    uses_orderlane_tables = True
    schema_files = ("progress.sql",)


class Flink(Peer):
    """Uses keyed state, a transactional Kafka sink and Flink's JDBC sink, in one JVM."""

    schema_files = (*Peer.schema_files, "flink/unique_keys.sql")

    def build(self) -> list[str]:
        return _build_java_command("flink", FLINK_COORDINATES)

    def get_arguments(self) -> list[str]:
        return [str(THROUGHPUT_COMMIT_INTERVAL_MS)]


@dataclass
class JavaConsumer(Peer):
    """Uses the plain Kafka clients and JDBC batches, with PostgreSQL as the only state."""

    uses_copy: bool
    """Whether the append-only tables are written with COPY instead of INSERT."""

    def build(self) -> list[str]:
        return _build_java_command("java_consumer", KAFKA_COORDINATES)

    def get_arguments(self) -> list[str]:
        return [str(self.uses_copy)]


def _build_java_command(directory_name: str, coordinates: tuple[str, ...]) -> list[str]:
    jars = fetch_maven_jars(*coordinates)
    class_path = _join_class_path([_compile_sources(directory_name, jars), *jars])
    return [str(fetch_java_home() / "bin" / "java"), *JVM_OPTIONS, "-cp", class_path, "Peer"]


def _compile_sources(directory_name: str, jars: list[Path]) -> Path:
    """Returns the class directory for `java/` and `directory_name`, compiling if needed."""
    directories = PEERS_DIRECTORY / "java", PEERS_DIRECTORY / directory_name
    sources = sorted(source for directory in directories for source in directory.glob("*.java"))
    javac = fetch_java_home() / "bin" / "javac"
    digest = hashlib.sha256(repr((jars, javac)).encode())
    for source in sources:
        digest.update(source.read_bytes())
    classes = BUILD_DIRECTORY / f"{directory_name}-{digest.hexdigest()[:16]}"
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD_DIRECTORY / "java.lock", timeout=BUILD_TIMEOUT_SECONDS):
        if not classes.exists():
            # The rename is atomic, so an interrupted build leaves no partial class directory.
            with tempfile.TemporaryDirectory(dir=BUILD_DIRECTORY) as temporary_directory:
                output = Path(temporary_directory) / "classes"
                command = [javac, "-cp", _join_class_path(jars), "-d", output, *sources]
                subprocess.run(command, check=True, timeout=BUILD_TIMEOUT_SECONDS)
                output.rename(classes)
    return classes


def _join_class_path(entries: list[Path]) -> str:
    return os.pathsep.join(map(str, entries))
