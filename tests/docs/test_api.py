"""Runs the examples of docs/how-to/api.md, and checks its limits against the code."""

from orderlane import streams
from orderlane.streams.api import limits
from tests.support.api import SECRET, run_api_thread
from tests.support.manual import extract_code_blocks, read_doc_page, run_console, split_doc_sections

PAGE = read_doc_page("docs/how-to/api.md")
UNIT_BYTES = {"": 1, "KiB": 2**10, "MiB": 2**20}


def parse_quantity(cell):
    number, _, unit = cell.strip().partition(" ")
    return int(number.replace(",", "")) * UNIT_BYTES[unit]


def test_examples_produce_the_documented_output(empty_ns):
    ns = empty_ns
    streams.init(1, lifecycle="delivery", settings=ns.settings)
    environment = ns.environment | {"ORDERLANE_API_SECRET": SECRET}

    with ns.run_worker_thread(partitions=[0]), run_api_thread(ns) as api:
        run_console("".join(extract_code_blocks(PAGE, "console")), ns, environment, api.url)

    assert ns.execute_sql("SELECT order_id, state FROM orders") == [("o-1", "accepted")]


def test_limit_table_matches_the_code():
    lines = split_doc_sections(PAGE)["Limits"].splitlines()
    rows = [line.split("|")[1:5] for line in lines if line.startswith("|")][2:]

    assert {
        name.strip().lower(): [parse_quantity(cell) for cell in cells if cell.strip()]
        for name, *cells in rows
    } == {
        "body": [limits.MAX_BODY_BYTES, limits.MAX_PARTY_BODY_BYTES],
        "url and headers": [limits.MAX_HEADER_BYTES],
        "decisions in a batch": [limits.MAX_BATCH_DECISIONS],
        "connections": [limits.MAX_CONNECTIONS],
        **{
            quota.name: [quota.limit, quota.tenant_limit, quota.party_limit]
            for quota in vars(limits.Quotas()).values()
        },
    }
