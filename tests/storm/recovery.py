"""Checks that the system converges without intervention after the last fault."""

import time
from contextlib import suppress

from orderlane import streams
from orderlane.schemas.errors import UnavailableError
from tests.storm import client
from tests.storm.audit.report import INCONSISTENT, OTHER
from tests.storm.processes import GROUPS, OUTBOXES, POLICIES, WORKERS
from tests.support.subscribers import has_caught_up

TIMEOUT_SECONDS = 300
_DUE_ORDER_QUERY = """
    SELECT 1 FROM orders WHERE active AND NOT historical AND (
        state = 'completed'
        OR deadline < to_timestamp(%s) AND state IN ('submitted', 'accepted', 'preparing', 'ready')
    ) LIMIT 1
"""


def wait_for_convergence(ns, processes, journal_directory, report):
    def expect_condition(description, condition):
        if not _poll_until(condition):
            report.add_finding(
                OTHER, f"a condition was still false after {TIMEOUT_SECONDS} s", description
            )

    def stop_processes(names, terminate=True):
        for name in names:
            processes[name].wait_for_exit(report, TIMEOUT_SECONDS, terminate)

    expect_condition(
        "all processes are ready", lambda: all(processes[name].pid for name in processes)
    )
    for name in OUTBOXES:
        processes[name].stop_supervising()
    (journal_directory / client.STOP_FILE).touch()
    stop_processes(OUTBOXES, terminate=False)
    stop_time = time.time()
    expect_condition(
        "no order is due for a policy", lambda: not ns.execute_sql(_DUE_ORDER_QUERY, stop_time)
    )
    stop_processes(POLICIES)
    expect_condition("all partitions are idle", lambda: all(map(_is_idle, ns.get_status())))
    for group in set(GROUPS.values()):
        expect_condition(f"group {group} has no lag", lambda group=group: has_caught_up(ns, group))
    stop_processes((*WORKERS, *GROUPS))
    for finding in streams.verify(settings=ns.settings).findings:
        report.add_finding(INCONSISTENT, "`verify` reported a finding", finding)


def _is_idle(partition):
    return not (partition.lag or partition.outbox or partition.waiting or partition.halt)


def _poll_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(UnavailableError):
            if condition():
                return True
        time.sleep(0.5)
    return False
