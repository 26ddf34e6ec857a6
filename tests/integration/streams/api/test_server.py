"""The process of `serve`: its workers, monitoring, signals and restart."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

from tests.support.api import SECRET, Api, start_api_process
from tests.support.chromium import launch_chromium
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.event_streams import open_event_stream

SERVE_PROGRAM = """
import sys
from orderlane import streams

try:
    streams.serve(port=0, workers=int(sys.argv[1]), on_ready=lambda url: print(url, flush=True))
except KeyboardInterrupt:
    print("interrupted")
"""
LISTEN_SCRIPT = """url => {
    window.orderIds = [];
    window.openCount = 0;
    const source = new EventSource(url);
    source.onopen = () => openCount++;
    source.onmessage = event => orderIds.push(JSON.parse(event.data).order_id);
}"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("worker_count", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_sigterm_ends_streams_and_waits_and_exits_0(ns, endpoint, worker_count):
    flags = "--workers", str(worker_count), "--log-format", "json", *endpoint.flags
    api, process = start_api_process(ns, *flags, stderr=subprocess.PIPE)
    workers, token = psutil.Process(process.pid).children(), api.create_token()
    assert len(workers) == (0 if worker_count == 1 else worker_count)
    assert api.http.get("/healthz").json() == {"state": "idle", "cause": None}
    assert api.http.get("/v1/events").status_code == 401
    with closing(api.http), ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        readers = [
            stack.enter_context(open_event_stream(api, access_token=token)) for _ in range(4)
        ]
        # No processor runs, so each request waits.
        decisions = [build_decision("F-SUBMIT", f"o{index}") for index in range(4)]
        futures = [
            pool.submit(api.submit, item, token, {"Prefer": "wait=60"}) for item in decisions
        ]
        expected_counts = {("stream_events", "200"): 4, ("stream_events", "401"): 1}
        wait_until(
            lambda: (
                endpoint.read_metric("api_requests_total", "endpoint", "status") == expected_counts
                and endpoint.read_total("api_requests_in_progress") == 4
                and endpoint.read_total("api_open_streams") == 4
            )
        )
        endpoint.wait_for_health("working")

        process.terminate()

        assert [future.result().status_code for future in futures] == [202] * 4
        assert [list(reader.iterate_events()) for reader in readers] == [[]] * 4
    stdout, log = process.communicate(timeout=60)
    # The process exits 1 if its shutdown takes longer than 7 s.
    assert (process.returncode, stdout) == (0, ""), log
    assert {json.loads(line)["level"] for line in log.splitlines()} <= {"info", "warning"}, log
    assert not any(map(is_running, workers))
    ns.process()
    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"] * 4


@pytest.mark.slow
def test_no_worker_outlives_the_parent_and_a_dead_worker_stops_the_server(ns):
    _, process = start_api_process(ns, "--workers", "2")
    workers = psutil.Process(process.pid).children()
    process.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))

    flags = "--workers", "2", "--log-format", "json"
    _, process = start_api_process(ns, *flags, stderr=subprocess.PIPE)
    workers = psutil.Process(process.pid).children()
    workers[0].kill()
    _, log = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "a worker exited with signal 9" in json.loads(log.splitlines()[-1])["message"]
    assert not any(map(is_running, workers))


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [1, 2])
def test_ctrl_c_stops_the_python_function(ns, worker_count):
    process = ns.start_process(
        str(worker_count),
        program=[sys.executable, "-P", "-c", SERVE_PROGRAM],
        env=ns.environment | {"ORDERLANE_API_SECRET": SECRET},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    api = Api(ns, process.stdout.readline().strip())
    with api.http, open_event_stream(api) as reader:
        process.send_signal(signal.SIGINT)
        assert list(reader.iterate_events()) == []

    assert process.communicate(timeout=60) == ("interrupted\n", "")
    assert process.returncode == 0


@pytest.mark.slow
def test_an_event_source_from_another_origin_resumes_after_restarts(ns, endpoint):
    api, process = start_api_process(ns, *endpoint.flags)
    query = urlencode({"access_token": api.create_token("merchant", "m")})

    def create_order(order_id, **fields):
        ns.send_and_process([build_decision("F-SUBMIT", order_id, **fields)])

    with launch_chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.goto(f"http://127.0.0.1:{endpoint.port}/healthz")  # Another port is another origin.
        page.evaluate(LISTEN_SCRIPT, f"{api.url}/v1/events?{query}")
        page.wait_for_function("() => openCount == 1")

        # The first restart precedes the first event.
        for index, signal_number in enumerate([signal.SIGTERM, signal.SIGKILL]):
            process.send_signal(signal_number)
            process.wait(60)
            create_order(f"missed-{index}")
            create_order(f"foreign-{index}", merchant_id="another")
            _, process = start_api_process(ns, port=urlsplit(api.url).port)
            page.wait_for_function(f"() => orderIds.includes('missed-{index}')")
            create_order(f"live-{index}")
            page.wait_for_function(f"() => orderIds.includes('live-{index}')")

        assert page.evaluate("orderIds") == ["missed-0", "live-0", "missed-1", "live-1"]
