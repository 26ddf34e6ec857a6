"""Injects faults and reverts them. Each handler returns whether its target was available."""

import time
from contextlib import suppress
from threading import Event, Lock

import psutil

from tests.storm.interventions import Interventions
from tests.storm.processes import WORKERS
from tests.storm.runner import StepRunner


class FaultInjector:
    def __init__(self, ns, processes, report, journal_directory):
        self._servers = ns.servers.by_name
        self._proxies = ns.servers.proxies
        self._processes = processes
        self._target_locks = {name: Lock() for name in (*self._servers, *processes)}
        self._stall_locks = {name: Lock() for name in self._proxies}
        self._stop = Event()
        server_locks = [self._target_locks[name] for name in self._servers]
        worker_locks = [self._target_locks[name] for name in processes if name in WORKERS]
        runner = StepRunner(ns, report, server_locks, worker_locks, self._stop)
        interventions = Interventions(ns, report, runner, journal_directory)
        self._handlers = {
            "kill": self._kill_process,
            "suspend": self._suspend_process,
            "disconnect": self._disconnect_clients,
            "stall": self._stall_connections,
            "restore": interventions.restore_dump,
            "repair": interventions.repair_rows,
            "cleanup": interventions.clean_up_tenant,
            "take": interventions.take_checkpoint,
            "trim": interventions.trim_topics,
            "archive": interventions.archive_orders,
            "load": interventions.restore_checkpoint,
        }

    def inject_fault(self, fault):
        return self._handlers[fault.kind.action](fault)

    def close(self):
        """Prevents further restarts, so that an interrupted storm leaves no process running."""
        self._stop.set()
        for lock in self._target_locks.values():
            lock.acquire(timeout=10)

    def _kill_process(self, fault):
        def kill_and_restart(target, _):
            target.kill()
            if not self._stop.wait(fault.seconds):
                target.start()

        return self._run_if_available(fault.target, kill_and_restart)

    def _suspend_process(self, fault):
        def suspend_and_resume(_, pid):
            process = psutil.Process(pid)
            process.suspend()
            time.sleep(fault.seconds)
            with suppress(psutil.NoSuchProcess):
                process.resume()

        return self._run_if_available(fault.target, suspend_and_resume)

    def _disconnect_clients(self, fault):
        return self._proxies[fault.target].disconnect_all() > 0

    def _stall_connections(self, fault):
        if not self._stall_locks[fault.target].acquire(blocking=False):
            return False
        with self._proxies[fault.target].stall_connections() as connection_count:
            time.sleep(fault.seconds if connection_count else 0)
        self._stall_locks[fault.target].release()
        return connection_count > 0

    def _run_if_available(self, name, inject):
        target = self._processes.get(name) or self._servers[name]
        if not self._target_locks[name].acquire(blocking=False):
            return False
        try:
            if pid := target.pid:
                inject(target, pid)
            return bool(pid)
        finally:
            self._target_locks[name].release()
