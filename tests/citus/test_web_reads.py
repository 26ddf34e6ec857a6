"""The API and the console respond on Citus as on one server, with the documented read-only role."""

import html
import re
from contextlib import ExitStack
from dataclasses import replace

import pytest

from orderlane.cli.console import keyset_paging, order_pager
from orderlane.cli.console.pages import dead_letters, pending
from orderlane.cli.console.pages import order_list as order_list_page
from orderlane.cli.console.server import serve_console
from orderlane.projector.queries import order_list, search
from tests.support import history
from tests.support.api import run_api_thread
from tests.support.archives import run_archive
from tests.support.citus import create_role
from tests.support.console import Console, parse_state_counts
from tests.support.decisions import (
    HAPPY_PATH,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.deployment import Deployment, wait_until

LANES = [*history.LANES, find_lane_for_partition(1, prefix="second")]
PERIOD_QUERY = "from=2020-01-01&to=2099-01-01"
_AGE_PATTERN = re.compile(r'data-age="[^"]*">[^<]*|As of <time.*?</time>')
_NEXT_LINK_PATTERN = re.compile(r'href="(?:/[a-z-]+)?(\?[^"]*\b(?:cursor|after)=[^"]*)"')


def generate_round(index):
    """Yields an order for each lane. Every lane uses the same order ids and party ids."""
    parties = {"merchant_id": "chain", "customer_id": "regular", "payment_ref": "shared"}
    for lane in LANES:
        decisions = build_decisions(
            HAPPY_PATH[: (1, 5, len(HAPPY_PATH))[index % 3]], f"o{index}", lane
        )
        decisions[0] |= {**parties, "operation_id": f"root-{index}"}
        for decision in decisions:
            yield decision | ({"courier_id": "roamer"} if decision["action"] == "ALLOCATE" else {})
        yield decisions[0] | {"tip": 1}  # This decision is an operation conflict.


@pytest.fixture(scope="module")
def deployments(servers, tmp_path_factory):
    """Yields a namespace and a database address for Citus, and for a restore on one server."""
    with Deployment(servers) as ns, Deployment(servers, is_local=True, name=ns.name) as local_ns:
        watcher_url = create_role(ns, "watcher", "SELECT")
        ns.init()
        with ns.run_worker_thread():
            ns.send(history.create_ledger_decisions(LANES[0]), wait=True)
            run_archive(ns, tmp_path_factory.mktemp("archive"))
        history.run_first_phase(ns)
        ns.send(set_courier(99, "roamer", lane) for lane in LANES)
        ns.send(history.create_ledger_decisions(LANES[1]))
        for index in range(7):  # Separate sends interleave the partitions' append times.
            ns.send(generate_round(index))
        ns.process()
        local_ns.init()
        local_ns.process()
        limits = '[{"lifecycle": "food", "state": "submitted", "seconds": 0}]'
        for deployment in ns, local_ns:
            deployment.execute_sql("UPDATE configurations SET overdue_limits = %s", limits)
            deployment.execute_sql("""
                UPDATE open_order_rows p SET state = o.state, entered_at = o.entered_at
                FROM order_rows o
                WHERE (o.order_key, o.kafka_partition) = (p.order_key, p.kafka_partition)
            """)
        yield (ns, watcher_url), (local_ns, local_ns.settings.database)


@pytest.fixture(scope="module")
def apis(deployments):
    with ExitStack() as stack:
        yield [
            stack.enter_context(run_api_thread(ns, settings=replace(ns.settings, database=url)))
            for ns, url in deployments
        ]


@pytest.fixture(scope="module")
def consoles(deployments):
    servers = (
        serve_console(replace(ns.settings, database=url), "127.0.0.1", 0, None)
        for ns, url in deployments
    )
    with ExitStack() as stack:
        yield [Console(stack.enter_context(server)) for server in servers]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Makes every limit smaller than the data, so that a limit applied per shard is detected."""
    for module in keyset_paging, order_pager, pending, dead_letters:
        monkeypatch.setattr(module, "PAGE_SIZE", 4)
    monkeypatch.setattr(order_list, "MAX_SCANNED_ORDERS", 12)
    monkeypatch.setattr(order_list, "MAX_COUNTED_ORDERS", 18)
    monkeypatch.setattr(order_list_page, "MAX_OVERDUE_ORDERS", 4)
    monkeypatch.setattr(order_list_page, "_get_sampled_total", lambda *_: None)
    monkeypatch.setattr(search, "MAX_SEARCH_RESULTS", 3)
    monkeypatch.setattr(search, "_MAX_RECENT_ORDERS", 9)


def fetch_api_pages(api, parameters):
    pages = [api.get("/v1/orders", limit=3, **parameters).json()]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(api.get("/v1/orders", limit=3, cursor=cursor, **parameters).json())
    return pages


def fetch_console_pages(console, url):
    """Returns the status and body of `url` and of each following page, without the current time."""
    pages, path = [], url.partition("?")[0]
    while url:
        response = console.get(url)
        body = _AGE_PATTERN.sub("", response.data.decode())
        pages.append((response.status, body.splitlines()))
        link = _NEXT_LINK_PATTERN.search(body)
        url = link and path + html.unescape(link[1])
    return pages


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"lane": LANES[1]},
        {"active": True},
        {"state": "settled"},
        {"merchant_id": "chain", "active": False},
        {"courier_id": "roamer"},
        {"customer_id": "regular"},
        {"payment_ref": "shared", "lane": LANES[0]},
    ],
    ids=lambda parameters: "-".join(parameters) or "all",
)
def test_order_lists_have_equal_pages_and_cursors(apis, parameters):
    pages, expected_pages = (fetch_api_pages(api, parameters) for api in apis)

    assert len(expected_pages) > 1
    assert pages == expected_pages


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        (f"{LANES[1]}/orders/amended", 200),
        (f"{LANES[0]}/orders/amended", 410),
        (f"{LANES[2]}/orders/amended", 404),
        (f"{LANES[1]}/operations/amended.AMEND", 200),
        (f"{LANES[1]}/operations/stuck-F-MERCHANT-ACCEPT", 200),
        (f"{LANES[1]}/operations/unknown", 404),
        (f"{LANES[0]}/merchants/chain", 200),
        (f"{LANES[2]}/couriers/roamer", 200),
        (f"{LANES[1]}/merchants/shop/statement?{PERIOD_QUERY}", 200),
        (f"{LANES[1]}/couriers/rider/statement?{PERIOD_QUERY}", 200),
    ],
)
def test_lane_requests_have_equal_responses(apis, path, expected_status):
    response, expected = (api.get(f"/v1/lanes/{path}") for api in apis)

    assert (response.status_code, expected.status_code) == (expected_status, expected_status)
    assert response.json() == expected.json()


@pytest.mark.parametrize(
    ("url", "expected_status"),
    [
        ("/orders", 200),
        ("/orders?sort=oldest&merchant=chain&status=finished", 200),
        ("/orders?courier=roamer", 200),
        (f"/orders?lane={LANES[1]}&status=open", 200),
        (f"/orders?lane=+{LANES[1]}+&customer=+regular", 200),
        (f"/orders?lane={LANES[2]}x", 400),
        ("/overdue", 200),
        ("/pending", 200),
        ("/dead-letters", 200),
        *((f"/search?q={name}", 200) for name in ("o1", "root-2", "amended", "stuck", "closed")),
        *((f"/search?q={name}", 200) for name in ("chain", "roamer", "regular", "shared")),
        ("/order?id=amended", 200),
        (f"/order?id=o3&lane={LANES[2]}", 200),
        (f"/order?id=amended&lane={LANES[0]}", 410),
        (f"/order?id=unknown&lane={LANES[2]}", 400),
        ("/order?id=o1", 400),
        ("/party?kind=merchant&id=chain", 200),
        (f"/party?kind=merchant&id=shop&lane={LANES[1]}", 200),
        (f"/party?kind=courier&id=roamer&lane=+{LANES[0]}", 200),
        (f"/party?kind=customer&id=regular&lane={LANES[2]}", 200),
        (f"/statement?kind=merchant&id=shop&lane={LANES[1]}&{PERIOD_QUERY}", 200),
        (f"/statement.csv?kind=customer&id=regular&lane={LANES[2]}&{PERIOD_QUERY}", 200),
        (f"/balances.csv?account=merchant&{PERIOD_QUERY}", 200),
        (f"/balances.csv?lane={LANES[2]}&{PERIOD_QUERY}", 200),
    ],
)
def test_console_pages_are_equal(consoles, url, expected_status):
    pages, expected_pages = (fetch_console_pages(console, url) for console in consoles)

    assert {status for status, _ in expected_pages} == {expected_status}
    for (status, lines), (_, expected_lines) in zip(pages, expected_pages, strict=True):
        assert status == expected_status
        assert lines == expected_lines


def test_the_overview_has_every_partitions_counts(deployments, consoles):
    _, (local_ns, _) = deployments
    expected_counts = dict(local_ns.execute_sql("SELECT state, count(*) FROM orders GROUP BY 1"))
    [(overdue_count,)] = local_ns.execute_sql("SELECT count(*) FROM overdue_orders")

    def read_counts():
        counts = parse_state_counts(consoles[0].fetch_page("/"))
        return {state: count for state, count in counts.items() if count}

    assert overdue_count > order_list_page.MAX_OVERDUE_ORDERS
    consoles[0].wait_for_text(f"{overdue_count} orders overdue")
    wait_until(lambda: read_counts() == expected_counts)
