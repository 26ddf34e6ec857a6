"""Runs two workers of the module named by argv[1], until a worker exits or SIGTERM arrives."""

import importlib
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

WORKER_COUNT = 2


class PeerConfig(NamedTuple):
    kafka: str
    namespace: str
    state_directory: Path
    schema_directory: Path
    connection_parameters: dict[str, str]
    """The arguments of `psycopg2.connect`."""


def main(
    module: str, kafka: str, namespace: str, state_directory: str, schema_directory: str
) -> None:
    names = "host", "port", "dbname", "user", "password", "options"
    connection_parameters = {name: os.environ[f"PEER_{name.upper()}"] for name in names}
    config = PeerConfig(
        kafka, namespace, Path(state_directory), Path(schema_directory), connection_parameters
    )
    # Import `module` before the fork, so that both workers join the consumer group simultaneously.
    run_worker = importlib.import_module(module).run_worker
    context = multiprocessing.get_context("fork")
    workers = [
        context.Process(target=run_worker, args=(config, index)) for index in range(WORKER_COUNT)
    ]
    for worker in workers:
        worker.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        wait([worker.sentinel for worker in workers])
        sys.exit(f"a worker of {module} exited unexpectedly")
    finally:
        # The app tolerates SIGKILL, and a graceful shutdown would only lengthen the benchmark.
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
