"""Two API replicas under load lose no acknowledged decision and no event during a fault."""

import itertools
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import Event
from urllib.parse import urlsplit

import httpx2
import pytest

from orderlane import streams
from orderlane.streams.runtime.threads import start_thread
from tests.support.api import start_api_process
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
)
from tests.support.deployment import wait_until
from tests.support.event_streams import (
    fetch_event_id,
    fetch_resume_status,
    get_event_keys,
    open_event_stream,
    read_applied_keys,
)
from tests.support.fault_injection import try_read_statuses
from tests.support.kafka_backup import RestorableBroker
from tests.support.postgres_faults import suspend_postgres, suspend_server
from tests.support.processors import Processor

pytestmark = pytest.mark.slow

LANES = [find_lane_for_partition(partition) for partition in range(2)]
CLIENT_COUNT = 4
EVENTS_PER_CONNECTION = 25


class Load:
    """Clients that retry with the same id on the other replica, and one event stream."""

    def __init__(self, ns):
        self.ns = ns
        self.apis, self.processes = map(
            list, zip(*(start_api_process(ns) for _ in range(2)), strict=True)
        )
        self.statuses = Counter()
        self.acknowledged_ids, self.events = [], []
        self._stop_clients, self._stop_stream, self._abort = Event(), Event(), Event()
        self._last_id = fetch_event_id(self.apis[0])
        self._stream = start_thread("stream", self._follow_events)
        self._clients = [
            start_thread("client", partial(self._send_orders, index))
            for index in range(CLIENT_COUNT)
        ]

    def wait_for(self, condition):
        def check_condition():
            for future in self._stream, *self._clients:
                if future.done():
                    future.result()
            return condition()

        wait_until(check_condition)

    def wait_for_events(self, count=30):
        expected_count = len(self.events) + count
        self.wait_for(lambda: len(self.events) >= expected_count)

    def wait_for_status(self, status):
        previous_count = self.statuses[status]
        self.wait_for(lambda: self.statuses[status] >= previous_count + CLIENT_COUNT)

    def wait_for_health(self, status, state):
        def has_expected_health(api):
            response = api.http.get("/healthz")
            return (response.status_code, response.json()["state"]) == (status, state)

        self.wait_for(lambda: all(map(has_expected_health, self.apis)))

    def restart_replica(self, index):
        self.processes[index].wait(60)
        port = urlsplit(self.apis[index].url).port
        _, self.processes[index] = start_api_process(self.ns, port=port)

    def submit_until_acknowledged(self, decision, replica_index=0, preference="wait=1"):
        for index in itertools.count(replica_index):
            with suppress(httpx2.TransportError):
                response = self.apis[index % 2].submit(decision, headers={"Prefer": preference})
                self.statuses[response.status_code] += 1
                if response.status_code in (200, 202):
                    self.acknowledged_ids.append(decision["operation_id"])
                    return
                assert (response.status_code, response.json()["reason"]) == (503, "not_known_yet")
                assert response.headers["retry-after"]
            assert not self._abort.wait(0.05)

    def assert_exact(self):
        """Stops the load, and compares the facts and the events with the acknowledgements."""
        ns = self.ns
        self.wait_for_events()
        self._stop_clients.set()
        for client in self._clients:
            client.result(90)
        wait_until(lambda: try_read_statuses(ns))
        ns.wait_until_idle()

        # A step that took effect twice would be rejected by the order's state.
        facts = ns.execute_sql("SELECT operation_id, status FROM operation_facts")
        assert sorted(facts) == sorted((name, "applied") for name in self.acknowledged_ids)
        expected_keys = read_applied_keys(ns)
        assert sorted(key[2] for key in expected_keys) == sorted(self.acknowledged_ids)
        self.wait_for(lambda: len(self.events) >= len(expected_keys))
        self._stop_stream.set()
        for process in self.processes:
            process.terminate()
        assert [process.wait(60) for process in self.processes] == [0, 0]
        self._stream.result(90)
        assert get_event_keys(self.events) == expected_keys
        ns.assert_consistent()

    def close(self):
        for event in self._stop_clients, self._stop_stream, self._abort:
            event.set()
        for process in self.processes:
            process.kill()

    def _send_orders(self, client_index):
        preference = "wait=1" if client_index < CLIENT_COUNT / 2 else "respond-async"
        for order_index in itertools.count():
            order_id, lane = f"{client_index}-{order_index}", LANES[client_index % 2]
            for index, decision in enumerate(build_decisions(MERCHANT_ACTIONS, order_id, lane)):
                self.submit_until_acknowledged(decision, index, preference)
            if self._stop_clients.wait(0.2):
                return

    def _follow_events(self):
        for api in itertools.cycle(self.apis):
            with suppress(httpx2.TransportError), open_event_stream(api, self._last_id) as reader:
                try:
                    for event in itertools.islice(reader.iterate_events(), EVENTS_PER_CONNECTION):
                        self.events.append(event)
                finally:
                    self._last_id = reader.last_id or self._last_id
            if self._stop_stream.wait(0.05):
                return


@pytest.fixture
def load(ns):
    Processor(ns, "--partitions", "0-1")
    with closing(Load(ns)) as load:
        load.wait_for_events()
        yield load


@contextmanager
def kill_server(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def test_a_replica_is_killed_in_mid_request(ns, load):
    pending_query = "SELECT 1 FROM pending_operations WHERE operation_id = %s"
    for index in range(2):
        waiting = build_decision("F-MERCHANT-ACCEPT", f"late-{index}", wait_seconds=600)
        with ThreadPoolExecutor() as pool:
            request = pool.submit(load.apis[index].submit, waiting, headers={"Prefer": "wait=60"})
            load.wait_for(partial(ns.execute_sql, pending_query, waiting["operation_id"]))
            load.processes[index].kill()
            assert isinstance(request.exception(), httpx2.TransportError)

        load.submit_until_acknowledged(waiting)
        load.submit_until_acknowledged(build_decision("F-SUBMIT", f"late-{index}"))
        load.wait_for_events()
        load.restart_replica(index)

    load.assert_exact()


def test_kafka_is_down(ns, load):
    with kill_server(ns.servers.kafka):
        load.wait_for_status(503)
        load.wait_for_health(503, "stalled")
        order_path = f"/v1/lanes/{LANES[0]}/orders/0-0"
        assert [api.get(order_path).status_code for api in load.apis] == [200, 200]

    load.assert_exact()


@pytest.mark.parametrize("fault", ["down", "hung"])
def test_postgresql_is_unavailable(ns, load, fault):
    order_path = f"/v1/lanes/{LANES[0]}/orders/0-0"
    with kill_server(ns.servers.postgres) if fault == "down" else suspend_postgres(ns):
        assert load.apis[0].get(order_path).status_code == 503
        load.wait_for_health(200, "degraded")
        assert load.apis[1].get(order_path).status_code == 503
        load.wait_for_status(202)

    load.wait_for(lambda: all(api.get(order_path).status_code == 200 for api in load.apis))
    load.assert_exact()


def test_sigterm_exits_0_while_both_servers_hang(ns, endpoint):
    api, process = start_api_process(ns, *endpoint.flags)
    event_id = fetch_event_id(api)
    ns.send_and_process([build_decision("F-SUBMIT")])
    wait_until(lambda: fetch_event_id(api) != event_id)
    with suspend_postgres(ns), suspend_server(ns.servers.kafka), ThreadPoolExecutor() as pool:
        stream = pool.submit(fetch_resume_status, api, event_id)
        read = pool.submit(api.get, "/v1/lanes/mitte/orders/o")
        wait_until(lambda: endpoint.read_total("api_open_streams") or stream.done())
        submission = pool.submit(api.submit, build_decision("F-MERCHANT-ACCEPT"))
        wait_until(
            lambda: endpoint.read_total("api_requests_in_progress") == 2 or submission.done()
        )

        process.terminate()

        assert process.wait(60) == 0
        assert (read.result().status_code, submission.result().status_code) == (503, 503)
        assert stream.result() == 200  # An `EventSource` would not retry after another status.


def test_a_restored_kafka_log_causes_no_silent_gap(empty_ns, tmp_path):
    ns = empty_ns

    def create_orders(prefix, count):
        ns.send([build_decision("F-SUBMIT", f"{prefix}-{index}") for index in range(count)])
        ns.process()

    with closing(RestorableBroker(tmp_path)) as broker:
        broker.attach(ns)
        api, process = start_api_process(ns)
        with open_event_stream(api) as reader:
            create_orders("kept", 3)
            reader.read_events(3)
            kept_id = reader.last_id
            broker.create_backup(ns)
            create_orders("lost", 3)
            reader.read_events(3)
            lost_id = reader.last_id

            # The log grows past the replica's position before the replica can detect the restore.
            process.send_signal(signal.SIGSTOP)
            broker.restore_backup(ns)
            streams.adopt(confirm=lambda plan: True, settings=ns.settings)
            create_orders("new", 10)
            process.send_signal(signal.SIGCONT)

            assert list(reader.iterate_events()) == []

        wait_until(lambda: api.http.get("/healthz").status_code == 200)
        assert fetch_resume_status(api, lost_id) == 410
        # The record at this cursor is intact, but the outcomes after that record are lost.
        with open_event_stream(api, kept_id) as reader:
            blocks = [block for block in iter(reader.read_block, None) if "data" in block]
        assert [block.get("event") for block in blocks] == ["events_gone"]
        assert fetch_resume_status(api, reader.last_id) == 410
        with open_event_stream(api) as reader:
            create_orders("last", 1)
            assert reader.read_events(1)[0]["order_id"] == "last-0"
