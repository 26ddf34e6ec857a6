"""Path and query parameters are decoded exactly, and an invalid one is named."""

import httpx2
import pytest
from starlette.requests import Request

from orderlane.streams.api.endpoint import (
    Endpoint,
    Id,
    Parameters,
    encode_path_segment,
    parse_parameters,
    parse_query,
)
from orderlane.streams.api.problems import Problem


class ExampleParameters(Parameters, frozen=True, kw_only=True, rename={"start": "from"}):
    lane: Id
    start: Id
    state: Id | None = None
    active: bool | None = None


def parse(query, lane="l"):
    request = Request({"type": "http", "query_string": query, "path_params": {"lane": lane}})
    endpoint = Endpoint("GET", "/{lane}", print, ExampleParameters)
    return parse_parameters(endpoint, request, parse_query(request))


@pytest.mark.parametrize("name", ["a/b", "a b+c", "заказ", "100%", "%2F", "?#", ".", "..", "null"])
def test_an_id_survives_a_path_and_a_query(name):
    url = httpx2.URL(f"/{encode_path_segment(name)}", params={"from": name, "state": name})
    lane = url.raw_path.decode().partition("?")[0].removeprefix("/")
    assert parse(url.query, lane) == ExampleParameters(lane=name, start=name, state=name)


@pytest.mark.parametrize(
    ("query", "lane", "expected"),
    [
        (b"", "l", "lacks the parameter `from`"),
        (b"from=", "l", "parameter from is invalid"),
        (b"from=1&state", "l", "parameter state is invalid"),
        (b"from=%00", "l", "parameter from is invalid"),
        (b"from=1&active=maybe", "l", "parameter active is invalid: Expected `bool`."),
        (b"from=1&active=null", "l", "parameter active is null"),
        (b"from=1&from=1", "l", "repeats the parameter 'from'"),
        (b"from=1&lane=l", "l", "'lane' is unknown; this endpoint accepts from, state, active."),
        (b"start=1", "l", "'start' is unknown"),
        (b"from=%ff", "l", "query is not percent-encoded UTF-8"),
        (b"&" * 50, "l", "more than 50 parameters"),
        (b"from=1", "%ED%A0%80", "path is not percent-encoded UTF-8"),
        (b"from=1", "x" * 201, "parameter lane is invalid"),
    ],
)
def test_an_invalid_parameter_is_named(query, lane, expected):
    with pytest.raises(Problem) as raised:
        parse(query, lane)
    assert (raised.value.details.status, raised.value.details.reason) == (400, "malformed")
    assert expected in raised.value.details.detail
