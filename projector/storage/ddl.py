"""Executes DDL that is built at run time."""

from sqlalchemy import Connection


def execute_ddl(connection: Connection, statement: str) -> None:
    """Executes `statement` verbatim: `:` and `%` are not parsed as parameter markers."""
    connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
