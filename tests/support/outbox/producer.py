"""Producers that run as subprocesses: `producer.py SCENARIO LANE [ARGUMENT]`.

Each prints an operation id once `submit` has returned for it.
"""

import gc
import itertools
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from threading import Event, Thread

from orderlane.schemas.errors import NotKnownYet, StorageError
from orderlane.streams import Client, SetCourier
from orderlane.streams.producer.outbox import statements
from orderlane.streams.producer.outbox.storage import Storage

_counter = itertools.count()


def print_line(text):
    # Use a single write, so that neither a kill nor a fork can split or repeat a line.
    os.write(1, f"{text}\n".encode())


def submit_decision(client, lane):
    operation_id = f"{lane}-{next(_counter)}"
    receipt = client.submit(
        SetCourier(operation_id=operation_id, lane=lane, courier_id="c", capacity=1)
    )
    print_line(operation_id)
    return receipt


def submit_until_eof(lane):
    """Submits decisions until stdin is closed."""
    with Client() as client:
        (reader := Thread(target=sys.stdin.read)).start()
        while reader.is_alive():
            submit_decision(client, lane)
            time.sleep(0.02)


def signal_before_step(lane, method_name, signal_name):
    """As the leader, raises `signal_name` just before it marks or removes its three rows."""
    statements.LEASE_SECONDS = 1
    method, acquire_lease, event = getattr(Storage, method_name), Storage.acquire_lease, Event()

    def signal_then_run(storage, rows):
        setattr(Storage, method_name, method)
        with storage.database.lock:  # The lock excludes a concurrent lease renewal.
            signal.raise_signal(getattr(signal, signal_name))
        return method(storage, rows)

    setattr(Storage, method_name, signal_then_run)
    Storage.acquire_lease = lambda storage: event.is_set() and acquire_lease(storage)
    with Client() as client:
        receipts = [submit_decision(client, lane) for _ in range(3)]
        event.set()
        for receipt in receipts:
            receipt.sent()


def fork_while_active(lane):
    """Forks while every thread is active. No process closes its client."""
    client = Client()
    first_receipt = submit_decision(client, lane)
    with suppress(NotKnownYet):
        first_receipt.sent()
        first_receipt.outcome(0.2)
    for index in range(3):
        submit_decision(client, lane)
        if os.fork() == 0:
            if index:
                submit_decision(client, f"{lane}.{index}").sent()
            try:
                first_receipt.outcome(None)
            except NotKnownYet:
                sys.exit(0)
        assert (status := os.wait()[1]) == 0, status
    submit_decision(client, lane)


def fork_after_failure(lane):
    """Checks that a forked child does not free the resources left by a failed send."""
    gc.disable()
    client = Client(should_retry=lambda *_: False)
    receipt = submit_decision(client, lane)
    client.close()
    if os.fork() == 0:
        del client, receipt
        gc.collect()
        sys.exit(0)
    assert (status := os.wait()[1]) == 0, status


def exceed_file_size_limit(lane, max_bytes):
    """Limits the file size to `max_bytes` until 50 `submit` calls have failed."""
    with Client() as client:
        submit_decision(client, lane).sent()
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(max_bytes), original_limits[1]))
        for _ in range(50):
            with suppress(StorageError):
                while True:
                    submit_decision(client, lane)
        client.close(0.2)
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def start_producer(ns, settings, *arguments):
    """Starts a producer subprocess on the outbox of `settings`."""
    return ns.start_process(
        *arguments,
        program=[sys.executable, "-P", str(Path(__file__))],
        env=ns.environment | {"ORDERLANE_OUTBOX": settings.outbox},
        stdin=PIPE,
        stdout=PIPE,
        text=True,
    )


def wait_for_producer(child, expected_status=0):
    """Closes the child's stdin, asserts its exit status, and returns the printed ids."""
    child.stdin.close()
    child.stdin = None
    assert child.wait(60) == expected_status
    return child.stdout.read().split()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
