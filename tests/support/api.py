"""Runs the HTTP API on a test namespace, and creates clients for it."""

import itertools
import json
import subprocess
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from threading import Event

import httpx2

from orderlane import streams
from orderlane.streams.runtime.threads import start_thread
from tests.support.deployment import Deployment

SECRET = "a secret of the tests, 32 bytes or more"
TENANT = "default"
LANE = "mitte"


class Api:
    def __init__(self, ns, url):
        self.ns, self.url = ns, url
        self.http = httpx2.Client(base_url=url, timeout=70, trust_env=False)

    def create_token(self, role="service", subject=None, **claims):
        defaults = {"tenant": TENANT, "lane": subject and LANE, "secret": SECRET}
        options = {**defaults, "settings": self.ns.settings, **claims}
        return streams.token(role=role, subject=subject, **options)

    def request(self, method, path, token=None, headers=None, **options):
        """Sends a request with `token`, which defaults to a service's."""
        authorization = {"Authorization": f"Bearer {token or self.create_token()}"}
        return self.http.request(method, path, headers=authorization | (headers or {}), **options)

    def get(self, path, token=None, **parameters):
        return self.request("GET", path, token, params=parameters or None)

    def submit(self, decision, token=None, headers=None):
        """Posts one decision, or a list of decisions as a batch."""
        path = "/v1/decisions/batch" if isinstance(decision, list) else "/v1/decisions"
        return self.request("POST", path, token, headers, json=decision)

    @contextmanager
    def open_events(self, token=None, **parameters):
        """Yields an iterator of the stream's outcomes, which starts at the time of this call."""
        headers = {"Authorization": f"Bearer {token or self.create_token()}"}
        with self.http.stream("GET", "/v1/events", headers=headers, params=parameters) as response:
            assert response.status_code == 200, response.read()
            lines = response.iter_lines()
            yield (json.loads(line[6:]) for line in lines if line.startswith("data: "))


class RoundRobinApi:
    """Sends each call to the next replica, like a load balancer without sticky routing."""

    def __init__(self, replicas):
        self.ns, self.create_token = replicas[0].ns, replicas[0].create_token
        self._replicas = itertools.cycle(replicas)

    def __getattr__(self, name):
        return getattr(next(self._replicas), name)


@contextmanager
def run_api_thread(ns, **options):
    """Serves the API on a thread of this process, where a test can patch its limits."""
    stop, url = Event(), Future()
    options = {"port": 0, "secret": SECRET, "settings": ns.settings, **options}
    serving = start_thread(
        "api", lambda: streams.serve(on_ready=url.set_result, stop=stop, **options)
    )
    try:
        wait([url, serving], 90, "FIRST_COMPLETED")
        if serving.done():
            serving.result()
        api = Api(ns, url.result(0))
        with api.http:
            yield api
    finally:
        stop.set()
        serving.result(60)


@contextmanager
def run_replicas(servers, replica_count):
    """Yields a `RoundRobinApi` for a new namespace with a worker and the delivery lifecycle."""
    with ExitStack() as stack:
        ns = stack.enter_context(Deployment(servers))
        ns.init()
        streams.init(lifecycle="delivery", settings=ns.settings)
        stack.enter_context(ns.run_worker_thread())
        yield RoundRobinApi([stack.enter_context(run_api_thread(ns)) for _ in range(replica_count)])


def start_api_process(ns, *arguments, port=0, **options):
    """Starts `orderlane serve`, and returns its `Api` and its process once it accepts requests."""
    environment = ns.environment | {"ORDERLANE_API_SECRET": SECRET}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True, **options}
    process = ns.start_process("serve", "--port", str(port), *arguments, **options)
    url = process.stdout.readline().strip()
    assert url.startswith("http://"), f"serve exited with status {process.wait()}"
    return Api(ns, url), process
