"""Fetches programs by package name into a cache that all of a user's stacks share.

Each call blocks until the requested packages are cached. A cache hit needs no network.
Progress goes to stderr: live on a terminal, otherwise as plain lines.
"""

import asyncio
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout
from rich.console import Console
from rich.filesize import decimal
from rich.progress import FileSizeColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
lazy import rattler
lazy from jgo.maven import MavenContext, PythonResolver
lazy from jgo.parse import Coordinate

from ..schemas.errors import UnavailableError

JAVA_SPEC = "openjdk=25"
HTTP_TIMEOUT_SECONDS = 60
PRINT_INTERVAL_SECONDS = 5

type ProgressCallback = Callable[[int], None]
"""Takes the size in bytes of each received chunk."""
type FetchFunction = Callable[[Sequence[str], Path, ProgressCallback], None]

# Concurrent downloads share `_display`, because a terminal supports only one live display.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_display = Progress(
    SpinnerColumn(),
    TextColumn("Fetching {task.description}", markup=False),
    FileSizeColumn(),
    TimeElapsedColumn(),
    console=_console,
    transient=True,
    redirect_stdout=False,
)
_display_lock = threading.Lock()


def get_cache_directory() -> Path:
    directory = os.environ.get("ORDERLANE_CACHE") or platformdirs.user_cache_dir("orderlane")
    return Path(directory).expanduser().resolve()


def fetch_conda_environment(*specs: str, cache: Path | None = None) -> Path:
    """Returns the prefix of an environment with conda-forge `specs`, such as `postgresql=18`."""
    return fetch_cached("conda", specs, _fetch_conda, cache) / "env"


def fetch_maven_jars(*coordinates: str) -> list[Path]:
    """Returns the class path for `group:artifact:version` coordinates, with dependencies."""
    entry = fetch_cached("maven", coordinates, _fetch_maven)
    return [entry / line for line in (entry / "classpath").read_text().splitlines()]


def fetch_java_home() -> Path:
    """Returns the JDK directory, whose `bin/` contains `java` and `javac`."""
    return fetch_conda_environment(JAVA_SPEC) / "lib" / "jvm"


def fetch_cached(
    kind: str, names: Sequence[str], fetch: FetchFunction, cache: Path | None = None
) -> Path:
    """Returns the cache directory for `names`, which `fetch` populates on a cache miss."""
    digest = hashlib.sha256(", ".join(names).encode()).hexdigest()
    entry = (cache or get_cache_directory()) / f"{kind}-{digest[:12]}"
    # Omit Maven group ids, so that a progress line fits the terminal.
    label = ", ".join(name.split(":", 1)[-1] for name in names)
    if not (entry / "complete").exists():
        try:
            _populate_entry(entry, label, lambda advance: fetch(names, entry, advance))
        except Exception as error:  # rattler and jgo define no base exception class.
            raise UnavailableError(
                f"Could not fetch {label} into {entry.parent}: {_format_error(error)}. "
                "The first start requires network access and about 1 GB of disk space."
            ) from error
    return entry


def _populate_entry(entry: Path, label: str, fetch: Callable[[ProgressCallback], None]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        held_lock = lock.acquire(blocking=False)
    except Timeout:
        _console.print(f"Waiting for another process to fetch {label}")
        held_lock = lock.acquire()
    with held_lock:
        if (entry / "complete").exists():
            return
        # An interrupted fetch leaves partial files that would be treated as complete.
        shutil.rmtree(entry, ignore_errors=True)
        entry.mkdir()
        started_at = time.monotonic()
        show_progress = _show_live_progress if _console.is_interactive else _print_progress_lines
        with show_progress(label) as advance:
            fetch(advance)
        _console.print(f"Fetched {label} in {time.monotonic() - started_at:.0f} s")
        (entry / "complete").write_text(label)


def _format_error(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _fetch_conda(specs: Sequence[str], entry: Path, advance: ProgressCallback) -> None:
    download_directory = entry / "downloads"
    asyncio.run(_install_conda_packages(specs, entry / "env", download_directory, advance))
    shutil.rmtree(download_directory)


async def _install_conda_packages(
    specs: Sequence[str], prefix: Path, download_directory: Path, advance: ProgressCallback
) -> None:
    gateway = rattler.Gateway(cache_dir=download_directory / "index")
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=system)
    reporter: Any = _DownloadReporter(advance)  # rattler's protocol also lists optional methods.
    cache = download_directory / "packages"
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False, reporter=reporter)


class _DownloadReporter:
    """Converts rattler's cumulative byte count for each package to increments."""

    def __init__(self, advance: ProgressCallback) -> None:
        self._advance = advance
        self._received_bytes: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, package: int) -> int:
        return package

    def on_download_progress(self, package: int, received_bytes: int, total: int | None) -> None:
        self._advance(received_bytes - self._received_bytes.get(package, 0))
        self._received_bytes[package] = received_bytes


def _fetch_maven(coordinates: Sequence[str], entry: Path, advance: ProgressCallback) -> None:
    resolver = PythonResolver(progress_callback=lambda _name, _size: nullcontext(advance))
    maven = MavenContext(resolver, repo_cache=entry / "repository", timeout=HTTP_TIMEOUT_SECONDS)
    root_dependencies = [maven.create_dependency(Coordinate.parse(text)) for text in coordinates]
    direct_dependencies, transitive_dependencies = resolver.resolve(root_dependencies)
    scopes = "compile", "runtime"
    runtime_dependencies = [item for item in transitive_dependencies if item.scope in scopes]
    dependencies = direct_dependencies + runtime_dependencies
    jars = [dependency.artifact.resolve().relative_to(entry) for dependency in dependencies]
    (entry / "classpath").write_text("".join(f"{jar}\n" for jar in jars))


@contextmanager
def _show_live_progress(label: str) -> Iterator[ProgressCallback]:
    with _display_lock:
        task = _display.add_task(label, total=None)
        _display.start()
    try:
        yield lambda size: _display.advance(task, size)
    finally:
        with _display_lock:
            _display.remove_task(task)
            if not _display.tasks:
                _display.stop()


@contextmanager
def _print_progress_lines(label: str) -> Iterator[ProgressCallback]:
    received_bytes, last_printed_at = 0, time.monotonic()

    def add_bytes(size: int) -> None:
        nonlocal received_bytes, last_printed_at
        received_bytes += size
        if time.monotonic() - last_printed_at >= PRINT_INTERVAL_SECONDS:
            last_printed_at = time.monotonic()
            _console.print(f"Fetching {label}: {decimal(received_bytes)} received")

    _console.print(f"Fetching {label} (first use only)")
    yield add_bytes
