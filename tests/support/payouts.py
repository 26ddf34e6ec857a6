"""Decision builders and a killable `orderlane`, for the tests of `payouts` and `statement`.

Run as a script, the module runs `orderlane` and sends itself SIGKILL after two payouts.
"""

import os
import signal
import sys
import time
from datetime import datetime

from orderlane.cli.main import main
from orderlane.streams.admin import payouts
from tests.support.append_times import send_in_past
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions

KILLED_ORDERLANE = [sys.executable, "-m", "tests.support.payouts"]


def build_charge(code, payer, payee, amount=None, rate_bps=None):
    return {"code": code, "payer": payer, "payee": payee, "amount": amount, "rate_bps": rate_bps}


def build_order(order_id, goods, actions=HAPPY_PATH, lane="mitte", **terms):
    """Returns the decisions of an order that has one line of `goods`, and only `terms` besides."""
    decisions = build_decisions(actions, order_id, lane)
    no_fees = dict.fromkeys(("delivery_fee", "tip", "service_fee", "discount"), 0)
    lines = [{"sku": "ramen", "quantity": 2, "unit_price": goods // 2}]
    decisions[0] |= {**no_fees, "lines": lines, **terms}
    return decisions


def build_party_decision(action, amount, lane="mitte", **fields):
    return build_decision(action, None, lane, **{"currency": "EUR", "amount": amount, **fields})


def send_at_times(ns, decisions_by_time):
    """Sends each list of decisions with its key, an ISO 8601 instant, as the append time."""
    groups = (
        (time.time() - datetime.fromisoformat(timestamp).timestamp(), decisions)
        for timestamp, decisions in decisions_by_time.items()
    )
    send_in_past(ns, *groups)


def assert_all_applied(ns):
    query = "SELECT action, order_id, detail FROM operation_facts WHERE status <> 'applied'"
    assert ns.execute_sql(query) == []


def _kill_process(sender):
    if sender.sent_count == 2:
        sender.flush()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    payouts.CHUNK_SIZE = 1
    with payouts.AFTER_CHUNK.inject(_kill_process):
        main()
