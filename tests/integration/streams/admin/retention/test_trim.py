"""What `trim` deletes, what it refuses, and what limits it."""

import shutil
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from confluent_kafka.admin import NewPartitions
from msgspec.structs import replace

from orderlane import streams
from orderlane.projector.retention.location import Location
from orderlane.projector.retention.manifest import Checkpoint
from orderlane.schemas.errors import InputError, NotKnownYet, OrderlaneError
from orderlane.streams.admin.retention.trim_configuration import BEFORE_APPEND
from orderlane.streams.admin.services import retire_service
from orderlane.streams.consumer.positions import GroupPosition, PositionBackup
from orderlane.streams.consumer.start_offsets import read_previous_records
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.groups import count_group_members
from tests.support import fault_injection as faults
from tests.support.archives import run_archive
from tests.support.command_line import assert_command_fails, parse_stdout_lines
from tests.support.decisions import build_decision
from tests.support.deployment import Deployment, wait_until
from tests.support.s3 import SECRET_KEY, run_s3_server
from tests.support.subscribers import (
    LANES,
    alter_group_offsets,
    build_submit_decisions,
    consume_all_outcomes,
    delete_subscriber_group,
)
from tests.support.trimming import (
    read_end_offsets,
    read_start_offsets,
    read_trim_plan,
    run_trim,
    take_checkpoints,
)

UNTRIMMED = [{0: 0, 1: 0}] * 2


def build_offsets(offset):
    return [{0: offset, 1: offset}] * 2


def get_first_limits(plan):
    """Returns the cut and its cause, for both decisions partitions and both outcomes partitions."""
    return [(cut.cut_offset, cut.limits[0].kind if cut.limits else "keep") for cut in plan.cuts]


def test_trim_stops_at_the_older_checkpoint_and_both_checkpoints_restore(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(2))
    for location in tmp_path, tmp_path / "missing":
        with pytest.raises(OrderlaneError, match=f"{location} does not exist or is empty"):
            run_trim(ns, location)
    take_checkpoints(ns, tmp_path, 1)
    with pytest.raises(OrderlaneError, match=r"needs 2 valid checkpoints .* has 1"):
        run_trim(ns, tmp_path)
    ns.send_and_process(build_submit_decisions(2, "second"))
    older, newer = take_checkpoints(ns, tmp_path, 1)
    for location in tmp_path, older:
        with pytest.raises(InputError, match="is a checkpoint location"):
            run_archive(ns, location)
    with pytest.raises(OrderlaneError, match=r"no processor owns partitions \[0, 1\]"):
        streams.trim(tmp_path, keep=timedelta(0), confirm=bool, timeout=0.01, settings=ns.settings)
    assert run_trim(ns, tmp_path, timedelta(days=30)).deleted == []
    assert get_first_limits(read_trim_plan(ns, tmp_path)) == [(3, "checkpoint")] * 4
    assert (read_start_offsets(ns), read_end_offsets(ns)) == (UNTRIMMED, build_offsets(5))

    with ns.run_worker_thread():
        result = run_trim(ns, tmp_path)
        outcomes = ns.send(build_submit_decisions(1, "third"), wait=True).outcomes
    ns.process()

    assert (result.offset_count, result.plan.checkpoints) == (12, [str(newer), str(older)])
    assert (read_start_offsets(ns), read_end_offsets(ns)) == (build_offsets(3), build_offsets(7))
    assert [outcome.status for outcome in outcomes] == ["applied"] * 2
    expected_rows = faults.read_projected_rows(ns)
    for checkpoint in older, newer:
        faults.drop_namespace_schema(ns)
        with pytest.raises(OrderlaneError, match="init --from"):
            streams.init(settings=ns.settings)
        streams.init(from_location=checkpoint, settings=ns.settings)
        ns.process()
        assert faults.read_projected_rows(ns) == expected_rows


@pytest.mark.slow
def test_only_valid_checkpoints_of_this_log_count(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(1))
    with Deployment(ns.servers) as other_ns:
        other_ns.init()
        foreign, _ = take_checkpoints(other_ns, tmp_path)
    with pytest.raises(OrderlaneError, match=f"it has checkpoints of '{other_ns.name}'"):
        run_trim(ns, tmp_path)
    [first] = take_checkpoints(ns, tmp_path, 1)
    with pytest.raises(InputError, match="is one checkpoint"):
        run_trim(ns, first)
    with pytest.raises(InputError, match="zero or more"):
        run_trim(ns, tmp_path, timedelta(days=-1))
    ns.send_and_process(build_submit_decisions(1, "second"))
    _, damaged, partial, incomplete = take_checkpoints(ns, tmp_path, 3)
    damaged_file = max(damaged.glob("fact_rows*"))
    damaged_file.write_bytes(damaged_file.read_bytes()[::-1])
    (missing_file := max(partial.glob("order_rows*"))).unlink()
    (incomplete / "manifest.json").unlink()
    foreign.rename(tmp_path / foreign.name.replace(other_ns.name, ns.name))

    with pytest.raises(OrderlaneError, match="has 1; take one") as error:
        run_trim(ns, tmp_path)

    for expected_text in (
        f"{damaged_file} is damaged",
        f"{missing_file}: it is missing",
        f"{incomplete} is incomplete",
        f"belongs to namespace '{other_ns.name}'",
    ):
        assert expected_text in str(error.value)
    assert (read_start_offsets(ns), read_end_offsets(ns)) == (UNTRIMMED, build_offsets(3))
    backup = shutil.copytree(first, tmp_path / "backup" / first.name)
    newest = take_checkpoints(ns, tmp_path, 1)[-1]
    assert read_trim_plan(ns, tmp_path).checkpoints == [str(newest), str(first)]
    newest = take_checkpoints(ns, tmp_path, 1)[-1]
    with ns.run_worker_thread():
        run_trim(ns, tmp_path)
    shutil.copytree(newest, backup.parent / newest.name)
    with pytest.raises(OrderlaneError, match=f"{backup} is older than the trimmed topics"):
        run_trim(ns, backup.parent)

    faults.recreate_topic(ns, ns.settings.outcomes_topic)
    with pytest.raises(OrderlaneError, match=r"partition 0 is halted.*deleted and recreated"):
        run_trim(ns, tmp_path)
    streams.adopt(confirm=bool, settings=ns.settings)
    with pytest.raises(OrderlaneError, match="predates the latest `skip` or `adopt`"):
        run_trim(ns, tmp_path)
    with ns.run_worker_thread():
        ns.send(build_submit_decisions(2, "adopted"), wait=True)
    ns.process()
    take_checkpoints(ns, tmp_path)
    with ns.run_worker_thread():
        run_trim(ns, tmp_path)
    assert read_start_offsets(ns) == [{0: 6, 1: 6}, {0: 2, 1: 2}]


@pytest.mark.slow
def test_every_command_rejects_a_checkpoint_of_records_that_kafka_has_lost(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(1))
    _, latest = take_checkpoints(ns, tmp_path)
    ns.send_and_process(build_submit_decisions(1, "second"))
    # After a restore of both servers, the checkpoint's last offset has a later record.
    checkpoint = Checkpoint.read(Location.parse(latest))
    position = checkpoint.manifest.positions[1]
    lost_time = position.last_record_time - 60_000_000
    checkpoint.manifest.positions[1] = replace(position, last_record_time=lost_time)
    checkpoint.write_manifest()
    expected_error = f"{latest} does not match partition 1: Kafka has lost records below offset 2"

    with pytest.raises(OrderlaneError, match=expected_error):
        streams.rebuild(repair=True, from_location=tmp_path, settings=ns.settings)
    with pytest.raises(OrderlaneError, match=expected_error):
        streams.replay(from_location=tmp_path, settings=ns.settings)
    with pytest.raises(OrderlaneError, match=expected_error):
        run_trim(ns, tmp_path)


@pytest.mark.slow
def test_pending_operations_and_open_dead_letters_limit_the_cut(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(1))
    ns.produce(1, [b"not a decision"])
    waiting = build_decision("F-CANCEL-C", "late", LANES[0], wait_seconds=600)
    ns.send_and_process([waiting, *build_submit_decisions(1, "second")])
    take_checkpoints(ns, tmp_path)

    with ns.run_worker_thread():
        plan = run_trim(ns, tmp_path).plan

        pending_limit = 2, "pending_operation"
        assert get_first_limits(plan)[:3] == [pending_limit, (2, "dead_letter"), pending_limit]
        assert f"{waiting['operation_id']} (waiting)" in [row.name for row in plan.cuts[0].limits]
        assert "dead-letters 1:2" in plan.cuts[1].limits[0].hint
        assert read_start_offsets(ns) == [{0: 2, 1: 2}, {0: 2, 1: 4}]
        ns.send([build_decision("F-SUBMIT", "late", LANES[0])], wait=True)
        streams.dead_letters("1:2", dismiss=True, settings=ns.settings)
        plan = run_trim(ns, tmp_path).plan
        assert "(waiting) in checkpoint" in plan.cuts[0].limits[0].name
        assert read_start_offsets(ns) == [{0: 2, 1: 4}, {0: 2, 1: 4}]
    ns.process()
    assert streams.replay(from_location=tmp_path, settings=ns.settings).findings == []
    take_checkpoints(ns, tmp_path)
    assert [cut.limits for cut in read_trim_plan(ns, tmp_path).cuts] == [[]] * 4


@pytest.mark.slow
def test_subscribers_sinks_and_the_processor_limit_the_cut(ns, tmp_path):
    # librdkafka can crash if it lists a group's offsets before a new broker has a coordinator.
    assert count_group_members(ns.cluster, f"{ns.name}.subscriber.sink.hook") is None
    consume_all_outcomes(ns, group="sink.hook")
    ns.send_and_process(build_submit_decisions(2))
    consume_all_outcomes(ns, group="expired")
    delete_subscriber_group(ns, "expired")
    ns.send_and_process(build_submit_decisions(2, "second"))
    take_checkpoints(ns, tmp_path)
    ns.send(build_submit_decisions(1, "unapplied"))

    plan = read_trim_plan(ns, tmp_path)

    assert [(limit.offset, limit.kind, limit.name) for limit in plan.cuts[2].limits] == [
        (0, "sink", "hook"),
        (3, "subscriber", "expired"),
    ]
    # Without a deleted outcome, `init` could not recognize the namespace as trimmed.
    assert get_first_limits(plan) == [(0, "sink")] * 4
    sink_group_id = f"{ns.name}.subscriber.sink.hook"
    assert f"--retire {sink_group_id}" in plan.cuts[2].limits[0].hint
    retire_service(ns.cluster, sink_group_id, bool)

    # A group that appears during the confirmation also limits the cut.
    def add_subscriber(plan):
        assert [cut.cut_offset for cut in plan.cuts] == [5, 5, 3, 3]
        assert [limit.kind for limit in plan.cuts[0].limits] == [*["checkpoint"] * 2, "processor"]
        alter_group_offsets(ns, {0: 2, 1: 4}, "new")
        stack.enter_context(ns.run_worker_thread())
        return True

    with ExitStack() as stack:
        run_trim(ns, tmp_path, confirm=add_subscriber)
    assert read_start_offsets(ns) == [{0: 5, 1: 5}, {0: 2, 1: 3}]
    order_ids = [outcome.order_id for outcome in consume_all_outcomes(ns, group="expired")]
    assert order_ids == ["second0", "second1", "unapplied0"] * 2

    # The committed offsets are ahead of the backup, from which the group resumes after an expiry.
    retire_service(ns.cluster, f"{ns.name}.subscriber.new", bool)
    ns.send(build_submit_decisions(1, "last"))
    ns.process()
    alter_group_offsets(ns, read_end_offsets(ns)[1], "expired")
    take_checkpoints(ns, tmp_path)
    assert get_first_limits(read_trim_plan(ns, tmp_path))[2:] == [(7, "subscriber")] * 2


@pytest.mark.slow
def test_a_subscriber_that_stopped_before_a_truncation_limits_the_cut(ns, tmp_path):
    assert count_group_members(ns.cluster, f"{ns.name}.subscriber.g") is None
    ns.send_and_process(build_submit_decisions(1))
    ns.send_and_process(build_submit_decisions(3, "second"))
    take_checkpoints(ns, tmp_path)
    # In partition 0, the group handled offsets 2 and 3 of a log that has since lost them.
    records = read_previous_records(ns.cluster, {0: 2, 1: 4})
    positions = {key: GroupPosition(4, 4, record.append_time) for key, record in records.items()}
    with closing(PositionBackup(ns.cluster, "g")) as backup:
        assert backup.write_positions(positions, 30)

    with ns.run_worker_thread():
        run_trim(ns, tmp_path)

    assert read_start_offsets(ns)[1] == {0: 2, 1: 4}
    order_ids = [outcome.order_id for outcome in consume_all_outcomes(ns)]
    assert order_ids == ["second0", "second1", "second2", "second2"]


@pytest.mark.slow
def test_a_timeout_reports_that_nothing_was_deleted(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(1))
    take_checkpoints(ns, tmp_path)
    with ExitStack() as stack, BEFORE_APPEND.inject(stack.close):
        stack.enter_context(ns.run_worker_thread())
        wait_until(lambda: all(status.owner for status in ns.get_status()))
        with pytest.raises(NotKnownYet, match="nothing was deleted and no deletion is queued"):
            streams.trim(tmp_path, keep=timedelta(0), confirm=bool, timeout=3, settings=ns.settings)

    ns.process()
    assert read_start_offsets(ns) == UNTRIMMED


@pytest.mark.slow
def test_a_trim_that_awaits_confirmation_does_not_block_vacuum(ns, tmp_path):
    take_checkpoints(ns, tmp_path)
    lock_holders = []

    def read_lock_holder(_plan):
        query = """
            SELECT backend_xmin FROM pg_locks JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint)
                = hashtextextended('orderlane ' || %s, 0)
        """
        lock_holders.extend(ns.execute_sql(query, f"{ns.name}.trim"))
        return False

    run_trim(ns, tmp_path, confirm=read_lock_holder)

    assert [row.backend_xmin for row in lock_holders] == [None]


@pytest.mark.slow
def test_an_unfinished_archive_and_a_new_partition_limit_the_cut(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(1))
    take_checkpoints(ns, tmp_path)
    topic = ns.settings.decisions_topic
    ns.cluster.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    wait_until(lambda: ns.cluster.get_topics()[0].partitions == 3)
    streams.init(settings=ns.settings)
    ns.cluster, ns.partitions = Cluster(ns.settings), range(3)
    ns.produce(2, [b"not a decision"])
    ns.execute_sql(
        "INSERT INTO archive_rows (sequence, recorded_at, order_count, kafka_partition, archive_id,"
        " skipped_keys, location) VALUES (1, 1, 0, 1, 'staged', '{}', 'orders')"
    )

    with ns.run_worker_thread():
        ns.wait_until_idle()
        plan = run_trim(ns, tmp_path).plan

    assert get_first_limits(plan) == [(2, "keep"), (0, "archive"), (0, "checkpoint")] * 2
    assert read_start_offsets(ns) == [{0: 2, 1: 0, 2: 0}] * 2


@pytest.mark.slow
def test_the_first_retained_outcome_is_never_a_republished_one(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(3))
    faults.publish_outcome_values(ns, 0, ns.read_outcome_values(0)[1:3])
    ns.process()
    take_checkpoints(ns, tmp_path)
    alter_group_offsets(ns, {0: 5, 1: 4})

    with ns.run_worker_thread():
        result = run_trim(ns, tmp_path)

    assert [cut.cut_offset for cut in result.plan.cuts] == [4, 4, 5, 4]
    assert read_start_offsets(ns)[1] == {0: 3, 1: 4}
    assert [outcome.order_id for outcome in consume_all_outcomes(ns, group="new")] == ["o2"]


@pytest.mark.slow
def test_the_command_prints_its_plan_and_trims_from_an_object_store(ns, tmp_path):
    ns.produce(1, [b"not a decision"])
    ns.send_and_process(build_submit_decisions(1))
    with run_s3_server(tmp_path) as server, ns.run_worker_thread():
        url = server.build_url("checkpoints")
        for _ in range(2):
            streams.checkpoint(url, settings=ns.settings)
        arguments = "trim", "--from", url, "--keep", "0s"

        declined = ns.run_command(*arguments)
        assert (declined.returncode, read_start_offsets(ns)) == (1, UNTRIMMED)
        confirmed = ns.run_command(*arguments, "--yes", "--json")
        invalid = ns.run_command("trim", "--from", url, "--keep", "30")

    assert "pass --yes" in declined.stderr
    assert f"{ns.name}.decisions partition 0: delete offsets 0 to 1; --keep" in declined.stdout
    assert (
        "held at offset 1 by dead letter 1:1; run `orderlane dead-letters 1:1`" in declined.stdout
    )
    [result] = parse_stdout_lines(confirmed)
    assert [cut["cut_offset"] for cut in result["deleted"]] == [2, 1, 2, 3]
    assert read_start_offsets(ns) == [{0: 2, 1: 1}, {0: 2, 1: 3}]
    assert SECRET_KEY not in declined.stdout + confirmed.stdout + confirmed.stderr
    assert_command_fails(invalid, 2, "--keep is '30'")
