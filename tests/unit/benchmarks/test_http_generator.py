"""The HTTP load generator keeps each order in sequence, and hides neither errors nor queueing."""

import itertools
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from benchmarks.http.client import HOST, InvalidRun, encode_request
from benchmarks.http.generator import SCRIPT_LENGTH, LoadGenerator


class RecordingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(tuple(map(int, self.path.split("/")[1:])))
        time.sleep(self.server.delay_seconds)
        self.send_response_only(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def server():
    with ThreadingHTTPServer((HOST, 0), RecordingHandler) as server:
        server.requests, server.delay_seconds, server.status = [], 0, 200
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def create_generator(server, client_count):
    scripts = (
        [encode_request(f"/{order}/{step}", {}) for step in range(SCRIPT_LENGTH)]
        for order in itertools.count()
    )
    return LoadGenerator(server.server_port, scripts, client_count)


def test_each_started_order_is_sent_once_and_in_sequence_across_phases(server):
    generator = create_generator(server, 4)

    generator.stagger_clients()
    assert len(server.requests) == 0 + 3 + 6 + 9
    generator.run_closed_loop(0, 0.02, lambda: None)
    generator.run_open_loop(1000, 0, 0.02)
    generator.finish_scripts()

    assert generator.response_count == len(server.requests)
    assert sorted(server.requests, key=lambda request: request[0]) == list(
        itertools.product(range(generator.started_count), range(SCRIPT_LENGTH))
    )


def test_latency_includes_the_wait_for_a_connection_and_excludes_the_warm_up(server):
    server.delay_seconds = 0.02

    latencies = create_generator(server, 1).run_open_loop(1024, 2 / 1024, 8 / 1024)

    assert (len(server.requests), len(latencies)) == (10, 8)
    assert latencies[-1] >= 10 * server.delay_seconds - 9 / 1024


def test_a_pending_decision_invalidates_the_run(server):
    server.status = 202

    with pytest.raises(InvalidRun, match="HTTP status 202, expected 200"):
        create_generator(server, 2).stagger_clients()
