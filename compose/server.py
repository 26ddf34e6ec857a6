"""The base class of the local servers: one process per home directory, under a file lock."""

import re
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import filterfalse
from pathlib import Path
from typing import ClassVar

import msgspec
import psutil
from filelock import FileLock

from ..schemas.errors import InputError, UnavailableError
from ..streams.runtime.local_stack import Server, find_running_server, get_server_file
from . import processes
from .files import create_private_directory, write_private_file
from .ports import choose_ports

START_TIMEOUT_SECONDS = 180
START_ATTEMPTS = 5
RETRY_DELAY_SECONDS = 1
LOG_EXCERPT_LINES = 6

_ERROR_PATTERN = re.compile(
    r"ERROR|FATAL|PANIC|DETAIL|HINT|Exception|[Ee]rror|invalid value|could not"
)
_IGNORED_PATTERN = re.compile(r"^\s+at |the database system is starting up")
# Another process bound the chosen port, or a terminated server's children are still exiting.
_TRANSIENT_PATTERN = re.compile(r"Address already in use|pre-existing shared memory block")


class LocalServer(ABC):
    """A server with its data in `home`. Any thread or process may call any method."""

    name: ClassVar[str]
    title: ClassVar[str]
    port_count: ClassVar[int]
    stop_signal: ClassVar[signal.Signals]
    reserved_settings: ClassVar[tuple[str, ...]]

    def __init__(self, home: Path, settings: Mapping[str, str]) -> None:
        if reserved_names := sorted(settings.keys() & self.reserved_settings):
            raise InputError(f"Cannot override reserved {self.title} settings: {reserved_names}.")
        self.home = home
        self.directory = home / self.name
        self.data_directory = self.directory / "data"
        self.log_file = home / f"{self.name}.log"
        self.settings = dict(settings)

    @property
    def pid(self) -> int | None:
        """The process id, or None unless the server has started and is still running."""
        record = self._read_record()
        return record.pid if record else None

    def start(self) -> str:
        """Starts the server, waits for readiness, and returns the server's address.

        A server that is already running keeps its original settings.
        """
        with self._translate_errors("start"):
            create_private_directory(self.home)
            with self._create_lock():
                record = self._read_record()
                if record and self._wait_until_ready(record.address, record.find_process):
                    return record.address
                return self._start_with_retries()

    def stop(self) -> None:
        """Stops the server gracefully, and waits for the process to exit. The data is kept."""
        self._terminate_server(self._stop_process)

    def kill(self) -> None:
        """Sends SIGKILL to every process of the server, to simulate a crash."""
        self._terminate_server(processes.kill_process_tree)

    @property
    @abstractmethod
    def _identifying_path(self) -> str:
        """The command-line path that identifies the server process of `home`."""

    @abstractmethod
    def _is_server(self, command: Sequence[str]) -> bool:
        """Returns whether `command` runs the server, not another program on the same files."""

    @abstractmethod
    def _fetch_packages(self) -> None:
        """Downloads the programs, unless they are cached."""

    @abstractmethod
    def launch_process(self, ports: Sequence[int]) -> subprocess.Popen[bytes]:
        """Initializes a missing data directory, and spawns the server."""

    @abstractmethod
    def get_address(self, ports: Sequence[int]) -> str: ...

    @abstractmethod
    def probe_readiness(self, address: str) -> str | None:
        """Returns None if the server is ready, otherwise the probe's error message."""

    def _start_with_retries(self) -> str:
        self._fetch_packages()
        # A caller that was killed during startup may have left a server with no record.
        self._terminate_processes(self._stop_process)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        for _ in range(START_ATTEMPTS):
            if address := self._try_start():
                return address
            if not _TRANSIENT_PATTERN.search(self._read_log()):
                break
            time.sleep(RETRY_DELAY_SECONDS)
        raise self._build_error("did not start")

    def _try_start(self) -> str | None:
        with suppress(FileNotFoundError):
            self.log_file.replace(self.log_file.with_suffix(".previous.log"))
        ports = choose_ports(self.directory / "ports.json", self.port_count)
        child = self.launch_process(ports)
        record = Server(self.get_address(ports), child.pid, self._identifying_path)
        try:
            if not self._wait_until_ready(record.address, lambda: child.poll() is None):
                return None
        except UnavailableError:
            self._terminate_processes(processes.kill_process_tree)
            raise
        write_private_file(get_server_file(self.home, self.name), msgspec.json.encode(record))
        return record.address

    def _wait_until_ready(self, address: str, is_alive: Callable[[], object]) -> bool:
        """Returns True once the server responds, or False if the server exits first."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while is_alive():
            if (probe_error := self.probe_readiness(address)) is None:
                return True
            if time.monotonic() > deadline:
                description = f"did not respond within {START_TIMEOUT_SECONDS} s ({probe_error})"
                raise self._build_error(description)
            time.sleep(processes.POLL_INTERVAL_SECONDS)
        return False

    def _terminate_server(self, terminate: Callable[[psutil.Process], None]) -> None:
        with self._translate_errors("stop"):
            # Skip the lock if `home` was deleted, because `FileLock` would recreate the directory.
            lock = self._create_lock() if self.home.exists() else nullcontext()
            with lock:
                self._terminate_processes(terminate)

    def _terminate_processes(self, terminate: Callable[[psutil.Process], None]) -> None:
        # Match by command line, since another program may have reused a recorded pid.
        for pid in psutil.pids():
            if process := self._get_server_process(pid):
                terminate(process)
        get_server_file(self.home, self.name).unlink(missing_ok=True)

    def _stop_process(self, process: psutil.Process) -> None:
        processes.stop_process(process, self.stop_signal)

    def _get_server_process(self, pid: int) -> psutil.Process | None:
        try:
            process = psutil.Process(pid)
            return process if self._is_server(process.cmdline()) else None
        except psutil.Error:
            return None

    def _read_record(self) -> Server | None:
        record = find_running_server(self.home, self.name)
        return record if record and self._get_server_process(record.pid) else None

    def _create_lock(self) -> FileLock:
        return FileLock(self.home / f"{self.name}.lock")

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, psutil.Error) as error:
            message = f"Could not {verb} {self.title} in {self.home}: {error}"
            raise UnavailableError(message) from error

    def wait_for_initialization(self, child: subprocess.Popen[bytes]) -> None:
        """Waits for a data initialization process, and raises on a nonzero exit status."""
        if child.wait() != 0:
            raise self._build_error("failed to initialize its data directory")

    def _read_log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def _build_error(self, description: str) -> UnavailableError:
        lines = list(filterfalse(_IGNORED_PATTERN.search, self._read_log().splitlines()))
        error_lines = list(dict.fromkeys(filter(_ERROR_PATTERN.search, lines))) or lines
        excerpt = "".join(f"\n  {line}" for line in error_lines[-LOG_EXCERPT_LINES:])
        message = f"{self.title} {description}. From {self.log_file}:{excerpt or ' (empty)'}"
        return UnavailableError(message)
