"""Starts and stops detached processes."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..schemas.errors import UnavailableError

POLL_INTERVAL_SECONDS = 0.05
STOP_TIMEOUT_SECONDS = 60
KILL_TIMEOUT_SECONDS = 30


def spawn_process(
    command: Sequence[str],
    directory: Path,
    log_file: Path,
    environment: Mapping[str, str],
    stdin_text: str = "",
    *,
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Runs `command` in a new session, which does not receive the terminal's SIGINT or SIGHUP.

    `stdin_text` is the child's entire standard input. `cwd` defaults to `directory`.
    """
    # Inherited PG* or JAVA_TOOL_OPTIONS variables could change data paths or open a listener.
    base_variables = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    with log_file.open("ab") as output, tempfile.TemporaryFile(dir=directory) as stdin_file:
        stdin_file.write(stdin_text.encode())
        stdin_file.seek(0)
        child = subprocess.Popen(
            command,
            cwd=cwd or directory,
            pass_fds=pass_fds,
            env={**base_variables, **environment},
            stdin=stdin_file,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    # Reap the child, or a long-running caller would accumulate zombies.
    threading.Thread(target=child.wait, daemon=True).start()
    return child


def stop_process(process: psutil.Process, stop_signal: signal.Signals) -> None:
    """Sends `stop_signal` to `process`, then SIGKILL after `STOP_TIMEOUT_SECONDS`."""
    with suppress(psutil.NoSuchProcess):
        process.send_signal(stop_signal)
        process.resume()  # A suspended process would never handle the signal.
    if not _wait_for_exit([process], STOP_TIMEOUT_SECONDS):
        kill_process_tree(process)


def kill_process_tree(process: psutil.Process) -> None:
    """Sends SIGKILL to `process` and its descendants, and waits until they exit."""
    process_tree = [process]
    with suppress(psutil.NoSuchProcess):
        process.suspend()  # Prevents `process` from forking after its children are listed.
        process_tree += process.children(recursive=True)
    for member in process_tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    if not _wait_for_exit(process_tree, KILL_TIMEOUT_SECONDS):
        message = f"Process {process.pid} did not exit within {KILL_TIMEOUT_SECONDS} s of SIGKILL."
        raise UnavailableError(message)


def _wait_for_exit(processes: Sequence[psutil.Process], timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not all(map(_has_exited, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True


def _has_exited(process: psutil.Process) -> bool:
    # A container may never reap a zombie. A zombie with live threads still holds its ports.
    with suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True
