"""Migrates a namespace's schema to this release's version."""

from pathlib import Path

from alembic import command, op
from alembic.config import Config
from sqlalchemy import Connection, inspect
from sqlalchemy.schema import CreateSchema

from ..tables import VERSION_TABLE


def migrate(connection: Connection, schema: str, version: str = "head") -> None:
    # Check for `schema` first, because a role may own a schema but lack the CREATE privilege.
    if not inspect(connection).has_schema(schema):
        connection.execute(CreateSchema(schema))
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    config.attributes["connection"] = connection
    config.attributes.update(version_table=VERSION_TABLE, version_table_schema=schema)
    command.upgrade(config, version)


def execute_sql_file(name: str) -> None:
    """Executes the file `name` of `versions/` in the running migration."""
    statements = (Path(__file__).parent / "versions" / name).read_text(encoding="utf-8")
    op.get_bind().exec_driver_sql(statements, execution_options={"no_parameters": True})
