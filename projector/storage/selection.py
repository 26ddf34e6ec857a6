"""The tenant, lane and order filter of a command."""

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, text

from ...schemas.codecs.json_decision import read_id
from ...schemas.errors import InputError
from .shards import is_true_on_any_shard

ORDER_ID_TABLES = ("order_rows", "pending_rows", "fact_rows", "conflict_rows")
"""The tables that can name an order id. An existing order is in the first."""


class Selection(Struct, frozen=True):
    """A filter on tenant, lane and order id. A field that is None matches any value."""

    tenant: str | None = None
    lane: str | None = None
    order_id: str | None = None

    def __post_init__(self) -> None:
        for field, name in self.parameters.items():
            check_name(field, name)

    @property
    def parameters(self) -> dict[str, str]:
        return {field: name for field, name in asdict(self).items() if name is not None}

    def to_sql(self, alias: str) -> str:
        """Returns a SQL condition on the relation `alias`, to be bound with `parameters`."""
        return " AND ".join(f"{alias}.{field} = :{field}" for field in self.parameters) or "true"

    def get_lane_selection(self) -> Selection:
        return Selection(self.tenant, self.lane)

    def matches(self, tenant: str | None, lane: str | None, order_id: str | None) -> bool:
        return (
            self.tenant in (None, tenant)
            and self.lane in (None, lane)
            and self.order_id in (None, order_id)
        )

    def __str__(self) -> str:
        parts = [f"{field.removesuffix('_id')} {name!r}" for field, name in self.parameters.items()]
        return ", ".join(parts)


def check_name(field: str, name: str) -> None:
    if "\0" in read_id(field, name):
        raise InputError(f"{field} {name!r} contains a NUL character")


def check_exists(connection: Connection, selection: Selection) -> None:
    """Raises `InputError` if no row matches, so that a mistyped id is not reported as healthy."""
    predicate = selection.to_sql("t")
    tables = ORDER_ID_TABLES + (("archived_lane_rows",) if selection.order_id is None else ())
    conditions = [f"EXISTS (SELECT FROM {table} t WHERE {predicate})" for table in tables]
    query = text(f"SELECT {' OR '.join(conditions)}")
    if selection.parameters and not is_true_on_any_shard(connection, query, selection.parameters):
        hint = "check the spelling, and the lag in `orderlane status`"
        lanes = selection.get_lane_selection()
        query = text(f"SELECT EXISTS (SELECT FROM archived_lane_rows t WHERE {lanes.to_sql('t')})")
        if is_true_on_any_shard(connection, query, lanes.parameters):
            hint += ". The rows of an archived order are in the archive"
        raise InputError(f"no rows are stored for {selection}; {hint}")
