"""Runs every transition, each in its own lane, under one injected fault."""

from threading import Event, current_thread

from orderlane.projector.writer import batch_writer
from tests.support.matrix.commit_interrupter import FactCommitInterrupter
from tests.support.matrix.expected_rows import assert_view_rows
from tests.support.matrix.paths import (
    PATHS_TO_STATE,
    TRANSITIONS,
    build_lane_setup,
    build_path_decisions,
    build_step_id,
    extend_to_completion,
)

# A courier is proposed wherever possible, so that each edge has the most state to release.
CASES = {
    f"{edge} from {source or 'nothing'}": [
        *PATHS_TO_STATE.get(f"{source}+", PATHS_TO_STATE.get(source, [])),
        edge,
    ]
    for source, edge in TRANSITIONS
}
SOURCES = {lane: actions[:-1] for lane, actions in CASES.items()}
EXISTING_ORDER_PATHS = {lane: actions for lane, actions in SOURCES.items() if actions}
TRANSITION_OPERATION_IDS = {build_step_id(lane, len(actions)) for lane, actions in SOURCES.items()}


def run_every_transition(ns, process_with_fault):
    """`process_with_fault` must apply the transitions, the only unprocessed records."""
    ns.send(build_lane_setup(SOURCES))
    ns.process()
    ns.send([build_path_decisions(lane, actions)[-1] for lane, actions in CASES.items()])

    process_with_fault(ns)

    actual_results = [
        (
            outcome.lane,
            outcome.status,
            outcome.duplicate,
            outcome.from_state or "",
            outcome.action,
            outcome.state,
        )
        for outcome in ns.read_outcomes()
        if outcome.tenant == "default" and outcome.operation_id in TRANSITION_OPERATION_IDS
    ]
    assert sorted(actual_results) == sorted(
        (lane, "applied", False, *transition, target)
        for lane, (transition, target) in zip(CASES, TRANSITIONS.items(), strict=True)
    ), "a transition was not applied exactly once"
    assert_view_rows(ns, CASES)
    complete_and_verify_orders(ns, CASES)


def complete_and_verify_orders(ns, paths):
    full_paths = {lane: extend_to_completion(actions) for lane, actions in paths.items()}
    ns.send(
        [
            decision
            for lane in full_paths
            for decision in build_path_decisions(lane, full_paths[lane], len(paths[lane]))
        ]
    )
    ns.process()
    assert_view_rows(ns, full_paths)


def process_without_fault(ns):
    ns.process()


def process_with_disconnect_before_commit(ns):
    _process_with_disconnect(ns, "before")


def process_with_lost_commit_reply(ns):
    _process_with_disconnect(ns, "after")


def process_with_stale_owner(ns):
    """An owner stalls with a fetched batch, and tries to commit after the next owner commits."""
    stall_event, resume_event, commit_attempted = Event(), Event(), Event()
    stalled_thread = None

    def stall_once(batches):
        nonlocal stalled_thread
        if not stall_event.is_set() and any(batch.entries for batch in batches):
            stalled_thread = current_thread()
            stall_event.set()
            resume_event.wait()

    def record_attempt(*_):
        if current_thread() is stalled_thread:
            commit_attempted.set()

    # Exiting this block waits until the worker has finished its commit attempt.
    with (
        batch_writer.BEFORE_TRANSACTION.inject(stall_once),
        batch_writer.BEFORE_WRITE.inject(record_attempt),
        ns.run_worker_thread(lease_seconds=1),
    ):
        try:
            assert stall_event.wait(90)
            ns.process()
        finally:
            resume_event.set()
        assert commit_attempted.wait(90)


def _process_with_disconnect(ns, commit_phase):
    with FactCommitInterrupter(ns) as proxy:
        proxy.interrupt_commits(commit_phase, TRANSITION_OPERATION_IDS)
        ns.process(settings=proxy.settings)
    assert proxy.remaining_ids == set()
    assert proxy.published_early == set(), "an outcome was published before its commit"
