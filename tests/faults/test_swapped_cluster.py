"""A different Kafka cluster starts at the address that a running processor uses."""

import shutil
from dataclasses import replace

import pytest

from orderlane import streams
from orderlane.compose.kafka import Kafka
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.topics import create_missing_topics
from tests.support.decisions import MERCHANT_ACTIONS, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_stored_halts
from tests.support.history import JSON_HEADERS, LANES, encode_as_json
from tests.support.processors import Processor

pytestmark = pytest.mark.slow


@pytest.fixture
def broker(tmp_path):
    server = Kafka(tmp_path / "home", {})
    try:
        yield server
    finally:
        server.kill()
        shutil.rmtree(server.home, ignore_errors=True)


@pytest.mark.parametrize("flags", [(), ("--partitions", "0-1")], ids=["in a group", "pinned"])
def test_a_running_processor_halts_and_resumes_after_adopt(empty_ns, broker, flags):
    ns, decisions = empty_ns, build_decisions(MERCHANT_ACTIONS, lane=LANES[0])
    ns.settings = replace(ns.settings, kafka=broker.start())
    ns.init()
    processor = Processor(ns, *flags)
    ns.send(decisions[:2], wait=True)

    broker.kill()
    shutil.rmtree(broker.data_directory)
    assert broker.start() == ns.settings.kafka
    ns.cluster = Cluster(ns.settings)
    create_missing_topics(ns.cluster, 2)
    ns.produce(0, encode_as_json(*decisions), LANES[0], JSON_HEADERS)

    wait_until(lambda: len(read_stored_halts(ns)) == 2)
    assert all("adopt" in cause for cause in read_stored_halts(ns).values())
    assert ns.execute_sql("SELECT version FROM orders") == [(2,)]

    streams.adopt(confirm=lambda plan: True, settings=ns.settings)
    ns.wait_until_idle()
    assert ns.execute_sql("SELECT state, version FROM orders") == [("ready", 4)]
    assert ns.execute_sql("SELECT count(*) FROM operation_facts") == [(4,)]
    assert processor.terminate() == 0
