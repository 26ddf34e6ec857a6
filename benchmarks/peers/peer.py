"""The interface that every peer implements."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import psycopg
from psycopg import sql

from orderlane.streams import Settings

from ..workload import Workload

PEERS_DIRECTORY = Path(__file__).resolve().parent
BUILD_DIRECTORY = PEERS_DIRECTORY.parents[1] / "build" / "peers"
BUILD_TIMEOUT_SECONDS = 900

# Every query is a key lookup, but a plan cached for an empty table would use a sequential scan.
POSTGRES_OPTIONS = "-c synchronous_commit=on -c enable_seqscan=off -c jit=off"


class Peer(ABC):
    max_orders: int | None = None
    """The order limit, which bounds the run time of a slow peer."""
    uses_orderlane_tables = False
    """Whether the peer writes the tables that `orderlane init` creates."""
    schema_files: tuple[str, ...] = ("tables.sql", "progress.sql")
    """The idempotent SQL scripts that run before each start."""

    @abstractmethod
    def build(self) -> list[str]:
        """Returns the peer's command line. The first call fetches dependencies and compiles."""

    def get_arguments(self) -> list[str]:
        """Returns the arguments after the broker, namespace, state and schema directories."""
        return []

    def scale_workload(self, workload: Workload) -> Workload:
        """Returns `workload`, scaled down proportionally to at most `max_orders` orders."""
        if self.max_orders is None or workload.orders <= self.max_orders:
            return workload
        scale = self.max_orders / workload.orders
        fields = "orders", "open_orders", "merchants", "couriers"
        return replace(
            workload, **{field: max(round(vars(workload)[field] * scale), 1) for field in fields}
        )

    def start(
        self, settings: Settings, state_directory: Path, **options: int
    ) -> subprocess.Popen[bytes]:
        """Starts or resumes the peer, which logs to `state_directory/peer.log`.

        Both topics must exist, with 2 partitions each. The caller terminates the process.
        """
        create_tables(settings, self.schema_files)
        state_directory.mkdir(parents=True, exist_ok=True)
        common_arguments = (
            settings.kafka,
            settings.namespace,
            state_directory,
            files("orderlane.schemas") / "avro",
        )
        with (state_directory / "peer.log").open("ab") as log:
            return subprocess.Popen(
                [*self.build(), *map(str, common_arguments), *self.get_arguments(**options)],
                cwd=state_directory,
                env=os.environ | _build_connection_environment(settings.database),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def count_stored(self, connection: psycopg.Connection, settings: Settings) -> int:
        """Returns the number of decisions committed to PostgreSQL. Requires a prior `start`."""
        progress = sql.Identifier(settings.namespace, "progress")
        query = sql.SQL("SELECT sum(decisions)::bigint FROM {}").format(progress)
        return connection.execute(query).fetchall()[0][0]


def create_tables(settings: Settings, schema_files: Sequence[str] = Peer.schema_files) -> None:
    schema = sql.Identifier(settings.namespace)
    with psycopg.connect(settings.database, options="-c statement_timeout=60s") as connection:
        connection.execute(sql.SQL("CREATE SCHEMA IF NOT EXISTS {}").format(schema))
        connection.execute(sql.SQL("SET LOCAL search_path TO {}").format(schema))
        for name in schema_files:
            connection.execute((PEERS_DIRECTORY / name).read_bytes())


def _build_connection_environment(database: str) -> dict[str, str]:
    """Returns the connection parameters as environment variables, since argv is world-readable."""
    parameters = {"port": 5432, "password": ""} | psycopg.conninfo.conninfo_to_dict(database)
    parameters["options"] = POSTGRES_OPTIONS
    return {f"PEER_{name.upper()}": str(value) for name, value in parameters.items()}
