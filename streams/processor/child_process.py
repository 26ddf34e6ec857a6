"""Starts the child processes of `process`, `serve`, `replay` and `rebuild`.

A child is a new interpreter that never imports the parent's `__main__`, so a user's script needs
no `__main__` guard. Arguments can contain a password, so they are pickled over a socket.
"""

import logging
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Thread
lazy from multiprocessing.connection import Connection, Pipe

type ChildMain = Callable[[Connection, int], None]
"""A picklable function that receives the connection to the parent and the parent's log level."""
type ChildConnections = dict[subprocess.Popen[bytes], Connection]

# The parent's `sys.path` lets the child import modules such as a user's token callback.
_PROGRAM = f"import sys; sys.path += sys.argv[3:]; from {__name__} import run_child; run_child()"


@contextmanager
def start_children(
    functions: Iterable[ChildMain], descriptors: Sequence[int] = ()
) -> Iterator[ChildConnections]:
    """Runs each function in a child process, and yields the connection to each child.

    Each child receives SIGTERM when the block ends or this process dies. The end of the block
    waits for all children to exit.
    """
    log_level = logging.getLogger("orderlane").getEffectiveLevel()
    children = {}
    try:
        for function in functions:
            connection, child_connection = Pipe()
            with child_connection:
                descriptor = child_connection.fileno()
                arguments = map(str, [descriptor, os.getpid(), *sys.path])
                command = [sys.executable, "-P", "-c", _PROGRAM, *arguments]
                child = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[descriptor, *descriptors]
                )
                children[child] = connection
                connection.send((function, log_level))
        yield children
    finally:
        for child in children:
            assert child.stdin
            child.stdin.close()
        for child in children:
            child.wait()


def run_child() -> None:
    """Runs the function that the parent sends, as the entry point of a child process."""
    descriptor, parent_pid = map(int, sys.argv[1:3])
    os.set_inheritable(descriptor, False)
    # A child inherits the parent's ignored and blocked signals.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    Thread(target=_terminate_with_parent, args=(parent_pid,), daemon=True).start()
    connection = Connection(descriptor)
    function, log_level = connection.recv()
    function(connection, log_level)


def _terminate_with_parent(parent_pid: int) -> None:
    # EOF on stdin is not sufficient, because a fork of the parent would keep the pipe open.
    while os.getppid() == parent_pid and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)
