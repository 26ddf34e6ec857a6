"""Connections and transactions on a namespace's PostgreSQL schema."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, cast

import msgspec
import psycopg
from psycopg import Cursor, sql
from psycopg.types.json import set_json_dumps
from psycopg.types.string import BytesBinaryDumper
from sqlalchemy import URL, Connection, TextClause, event, exc, text

from ...schemas.errors import OrderlaneError, SqlProgrammingError, UnavailableError
from ...schemas.postgres.connection import (
    CLEANUP_TIMEOUT_SECONDS,
    MonitoredConnection,
    create_postgres_engine,
)
from ...schemas.postgres.pipeline import Parameters, Pipeline
from ...schemas.postgres.url import parse_postgres_url
from .sqlstate import SCHEMA_MISMATCH_STATES, describe_error, translate_error
from .tables import SCHEMA_VERSION, VERSION_TABLE, metadata
from .transaction_settings import (
    CONFIGURE_TRANSACTION,
    build_node_settings,
    build_setting_parameters,
)

# The lock timeout ends the query if the monitored transaction itself has locked the table.
_QUERY_SHARD = sql.SQL("SET LOCAL lock_timeout = '200ms'; SELECT count(*) FROM {}.partitions")
_COUNT_PRIMARY_KEYS = text("""
    SELECT count(*) FROM unnest(CAST(:names AS text[])) AS name
    JOIN pg_constraint ON conrelid = to_regclass(name) AND contype = 'p'
""")

_BASELINE_VERSION = "0004"
"""The schema version of release 0.1, which is the oldest that can be migrated."""


class Scope(msgspec.Struct):
    """The rows that the unqualified table names of a transaction refer to."""

    schema: str
    is_distributed: bool
    partition_id: int | None
    """The partition whose shard has been entered. Always None unless `is_distributed`."""


class Database:
    def __init__(self, url: str | URL, schema: str) -> None:
        self.schema = schema
        if isinstance(url, str):
            url = parse_postgres_url(url, "the database address must")
        self._engine = create_postgres_engine(url, isolation_level="READ COMMITTED")
        self._coordinator: Database | None = None
        self._response_timeout: float | None = None
        event.listen(self._engine, "connect", _configure_driver)

    def create_node_handle(self, host: str, port: int, response_timeout: float) -> Database:
        """Returns a handle for a Citus worker node, with the same credentials and options."""
        url = self._engine.url.difference_update_query(["host", "hostaddr", "port"])
        node = Database(url.set(host=host, port=port), self.schema)
        node._coordinator, node._response_timeout = self, response_timeout
        return node

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def disconnect(self) -> None:
        """Closes the pooled connections. The next transaction reconnects."""
        self._engine.dispose()

    @contextmanager
    def transaction(
        self,
        *,
        by_key: bool = False,
        timeout_seconds: float = 0,
        partition_id: int | None = None,
        **options: Any,
    ) -> Iterator[Connection]:
        """Opens a transaction that commits on exit.

        After `UnavailableError`, the transaction may have committed. Set `by_key` if every row is
        found through an index. A nonzero `timeout_seconds` limits each statement on the server.
        With `partition_id`, the transaction starts in that partition's shard.
        A constraint or trigger violation raises `RejectedWrite`, and an invalid statement raises
        `SqlProgrammingError`.
        """
        try:
            with self._begin_transaction(
                by_key, options, timeout_seconds, partition_id
            ) as connection:
                yield connection
        except exc.TimeoutError:
            raise UnavailableError("PostgreSQL: the connection pool is exhausted") from None
        except exc.StatementError as error:
            raise self._handle_error(error.orig or error, error.statement) from None
        except psycopg.Error as error:
            raise self._handle_error(error, " ".join(getattr(error, "__notes__", ()))) from None

    @contextmanager
    def snapshot(
        self,
        *,
        read_only: bool = True,
        by_key: bool = False,
        timeout_seconds: float = 0,
        partition_id: int | None = None,
    ) -> Iterator[Connection]:
        """Opens a REPEATABLE READ transaction. Raises unless the schema is at `SCHEMA_VERSION`."""
        with self.transaction(
            by_key=by_key,
            timeout_seconds=timeout_seconds,
            partition_id=partition_id,
            isolation_level="REPEATABLE READ",
            postgresql_readonly=read_only,
        ) as connection:
            if (version := read_schema_version(connection)) is None:
                hint = "check the spelling, or run `orderlane init` or `init --from LOCATION`"
                raise OrderlaneError(f"the database has no namespace {self.schema!r}; {hint}")
            require_current_version(version)
            yield connection

    @contextmanager
    def _begin_transaction(
        self,
        by_key: bool,
        options: Mapping[str, Any],
        timeout_seconds: float = 0,
        partition_id: int | None = None,
    ) -> Iterator[Connection]:
        with self._engine.connect() as connection, connection.execution_options(**options).begin():
            driver = get_driver_connection(connection)
            driver.response_timeout, driver.dependency_query = self._response_timeout, None
            driver.idle_task = None
            try:
                enter_schema(connection, self.schema, by_key, timeout_seconds, partition_id)
                yield connection
            except BaseException:
                _roll_back_or_disconnect(connection)
                raise

    def _handle_error(self, cause: BaseException, statement: str | None) -> OrderlaneError:
        error = translate_error(cause, statement)
        sqlstate = getattr(cause, "sqlstate", None)
        if isinstance(error, UnavailableError):
            # The idle connections may also be broken, or connected to a server that is now a
            # standby.
            self.disconnect()
        elif isinstance(error, SqlProgrammingError) and sqlstate in SCHEMA_MISMATCH_STATES:
            # Only the coordinator stores the schema version.
            return (self._coordinator or self)._diagnose_schema(cause) or error
        return error

    def _diagnose_schema(self, cause: BaseException) -> OrderlaneError | None:
        """Returns an error if a restore or a migration explains `cause`."""
        try:
            with self._begin_transaction(False, {}) as connection:
                check_schema_loaded(connection)
                version = read_schema_version(connection)
        except UnavailableError as error:
            return UnavailableError(f"{describe_error(cause)}; {error}")
        except OrderlaneError as error:
            return error
        except (exc.SQLAlchemyError, psycopg.Error) as error:
            failure = translate_error(getattr(error, "orig", error), None)
            return failure if isinstance(failure, UnavailableError) else None
        if version == SCHEMA_VERSION:
            return None
        problem = f"the schema is at version {version}, expected {SCHEMA_VERSION}"
        hint = "migrate it with `orderlane init`"
        return UnavailableError(f"{describe_error(cause)}; {problem}: {hint}")


class _AnnotatingCursor(Cursor[Any]):
    """Adds the statement to an error of COPY, which bypasses SQLAlchemy."""

    @contextmanager
    def copy(self, statement: Any, *arguments: Any, **options: Any) -> Iterator[psycopg.Copy]:
        try:
            with super().copy(statement, *arguments, **options) as copy:
                yield copy
        except psycopg.Error as error:
            error.add_note(statement.decode() if isinstance(statement, bytes) else str(statement))
            raise
        except ValueError:
            # psycopg fails to unpack COPY's result if both the server and a pooler send an error.
            if not self.connection.closed:
                raise
            raise psycopg.OperationalError("the connection was closed during COPY") from None


def get_driver_connection(connection: Connection) -> MonitoredConnection:
    return cast(MonitoredConnection, connection.connection.driver_connection)


def run_prepared(connection: Connection, query: TextClause, values: Parameters) -> Iterator[Any]:
    """Returns the rows of a frequent `query`, whose cached plan must suit any table size."""
    with Pipeline(get_driver_connection(connection)) as pipeline:
        request = pipeline.execute(query, values)
    return request.iterate_rows()


def enter_schema(
    connection: Connection,
    schema: str,
    by_key: bool = False,
    timeout_seconds: float = 0,
    partition_id: int | None = None,
) -> None:
    settings = build_setting_parameters(by_key, timeout_seconds)
    parameters = {
        "schema": schema,
        "first_shard_schema": get_shard_schema(schema, 0),
        "shard_schema": None if partition_id is None else get_shard_schema(schema, partition_id),
        **settings,
    }
    [(is_distributed, level, *_)] = run_prepared(connection, CONFIGURE_TRANSACTION, parameters)
    connection.info[Scope] = Scope(schema, is_distributed, partition_id if is_distributed else None)
    if is_distributed:
        driver = get_driver_connection(connection)
        driver.execute(build_node_settings(settings, level, driver.info.server_version))
        if partition_id is not None:
            monitor_shard(connection, partition_id)


def monitor_shard(
    connection: Connection, partition_id: int | None, response_timeout: float | None = None
) -> None:
    """Extends the transaction's response timeout to a shard's node, or to all nodes for None.

    Citus waits for a frozen node without a timeout, and its own backend appears to be working.
    """
    query = _QUERY_SHARD.format(sql.Identifier(get_scope(connection).schema)).as_string()
    if partition_id is not None:
        query += f" WHERE kafka_partition = {partition_id:d}"
    driver = get_driver_connection(connection)
    driver.dependency_query = query.encode()
    driver.response_timeout = response_timeout or driver.response_timeout


def get_scope(connection: Connection) -> Scope:
    return cast(Scope, connection.info[Scope])


def get_shard_schema(schema: str, partition_id: int) -> str:
    return f"{schema}.{partition_id}"


def limit_query_resources(connection: Connection, seconds: int | None = None) -> None:
    """Disables parallel query for this transaction, and sets a statement timeout of `seconds`."""
    connection.execute(text("SET LOCAL max_parallel_workers_per_gather = 0"))
    if seconds:
        connection.execute(text(f"SET LOCAL statement_timeout = '{seconds:d}s'"))


def read_schema_version(connection: Connection) -> str | None:
    """Returns the schema version, or None before `init`. Raises for an unsupported version."""
    if not connection.scalar(text("SELECT to_regclass(:name)"), {"name": VERSION_TABLE}):
        return None
    version: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if not version or _BASELINE_VERSION <= version <= SCHEMA_VERSION:
        return version
    if version > SCHEMA_VERSION:
        hint = f"supports {SCHEMA_VERSION}; upgrade Orderlane"
    else:
        hint = f"migrates from {_BASELINE_VERSION}; run `orderlane init` with release 0.1 first"
    raise OrderlaneError(f"the schema is at version {version} and this release {hint}")


def require_current_version(version: str | None) -> None:
    if version != SCHEMA_VERSION:
        message = f"the schema is at version {version}; migrate it with `orderlane init`"
        raise OrderlaneError(message)


def check_schema_loaded(connection: Connection) -> None:
    """Raises while a dump is partly restored. A restore adds primary keys after all the rows."""
    table_names = [table.name for table in metadata.tables.values() if table.primary_key]
    if connection.scalar(_COUNT_PRIMARY_KEYS, {"names": table_names}) < len(table_names):
        message = "the namespace's schema is being loaded, or lacks a table or a primary key"
        raise UnavailableError(message)
    read_schema_version(connection)


def _configure_driver(driver: MonitoredConnection, _: object) -> None:
    # By default, COPY selects psycopg's only bytea dumper that is not compiled.
    driver.adapters.register_dumper(bytes, BytesBinaryDumper)
    set_json_dumps(msgspec.json.encode, driver)
    driver.cursor_factory = _AnnotatingCursor


def _roll_back_or_disconnect(connection: Connection) -> None:
    """Rolls back through the driver, with a timeout, and invalidates the connection on failure.

    With SQLAlchemy's rollback, a failure would replace the original error, and a hang would delay
    that error.
    """
    if connection.invalidated:
        return
    driver = get_driver_connection(connection)
    driver.idle_task = None
    try:
        with driver.limit_response_time(CLEANUP_TIMEOUT_SECONDS):
            driver.rollback()
    except psycopg.Error:
        connection.invalidate()
