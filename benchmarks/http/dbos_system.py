"""Installs and runs the DBOS peer, `peers/python_apps/dbos_app.py`."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ..harness import Harness
from ..peers.peer import POSTGRES_OPTIONS, create_tables
from ..peers.python import APPS_DIRECTORY, create_environment
from ..throughput import check_result
from .client import HOST, encode_request
from .system import HttpSystem, find_free_ports, stop_on_exit, wait_until_ready


@contextmanager
def run_dbos(harness: Harness, workers: int) -> Iterator[HttpSystem]:
    python = create_environment("dbos", "dbos_requirements.txt", lambda: Path(sys.executable))
    [port], log_path = find_free_ports(1), harness.work_directory / "dbos.log"
    command = [
        *(python, "-m", "uvicorn", "dbos_app:app", "--app-dir", APPS_DIRECTORY),
        *("--host", HOST, "--port", str(port), "--workers", str(workers)),
        *("--no-access-log", "--no-proxy-headers", "--timeout-keep-alive", "75"),
        *("--timeout-worker-healthcheck", "60"),
    ]
    with ExitStack() as stack:
        settings = stack.enter_context(harness.create_namespace())
        harness.drop_schema(settings)
        create_tables(settings)
        environment = os.environ | {
            "PEER_DATABASE": settings.database,
            "PEER_SCHEMA": settings.namespace,
            "PEER_OPTIONS": POSTGRES_OPTIONS,
        }
        log = stack.enter_context(log_path.open("ab"))
        process = subprocess.Popen(
            command, cwd=harness.work_directory, env=environment, stdout=log, stderr=log
        )
        stack.enter_context(stop_on_exit(process))
        wait_until_ready(process, log_path, port, encode_request("/healthz", {}))
        process_ids = {"application": process.pid, "PostgreSQL": harness.stack.postgres.pid}
        yield HttpSystem(port, process_ids, partial(check_result, harness, settings))
