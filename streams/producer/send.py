"""`send` writes decisions from a file, an iterable or a stream to Kafka."""

import io
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, cast

from msgspec import Struct

from ...schemas.codecs.decision_file import read_json_values
from ...schemas.errors import InputError
from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.messages.builders import DecisionLike
from ...schemas.outcome import Outcome
from ..kafka.configuration import read_producer_configuration
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .sender import Sender
from .validation import DecisionValidator

type Source = str | os.PathLike[str] | BinaryIO | Iterable[DecisionLike]
type NumberedValues = Iterable[tuple[int, object]]

_CHUNK_BYTES = 256 * 1024


class Sent(Struct, frozen=True):
    count: int
    outcomes: Sequence[Outcome] = ()
    """If `wait` is set, this field has one final or parked outcome per decision, in input order."""


def send(
    source: Source,
    *,
    wait: bool = False,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> Sent:
    """Sends the decisions in `source`, and blocks until Kafka acknowledges them.

    If `wait` is set, the call also blocks until every decision has an outcome. A path or an
    iterable is validated in full first, and a validation error prevents all sending. An open binary
    file is streamed up to its first error. If `timeout` is None, the call fails after 30 s without
    progress.
    """
    with ExitStack() as stack:
        location_label, values = _open_source(source, stack)
        sender = Sender(settings or Settings(), WaitTimeout(timeout), track_offsets=wait)
        stack.enter_context(sender)
        configuration = read_producer_configuration(sender.cluster, sender.configuration)
        catalog, rules_version = (
            get_cached_catalog(configuration.lifecycles),
            configuration.rules_version,
        )
        validator = DecisionValidator(catalog, location_label, rules_version=rules_version)
        if isinstance(source, io.IOBase):
            _send_stream(sender, validator, values)
        else:
            for chunk in _spool_chunks(record[:2] for record in validator.validate_all(values)):
                sender.send(chunk)
        outcomes = sender.wait_for_outcomes(validator.max_wait_seconds) if wait else ()
        return Sent(sender.sent_count, outcomes)


def _open_source(source: Source, stack: ExitStack) -> tuple[str, NumberedValues]:
    if isinstance(source, str | os.PathLike):
        try:
            return "line", read_json_values(stack.enter_context(Path(source).open("rb")))
        except OSError as error:
            raise InputError(f"cannot read file {source}: {error.strerror}") from None
    if isinstance(source, io.TextIOBase):
        raise InputError("source is a text stream, expected a stream in binary mode or a path")
    if isinstance(source, io.IOBase):
        return "line", read_json_values(cast(BinaryIO, source))
    return "decision", enumerate([source] if isinstance(source, Mapping | Struct) else source, 1)


def _send_stream(sender: Sender, validator: DecisionValidator, values: NumberedValues) -> None:
    try:
        for input_number, value in values:
            sender.send([validator.validate_and_encode(input_number, value)[:2]])
    except InputError as error:
        message = f"{error}\nsending was aborted; decisions sent: {sender.sent_count:,}"
        raise InputError(message) from None


def _spool_chunks(records: Iterable[tuple[str, bytes]]) -> Iterator[list[tuple[str, bytes]]]:
    """Consumes all `records` before yielding the first chunk. Spools to disk to bound memory."""
    with tempfile.SpooledTemporaryFile(16 * _CHUNK_BYTES) as spool:
        chunk, byte_count, chunk_count = [], 0, 0
        for record in records:
            chunk.append(record)
            if (byte_count := byte_count + len(record[1])) > _CHUNK_BYTES:
                pickle.dump(chunk, spool)
                chunk, byte_count, chunk_count = [], 0, chunk_count + 1
        spool.seek(0)
        for _ in range(chunk_count):
            yield pickle.load(spool)
        yield chunk
