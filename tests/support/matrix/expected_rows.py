"""The view rows expected after a sequence of actions, transcribed from the requirements."""

from collections import defaultdict

from tests.support.food import DELIVERY, RELEASES
from tests.support.matrix.paths import filter_edges, get_state_after

_FEES = [("clearing", "courier", 399), ("platform", "clearing", 100)]
_MOVEMENTS = {
    **{edge: [("customer", "hold", 3399)] for edge in ("F-SUBMIT", "F-SCH-CREATE")},
    **{edge: [("hold", "customer", 3399)] for edge in (*RELEASES, "F-PAY-FAIL")},
    "F-PAY-OK": [("hold", "clearing", 3399)],
    "F-SETTLE": [("clearing", "merchant", 3100), *_FEES],
    "F-PAY-PARTIAL": [
        ("hold", "clearing", 1549),
        ("clearing", "merchant", 1250),
        *_FEES,
        ("hold", "customer", 1850),
    ],
    "REFUND": [("platform", "customer", 100)],
}
_PARTIES = {"customer": "u", "merchant": "m", "courier": "c"}

# (payment_status, open_hold, captured), set by the order's last edge that is listed here.
_PAYMENTS = {
    **dict.fromkeys(("F-SUBMIT", "F-SCH-CREATE"), ("authorized", 3399, 0)),
    **dict.fromkeys(RELEASES, ("released", 0, 0)),
    "F-PAYABLE": ("capture_pending", 3399, 0),
    "F-PAY-RETRY": ("retryable", 3399, 0),
    "F-PAY-FAIL": ("reversed_terminal", 0, 0),
    "F-PAY-OK": ("captured", 0, 3399),
    "F-SETTLE": ("settled", 0, 3399),
    "F-PAY-PARTIAL": ("settled", 0, 1549),
}
_SETTLEMENTS = {"F-SETTLE": (3100, 399, -100), "F-PAY-PARTIAL": (1250, 399, -100)}

# Merchants: (reserved, occupied). Couriers: (committed, occupied). Other states hold no slot.
_MERCHANT_SLOTS = {"accepted": (1, 0), "preparing": (0, 1)}
_COURIER_SLOTS = {
    "courier_assigned": (1, 0),
    "partner_arrived": (1, 0),
    "picked_up": (0, 1),
    "in_delivery": (0, 1),
}

_RELEASE_ROW = DELIVERY["release"]
_STAGES = {**DELIVERY, **dict.fromkeys((*RELEASES, "F-REASSIGN-P", "F-REASSIGN-T"), _RELEASE_ROW)}
_FINANCIAL_OUTCOMES = {
    "captured": "settled",
    "settled": "settled",
    "reversed_terminal": "reversed_terminal",
}

_JOIN_FACTS = "JOIN operation_facts USING (tenant, lane, operation_id)"
_QUERIES = {
    "applied operations": """action FROM (SELECT * FROM operation_facts
        WHERE status = 'applied' AND order_id IS NOT NULL) f {} ORDER BY sequence""",
    "events": "edge, to_state FROM order_events {} ORDER BY version",
    "order": "state, version, payment_status, open_hold, captured FROM orders {}",
    "ledger": f"action, account, party, amount FROM ledger_entries {_JOIN_FACTS} {{}}",
    "settlements": "merchant_amount, courier_amount, platform_amount FROM settlements {}",
    "capacity entries": f"""action, kind, delta FROM capacity_entries {_JOIN_FACTS} {{}}
        ORDER BY sequence""",
    "merchant": "reserved, occupied FROM merchants {}",
    "courier": "proposed, committed, occupied FROM couriers {}",
    "deliveries": """assignment, trip, leg, pickup_stop, dropoff_stop, financial_outcome
        FROM deliveries {} ORDER BY attempt""",
}


def assert_view_rows(ns, paths, tenant="default"):
    """Asserts that each lane's order has exactly the actions in `paths`, and their effects."""
    expected = {lane: _build_expected_rows(actions) for lane, actions in paths.items()}
    for query_name, query in _QUERIES.items():
        stored_rows = defaultdict(list)
        for lane, *row in ns.execute_sql(
            f"SELECT lane, {query.format('WHERE tenant = %s')}", tenant
        ):
            stored_rows[lane].append(tuple(row))
        for lane in paths:
            rows = (
                sorted(stored_rows[lane], key=str) if query_name == "ledger" else stored_rows[lane]
            )
            assert rows == expected[lane][query_name], f"wrong {query_name} in lane {lane}"


def snapshot_tenant_rows(
    ns, tenant, tables=("order_rows", "resource_rows", "fact_rows", "pending_rows")
):
    """Returns each table's rows with `xmin`, to detect even an update to equal values."""
    return {
        table: ns.execute_sql(
            f"SELECT xmin::text, t::text FROM {table} t WHERE tenant = %s ORDER BY 2", tenant
        )
        for table in tables
    }


def _build_expected_rows(actions):
    edges, state = filter_edges(actions), get_state_after(actions)
    events = [action for action in actions if action != "ALLOCATE"]
    payment = [_PAYMENTS[edge] for edge in edges if edge in _PAYMENTS][-1]
    return {
        "applied operations": [(action,) for action in actions],
        "events": [
            (event, get_state_after(events[:version])) for version, event in enumerate(events, 1)
        ],
        "order": [(state, len(events), *payment)],
        "ledger": sorted(_iter_ledger_entries(actions), key=str),
        "settlements": [_SETTLEMENTS[edge] for edge in edges if edge in _SETTLEMENTS],
        "capacity entries": list(_iter_capacity_entries(edges)),
        "merchant": [_MERCHANT_SLOTS.get(state, (0, 0))],
        "courier": [(int(actions[-1] == "ALLOCATE"), *_COURIER_SLOTS.get(state, (0, 0)))],
        "deliveries": _build_deliveries(actions, _FINANCIAL_OUTCOMES.get(payment[0], "open")),
    }


def _iter_ledger_entries(actions):
    for action in actions:
        for source, target, amount in _MOVEMENTS.get(action, []):
            yield action, source, _PARTIES.get(source), -amount
            yield action, target, _PARTIES.get(target), amount


def _iter_capacity_entries(edges):
    for index, edge in enumerate(edges):
        source, target = get_state_after(edges[:index]), get_state_after(edges[: index + 1])
        for kind, slots_by_state in ("merchant", _MERCHANT_SLOTS), ("courier", _COURIER_SLOTS):
            if delta := (target in slots_by_state) - (source in slots_by_state):
                yield edge, kind, delta


def _build_deliveries(actions, financial_outcome):
    attempts = []
    for action in actions:
        if action == "ALLOCATE":
            attempts.append(_STAGES[action])
        elif attempts and action in _STAGES:
            attempts[-1] = _STAGES[action]
    return [
        (*attempt, "open" if attempt == _RELEASE_ROW else financial_outcome) for attempt in attempts
    ]
