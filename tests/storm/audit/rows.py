"""Compares stored rows with the expected rows."""

from .report import DUPLICATED, INCONSISTENT, LOST, OTHER

OPERATION_COLUMNS = "tenant, lane, operation_id, order_id"
FACT_COLUMNS = f"""
    {OPERATION_COLUMNS}, status, reason, winner, state, version,
    kafka_partition, kafka_offset, sequence
"""


def fetch_rows(cursor, query):
    with cursor:
        cursor.execute(query)
        while rows := cursor.fetchmany(20_000):
            yield from rows


def compare_rows(report, description, kind, expected, rows, key_length=4):
    """Compares rows keyed by their first columns. A mismatch is a finding of `kind`."""
    missing_rows = dict(expected)
    for row in rows:
        key = row[:key_length]
        if key not in expected:
            report.add_finding(OTHER, f"{description} has no corresponding outcome", row)
        elif missing_rows.pop(key, None) is None:
            report.add_finding(DUPLICATED, f"{description} is stored twice", row)
        elif row[key_length:] != expected[key]:
            report.add_finding(
                kind, f"{description} differs from the outcomes", (row, expected[key])
            )
    for missing_row in missing_rows.items():
        report.add_finding(LOST, f"{description} is missing", missing_row)


def compare_sums(report, description, expected, rows):
    """Compares the sums of the last column, grouped by the other columns."""
    actual_sums = {}
    for row in rows:
        actual_sums[row[:-1]] = actual_sums.get(row[:-1], 0) + row[-1]
    for key in actual_sums.keys() | expected.keys():
        actual_sum, expected_sum = actual_sums.get(key, 0), expected.get(key, 0)
        if actual_sum != expected_sum:
            kind = (
                LOST
                if not actual_sum
                else DUPLICATED
                if actual_sum == 2 * expected_sum
                else INCONSISTENT
            )
            report.add_finding(
                kind,
                f"{description} is wrong",
                f"{key} has sum {actual_sum}, expected {expected_sum}",
            )
