"""Lifecycle definitions for the policy tests."""

import re

from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from tests.support.decisions import TERMS, build_decision

# This lifecycle shares no name with the built-in ones, and triggers every policy.
PARCEL = """
name = "parcel"
deadline = "X-LATE"

[states]
booked = { cleanup = "X-VOID" }
boxed = { cleanup = "X-VOID", allocate = true, timeout = { edge = "X-VOID", seconds = 600 } }
riding = { cleanup = "X-VOID" }
paid = { cleanup = "X-PAYOUT" }
closed = { terminal = true }
void = { terminal = true }

[edges]
X-BOOK = { to = "booked", effects = ["schedule", "hold"] }
X-BOX = { from = ["booked"], to = "boxed", effects = ["activate"] }
X-HAND = { from = ["boxed"], to = "riding", effects = ["commit_courier"] }
X-PAYOUT = { from = ["paid"], to = "closed", effects = ["settle"] }
X-LATE = { from = ["booked", "boxed"], to = "void", effects = ["release_hold", "release_courier"] }

[edges.X-DROP]
from = ["riding"]
to = "paid"
effects = ["arrive", "pick_up", "depart", "deliver", "request_capture", "capture"]

[edges.X-VOID]
from = ["booked", "boxed", "riding"]
to = "void"
effects = ["release_hold", "release_courier"]
overtakes = true
"""


def build_booking(order_id, activate_at="2020-01-01T00:00:00Z", **fields):
    terms = {**TERMS, "lifecycle": "parcel", "activate_at": activate_at, **fields}
    return build_decision("X-BOOK", order_id, **terms)


def build_food_with_timeouts(seconds):
    return re.sub(r"seconds = \d+", f"seconds = {seconds}", read_shipped_lifecycle("food"))
