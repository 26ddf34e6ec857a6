"""Runs programs as `nobody`, with no Linux capabilities, when the caller is root.

PostgreSQL cannot run as root, and `nobody` cannot traverse root's directories. A program therefore
accesses its data through inherited descriptors, and is installed in a world-readable directory.
"""

import os
import shutil
import stat
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from ..schemas.errors import UnavailableError
from .packages import fetch_conda_environment, get_cache_directory

NOBODY_ID = 65534
SYSTEM_CACHE = Path("/var/cache/orderlane")

_USER_OPTIONS = (f"--reuid={NOBODY_ID}", f"--regid={NOBODY_ID}", "--clear-groups")
_CAPABILITY_OPTIONS = ("--inh-caps=-all", "--bounding-set=-all", "--no-new-privs")


def is_root() -> bool:
    return os.geteuid() == 0


def get_command_prefix() -> list[str]:
    """Returns the arguments that drop root's privileges, or an empty list for a non-root user."""
    if not is_root():
        return []
    if setpriv := shutil.which("setpriv"):
        return [setpriv, *_USER_OPTIONS, *_CAPABILITY_OPTIONS]
    hint = "Run as another user, or install util-linux's setpriv."
    raise UnavailableError(f"PostgreSQL cannot run as root. {hint}")


def install_environment(spec: str) -> Path:
    """Returns the prefix of a conda environment that the unprivileged user can run.

    A descriptor cannot replace the prefix, because PostgreSQL calls realpath(3) on its executable.
    """
    if not is_root():
        return fetch_conda_environment(spec)
    cache = get_cache_directory()
    cache.mkdir(parents=True, exist_ok=True)
    if not all(path.stat().st_mode & stat.S_IXOTH for path in (cache, *cache.parents)):
        cache = SYSTEM_CACHE
        try:
            cache.mkdir(exist_ok=True)
        except OSError as error:
            raise UnavailableError(
                f"User nobody cannot access {get_cache_directory()}, and creating {cache} failed: "
                f"{error.strerror}. Set ORDERLANE_CACHE to a world-readable directory."
            ) from error
        with suppress(OSError):
            cache.chmod(0o755)
    prefix = fetch_conda_environment(spec, cache=cache)
    # Overrides a strict umask. Failure is ignored: a read-only cache may already be readable.
    subprocess.run(["chmod", "-R", "a+rX", prefix.parent], check=False, capture_output=True)
    return prefix


class SharedPaths(ExitStack):
    """Gives a child process access to paths whose parent directories are not traversable.

    Start the child inside the `with` block, with `descriptors` as `pass_fds`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.descriptors: list[int] = []

    def share_path(self, path: Path) -> str:
        """Chowns `path` to the unprivileged user, and returns its path in the child process."""
        if not is_root():
            return str(path)
        self.descriptors.append(descriptor := os.open(path, os.O_RDONLY))
        self.callback(os.close, descriptor)
        os.fchown(descriptor, NOBODY_ID, NOBODY_ID)
        return f"/proc/self/fd/{descriptor}"
