"""Distributes a namespace's tables over the worker nodes of Citus."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice, starmap

from sqlalchemy import Connection, text

from ...schemas.errors import InputError, UnavailableError
from . import tables
from .database import Database, enter_schema, get_scope, get_shard_schema
from .ddl import execute_ddl
from .locks import acquire_advisory_lock
from .shards import UNVERSIONED_ORDERS, list_shard_partitions

MAX_DISTRIBUTED_PARTITIONS = 64
"""One transaction creates or drops every shard and view, with up to 420 locks per partition."""

_HAS_CITUS = text("SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')")
_WORKER_NODES = text("""
    SELECT nodeid FROM pg_dist_node
    WHERE isactive AND shouldhaveshards AND noderole = 'primary' AND groupid <> 0 ORDER BY nodeid
""")
# A split point is the last hash value of a shard.
_SPLIT_SHARD = text("""
    SELECT citus_split_shard_by_split_points(shardid, ARRAY(
        SELECT CAST(hashint2(CAST(id AS smallint)) AS text)
        FROM generate_series(0, :partition_count - 1) AS id
        ORDER BY hashint2(CAST(id AS smallint)) LIMIT :partition_count - 1
    ), CAST(:node_ids AS integer[]), 'block_writes')
    FROM pg_dist_shard WHERE logicalrelid = CAST(:table AS regclass)
""")
# The default colocation group could have another namespace's tables, which the split would include.
_DISTRIBUTE_TEMPLATE = text("""
    SELECT create_distributed_table(
        :table, 'kafka_partition', colocate_with => 'none', shard_count => 1
    )
""")
_DISTRIBUTE_TABLES = text("""
    SELECT create_distributed_table(name, 'kafka_partition', colocate_with => :table)
    FROM unnest(CAST(:names AS regclass[])) AS name
""")
_TRUNCATE_LOCAL_COPIES = text("""
    SELECT truncate_local_data_after_distributing_table(name)
    FROM unnest(CAST(:names AS regclass[])) AS name WHERE pg_relation_size(name) > 0
""")
_SHARD_COMMAND_ERRORS = text(
    "SELECT result FROM run_command_on_placements(:table, :command) WHERE NOT success"
)
_WORKER_COMMAND_ERRORS = text("""
    SELECT concat(nodename, ':', nodeport, ': ', result) FROM run_command_on_workers(:command)
    WHERE NOT success
""")
_GRANT_VIEWS = "GRANT SELECT ON ALL TABLES IN SCHEMA {} TO PUBLIC"
_FORMAT_COMMAND = text("SELECT format(CAST(:command AS text), CAST(:table AS text))")
_UNION_VIEWS = ("operation_facts", "party_entries")
"""A barrier keeps the planner from flattening these views' unions, which can crash Citus."""
_CREATE_VIEW = "CREATE VIEW {} WITH (security_invoker) AS {}"
_VIEW_DEFINITIONS = text("""
    SELECT name, rtrim(pg_get_viewdef(CAST(name AS regclass)), ';')
    FROM unnest(CAST(:names AS text[])) AS name
""")


def read_worker_nodes(connection: Connection) -> list[int]:
    """Returns the Citus worker nodes that accept shards. There are none on plain PostgreSQL."""
    return list(connection.scalars(_WORKER_NODES)) if connection.scalar(_HAS_CITUS) else []


def distribute_new_tables(database: Database, connection: Connection, partition_count: int) -> None:
    """Gives each partition a shard of the tables that `connection`'s transaction has created.

    The tables stay local if the database has no worker nodes.
    """
    if get_scope(connection).is_distributed:
        # `DROP SCHEMA` of an earlier namespace with this name has left its empty shard schemas.
        _drop_schemas(connection, _list_shard_schemas(connection, database.schema))
        get_scope(connection).is_distributed = False
    if not (node_ids := read_worker_nodes(connection)):
        return
    if partition_count > MAX_DISTRIBUTED_PARTITIONS:
        limit = f"1 to {MAX_DISTRIBUTED_PARTITIONS}"
        raise InputError(f"partitions must be {limit} on Citus, got {partition_count}")
    template = _create_template(database, list(islice(cycle(node_ids), partition_count)))
    colocate_tables(connection, template, range(partition_count))
    _drop_schemas(connection, [_get_template_schema(database.schema)])
    enter_schema(connection, database.schema)  # Applies the transaction's settings to the nodes.


def colocate_tables(connection: Connection, table: str, partition_ids: Iterable[int]) -> None:
    """Distributes `connection`'s tables like `table`, which is a qualified and quoted name."""
    parameters = {"table": table, "names": list(tables.metadata.tables)}
    connection.execute(_DISTRIBUTE_TABLES, parameters)
    # Citus copies existing rows to the shards, and keeps the originals, which `erase` cannot reach.
    connection.execute(_TRUNCATE_LOCAL_COPIES, parameters)
    for name in _UNION_VIEWS:
        execute_ddl(connection, f"ALTER VIEW {name} SET (security_barrier)")
    get_scope(connection).is_distributed = True
    create_shard_schemas(connection, partition_ids)


def colocate_with_namespace(connection: Connection, schema: str) -> None:
    """Distributes `connection`'s tables like those of `schema`, unless `schema` is local."""
    if partition_ids := list_shard_partitions(connection, schema):
        colocate_tables(connection, f"{_quote(connection, schema)}.partitions", partition_ids)
        enter_schema(connection, get_scope(connection).schema)


def create_shard_schemas(connection: Connection, partition_ids: Iterable[int]) -> None:
    """Creates a distributed namespace's missing schemas of views, which `enter_shard` uses."""
    scope = get_scope(connection)
    if not scope.is_distributed:
        return
    acquire_advisory_lock(connection, f"{scope.schema}.shard_schemas")  # Any worker can call this.
    missing_ids = set(partition_ids).difference(list_shard_partitions(connection, scope.schema))
    views = connection.execute(_VIEW_DEFINITIONS, {"names": list(tables.VIEW_NAMES)}).all()
    schema = _quote(connection, scope.schema)
    for partition_id in sorted(missing_ids):
        shard_schema = _quote(connection, get_shard_schema(scope.schema, partition_id))
        rows = f"FROM {schema}.{{}} WHERE kafka_partition = CAST({partition_id:d} AS smallint)"
        definitions = {name: f"SELECT * {rows.format(name)}" for name in tables.metadata.tables}
        # Citus rejects a query whose plan omits a view with a system column, so the public views
        # read the orders without `xmin`.
        versioned_definitions = {
            name: f"SELECT *, xmin {rows.format(name)}" for name in tables.VERSIONED_TABLES
        }
        definitions |= (
            versioned_definitions | {"order_rows": definitions["order_rows"]} | dict(views)
        )
        # The views check the caller's privileges on the tables, so a public grant adds no access.
        # For a SET LOCAL, Citus would send the whole string to the nodes and execute it there too.
        statements = [
            f"CREATE SCHEMA {shard_schema}",
            f"SELECT set_config('search_path', '{shard_schema}, {schema}', true)",
            *starmap(_CREATE_VIEW.format, definitions.items()),
            f"ALTER VIEW {shard_schema}.order_rows RENAME TO {UNVERSIONED_ORDERS}",
            _CREATE_VIEW.format("order_rows", versioned_definitions["order_rows"]),
            f"GRANT USAGE ON SCHEMA {shard_schema} TO PUBLIC",
            _GRANT_VIEWS.format(shard_schema),
            f"SELECT set_config('search_path', '{schema}', true)",
        ]
        execute_ddl(connection, ";".join(statements))


def grant_shard_views_on_nodes(connection: Connection) -> None:
    """Repeats the grants on the shard schemas' committed views, which Citus does not propagate."""
    if not (schemas := _list_shard_schemas(connection, get_scope(connection).schema)):
        return
    grant = _GRANT_VIEWS.format(", ".join(_quote(connection, name) for name in schemas))
    command = f"DO $$ BEGIN SET LOCAL citus.enable_ddl_propagation = off; {grant}; END $$"
    if errors := connection.scalars(_WORKER_COMMAND_ERRORS, {"command": command}).all():
        raise UnavailableError(f"PostgreSQL: cannot grant the shards' views on node {errors[0]}")


def drop_namespace_schemas(connection: Connection, schema: str) -> None:
    """Drops `schema`, its shard schemas, and the template that a failed `init` has left."""
    shard_schemas = _list_shard_schemas(connection, schema)
    _drop_schemas(connection, [*shard_schemas, _get_template_schema(schema), schema])


def execute_on_table_storage(connection: Connection, table: str, command: str) -> None:
    """Executes `command` for each relation that stores rows of `table`, on that relation's server.

    `%L` in `command` is the relation's name. On a worker node, `command` commits at once.
    """
    parameters = {"table": table, "command": command}
    if not get_scope(connection).is_distributed:
        execute_ddl(connection, connection.execute(_FORMAT_COMMAND, parameters).scalar_one())
    elif errors := connection.scalars(_SHARD_COMMAND_ERRORS, parameters).all():
        raise UnavailableError(f"PostgreSQL: a command on a shard of {table} failed: {errors[0]}")


def _create_template(database: Database, node_ids: list[int]) -> str:
    """Commits an empty table with a shard on each of `node_ids`, and returns its qualified name.

    Equal hash ranges would put several partitions on one shard and none on another. A split gives
    each partition its own range, but it can only read a committed table.
    """
    schema = _get_template_schema(database.schema)
    with _lock_template(database) as connection:
        quoted_schema = _quote(connection, schema)
        template = f"{quoted_schema}.shards"
        _drop_schemas(connection, [schema])
        execute_ddl(connection, f"CREATE SCHEMA {quoted_schema}")
        execute_ddl(connection, f"CREATE TABLE {template} (kafka_partition smallint)")
        connection.execute(_DISTRIBUTE_TEMPLATE, {"table": template})
    if len(node_ids) > 1:
        parameters = {"table": template, "partition_count": len(node_ids), "node_ids": node_ids}
        with _lock_template(database) as connection:
            connection.execute(_SPLIT_SHARD, parameters)
    return template


@contextmanager
def _lock_template(database: Database) -> Iterator[Connection]:
    """Opens a transaction, after the server has finished the last statement of a killed `init`."""
    with database.transaction() as connection:
        acquire_advisory_lock(connection, _get_template_schema(database.schema))
        yield connection


def _get_template_schema(schema: str) -> str:
    return f"{schema}.template"


def _list_shard_schemas(connection: Connection, schema: str) -> list[str]:
    partition_ids = list_shard_partitions(connection, schema)
    return [get_shard_schema(schema, partition_id) for partition_id in partition_ids]


def _drop_schemas(connection: Connection, names: Iterable[str]) -> None:
    quoted_names = ", ".join(_quote(connection, name) for name in names)
    execute_ddl(connection, f"DROP SCHEMA IF EXISTS {quoted_names} CASCADE")


def _quote(connection: Connection, name: str) -> str:
    return connection.dialect.identifier_preparer.quote_identifier(name)
