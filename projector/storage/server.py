"""Checks a PostgreSQL server's version, encoding and durability settings."""

from sqlalchemy import Connection, text

from ...schemas.errors import OrderlaneError
from .nodes import format_address, query_worker_nodes

MIN_POSTGRES_VERSION = 15

_RISKS = {
    "fsync": "a power failure can corrupt the database",
    "full_page_writes": "a power failure can corrupt the database, unless page writes are atomic",
    "synchronous_commit": (
        "Orderlane's transactions override this setting, but a crash can lose an application's "
        "committed transaction, including its submitted decisions"
    ),
}
# `reset_val` is the session's default, which Orderlane's per-transaction overrides do not change.
_DISABLED_SETTINGS = f"""
    SELECT coalesce(string_agg(name, ' '), '') FROM pg_settings
    WHERE name IN ({", ".join(f"'{name}'" for name in _RISKS)}) AND reset_val = 'off'
"""


def check_server(connection: Connection) -> None:
    version = int(connection.scalar(text("SHOW server_version_num"))) // 10_000
    if version < MIN_POSTGRES_VERSION:
        hint = f"use PostgreSQL {MIN_POSTGRES_VERSION} or later"
        raise OrderlaneError(f"the PostgreSQL server has version {version}; {hint}")
    encoding = connection.scalar(text("SHOW server_encoding"))
    if encoding != "UTF8":
        raise OrderlaneError(f"the database's encoding is {encoding}; create a UTF8 database")


def read_durability_warnings(connection: Connection) -> dict[str, str]:
    """Returns a warning for each durability setting that is off on any server, by setting name."""
    local_names = connection.scalar(text(_DISABLED_SETTINGS)).split()
    node_names = query_worker_nodes(connection, _DISABLED_SETTINGS)
    warnings = {}
    for name, risk in _RISKS.items():
        servers = ["PostgreSQL"] * (name in local_names) + [
            f"PostgreSQL node {format_address(address)}"
            for address, names in node_names.items()
            if name in names.split()
        ]
        if servers:
            problems = ", ".join(f"{server} has {name}=off" for server in servers)
            warnings[name] = f"{problems}: {risk}; set {name}=on"
    return warnings
