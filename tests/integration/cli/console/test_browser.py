"""Tests the console's pages in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.integration.cli.console.sample_data import ESCAPED_HTML_ID, HTML_ID, LANE, LONG_ID
from tests.support.console import parse_html_table, parse_state_counts, run_console_server
from tests.support.decisions import HAPPY_PATH, MERCHANT_ACTIONS, build_decisions
from tests.support.deployment import wait_until

ALL_TIME = {"from": "2020-01-01", "to": "2999-01-01"}


@pytest.fixture(scope="module")
def page_urls(console):
    """Returns a URL for each page type, with worst-case content."""
    console.wait_for_text("No processor owns")
    return [
        *(console.build_url(path) for path in ("/", "/pending", "/dead-letters")),
        *(console.build_url(path) for path in ("/orders", "/services")),
        console.build_url("/party", kind="merchant", tenant=HTML_ID, lane=HTML_ID, id=HTML_ID),
        console.build_url("/balances", **ALL_TIME),
        *(console.build_url("/search", q=name) for name in (HTML_ID, LONG_ID)),
        *(
            console.build_url("/order", id=name)
            for name in ("full", "parked-order", HTML_ID, LONG_ID)
        ),
    ]


def load_page(page, url):
    page.goto(url)
    expect(page.locator("[data-live=fast]")).to_have_count(0)


def submit_search(page, console, name):
    page.goto(console.build_url("/pending"))
    page.get_by_role("searchbox").fill(name)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.content()


@pytest.mark.slow
def test_overview_updates_without_a_reload(ns, page):
    def get_chart_heights(chart):
        script = "lines => lines.flatMap(line => [...line.points].map(point => 100 - point.y))"
        return page.locator(f"[aria-label={chart}] polyline").evaluate_all(script)

    def is_consistent_with_database():
        content = page.content()
        states = dict(ns.execute_sql("SELECT state, count(*) FROM orders GROUP BY 1"))
        partitions = ns.execute_sql("""
            SELECT kafka_partition::text, 'running' AS state, lease_owner, next_offset::text,
                '0' AS lag, '0' AS outbox
            FROM partitions ORDER BY 1
        """)
        displayed_counts = {
            state: count for state, count in parse_state_counts(content).items() if count
        }
        return (
            displayed_counts == states
            and [tuple(row[:6]) for row in parse_html_table(content, "Partitions")] == partitions
        )

    with run_console_server(ns) as console:
        page.goto(console.url)
        page.evaluate("window.neverReloaded = true")
        expect(page.locator("#messages")).to_contain_text("No processor owns any partition")
        ns.send(
            [
                step
                for index in range(4)
                for step in build_decisions(MERCHANT_ACTIONS[: index + 1], f"o{index}", f"l{index}")
            ]
        )
        ns.send(build_decisions(["F-SUBMIT", "F-CANCEL-C"], "ended"))
        lag = sum(partition.lag for partition in ns.get_status())
        expect(page.locator("[aria-label=Lag] .figure")).to_have_text(f"{lag} records")
        # The axis maximum is 20.
        assert max(get_chart_heights("Lag")) == pytest.approx(100 * lag / 20)
        assert not any(get_chart_heights("Throughput"))
        with ns.run_worker_thread():
            ns.wait_until_idle()
            expect(page.locator("#messages")).to_contain_text("Healthy")
            wait_until(is_consistent_with_database)
        assert any(get_chart_heights("Throughput"))
        assert page.evaluate("window.neverReloaded")


@pytest.mark.parametrize("search_text", ["full", " full "])
def test_order_id_search_redirects_to_the_order_page(console, page, search_text):
    submit_search(page, console, search_text)
    expect(page.locator("h1")).to_have_text("full Settled", ignore_case=True)


def test_operation_id_search_shows_the_outcome_and_links_the_order(console, page):
    [row] = parse_html_table(submit_search(page, console, "too-late"), "Operations")
    assert row[:3] == ["F-CANCEL-C", "stale", "full"]
    page.get_by_role("link", name="full").click()
    expect(page.locator(".timeline")).to_contain_text("too-late")


@pytest.mark.parametrize(("kind", "name"), [("merchant", "m"), ("courier", "c")])
def test_party_id_search_lists_its_orders(populated_namespace, console, page, kind, name):
    content = submit_search(page, console, name)
    party_orders = populated_namespace.execute_sql(
        f"SELECT order_id, state FROM orders WHERE {kind}_id = %s", name
    )
    assert (
        {tuple(row[:2]) for row in parse_html_table(content, "Related orders")}
        == set(party_orders)
        != set()
    )
    assert {row[0] for row in parse_html_table(content, "Parties")} == {kind}


def test_order_page_shows_timeline_ledger_and_deliveries(populated_namespace, console, page):
    page.goto(console.build_url("/order", id="full"))
    actions = page.locator(".timeline li > p:first-child > strong").all_inner_texts()
    assert actions == [*HAPPY_PATH[:2], "F-CANCEL-C", *HAPPY_PATH[2:], "REFUND"]
    expect(page.locator(".timeline li.rejected")).to_contain_text(
        "exceeds_order: Refund amount 10,000.00 EUR exceeds the refundable amount 33.99 EUR."
    )
    page.locator(".timeline li.stale").get_by_role("link").click()
    expect(page.locator(":target")).to_contain_text("full-F-MERCHANT-ACCEPT")
    assert parse_html_table(page.content(), "Ledger") == [
        ["F-SUBMIT", "customer u", "hold", "33.99"],
        ["F-PAY-OK", "hold", "clearing", "33.99"],
        *(
            ["F-SETTLE", *movement]
            for movement in populated_namespace.execute_sql("""
                SELECT CASE WHEN amount > 0 THEN 'clearing' ELSE account END,
                    CASE WHEN amount > 0 THEN concat_ws(' ', account, party) ELSE 'clearing' END,
                    round(abs(amount) / 100.0, 2)::text
                FROM ledger_entries WHERE operation_id = 'full-F-SETTLE' AND account <> 'clearing'
                ORDER BY ordinal
            """)
        ),
    ]
    attempts = populated_namespace.execute_sql("""
        SELECT attempt::text, courier_id, assignment, leg FROM deliveries WHERE order_id = 'full'
    """)
    assert [
        tuple(row[:4]) for row in parse_html_table(page.content(), "Delivery attempts")
    ] == attempts


def test_pages_support_keyboard_navigation(console, page):
    def tab_to_element(label):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == label:
                assert (
                    page.evaluate("getComputedStyle(document.activeElement).outlineWidth") == "2px"
                )
                return
        pytest.fail(f"Tab never reaches {label}")

    def follow_link(label):
        tab_to_element(label)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    page.goto(console.url)
    follow_link("Skip to the content")
    expect(page.locator("main")).to_be_focused()
    page.keyboard.type("/m")
    follow_link("Search")
    follow_link("full")
    expect(page.locator("h1")).to_contain_text("full")
    follow_link("Balances")
    tab_to_element("Export CSV")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert "minor_units" in download.value.path().read_text(encoding="utf-8")


def test_refresh_preserves_the_focus(console, page):
    console.wait_for_text("parked operation")
    page.goto(console.url)
    # Other messages can appear before this link's message, so do not select the link by position.
    link = page.locator("#messages a[href='/pending']")
    link.focus()
    plot = page.locator("#charts").inner_html()
    wait_until(lambda: page.locator("#charts").inner_html() != plot)
    assert link.evaluate("link => link === document.activeElement")


def test_pages_cause_no_external_request_error_or_script_injection(console, page_urls, page):
    requested_urls, errors = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda error: errors.append(error))
    for url in page_urls:
        load_page(page, url)
        assert page.locator("main img, [onerror]").count() == 0, url
        assert "\u202e" not in page.locator("body").inner_text() + page.title(), url
    assert errors == []
    assert console.build_url("/static/console.js") in requested_urls
    assert [url for url in requested_urls if not url.startswith(f"{console.url}/")] == []


def test_html_in_ids_is_escaped_and_links_resolve(console, page):
    submit_search(page, console, HTML_ID)
    # The search box holds the raw id, so repeating the search gives the same results.
    assert page.get_by_role("searchbox").input_value() == HTML_ID
    page.get_by_role("region", name="Orders", exact=True).get_by_role("link").first.click()
    expect(page).to_have_title(f"{ESCAPED_HTML_ID} · Orderlane")
    expect(page.locator(".timeline")).to_contain_text(f"{ESCAPED_HTML_ID}: {ESCAPED_HTML_ID}")
    assert parse_html_table(page.content(), "Lines")[0][0] == ESCAPED_HTML_ID


def test_balances_form_preserves_submitted_values(console, page):
    load_page(page, console.build_url("/balances", lane=HTML_ID, **ALL_TIME))
    page.get_by_label("Account").first.select_option("merchant")
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()
    expect(page.locator("[data-live=fast]")).to_have_count(0)
    assert page.get_by_label("Lane").input_value() == HTML_ID
    assert [row[0] for row in parse_html_table(page.content(), "By account")] == ["merchant"]
    assert LANE not in page.locator("#totals").inner_text()
