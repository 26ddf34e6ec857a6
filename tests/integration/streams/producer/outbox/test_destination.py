"""Rows stored for one Kafka cluster are never sent to another."""

from dataclasses import replace

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams import Client
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.producer.outbox import transport
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import (
    build_unique_orders,
    extract_operation_ids,
    read_logged_ids,
    reserve_unused_address,
    store_without_sending,
)
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server


@on_both_databases
def test_a_client_of_another_cluster_is_rejected_until_the_outbox_is_adopted(
    shared_ns, settings, outbox, create_client, lane
):
    with reserve_unused_address() as staging:
        store_without_sending(
            replace(settings, kafka=staging), decisions := build_unique_orders(2, lane)
        )

    with pytest.raises(InputError, match=f"is bound to servers {staging}, .*--adopt"):
        create_client(before_retry=lambda _: [])
    assert (outbox.count(), read_logged_ids(shared_ns, lane)) == (2, [])

    adopt_result = shared_ns.run_command("outbox", "--outbox", settings.outbox, "--adopt")
    assert adopt_result.stdout == "adopted 2 decisions\n"
    assert create_client().flush() == 0
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions)


def test_another_address_is_accepted_only_for_the_same_cluster(
    settings, create_client, lane, monkeypatch
):
    create_client().submit_all(build_unique_orders(1, lane))[0].sent()
    alias_settings = replace(settings, kafka=settings.kafka.replace("127.0.0.1", "localhost"))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="the same Kafka"):
        patch.setattr(Cluster, "get_cluster_id", lambda _: "another")
        Client(alias_settings)
    Client(alias_settings).close()

    monkeypatch.delattr(Cluster, "get_cluster_id")  # Later clients start without querying Kafka.
    Client(alias_settings).close()


def test_rows_stay_pending_while_the_cluster_id_differs(
    shared_ns, create_client, outbox, lane, monkeypatch
):
    monkeypatch.setattr(transport, "CLUSTER_CHECK_INTERVAL_SECONDS", 0)
    client, (first, second) = create_client(), build_unique_orders(2, lane)
    client.submit(first).sent()
    monkeypatch.setattr(Cluster, "get_cluster_id", lambda _: "another")

    receipt = client.submit(second)

    wait_until(lambda: "cluster id is another" in (outbox.get_last_error() or ""), 20)
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([first])
    outbox.adopt()
    receipt.sent()
