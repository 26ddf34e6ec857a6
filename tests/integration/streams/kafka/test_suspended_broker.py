"""An unresponsive broker is reported as an outage, never as an empty log."""

import psutil
import pytest

from orderlane.schemas.errors import UnavailableError
from orderlane.streams.kafka import cluster

pytestmark = pytest.mark.single_server


def test_reading_end_offsets_from_a_suspended_broker_raises(ns, monkeypatch):
    topic, broker = ns.settings.decisions_topic, psutil.Process(ns.servers.kafka.pid)
    assert ns.cluster.get_end_offsets(topic, [0, 1]) == {0: 1, 1: 1}

    broker.suspend()
    try:
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="not respond"):
            patch.setattr(cluster, "TIMEOUT_SECONDS", 1)
            ns.cluster.get_end_offsets(topic, [0, 1])
    finally:
        broker.resume()

    assert ns.cluster.get_end_offsets(topic, [0, 1]) == {0: 1, 1: 1}
