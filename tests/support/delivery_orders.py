"""Order scripts for the shipped `delivery` lifecycle."""

from tests.support.decisions import TERMS, build_charge, build_decision

ACCEPTED = ["PLACE-ORDER", "ACCEPT-ORDER"]
OFFERED = [*ACCEPTED, "UPDATE-READY-TIME", "ALLOCATE"]
PICKED_UP = [*OFFERED, "ACCEPT-OFFER", "START-COOKING", "ARRIVE-AT-MERCHANT", "PICK-UP"]
SETTLED = [*PICKED_UP, "MARK-READY", "HAND-OVER", "CAPTURE-PAYMENT", "SETTLE-ORDER"]


def build_delivery_decisions(actions, order_id="o", lane="mitte", courier_id="c", **terms):
    """Returns one order's decisions. `terms` override the fields of the root edge."""
    root_fields = {
        **TERMS,
        "lifecycle": "delivery",
        "charges": [build_charge("merchant", "platform", rate_bps=2000)],
        "attributes": {"door": "1", "floor": "2"},
        "ready_at": "2020-01-01T12:00:00Z",
        **terms,
    }
    fields = {
        "PLACE-ORDER": root_fields,
        "SCHEDULE-ORDER": {"activate_at": "2020-01-01T00:00:00Z", **root_fields},
        "UPDATE-READY-TIME": {"ready_at": "2020-01-01T12:01:00Z", "attributes": {"door": "3"}},
        "ALLOCATE": {"courier_id": courier_id},
    }
    return [build_decision(action, order_id, lane, **fields.get(action, {})) for action in actions]
