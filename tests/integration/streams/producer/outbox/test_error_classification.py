"""The outbox and the projector classify PostgreSQL errors with the same function."""

import subprocess
import sys

import psycopg
import pytest
from sqlalchemy import exc

from orderlane.projector.storage import sqlstate
from orderlane.schemas.errors import StorageError, UnavailableError
from orderlane.streams.producer.outbox import connection as outbox_connection

pytestmark = pytest.mark.single_server


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TEMP TABLE t (a int); PREPARE p AS TABLE t; ALTER TABLE t ADD b int; EXECUTE p",
        "CREATE TEMP TABLE t (a int); DECLARE c CURSOR FOR TABLE t; DROP TABLE t",
    ],
    ids=["stale_plan", "object_in_use"],
)
def test_the_outbox_and_the_projector_classify_an_outage_identically(shared_ns, statement):
    with (
        pytest.raises(psycopg.Error) as exc_info,
        psycopg.connect(shared_ns.settings.database) as connection,
    ):
        connection.execute(statement)

    assert isinstance(sqlstate.translate_error(exc_info.value, None), UnavailableError)
    assert (
        type(outbox_connection.translate_error(exc.DBAPIError(statement, (), exc_info.value)))
        is StorageError
    )


def test_the_classification_does_not_import_psycopg():
    program = f"import sys; sys.modules['psycopg'] = None; import {outbox_connection.__name__}"

    subprocess.run([sys.executable, "-P", "-c", program], check=True)
