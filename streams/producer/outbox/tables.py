"""Defines the outbox tables of one namespace, and the types of their rows."""

import secrets
from typing import Any

from msgspec import Struct
from sqlalchemy import Column, Connection, Identity, MetaData, Table, insert, inspect, select, text
from sqlalchemy.schema import CreateSchema
from sqlalchemy.types import BigInteger, Boolean, Double, Integer, Text

from ....schemas.errors import OrderlaneError
from ..sender import Position

DELETION_PENDING = "deletion-pending"
REJECTION_PENDING = "rejection-pending"

type RowKey = tuple[int, int, int]
"""The key is sequence, submitter and submission id, because a failover can reuse a sequence."""
type Notification = tuple[int, Position | str]
"""Pairs a submission id with its row's position, or with the reason for the row's rejection."""
FORMAT_VERSION = 2

_SEQUENCE_TYPE = BigInteger().with_variant(Integer, "sqlite")


class NewRow(Struct, array_like=True, gc=False):
    submission_id: int
    """This id increases within one submitter."""
    lane: str
    size: int
    value: bytes


class Row(Struct, array_like=True, gc=False):
    sequence: int
    submitter: int
    submission_id: int
    phase: str | None
    lane: str
    value: bytes

    @property
    def key(self) -> RowKey:
        return self.sequence, self.submitter, self.submission_id


class Tables:
    def __init__(self, namespace: str, dialect: str) -> None:
        # Use a separate schema, because the projection's schema may be dropped and restored.
        self._name = f"{namespace}.outbox"
        self._metadata = MetaData(schema=None if dialect == "sqlite" else self._name)
        # The `ticket` column holds the submission id, and `leader.trouble` the last send error.
        # Users select rows by sequence, so SQLite must not reuse a sequence.
        self.decisions = self._define_table(
            "decisions",
            Column("sequence", _SEQUENCE_TYPE, Identity(), primary_key=True),
            *_define_required_columns(BigInteger, "submitter", "ticket", "stored_at", "size"),
            Column("phase", Text),
            Column("error", Text),
            *_define_required_columns(Text, "lane", "value"),
            sqlite_autoincrement=True,
        )
        self.rejected = self._define_table(
            "rejected",
            Column("sequence", _SEQUENCE_TYPE, primary_key=True, autoincrement=False),
            *_define_required_columns(BigInteger, "stored_at"),
            *_define_required_columns(Text, "error", "lane", "value"),
        )
        # `notices` holds delivery notifications, which the leader stores for other submitters.
        self.notifications = self._define_table(
            "notices",
            *_define_required_columns(BigInteger, "submitter"),
            *_define_required_columns(Double, "expires"),
            *_define_required_columns(Boolean, "removed"),
            *_define_required_columns(Text, "content"),
        )
        self.leader = self._define_table(
            "leader",
            Column("identity", Text, primary_key=True),
            *_define_required_columns(Integer, "format"),
            *_define_required_columns(Double, "expires"),
            Column("submitter", BigInteger),
            Column("trouble", Text),
            Column("servers", Text),
            Column("cluster", Text),
        )

    def read_identity(self, connection: Connection) -> str | None:
        """Returns the outbox's unique id, or None if the outbox does not exist."""
        if not inspect(connection).has_table(self.leader.name, self.leader.schema):
            return None
        query = select(*self.leader.c["identity", "format"])
        identity, stored_format = connection.execute(query).one()
        if stored_format != FORMAT_VERSION:
            message = f"the outbox has format {stored_format}, expected {FORMAT_VERSION}"
            if stored_format > FORMAT_VERSION:
                raise OrderlaneError(f"{message}; upgrade Orderlane")
            raise OrderlaneError(f"{message}; to migrate, open the outbox once with release 0.1")
        return str(identity)

    def create(self, connection: Connection) -> str:
        """Creates the tables if missing, and returns the identity. Concurrent calls are safe."""
        if schema := self._metadata.schema:
            lock = text("SELECT pg_advisory_xact_lock(hashtextextended(:name, 0))")
            connection.execute(lock, {"name": f"orderlane {schema}"})
            # Check first, so that a role without CREATE on the database can use an existing schema.
            if not inspect(connection).has_schema(schema):
                connection.execute(CreateSchema(schema))
        else:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        if identity := self.read_identity(connection):
            return identity
        self._metadata.create_all(connection)
        self.ensure_replica_identity(connection)
        identity = secrets.token_hex(16)
        statement = insert(self.leader).values(identity=identity, format=FORMAT_VERSION, expires=0)
        connection.execute(statement)
        return identity

    def ensure_replica_identity(self, connection: Connection) -> None:
        """Lets PostgreSQL update and delete from `notices`, which has no key, in a publication.

        `FORMAT_VERSION` is unchanged, because the columns are unchanged.
        """
        if connection.dialect.name == "sqlite":
            return
        table = connection.dialect.identifier_preparer.format_table(self.notifications)
        query = text("SELECT relreplident = 'd' FROM pg_class WHERE oid = to_regclass(:name)")
        if connection.scalar(query, {"name": table}):
            # While ALTER TABLE waits for its lock, other clients' statements on `table` block.
            connection.exec_driver_sql("SET LOCAL lock_timeout = '1s'")
            connection.exec_driver_sql(f"ALTER TABLE {table} REPLICA IDENTITY FULL")

    def _define_table(self, name: str, *columns: Column[object], **options: Any) -> Table:
        name = name if self._metadata.schema else f"{self._name}.{name}"
        return Table(name, self._metadata, *columns, **options)


def _define_required_columns(column_type: type, *names: str) -> list[Column[object]]:
    return [Column(name, column_type, nullable=False) for name in names]
