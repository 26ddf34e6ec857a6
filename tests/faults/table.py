"""The rows of the fault campaign, and its table of results."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

CATALOGUE = Path(__file__).with_name("catalogue.toml")


@dataclass
class Result:
    """The result of one test, including its setup and teardown."""

    passed: bool = False
    has_failed_phase: bool = False
    seconds: float = 0

    @property
    def has_succeeded(self):
        """Whether the test passed in every phase. False for a skipped or interrupted test."""
        return self.passed and not self.has_failed_phase


@dataclass(frozen=True)
class Row:
    name: str
    fault: str
    invariant: str
    tests: list[str]

    def matches_test(self, test):
        return test.removeprefix("tests/").startswith(tuple(self.tests))

    def filter_results(self, results):
        return [result for test, result in results.items() if self.matches_test(test)]

    def find_missing_tests(self, tests):
        """Returns the entries of `self.tests` that match no node id in `tests`."""
        test_ids = [test.removeprefix("tests/") for test in tests]
        return [name for name in self.tests if not any(test.startswith(name) for test in test_ids)]

    def has_passed(self, results):
        row_results = self.filter_results(results)
        return (
            bool(row_results)
            and not self.find_missing_tests(results)
            and all(result.has_succeeded for result in row_results)
        )


def read_rows(path=CATALOGUE):
    return [Row(name, **fields) for name, fields in tomllib.loads(path.read_text()).items()]


def format_table(rows, results, seconds, is_complete):
    """Returns the table's lines, with the summary last, and whether every test passed.

    `is_complete` is false for an aborted run.
    """
    cells = [("ROW", "FAULT", "WHAT MUST HOLD", "TESTS", "RESULT", "SECONDS")]
    for row in rows:
        cells.append(
            _build_cells(
                row.name,
                row.fault,
                row.invariant,
                row.filter_results(results),
                row.has_passed(results),
            )
        )
    unlisted_results = [
        result
        for test, result in results.items()
        if not any(row.matches_test(test) for row in rows)
    ]
    if unlisted_results:
        has_passed = all(result.has_succeeded for result in unlisted_results)
        cells.append(
            _build_cells(
                "slow", "The other tests marked `slow`", "Each passes", unlisted_results, has_passed
            )
        )
    missing_lines = [
        f"{row.name}: no test ran for {name}"
        for row in rows
        for name in row.find_missing_tests(results)
    ]

    passed_rows = sum(row.has_passed(results) for row in rows)
    passed_tests = sum(result.has_succeeded for result in results.values())
    all_passed = is_complete and passed_rows == len(rows) and passed_tests == len(results)
    total = (
        f"{_format_result(all_passed)}: {passed_rows} of {len(rows)} faults survived, "
        f"{passed_tests} of {len(results)} tests passed, in {seconds:.0f} s"
    )
    return [*_align_columns(cells), *missing_lines, total], all_passed


def _build_cells(name, fault, invariant, results, has_passed):
    count = f"{sum(result.has_succeeded for result in results)}/{len(results)}"
    return (
        name,
        fault,
        invariant,
        count,
        _format_result(has_passed),
        f"{sum(result.seconds for result in results):.0f}",
    )


def _format_result(has_passed):
    return "passed" if has_passed else "FAILED"


def _align_columns(cells):
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        yield "  ".join(
            map(format, line, map("{}{}".format, "<<<><>", widths, strict=False), strict=False)
        )
