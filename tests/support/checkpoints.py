"""Helpers for the tests of `checkpoint` and `--from`."""

import sys

from orderlane.projector.storage import tables
from tests.support import citus
from tests.support.fault_injection import (
    delete_records,
    read_decision_end_offsets,
    read_outcome_end_offsets,
)

_INDEX_DEFINITIONS = (
    "SELECT indexdef FROM pg_indexes WHERE schemaname = current_schema() ORDER BY 1"
)
_PARTITION_ROWS = """
    SELECT (to_jsonb(p) - '{lease_token,lease_owner,lease_expires,halt}'::text[])::text
    FROM partitions p ORDER BY 1
"""
_INTERRUPTED_PROGRAM = """
import os, signal
from orderlane.cli.main import main
from orderlane.projector.retention.checkpoint_load import AFTER_LOAD_STEP
from orderlane.streams.admin.retention.checkpoint import AFTER_STEP

def kill_at_step(step):
    if step == {step!r}:
        os.kill(os.getpid(), signal.SIGKILL)

with AFTER_STEP.inject(kill_at_step), AFTER_LOAD_STEP.inject(kill_at_step):
    main()
"""


def build_interrupted_command(step):
    """Returns an `orderlane` command that gets SIGKILL after `step` of an export or a load."""
    return [sys.executable, "-P", "-c", _INTERRUPTED_PROGRAM.format(step=step)]


def read_schema_contents(ns):
    """Returns the index definitions, and the text of every row without leases and halts."""
    queries = {
        name: f"SELECT t::text AS row FROM {name} t ORDER BY 1" for name in tables.metadata.tables
    }
    queries |= {"partitions": _PARTITION_ROWS, "indexes": _INDEX_DEFINITIONS}
    with ns.connect() as connection:
        return {name: connection.execute(query).fetchall() for name, query in queries.items()}


def read_planner_statistics(ns):
    """Returns the text of the namespace's rows of `pg_stats`, from every server."""
    query = f"SELECT string_agg(s::text, ' ') FROM pg_stats s WHERE schemaname = '{ns.name}'"
    if ns.settings.database != citus.DATABASE:
        return ns.execute_sql(query)[0][0] or ""
    rows = ns.execute_sql("SELECT success, result FROM run_command_on_all_nodes(%s)", query)
    assert all(row.success for row in rows), rows
    return "".join(row.result for row in rows)


def has_schema(ns):
    return bool(ns.execute_sql("SELECT 1 AS one FROM pg_namespace WHERE nspname = %s", ns.name))


def read_end_offsets(ns):
    """Returns each partition's end offset, by topic."""
    end_offsets = read_decision_end_offsets(ns), read_outcome_end_offsets(ns)
    return dict(zip(ns.cluster.topic_names, end_offsets, strict=True))


def delete_records_before(ns, offsets_by_topic):
    for topic, offsets in offsets_by_topic.items():
        for partition, offset in offsets.items():
            delete_records(ns, topic, partition, offset)
