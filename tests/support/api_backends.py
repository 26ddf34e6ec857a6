"""Gives a test access to the `Backend` of an API that runs in the test's process."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from orderlane.streams.api import feed, server
from orderlane.streams.api.backend import Backend
from tests.support.api import run_api_thread


@contextmanager
def run_api_with_backend(ns):
    """Yields an `Api` that has the attribute `backend`."""
    backends = []

    def create_backend(*arguments):
        backends.append(Backend(*arguments))
        return backends[0]

    with ExitStack() as stack:
        with patch.object(server, "Backend", create_backend):
            api = stack.enter_context(run_api_thread(ns))
        api.backend = backends[0]
        yield api


@contextmanager
def pause_feed(api):
    """Keeps the replica from receiving outcomes, so that it falls behind the other replicas."""
    slots = api.backend.event_hub.feed._queue_slots
    for _ in range(feed._MAX_QUEUED_READS):
        slots.acquire()
    try:
        yield
    finally:
        slots.release(feed._MAX_QUEUED_READS)
