"""Lists the stored lanes, so that a mistyped tenant or lane is an error and not an empty result."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from sqlalchemy import Connection, text

from ...schemas.errors import InputError
from ..storage.selection import Selection
from ..storage.shards import enter_shard, execute_on_shards

type LaneKey = tuple[str, str]
"""A tenant and a lane."""

# An operation key starts with its lane's digest, so one index seek finds each lane.
_LANES = text("""
    WITH RECURSIVE lanes AS (
        (SELECT operation_key, tenant, lane FROM fact_rows ORDER BY operation_key LIMIT 1)
        UNION ALL
        SELECT following.* FROM lanes, LATERAL (
            SELECT operation_key, tenant, lane FROM fact_rows
            WHERE operation_key
                > CAST(left(CAST(lanes.operation_key AS text), 8) || repeat('f', 24) AS uuid)
            ORDER BY operation_key LIMIT 1
        ) following
    )
    SELECT tenant, lane FROM lanes UNION ALL SELECT tenant, lane FROM archived_lane_rows
""")


def read_lanes(connection: Connection) -> set[LaneKey]:
    """Returns the lanes that have a fact or an archived order.

    Of two lanes with the same digest and no archived order, it returns one.
    """
    return {(tenant, lane) for tenant, lane in execute_on_shards(connection, _LANES)}


def resolve_selection(
    connection: Connection, tenant: str | None, lane: str | None, known_lanes: Collection[LaneKey]
) -> Selection:
    """Returns the stored names that `tenant` and `lane` refer to, or raises `InputError`.

    Surrounding whitespace is removed unless a stored name has it, and a blank name matches any.
    The database is read only if `known_lanes` has no exact match.
    """
    selection = Selection(tenant or None, lane or None)

    def has_match(lanes: Iterable[LaneKey]) -> bool:
        return any(selection.matches(*key, None) for key in lanes)

    if not selection.parameters or has_match(known_lanes) or has_match(read_lanes(connection)):
        return selection
    with enter_shard(connection, None):  # A similar name can be in any shard.
        lanes = {*known_lanes, *read_lanes(connection)}
    tenant = _resolve_name("tenant", tenant, (key[0] for key in lanes))
    lane_names = (key[1] for key in lanes if tenant in (None, key[0]))
    scope = f" in tenant {tenant!r}" if tenant else ""
    return Selection(tenant, _resolve_name("lane", lane, lane_names, scope))


def _resolve_name(
    field: str, name: str | None, stored_names: Iterable[str], scope: str = ""
) -> str | None:
    names = set(stored_names)
    if name is None or name in names:
        return name
    if not (name := name.strip()) or name in names:
        return name or None
    matches = get_close_matches(name, names, 1)
    hint = f"did you mean {matches[0]!r}?" if matches else "check the spelling and the case"
    raise InputError(f"there is no {field} {name!r}{scope}; {hint}")
