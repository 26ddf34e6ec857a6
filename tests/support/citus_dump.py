"""Dumps and loads a distributed namespace. The output of pg_dump would create local tables."""

from typing import NamedTuple

from orderlane.projector.storage import tables
from orderlane.projector.storage.database import Database, get_driver_connection
from orderlane.projector.storage.distribution import distribute_new_tables
from orderlane.projector.storage.migrations import migrate
from orderlane.projector.storage.shards import list_shard_partitions


class Dump(NamedTuple):
    partition_count: int
    rows_by_table: dict[str, bytes]


def dump_rows(ns):
    with Database(ns.settings.database, ns.name) as database, database.snapshot() as connection:
        cursor, rows_by_table = get_driver_connection(connection).cursor(), {}
        for name in tables.metadata.tables:
            with cursor.copy(f"COPY {name} TO STDOUT") as copy:
                rows_by_table[name] = b"".join(copy)
        return Dump(len(list_shard_partitions(connection, ns.name)), rows_by_table)


def load_rows(ns, dump):
    with Database(ns.settings.database, ns.name) as database, database.transaction() as connection:
        migrate(connection, ns.name)
        distribute_new_tables(database, connection, dump.partition_count)
        cursor = get_driver_connection(connection).cursor()
        for name, rows in dump.rows_by_table.items():
            with cursor.copy(f"COPY {name} FROM STDIN") as copy:
                copy.write(rows)
