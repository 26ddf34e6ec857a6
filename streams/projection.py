"""Opens the database of a namespace from its settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from sqlalchemy import Connection

from ..projector.storage.database import Database
from ..projector.storage.shards import enter_hashed_shard
from .settings import Settings
lazy from .kafka.clients import get_lane_partition


def create_database_handle(settings: Settings) -> Database:
    return Database(settings.get_database_url(), settings.namespace)


@contextmanager
def open_snapshot(settings: Settings | None) -> Iterator[Connection]:
    """Yields a read-only snapshot on a dedicated connection."""
    with (
        create_database_handle(settings or Settings()) as database,
        database.snapshot() as connection,
    ):
        yield connection


def enter_lane_shard(connection: Connection, lane: str | None) -> AbstractContextManager[None]:
    """Enters the shard of `lane`, which is a stored name. Does nothing if `lane` is None."""
    if lane is None:
        return nullcontext()
    return enter_hashed_shard(connection, partial(get_lane_partition, lane))
