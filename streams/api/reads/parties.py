"""The endpoints that read a merchant's or a courier's load, balances and statement."""

from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace
from sqlalchemy import Connection
from starlette.responses import Response

from ....projector.queries.parties import NO_LOAD, PartyStatus, find_party_status
from ....projector.queries.statement import CurrencyStatement, Party, count_party_facts
from ....projector.storage.clock import read_server_time
from ....schemas.messages.terms import COURIER, MERCHANT
from ...admin import periods
from ...admin.statement import (
    DraftStatement,
    Statement,
    read_draft_statement,
    suppress_confirmation_error,
)
from ...kafka.clients import get_lane_partition
from ..callers import Caller
from ..endpoint import Call, Endpoint, Id, Parameters
from ..problems import Problem, create_json_response, create_not_found
from .input_errors import translate_input_errors
from .responses import Balance, Courier, Merchant

MAX_STATEMENT_OPERATIONS = 10_000

_BOUND_DESCRIPTION = "A date in `time_zone`, an ISO 8601 time with an offset, or `now`."
_Bound = Annotated[Id, Meta(description=_BOUND_DESCRIPTION, examples=["2027-01-31", "now"])]


class PartyParameters(Parameters, frozen=True, kw_only=True):
    lane: Id


class MerchantParameters(PartyParameters, frozen=True, kw_only=True):
    merchant_id: Id


class CourierParameters(PartyParameters, frozen=True, kw_only=True):
    courier_id: Id


class StatementParameters(PartyParameters, frozen=True, kw_only=True):
    start: _Bound = field(name="from")
    end: _Bound = field(name="to")
    currency: Id | None = None
    time_zone: Annotated[Id, Meta(description="An IANA name, such as Europe/Berlin.")] = "UTC"


class MerchantStatementParameters(StatementParameters, frozen=True, kw_only=True):
    merchant_id: Id


class CourierStatementParameters(StatementParameters, frozen=True, kw_only=True):
    courier_id: Id


async def get_merchant(call: Call[MerchantParameters]) -> Response:
    """Read a merchant's load and balances."""
    return await _read_status(call, MERCHANT, call.parameters.merchant_id, Merchant)


async def get_courier(call: Call[CourierParameters]) -> Response:
    """Read a courier's load and balances."""
    return await _read_status(call, COURIER, call.parameters.courier_id, Courier)


async def get_merchant_statement(call: Call[MerchantStatementParameters]) -> Response:
    """Read a merchant's statement for a period."""
    return await _read_statement(call, MERCHANT, call.parameters.merchant_id)


async def get_courier_statement(call: Call[CourierStatementParameters]) -> Response:
    """Read a courier's statement for a period."""
    return await _read_statement(call, COURIER, call.parameters.courier_id)


def _require_party(
    connection: Connection, caller: Caller, lane: str, account: str, party_id: str
) -> PartyStatus:
    """Raises the same 404 `Problem` for an unknown party as for one that is not the caller's."""
    is_own = not caller.party_id or (caller.role, caller.party_id) == (account, party_id)
    is_allowed = is_own and caller.can_use_lane(lane)
    if is_allowed:
        if status := find_party_status(connection, caller.tenant, lane, account, party_id):
            return status
        if caller.party_id:  # The token proves that the party exists, although it has no rows.
            return PartyStatus(NO_LOAD[account], {})
    raise create_not_found(account)


async def _read_status[Values: PartyParameters](
    call: Call[Values], account: str, party_id: str, body_type: type[Merchant | Courier]
) -> Response:
    caller, lane = call.caller, call.parameters.lane
    load, balances = await call.backend.run_query(
        caller,
        lambda connection: _require_party(connection, caller, lane, account, party_id),
        lane=lane,
    )
    fields: dict[str, Any] = {"tenant": caller.tenant, "lane": lane, f"{account}_id": party_id}
    fields["balances"] = [Balance(*item) for item in balances.items()]
    return create_json_response(body_type(**fields, **load))


async def _read_statement[Values: StatementParameters](
    call: Call[Values], account: str, party_id: str
) -> Response:
    caller, backend, query = call.caller, call.backend, call.parameters
    partition_id = get_lane_partition(query.lane, backend.dependencies.partition_count)

    def read_draft(connection: Connection) -> DraftStatement:
        zone = periods.load_time_zone(query.time_zone, "time_zone")
        now = read_server_time(connection)
        period = periods.resolve_period(query.start, query.end, zone, now, ("from", "to"))
        balances = _require_party(connection, caller, query.lane, account, party_id).balances
        party = Party(caller.tenant, query.lane, account, party_id, partition_id, balances)
        _check_statement_size(connection, party, period)
        draft = read_draft_statement(connection, party, period, query.currency)
        return draft._replace(currencies=[_hide_ids(caller, item) for item in draft.currencies])

    with translate_input_errors():
        draft = await backend.run_query(caller, read_draft, lane=query.lane, is_statement=True)
    if (is_closed := draft.infer_closed()) is None:
        with suppress_confirmation_error(), backend.quotas.queries.reserve(caller):
            is_closed = await backend.kafka_queries.run_query(draft.confirm_closed)
    return create_json_response(draft.to_statement(is_provisional=not is_closed))


def _check_statement_size(connection: Connection, party: Party, period: periods.Period) -> None:
    limit = MAX_STATEMENT_OPERATIONS
    if count_party_facts(connection, party, period.start, period.end, limit + 1) > limit:
        detail = f"The period has more than {limit:,} operations; request a shorter period."
        raise Problem(400, "too_large", detail)


def _hide_ids(caller: Caller, statement: CurrencyStatement) -> CurrencyStatement:
    """Removes the operation ids of other callers from a party's statement."""
    if not caller.party_id:
        return statement
    entries = [
        replace(entry, operation_id=caller.to_own_id(entry.operation_id))
        for entry in statement.entries
    ]
    return replace(statement, entries=entries)


_MERCHANT_PATH = "/v1/lanes/{lane}/merchants/{merchant_id}"
_COURIER_PATH = "/v1/lanes/{lane}/couriers/{courier_id}"
ENDPOINTS = (
    Endpoint("GET", _MERCHANT_PATH, get_merchant, MerchantParameters, Merchant),
    Endpoint("GET", _COURIER_PATH, get_courier, CourierParameters, Courier),
    Endpoint(
        "GET",
        f"{_MERCHANT_PATH}/statement",
        get_merchant_statement,
        MerchantStatementParameters,
        Statement,
        can_be_archived=True,
    ),
    Endpoint(
        "GET",
        f"{_COURIER_PATH}/statement",
        get_courier_statement,
        CourierStatementParameters,
        Statement,
        can_be_archived=True,
    ),
)
