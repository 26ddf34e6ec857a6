"""Classifies a PostgreSQL error as an outage, a rejected write or a programming error."""

import re

import psycopg

from ...schemas.errors import OrderlaneError, SqlProgrammingError, UnavailableError
from ...schemas.postgres.sqlstate import is_explicit_rejection, is_outage
from .tables import VERSION_TABLE, metadata

# Each entry is a SQLSTATE or the two characters of a class.
_INACCESSIBLE_OBJECT_STATES = (
    "3D",  # invalid_catalog_name: the database is being restored
    "3F",  # invalid_schema_name: the schema is being restored
    "42501",  # insufficient_privilege
)
_REJECTION_STATES = (
    "22",  # data_exception
    "23",  # integrity_constraint_violation
    "27",  # triggered_data_change_violation
    "54000",  # program_limit_exceeded, such as the size of an index row
)
SCHEMA_MISMATCH_STATES = (
    "21000",  # cardinality_violation, while a primary key is missing
    "42703",  # undefined_column
    "42704",  # undefined_object
    "42883",  # undefined_function
    "42P01",  # undefined_table
    "42P10",  # invalid_column_reference: ON CONFLICT while a primary key is missing
    "XX000",  # internal_error, for a relation that is dropped during the statement
)
"""These are programming errors, unless the schema is partly restored or at another version."""

_TABLE_LOOKUP_ROUTINES = ("parserOpenTable", "RangeVarGetRelidExtended")
# Citus has no SQLSTATE of its own for these errors, and does not translate its messages.
_CITUS_OUTAGE_MESSAGES = (
    "could not find any healthy placement",
    "could not find any shards",
    "could not find shardinterval",
    "could not find valid entry for shard",
    "no active placements were found",
    "there is a shard placement",
    "There is a shard placement",
    "could not connect to any active placements",
    "could not commit transaction for shard",
    "execution cannot recover from multiple connection failures",
    "failure on connection marked as essential",
    "failed to prepare transaction",
)
_NODE_ERROR_ROUTINE = "ReportResultError"
"""Forwards a node's error. The SQLSTATE is XX000 if the connection to the node failed."""
_NODE_COPY_ERROR_ROUTINE = "ReportCopyError"
"""Forwards any error of a node's COPY with the SQLSTATE XX000."""
_COPY_REJECTION_MESSAGE = re.compile(r"violates [\w -]*constraint|^index row ")
_USER_FUNCTION_CONTEXT = re.compile(r"\bPL/\w|\bSQL\b")


class RejectedWrite(OrderlaneError):
    """PostgreSQL rejected the data, so a retry cannot succeed."""


class DatabaseOutage(UnavailableError):
    """PostgreSQL did not complete a statement, and a retry can succeed."""

    def __init__(self, message: str, sqlstate: str | None) -> None:
        super().__init__(message)
        self.is_connection_failure = sqlstate is None or sqlstate.startswith("08")


def describe_error(error: BaseException) -> str:
    """Returns the first line only, because DETAIL and CONTEXT can quote a row."""
    return "PostgreSQL: " + str(error).strip().partition("\n")[0]


def translate_error(error: BaseException, statement: str | None) -> OrderlaneError:
    """Returns the error to raise for `error`. `statement` must have placeholders, not values."""
    message = describe_error(error)
    if isinstance(error, psycopg.Error):
        if "max_locks_per_transaction" in (error.diag.message_hint or ""):
            message += "; raise max_locks_per_transaction on every database server, and restart it"
        if is_explicit_rejection(error) or _is_node_copy_rejection(error):
            return RejectedWrite(message)
        if is_outage(error) or _is_projector_outage(error) or _is_citus_outage(error):
            return DatabaseOutage(message, error.sqlstate)
        if _is_rejection(error):
            return RejectedWrite(message)
        if error.sqlstate:
            message += f" (SQLSTATE {error.sqlstate})"
    if statement:
        message += f", in statement: {' '.join(statement.split())}"
    return SqlProgrammingError(message)


def _is_projector_outage(error: psycopg.Error) -> bool:
    """Returns whether the connection failed, or Orderlane's own objects are missing or denied."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    if _is_in_user_function(error):
        return False
    return error.sqlstate.startswith(_INACCESSIBLE_OBJECT_STATES) or (
        error.diag.source_function in _TABLE_LOOKUP_ROUTINES
        and _mentions_own_table(error.diag.message_primary or "")
    )


def _is_citus_outage(error: psycopg.Error) -> bool:
    """Returns whether a node failed, or a shard is not where the statement expected it."""
    routine, message = error.diag.source_function, error.diag.message_primary or ""
    if _is_in_user_function(error):
        return False
    if routine in (_NODE_ERROR_ROUTINE, _NODE_COPY_ERROR_ROUTINE):
        is_missing_shard = error.sqlstate == "42P01" and _mentions_own_table(message)
        return is_missing_shard or error.sqlstate == "XX000"
    return message.startswith(_CITUS_OUTAGE_MESSAGES)


def _is_node_copy_rejection(error: psycopg.Error) -> bool:
    return error.diag.source_function == _NODE_COPY_ERROR_ROUTINE and bool(
        _COPY_REJECTION_MESSAGE.search(error.diag.message_primary or "")
    )


def _mentions_own_table(message: str) -> bool:
    # The name of a shard is its table's name, an underscore and a number.
    names = re.findall(r"(\w+?)(?:_[0-9]+)?\b", message)
    return not {*metadata.tables, VERSION_TABLE}.isdisjoint(names)


def _is_rejection(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return isinstance(error, psycopg.DataError)
    return error.sqlstate.startswith(_REJECTION_STATES) or _is_in_user_function(error)


def _is_in_user_function(error: psycopg.Error) -> bool:
    # Orderlane's functions are inlined, so an error inside a function comes from a user's trigger.
    return bool(_USER_FUNCTION_CONTEXT.search(error.diag.context or ""))
