"""Runs Kafka and PostgreSQL servers on the loopback interface, without Docker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..streams.runtime.local_stack import get_default_home
from .kafka import Kafka
from .postgres import Postgres
from .threads import run_jobs_concurrently


@dataclass(frozen=True)
class Addresses:
    kafka: str
    """The bootstrap servers."""
    database: str = field(repr=False)
    """A `postgresql://` URL that includes the password."""


class LocalStack:
    """Kafka and PostgreSQL in one home directory. The servers outlive their parent process.

    `kafka_properties` and `postgres_settings` override defaults at startup, and are not persisted.
    """

    def __init__(
        self,
        home: Path | None = None,
        *,
        kafka_properties: Mapping[str, str] = frozendict(),
        postgres_settings: Mapping[str, str] = frozendict(),
    ) -> None:
        self.home = get_default_home() if home is None else home.expanduser().resolve()
        self.kafka = Kafka(self.home, kafka_properties)
        self.postgres = Postgres(self.home, postgres_settings)

    @property
    def running(self) -> bool:
        return self.kafka.pid is not None and self.postgres.pid is not None

    def up(self) -> Addresses:
        """Starts each server that is not running, and blocks until both respond.

        The first call downloads the packages. If one server fails to start, the other server
        keeps running.
        """
        return Addresses(*run_jobs_concurrently(self.kafka.start, self.postgres.start))

    def down(self) -> None:
        """Stops both servers and keeps their data."""
        run_jobs_concurrently(self.kafka.stop, self.postgres.stop)
