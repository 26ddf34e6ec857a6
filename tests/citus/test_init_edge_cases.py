"""`init` distributes only a new namespace, and recovers from an interrupted distribution."""

import pytest
from confluent_kafka.admin import NewPartitions

from orderlane import streams
from orderlane.projector.storage.distribution import MAX_DISTRIBUTED_PARTITIONS
from orderlane.schemas.errors import InputError
from tests.support.citus_nodes import read_shards
from tests.support.command_line import parse_stdout_lines, run_cli_commands
from tests.support.deployment import Deployment, wait_until
from tests.support.erasure import erase_customer, send_customer_data
from tests.support.history import run_first_phase
from tests.support.postgres_faults import create_role
from tests.support.releases import load_database, load_topics

SCHEMA_SUFFIXES = """
    SELECT substr(nspname, length(name) + 1) FROM pg_namespace, CAST(%s AS text) AS name
    WHERE starts_with(nspname, name) ORDER BY 1
"""
SHARD_COUNT = "SELECT count(*) FROM pg_dist_shard WHERE logicalrelid = 'fact_rows'::regclass"


def read_schema_suffixes(ns):
    return [suffix for (suffix,) in ns.execute_sql(SCHEMA_SUFFIXES, ns.name)]


def test_too_many_partitions_are_rejected_before_anything_is_created(empty_ns):
    with pytest.raises(InputError, match=f"1 to {MAX_DISTRIBUTED_PARTITIONS} on Citus"):
        empty_ns.init(MAX_DISTRIBUTED_PARTITIONS + 1)

    assert empty_ns.cluster.get_topics() == (None, None)
    assert read_schema_suffixes(empty_ns) == []


def test_two_concurrent_inits_complete_a_killed_one(empty_ns):
    ns = empty_ns
    child = ns.start_process("init", "--partitions", "4")
    wait_until(lambda: ".template" in read_schema_suffixes(ns))
    child.kill()
    child.wait()

    results = run_cli_commands(ns, [("init", "--partitions", "2", "--json")] * 2)

    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 2
    assert sorted(parse_stdout_lines(result)[0]["created"] for result in results) == [False, True]
    assert read_schema_suffixes(ns) == ["", ".0", ".1"]
    ns.partitions = range(2)
    assert len({shard.node for shard in read_shards(ns).values()}) == 2


def test_init_does_not_split_the_single_shard_of_another_namespace(empty_ns):
    empty_ns.init(1)

    with Deployment(empty_ns.servers) as other_ns:
        other_ns.init(2)
        assert other_ns.execute_sql(SHARD_COUNT) == [(2,)]

    assert empty_ns.execute_sql(SHARD_COUNT) == [(1,)]


def test_an_owner_needs_only_the_create_privilege_on_the_database(empty_ns, tmp_path):
    ns = empty_ns
    ns.settings = create_role(ns, "")
    [(database_name,)] = ns.execute_sql("SELECT quote_ident(current_database())")
    ns.execute_sql(f"GRANT CREATE ON DATABASE {database_name} TO {ns.name}")

    ns.init()
    send_customer_data(ns, "alice")
    with ns.run_worker_thread():
        assert erase_customer(ns).is_complete

    assert ns.execute_sql(SHARD_COUNT) == [(2,)]
    assert streams.checkpoint(tmp_path, settings=ns.settings).rows > 0


def test_an_existing_namespace_is_migrated_and_stays_on_the_coordinator(empty_ns):
    ns = empty_ns
    load_topics(ns, "v0.1")
    load_database(ns, "v0.1")

    assert streams.init(settings=ns.settings).migrated

    assert (read_schema_suffixes(ns), ns.execute_sql(SHARD_COUNT)) == ([""], [(0,)])
    ns.process()
    ns.assert_consistent()


def test_init_creates_the_shard_schema_of_a_partition_that_was_added_later(ns, tmp_path):
    run_first_phase(ns)
    requests = [NewPartitions(topic, 3) for topic in ns.cluster.topic_names]
    for future in ns.cluster.admin.create_partitions(requests).values():
        future.result()
    wait_until(lambda: [topic.partitions for topic in ns.cluster.get_topics()] == [3, 3])

    streams.init(settings=ns.settings)

    assert read_schema_suffixes(ns) == ["", ".0", ".1", ".2"]
    assert streams.checkpoint(tmp_path, settings=ns.settings).rows > 0
