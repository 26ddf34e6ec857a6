"""The balances page and its CSV."""

from datetime import timedelta
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....schemas.errors import InputError
from ..balances import ACCOUNTS, BalanceReader, parse_balance_period
from ..csv_response import CsvResponse
from ..renderer import Renderer, get_query_parameters


def create_routes(renderer: Renderer) -> list[Route]:
    reader = BalanceReader(renderer.database, renderer.sampler)
    return [
        Route("/balances", partial(_render_balances, renderer, reader)),
        Route("/balances.csv", partial(_stream_csv, reader)),
    ]


def _render_balances(renderer: Renderer, reader: BalanceReader, request: Request) -> Response:
    period = parse_balance_period(get_query_parameters(request))
    totals, lane_error = None, None
    try:
        totals = reader.get_totals(period)
    except InputError as error:
        # Show the error beside the form, where the user can correct the tenant or the lane.
        lane_error = str(error)
    selection = totals.selection if totals else period.selection
    form_values = {
        "from": period.start.date().isoformat(),
        "to": (period.end - timedelta(days=1)).date().isoformat(),
        "tenant": selection.tenant or "",
        "lane": selection.lane or "",
        "account": period.account or "",
    }
    return renderer.render_page(
        request,
        "balances",
        totals=totals,
        lane_error=lane_error,
        form=form_values,
        accounts=ACCOUNTS,
    )


def _stream_csv(reader: BalanceReader, request: Request) -> Response:
    period = parse_balance_period(get_query_parameters(request))
    name = f"balances-{period.start.date()}-{(period.end - timedelta(days=1)).date()}.csv"
    return CsvResponse(reader.stream_csv(period), name)
