"""Serves the console in this process, and parses its pages."""

import html
import re
import socket
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch
from urllib.parse import urlencode

import urllib3

from orderlane.cli.console import balances, sampler
from orderlane.cli.console.server import serve_console
from tests.support.deployment import wait_until
from tests.support.proxy import DatabaseProxy


class Console:
    def __init__(self, url):
        self.url = url.rstrip("/")
        self.port = int(self.url.rpartition(":")[2])

    def build_url(self, path, **query):
        return self.url + path + (f"?{urlencode(query)}" if query else "")

    def get(self, path, method="GET", headers=None, **query):
        url = self.build_url(path, **query)
        # A pooled connection can be reused just as the server's keep-alive timeout closes it.
        headers = {"Connection": "close", **(headers or {})}
        return urllib3.request(method, url, headers=headers, timeout=90, retries=False)

    def fetch_page(self, path, **query):
        response = self.get(path, **query)
        assert response.status == 200, extract_text(response.data.decode())
        return response.data.decode()

    def wait_for_text(self, expected_text, path="/", **query):
        """Polls `path` until its text contains `expected_text`, and returns the page."""
        return wait_until(
            lambda: expected_text in extract_text(page := self.fetch_page(path, **query)) and page
        )


@contextmanager
def run_console_server(ns, token=None, port=0, **settings):
    """Serves the console with a short sampling interval and a short ledger cache TTL."""
    with (
        patch.multiple(sampler, SAMPLE_INTERVAL_SECONDS=0.2, COUNT_PAUSE_FACTOR=0),
        patch.object(balances, "CACHE_TTL_SECONDS", 5),
        serve_console(replace(ns.settings, **settings), "127.0.0.1", port, token) as url,
    ):
        yield Console(url)


def extract_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def find_elements(markup, tag, attribute_pattern=""):
    """Returns the inner HTML of each matching `tag` element. The elements must not be nested."""
    return re.findall(rf"<{tag}\b[^>]*{attribute_pattern}[^>]*>(.*?)</{tag}>", markup, re.DOTALL)


def parse_html_table(markup, label):
    """Returns the cell texts of the table named `label`, without the header row."""
    [region] = find_elements(markup, "div", f'role="region" aria-label="{label}"')
    rows = find_elements(region, "tr")[1:]
    return [[extract_text(cell) for cell in find_elements(row, "t[hd]")] for row in rows]


def parse_state_counts(markup):
    pattern = r'data-state="([^"]*)".*?(?:class="count"|<dd)>([\d,]+)<'
    return {
        state: int(count.replace(",", ""))
        for state, count in re.findall(pattern, markup, re.DOTALL)
    }


class OutageProxy(DatabaseProxy):
    """A PostgreSQL proxy that drops and rejects connections inside `simulate_outage()`."""

    def __init__(self, url):
        self._clients, self._is_down = [], False
        super().__init__(url)

    @contextmanager
    def simulate_outage(self):
        with self._lock:
            self._is_down = True
            for client in self._clients:
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            self._is_down = False

    def _serve_connection(self, client):
        with self._lock:
            if self._is_down:
                client.close()
                return
            self._clients.append(client)
        super()._serve_connection(client)
