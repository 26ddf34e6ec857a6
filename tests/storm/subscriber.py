"""A subscriber that journals each handler call before the handler returns.

Usage: subscriber.py DIRECTORY GROUP NAME INCARNATION
"""

import logging
import signal
import sys
import time
from pathlib import Path
from threading import Event

from orderlane.streams import subscribe
from tests.storm import journal

READY_MESSAGE = "the subscriber is ready"


def create_recording_handler(directory, group, name):
    path = directory / f"{group}-{name}.calls"

    def record_outcome(outcome):
        operation = outcome.tenant, outcome.lane, outcome.operation_id, outcome.order_id
        # The monotonic clock is shared by all processes, so the auditor can order calls and trims.
        call = outcome.partition, outcome.sequence, time.monotonic(), *operation
        journal.append_entries(path, [call])

    return record_outcome


def main(directory, group, name, incarnation):
    logging.basicConfig(format="%(asctime)s %(message)s")
    stop, handler_called = Event(), Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    record_outcome = create_recording_handler(Path(directory), group, f"{name}.{incarnation}")

    def handle_outcome(outcome):
        record_outcome(outcome)
        if not handler_called.is_set():
            handler_called.set()
            print(READY_MESSAGE, flush=True)

    subscribe(group, handle_outcome, start="earliest", stop=stop)


if __name__ == "__main__":
    main(*sys.argv[1:])
