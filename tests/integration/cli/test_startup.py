"""`orderlane --help` imports no database, Kafka or web library."""

import subprocess
import sys

SLOW_IMPORTS = {"confluent_kafka", "faust", "jinja2", "psycopg", "sqlalchemy", "uvicorn"}


def test_help_imports_no_slow_library():
    command = [sys.executable, "-P", "-X", "importtime", "-m", "orderlane.cli", "--help"]

    result = subprocess.run(command, capture_output=True, text=True, check=True)

    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert modules.isdisjoint(SLOW_IMPORTS)
