"""An open page reports an outage and recovers without a reload."""

import pytest
from playwright.sync_api import expect

from tests.support.console import OutageProxy, extract_text, run_console_server

HEALTHY_TEXT = "Healthy"


def test_console_reports_a_postgresql_outage_and_recovers(ns, page):
    with (
        ns.run_worker_thread(),
        OutageProxy(ns.settings.database) as proxy,
        run_console_server(ns, database=proxy.url) as console,
    ):
        page.goto(console.url)
        expect(page.locator("#messages")).to_contain_text(HEALTHY_TEXT)
        with proxy.simulate_outage():
            # Each check can report its own error before the server probe fails.
            expect(page.locator("#messages .error").first).to_contain_text("PostgreSQL")
            expect(page.locator("#partitions .badge")).to_have_text(["unknown"] * 2)
            for path in "/pending", "/dead-letters", "/search?q=o", "/order?id=o", "/balances.csv":
                response = console.get(path)
                assert response.status == 503
                assert "The database is unavailable" in extract_text(response.data.decode())
        expect(page.locator("#messages")).to_contain_text(HEALTHY_TEXT)
        console.wait_for_text("No ledger entries", "/balances")


def test_page_reports_a_console_outage_and_recovers(ns, page):
    banner = page.locator("#offline")
    with run_console_server(ns) as console:
        page.goto(console.url)
        expect(banner).to_be_hidden()
    expect(banner).to_contain_text("is unreachable")
    expect(banner).to_be_visible()
    with run_console_server(ns, port=console.port):
        expect(banner).to_be_hidden()
        # A reverse proxy returns its own error page when the console is down.
        page.route("**/*", lambda route: route.fulfill(status=502, body="Bad gateway"))
        expect(banner).to_be_visible()
        page.unroute_all(behavior="wait")
        expect(banner).to_be_hidden()


@pytest.mark.slow
def test_console_reports_a_kafka_outage_and_recovers(ns, page):
    with run_console_server(ns) as console:
        page.goto(console.url)
        expect(page.locator("#messages")).to_contain_text("No processor owns")
        ns.servers.kafka.stop()
        try:
            expect(page.locator("#messages")).to_contain_text("Kafka")
            assert "No waiting or parked operations" in console.fetch_page("/pending")
        finally:
            ns.servers.up()
        with ns.run_worker_thread():
            expect(page.locator("#messages")).to_contain_text(HEALTHY_TEXT)
