"""Parses and builds the `after` parameter of a list that is sorted by a tuple of integers."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from starlette.requests import Request

from ...schemas.errors import InputError
from .renderer import get_query_parameters

PAGE_SIZE = 50


class PageLinks(NamedTuple):
    first_url: str | None
    """None on the first page."""
    next_url: str | None
    """None on the last page."""


def parse_cursor(request: Request, length: int) -> tuple[int, ...] | None:
    """Returns the sort key, of `length` integers, that the requested page follows."""
    if not (cursor := get_query_parameters(request).get("after")):
        return None
    if not re.fullmatch(r"\.".join([r"[0-9]{1,18}"] * length), cursor):
        raise InputError(f"after is {cursor[:100]!r}, expected the value in a Next page link")
    return tuple(map(int, cursor.split(".")))


def build_page_links(request: Request, sort_keys: Sequence[Sequence[int]]) -> PageLinks:
    """`sort_keys` are those of the rows that were read with a limit of `PAGE_SIZE + 1`."""
    filters = dict(request.query_params)
    is_first_page = not filters.pop("after", None)

    def build_url(parameters: Mapping[str, str]) -> str:
        return f"{request.url.path}?{urlencode(parameters)}".removesuffix("?")

    next_url = None
    if len(sort_keys) > PAGE_SIZE:
        next_url = build_url({**filters, "after": ".".join(map(str, sort_keys[PAGE_SIZE - 1]))})
    return PageLinks(None if is_first_page else build_url(filters), next_url)
