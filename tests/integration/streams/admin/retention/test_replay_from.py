"""`replay` and `skip` on trimmed topics, and `replay --from` a checkpoint."""

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.admin import parallel
from orderlane.streams.admin import replay as replay_module
from tests.support.archives import run_archive
from tests.support.corruption import restore_tables_on_exit
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import Deployment, wait_until
from tests.support.fault_injection import (
    delete_records,
    drop_namespace_schema,
    dump_namespace_schema,
    load_sql_dump,
    publish_outcome_values,
)
from tests.support.history import LANES, run_first_phase, run_second_phase
from tests.support.retained_history import CANCELLED, LANE, write_history
from tests.support.trimming import read_end_offsets, run_trim, take_checkpoints


def list_problems(findings):
    return [finding.problem for finding in findings]


@pytest.mark.slow
def test_a_replay_from_a_checkpoint_checks_only_later_records(ns, tmp_path, monkeypatch):
    def run_replay(**options):
        return streams.replay(from_location=tmp_path, settings=ns.settings, **options)

    decisions = build_decisions(MERCHANT_ACTIONS, lane=LANE)
    ns.send_and_process(decisions[:2])
    [checkpoint] = take_checkpoints(ns, tmp_path, 1)
    ns.send_and_process([*decisions[2:], decisions[0]])

    result = run_replay()
    assert (result.records, result.outcomes, result.findings, result.unchecked) == (3, 3, [], [])
    with restore_tables_on_exit(ns, "fact_rows"):
        ns.execute_sql("UPDATE fact_rows SET content = 0, reason = 'x' WHERE event_version > 1")
        ns.execute_sql("UPDATE fact_rows SET sequence = 99 WHERE event_version = 1")
        findings = run_replay().findings
        assert [finding.offset for finding in findings] == [3, 4, 3, 4, 1]
        monkeypatch.setattr(replay_module, "MAX_LOCATED_FACTS", 0)
        assert run_replay().findings == findings

    with pytest.raises(InputError, match="from_offset must be 0"):
        run_replay(from_offset=1)
    delete_records(ns, ns.settings.decisions_topic, 0, 4)
    with pytest.raises(OrderlaneError, match=f"{checkpoint.name} is older than the trimmed"):
        run_replay()
    (checkpoint / "manifest.json").write_text("{}")
    with pytest.raises(OrderlaneError, match=f"{checkpoint.name}.* is damaged"):
        run_replay()


@pytest.mark.slow
def test_a_replay_after_a_trim_lists_the_deleted_ranges(ns, servers, tmp_path, monkeypatch):
    location = tmp_path / "checkpoints"
    run_first_phase(ns)
    take_checkpoints(ns, location)
    decision_ends, outcome_ends = read_end_offsets(ns)
    run_second_phase(ns)
    write_history(ns, tmp_path / "archive")
    assert streams.replay(settings=ns.settings).findings == []
    result = streams.replay(from_location=location, settings=ns.settings)
    assert (result.findings, result.unchecked) == ([], [])
    monkeypatch.setattr(parallel, "MIN_PARALLEL_RECORDS", 0)
    assert streams.replay(from_location=location, settings=ns.settings) == result
    monkeypatch.undo()

    # `trim` would keep the records of the pending operations.
    for topic, ends in zip(ns.cluster.topic_names, (decision_ends, outcome_ends), strict=True):
        delete_records(ns, topic, 0, ends[0])
    result = streams.replay(settings=ns.settings)
    assert result.findings == []
    assert list_problems(result.unchecked) == [
        f"offsets 0 to {decision_ends[0] - 1} were deleted from the log",
        f"outcomes 1 to {outcome_ends[0]} were deleted from the log",
    ]
    assert streams.replay(from_location=location, settings=ns.settings).findings == []
    with Deployment(servers) as other_ns:
        other_ns.init()
        with pytest.raises(OrderlaneError, match=f"it has checkpoints of '{ns.name}'"):
            streams.replay(from_location=location, settings=other_ns.settings)


@pytest.mark.slow
def test_a_gap_after_the_trimmed_range_is_a_finding(ns, tmp_path):
    ns.send_and_process(build_decisions(MERCHANT_ACTIONS, lane=LANE))
    take_checkpoints(ns, tmp_path)
    ns.send_and_process(build_decisions(MERCHANT_ACTIONS[:3], "later", LANE))
    values = ns.read_outcome_values(0)
    with ns.run_worker_thread():
        run_trim(ns, tmp_path)
        ns.wait_until_idle()
    result = streams.replay(settings=ns.settings)
    assert result.findings == []
    assert any(problem.startswith("outcomes 1 to") for problem in list_problems(result.unchecked))

    # Outcome 10 is committed, but is neither published nor in the outbox.
    ns.execute_sql("UPDATE partitions SET last_sequence = 10 WHERE kafka_partition = 0")
    ns.send([build_decision("F-READY", "later", LANE)])
    publish_outcome_values(ns, 0, values[-1:])
    ns.process()

    [problem] = list_problems(streams.replay(settings=ns.settings).findings)
    assert problem.startswith("outcomes 10 to 10 are missing")


@pytest.mark.slow
def test_skip_does_not_discard_published_maintenance_or_deleted_outcomes(ns, tmp_path):
    def run_skip():
        return streams.skip(0, confirm=lambda _: True, settings=ns.settings)

    ns.send_and_process(build_decisions(CANCELLED, lane=LANES[0]))
    backup = dump_namespace_schema(ns)
    with ns.run_worker_thread():
        wait_until(lambda: all(status.owner for status in ns.get_status()))
        run_archive(ns, tmp_path)
        ns.wait_until_idle()
    drop_namespace_schema(ns)
    load_sql_dump(ns, backup)
    decision_ends, outcome_ends = read_end_offsets(ns)

    delete_records(ns, ns.settings.decisions_topic, 0, decision_ends[0])
    with pytest.raises(OrderlaneError, match=r"ARCHIVE record at offset 3 .*init --from"):
        run_skip()
    delete_records(ns, ns.settings.outcomes_topic, 0, outcome_ends[0])
    with pytest.raises(OrderlaneError, match=r"outcomes after 3 of partition 0 were deleted"):
        run_skip()
    assert ns.execute_sql("SELECT * FROM interventions") == []
