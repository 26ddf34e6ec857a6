"""An archive's stored format, and the file operations that publish a staged batch.

archive.json                    the namespace that owns the location
<view>/<archive_id>.parquet     the published rows
manifests/<archive_id>.json     the hashes of a published batch, written last
staging/<archive_id>/           a batch whose orders may or may not have been deleted
"""

import re
import secrets
from collections.abc import Collection, Iterator
from datetime import datetime

import pyarrow
from msgspec import Struct
from msgspec.structs import replace
from pyarrow import parquet

from ...schemas.fault_points import FaultPoint
from .archive_export import VIEWS, ExportedOrder, OrderName
from .envelope import read_envelope, write_envelope
from .location import Location
from .parquet import ParquetFile, read_tables, write_tables

FORMAT_VERSION = 1
OWNER_NAME = "archive.json"
_MANIFEST_NAME = "manifest.json"
_ARCHIVE_ID_PATTERN = re.compile(r"\d{8}T\d{6}Z-p(?P<partition_id>\d{1,5})-[0-9a-f]{16}")

AFTER_FILE_PUBLISHED = FaultPoint[[str]]()
AFTER_MANIFEST_PUBLISHED = FaultPoint[[]]()


class Owner(Struct, frozen=True):
    namespace: str
    log_id: str
    """Distinguishes deployments that use the same namespace name. An `adopt` changes it."""


class BatchManifest(Struct, frozen=True):
    owner: Owner
    generation: int
    """The partition's generation, within which an order key identifies one order."""
    files: dict[str, ParquetFile]
    """One file for each view, named relative to the manifest if staged, or else to the location."""
    orders: list[ExportedOrder] = []
    """The orders of a staged batch. Empty once the batch is published."""


def generate_archive_id(partition_id: int, now: datetime) -> str:
    return f"{now:%Y%m%dT%H%M%SZ}-p{partition_id}-{secrets.token_hex(8)}"


def parse_partition_id(archive_id: str) -> int:
    return int(archive_id.split("-")[1].removeprefix("p"))


class ArchiveFiles(Struct, frozen=True):
    location: Location

    def read_owner(self) -> Owner | None:
        if not self.location.has_file(OWNER_NAME):
            return None
        return read_envelope(self.location, OWNER_NAME, Owner, FORMAT_VERSION)

    def write_owner(self, owner: Owner) -> None:
        write_envelope(self.location, OWNER_NAME, owner, FORMAT_VERSION)

    def list_staged_ids(self) -> list[str]:
        return list(filter(_ARCHIVE_ID_PATTERN.fullmatch, (self.location / "staging").list_names()))

    def list_published_ids(self) -> list[str]:
        """Returns the batches that have a manifest or an `orders` file."""
        names = [
            *(name.removesuffix(".json") for name in (self.location / "manifests").list_names()),
            *(name.removesuffix(".parquet") for name in (self.location / "orders").list_names()),
        ]
        return sorted(set(filter(_ARCHIVE_ID_PATTERN.fullmatch, names)))

    def get_staging_directory(self, archive_id: str) -> Location:
        return self.location / f"staging/{archive_id}"

    def write_staged_manifest(self, archive_id: str, manifest: BatchManifest) -> None:
        directory = self.get_staging_directory(archive_id)
        write_envelope(directory, _MANIFEST_NAME, manifest, FORMAT_VERSION)

    def read_staged_manifest(self, archive_id: str) -> BatchManifest:
        directory = self.get_staging_directory(archive_id)
        return read_envelope(directory, _MANIFEST_NAME, BatchManifest, FORMAT_VERSION)

    def check_staged_files(self, archive_id: str, manifest: BatchManifest) -> None:
        for file in manifest.files.values():
            self.get_staging_directory(archive_id).check_digest(file.name, file.digest)

    def delete_staged_batch(self, archive_id: str) -> None:
        self.location.delete_directory(f"staging/{archive_id}")

    def publish_batch(self, archive_id: str, skipped_keys: Collection[int]) -> BatchManifest:
        """Publishes an applied batch without its skipped orders. Resumes an interrupted call.

        Raises `FileError` if a file is missing or damaged, and then deletes nothing.
        """
        name = f"manifests/{archive_id}.json"
        if self.location.has_file(name):
            manifest = read_envelope(self.location, name, BatchManifest, FORMAT_VERSION)
        else:
            manifest = self._publish_files(archive_id, set(skipped_keys))
            write_envelope(self.location, name, manifest, FORMAT_VERSION)
            AFTER_MANIFEST_PUBLISHED.trigger()
        for file in manifest.files.values():
            self.location.check_digest(file.name, file.digest)
        self.delete_staged_batch(archive_id)
        return manifest

    def _publish_files(self, archive_id: str, skipped_keys: set[int]) -> BatchManifest:
        manifest = self.read_staged_manifest(archive_id)
        skipped_names = {order[2:] for order in manifest.orders if order.order_key in skipped_keys}
        sources = {view: f"staging/{archive_id}/{manifest.files[view].name}" for view in VIEWS}
        targets = {view: f"{view}/{archive_id}.parquet" for view in VIEWS}
        moved_views = {
            view
            for view in VIEWS
            if not (skipped_names or self.location.has_file(sources[view]))
            and self.location.has_file(targets[view])
        }
        # Check every file first, so that a damaged batch is not published in part.
        for view, file in manifest.files.items():
            names = targets if view in moved_views else sources
            self.location.check_digest(names[view], file.digest)
        files = {view: replace(file, name=targets[view]) for view, file in manifest.files.items()}
        for view in VIEWS:
            if skipped_names:
                files[view] = self._copy_without_orders(sources[view], targets[view], skipped_names)
            elif view not in moved_views:
                self.location.move_file(sources[view], targets[view])
            AFTER_FILE_PUBLISHED.trigger(view)
        return replace(manifest, files=files, orders=[])

    def _copy_without_orders(
        self, source_name: str, target_name: str, order_names: set[OrderName]
    ) -> ParquetFile:
        def filter_tables() -> Iterator[pyarrow.Table]:
            for table in read_tables(self.location, source_name):
                columns = (table[name].to_pylist() for name in ("tenant", "lane", "order_id"))
                mask = [name not in order_names for name in zip(*columns, strict=True)]
                yield table.filter(pyarrow.array(mask, pyarrow.bool_()))

        with self.location.open_file(source_name) as file:
            schema = parquet.read_schema(file)
        # Both the temporary and the final name are unique to this call, in case another run has
        # taken over the lock.
        copy = write_tables(
            filter_tables(), schema, self.location, f"{source_name}.{secrets.token_hex(4)}"
        )
        self.location.move_file(copy.name, target_name)
        return replace(copy, name=target_name)
