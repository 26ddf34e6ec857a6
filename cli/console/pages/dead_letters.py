"""The list of dead letters, the page of one dead letter, and the download of its bytes."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....projector.queries import dead_letters
from ....projector.queries.dead_letters import DeadLetterId, DeadLetterRow
from ....projector.storage.partitions import read_partitions
from ....schemas.errors import InputError, OrderlaneError
from ....schemas.messages.decision import Decision
from ....schemas.times import to_datetime
from ....streams.admin.dead_letter_standing import ClassifiedLetter, classify_dead_letters
from ....streams.kafka.registry import get_schema_registry
from ..keyset_paging import PAGE_SIZE, build_page_links, parse_cursor
from ..renderer import Renderer, get_choice, get_query_parameters
from ..snapshot_time import SnapshotTime

_MAX_DECODED_BYTES = 16 * 1024
"""The list decodes no larger value, which bounds its response time."""


class _Card:
    """A dead letter as the templates show it."""

    def __init__(self, row: DeadLetterRow, letter: ClassifiedLetter | None) -> None:
        self.id, self.row = DeadLetterId.from_row(row), row
        self.recorded_at = to_datetime(row.recorded_at)
        self.dismissed_at = None if row.dismissed_at is None else to_datetime(row.dismissed_at)
        self.standing = letter.standing if letter else None
        record = letter.record if letter else None
        self.decision: Decision | None = record.operation.decision if record else None


def create_routes(renderer: Renderer) -> list[Route]:
    return [
        Route("/dead-letters", partial(_render_list, renderer)),
        Route("/dead-letter", partial(_render_letter, renderer)),
        Route("/dead-letter.bin", partial(_download_bytes, renderer)),
    ]


def _render_list(renderer: Renderer, request: Request) -> Response:
    after = parse_cursor(request, length=4)
    status = get_choice(get_query_parameters(request), "status", "open", "dismissed")
    with renderer.open_snapshot() as connection:
        snapshot = SnapshotTime(connection)
        counts = {
            "open": dead_letters.count_dead_letters(connection, is_dismissed=False),
            "dismissed": dead_letters.count_dead_letters(connection, is_dismissed=True),
        }
        rows = dead_letters.read_dead_letter_page(
            connection,
            after,
            PAGE_SIZE + 1,
            is_dismissed=status == "dismissed",
            max_bytes=_MAX_DECODED_BYTES,
        )
        cards = _build_cards(renderer, connection, rows[:PAGE_SIZE])
    links = build_page_links(request, [row.sort_key for row in rows])
    values = {"status": status, "counts": counts, "links": links, "snapshot": snapshot}
    return renderer.render_page(request, "dead_letters", cards=cards, **values)


def _render_letter(renderer: Renderer, request: Request) -> Response:
    letter_id = _get_letter_id(request)
    with renderer.open_snapshot() as connection:
        snapshot = SnapshotTime(connection)
        row = dead_letters.read_dead_letter(connection, letter_id)
        [card] = _build_cards(renderer, connection, [row])
    return renderer.render_page(request, "dead_letter", card=card, snapshot=snapshot)


def _download_bytes(renderer: Renderer, request: Request) -> Response:
    letter_id = _get_letter_id(request)
    part = get_choice(get_query_parameters(request), "part", "value", "key")
    with renderer.open_snapshot() as connection:
        content = getattr(dead_letters.read_dead_letter(connection, letter_id), part)
    if content is None:
        raise InputError(f"the {part} of dead letter {letter_id} is null")
    # A producer chose these bytes, so the browser must save them and never render them.
    file_name = f"dead-letter-{str(letter_id).replace(':', '-')}-{part}.bin"
    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return Response(content, headers=headers, media_type="application/octet-stream")


def _build_cards(
    renderer: Renderer, connection: Connection, rows: Sequence[DeadLetterRow]
) -> list[_Card]:
    """Leaves a card's standing None if its value is truncated."""
    if not rows:
        return []
    whole_rows = [row for row in rows if len(row.value or b"") == (row.value_size or 0)]
    [partition] = read_partitions(connection, [0])
    classify = partial(classify_dead_letters, connection, whole_rows, partition.configuration)
    try:
        letters = list(classify(get_schema_registry(renderer.settings)))
    except OrderlaneError:
        # Without the registry a framed value is unreadable, and its card refers to the command.
        letters = list(classify(None))
    letters_by_id = {DeadLetterId.from_row(letter.row): letter for letter in letters}
    return [_Card(row, letters_by_id.get(DeadLetterId.from_row(row))) for row in rows]


def _get_letter_id(request: Request) -> DeadLetterId:
    return DeadLetterId.parse(get_query_parameters(request).get("id", ""))
