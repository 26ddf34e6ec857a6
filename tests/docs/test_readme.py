"""Runs the README's examples on an uninitialised namespace."""

import os
import subprocess
import sys

from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.manual import (
    ROOT,
    extract_code_blocks,
    read_doc_page,
    run_console,
    split_doc_sections,
)


def test_readme_examples_produce_the_documented_output(empty_ns):
    environment = os.environ | {
        "ORDERLANE_HOME": str(empty_ns.servers.home),
        "ORDERLANE_NAMESPACE": empty_ns.name,
    }
    readme = read_doc_page("README.md")
    [console, http_console], [python], [query] = (
        extract_code_blocks(readme, language) for language in ("console", "python", "sql")
    )

    run_console(console, empty_ns, environment)
    subprocess.run([sys.executable, "-P", "-c", python], env=environment, check=True)

    def fetch_rows(query):
        return sorted(empty_ns.execute_sql(query.replace("orderlane.", f"{empty_ns.name}.")))

    assert dict(fetch_rows(query)) == {
        "customer": -2975,
        "merchant": 1875,
        "courier": 300,
        "platform": 625,
        "tax": 175,
        "hold": 0,
        "clearing": 0,
    }

    # The SQL reference's look-ups name the ids of examples/order.jsonl.
    empty_ns.send(ROOT / "examples" / "order.jsonl")
    lookup_queries = extract_code_blocks(
        split_doc_sections(read_doc_page("docs/reference/sql.md"))["Look-ups"], "sql"
    )
    empty_ns.send(
        [
            build_decision("F-CANCEL-C", "o-1"),
            *build_decisions(["F-SUBMIT"], "o-2", merchant_id="m-3", payment_ref="pi-81"),
            *build_decisions(MERCHANT_ACTIONS[1:], "o-2"),
            build_decision("ALLOCATE", "o-2", courier_id="c-7"),
            build_decision("PAY-IN", None, merchant_id="m-3", currency="EUR", amount=5),
        ]
    )
    empty_ns.wait_until_idle()
    assert [fetch_rows(lookup) for lookup in lookup_queries] == [
        [("o-1", "cancelled_customer", 2899), ("o-2", "ready", 3399)],
        [("o-1", "cancelled_customer"), ("o-2", "ready")],
        [("o-2", 1, "pending")],
        [("EUR", 5)],
        [("ready", 1)],
        [("stale", None, "k3")],
    ]

    run_console(http_console, empty_ns, environment)
