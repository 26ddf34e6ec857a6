"""Finds the work that is due for each policy, without running the policy."""

from msgspec import Struct
from sqlalchemy import Connection

from ...projector.queries.due_orders import SqlPolicyView, iterate_scopes, read_overdue_timers
from ...projector.storage.clock import read_server_time
from ...projector.storage.partitions import read_current_catalogs
from .dispatch import Dispatch
from .timers import Settle, Timers


class DueWork(Struct, frozen=True):
    policy_names: frozenset[str] = frozenset()
    """The policies for which at least one order is due."""
    timer_delay_seconds: float = 0
    """The time since the oldest unfired timer became due."""


def read_due_work(connection: Connection) -> DueWork:
    """Reads through `connection`, which must be a `by_key` snapshot."""
    now, catalogs = read_server_time(connection), read_current_catalogs(connection)
    delay_seconds = max(read_overdue_timers(connection, catalogs).values(), default=0)
    names = {Timers.name} if delay_seconds else set()
    view = SqlPolicyView(connection)
    for catalog, scope in iterate_scopes(connection, catalogs, now):
        if view.read_due_orders(scope, Settle().get_timers(catalog), limit=1):
            names.add(Settle.name)
        if view.read_waiting_orders(scope, 0):
            names.add(Dispatch.name)
    return DueWork(frozenset(names), delay_seconds)
