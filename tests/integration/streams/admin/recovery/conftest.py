"""Provides a populated namespace, shared by the tests that only delete or corrupt its rows."""

from types import SimpleNamespace

import pytest

from tests.support.decisions import build_decision
from tests.support.deployment import Deployment
from tests.support.fault_injection import (
    commit_without_publishing,
    drop_namespace_schema,
    dump_namespace_schema,
    load_sql_dump,
    publish_outcome_values,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import LANES, run_first_phase, run_second_phase


@pytest.fixture(scope="session")
def history(servers):
    """Builds a history with duplicate outcomes from both before and after the older dumps."""
    with Deployment(servers) as ns:
        ns.init()
        run_first_phase(ns)
        for partition in ns.partitions:
            publish_outcome_values(ns, partition, ns.read_outcome_values(partition)[-20:])
        dumps = {"older": dump_namespace_schema(ns)}
        ns.send([build_decision("F-SUBMIT", "unpublished", lane) for lane in LANES])
        commit_without_publishing(ns)
        dumps["older, with an outbox"] = dump_namespace_schema(ns)
        run_second_phase(ns)
        publish_outcome_values(ns, 0, ns.read_outcome_values(0)[-9:-3])
        dumps["latest"] = dump_namespace_schema(ns)
        yield SimpleNamespace(
            ns=ns, dumps=dumps, state=(read_projected_rows(ns), read_outcome_end_offsets(ns))
        )


@pytest.fixture
def populated_ns(history):
    """Yields the shared namespace. A test may modify its schema but not its topics."""
    yield history.ns
    drop_namespace_schema(history.ns)
    load_sql_dump(history.ns, history.dumps["latest"])
