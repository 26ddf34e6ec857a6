"""Debian's builds of the programs that conda-forge lacks."""

import shutil
import subprocess
from contextlib import contextmanager


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class AptClient:
    """An apt client that needs no root: it has private package lists and installs nothing."""

    def __init__(self, directory):
        self._directory = directory
        self._apt_options = "-o", f"Dir::State::Lists={directory}", "-o", f"Dir::Cache={directory}"
        (directory / "partial").mkdir(parents=True)
        run_checked("apt-get", *self._apt_options, "update")

    def query_cache(self, *arguments):
        return run_checked("apt-cache", *self._apt_options, *arguments)

    def extract_packages(self, *packages):
        """Downloads and extracts `packages`, and returns the root directory of their files."""
        run_checked("apt-get", *self._apt_options, "download", *packages, cwd=self._directory)
        for package in self._directory.glob("*.deb"):
            run_checked("dpkg-deb", "--extract", package, self._directory / "files")
        return self._directory / "files"


@contextmanager
def open_apt_client(entry, program):
    """Yields a temporary apt client. The caller moves the files to keep into `entry`."""
    assert shutil.which("apt-get"), f"apt-get is not installed; put {program} on PATH"
    yield AptClient(entry / "work")
    shutil.rmtree(entry / "work")
