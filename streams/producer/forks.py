"""Keeps a client fork-safe, even after a fork made in C, which runs none of Python's hooks."""

import atexit
import ctypes
import os
import select
import sys
import weakref
from collections.abc import Callable
from threading import Event, Lock
from typing import override

_callbacks: list[Callable[[], None]] = []
_pid = os.getpid()
# Each process has its own lock, because an inherited lock may be held by a thread that does not
# exist in the child.
_locks_by_pid: dict[int, Lock] = {}


def register_child_callback(callback: Callable[[], None]) -> None:
    """Runs `callback` once in each forked process. `callback` must not call `reset_if_forked`."""
    _callbacks.append(callback)


def reset_if_forked() -> None:
    """Discards the parent's state. Call this before using any lock, connection or thread."""
    global _pid
    if (pid := os.getpid()) == _pid:
        return
    with _locks_by_pid.setdefault(pid, Lock()):
        if pid != _pid:
            for callback in _callbacks:
                callback()
            _pid = pid


def prevent_finalization(inherited_object: object) -> None:
    """Leaks `inherited_object`, whose finalizer would use the parent's threads or descriptors."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited_object))


def defer_to_uwsgi_workers(start: Callable[[], None]) -> bool:
    """Schedules `start` in each uWSGI worker and returns True, if called before uWSGI forks.

    uWSGI forks without holding the GIL, so a worker deadlocks if any thread held the GIL at
    the time of the fork.
    """
    uwsgi = sys.modules.get("uwsgi")
    if not (uwsgi and hasattr(uwsgi, "worker_id")) or uwsgi.worker_id() or uwsgi.mule_id():
        return False
    # On import, uwsgidecorators replaces `post_fork_hook` with its own list of hooks.
    if decorators := sys.modules.get("uwsgidecorators"):
        decorators.postfork(start)
        return True
    previous_hook = getattr(uwsgi, "post_fork_hook", None)

    def run_hooks() -> None:
        if previous_hook:
            previous_hook()
        start()

    vars(uwsgi)["post_fork_hook"] = run_hooks
    return True


class PipeEvent(Event):
    """An `Event` that waits on a pipe with poll(2). Only the waiting thread may call `clear`.

    CPython links each thread that waits on a lock into a global list, with the node on that
    thread's stack. After a fork without Python's hooks, the child's new threads reuse those
    stacks, and the child crashes when it traverses the list.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_set, self._lock = False, Lock()
        self._reader, self._writer = os.pipe()
        for descriptor in self._reader, self._writer:
            # Keep `descriptor` open at exit, because `Client.close` runs then and uses this event.
            weakref.finalize(self, os.close, descriptor).atexit = False

    @override
    def is_set(self) -> bool:
        return self._is_set

    @override
    def set(self) -> None:
        with self._lock:
            if not self._is_set:
                self._is_set = True
                os.write(self._writer, b"\0")

    @override
    def clear(self) -> None:
        with self._lock:
            if self._is_set:
                os.read(self._reader, 1)
                self._is_set = False

    @override
    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set:
            poller = select.poll()
            poller.register(self._reader, select.POLLIN)
            poller.poll(None if timeout is None else max(timeout, 0) * 1000)
        return self._is_set


os.register_at_fork(after_in_child=reset_if_forked)
atexit.register(reset_if_forked)
