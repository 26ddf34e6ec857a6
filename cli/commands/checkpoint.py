"""The `checkpoint` command, which writes the projection to files."""

from typing import Annotated

from typer import Option

from ... import streams
from ...streams.settings import Settings
from ..options import Json
from ..render import format_count, format_plain_text, print_json

_LOCATION_HELP = "A directory, or an object store's URL such as s3://bucket/path."


def checkpoint(
    settings: Settings,
    to: Annotated[str, Option(metavar="LOCATION", help=_LOCATION_HELP)],
    json: Json = False,
) -> None:
    """Verify one snapshot of the database, and write it to Parquet files."""
    result = streams.checkpoint(to, settings=settings)
    if json:
        print_json([result])
        return
    counts = f"{format_count(result.rows, 'row')} after {format_count(result.outcomes, 'outcome')}"
    print(f"wrote checkpoint {format_plain_text(result.location)}")
    print(
        f"{counts}, {result.size / 1e6:,.1f} MB; "
        f"verify took {result.verify_seconds:,.1f} s, and the export {result.export_seconds:,.1f} s"
    )
