"""The list of orders, and the overdue page."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....projector.queries import reports
from ....projector.queries.lanes import resolve_selection
from ....projector.queries.order_list import OrderFilter, is_id_stored
from ....projector.storage.clock import read_server_time
from ....projector.storage.partitions import read_current_catalogs
from ....projector.storage.selection import check_name
from ....schemas.errors import InputError
from ....schemas.lifecycle.catalog import Catalog
from ....schemas.lifecycle.model import Lifecycle
from ..lane_shard import read_partition_ids
from ..order_pager import get_sort_order, read_order_listing
from ..renderer import Renderer, get_choice, get_query_parameters
from ..sampler import OverviewSampler

MAX_OVERDUE_ORDERS = 100

_ID_FIELDS = frozendict(
    merchant="merchant_id", courier="courier_id", customer="customer_id", payment_ref="payment_ref"
)
_FORM_FIELDS = (
    *("tenant", "lane", "lifecycle", "state", "status", *_ID_FIELDS),
    *("older_than", "newer_than", "age_since", "sort"),
)
_ACTIVE_BY_STATUS = frozendict({"": None, "open": True, "finished": False})
_TIME_PREFIXES = frozendict(state="entered", creation="created")
_AGE_PATTERN = re.compile(r"([0-9]{1,6}) *(s|m|min|h|d)")
_UNIT_SECONDS = frozendict(s=1, m=60, min=60, h=3600, d=86_400)


class SampledTotal(NamedTuple):
    order_count: int
    counted_at: float


def create_routes(renderer: Renderer) -> list[Route]:
    return [
        Route("/orders", partial(_render_orders, renderer)),
        Route("/overdue", partial(_render_overdue, renderer)),
    ]


def _render_orders(renderer: Renderer, request: Request) -> Response:
    query = get_query_parameters(request)
    form = {name: query.get(name, "") for name in _FORM_FIELDS}
    values: dict[str, object] = {"listing": None, "sampled_total": None, "error": None}
    with renderer.open_snapshot(lane=form["lane"]) as connection:
        catalog = _read_catalog(connection, form["lane"])
        versions = catalog.versions if catalog else []
        try:
            if unknown_names := query.keys() - {*_FORM_FIELDS, "cursor"}:
                expected = ", ".join(_FORM_FIELDS)
                raise InputError(f"there is no filter {min(unknown_names)!r}; expected {expected}")
            form["sort"] = get_sort_order(query)
            order_filter = _parse_filter(connection, renderer.sampler, form)
            order_filter = order_filter.resolve_state(catalog) if catalog else order_filter
            values["listing"] = read_order_listing(connection, order_filter, query)
            values["sampled_total"] = _get_sampled_total(renderer.sampler, order_filter, versions)
        except InputError as error:
            values["error"] = str(error)  # The form stays, so that the user can correct it.
    return renderer.render_page(
        request,
        "orders",
        400 if values["error"] else 200,
        form=form,
        lifecycles=sorted({item.name for item in versions}),
        states=list(dict.fromkeys(name for item in versions for name in item.states)),
        **values,
    )


def _render_overdue(renderer: Renderer, request: Request) -> Response:
    with renderer.open_snapshot() as connection:
        rows = reports.read_oldest_overdue_orders(connection, MAX_OVERDUE_ORDERS + 1)
    is_truncated = len(rows) > MAX_OVERDUE_ORDERS
    return renderer.render_page(
        request, "overdue", rows=rows[:MAX_OVERDUE_ORDERS], is_truncated=is_truncated
    )


def _read_catalog(connection: Connection, lane: str) -> Catalog | None:
    """Returns the catalog of the partition of `lane`, or the latest catalog if `lane` is blank."""
    catalogs = read_current_catalogs(connection)
    if lane.strip():
        [partition_id] = read_partition_ids(connection, lane.strip())
        return catalogs.get(partition_id)
    # A partition that lags has a prefix of the others' lifecycle files.
    return max(catalogs.values(), key=lambda item: len(item.versions), default=None)


def _parse_filter(
    connection: Connection, sampler: OverviewSampler, form: Mapping[str, str]
) -> OrderFilter:
    for name, value in form.items():
        check_name(name, value)
    selection = resolve_selection(connection, form["tenant"], form["lane"], sampler.lanes)
    fields: dict[str, Any] = {name: form[name].strip() or None for name in ("lifecycle", "state")}
    for name, field in _ID_FIELDS.items():
        value = form[name]
        # Surrounding whitespace is a copy-paste artifact, unless a stored id has it.
        if value != value.strip() and not is_id_stored(connection, field, value):
            value = value.strip()
        fields[field] = value or None
    fields["active"] = _ACTIVE_BY_STATUS[get_choice(form, "status", *_ACTIVE_BY_STATUS)]
    prefix = _TIME_PREFIXES[get_choice(form, "age_since", *_TIME_PREFIXES)]
    min_age, max_age = _parse_age(form, "older_than"), _parse_age(form, "newer_than")
    if min_age is not None and max_age is not None and min_age >= max_age:
        bounds = f"older than {form['older_than'].strip()} and newer than"
        raise InputError(f"no order can be {bounds} {form['newer_than'].strip()}")
    now = read_server_time(connection)
    for suffix, age in ("before", min_age), ("since", max_age):
        fields[f"{prefix}_{suffix}"] = None if age is None else now - age
    return OrderFilter(tenant=selection.tenant, lane=selection.lane, **fields)


def _parse_age(form: Mapping[str, str], name: str) -> int | None:
    """Returns the duration in the field `name` in microseconds, or None if the field is blank."""
    if not (text := form[name].strip()):
        return None
    if not (match := _AGE_PATTERN.fullmatch(text)):
        raise InputError(f"{name} is {text!r}; expected a duration such as 90s, 15m, 2h or 7d")
    return int(match[1]) * _UNIT_SECONDS[match[2]] * 1_000_000


def _get_sampled_total(
    sampler: OverviewSampler, order_filter: OrderFilter, versions: Iterable[Lifecycle]
) -> SampledTotal | None:
    """Returns the overview's count, if the sampler counts by every field that the filter sets."""
    groups = [True, False] if order_filter.active is None else [order_filter.active]
    counted_at = sampler.counted_at
    is_counted = order_filter.parameters.keys() <= {"lifecycle", "state", "active"}
    if not is_counted or not all(group in counted_at for group in groups):
        return None
    matching_states = {
        (lifecycle.name, name)
        for lifecycle in versions
        for name, state in lifecycle.states.items()
        if order_filter.lifecycle in (None, lifecycle.name)
        and order_filter.state in (None, name)
        and order_filter.active in (None, not state.terminal)
    }
    order_counts = sampler.order_counts
    order_count = sum(order_counts[key] for key in matching_states)
    return SampledTotal(order_count, min(counted_at[group] for group in groups))
