"""Durable file operations on a local directory or an object store's URL."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Self

import pyarrow
from msgspec import Struct
from pyarrow import fs

from ...schemas.errors import InputError, OrderlaneError

_URL_SCHEMES = ("s3", "gs", "abfs", "abfss")
_PARTIAL_SUFFIX = ".partial"
_CREDENTIALS_PATTERN = re.compile(r"[^:/?#]*:.*@", re.DOTALL)
"""The match extends to the last `@`, because an unencoded secret can contain that character."""


class FileError(OrderlaneError):
    """A file cannot be read or written, or differs from its manifest."""


class FileDigest(Struct, frozen=True):
    size: int
    sha256: str


class Location(Struct, frozen=True):
    """A directory. File names are relative to it, and use `/`."""

    filesystem: fs.FileSystem
    path: str
    label: str
    """The location for messages, without any credentials."""

    @classmethod
    def parse(cls, location: str | os.PathLike[str]) -> Self:
        """Accepts a path, or a URL with one of `_URL_SCHEMES`."""
        value = os.fspath(location)
        if not value.strip():
            raise InputError("the location is empty; expected a directory or a URL such as s3://")
        if "://" not in value:
            # `Path("s3://bucket")` is `s3:/bucket`, which would name a local directory.
            if (prefix := value.partition(":/")[0]) != value and prefix in _URL_SCHEMES:
                raise InputError(
                    f"the location starts with {prefix}:/, expected {prefix}://; pass a URL as a "
                    "str, not as a Path"
                )
            path = str(Path(value).expanduser().absolute())
            return cls(fs.LocalFileSystem(), path, path)
        scheme, _, address = value.partition("://")
        credentials = match[0] if (match := _CREDENTIALS_PATTERN.match(address)) else ""
        address = re.split("[?#]", address.removeprefix(credentials))[0]
        label = f"{scheme}://{address}".rstrip("/")
        if re.search("[/?#@]", credentials.removesuffix("@")):
            raise InputError(
                f"the credentials of location {label} must be percent-encoded, as must any later @"
            )
        if scheme not in _URL_SCHEMES:
            schemes = ", ".join(f"{scheme}://" for scheme in _URL_SCHEMES)
            raise InputError(f"location {label} is unsupported; expected a directory, {schemes}")
        try:
            filesystem, path = fs.FileSystem.from_uri(value)
        except (OSError, pyarrow.ArrowException) as error:
            raise FileError(f"cannot open {label}: {str(error).replace(value, label)}") from None
        return cls(filesystem, path.rstrip("/"), label)

    def __str__(self) -> str:
        return self.label

    def __truediv__(self, name: str) -> Location:
        return Location(self.filesystem, self._resolve_name(name), f"{self.label}/{name}")

    def list_names(self) -> list[str]:
        """Returns the sorted names of the entries, or an empty list if the directory is missing."""
        with self.translate_errors("list", ""):
            entries = self.filesystem.get_file_info(fs.FileSelector(self.path, True))
        return sorted(entry.base_name for entry in entries)

    def has_file(self, name: str) -> bool:
        with self.translate_errors("read", name):
            return bool(self.filesystem.get_file_info(self._resolve_name(name)).is_file)

    @contextmanager
    def open_file(self, name: str) -> Iterator[pyarrow.NativeFile]:
        with (
            self.translate_errors("read", name),
            self.filesystem.open_input_file(self._resolve_name(name)) as file,
        ):
            yield file

    def read_bytes(self, name: str) -> bytes:
        with self.open_file(name) as file:
            return bytes(file.read())

    def compute_digest(self, name: str) -> FileDigest:
        with self.open_file(name) as file:
            return FileDigest(file.size(), hashlib.file_digest(file, "sha256").hexdigest())

    def check_digest(self, name: str, expected: FileDigest) -> None:
        if (actual := self.compute_digest(name)) != expected:
            raise FileError(
                f"{self.label}/{name} is damaged: it has {actual.size:,} bytes and SHA-256 "
                f"{actual.sha256[:16]}, expected {expected.size:,} and {expected.sha256[:16]}"
            )

    @contextmanager
    def create_file(self, name: str) -> Iterator[pyarrow.NativeFile]:
        """Yields a stream. The file appears under `name` only when it is complete and durable.

        A local file is private to its owner, because it can hold customers' data.
        """
        partial_name = name + _PARTIAL_SUFFIX
        path = self._resolve_name(partial_name)
        with self.translate_errors("write", name):
            self._create_parent(path)
            try:
                if isinstance(self.filesystem, fs.LocalFileSystem):
                    Path(path).touch(0o600)
                with self.filesystem.open_output_stream(path, compression=None) as file:
                    yield file
                self._sync_path(Path(path))
            except BaseException:
                with suppress(OSError):
                    self.filesystem.delete_file(path)
                raise
        self.move_file(partial_name, name)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.create_file(name) as file:
            file.write(content)

    def move_file(self, source_name: str, target_name: str) -> None:
        target = self._resolve_name(target_name)
        with self.translate_errors("write", target_name):
            self._create_parent(target)
            self.filesystem.move(self._resolve_name(source_name), target)
            self._sync_path(Path(target).parent)

    def delete_file(self, name: str) -> None:
        with self.translate_errors("delete", name), suppress(FileNotFoundError):
            self.filesystem.delete_file(self._resolve_name(name))

    def delete_directory(self, name: str) -> None:
        with self.translate_errors("delete", name), suppress(FileNotFoundError):
            self.filesystem.delete_dir(self._resolve_name(name))

    @contextmanager
    def translate_errors(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileError(f"cannot {verb} {self.label}/{name}: it is missing") from None
        except (OSError, pyarrow.ArrowException) as error:
            raise FileError(f"cannot {verb} {self.label}/{name}: {error}") from None

    def _resolve_name(self, name: str) -> str:
        # Manifests supply names, so a name must not leave the directory.
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise FileError(f"file name {name!r} is outside {self.label}")
        return f"{self.path}/{name}"

    def _create_parent(self, path: str) -> None:
        """An object store needs no directories."""
        if isinstance(self.filesystem, fs.LocalFileSystem):
            missing_directories = [parent for parent in Path(path).parents if not parent.exists()]
            for directory in reversed(missing_directories):
                directory.mkdir(0o700, exist_ok=True)
                self._sync_path(directory.parent)

    def _sync_path(self, path: Path) -> None:
        """Flushes a local file or directory, because data is deleted once a file is written."""
        if isinstance(self.filesystem, fs.LocalFileSystem):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
