"""A checkpoint moves a namespace between one server and Citus, and detects a shard move."""

import pytest

from orderlane import streams
from orderlane.projector.retention import checkpoint_export
from orderlane.projector.storage import tables
from orderlane.projector.storage.shards import ShardMoved
from orderlane.streams.admin.retention.checkpoint import AFTER_STEP
from tests.support.checkpoints import read_schema_contents
from tests.support.citus_nodes import read_shards
from tests.support.decisions import build_decision
from tests.support.deployment import Deployment
from tests.support.fault_injection import drop_namespace_schema
from tests.support.history import LANES, run_first_phase, run_second_phase

COORDINATOR_BYTES = "SELECT sum(pg_relation_size(name)) FROM unnest(%s::regclass[]) AS name"


def move_namespace(source, target, location):
    streams.checkpoint(location, settings=source.settings)
    streams.init(from_location=location, settings=target.settings)
    target.partitions = source.partitions
    assert read_schema_contents(target) == read_schema_contents(source)
    drop_namespace_schema(source)


def test_a_namespace_moves_to_citus_and_back(empty_ns, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_export, "PAGES_PER_FILE", 1)
    ns = empty_ns
    with Deployment(ns.servers, is_local=True, name=ns.name) as local_ns:
        local_ns.init()
        run_first_phase(local_ns)

        move_namespace(local_ns, ns, tmp_path)
        assert len({shard.node for shard in read_shards(ns).values()}) == 2
        assert ns.execute_sql(COORDINATOR_BYTES, list(tables.metadata.tables)) == [(0,)]
        run_second_phase(ns)
        ns.assert_consistent()

        move_namespace(ns, local_ns, tmp_path)
        outcomes = local_ns.send_and_process(
            [build_decision("F-SUBMIT", "after-move", lane) for lane in LANES]
        )
        assert [outcome.status for outcome in outcomes] == ["applied"] * 2
        local_ns.assert_consistent()


@pytest.mark.parametrize("move_step", ["snapshot", "fact_rows.00000.parquet"])
def test_a_shard_move_fails_the_checkpoint_and_leaves_no_files(empty_ns, tmp_path, move_step):
    ns = empty_ns
    ns.init()
    run_first_phase(ns)
    shards = read_shards(ns)

    def move_shard(step):
        if step == move_step:
            ns.execute_sql(
                "SELECT citus_move_shard_placement(%s, %s, %s, %s, %s, 'block_writes')",
                *(shards[1].shard_id, *shards[1].node, *shards[0].node),
            )

    with AFTER_STEP.inject(move_shard), pytest.raises(ShardMoved, match="partition 1"):
        streams.checkpoint(tmp_path, settings=ns.settings)

    assert list(tmp_path.iterdir()) == []
    result = streams.checkpoint(tmp_path, settings=ns.settings)
    assert result.outcomes == len(ns.read_outcomes(control=True))
