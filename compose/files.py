"""Creates private files and directories atomically."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..schemas.errors import InputError


def create_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    file_status = directory.stat()
    # Mode 0700 on a shared directory such as /tmp would lock out all other users.
    if file_status.st_uid != os.geteuid() or file_status.st_mode & stat.S_ISVTX:
        raise InputError(
            f"Directory {directory} is shared or has another owner; the local stack requires a "
            "private directory. Set ORDERLANE_HOME to a new directory."
        )
    directory.chmod(0o700)


def write_private_file(path: Path, content: bytes) -> None:
    """Replaces `path` atomically, with mode 0600. The caller must be the only writer."""
    temporary_path = path.with_name(f"{path.name}.new")
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yields an empty directory, which is renamed to `directory` only if the block succeeds."""
    prefix = f"{directory.name}.new-"
    for stale_path in directory.parent.glob(f"{prefix}*"):
        shutil.rmtree(stale_path, ignore_errors=True)
    # Use a unique name, because an orphaned subprocess may still write to the previous directory.
    temporary_path = Path(tempfile.mkdtemp(prefix=prefix, dir=directory.parent))
    yield temporary_path
    temporary_path.rename(directory)
