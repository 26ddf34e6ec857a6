"""A JSON file that carries its own format version and hash."""

import hashlib

import msgspec
from msgspec import Struct

from ...schemas.errors import OrderlaneError
from .location import FileError, Location


class _Envelope(Struct):
    """These three fields are the same in every format version."""

    format_version: int
    sha256: str
    """The hash of `manifest` without whitespace between tokens."""
    manifest: msgspec.Raw


class FormatVersionError(OrderlaneError):
    """A later release wrote the file."""


def write_envelope(location: Location, name: str, manifest: Struct, format_version: int) -> None:
    content = msgspec.json.encode(manifest)
    envelope = _Envelope(format_version, _hash_json(content), msgspec.Raw(content))
    location.write_bytes(name, msgspec.json.format(msgspec.json.encode(envelope)))


def read_envelope[Manifest](
    location: Location, name: str, manifest_type: type[Manifest], max_format_version: int
) -> Manifest:
    """Raises `FileError` if the file is missing or damaged."""
    try:
        envelope = msgspec.json.decode(location.read_bytes(name), type=_Envelope)
        if _hash_json(bytes(envelope.manifest)) != envelope.sha256:
            raise msgspec.DecodeError("its content does not match its SHA-256")
        if not 1 <= envelope.format_version <= max_format_version:
            raise FormatVersionError(
                f"{location}/{name} has format version {envelope.format_version}, and this "
                f"release reads up to {max_format_version}; upgrade Orderlane"
            )
        return msgspec.json.decode(envelope.manifest, type=manifest_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FileError(f"{location}/{name} is damaged: {error}") from None


def _hash_json(content: bytes) -> str:
    return hashlib.sha256(msgspec.json.format(content, indent=-1)).hexdigest()
