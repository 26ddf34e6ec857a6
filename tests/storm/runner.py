"""Runs the steps of an operator action, and retries those that a fault interrupts."""

import json
import signal
import time
from contextlib import ExitStack, suppress
from functools import wraps
from tempfile import TemporaryFile
from threading import Lock

import psycopg

from tests.storm.audit.report import OTHER
from tests.storm.processes import ROOT, build_module_command

MAX_ATTEMPTS = 6


class CommandInterruptedError(Exception):
    pass


def skip_if_running(method):
    lock = Lock()

    @wraps(method)
    def run_exclusively(self, fault):
        if not lock.acquire(blocking=False):
            return False
        try:
            return method(self, fault)
        finally:
            lock.release()

    return run_exclusively


class StepRunner:
    """Connects directly, not through the proxies. Holding a target's lock blocks its faults."""

    def __init__(self, ns, report, server_locks, worker_locks, stop):
        self._ns, self._report, self._stop = ns, report, stop
        self._server_locks, self._worker_locks = server_locks, worker_locks

    def wait_until(self, condition, seconds=300, *, needs_processor=False):
        deadline = time.monotonic() + seconds
        while not (result := self.run_with_retries(condition, needs_processor=needs_processor)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{condition} was still false after {seconds} s")
            time.sleep(1)
        return result

    def run_with_retries(self, step, *, needs_processor=False):
        """Runs `step`. If a fault interrupts `step`, retries with server faults blocked.

        With `needs_processor`, worker faults are blocked too.
        """
        with suppress(CommandInterruptedError, AssertionError, psycopg.OperationalError):
            return step()
        self._report.counters["interrupted operator actions"] += 1
        with ExitStack() as stack:
            for lock in self._server_locks + (self._worker_locks if needs_processor else []):
                stack.enter_context(lock)
            for _ in range(MAX_ATTEMPTS):
                with suppress(CommandInterruptedError, AssertionError, psycopg.OperationalError):
                    return step()
                time.sleep(2)
            return step()

    def run_command(self, name, **parameters):
        """Returns the result of command.py, or None if it killed itself at `kill_index`."""
        if self._stop.is_set():
            raise CommandInterruptedError(f"{name} was not started: the fault injector is closed")
        # Use a file, because `Deployment.__exit__` would read a pipe concurrently.
        with TemporaryFile("w+") as log, TemporaryFile("w+") as result_file:
            options = {
                "program": build_module_command("command"),
                "cwd": ROOT,
                "stdout": result_file,
                "stderr": log,
            }
            arguments = name, json.dumps(parameters, default=str)
            # A separate session prevents the clients from starving the command of CPU.
            status = self._ns.start_process(*arguments, start_new_session=True, **options).wait(
                1800
            )
            log.seek(0)
            result_file.seek(0)
            output, result = log.read().strip(), result_file.read()
        if "Traceback" in output:
            self._report.add_finding(OTHER, f"{name} crashed", output)
        if status == -signal.SIGKILL and "kill_index" in parameters:
            self._report.counters[f"killed runs of {name}"] += 1
            return None
        if status:
            print(f"{name} was interrupted: {output[-300:]}", flush=True)
            raise CommandInterruptedError(output)
        return json.loads(result)
