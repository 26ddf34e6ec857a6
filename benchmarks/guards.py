"""The `guards` variation: `food` with a `when` on every edge that can have one."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib.resources import files

from .workload import Decision

_DEFAULT_GUARD = 'total > 0 && !("fraud_hold" in attributes)'
_GUARDS = {
    "F-SUBMIT": 'goods >= 300 && discount * 2 <= goods && currency == "EUR"',
    "F-MERCHANT-ACCEPT": 'decision_at - created_at < duration("24h")',
    "F-READY": 'merchant_id.startsWith("m-")',
    "F-ASSIGN": 'payment_method != "cash" || total <= 10000',
    "F-ARRIVE": "now >= entered_at",
    "F-PICKUP": '!("alcohol" in attributes) || "age_checked" in attributes',
    "F-PAY-OK": "tip * 10 <= goods * 20",
}
_ALCOHOL_ORDER_INTERVAL = 10


def build_guarded_lifecycle() -> str:
    """Returns the lifecycle file. An edge that `cleanup` or a timer takes cannot have a guard."""
    source = files("orderlane.schemas").joinpath("lifecycles", "food.toml").read_text()
    lifecycle = tomllib.loads(source)
    unguarded_edges = {lifecycle["deadline"], "F-SCH-ACT"}
    for state in lifecycle["states"].values():
        unguarded_edges |= {state.get("cleanup"), state.get("timeout", {}).get("edge")}

    def add_guard(header: re.Match[str]) -> str:
        if header[1] in unguarded_edges:
            return header[0]
        return f"{header[0]}\nwhen = '{_GUARDS.get(header[1], _DEFAULT_GUARD)}'"

    return re.sub(r"^\[edges\.(.+)\]$", add_guard, source, flags=re.MULTILINE)


def add_attributes(decisions: Iterable[Decision]) -> Iterator[Decision]:
    """Gives every tenth order the attribute `alcohol`, and an age check at its pickup."""
    order_count, alcohol_order_ids = 0, set()
    for decision in decisions:
        if decision["action"] == "F-SUBMIT":
            order_count += 1
            if order_count % _ALCOHOL_ORDER_INTERVAL == 0:
                alcohol_order_ids.add(decision["order_id"])
                decision |= {"attributes": {"alcohol": "wine", "channel": "app"}}
        elif decision["action"] == "F-PICKUP" and decision["order_id"] in alcohol_order_ids:
            decision |= {"attributes": {"age_checked": "passport"}}
        yield decision
