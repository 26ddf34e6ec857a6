"""Runs several prepared statements in one round trip. PostgreSQL allows no COPY in a pipeline.

This module calls libpq, because psycopg's own pipeline wakes the server for each statement, and its
cursors cost more CPU time than the rest of a small transaction.
"""

import secrets
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, Self

from msgspec import Struct
from psycopg import Error, OperationalError, errors, generators
from psycopg.abc import PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult
from sqlalchemy import TextClause
from sqlalchemy.dialects import postgresql

from .connection import MonitoredConnection, PreparedKey

type Parameters = Mapping[str, object]

_FLUSH_BYTES = 32 * 1024
"""A statement with more parameter bytes is sent at once, so the server starts to run it."""
_FETCH_ROWS = 1000
_SUCCESS_STATUSES = (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK)
_DIALECT = postgresql.dialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


class Expectation(Struct, frozen=True):
    """A statement fails with `error` unless it affects `row_count` rows, or if it has `sqlstate`.

    The later statements are skipped only in the second case.
    """

    row_count: int
    error: Exception
    sqlstate: str | None = None


class Request(Struct):
    """A queued statement, whose result can be read after the pipeline has ended."""

    connection: MonitoredConnection
    query: bytes
    expectation: Expectation | None = None
    prepared_key: PreparedKey | None = None
    """Set if the request only prepares `query`."""
    result: PGresult | None = None

    @property
    def row_count(self) -> int:
        return (self.result and self.result.command_tuples) or 0

    def iterate_rows(self) -> Iterator[Any]:
        """Converts the rows in chunks, which bounds the memory of their tuples."""
        loader, row_count = Transformer(self.connection), self.row_count
        loader.set_pgresult(self.result)
        return chain.from_iterable(
            loader.load_rows(start, min(start + _FETCH_ROWS, row_count), tuple)
            for start in range(0, row_count, _FETCH_ROWS)
        )


class Pipeline:
    """On exit, waits for the results and raises the error of the first failed statement.

    Run no other statement on `connection` in the block. A transaction starts as in psycopg.
    """

    def __init__(self, connection: MonitoredConnection) -> None:
        self._connection, self._pgconn = connection, connection.pgconn
        self._requests: list[Request] = []

    def __enter__(self) -> Self:
        connection = self._connection
        is_idle = self._pgconn.transaction_status == TransactionStatus.IDLE
        if connection.closed:
            raise OperationalError("the connection is closed")
        self._pgconn.enter_pipeline_mode()
        if is_idle and not connection.autocommit:
            self._requests.append(request := Request(connection, _build_begin_query(connection)))
            self._pgconn.send_query_params(request.query, None)
        return self

    def __exit__(self, _: object, block_error: BaseException | None, *__: object) -> None:
        try:
            if block_error is None or isinstance(block_error, Exception):
                self._pgconn.pipeline_sync()
                self._connection.wait(self._receive_results())
                self._pgconn.exit_pipeline_mode()
        except Error as connection_error:
            # A server that closes the connection first sends the cause, as a statement's error.
            block_error = block_error or self._find_first_error() or connection_error
            raise block_error from None
        finally:
            self._connection.has_queued_statements = False
            if self._connection.closed or self._pgconn.pipeline_status:
                self._connection.close()
        for request in self._requests:
            if request.prepared_key and not _has_succeeded(request):
                del self._connection.prepared_names[request.prepared_key]
        if block_error is None and (error := self._find_first_error()):
            if isinstance(error, errors.FeatureNotSupported):
                # A migration may have changed the result type of a prepared statement.
                self._connection.prepared_names.clear()
            raise error

    def execute(
        self, statement: TextClause, values: Parameters, expectation: Expectation | None = None
    ) -> Request:
        """Queues `statement`. Its plan is cached, so the plan must suit any table size."""
        connection, pgconn = self._connection, self._pgconn
        query, names = _compile_statement(statement)
        dumper = connection.parameter_dumper
        try:
            parameters = [values[name] for name in names]
        except KeyError as error:
            raise errors.ProgrammingError(
                f"parameter {error} is missing: {query.decode()}"
            ) from None
        data = dumper.dump_sequence(parameters, [PyFormat.AUTO] * len(names))
        key, formats = (query, dumper.types), dumper.formats
        if connection.backend_pid is None:  # A pooler would lose a prepared statement.
            pgconn.send_query_params(query, data, dumper.types, formats, Format.BINARY)
        else:
            if (name := connection.prepared_names.get(key)) is None:
                name = connection.prepared_names[key] = secrets.token_hex(8).encode()
                pgconn.send_prepare(name, query, dumper.types)
                self._requests.append(Request(connection, query, prepared_key=key))
            pgconn.send_query_prepared(name, data, formats, Format.BINARY)
        connection.has_queued_statements = any(not item.prepared_key for item in self._requests)
        self._requests.append(request := Request(connection, query, expectation))
        if sum(len(value or b"") for value in data) > _FLUSH_BYTES:
            connection.wait(generators.send(pgconn))
        return request

    def _receive_results(self) -> PQGen[None]:
        yield from generators.send(self._pgconn)
        for request in self._requests:
            request.result = next(iter((yield from generators.fetch_many(self._pgconn))), None)
        # Outside a transaction block, the statements commit at the synchronization point. An error
        # of that commit precedes the point's own result.
        for result in (yield from generators.fetch_many(self._pgconn)):
            if result.status != ExecStatus.PIPELINE_SYNC:
                query = self._requests[-1].query if self._requests else b""
                self._requests.append(Request(self._connection, query, result=result))
                yield from generators.fetch_many(self._pgconn)
                break

    def _find_first_error(self) -> Exception | None:
        for request in self._requests:
            expectation = request.expectation
            if request.result is None:
                break
            if not _has_succeeded(request):
                error = errors.error_from_result(request.result)
                if error.sqlstate is None:  # The error is from libpq, which lost the connection.
                    return OperationalError(str(error))
                if expectation and error.sqlstate == expectation.sqlstate:
                    return expectation.error
                error.add_note(request.query.decode())
                return error
            if expectation and request.row_count != expectation.row_count:
                return expectation.error
        return None


def _has_succeeded(request: Request) -> bool:
    return request.result is not None and request.result.status in _SUCCESS_STATUSES


def _build_begin_query(connection: MonitoredConnection) -> bytes:
    level = connection.isolation_level
    isolation = f" ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else ""
    access = {None: "", True: " READ ONLY", False: " READ WRITE"}[connection.read_only]
    return f"BEGIN{isolation}{access}".encode()


@lru_cache(maxsize=256)
def _compile_statement(statement: TextClause) -> tuple[bytes, list[str]]:
    """Returns the SQL with the placeholders $1, $2 and so on, and their parameter names."""
    compiled = statement.compile(dialect=_DIALECT)
    return compiled.string.encode(), compiled.positiontup or []
