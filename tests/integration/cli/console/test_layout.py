"""Checks every page's layout in Chromium, at desktop and phone width.

If CONSOLE_SCREENSHOT_DIRECTORY is set, a screenshot of each page is saved there.
"""

import os
import re
from pathlib import Path
from urllib.parse import unquote

import pytest
from playwright.sync_api import expect

from tests.integration.cli.console.layout_data import PAGES, populate_layout_data
from tests.support.console import run_console_server
from tests.support.deployment import Deployment

FIND_LAYOUT_DEFECTS = Path(__file__).with_name("find_layout_defects.js").read_text("utf-8")
SCREENSHOT_DIRECTORY = os.environ.get("CONSOLE_SCREENSHOT_DIRECTORY")


@pytest.fixture(scope="module")
def console(servers):
    with Deployment(servers) as ns:
        populate_layout_data(ns)
        with run_console_server(ns) as console:
            console.wait_for_text("parked operation")
            yield console


@pytest.mark.parametrize(
    ("width", "min_target_size", "color_scheme"),
    [
        (390, 44, "light"),
        pytest.param(1360, 0, "light", marks=pytest.mark.slow),
        pytest.param(360, 44, "dark", marks=pytest.mark.slow),
    ],
)
def test_no_page_has_a_layout_defect(console, browser, width, min_target_size, color_scheme):
    defects, errors = {}, []
    letter_id = re.search(r'href="/dead-letter\?id=([^"]+)"', console.fetch_page("/dead-letters"))[
        1
    ]
    pages = PAGES | {"dead-letter": ("/dead-letter", {"id": unquote(letter_id)})}
    viewport = {"width": width, "height": 844}
    with browser.new_context(viewport=viewport, color_scheme=color_scheme) as context:
        page = context.new_page()
        for event in "console", "pageerror":
            page.on(event, lambda error: errors.append(str(error)))
        for name, (path, query) in pages.items():
            status = page.goto(console.build_url(path, **query)).status
            expect(page.locator("[data-live=fast]")).to_have_count(0)
            if SCREENSHOT_DIRECTORY:
                file_name = f"{name}-{width}-{color_scheme}.png"
                page.screenshot(path=Path(SCREENSHOT_DIRECTORY, file_name), full_page=True)
            defects[name] = page.evaluate(FIND_LAYOUT_DEFECTS, min_target_size)
            if name == "overview" and width < 1000:
                states, partitions = map(page.locator, ("#lifecycles", "#partitions"))
                assert states.bounding_box()["y"] < partitions.bounding_box()["y"]
            if status != (404 if name == "not-found" else 200):
                defects[name].append(f"HTTP status {status}")
    report = "\n".join(f"{name}: {defect}" for name in defects for defect in defects[name])
    assert not report, report
    # Chromium logs the status of the page "not-found".
    assert ["404" in error for error in errors] == [True], errors


def test_layout_check_detects_each_defect(page):
    page.set_content("""
        <p style="width: 20px; overflow: hidden">clipped-identifier_with_suffix</p>
        <p style="width: 20px; overflow-wrap: anywhere">1,234.56</p>
        <p style="width: 5000px"><a href="/">link</a> 2027-01-01 10:00:00</p>
        <table><tr><td hidden>hidden</td><td>unlabelled</td></tr></table>
    """)
    defects = "\n".join(page.evaluate(FIND_LAYOUT_DEFECTS, 44))
    for expected in (
        *("scrolls horizontally", "overflow: clipped", "split amount", "touch target"),
        *("time without a zone", "hidden cell", "cell without a label"),
    ):
        assert expected in defects
