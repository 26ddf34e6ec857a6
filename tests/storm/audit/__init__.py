"""Checks what clients and subscribers received against the topics, the views and the archive.

The auditor imports no Orderlane code, so that it cannot share a bug with Orderlane. The audit
requires an idle namespace with the food lifecycle and Avro decisions.
"""

import gc
from functools import partial

from . import archive, journals, projection
from .expected_rows import build_expected_rows
from .history import History
from .report import DUPLICATED, Report
from .topics import decode_decisions, decode_outcomes
from .trims import read_complete_topic


def run_audit(kafka, database, namespace, directory, groups=(), report=None):
    """Audits the journals, the archive and the copy of the trimmed records in `directory`.

    Each of `groups` must have received every applied outcome.
    """
    report = report or Report()
    read_topic = partial(read_complete_topic, report, kafka, namespace, directory)
    # The audit allocates millions of tuples and no reference cycles, so garbage collection would
    # dominate the run time.
    gc.disable()
    try:
        history = History(report, decode_decisions(read_topic("decisions")))
        history.check_outcomes(decode_outcomes(read_topic("outcomes")))
        journals.check_clients(report, history, directory)
        for group in groups:
            journals.check_subscribers(report, history, directory, group)
        stored_rows, archived_rows = build_expected_rows(history)
        stored_keys = projection.check_views(report, history, stored_rows, database, namespace)
        for key in stored_keys & archive.check_archive(report, archived_rows, directory):
            report.add_finding(DUPLICATED, "an order is in the database and in the archive", key)
    finally:
        gc.enable()
    return report
