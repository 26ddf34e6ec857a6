"""While a worker node is down, the API and the console still read the other nodes' lanes."""

import pytest

from orderlane.streams.api import backend
from tests.support.api import run_api_thread
from tests.support.citus_nodes import kill_node, read_shards, suspend_node
from tests.support.console import extract_text, run_console_server
from tests.support.decisions import HAPPY_PATH, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.history import LANES

pytestmark = pytest.mark.slow

PERIOD_QUERY = "from=2020-01-01&to=2099-01-01"
FAILED_LANE, AVAILABLE_LANE = LANES
"""Partition 0 fails, because a query for a value that all partitions share could default to it."""
CROSS_LANE_PAGES = (
    "/orders",
    "/overdue",
    "/pending",
    "/dead-letters",
    "/search?q=o",
    "/order?id=o",
)


def list_api_urls(lane):
    paths = "orders/o", "operations/root", "merchants/m", f"couriers/c/statement?{PERIOD_QUERY}"
    return [f"/v1/orders?lane={lane}", *(f"/v1/lanes/{lane}/{path}" for path in paths)]


def list_console_urls(lane):
    urls = (
        *("/orders?status=finished", "/order?id=o", "/party?kind=merchant&id=m"),
        *(f"/statement?kind=courier&id=c&{PERIOD_QUERY}", f"/balances.csv?{PERIOD_QUERY}"),
    )
    return [f"{url}&lane={lane}" for url in urls]


@pytest.fixture
def node(ns):
    """Stores an order in each lane, and returns the node of `FAILED_LANE`."""
    for lane in LANES:
        decisions = build_decisions(HAPPY_PATH, "o", lane)
        decisions[0] |= {"operation_id": "root"}
        ns.send([set_courier(lane=lane), *decisions])
    ns.process()
    shards = read_shards(ns)
    assert shards[0].node != shards[1].node
    return shards[0].node


@pytest.mark.parametrize("inject_fault", [kill_node, suspend_node])
def test_the_api_rejects_only_the_reads_that_need_the_node(ns, node, inject_fault, monkeypatch):
    # With one thread, a single read that waited for the node would block the available lane.
    monkeypatch.setattr(backend, "_QUERY_THREADS", 1)
    failed_urls = ["/v1/orders", *list_api_urls(FAILED_LANE)]
    with run_api_thread(ns) as api:
        with inject_fault(node):
            wait_until(lambda: "worker node" in api.get("/healthz").text)
            assert api.get("/healthz").status_code == 200
            for url in failed_urls:
                response = api.get(url)
                assert (response.status_code, response.json()["reason"]) == (503, "unavailable"), (
                    url
                )
            for url in list_api_urls(AVAILABLE_LANE):
                assert api.get(url).status_code == 200, url
        wait_until(lambda: "worker node" not in api.get("/healthz").text)
        wait_until(lambda: {api.get(url).status_code for url in failed_urls} == {200})


def test_the_console_starts_and_fails_only_the_pages_that_need_the_node(ns, node):
    with kill_node(node), run_console_server(ns) as console:
        console.wait_for_text(str(node.port))
        for url in *CROSS_LANE_PAGES, *list_console_urls(FAILED_LANE):
            response = console.get(url)
            assert response.status == 503, url
            assert "The database is unavailable" in extract_text(response.data.decode())
        for url in list_console_urls(AVAILABLE_LANE):
            assert console.get(url).status == 200, url
