"""Runs `orderlane` commands in forks of a process that has already imported the libraries.

The libraries take most of a short command's CPU time. Each fork imports Orderlane's own modules.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock

_PRELOADED_MODULES = (
    *("confluent_kafka.admin", "fastavro", "msgspec", "prometheus_client", "psutil", "psycopg"),
    *("rich.console", "rich.table", "sqlalchemy.dialects.postgresql.psycopg", "typer"),
)
_server_lock = Lock()


def run_forked_command(arguments, environment, input):
    """Returns the same result as `subprocess.run` with `capture_output` and `text`."""
    arguments = [os.fsdecode(argument) for argument in arguments]
    request = json.dumps([arguments, environment, str(Path.cwd())])
    # Python and the libraries read variables at startup, so each environment has its own server.
    startup_variables = frozenset(
        item for item in environment.items() if not item[0].startswith(("ORDERLANE_", "PYTEST_"))
    )
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(TemporaryFile("w+")) for _ in range(2))
        control, child_control = map(stack.enter_context, socket.socketpair())
        read_descriptor, write_descriptor = os.pipe()
        descriptors = read_descriptor, stdout.fileno(), stderr.fileno(), child_control.fileno()
        with _server_lock:
            server_socket, _ = _start_server(startup_variables)
            socket.send_fds(server_socket, [b"\0"], descriptors)
        os.close(read_descriptor)
        child_control.close()
        control.sendall(f"{request}\n".encode())
        responses = stack.enter_context(control.makefile())
        pid = int(responses.readline())
        try:
            with suppress(BrokenPipeError), os.fdopen(write_descriptor, "w") as stdin:
                stdin.write(input)
            exit_status = int(responses.readline())
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, exit_status, stdout.read(), stderr.read())


@cache
def _start_server(variables):
    """Returns the server's socket and process. The server exits when the socket is closed."""
    client_socket, listener = socket.socketpair()
    with listener:
        return client_socket, subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno())],
            env=dict(variables),
            pass_fds=[listener.fileno()],
            # A fork inherits Python's stream objects, which cache whether the file is seekable.
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )


def _serve_requests(listener):
    """Returns a request in the process that must run it, or None in the server at EOF."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reaps the supervisors.
    while descriptors := socket.recv_fds(listener, 1, 4)[1]:
        if os.fork() == 0:
            listener.close()
            return _fork_and_supervise(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    return None


def _fork_and_supervise(stdin, stdout, stderr, control_descriptor):
    """Returns the request in a new child. The parent reports the child's pid and exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with socket.socket(fileno=control_descriptor) as control, control.makefile() as requests:
        request = json.loads(requests.readline())
        if (pid := os.fork()) == 0:
            return request
        try:
            os.close(0)  # The writer must get EPIPE if the command exits without reading.
            control.sendall(b"%d\n" % pid)
            control.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def main():
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    if request := _serve_requests(socket.socket(fileno=int(sys.argv[1]))):
        sys.argv[1:], environment, directory = request
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        runpy.run_module("orderlane.cli", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
