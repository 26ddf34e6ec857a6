"""Runs the examples of docs/how-to/retention.md, and the queries on archived orders in sql.md."""

import re

import duckdb
import pytest

from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.manual import extract_code_blocks, read_doc_page, run_console, split_doc_sections

SQL_SECTIONS = split_doc_sections(read_doc_page("docs/reference/sql.md"))


def run_queries(ns, title):
    """Returns the result of each query in the section `title`, for a period that includes now."""
    text = SQL_SECTIONS[title].replace("orderlane.", "").replace("2027-01-01Z", "2100-01-01Z")
    return [ns.execute_sql(query) for query in extract_code_blocks(text, "sql")]


@pytest.mark.slow
def test_retention_examples_produce_the_documented_output(ns, tmp_path, capsys):
    page = read_doc_page("docs/how-to/retention.md").replace("/srv/", f"{tmp_path}/")
    page = re.sub(r"(--keep|--older-than) \d+d", r"\1 0s", page)
    *retention_blocks, erase_block = extract_code_blocks(page, "console")
    ns.send_and_process([set_courier(), *build_decisions(HAPPY_PATH)])
    *_, expected_trial_balance = run_queries(ns, "Month end")

    with ns.run_worker_thread():
        run_console("".join(retention_blocks), ns, ns.environment)
        root_edge = build_decision("F-SUBMIT", "erased", customer_id="u-9")
        [[last_posted_at]], differences = run_queries(ns, "Archived orders")
        *_, trial_balance = run_queries(ns, "Month end")
        ns.send([root_edge, build_decision("F-CANCEL-C", "erased")], wait=True)
        run_console(erase_block, ns, ns.environment)

    assert last_posted_at is not None and differences == []
    assert trial_balance == expected_trial_balance != []
    assert ns.execute_sql("SELECT order_id, customer_id FROM orders") == [("erased", None)]
    [archive_query] = extract_code_blocks(page, "sql")
    assert duckdb.sql(archive_query).fetchall() == [("default", "mitte", "m", "EUR", 3100)]

    [verification] = extract_code_blocks(page, "python")
    exec(verification, {})
    assert capsys.readouterr().out.endswith("verified batches: 1\n")
    [damaged_file] = tmp_path.glob("archive/ledger_entries/*.parquet")
    damaged_file.write_bytes(damaged_file.read_bytes()[::-1])
    with pytest.raises(SystemExit, match=f"{damaged_file} is damaged"):
        exec(verification, {})
    damaged_file.unlink()
    with pytest.raises(FileNotFoundError, match=damaged_file.name):
        exec(verification, {})
