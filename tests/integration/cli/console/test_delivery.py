"""Tests overdue orders and descriptions in the console, the metrics and `show`."""

from orderlane import streams
from orderlane.cli.commands.queries import print_order_details
from tests.support.console import (
    extract_text,
    parse_html_table,
    parse_state_counts,
    run_console_server,
)
from tests.support.decisions import TERMS, build_decision, find_lane_for_partition, set_courier
from tests.support.deployment import wait_until
from tests.support.manual import read_doc_page

LANE = find_lane_for_partition(1)
STATE_DESCRIPTION, EDGE_DESCRIPTION = "Cooking <b>now</b>.", "Accepts <i>the</i> `<b>` offer."
LIFECYCLE = (
    read_doc_page("schemas/lifecycles/delivery.toml")
    .replace("The kitchen is preparing the order.", STATE_DESCRIPTION)
    .replace("The courier accepts the offer that `ALLOCATE` made.", EDGE_DESCRIPTION)
)


def build_cooking_order(order_id):
    root_fields = {"lifecycle": "delivery", "ready_at": "2024-05-01T12:20:00Z", **TERMS}
    actions = {
        "PLACE-ORDER": root_fields | {"attributes": {"floor": "3"}},
        "ACCEPT-ORDER": {},
        "START-COOKING": {},
        "ALLOCATE": {},
        "ACCEPT-OFFER": {},
    }
    return [
        build_decision(action, order_id, LANE, **action_fields)
        for action, action_fields in actions.items()
    ]


def test_overdue_order_is_reported_until_it_leaves_its_state(ns, endpoint, tmp_path, capsys):
    (lifecycle_path := tmp_path / "delivery.toml").write_text(LIFECYCLE)
    streams.init(lifecycle=lifecycle_path, settings=ns.settings)
    decisions = [
        set_courier(lane=LANE),
        *build_cooking_order("late"),
        *build_cooking_order("punctual"),
    ]
    assert {outcome.status for outcome in ns.send_and_process(decisions)} == {"applied"}
    for table in "order_rows", "open_order_rows":
        ns.execute_sql(f"""
            UPDATE {table}
            SET entered_at = extract(epoch FROM timestamptz '2024-05-01 12:00Z') * 1e6
            WHERE order_key = (SELECT order_key FROM order_rows WHERE order_id = 'late')
        """)

    with ns.run_worker_thread(metrics_port=endpoint.port), run_console_server(ns) as console:
        wait_until(lambda: endpoint.read_metric("overdue_orders", "partition") == {"0": 0, "1": 1})
        console.wait_for_text("ACCEPT-OFFER accepted, cooking, ready")
        overview = console.wait_for_text("1 order overdue.")
        assert 'href="/overdue"' in overview and parse_state_counts(overview)["cooking"] == 2
        assert overview.count('class="overdue" data-state=') == 1
        assert 'class="overdue" data-state="cooking"' in overview
        assert parse_html_table(console.fetch_page("/overdue"), "Overdue orders") == [
            [
                *("late", "cooking", "committed", f"default / {LANE}", "m", "c"),
                *("2024-05-01 12:00:00 UTC", "2024-05-01 13:00:00 UTC"),
            ]
        ]

        for path, query in ("/orders", {}), ("/party", {"kind": "courier", "id": "c"}):
            rows = parse_html_table(console.fetch_page(path, **query), "Orders")
            assert [row[:2] for row in rows] == [
                ["punctual", "cooking"],
                ["late", "cooking overdue"],
            ]

        order_page = console.fetch_page("/order", id="late")
        for page in overview, order_page:
            assert "<b>" not in page and "<i>" not in page
            assert "Cooking &lt;b&gt;now&lt;/b&gt;." in page and "Accepts &lt;i&gt;the" in page
            assert "`" not in page
        assert "<code>&lt;b&gt;</code> offer." in order_page
        for expected_text in (
            "late cooking overdue",
            "Delivery stage committed",
            "Ready 2024-05-01 12:20:00 UTC",
            "Overdue since 2024-05-01 13:00:00 UTC",
        ):
            assert expected_text in extract_text(order_page)
        assert "ACCEPT-OFFER →" not in order_page
        assert parse_html_table(order_page, "Attributes") == [["floor", "3"]]
        assert "overdue" not in console.fetch_page("/order", id="punctual").lower()

        print_order_details(streams.show("late", settings=ns.settings))
        output = " ".join(capsys.readouterr().out.split())
        assert f"committed 2024-05-01T12:20:00Z 2024-05-01T13:00:00Z {STATE_DESCRIPTION}" in output
        assert EDGE_DESCRIPTION in output and "floor 3" in output

        ns.send([build_decision("MARK-READY", "late", LANE)])
        console.wait_for_text("No order has exceeded", "/overdue")
        wait_until(lambda: "order overdue" not in console.fetch_page("/"))
