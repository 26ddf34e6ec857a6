"""Supervises the worker processes of `process` and `serve`, and forwards their reports."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from threading import Event, Thread
from typing import Any
lazy from multiprocessing.connection import Connection

from ...schemas.errors import OrderlaneError
from ..runtime.signals import configure_worker_process
from .child_process import start_children

MAX_WORKERS = 256
_SIGNAL_GRACE_SECONDS = 1
"""A signal to the process group can stop a child up to this many seconds before the parent."""

type OnReport = Callable[[Any], None]
type WorkerMain = Callable[[Event, OnReport | None], None]
"""A picklable function that works until the event is set, and passes reports to the callback."""


def supervise_workers(
    functions: Iterable[WorkerMain],
    stop: Event,
    on_report: OnReport | None,
    *,
    until_done: bool = False,
    descriptors: Sequence[int] = (),
) -> None:
    """Runs each function in a child process, which inherits `descriptors`.

    With `until_done`, returns when every function has returned. If a child exits early, stops the
    other children and raises `OrderlaneError`.
    """
    mains = (partial(_run_child_worker, function, on_report is not None) for function in functions)
    with start_children(mains, descriptors) as children:
        if on_report:
            for connection in children.values():
                Thread(target=_forward_reports, args=(connection, on_report), daemon=True).start()
        while not stop.wait(0.02):
            exit_codes = [child.poll() for child in children]
            if exit_code := next(filter(None, exit_codes), None):
                exit_reason = f"signal {-exit_code}" if exit_code < 0 else f"status {exit_code}"
                raise OrderlaneError(f"a worker exited with {exit_reason}; stopped all workers")
            if until_done:
                if None not in exit_codes:
                    return
            elif 0 in exit_codes and not stop.wait(_SIGNAL_GRACE_SECONDS):
                raise OrderlaneError("a worker received SIGTERM or SIGINT; stopped all workers")
    # A negative `returncode` means that a child received a signal before installing its handlers.
    if (exit_code := max(child.returncode for child in children)) > 0:
        raise OrderlaneError(f"a worker exited with status {exit_code} at shutdown; see its log")


def _run_child_worker(
    function: WorkerMain, is_reporting: bool, parent: Connection, log_level: int
) -> None:
    def send_report(report: object) -> None:
        with suppress(ConnectionError):  # The parent exited, so this worker is about to stop.
            parent.send(report)

    stop = configure_worker_process(log_level)
    try:
        function(stop, send_report if is_reporting else None)
    except OrderlaneError as error:
        logging.getLogger("orderlane").error("%s", error)
        sys.exit(1)


def _forward_reports(connection: Connection, on_report: OnReport) -> None:
    with connection, suppress(EOFError, OSError):  # OSError means that the child died mid-write.
        while True:
            on_report(connection.recv())
