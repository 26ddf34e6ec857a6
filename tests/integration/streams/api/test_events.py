"""An event stream has each applied outcome once and in order, on any replica."""

import socket
import time
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from orderlane.streams.api import event_hub, events, limits, tokens
from orderlane.streams.api.event_cursor import decode_cursor, encode_cursor
from orderlane.streams.api.protocol import BoundedHttpProtocol
from tests.support.api_backends import pause_feed, run_api_with_backend
from tests.support.decisions import build_decision, find_lane_for_partition, set_courier
from tests.support.deployment import Deployment, wait_until
from tests.support.event_streams import (
    fetch_event_id,
    fetch_resume_status,
    get_event_keys,
    open_event_stream,
    read_applied_keys,
)
from tests.support.fault_injection import (
    commit_without_publishing,
    delete_records,
    publish_outcome_values,
    read_outbox_values,
    read_outcome_end_offsets,
    recreate_topic,
)

LANES = [find_lane_for_partition(partition) for partition in range(2)]


@pytest.fixture(scope="module")
def running_replicas(servers):
    with Deployment(servers) as ns, pytest.MonkeyPatch.context() as patch:
        patch.setattr(events, "HEARTBEAT_SECONDS", 600)
        ns.init()
        with (
            ns.run_worker_thread(),
            run_api_with_backend(ns) as first,
            run_api_with_backend(ns) as second,
        ):
            yield first, second


@pytest.fixture
def replicas(running_replicas):
    for replica in running_replicas:
        wait_for_feed(replica)
        wait_until(lambda: not replica.backend.quotas.streams.in_use)  # noqa: B023
    return running_replicas


@pytest.fixture
def api(replicas):
    return replicas[0]


def wait_for_feed(api):
    feed, end_offsets = api.backend.event_hub.feed, read_outcome_end_offsets(api.ns)
    wait_until(lambda: all(feed.positions[key].offset >= end_offsets[key] for key in end_offsets))


def apply_decisions(api, decisions):
    """Returns the outcomes, which must all be applied."""
    outcomes = api.submit(decisions, headers={"Prefer": "wait=60"}).json()
    assert {outcome["status"] for outcome in outcomes} == {"applied"}
    return outcomes


def create_orders(api, prefix, count, lanes=LANES):
    names = [(f"{prefix}-{index}", lanes[index % len(lanes)]) for index in range(count)]
    return apply_decisions(api, [build_decision("F-SUBMIT", *pair) for pair in names])


def test_filters_select_the_same_events_live_and_after_a_reconnection(api):
    lane, other_lane = LANES
    decisions = [
        build_decision("F-SUBMIT", "filtered", lane),
        build_decision("F-SUBMIT", "other", lane, merchant_id="m2"),
        build_decision("F-SUBMIT", "filtered", other_lane),
        set_courier(lane=lane, courier_id="c2"),
        build_decision("F-MERCHANT-ACCEPT", "filtered", lane),
    ]
    ids = [decision["operation_id"] for decision in decisions]
    cases = [
        ({"lane": lane}, [ids[0], ids[1], ids[3], ids[4]]),
        ({"lane": lane, "order_id": "filtered"}, [ids[0], ids[4]]),
        ({"merchant_id": "m2"}, [ids[1]]),
        ({"courier_id": "c2"}, [ids[3]]),
        ({"lane": other_lane, "merchant_id": "m"}, [ids[2]]),
    ]
    start_id = fetch_event_id(api)
    with ExitStack() as stack:
        readers = [stack.enter_context(open_event_stream(api, **query)) for query, _ in cases]
        apply_decisions(api, decisions)
        # A duplicate, a rejection and another tenant's decision are not events.
        api.submit([decisions[0], build_decision("F-SETTLE", "filtered", lane)])
        api.submit(build_decision("F-SUBMIT", "filtered", lane), api.create_token(tenant="other"))
        # Each filter matches one of these, which shows that no other event precedes it.
        last_decisions = [
            build_decision("F-PREPARE", "filtered", lane, operation_id="last-0"),
            build_decision("F-MERCHANT-ACCEPT", "other", lane, operation_id="last-1"),
            set_courier(5, "c2", lane, operation_id="last-2"),
            build_decision("F-MERCHANT-ACCEPT", "filtered", other_lane, operation_id="last-3"),
        ]
        apply_decisions(api, last_decisions)

        for live_reader, (query, expected_ids) in zip(readers, cases, strict=True):
            with open_event_stream(api, start_id, **query) as resumed_reader:
                for reader in live_reader, resumed_reader:
                    *actual_ids, last_id = reader.read_operation_ids(len(expected_ids) + 1)
                    assert (actual_ids, last_id[:5]) == (expected_ids, "last-"), query


def test_a_reconnection_at_any_event_misses_and_repeats_nothing(replicas):
    first, second = replicas
    ns, last_id = first.ns, fetch_event_id(first)
    old_keys = set(read_applied_keys(ns))
    create_orders(first, "before", 4)
    for partition in ns.partitions:  # As a processor does after a crash.
        publish_outcome_values(ns, partition, ns.read_outcome_values(partition)[-2:])
    create_orders(second, "after", 2)

    received_events = []
    for index in range(6):
        with open_event_stream(replicas[index % 2], last_id) as reader:
            received_events += reader.read_events(1)
            last_id = reader.last_id
    with open_event_stream(second, last_event_id=last_id) as reader:
        publish_outcome_values(ns, 0, ns.read_outcome_values(0)[-1:])
        create_orders(first, "live", 2)
        received_events += reader.read_events(2)

    expected_keys = [key for key in read_applied_keys(ns) if key not in old_keys]
    assert get_event_keys(received_events) == expected_keys


def test_a_replica_that_is_behind_the_cursor_repeats_nothing(replicas):
    first, second = replicas
    with ExitStack() as stack:
        with pause_feed(second):
            create_orders(first, "seen", 4)
            reader = stack.enter_context(open_event_stream(second, fetch_event_id(first)))
            expected_events = create_orders(first, "unseen", 2)

        assert get_event_keys(reader.read_events(2)) == get_event_keys(expected_events)


def test_a_burst_that_overflows_the_buffer_is_read_from_kafka(api, monkeypatch):
    scans, scan_partition = [], event_hub.scan_partition
    monkeypatch.setattr(event_hub, "MAX_BUFFER_BYTES", 4000)
    monkeypatch.setattr(event_hub, "_MAX_CATCH_UP_RECORDS", 20)
    monkeypatch.setattr(
        event_hub, "scan_partition", lambda *values: scans.append(values) or scan_partition(*values)
    )
    with open_event_stream(api) as reader:
        expected_events = create_orders(api, "burst", 80)
        received_events = reader.read_events(80)
        expected_events += create_orders(api, "after-burst", 2)
        received_events += reader.read_events(2)

    assert scans
    assert get_event_keys(received_events) == get_event_keys(expected_events)


def test_another_lane_does_not_wake_a_stream_and_a_disconnect_releases_it(api):
    hub, other_lane = api.backend.event_hub, find_lane_for_partition(0, prefix="other")
    with open_event_stream(api, lane=LANES[0]) as reader:
        assert reader.read_block().keys() == {"id"}
        create_orders(api, "other-lane", 2, [other_lane, LANES[1]])
        create_orders(api, "own-lane", 1, LANES[:1])

        # A stream sends a heartbeat if it is woken and has no event.
        assert "own-lane-0" in reader.read_block()["data"]
        assert api.backend.quotas.streams.in_use == len(hub._subscriptions) == 1

    wait_until(lambda: not (api.backend.quotas.streams.in_use or hub._subscriptions))
    assert not hub._lane_keys


def test_a_stream_ends_when_its_token_expires(api, monkeypatch):
    token = api.create_token(expires=timedelta(hours=1))
    later_clock = SimpleNamespace(time=lambda: time.time() + 3600)
    monkeypatch.setattr(events, "time", later_clock)
    with open_event_stream(api, token=token) as reader:
        assert list(reader.iterate_events()) == []

    monkeypatch.setattr(tokens, "time", later_clock)
    assert api.get("/v1/events", token, last_event_id="gone").status_code == 401


def test_a_stream_ends_when_its_key_is_withdrawn(api, monkeypatch):
    monkeypatch.setattr(events, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(tokens, "CACHE_SECONDS", 0)
    with open_event_stream(api, token=api.create_token(tenant="withdrawn")) as reader:
        assert all(reader.read_block() for _ in range(5))
        monkeypatch.setattr(api.backend.verifier, "_secret", None)
        assert list(reader.iterate_events()) == []


def test_a_slow_reader_is_dropped_and_delays_no_other_stream(api, monkeypatch):
    connection_made = BoundedHttpProtocol.connection_made

    def shrink_send_buffer(protocol, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection_made(protocol, transport)

    quota, address = api.backend.quotas.streams, urlsplit(api.url)
    with open_event_stream(api, order_id="slow-199") as reader, socket.socket() as slow_client:
        slow_client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with monkeypatch.context() as patch:
            patch.setattr(BoundedHttpProtocol, "connection_made", shrink_send_buffer)
            slow_client.connect((address.hostname, address.port))
            request = (
                f"GET /v1/events?access_token={api.create_token()} HTTP/1.1\r\nHost: a\r\n\r\n"
            )
            slow_client.sendall(request.encode())
            wait_until(lambda: quota.in_use == 2)
        monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", 0.2)
        decisions = [build_decision("F-SUBMIT", f"slow-{index}", LANES[0]) for index in range(200)]
        api.ns.send(decisions)

        assert reader.read_operation_ids(1) == [decisions[-1]["operation_id"]]
        wait_until(lambda: quota.in_use == 1)


def test_an_invalid_cursor_gets_400_and_an_unusable_cursor_gets_410(api):
    create_orders(api, "cursor", 2)
    event_id, topic_id = fetch_event_id(api), api.backend.event_hub.feed.topic_id
    cursor = decode_cursor(topic_id, event_id, [0, 1])

    def replace_position(**fields):
        return encode_cursor(topic_id, cursor | {0: cursor[0]._replace(**fields)}).decode()

    assert len(replace_position(offset=0)) == len(replace_position(offset=2**62))
    expected_statuses = {
        event_id: 200,
        "1": 400,
        "not an id": 400,
        event_id[:-4]: 400,
        fetch_event_id(api, lane=LANES[0]): 400,
        f"{event_id[:20]}+{event_id[21:]}": 400,
        event_id[:9] + encode_cursor("another topic", cursor).decode()[9:]: 400,
        replace_position(offset=2**62): 410,
        replace_position(append_time=cursor[0].append_time - 3600 * 10**6): 410,
        encode_cursor("another topic", cursor).decode(): 410,
        "gone": 410,
    }
    assert {key: fetch_resume_status(api, key) for key in expected_statuses} == expected_statuses


@pytest.mark.slow
def test_deleted_records_and_a_recreated_topic_get_410(ns):
    topic = ns.settings.outcomes_topic
    with run_api_with_backend(ns) as api:
        first_id = fetch_event_id(api)
        ns.send_and_process([build_decision("F-SUBMIT", lane=LANES[0])])
        wait_for_feed(api)
        delete_records(ns, topic, 0, 1)
        assert fetch_resume_status(api, first_id) == 410

        with open_event_stream(api) as reader:
            recreate_topic(ns, topic)
            assert list(reader.iterate_events()) == []

        assert fetch_resume_status(api, reader.last_id) == 410
        assert fetch_resume_status(api, fetch_event_id(api)) == 200


@pytest.mark.slow
def test_a_live_stream_reports_a_missing_sequence_after_the_preceding_events(ns):
    decisions = [build_decision("F-SUBMIT", f"o{index}", LANES[0]) for index in range(3)]
    ns.send(decisions)
    commit_without_publishing(ns)
    values = read_outbox_values(ns, 0)
    with (
        run_api_with_backend(ns) as api,
        open_event_stream(api) as reader,
        open_event_stream(api, lane=LANES[1]) as unaffected_reader,
    ):
        publish_outcome_values(ns, 0, [*values[:-2], values[-1]])

        assert reader.read_operation_ids(1) == [decisions[0]["operation_id"]]
        blocks = [block for block in iter(reader.read_block, None) if "data" in block]
        assert [(block["id"], block["event"]) for block in blocks] == [("gone", "events_gone")]
        wait_until(lambda: api.backend.quotas.streams.in_use == 1)
        assert fetch_resume_status(api, unaffected_reader.last_id, lane=LANES[1]) == 200
