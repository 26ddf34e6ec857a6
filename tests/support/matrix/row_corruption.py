"""Reversibly corrupts rows to cause each retained error class."""

_UPDATE_ORDERS = "UPDATE order_rows SET {} WHERE tenant = %s AND lane = ANY(%s)"
_UPDATE_CREATION_FACTS = (
    "UPDATE fact_rows SET {} WHERE tenant = %s AND lane = ANY(%s) AND event_version = 1"
)
_CORRUPTION_AND_REPAIR = {
    "evidence": (_UPDATE_ORDERS, "open_hold = open_hold + 1", "open_hold = open_hold - 1"),
    "state_version": (_UPDATE_ORDERS, "version = version + 1", "version = version - 1"),
    "proof_conflict": (_UPDATE_CREATION_FACTS, "status = 'rejected'", "status = 'applied'"),
}
STORED_CLASSES = list(_CORRUPTION_AND_REPAIR)


def corrupt_lanes(ns, error_class, lanes, tenant="default"):
    statement, corruption, _ = _CORRUPTION_AND_REPAIR[error_class]
    ns.execute_sql(statement.format(corruption), tenant, list(lanes))
    # An owner that has cached the order rereads the facts only if the order row was updated.
    ns.execute_sql(_UPDATE_ORDERS.format("state = state"), tenant, list(lanes))


def repair_corruption(ns, error_class, lanes, tenant="default"):
    statement, _, repair = _CORRUPTION_AND_REPAIR[error_class]
    ns.execute_sql(statement.format(repair), tenant, list(lanes))
