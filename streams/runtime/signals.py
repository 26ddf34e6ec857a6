"""Configures signals, logging and garbage collection for a dedicated worker process."""

import gc
import logging
import os
import signal
import time
from threading import Event, Thread

from .logs import log_to_stderr

SHUTDOWN_TIMEOUT_SECONDS = 7


def configure_worker_process(log_level: int) -> Event:
    """Returns an event that SIGTERM and SIGINT set. Exit is forced after the shutdown timeout."""
    log_to_stderr(log_level)
    tune_garbage_collector()

    stop = Event()
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    # Python signal handlers do not run while a C library call blocks, so use a wakeup descriptor.
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: None)
    Thread(target=stop_on_input, args=(read_fd, stop), daemon=True).start()
    return stop


def tune_garbage_collector() -> None:
    # A batch allocates many containers but no cycles, so raise the collection thresholds.
    gc.freeze()
    gc.set_threshold(500_000, 5, 5)


def stop_on_input(descriptor: int, stop: Event) -> None:
    """Sets `stop` on a byte or EOF from `descriptor`, and forces exit after the timeout."""
    os.read(descriptor, 1)
    stop.set()
    time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    message = "shutdown timed out after %d s because a server does not respond; forcing exit"
    logging.getLogger("orderlane").error(message, SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)
