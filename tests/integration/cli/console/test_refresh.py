"""Tests the live refresh, the ages and the copy button in Chromium."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.chromium import INSECURE_HOST
from tests.support.console import run_console_server

TOKEN = "0123456789abcdef"
HEALTHY_MESSAGE = '<p class="message ok">Healthy</p>'


@pytest.fixture
def serve_regions(console, page):
    """Returns a function that sets the live content of the page's next responses."""
    layout = console.fetch_page("/pending")
    prefix = layout[: layout.index("</p>", layout.index('id="offline"'))]
    response = {}

    def serve_regions(content):
        body = f'{prefix}</p><div id="region" data-live>{content}</div></main>'
        response.update(body=body, content_type="text/html")

    page.route(f"{console.url}/", lambda route: route.fulfill(**response))
    return serve_regions


def test_refresh_preserves_focus_selection_details_and_scroll(console, page, serve_regions):
    def serve_version(messages, count, keys):
        items = "".join(
            f'<li data-key="{key}"><details><summary>{key}</summary>{count}</details></li>'
            for key in keys
        )
        link = f'<p class="message">{count} parked <a href="/pending">Show</a></p>'
        text = f'<p id="text">selected text, {count} operations</p>'
        serve_regions(f"{messages}{link}{text}<ul>{items}</ul>{'<br>' * 200}")

    serve_version("", 1, "ab")
    page.goto(console.url)
    page.locator("[data-key=b] summary").click()
    link = page.get_by_role("link", name="Show").element_handle()
    link.focus()
    page.evaluate("getSelection().setBaseAndExtent(text.firstChild, 0, text.firstChild, 8)")
    page.evaluate("scrollTo(0, 1000)")
    serve_version('<p class="message error">Down <a href="/services">Services</a></p>', 22, "cba")
    expect(page.locator("summary")).to_have_text(["c", "b", "a"])
    expect(page.locator("#region > p")).to_have_text(
        ["Down Services", "22 parked Show", "selected text, 22 operations"]
    )
    assert link.evaluate("link => link === document.activeElement")
    assert page.evaluate("getSelection().toString()") == "selected"
    assert page.locator("details[open] summary").all_inner_texts() == ["b"]
    assert page.evaluate("scrollY") >= 1000
    serve_regions(HEALTHY_MESSAGE)
    expect(page.locator("#region")).to_be_focused()


def test_failed_refresh_hides_health_and_ages_advance(console, page, serve_regions):
    serve_regions(f'{HEALTHY_MESSAGE}<p id="age"><span data-age="60">60 s ago</span></p>')
    now = datetime.now(UTC)
    page.clock.set_fixed_time(now)
    page.goto(console.url)
    banner, health = page.locator("#offline"), page.get_by_text("Healthy")
    error_page = console.get("/order", id="x" * 1001).data
    for fail_request, expected_cause in [
        (lambda route: route.abort(), "is unreachable"),
        (lambda route: route.fulfill(status=200, body="Sign in"), "HTTP status 200"),
        (lambda route: route.fulfill(status=503, body=error_page), "has 1,001 characters"),
    ]:
        expect(health).to_be_visible()
        page.route("**/*", fail_request)
        expect(banner).to_contain_text(expected_cause)
        expect(health).to_be_hidden()
        page.clock.set_fixed_time(now := now + timedelta(minutes=5))
        expect(page.locator("#age")).to_have_text("6 min ago")
        expect(banner).to_contain_text("5 min ago")
        page.unroute("**/*", fail_request)
        expect(banner).to_be_hidden()
        expect(page.locator("#age")).to_have_text("60 s ago")


@pytest.mark.parametrize("host", [pytest.param("127.0.0.1", marks=pytest.mark.slow), INSECURE_HOST])
def test_copy_button_copies_the_command(populated_namespace, page, host):
    page.set_extra_http_headers({"Authorization": f"Bearer {TOKEN}"})
    with run_console_server(populated_namespace, TOKEN) as console:
        page.goto(f"http://{host}:{console.port}/pending")
        assert page.evaluate("isSecureContext") == (host != INSECURE_HOST)
        command = page.locator(".command").first.text_content()
        assert command.startswith("orderlane ")
        page.evaluate("""() => {
            window.labels = [];
            const button = document.querySelector(".copy");
            new MutationObserver(() => labels.push(button.textContent))
                .observe(button, { childList: true });
        }""")
        page.locator(".copy").first.click()
        page.wait_for_function("() => labels.includes('Copied')")
        page.get_by_role("searchbox").press("Control+V")
        expect(page.get_by_role("searchbox")).to_have_value(command)
