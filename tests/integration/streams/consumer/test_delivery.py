"""A handler receives each outcome exactly once, if the outcome has a requested status."""

import subprocess
import sys

import pytest

from orderlane.schemas.outcome import CONTROL, STATUSES
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.fault_injection import (
    drop_namespace_schema,
    dump_namespace_schema,
    load_sql_dump,
    publish_outcome_values,
    read_outcome_end_offsets,
)
from tests.support.manual import extract_code_blocks, read_doc_page, split_doc_sections
from tests.support.processors import Processor
from tests.support.subscribers import (
    LANES,
    Subscriber,
    build_submit_decisions,
    consume_all_outcomes,
    sort_by_partition,
)

pytestmark = pytest.mark.single_server


def test_only_new_outcomes_with_a_requested_status_are_delivered(ns):
    first = build_decision("F-SUBMIT", lane=LANES[0])
    ns.produce(1, [b"noise"])
    applied_outcome, duplicate, stale, rejection, waiting, *historical_outcomes, dead_letter = [
        *ns.send_and_process(
            [
                *(first, first),
                build_decision("F-CANCEL-C", lane=LANES[0], expected_version=0),
                build_decision("F-READY", lane=LANES[0]),
                build_decision("F-READY", "later", LANES[0], wait_seconds=3600),
                build_decision("F-SUBMIT", "past", LANES[0], historical=True),
                build_decision("F-MERCHANT-ACCEPT", "past", LANES[0]),
            ]
        )
    ]
    assert [outcome.status for outcome in (duplicate, *historical_outcomes)] == ["applied"] * 3
    assert CONTROL in {outcome.status for outcome in ns.read_outcomes(control=True)}

    assert consume_all_outcomes(ns) == [applied_outcome]
    assert consume_all_outcomes(ns, group="one", statuses="dead_letter") == [dead_letter]
    assert consume_all_outcomes(ns, group="two", statuses=["waiting", "rejected"]) == [
        rejection,
        waiting,
    ]
    assert consume_all_outcomes(ns, group="all", statuses=STATUSES) == [
        applied_outcome,
        stale,
        rejection,
        waiting,
        dead_letter,
    ]


def test_a_repeated_sequence_is_skipped_across_restarts(ns):
    first = ns.send_and_process(build_submit_decisions(3))
    values = ns.read_outcome_values(0)
    publish_outcome_values(ns, 0, values[-2:])
    assert consume_all_outcomes(ns) == first

    publish_outcome_values(ns, 0, values)
    second = ns.send_and_process(build_submit_decisions(1, "new"))

    assert consume_all_outcomes(ns) == second


def test_outcomes_republished_after_a_crash_are_delivered_once(ns):
    ns.send(build_submit_decisions(200))
    with Subscriber(ns) as subscriber:
        processor = Processor(ns, lease_seconds=1, interrupt=("after_acknowledgement", "SIGKILL"))
        processor.wait_for_interruption()
        ns.process()

        assert sum(read_outcome_end_offsets(ns).values()) > len(ns.read_outcomes(control=True))
        assert sort_by_partition(subscriber.wait_until_caught_up()) == ns.read_outcomes()


@pytest.mark.slow
def test_processor_recovery_does_not_repeat_handler_calls(ns):
    scripts = [build_decisions(MERCHANT_ACTIONS, lane=lane) for lane in LANES]
    ns.send_and_process([steps[0] for steps in scripts])
    backup = dump_namespace_schema(ns)
    new_outcomes = ns.send_and_process([step for steps in scripts for step in steps[1:]])
    expected = ns.read_outcomes()
    assert len(new_outcomes) == 6

    def restore_database(script):
        drop_namespace_schema(ns)
        load_sql_dump(ns, script) if script else ns.init()

    with Subscriber(ns, statuses=STATUSES) as subscriber:
        for inject_fault in (
            lambda: ns.execute_sql("UPDATE partitions SET next_offset = 0"),
            lambda: ns.send([step for steps in scripts for step in steps]),
            lambda: restore_database(backup),
            lambda: restore_database(None),
        ):
            inject_fault()
            ns.process()
            assert sort_by_partition(subscriber.wait_until_caught_up()) == expected

        later_outcomes = ns.send_and_process(build_submit_decisions(1))
        assert (
            sort_by_partition(subscriber.wait_until_caught_up()[len(expected) :]) == later_outcomes
        )


def test_the_example_in_the_docs_runs(ns):
    [example] = extract_code_blocks(
        split_doc_sections(read_doc_page("docs/how-to/client.md"))["Acting on outcomes"], "python"
    )
    ns.send_and_process(build_submit_decisions(2, lanes=LANES[:1]))

    result = subprocess.run(
        [sys.executable, "-P", "-c", example], env=ns.environment, capture_output=True, text=True
    )

    assert (result.returncode, result.stdout) == (0, "o0 is for m\n"), result.stderr
