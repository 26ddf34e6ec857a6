"""Locates the local stack's data directory and its running servers."""

import os
from pathlib import Path

import msgspec
import platformdirs
import psutil


class Server(msgspec.Struct, frozen=True):
    """A server that the local stack started."""

    address: str
    pid: int
    argument: str
    """A path in the server's command line. `find_process` checks it because pids are reused."""

    def find_process(self) -> psutil.Process | None:
        """Returns the server's process, or None if the process has exited."""
        try:
            process = psutil.Process(self.pid)
            return process if self.argument in process.cmdline() else None
        except psutil.Error:
            return None


def get_default_home() -> Path:
    home = os.environ.get("ORDERLANE_HOME") or platformdirs.user_data_dir("orderlane")
    return Path(home).expanduser().resolve()


def get_server_file(home: Path, name: str) -> Path:
    """Returns the path of the JSON `Server` file. `name` is `kafka` or `postgres`."""
    return home / f"{name}.json"


def find_running_server(home: Path, name: str) -> Server | None:
    try:
        server = msgspec.json.decode(get_server_file(home, name).read_bytes(), type=Server)
    except FileNotFoundError, msgspec.DecodeError:
        return None
    return server if server.find_process() else None
