"""A webhook receiver on loopback, and helpers that run `forward` and read its topics."""

import json
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from typing import NamedTuple

from orderlane import streams
from orderlane.streams.kafka.reader import scan_partition
from orderlane.streams.runtime.threads import start_thread
from tests.support.deployment import wait_until
from tests.support.subscribers import has_caught_up

SECRET = f"whsec_{b64encode(bytes(range(32))).decode()}"
OLD_SECRET = f"whsec_{b64encode(bytes(range(100, 124))).decode()}"
SECRET_VARIABLES = {"SINK_SECRET": SECRET, "OLD_SINK_SECRET": OLD_SECRET}


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    client_port: int

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def event(self):
        return json.loads(self.body)


class Receiver:
    """Records requests. `respond(request)` returns a status, or an iterator of response bytes."""

    def __init__(self, respond=lambda _: 204, tls=None):
        self.respond, self.requests, self.accepted = respond, [], []
        self.closed = Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle(self):
                with suppress(OSError):
                    super().handle()

            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.path, headers, body, self.client_address[1])
                for chunk in receiver._build_response(request):
                    self.wfile.write(chunk)

            do_GET = do_POST

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def hang(self):
        """Returns a response that has no bytes, and ends only when the receiver closes."""
        self.closed.wait()
        return []

    def get_accepted(self, path):
        return [request for request in self.accepted if request.path == path]

    def _build_response(self, request):
        self.requests.append(request)
        if not isinstance(response := self.respond(request), int):
            return response
        if response < 300:
            self.accepted.append(request)
        return build_response(response)


def build_response(status, *headers):
    lines = [f"HTTP/1.1 {status} Status", "content-length: 0", *headers, "", ""]
    return ["\r\n".join(lines).encode()]


def write_sinks(directory, **sinks):
    """Writes a sinks file. `start` defaults to "earliest", and `secret_env` to SINK_SECRET."""
    lines = []
    for name, keys in sinks.items():
        defaults = {"start": "earliest"} | ({"secret_env": "SINK_SECRET"} if "url" in keys else {})
        lines.append(f"[sinks.{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in (defaults | keys).items()]
    path = directory / "sinks.toml"
    path.write_text("\n".join(lines))
    return path


@contextmanager
def run_forward_thread(ns, path, **options):
    """Runs `forward` until the block exits. Every sink has a position when the block starts."""
    stop, ready = Event(), Event()
    options |= {"on_ready": ready.set, "stop": stop, "settings": ns.settings}
    run = start_thread("forward", lambda: streams.forward(path, **options))
    try:
        wait_until(lambda: ready.is_set() or run.done())
        if run.done():
            run.result()
        yield
    finally:
        stop.set()
    run.result(90)


def start_forward_process(ns, path, *arguments, **options):
    environment = ns.environment | SECRET_VARIABLES
    return ns.start_process("forward", path, *arguments, env=environment, **options)


def wait_for_sinks(ns, *names):
    """Waits until each sink has committed the end offsets of the outcomes topic."""
    for name in names:
        wait_until(lambda name=name: has_caught_up(ns, f"sink.{name}"))


def read_topic_messages(ns, topic):
    end_offsets = ns.cluster.get_end_offsets(topic, range(ns.cluster.find_topic(topic).partitions))
    return [
        message
        for partition, end in end_offsets.items()
        for chunk in scan_partition(ns.settings, topic, partition, 0, end)
        for message in chunk
    ]


def group_ids_by_lane(events):
    """Returns each lane's event ids in order of first appearance."""
    ids = {}
    for event in events:
        ids.setdefault(event["data"]["lane"], {})[event["id"]] = None
    return {lane: list(lane_ids) for lane, lane_ids in ids.items()}


def get_expected_ids(outcomes):
    """Returns what `group_ids_by_lane` must return for a sink with no filter."""
    return group_ids_by_lane(
        {"id": outcome.idempotency_key, "data": {"lane": outcome.lane}}
        for outcome in outcomes
        if outcome.status == "applied" and not (outcome.duplicate or outcome.historical)
    )
