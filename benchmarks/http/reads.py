"""Measures each read endpoint. Each request is for a random order or its party."""

import itertools
import json
import time
from contextlib import closing
from statistics import median

import uvloop

from orderlane.streams import Settings

from ..harness import Harness
from .client import InvalidRun, encode_request, open_connection
from .system import HttpSystem

_SAMPLE_COUNT = 25
_WARM_UP_COUNT = 8
_PERIOD = "from=2000-01-01&to=2100-01-01"
_FIELDS = "lane", "order_id", "merchant_id", "courier_id", "customer_id", "payment_ref"
_PATHS = frozendict(
    {
        "order": "/v1/lanes/{lane}/orders/{order_id}",
        "operation": "/v1/lanes/{operation_lane}/operations/{operation_id}",
        "list": "/v1/orders",
        "list by lane": "/v1/orders?lane={lane}",
        "list by merchant": "/v1/orders?lane={lane}&merchant_id={merchant_id}",
        "list by courier": "/v1/orders?lane={lane}&courier_id={courier_id}",
        "list by customer": "/v1/orders?customer_id={customer_id}",
        "list by payment": "/v1/orders?payment_ref={payment_ref}",
        "list by open state": "/v1/orders?state=ready",
        "list by final state": "/v1/orders?state=settled",
        "list of active": "/v1/orders?active=true",
        "list of finished": "/v1/orders?active=false",
        "merchant": "/v1/lanes/{lane}/merchants/{merchant_id}",
        "courier": "/v1/lanes/{lane}/couriers/{courier_id}",
        "merchant statement": "/v1/lanes/{lane}/merchants/{merchant_id}/statement?" + _PERIOD,
        "courier statement": "/v1/lanes/{lane}/couriers/{courier_id}/statement?" + _PERIOD,
    }
)
_REQUEST_COUNT = _WARM_UP_COUNT + _SAMPLE_COUNT


def sample_operations(harness: Harness, settings: Settings) -> list[tuple[str, str]]:
    """Returns random (lane, operation id) pairs. Call it before orders are copied."""
    query = "SELECT lane, operation_id FROM {ns}.fact_rows WHERE order_key IS NOT NULL"
    return harness.run_query(settings, f"{query} ORDER BY random() LIMIT {_REQUEST_COUNT}")


def measure_reads(
    harness: Harness, settings: Settings, api: HttpSystem, operations: list[tuple[str, str]]
) -> dict[str, float]:
    """Returns each endpoint's median response time in ms."""
    query = f"SELECT {', '.join(_FIELDS)} FROM {{ns}}.order_rows WHERE NOT active ORDER BY random()"
    sample = harness.run_query(settings, f"{query} LIMIT {_REQUEST_COUNT * len(_PATHS)}")
    remaining_orders, medians = itertools.cycle(sample), {}
    for name, template in _PATHS.items():
        orders = itertools.islice(remaining_orders, _REQUEST_COUNT)
        paths = [
            template.format(
                **dict(zip(_FIELDS, order, strict=True)),
                operation_lane=lane,
                operation_id=operation_id,
            )
            for order, (lane, operation_id) in zip(orders, operations, strict=False)
        ]
        durations = uvloop.run(_time_requests(api, paths))
        medians[name] = median(durations[_WARM_UP_COUNT:]) * 1000
    return medians


async def _time_requests(api: HttpSystem, paths: list[str]) -> list[float]:
    durations = []
    with closing(await open_connection(api.port)) as connection:
        for path in paths:
            request, start_time = encode_request(path, api.headers), time.perf_counter()
            response = await connection.send_request(request)
            durations.append(time.perf_counter() - start_time)
            if json.loads(response.check_status().body).get("items") == []:
                raise InvalidRun(f"{path} returned no items")
    return durations
