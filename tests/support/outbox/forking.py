"""Programs that fork without Python's hooks: `forking.py SCENARIO LANE`.

Each prints an operation id once `submit` has returned for it.
"""

import ctypes
import gc
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from types import SimpleNamespace

from sqlalchemy import select, update

from orderlane.schemas.errors import StorageError
from orderlane.streams import Client, SetCourier, Settings
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.session import BEFORE_THREAD_START

CHILD_TIMEOUT_SECONDS = 50

_databases = []
"""Collects the `OutboxConnection` of each client that the program creates."""


def fork_without_hooks(action):
    """Runs `action` in a child, and returns the child's pid."""
    # CPython can fail in the child if another thread is waiting for the GIL at the fork.
    sys.setswitchinterval(100)
    if pid := ctypes.PyDLL(None).fork():
        return pid
    signal.alarm(CHILD_TIMEOUT_SECONDS)
    try:
        action()
        gc.collect()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_success(pid):
    assert (status := os.waitpid(pid, 0)[1]) == 0, status


def submit_decision(client, lane):
    operation_id = secrets.token_hex(6)
    receipt = client.submit(
        SetCourier(operation_id=operation_id, lane=lane, courier_id="c", capacity=1)
    )
    os.write(1, f"{operation_id}\n".encode())
    return receipt


def fork_while_idle(action):
    [database] = _databases
    while True:
        time.sleep(0.05)
        if not database.lock.locked():
            return fork_without_hooks(action)


def submit_in_children(lane):
    def submit_and_close():
        submit_decision(client, lane).sent()
        client.close()

    with Client() as client:
        submit_decision(client, lane).sent()
        for pid in [fork_while_idle(submit_and_close) for _ in range(2)]:
            wait_for_success(pid)
        submit_decision(client, lane).sent()


def close_parent_between_writes(lane):
    """The last connection to close deletes the WAL, so the child must hold its own file locks."""
    Storage.acquire_lease = lambda _: False
    (child_wrote, to_parent), (parent_closed, to_child) = os.pipe(), os.pipe()

    def write_twice():
        submit_decision(client, lane)
        os.write(to_parent, b".")
        os.read(parent_closed, 1)
        submit_decision(client, lane)

    client = Client()
    pid = fork_while_idle(write_twice)
    os.close(to_parent)
    os.read(child_wrote, 1)
    client.close(0)
    os.write(to_child, b".")
    wait_for_success(pid)


def fork_during_transaction(_lane):
    storage = Storage(Settings())
    database, leader = storage.database, storage.tables.leader

    def read_in_child():
        try:
            with database.transaction(is_write=False) as child_connection:
                assert child_connection.scalar(select(leader.c.trouble)) is None
        except StorageError as error:
            assert database.dialect.name == "sqlite" and "forked without" in str(error)
        database.close()

    with database.transaction() as connection:
        connection.execute(update(leader).values(trouble="committed by the parent"))
        wait_for_success(fork_without_hooks(read_in_child))


def list_idle_waits(_lane):
    """Prints the file in which each of a new client's threads blocks."""
    with Client():
        for _ in range(20):
            time.sleep(0.02)
            for frame in sys._current_frames().values():
                if frame.f_code.co_name == "wait":
                    print(os.path.basename(frame.f_code.co_filename))  # noqa: PTH119


def simulate_uwsgi(lane):
    uwsgi = sys.modules["uwsgi"] = SimpleNamespace(worker_id=lambda: 0, mule_id=lambda: 0)
    client = Client()
    assert threading.active_count() == 1

    def run_worker():
        uwsgi.post_fork_hook()
        assert threading.active_count() > 1
        submit_decision(client, lane).sent()

    wait_for_success(fork_without_hooks(run_worker))


if __name__ == "__main__":
    with BEFORE_THREAD_START.inject(lambda session: _databases.append(session.storage.database)):
        globals()[sys.argv[1]](*sys.argv[2:])
