"""Runs every example of docs/how-to/money.md, and checks the figures that the page shows."""

import json
import re
from collections import Counter
from datetime import UTC, datetime

from tests.support.append_times import send_at_times
from tests.support.decisions import HAPPY_PATH, build_decision, set_courier
from tests.support.manual import extract_code_blocks, read_doc_page, run_console, split_doc_sections

OMITTED_ACTIONS = HAPPY_PATH[1 : HAPPY_PATH.index("F-PAY-OK")]
NOVEMBER, DECEMBER = datetime(2026, 11, 20, tzinfo=UTC), datetime(2026, 12, 7, 18, tzinfo=UTC)


def parse_decisions(section):
    """Returns the JSON objects in `section`. Each object begins at the start of a line."""
    text = "".join(extract_code_blocks(section, "json"))
    return [json.loads(part) for part in re.split(r"\n(?=\{)", text) if part]


def expand_example(section, root_fields):
    """Yields each decision of an example, with its documented postings or "None" if omitted."""
    shown_decisions = parse_decisions(section)
    order_id = shown_decisions[0]["order_id"]
    for action, postings in re.findall(r"^\| `([A-Z-]+)` \| (.*) \|$", section, re.MULTILINE):
        if action == "F-PAY-OK":
            for omitted_action in OMITTED_ACTIONS:
                fields = {"courier_id": "c-7"} if omitted_action == "ALLOCATE" else {}
                yield build_decision(omitted_action, order_id, **fields), "None"
        is_shown = shown_decisions and shown_decisions[0]["action"] == action
        fields = shown_decisions.pop(0) if is_shown else {"action": action, "order_id": order_id}
        defaults = root_fields if action == "F-SUBMIT" else {}
        yield {**build_decision(None, None), **defaults, **fields}, postings
    assert shown_decisions == []


def format_nets(postings):
    nets = Counter()
    for posting in postings:
        nets[posting.account] += posting.amount
    return ", ".join(f"{account} {net:+}" for account, net in nets.items() if net) or "None"


def test_examples_produce_the_documented_postings_statement_and_payouts(ns):
    page = read_doc_page("docs/how-to/money.md")
    sections = [section for section in split_doc_sections(page).values() if "```json" in section]
    [first_order] = parse_decisions(sections[0])
    root_fields = {name: first_order[name] for name in ("merchant_id", "currency", "lines")}
    examples = [list(expand_example(section, root_fields)) for section in sections]
    steps = [(set_courier(courier_id="c-7"), "None"), *(step for rows in examples for step in rows)]
    decisions = [decision for decision, _ in steps]
    acme_decisions = [fields | {"tenant": "acme"} for fields in decisions[: 1 + len(examples[0])]]
    send_at_times(ns, (NOVEMBER, acme_decisions), (DECEMBER, decisions))

    with ns.run_worker_thread():
        ns.wait_until_idle()
        outcomes = [outcome for outcome in ns.read_outcomes() if outcome.tenant == "default"]
        assert [
            (outcome.action, outcome.status, format_nets(outcome.postings)) for outcome in outcomes
        ] == [(decision["action"], "applied", postings) for decision, postings in steps]
        run_console("".join(extract_code_blocks(page, "console")), ns, ns.environment)

    assert len(examples) == 9
    assert ns.execute_sql("SELECT DISTINCT balance FROM balances") == [(0,)]
    assert ns.execute_sql(
        "SELECT captured + adjusted - refunded FROM orders WHERE order_id = 'o-2'"
    ) == [(0,)]
