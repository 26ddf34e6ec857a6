"""What the HTTP benchmarks need from a system under test, and the helpers that start one."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvloop

from ..harness import stop_process
from ..workload import Decision, Workload
from .client import HOST, Response, encode_request, fetch_response

_START_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class HttpSystem:
    port: int
    process_ids: Mapping[str, int]
    """The root of each process tree that does the system's work, by display name."""
    check_result: Callable[[Workload], None]
    """Exits unless the stored states and balances are those of the completed workload."""
    get_path: Callable[[Decision], str] = lambda _: "/v1/decisions"
    headers: Mapping[str, str] = frozendict()

    def encode_decision(self, decision: Decision) -> bytes:
        fields = dict(decision)
        headers = {**self.headers, "Idempotency-Key": fields.pop("operation_id")}
        return encode_request(self.get_path(decision), headers, msgspec.json.encode(fields))

    def encode_batch(self, decisions: Sequence[Decision]) -> bytes:
        return encode_request("/v1/decisions/batch", self.headers, msgspec.json.encode(decisions))

    def send_request(self, request: bytes) -> Response:
        return uvloop.run(fetch_response(self.port, request))


def find_free_ports(count: int) -> list[int]:
    listeners = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


@contextmanager
def stop_on_exit(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    try:
        yield process
    finally:
        stop_process(process)


def wait_until_ready(
    process: subprocess.Popen[bytes], log_path: Path, port: int, request: bytes
) -> None:
    """Repeats `request` until its status is 2xx. Exits with the log if `process` fails."""
    deadline, response = time.monotonic() + _START_TIMEOUT_SECONDS, None
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if (response := uvloop.run(fetch_response(port, request))).status // 100 == 2:
                return
        time.sleep(0.2)
    raise SystemExit(
        f"{process.args} is not ready: exit status {process.returncode}, {response=}\n"
        + log_path.read_text()[-3000:]
    )
