"""Tests the money, the rejections and the conflicts on an order's page."""

import pytest

from orderlane import streams
from orderlane.projector.queries import dead_letter_search
from orderlane.streams.kafka.clients import get_lane_partition
from tests.support.console import extract_text, find_elements, parse_html_table
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import Deployment
from tests.support.fault_injection import drop_namespace_schema
from tests.support.history import JSON_HEADERS
from tests.support.lifecycles import install_lifecycle_text
from tests.support.wire import encode_as_avro, encode_as_json

LONG_NOTE = "word " * 60 + "<end>"
LONG_OPERATION_ID = "é" * 40
GUARDED_LIFECYCLE = """
name = "guarded"

[states]
opened = { cleanup = "T-DROP" }
closed = { terminal = true }

[edges]
T-OPEN = { to = "opened", effects = ["hold"], when = "goods >= 100000", message = "Too small." }
T-DROP = { from = ["opened"], to = "closed", effects = ["release_hold"], overtakes = true }
"""


def build_charges(payer, payee, amount):
    return [{"code": "extra", "payer": payer, "payee": payee, "amount": amount}]


@pytest.fixture(scope="module")
def populated_namespace(servers, tmp_path_factory):
    submit, accept, *steps = build_decisions(HAPPY_PATH)
    refund = build_decision("REFUND", amount=500, payer="merchant", operation_id="refund")
    decisions = [
        set_courier(),
        submit,
        build_decision("AMEND", tip=0),
        build_decision("AMEND", charges=build_charges("platform", "customer", 9000)),
        accept | {"actor": "merchant", "merchant_id": "m"},
        *steps,
        refund,
        refund,
        refund | {"amount": 600},
        refund | {"order_id": "other"},
        build_decision("REFUND", amount=9000),
        build_decision("ADJUST", charges=build_charges("customer", "courier", 200)),
        build_decision("ADJUST", charges=build_charges("platform", "wallet", 700)),
        build_decision("ADJUST", charges=build_charges("customer", "platform", 10**15)),
        build_decision("F-SUBMIT", "open"),
        build_decision("F-CANCEL-C", "open", charges=build_charges("customer", "merchant", 9000)),
        build_decision("REFUND", "open", amount=123),
        submit
        | {"action": "T-OPEN", "lifecycle": "guarded", "order_id": "small"}
        | {"operation_id": "small"},
        build_decision("F-SUBMIT", "small", operation_id="second-attempt"),
        set_courier(1, "second"),
        *build_decisions(HAPPY_PATH[:4], "released"),
        build_decision("ALLOCATE", "released", courier_id="c"),
        build_decision("ALLOCATE", "released", courier_id="second", at="2024-05-01T12:00:00Z"),
        build_decision("F-CANCEL-M", "released", metadata={"note": LONG_NOTE}),
    ]
    with Deployment(servers) as ns:
        ns.init()
        install_lifecycle_text(ns, GUARDED_LIFECYCLE, tmp_path_factory.mktemp("lifecycle"))
        wrong_partition = 1 - get_lane_partition("mitte", 2)
        json_value = encode_as_json(refund | {"operation_id": "misrouted", "order_id": "open"})
        ns.produce(wrong_partition, [json_value], headers=JSON_HEADERS)
        ns.produce(wrong_partition, [encode_as_avro(refund | {"operation_id": LONG_OPERATION_ID})])
        ns.send_and_process(decisions)
        yield ns


def fetch_timeline(console, order_id):
    [timeline] = find_elements(console.fetch_page("/order", id=order_id), "ol", 'class="timeline"')
    return [extract_text(item) for item in find_elements(timeline, "li")]


def test_page_shows_totals_and_the_share_of_each_party(console):
    page = console.fetch_page("/order", id="o")

    assert (
        "Total 32.99 EUR Held 33.99 EUR Released 1.00 EUR Still held 0.00 EUR Captured 32.99 EUR "
        "Not yet settled 0.00 EUR Adjusted 2.00 EUR Refunded 5.00 EUR Customer paid, net 29.99 EUR"
    ) in extract_text(page)
    assert parse_html_table(page, "Shares") == [
        ["merchant m", "31.00", "0.00", "\u22125.00", "26.00"],
        ["courier c", "2.99", "2.00", "0.00", "4.99"],
        ["platform", "\u22121.00", "0.00", "0.00", "\u22121.00"],
    ]
    for kind, party_id in ("merchant", "m"), ("courier", "c"), ("customer", "u"):
        assert f"/party?kind={kind}&amp;tenant=default&amp;lane=mitte&amp;id={party_id}" in page


@pytest.mark.parametrize(
    ("order_id", "expected_texts"),
    [
        (
            "o",
            [
                "Held 33.99 EUR from customer u to hold",
                "Released 1.00 EUR from hold to customer u",
                "The customer's total would be \u221257.01 EUR.",
                "· sent by merchant m",
                "Refunded 5.00 EUR from merchant m to customer u",
                "different content. The first use was REFUND . refund",
                "This decision named the order other",
                "Refund amount 90.00 EUR exceeds the refundable amount 27.99 EUR.",
                "Adjusted 2.00 EUR from customer u to courier c",
                "The wallet would receive 7.00 EUR, but it has paid 0.00 EUR",
                "Adjusted would be 10,000,000,000,002.00 EUR",
            ],
        ),
        ("open", ["90.00 EUR would exceed the open hold, 33.99 EUR.", "requested 1.23 EUR"]),
        ("small", ["guard_failed : Too small."]),
        ("other", ["operation_conflict : An earlier decision"]),
    ],
)
def test_timeline_shows_amounts_guards_and_conflicts_in_order(console, order_id, expected_texts):
    timeline = fetch_timeline(console, order_id)

    assert all(" UTC" in item for item in timeline)
    remaining_items = iter(timeline)
    for text in expected_texts:
        assert any(text in item for item in remaining_items), (text, timeline)


def test_timeline_shows_released_couriers_recording_times_and_full_metadata(console):
    *earlier_items, reallocation, cancellation = fetch_timeline(console, "released")

    assert "Released courier c " in reallocation and "Released courier second" in cancellation
    assert "2024-05-01 12:00:00 UTC" in reallocation and "· recorded 20" in reallocation
    assert not any("Released courier" in item or "· recorded" in item for item in earlier_items)
    [details] = find_elements(console.fetch_page("/order", id="released"), "details")
    assert extract_text(details) == f"Full value of note {LONG_NOTE}"


def test_search_shows_conflicts_and_open_dead_letters(console, monkeypatch):
    page = console.fetch_page("/search", q="refund")
    assert [row[1] for row in parse_html_table(page, "Operations")] == ["applied"]
    assert [row[:3] for row in parse_html_table(page, "Operation conflicts")] == [
        ["REFUND", "rejected", "other"],
        ["REFUND", "rejected", "o"],
    ]
    for name in "misrouted", "open", LONG_OPERATION_ID:
        [row] = parse_html_table(console.fetch_page("/search", q=name), "Dead letters")
        assert row[1] == "wrong_partition" and name in console.fetch_page("/dead-letter", id=row[0])

    page = console.fetch_page("/search", q="misroute")
    assert "No match" in page and "2 open dead letters exist" in page
    monkeypatch.setattr(dead_letter_search, "MAX_SEARCHED_LETTERS", 1)
    page = console.fetch_page("/search", q=LONG_OPERATION_ID)
    assert "No match" in page and "covers only the oldest 1." in page


def test_conflicts_survive_a_rewind_and_a_restore(populated_namespace):
    ns, query = populated_namespace, "SELECT * FROM operation_conflicts ORDER BY sequence"
    rows = ns.execute_sql(query)
    assert [(row.operation_id, row.order_id) for row in rows] == [
        ("refund", "o"),
        ("refund", "other"),
    ]
    details = streams.show("o", settings=ns.settings)
    assert details.operation_conflicts == [row._asdict() for row in rows]

    ns.execute_sql("UPDATE partitions SET next_offset = 0")
    ns.process()
    assert ns.execute_sql(query) == rows

    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert ns.execute_sql(query) == rows

    ns.execute_sql("DELETE FROM conflict_rows WHERE order_id = 'other'")
    [difference] = streams.rebuild(settings=ns.settings).differences
    assert (difference.table, difference.kind) == ("conflict_rows", "missing")
