"""Advisory locks that last until the transaction ends. On Citus, the coordinator holds them."""

from sqlalchemy import Connection, text

from ...schemas.errors import OrderlaneError

_LOCK = "SELECT {}(hashtextextended('orderlane ' || :name, 0))"


def acquire_advisory_lock(connection: Connection, name: str) -> None:
    """Acquires the advisory lock `name` until the transaction ends, waiting up to 2 minutes."""
    connection.execute(text("SET LOCAL lock_timeout = '2min'"))
    connection.execute(text(_LOCK.format("pg_advisory_xact_lock")), {"name": name})


def try_advisory_lock(connection: Connection, name: str) -> bool:
    return bool(connection.scalar(text(_LOCK.format("pg_try_advisory_xact_lock")), {"name": name}))


def acquire_command_lock(connection: Connection, namespace: str, command: str) -> None:
    """Excludes other runs of `command` until the transaction ends. Raises if one is running."""
    if not try_advisory_lock(connection, f"{namespace}.{command}"):
        raise OrderlaneError(f"another {command} of namespace {namespace!r} is running")
    # A simple query closes the previous statement's snapshot, which would block VACUUM.
    check_connection(connection)


def check_connection(connection: Connection) -> None:
    """Raises if `connection` was lost, and with it the locks of its transaction."""
    connection.exec_driver_sql("SELECT")
