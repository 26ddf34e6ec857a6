"""The auditor accepts an archive and a trim, and reports each corruption of their results."""

import shutil

import pytest
from pyarrow import parquet

from orderlane.projector.rules.batch import Batch
from orderlane.projector.writer import order_loader
from tests.storm.audit import trims
from tests.storm.audit.archive import ARCHIVE_DIRECTORY
from tests.storm.audit.report import DUPLICATED, LOST
from tests.support.archives import run_archive
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, read_outcome_end_offsets

TENANT = {"tenant": "default"}
SETTLED_ORDER = build_decisions(HAPPY_PATH, **TENANT)


@pytest.fixture
def archive_directory(harness):
    """Archives one settled order, and leaves one open order in the database."""
    open_order = build_decision("F-SUBMIT", "open", operation_id="submit-open", **TENANT)
    harness.submit_and_process([set_courier(**TENANT), *SETTLED_ORDER, open_order], wait=False)
    with harness.ns.run_worker_thread():
        wait_until(lambda: all(status.owner for status in harness.ns.get_status()))
        assert run_archive(harness.ns, harness.directory / ARCHIVE_DIRECTORY).orders == 1
    return harness.directory / ARCHIVE_DIRECTORY


def test_an_order_that_is_missing_from_or_doubled_in_the_archive_is_detected(
    harness, archive_directory
):
    reused_id = SETTLED_ORDER[0] | {"order_id": "other"}
    harness.submit_and_process([SETTLED_ORDER[0], reused_id, reused_id])
    harness.run_subscriber()

    report = harness.run_audit()

    assert list(report.format_details()) == []
    counter_names = "archived orders", "order_archived", "duplicate"
    assert [report.counters[name] for name in counter_names] == [1, 1, 1]

    paths = list(archive_directory.glob("*/*.parquet"))
    for path in paths:
        shutil.copy(path, path.with_stem("copy"))
    [orders_path] = (path for path in paths if path.parent.name == "orders")
    table = parquet.read_table(orders_path)
    open_order = table.set_column(table.column_names.index("order_id"), "order_id", [["open"]])
    parquet.write_table(open_order, orders_path.with_stem("open"))

    assert harness.run_audit().get_problems(DUPLICATED) == {
        "an archived order is stored twice",
        "an archived fact is stored twice",
        "an archived ledger entry is wrong",
        "an order is in the database and in the archive",
    }

    shutil.rmtree(archive_directory)

    assert harness.run_audit().get_problems(LOST) == {
        "an archived order is missing",
        "an archived fact is missing",
        "an archived ledger entry is wrong",
    }


@pytest.mark.slow
@pytest.mark.usefixtures("archive_directory")
def test_a_wrong_or_missing_order_archived_is_detected(harness, monkeypatch):
    accept_open_order = build_decision("F-MERCHANT-ACCEPT", "open", operation_id="k", **TENANT)
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "is_archived", lambda *_: True)
        harness.submit_and_process([SETTLED_ORDER[0], accept_open_order], wait=False)
    monkeypatch.setattr(order_loader, "find_archived_orders", lambda *_: ())
    harness.submit_and_process([SETTLED_ORDER[0]], wait=False)

    assert harness.run_audit().findings.keys() >= {
        (LOST, "order_archived names an unarchived order"),
        (DUPLICATED, "an archived order's decision was decided"),
    }


def test_a_trim_of_an_unhandled_or_uncopied_outcome_is_detected(harness):
    ns = harness.ns
    arguments = ns.settings.kafka, ns.name, harness.directory

    def delete_outcomes():
        for partition, end_offset in read_outcome_end_offsets(ns).items():
            delete_records(ns, ns.settings.outcomes_topic, partition, end_offset)
        return trims.journal_trim(*arguments)

    harness.submit_and_process(SETTLED_ORDER[:1], wait=False)
    harness.run_subscriber()
    trims.copy_topics(*arguments)
    trimmed_count = delete_outcomes()

    report = harness.run_audit()

    assert list(report.format_details()) == []
    assert report.counters["trimmed records"] == trimmed_count == len(ns.partitions) + 1

    harness.submit_and_process(SETTLED_ORDER[1:2], wait=False)
    trims.copy_topics(*arguments)
    harness.submit_and_process(SETTLED_ORDER[2:3], wait=False)
    delete_outcomes()

    assert harness.run_audit().get_problems(LOST) >= {
        "a trim deleted an outcome that a subscriber had not handled",
        "a trim deleted records that were not copied",
    }
