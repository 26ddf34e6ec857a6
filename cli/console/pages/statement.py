"""A party's statement for a period, as a page and as CSV."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import itemgetter
from zoneinfo import ZoneInfo

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....projector.queries.customers import count_customer_orders, read_customer_statements
from ....projector.queries.parties import find_party_status
from ....projector.queries.statement import Party, count_party_facts
from ....projector.storage.clock import read_server_time
from ....projector.storage.partitions import read_partitions
from ....schemas.errors import ArchivedError, InputError
from ....schemas.messages.terms import CUSTOMER, WALLET
from ....streams.admin.periods import load_time_zone, resolve_period
from ....streams.admin.statement import (
    DraftStatement,
    Statement,
    read_draft_statement,
    suppress_confirmation_error,
)
from ....streams.kafka.cluster import Cluster
from ....streams.projection import enter_lane_shard
from ...statement_rows import CSV_COLUMNS, generate_csv_rows
from ..csv_response import CsvResponse, generate_csv_chunks
from ..lane_shard import read_partition_ids
from ..party_lookup import PartyKey, find_matching_parties
from ..renderer import QUERY_TIMEOUT_SECONDS, Renderer, get_query_parameters

MAX_PAGE_OPERATIONS = 300
"""The CSV has no limit."""
MAX_CUSTOMER_ORDERS = 1000
"""A customer has no running balance, so a page's sums read each of the customer's orders."""
CSV_TIMEOUT_SECONDS = 120
_MAX_FILE_NAME_ID_LENGTH = 64


def create_routes(renderer: Renderer) -> list[Route]:
    return [
        Route("/statement", partial(_render_statement, renderer)),
        Route("/statement.csv", partial(_stream_csv, renderer)),
    ]


def get_statement_form(query: Mapping[str, str], party: PartyKey) -> dict[str, str]:
    """Returns the trimmed form fields. The period defaults to the current month."""
    today = datetime.now(UTC).date()
    defaults = {"from": today.replace(day=1).isoformat(), "to": today.isoformat()}
    defaults |= {"time_zone": "UTC", "account": party.kind}
    return {name: query.get(name, "").strip() or value for name, value in defaults.items()}


def exceeds_customer_order_limit(connection: Connection, party: PartyKey) -> bool:
    if party.kind != CUSTOMER:
        return False
    names = party.tenant, party.lane, party.id
    return count_customer_orders(connection, *names, MAX_CUSTOMER_ORDERS + 1) > MAX_CUSTOMER_ORDERS


def _render_statement(renderer: Renderer, request: Request) -> Response:
    query = get_query_parameters(request)
    with _open_party_snapshot(renderer, query) as (connection, party):
        form = get_statement_form(query, party)
        has_too_many_orders = exceeds_customer_order_limit(connection, party)
        draft, has_exact_balances, error_text = None, True, None
        status = 200
        try:
            if not has_too_many_orders:
                draft, has_exact_balances = _read_draft(
                    connection, party, form, MAX_PAGE_OPERATIONS
                )
        except InputError as error:
            # Render the form with the error, so that it can be corrected.
            error_text, status = str(error), _get_status(error)
    return renderer.render_page(
        request,
        "statement",
        status,
        error=error_text,
        has_too_many_orders=has_too_many_orders,
        party=party,
        form=form,
        statement=_complete_statement(renderer, draft) if draft else None,
        max_operations=MAX_PAGE_OPERATIONS,
        has_exact_balances=has_exact_balances,
    )


def _stream_csv(renderer: Renderer, request: Request) -> Response:
    query = get_query_parameters(request)
    with _open_party_snapshot(renderer, query, CSV_TIMEOUT_SECONDS) as (connection, party):
        form = get_statement_form(query, party)
        try:
            draft, has_exact_balances = _read_draft(connection, party, form, None)
        except InputError as error:
            values = {"party": party, "form": form, "error": str(error)}
            return renderer.render_page(request, "statement", _get_status(error), **values)
    assert draft is not None
    statement, zone = _complete_statement(renderer, draft), load_time_zone(form["time_zone"])
    names = CSV_COLUMNS.split()
    records = generate_csv_rows(statement, zone)
    rows = map(itemgetter(*names), records if has_exact_balances else _omit_balances(records))
    return CsvResponse(
        generate_csv_chunks(names, rows), _build_file_name(statement, party.id, zone)
    )


def _get_status(error: InputError) -> int:
    return 410 if isinstance(error, ArchivedError) else 400


def _build_file_name(statement: Statement, party_id: str, zone: ZoneInfo) -> str:
    """Returns a name that needs no escaping in a header or a file system, for any `party_id`."""
    safe_id = re.sub(r"[^A-Za-z0-9_-]+", "_", party_id)[:_MAX_FILE_NAME_ID_LENGTH]
    first_day = statement.start.astimezone(zone).date()
    last_day = (statement.end - timedelta(microseconds=1)).astimezone(zone).date()
    return f"statement-{statement.account}-{safe_id}-{first_day}-to-{last_day}.csv"


def _omit_balances(rows: Iterable[dict[str, object]]) -> Iterator[dict[str, object]]:
    for row in rows:
        is_balance = row["kind"] in ("opening_balance", "closing_balance")
        yield row | {"code": "archived", "amount": None} if is_balance else row


@contextmanager
def _open_party_snapshot(
    renderer: Renderer, query: Mapping[str, str], timeout_seconds: int = QUERY_TIMEOUT_SECONDS
) -> Iterator[tuple[Connection, PartyKey]]:
    """Yields a snapshot in the shard of the one party that `query` names, and that party."""
    with renderer.open_snapshot(timeout_seconds, lane=query.get("lane")) as connection:
        party, *others = find_matching_parties(connection, query, renderer.sampler.lanes)
        if others:
            problem = f"{party.kind} {party.id!r} exists in {len(others) + 1:,} lanes"
            raise InputError(f"{problem}; set tenant and lane")
        with enter_lane_shard(connection, party.lane):
            yield connection, party


def _read_draft(
    connection: Connection, key: PartyKey, form: Mapping[str, str], max_operations: int | None
) -> tuple[DraftStatement | None, bool]:
    """Returns the draft, or None above `max_operations`, and whether its balances are exact."""
    accounts = (CUSTOMER, WALLET) if key.kind == CUSTOMER else (key.kind,)
    if (account := form["account"]) not in accounts:
        raise InputError(f"account is {account!r}; expected {' or '.join(accounts)}")
    zone, now = load_time_zone(form["time_zone"], "time_zone"), read_server_time(connection)
    period = resolve_period(form["from"], form["to"], zone, now, ("from", "to"))
    [partition] = read_partitions(connection, read_partition_ids(connection, key.lane))
    party = Party(key.tenant, key.lane, account, key.id, partition.kafka_partition, {})
    if key.kind == CUSTOMER:
        currencies, has_exact_balances = read_customer_statements(
            connection, party, period.start, period.end, zone
        )
        operation_ids = {entry.operation_id for item in currencies for entry in item.entries}
        if max_operations and len(operation_ids) > max_operations:
            return None, has_exact_balances
        return DraftStatement(party, period, currencies, partition), has_exact_balances
    if max_operations:
        count = count_party_facts(connection, party, period.start, period.end, max_operations + 1)
        if count > max_operations:
            return None, True
    status = find_party_status(connection, key.tenant, key.lane, account, key.id)
    party = party._replace(balances=status.balances if status else {})
    return read_draft_statement(connection, party, period, None), True


def _complete_statement(renderer: Renderer, draft: DraftStatement) -> Statement:
    if (is_closed := draft.infer_closed()) is None:
        with suppress_confirmation_error():
            is_closed = draft.confirm_closed(Cluster(renderer.settings))
    return draft.to_statement(is_provisional=not is_closed)
