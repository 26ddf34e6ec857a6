"""Provides module-scoped fixtures: a populated namespace, a console and a browser."""

import pytest
from playwright.sync_api import expect

from tests.integration.cli.console.sample_data import populate_namespace
from tests.support.chromium import launch_chromium
from tests.support.console import run_console_server
from tests.support.deployment import Deployment

TIMEOUT_MS = 90_000  # The timeout is long because it only detects hangs.


@pytest.fixture(scope="module")
def populated_namespace(servers):
    with Deployment(servers) as ns:
        populate_namespace(ns)
        yield ns


@pytest.fixture(scope="module")
def console(populated_namespace):
    with run_console_server(populated_namespace) as console:
        yield console


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        # Speed up the page's timers by a factor of 10.
        context.add_init_script(
            "{ const original = setTimeout; setTimeout = (task, ms) => original(task, ms / 10); }"
        )
        yield context.new_page()
