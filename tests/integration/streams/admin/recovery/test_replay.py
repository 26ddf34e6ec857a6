"""Each kind of `replay` finding is triggered by a corruption and names the affected record."""

import json
from contextlib import contextmanager

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.streams.admin import parallel
from tests.support.corruption import restore_tables_on_exit
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import Deployment
from tests.support.fault_injection import (
    commit_without_publishing,
    delete_records,
    publish_outcome_values,
)
from tests.support.history import HOUR, LANES

LANE = LANES[1]
NO_FACT, NO_RECORD = "the record has no fact", "the fact has no record"
NO_OUTCOME, FACT_MISMATCH = "the fact has no outcome", "the fact differs from its record"


@pytest.fixture(scope="module")
def logged_ns(servers):
    """On partition 1, offset n has outcome n + 1."""
    with Deployment(servers) as ns:
        ns.init()
        first = build_decision("F-SUBMIT", lane=LANE, operation_id="first")
        ns.send(
            [
                first,  # Offset 1, after the configuration.
                build_decision("F-READY", lane=LANE, operation_id="rejected"),
                build_decision("F-READY", "absent", LANE, operation_id="waits", wait_seconds=HOUR),
                first,
                {**first, "tip": 1},
                *build_decisions(MERCHANT_ACTIONS, lane=LANES[0]),
            ]
        )
        ns.produce(1, [b"invalid"])  # Offset 6.
        ns.send_and_process([build_decision("F-CANCEL-C", lane=LANE, operation_id="last")])
        yield ns


@contextmanager
def corrupt_temporarily(ns, table, statement):
    with restore_tables_on_exit(ns, table):
        ns.execute_sql(statement)
        yield


def get_findings(ns, **options):
    result = streams.replay(settings=ns.settings, **options)
    return {
        (finding.offset, finding.operation_id, finding.problem.split(". ")[0])
        for finding in result.findings
    }


def build_fact_update(name, assignment):
    return "fact_rows", f"UPDATE fact_rows SET {assignment} WHERE operation_id = '{name}'"


CORRUPTION_CASES = {
    "a lost fact": (
        ("fact_rows", "DELETE FROM fact_rows WHERE operation_id = 'rejected'"),
        {(2, "rejected", NO_FACT), (2, "rejected", "outcome 3 has no fact")},
    ),
    "a lost fact with duplicates": (
        ("fact_rows", "DELETE FROM fact_rows WHERE operation_id = 'first'"),
        {
            (1, "first", "outcome 2 has no fact"),
            *((offset, "first", NO_FACT) for offset in (1, 4, 5)),
        },
    ),
    "a fact at the offset of a duplicate": (
        build_fact_update("first", "kafka_offset = 4, recorded_at = 0"),
        {
            (1, "first", NO_FACT),
            (4, "first", f"{FACT_MISMATCH} in recorded_at"),
            (4, "first", "the fact differs from outcome 2 in kafka_offset"),
        },
    ),
    "a lost conflict": (
        ("conflict_rows", "DELETE FROM conflict_rows"),
        {(5, "first", "outcome 6 has no conflict row")},
    ),
    "a conflict out of sequence": (
        ("conflict_rows", "UPDATE conflict_rows SET sequence = 5"),
        {
            (5, "first", "outcome 6 has no conflict row"),
            (5, "first", "the conflict has no outcome"),
        },
    ),
    "a conflict at another time": (
        ("conflict_rows", "UPDATE conflict_rows SET recorded_at = 7"),
        {(5, "first", "the conflict differs from its record in recorded_at")},
    ),
    **{
        f"a conflict with another {column}": (
            ("conflict_rows", f"UPDATE conflict_rows SET {column} = '7'"),
            {(5, "first", f"the conflict differs from outcome 6 in {column}")},
        )
        for column in ("kafka_offset", "operation_id", "tenant", "lane", "action", "order_id")
    },
    "a lost pending row": (("pending_rows", "DELETE FROM pending_rows"), {(3, "waits", NO_FACT)}),
    "a changed pending row": (
        ("pending_rows", "UPDATE pending_rows SET content = 0"),
        {(3, "waits", "the pending operation differs from its record in content")},
    ),
    "a lost dead letter": (
        ("dead_letter_rows", "DELETE FROM dead_letter_rows"),
        {(6, None, "the record has no dead letter")},
    ),
    "a dead letter without a record": (
        ("dead_letter_rows", "UPDATE dead_letter_rows SET kafka_offset = 99"),
        {(6, None, "the record has no dead letter"), (99, None, "the dead letter has no record")},
    ),
    "a fact without a record": (
        build_fact_update("last", "kafka_offset = 99, sequence = 99"),
        {
            *((7, "last", NO_FACT), (7, "last", "outcome 8 has no fact")),
            *((99, "last", NO_RECORD), (99, "last", NO_OUTCOME)),
        },
    ),
    "a fact on a control record": (
        build_fact_update("rejected", "kafka_offset = 0"),
        {
            (0, "rejected", "the fact's record is not a decision"),
            (0, "rejected", "the fact differs from outcome 3 in kafka_offset"),
        },
    ),
    "a fact out of sequence": (
        build_fact_update("rejected", "sequence = 99"),
        {(2, "rejected", NO_OUTCOME), (2, "rejected", "outcome 3 has no fact")},
    ),
    **{
        name: (
            build_fact_update("first", assignment),
            {(1, "first", f"the fact differs from outcome 2 in {column}")},
        )
        for name, column, assignment in (
            ("another amount", "postings", """postings = '[["hold","customer","hold",1]]'"""),
            ("lost postings", "postings", "postings = NULL"),
            ("malformed postings", "postings", "postings = '[7]'"),
            ("another posted_at", "posted_at", "posted_at = posted_at - 1"),
        )
    },
    "an outcome that was never published": (
        ("partitions", "UPDATE partitions SET last_sequence = 9 WHERE kafka_partition = 1"),
        {
            (
                None,
                None,
                "outcomes 9 to 9 are missing from the outbox, and are "
                "missing or out of sequence on the topic",
            ),
            (None, None, "the partitions row is inconsistent with the logs"),
        },
    ),
    **{
        f"another {column}": (
            build_fact_update("rejected", f"{column} = '1'"),
            {(2, "rejected", f"{FACT_MISMATCH} in {column}")},
        )
        for column in ("content", "recorded_at", "tenant", "lane", "action")
    },
    **{
        f"another {column}": (
            build_fact_update("rejected", f"{column} = '7'"),
            {(2, "rejected", f"the fact differs from outcome 3 in {column}")},
        )
        for column in ("status", "reason", "winner", "error_class", "state", "version")
    },
}


@pytest.mark.parametrize(
    ("corruption", "expected"), CORRUPTION_CASES.values(), ids=CORRUPTION_CASES
)
def test_corruption_causes_exactly_its_findings(logged_ns, corruption, expected):
    with corrupt_temporarily(logged_ns, *corruption):
        assert get_findings(logged_ns, partition=1) == expected


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if index else ())
        for index, name in enumerate(CORRUPTION_CASES)
    ],
)
def test_corruption_is_reported_until_reverted(logged_ns, name):
    corruption, _ = CORRUPTION_CASES[name]
    with corrupt_temporarily(logged_ns, *corruption):
        assert get_findings(logged_ns, partition=1)
    assert get_findings(logged_ns, partition=1) == set()


def test_partition_and_from_offset_limit_the_checked_range(logged_ns):
    def summarize_replay(**options):
        result = streams.replay(settings=logged_ns.settings, **options)
        return result.records, result.outcomes, {finding.offset for finding in result.findings}

    with corrupt_temporarily(
        logged_ns, *build_fact_update("rejected", "content = 0, status = 'stale'")
    ):
        assert summarize_replay() == (13, 13, {2})
        assert summarize_replay(partition=0) == (5, 5, set())
        assert summarize_replay(partition=1, from_offset=2) == (6, 6, {2})
        assert summarize_replay(partition=1, from_offset=7) == (1, 1, set())
        assert summarize_replay(from_offset=7) == (1, 1, set())


def test_a_deleted_fact_at_from_offset_is_reported(logged_ns):
    with corrupt_temporarily(
        logged_ns, "fact_rows", "DELETE FROM fact_rows WHERE operation_id = 'rejected'"
    ):
        assert (2, "rejected", NO_FACT) in get_findings(logged_ns, partition=1, from_offset=2)


@pytest.mark.parametrize(
    "options", [{"partition": 2}, {"partition": -1}, {"from_offset": 9}, {"from_offset": -1}]
)
def test_an_out_of_range_partition_or_offset_is_rejected(logged_ns, options):
    with pytest.raises(InputError, match="from 0 to"):
        streams.replay(settings=logged_ns.settings, **options)


def test_parallel_and_sequential_replay_return_the_same_result(logged_ns, monkeypatch):
    with corrupt_temporarily(
        logged_ns, *build_fact_update("rejected", "content = 0, status = 'stale'")
    ):
        sequential_result = streams.replay(settings=logged_ns.settings)
        monkeypatch.setattr(parallel, "MIN_PARALLEL_RECORDS", 0)
        assert streams.replay(settings=logged_ns.settings) == sequential_result
    assert len(sequential_result.findings) == 2


def test_the_command_exits_1_on_a_finding(logged_ns):
    with corrupt_temporarily(logged_ns, *build_fact_update("rejected", "content = 0")):
        failed_run = logged_ns.run_command("replay", "--json")
        passed_run = logged_ns.run_command("replay", "--partition", "1", "--from-offset", "7")

    assert failed_run.returncode == 1
    assert json.loads(failed_run.stdout)["findings"] == [
        {
            "partition": 1,
            "offset": 2,
            "operation_id": "rejected",
            "problem": f"{FACT_MISMATCH} in content",
        }
    ]
    assert (passed_run.returncode, "replay passed: 1 record" in passed_run.stdout) == (0, True)


def test_an_outcome_must_be_on_its_topic_or_in_the_outbox(ns):
    ns.send_and_process(build_decisions(MERCHANT_ACTIONS[:2], lane=LANE))
    ns.send(build_decisions(MERCHANT_ACTIONS[2:], lane=LANE))
    commit_without_publishing(ns)
    ns.send([build_decision("F-CANCEL-S", lane=LANE)])
    assert get_findings(ns) == set()

    with corrupt_temporarily(ns, "outbox", "DELETE FROM outbox"):
        problems = sorted(problem[:15] for _, _, problem in get_findings(ns))
        assert problems == ["outcomes 4 to 5", NO_OUTCOME[:15], NO_OUTCOME[:15], "the partitions "]

    publish_outcome_values(ns, 1, [b"not an outcome"])
    delete_records(ns, ns.settings.outcomes_topic, 1, 2)
    problems = sorted(problem[:15] for _, _, problem in get_findings(ns))
    assert problems == ["a record on the"]
    unchecked = streams.replay(settings=ns.settings).unchecked
    assert [item.problem for item in unchecked] == ["outcomes 1 to 2 were deleted from the log"]
