"""Defines `Settings`, which holds the addresses and the namespace of a deployment."""

import os
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self, TypedDict

from ..schemas.errors import InputError, UnavailableError
from .runtime.local_stack import find_running_server, get_default_home
lazy from .kafka.properties import read_properties

DEFAULT_NAMESPACE = "orderlane"
DEFAULT_API_PORT = 8640
LEASE_SECONDS = 8.0
MAX_REPLICAS = 2**15 - 1

_NAMESPACE_PATTERN = re.compile("(?!pg_|information_schema$)[a-z][a-z0-9_-]{0,47}")


class SettingsArguments(TypedDict, total=False):
    kafka: str
    kafka_config: str | Path
    schema_registry: str
    outbox: str
    namespace: str
    home: str | Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the connection settings. Each unset field is read from its `ORDERLANE_*` variable.

    If no address is set, the local stack is used.
    """

    kafka: str | None = None
    kafka_config: str | Path | None = None
    database: str | None = field(default=None, repr=False)
    schema_registry: str | None = field(default=None, repr=False)
    outbox: str | None = field(default=None, repr=False)
    namespace: str = ""
    home: str | Path | None = None
    replicas: int | None = None
    """The replication factor of new topics. Default: 3, or 1 on a single broker on loopback."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", _parse_replicas(self.replicas))
        for name in (setting.name for setting in fields(self) if setting.name != "replicas"):
            value = getattr(self, name) or os.environ.get(f"ORDERLANE_{name.upper()}") or None
            if value and name in ("kafka_config", "home"):
                value = str(Path(value).expanduser().absolute())
            object.__setattr__(self, name, value)
        object.__setattr__(self, "namespace", self.namespace or DEFAULT_NAMESPACE)
        if not _NAMESPACE_PATTERN.fullmatch(self.namespace):
            raise InputError(
                f"invalid namespace {self.namespace!r}: use up to 48 characters of a-z, 0-9, _, -; "
                "begin with a letter, and avoid PostgreSQL's reserved names, such as pg_*"
            )

    @property
    def decisions_topic(self) -> str:
        return f"{self.namespace}.decisions"

    @property
    def outcomes_topic(self) -> str:
        return f"{self.namespace}.outcomes"

    @property
    def lifecycles_topic(self) -> str:
        """The topic from which producers read the lifecycles that `init --lifecycle` installed."""
        return f"{self.namespace}.lifecycles"

    def read_kafka_properties(self) -> dict[str, str]:
        """Rereads `kafka_config` on each call, so that a new connection uses a rotated password."""
        return read_properties(Path(self.kafka_config)) if self.kafka_config else {}

    def get_bootstrap_servers(self) -> str:
        return self.get_configured_kafka() or self._get_local_address("kafka", "kafka")

    def get_database_url(self) -> str:
        return self.database or self._get_local_address("postgres", "database")

    def get_outbox_url(self) -> str:
        return self.outbox or f"sqlite:///{self._get_home() / 'outbox.sqlite'}"

    def resolve_addresses(self) -> Self:
        """Returns a copy with the `kafka` and `database` addresses resolved.

        The local stack's addresses cannot be looked up while its servers are down.
        """
        return replace(self, kafka=self.get_bootstrap_servers(), database=self.get_database_url())

    def get_configured_kafka(self) -> str | None:
        return self.kafka or self.read_kafka_properties().get("bootstrap.servers")

    def _get_home(self) -> Path:
        return Path(self.home).resolve() if self.home else get_default_home()

    def _get_local_address(self, server: str, setting: str) -> str:
        # Combining a configured server with a local stack server would corrupt a deployment's data.
        if self.database or self.get_configured_kafka():
            raise InputError(
                f"the {setting} address is unset, but the other server's address is set; "
                f"set --{setting} or ORDERLANE_{setting.upper()} too"
            )
        if running_server := find_running_server(self._get_home(), server):
            return running_server.address
        raise UnavailableError(
            f"no address is set and the local stack's {server} is not running; "
            "run `orderlane up`, or set ORDERLANE_KAFKA and ORDERLANE_DATABASE"
        )


def _parse_replicas(argument: int | None) -> int | None:
    text = os.environ.get("ORDERLANE_REPLICAS", "").strip() if argument is None else str(argument)
    if not text:
        return None
    if not (re.fullmatch("[0-9]{1,5}", text) and 1 <= int(text) <= MAX_REPLICAS):
        expected_range = f"an integer from 1 to {MAX_REPLICAS}"
        raise InputError(f"--replicas (ORDERLANE_REPLICAS) is {text!r}; expected {expected_range}")
    return int(text)


def parse_hosts(servers: str) -> list[str]:
    """Returns the `host:port` entries of a comma-separated list of bootstrap servers."""
    return [server.strip().rpartition("://")[2] for server in servers.split(",") if server.strip()]
