"""The Jinja environment and its formatting filters."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup, escape

from ...projector.queries.reports import Row
from ..render import format_plain_text
from .amounts import format_detail, format_money
from .table_labels import label_cells

_CODE_SPAN_PATTERN = re.compile(r"`([^`]+)`")


def create_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_escape_invisible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(money=format_money, detail=format_detail, number=_format_number)
    environment.filters.update(timestamp=_format_timestamp, age=_format_age)
    environment.filters.update(elapsed_seconds=_get_elapsed_seconds, label_cells=label_cells)
    environment.filters.update(order_url=_build_order_url, party_url=_build_party_url, zip=zip)
    environment.filters.update(description=_format_description)
    # A form must submit an id unchanged, so `verbatim` escapes only HTML.
    environment.filters.update(verbatim=escape)
    for name in environment.list_templates():
        environment.get_template(name)
    return environment


def _escape_invisible(value: object) -> object:
    """Escapes characters that reorder or hide text, unless `value` is `Markup`."""
    return value if isinstance(value, Markup) else format_plain_text(value)


def _format_description(text: str, *, as_html: bool = True) -> str:
    """Converts backtick spans to <code> elements, or to plain text for a tooltip."""
    if not as_html:
        return _CODE_SPAN_PATTERN.sub(r"\1", text)
    parts = _CODE_SPAN_PATTERN.split(format_plain_text(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _format_number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.0f}"


def _format_timestamp(value: datetime | None) -> str:
    return f"{value.astimezone(UTC).isoformat(' ', 'seconds')[:-6]} UTC" if value else ""


def _get_elapsed_seconds(monotonic_time: float) -> float:
    return round(max(0.0, time.monotonic() - monotonic_time), 1)


def _format_age(monotonic_time: float) -> str:
    """Formats an age as `formatAge` in console.js does."""
    seconds = int(_get_elapsed_seconds(monotonic_time))
    if seconds < 120:
        return f"{seconds} s ago"
    return f"{seconds // 60} min ago" if seconds < 7200 else f"{seconds // 3600} h ago"


def _build_order_url(order: Row) -> str:
    parameters = {"tenant": order["tenant"], "lane": order["lane"], "id": order["order_id"]}
    return f"/order?{urlencode(parameters)}"


def _build_party_url(row: Row, kind: str, party_id: str) -> str:
    parameters = {"kind": kind, "tenant": row["tenant"], "lane": row["lane"], "id": party_id}
    return f"/party?{urlencode(parameters)}"
