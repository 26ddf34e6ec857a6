"""A shard move during a request never gives a response that mixes two snapshots."""

import pytest

from orderlane.projector.queries import statement
from orderlane.streams.api import backend
from tests.support.api import run_api_thread
from tests.support.citus_nodes import move_shard
from tests.support.console import run_console_server
from tests.support.decisions import HAPPY_PATH, build_decisions, set_courier
from tests.support.history import LANES

LANE = LANES[0]
PERIOD_QUERY = "from=2020-01-01&to=2099-01-01"


@pytest.fixture
def ns(empty_ns, monkeypatch):
    """Settles a second order and moves the shard after a statement has read the balance."""
    empty_ns.init()
    empty_ns.send_and_process([set_courier(lane=LANE), *build_decisions(HAPPY_PATH, "first", LANE)])
    read_archived_sums = statement.read_archived_sums

    def read_after_move(*arguments):
        monkeypatch.setattr(statement, "read_archived_sums", read_archived_sums)
        empty_ns.send_and_process(build_decisions(HAPPY_PATH, "second", LANE))
        move_shard(empty_ns, 0)
        return read_archived_sums(*arguments)

    monkeypatch.setattr(statement, "read_archived_sums", read_after_move)
    return empty_ns


def test_the_api_repeats_a_statement_whose_shard_moved(ns, monkeypatch):
    monkeypatch.setattr(backend, "QUERY_TIMEOUT_SECONDS", 60)
    url = f"/v1/lanes/{LANE}/merchants/m/statement?{PERIOD_QUERY}"
    with run_api_thread(ns) as api:
        response = api.get(url)

        assert response.status_code == 200
        assert response.json() == api.get(url).json()


def test_the_console_rejects_a_statement_whose_shard_moved(ns):
    url = f"/statement?kind=merchant&id=m&lane={LANE}&{PERIOD_QUERY}"
    with run_console_server(ns) as console:
        assert [console.get(url).status for _ in range(2)] == [503, 200]
