"""Classifies a PostgreSQL error as an outage, without importing the driver at run time."""

lazy import psycopg

# Each entry is a SQLSTATE or the two characters of a class.
_OUTAGE_STATES = (
    "08",  # connection_exception, which poolers also use for their own errors
    "25006",  # read_only_sql_transaction
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout
    "28",  # invalid_authorization_specification
    "40",  # transaction_rollback: a deadlock, a serialization failure, a recovery conflict
    "53",  # insufficient_resources: disk, memory, connections
    "55006",  # object_in_use
    "55P03",  # lock_not_available
    "57",  # operator_intervention: a shutdown, a cancelled statement
    "58",  # system_error: I/O
    "72",  # snapshot_too_old
)
# The server routine's name distinguishes errors that share a SQLSTATE, in any `lc_messages`.
_REJECTING_ROUTINES = (
    "exec_stmt_raise",  # RAISE in PL/pgSQL, which may name any SQLSTATE
    "PLy_output",  # plpy.error in PL/Python, which may also name any SQLSTATE
    "ExecWithCheckOptions",  # a row security policy, which reports insufficient_privilege
)
_STALE_PLAN_ROUTINE = "RevalidateCachedQuery"


def is_outage(error: psycopg.Error) -> bool:
    """Returns whether a retry can succeed. The caller classifies an `error` with no SQLSTATE."""
    if is_fatal(error):
        return True
    if error.sqlstate is None or is_explicit_rejection(error):
        return False
    return (
        error.sqlstate.startswith(_OUTAGE_STATES)
        # A table change invalidated a prepared statement. A new connection prepares it again.
        or error.diag.source_function == _STALE_PLAN_ROUTINE
        # A standby rejected BEGIN READ WRITE. PostgreSQL does not translate this message.
        or (error.sqlstate == "0A000" and "during recovery" in (error.diag.message_primary or ""))
    )


def is_fatal(error: psycopg.Error) -> bool:
    return error.diag.severity_nonlocalized in ("FATAL", "PANIC")


def is_explicit_rejection(error: psycopg.Error) -> bool:
    """Returns whether a RAISE statement or a row security policy caused `error`."""
    return error.diag.source_function in _REJECTING_ROUTINES and not is_fatal(error)
