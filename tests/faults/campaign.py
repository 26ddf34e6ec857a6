"""The pytest plugin behind `make faults`: runs the catalogue's rows and every slow test."""

import time
from collections import defaultdict

import pytest

from tests.faults.table import Result, format_table, read_rows


def pytest_addoption(parser):
    parser.addoption("--rows", default="", help="Comma-separated names of the rows to run.")
    parser.addoption("--catalogue", help="Path of the catalogue file to read the rows from.")


def pytest_configure(config):
    path, names = config.option.catalogue, set(filter(None, config.option.rows.split(",")))
    rows = read_rows(config.rootpath / path) if path else read_rows()
    if unknown_names := names - {row.name for row in rows}:
        row_names = ", ".join(row.name for row in rows)
        raise pytest.UsageError(
            f"--rows has unknown row {min(unknown_names)!r}; choose from {row_names}"
        )
    selected_rows = [row for row in rows if row.name in names] or rows
    config.pluginmanager.register(Selection(selected_rows, include_slow=not names))
    # Under xdist, only the controller receives the reports of all tests.
    if not (hasattr(config, "workerinput") or config.option.collectonly):
        config.pluginmanager.register(ResultCollector(selected_rows))


class Selection:
    def __init__(self, rows, include_slow):
        self._rows, self._include_slow = rows, include_slow

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not self._is_selected(item)])
        items[:] = filter(self._is_selected, items)
        # Run files with long timeouts first, so that no xdist worker idles at the end.
        timeouts = defaultdict(int)
        for item in items:
            timeouts[item.path] = max(timeouts[item.path], _get_timeout(item))
        items.sort(key=lambda item: -timeouts[item.path])

    def _is_selected(self, item):
        is_slow_selected = self._include_slow and item.get_closest_marker("slow")
        return bool(is_slow_selected) or any(row.matches_test(item.nodeid) for row in self._rows)


def _get_timeout(item):
    mark = item.get_closest_marker("timeout")
    return next(iter(mark.args), mark.kwargs.get("timeout", 0)) if mark else 0


class ResultCollector:
    def __init__(self, rows):
        self._rows, self._results, self._lines = rows, defaultdict(Result), []
        self._start_time = time.monotonic()

    def pytest_runtest_logreport(self, report):
        self._record_report(report).seconds += report.duration
        if report.when == "call":
            self._results[report.nodeid].passed = report.passed

    def pytest_collectreport(self, report):
        """Records a collection error as a failure, since the file may contain slow tests."""
        if not report.passed:
            self._record_report(report)

    def pytest_sessionfinish(self, session):
        seconds, exit_status = time.monotonic() - self._start_time, session.exitstatus
        is_complete = exit_status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._lines, all_passed = format_table(self._rows, self._results, seconds, is_complete)
        if not all_passed and exit_status == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_unconfigure(self):
        """Prints the table. This is the only hook that runs after pytest's summary line."""
        print("", *self._lines, sep="\n")

    def _record_report(self, report):
        result = self._results[report.nodeid]
        result.has_failed_phase |= not report.passed
        return result
