"""The console names each suspended or stopped server, and shows no stale value as current."""

import re
import time
from contextlib import ExitStack, suppress

import pytest

from orderlane.cli.console import sampler
from orderlane.cli.console.server import serve_console
from orderlane.schemas.errors import UnavailableError
from tests.support.console import (
    Console,
    extract_text,
    find_elements,
    parse_html_table,
    parse_state_counts,
    run_console_server,
)
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.postgres_faults import suspend_server

pytestmark = pytest.mark.slow

SERVER_NAMES = {"postgres": "PostgreSQL", "kafka": "Kafka"}
# Another check's error can name a server before that server's probe has failed.
PROBE_FAILURE = r"A request to {0} failed|{0} has not responded"


def wait_for_outage(console, expected_names):
    """Returns the overview once its messages name exactly the servers in `expected_names`."""

    def fetch_matching_page():
        page = console.fetch_page("/")
        text = " ".join(find_elements(page, "p", 'class="message error"(?=>)'))
        names = [name for name in SERVER_NAMES.values() if name in text]
        have_probes_failed = all(re.search(PROBE_FAILURE.format(name), text) for name in names)
        return names == expected_names and have_probes_failed and page

    page = wait_until(fetch_matching_page)
    assert "message ok" not in page
    assert [row[1] for row in parse_html_table(page, "Partitions")] == ["unknown"] * 2
    return page


@pytest.mark.parametrize(
    ("server_keys", "pause_seconds"),
    [(["postgres"], 30), (["kafka"], 0), (["postgres", "kafka"], 0)],
)
def test_a_suspended_server_is_named_and_the_counts_resume(ns, server_keys, pause_seconds):
    # This console has the default intervals, so a pause that scaled with the outage would time out.
    with ns.run_worker_thread(), serve_console(ns.settings, "127.0.0.1", 0, None) as url:
        console = Console(url)
        console.wait_for_text("Healthy")
        with ExitStack() as stack:
            for name in server_keys:
                stack.enter_context(suspend_server(getattr(ns.servers, name)))
            time.sleep(pause_seconds)
            page = wait_for_outage(console, [SERVER_NAMES[name] for name in server_keys])
        assert ('id="lifecycles" data-live class="outdated"' in page) == ("postgres" in server_keys)

        def is_recovered():
            page = console.fetch_page("/")
            assert "Start a processor" not in page
            return "Healthy" in page and sum(parse_state_counts(page).values()) == 1

        def try_send():
            # A resumed broker is fenced until it renews its session, so a request can time out.
            with suppress(UnavailableError):
                return ns.send([decision])

        decision = build_decision("F-SUBMIT")
        wait_until(try_send)
        wait_until(is_recovered)


def test_both_stopped_servers_are_named(ns):
    with run_console_server(ns) as console:
        console.wait_for_text("Start a processor")
        try:
            ns.servers.kafka.stop()
            ns.servers.postgres.stop()
            wait_for_outage(console, ["PostgreSQL", "Kafka"])
            assert "Kafka has no such group" not in console.fetch_page("/services")
        finally:
            ns.servers.up()
        assert "Start a processor" not in console.wait_for_text("A server has just recovered")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_sampler_thread_is_reported(ns, monkeypatch):
    def exit_thread(_):
        raise SystemExit

    with ns.run_worker_thread(), run_console_server(ns) as console:
        console.wait_for_text("Healthy")
        monkeypatch.setattr(sampler, "count_overdue_orders_by_state", exit_thread)
        page = console.wait_for_text("The console has not read the open order counts for")
    assert "Healthy" not in extract_text(page)
