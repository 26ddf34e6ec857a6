"""A multi-host URL connects to the host that is currently the primary."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from orderlane import streams
from orderlane.compose.ports import HOST, choose_ports
from orderlane.projector.storage.database import Database
from orderlane.schemas.errors import StorageError, UnavailableError
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.postgres_faults import ReplicatedPostgres, join_hosts, suspend_server

pytestmark = pytest.mark.single_server


def test_a_connection_error_names_every_host(tmp_path):
    first, second = choose_ports(tmp_path / "ports.json", 2)
    url = f"postgresql://user@{HOST}:{first},{HOST}:{second}/db"

    with (
        pytest.raises(UnavailableError, match=f"{first}.*{second}"),
        Database(url, "public").transaction(),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("standby_first", "fault"), [(True, "kill"), (False, "suspend")])
def test_a_worker_and_a_client_move_to_the_promoted_standby(
    empty_ns, tmp_path, standby_first, fault
):
    def submit_order(order_id):
        order = build_decision("F-SUBMIT", order_id)

        def try_submit():
            try:
                return client.submit(order)
            except StorageError:
                return None

        assert wait_until(try_submit).outcome(90).status == "applied"

    with ReplicatedPostgres(tmp_path) as servers:
        urls = [servers.primary_url, servers.standby_url]
        url = join_hosts(*(reversed(urls) if standby_first else urls))
        empty_ns.settings = replace(empty_ns.settings, database=url, outbox=url)
        empty_ns.init()
        with empty_ns.run_worker_thread(), streams.Client(empty_ns.settings) as client:
            submit_order("before")
            if fault == "kill":
                servers.primary.kill()
            with suspend_server(servers.primary) if fault == "suspend" else nullcontext():
                servers.promote_standby()
                submit_order("after")
                servers.primary.kill()
            empty_ns.wait_until_idle()

        assert streams.verify(settings=empty_ns.settings).orders == 2
        assert streams.rebuild(settings=empty_ns.settings).passed
        assert [outcome.order_id for outcome in empty_ns.read_outcomes()] == ["before", "after"]
