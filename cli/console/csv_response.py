"""Streams a CSV download."""

import io
from collections.abc import Generator, Iterable
from itertools import chain

from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..render import create_csv_writer

_CHUNK_CHARACTERS = 64 * 1024


def generate_csv_chunks(header: Iterable[str], rows: Iterable[Iterable[object]]) -> Generator[str]:
    """Yields CSV text. `rows` is read before the first chunk, so its error can set the status."""
    buffer = io.StringIO()
    write_row = create_csv_writer(buffer, "\r\n")
    # Spreadsheets need a BOM to detect UTF-8.
    buffer.write(f"\N{ZERO WIDTH NO-BREAK SPACE}{','.join(header)}\r\n")
    for row in rows:
        write_row(row)
        if buffer.tell() > _CHUNK_CHARACTERS:
            yield buffer.getvalue()
            buffer.truncate(buffer.seek(0))
    yield buffer.getvalue()


class CsvResponse(StreamingResponse):
    def __init__(self, chunks: Generator[str], file_name: str) -> None:
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
        super().__init__(chain([next(chunks)], chunks), 200, headers, "text/csv")
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            # An aborted download would otherwise keep its transaction open and block vacuum.
            await run_in_threadpool(self._chunks.close)
