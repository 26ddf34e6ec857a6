"""Creates, opens and checkpoints the outbox's SQLite file."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine

from ....schemas.errors import InputError, StorageError

LOCK_TIMEOUT_SECONDS = 15
MIN_SQLITE_VERSION = (3, 35)
"""The first SQLite version that supports RETURNING."""
MAX_WAL_BYTES = 3 * 1024 * 1024
"""This size is below the 1,000 pages at which a caller-supplied connection would checkpoint."""
WAL_RESET_FIX_VERSION = (3, 51, 3)

_EPHEMERAL_FILE_SYSTEMS = ("overlay", "tmpfs", "ramfs")
_URL_PREFIX = "sqlite:///"
_PRAGMAS = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;  -- On macOS, a plain fsync leaves the data in the drive's cache.
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = {MAX_WAL_BYTES};
"""


def create_sqlite_engine(url: str, create: bool) -> Engine:
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        raise InputError(
            f"the SQLite version is {sqlite3.sqlite_version}, expected 3.35 or later; "
            "upgrade SQLite, or set ORDERLANE_OUTBOX to a postgresql:// URL"
        )
    name = url.removeprefix(_URL_PREFIX)
    if not url.startswith(_URL_PREFIX) or name in ("", ":memory:") or "?" in name:
        raise InputError(
            "a SQLite outbox URL must name a file and have no options; expected "
            "sqlite:///relative/path or sqlite:////absolute/path"
        )
    path = Path(name).expanduser().resolve()
    if not (create or os.path.exists(path)):  # noqa: PTH110
        raise InputError(f"no outbox exists at {path}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)  # SQLite gives the WAL the same mode.
    except OSError as error:
        raise StorageError(f"cannot create the outbox {path}: {error.strerror}") from None
    engine_url = URL.create("sqlite", database=str(path))
    return create_engine(engine_url, creator=lambda: open_database(path), poolclass=NullPool)


def checkpoint_if_due(path: str) -> None:
    """Checkpoints the WAL if it exceeds `MAX_WAL_BYTES`, while holding the write lock.

    SQLite's automatic checkpoint does not take the write lock. Before SQLite 3.51.3, a checkpoint
    that races another process's commit can lose that commit (the "WAL-reset bug"). A failed
    checkpoint only increases disk usage, and is retried after the next commit.
    """
    with suppress(OSError, sqlite3.Error):
        if Path(f"{path}-wal").stat().st_size <= MAX_WAL_BYTES:
            return
        # FULL, RESTART and TRUNCATE take the write lock, but would also wait for every reader.
        with (
            closing(sqlite3.connect(path, timeout=0.1)) as lock_connection,
            closing(open_database(Path(path))) as checkpoint_connection,
        ):
            lock_connection.execute("BEGIN IMMEDIATE")
            checkpoint_connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def disable_unsafe_checkpoints(connection: Connection) -> None:
    """Disables automatic checkpoints on `connection` if SQLite has the WAL-reset bug.

    An automatic checkpoint could lose a commit, so `checkpoint_if_due` runs the checkpoints.
    """
    if sqlite3.sqlite_version_info < WAL_RESET_FIX_VERSION:
        connection.exec_driver_sql("PRAGMA wal_autocheckpoint = 0").close()


def close_inherited(connection: sqlite3.Connection) -> None:
    """Closes an idle `connection` inherited from the parent, without writing to its files.

    SQLite tracks locks per process and file, and a child inherits those records but not the locks.
    While `connection` is open, new connections take no lock either, so another process may delete
    the WAL that those connections write to.
    """
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
    connection.close()


def find_ephemeral_file_system(url: str) -> str | None:
    """Returns the type of the outbox's file system if it is ephemeral, and otherwise None."""
    path = Path(url.removeprefix(_URL_PREFIX)).resolve()
    with suppress(OSError):
        mounts = psutil.disk_partitions(all=True)
        types_by_mount = {Path(mount.mountpoint): mount.fstype for mount in mounts}
        for parent in path.parents:
            if file_system_type := types_by_mount.get(parent):
                return file_system_type if file_system_type in _EPHEMERAL_FILE_SYSTEMS else None
    return None


def get_error_hint(error: BaseException | None) -> str:
    """Returns a hint to append to the driver's message for SQLITE_BUSY, and otherwise ""."""
    if not _is_busy(error):
        return ""
    return f" for {LOCK_TIMEOUT_SECONDS} s; check for a suspended process or an open transaction"


def _is_busy(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def open_database(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False)
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.executescript(_PRAGMAS)
            return connection
        except sqlite3.Error as error:
            # Retry on SQLITE_BUSY, because PRAGMA journal_mode ignores the busy timeout.
            if not _is_busy(error) or time.monotonic() > deadline:
                connection.close()
                raise
            time.sleep(0.01)
