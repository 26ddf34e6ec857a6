"""`Outbox` lists, counts and removes stored rows, without connecting to Kafka."""

import base64
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, Self

from msgspec import Struct
from sqlalchemy import Table, func, select

from ....schemas.codecs.json_decision import to_json_mapping
from ....schemas.codecs.records import decode_record
from ....schemas.messages.decision import Decision
from ....schemas.times import to_datetime, to_micros
from ...settings import Settings
from .storage import Selection, Storage
from .transport import Destination

PENDING = "pending"
REJECTED = "rejected"

_PAGE_SIZE = 500


class OutboxRow(Struct, frozen=True):
    sequence: int
    phase: str
    """The phase is `pending`, `deletion-pending`, `rejection-pending` or `rejected`."""
    stored_at: datetime
    error: str | None
    decision: dict[str, Any]
    """The decision's JSON representation, which `submit` and `send` accept."""


class Outbox:
    def __init__(self, settings: Settings | None = None, *, create: bool = True) -> None:
        """With `create=False`, raises `InputError` if the outbox does not exist."""
        settings = settings or Settings()
        self._storage = Storage(settings, create=create)
        self._database, self._tables = self._storage.database, self._storage.tables
        self.destination = Destination(self._storage, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def rows(self) -> Iterator[OutboxRow]:
        """Yields the rows that are in the outbox at the start of iteration, oldest first."""
        return self._iterate_rows(self._tables.decisions)

    def rejected(self) -> Iterator[OutboxRow]:
        """Yields the rejected rows with their errors. Only `discard` deletes these rows."""
        return self._iterate_rows(self._tables.rejected)

    def count(self, *, rejected: bool = False) -> int:
        table = self._tables.rejected if rejected else self._tables.decisions
        return int(self._database.fetch_scalar(select(func.count()).select_from(table)))

    def get_last_error(self) -> str | None:
        """Returns the error that prevented the last leader from sending every row, or None."""
        cause: str | None = self._database.fetch_scalar(select(self._tables.leader.c.trouble))
        return cause

    def remove(self, sequences: Collection[int | OutboxRow]) -> int:
        """Deletes pending rows, and returns their count. A row in flight may still reach Kafka.

        An `OutboxRow` selects only that row, even if a failover has reused its sequence.
        """
        return self._storage.remove_pending(_build_selection(sequences))

    def discard(self, sequences: Collection[int | OutboxRow]) -> int:
        """Deletes rejected rows, selected as in `remove`, and returns their count."""
        return self._storage.discard_rejected(_build_selection(sequences))

    def adopt(self) -> None:
        """Binds the outbox, with its stored rows, to the Kafka cluster in its settings."""
        self.destination.adopt()

    def _iterate_rows(self, table: Table) -> Iterator[OutboxRow]:
        previous_sequence = 0
        last_sequence = self._database.fetch_scalar(select(func.max(table.c.sequence))) or 0
        while previous_sequence < last_sequence:
            is_in_range = table.c.sequence.between(previous_sequence + 1, last_sequence)
            query = select(table).where(is_in_range).order_by("sequence").limit(_PAGE_SIZE)
            with self._database.transaction(is_write=False) as connection:
                page = connection.execute(query).mappings().all()
            for row in page:
                decision = decode_record(base64.b64decode(row["value"]))
                assert isinstance(decision, Decision)
                phase, mapping = row.get("phase", REJECTED) or PENDING, to_json_mapping(decision)
                stored_at = to_datetime(row["stored_at"])
                yield OutboxRow(row["sequence"], phase, stored_at, row["error"], mapping)
            previous_sequence = page[-1]["sequence"] if page else last_sequence


def _build_selection(rows: Collection[int | OutboxRow]) -> Selection:
    return [
        (row.sequence, to_micros(row.stored_at)) if isinstance(row, OutboxRow) else (row, None)
        for row in rows
    ]
