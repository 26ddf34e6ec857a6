"""Resolves the query parameters `kind`, `tenant`, `lane` and `id` to parties."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from ...projector.queries.archived_orders import count_archived_orders
from ...projector.queries.lanes import LaneKey, read_lanes, resolve_selection
from ...projector.queries.parties import find_parties
from ...projector.storage.selection import check_name
from ...schemas.errors import InputError
from ...schemas.messages.terms import COURIER, CUSTOMER, MERCHANT

_KINDS = MERCHANT, COURIER, CUSTOMER


class PartyKey(NamedTuple):
    """The fields have the names of the query parameters."""

    kind: str
    tenant: str
    lane: str
    id: str


def find_matching_parties(
    connection: Connection, query: Mapping[str, str], known_lanes: Collection[LaneKey]
) -> list[PartyKey]:
    """Returns several parties only if `tenant` or `lane` is blank. Raises `InputError` for none."""
    kind, party_id = query.get("kind", "").strip(), query.get("id", "")
    if kind not in _KINDS:
        raise InputError(f"kind is {kind!r}; expected one of {', '.join(_KINDS)}")
    check_name("id", party_id)
    if not party_id:
        raise InputError(f"id is empty; expected the id of a {kind}")
    selection = resolve_selection(connection, query.get("tenant"), query.get("lane"), known_lanes)
    if selection.tenant and selection.lane:
        lanes = {(selection.tenant, selection.lane)}
    else:
        lanes = {*known_lanes, *read_lanes(connection)}
    for name in filter(None, dict.fromkeys((party_id, party_id.strip()))):
        if parties := [
            PartyKey(kind, row["tenant"], row["lane"], name)
            for row in find_parties(connection, name, lanes)
            if row["kind"] == kind and selection.matches(row["tenant"], row["lane"], None)
        ]:
            return parties
    scope = f" in {selection}" if selection.parameters else ""
    if count_archived_orders(connection, selection):
        scope += ", except perhaps in archived orders"
    raise InputError(f"there is no {kind} {party_id!r}{scope}; search for the id in every lane")
