"""Lifecycle files and paths through them, parsed with tomllib independently of the product."""

import tomllib

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.schemas.messages.control import RULES_VERSION, Configuration
from tests.support.decisions import TERMS, build_decision
from tests.support.manual import extract_code_blocks, read_doc_page
from tests.support.rules import Rules

FOOD, PICKUP = read_shipped_lifecycle("food"), read_shipped_lifecycle("pickup")
DELIVERY = read_shipped_lifecycle("delivery")
LAUNDRY = extract_code_blocks(read_doc_page("docs/how-to/own-lifecycles.md"), "toml")[0]

# This lifecycle differs from food in its names and effect order: it has a late hold, an early
# capture and a courier. Some names collide with Orderlane identifiers or Mermaid keywords.
HIRE = """
name = "bike-hire"

[states]
asked = { cleanup = "FORGET" }
booked = { cleanup = "SCRAP" }
state = { cleanup = "SCRAP", allocate = true }
parked = { cleanup = "RESUME" }
on-the-van = { cleanup = "HAND-OVER" }
end = { terminal = true }
rejected = { terminal = true }
forgotten = { terminal = true }

[edges]
ASK = { to = "asked", effects = ["reserve_merchant"] }
BOOK = { from = ["asked"], to = "booked", effects = ["hold", "occupy_merchant"] }
PAY = { from = ["booked"], to = "state", effects = ["free_merchant"] }
FETCH = { from = ["state"], to = "parked", effects = ["commit_courier", "capture"] }
RESUME = { from = ["parked"], to = "on-the-van", effects = ["pick_up"] }
HAND-OVER = { from = ["on-the-van"], to = "end", effects = ["deliver", "settle"] }
FORGET = { from = ["asked"], to = "forgotten", effects = ["free_merchant"] }

[edges.SCRAP]
from = ["booked", "state"]
to = "rejected"
effects = ["release_hold", "free_merchant", "release_courier"]
overtakes = true
"""

_FIELDS_BY_EFFECT = {
    "schedule": {"activate_at": "2020-01-01T00:00:00Z"},
    "capture_fulfilled": {"fulfilled": [{"sku": "ramen", "quantity": 1}]},
}


def apply_replacements(text, *changes):
    """Applies each (old, new) replacement in `changes`. `old_text` must occur in `text`."""
    for old_text, new_text in changes:
        assert old_text in text, old_text
        text = text.replace(old_text, new_text)
    return text


def collect_lifecycle_errors(text):
    with pytest.raises(InputError) as exc_info:
        check_lifecycle(text)
    return str(exc_info.value).split("\n")


def install_lifecycle_text(ns, text, directory):
    """Runs `init --lifecycle`. Returns the lifecycle's name if the configuration changed."""
    path = directory / f"{hash(text)}.toml"
    path.write_text(text, encoding="utf-8")
    return streams.init(lifecycle=path, settings=ns.settings).lifecycle


def create_rules_with_lifecycles(*files):
    rules = Rules()
    rules.partition.configuration = Configuration(1, files, RULES_VERSION)
    return rules


class LifecycleGraph:
    def __init__(self, text):
        document = tomllib.loads(text)
        self.name, self.states, self.edges = (document[key] for key in ("name", "states", "edges"))
        self.transitions = {
            (source, name): source if source in edge.get("stay_in", ()) else edge.get("to", source)
            for name, edge in self.edges.items()
            for source in edge.get("from") or [None]
        }
        self.active = [name for name, state in self.states.items() if not state.get("terminal")]

    def find_routes(self):
        """Returns a shortest action sequence to each state."""
        routes = {None: []}
        for _ in self.states:
            for (source, edge), target in self.transitions.items():
                if source in routes and target not in routes:
                    routes[target] = [
                        *routes[source],
                        *self._get_courier_actions(source, edge),
                        edge,
                    ]
        return routes

    def _get_courier_actions(self, state, edge):
        """Returns the actions that give an order in `state` the courier that `edge` needs."""
        if "commit_courier" in self.get_effects(edge):
            return ["ALLOCATE"]
        if "committed" in self.edges[edge].get("delivery", ()):
            for (source, name), target in self.transitions.items():
                if source == target == state and "commit_courier" in self.get_effects(name):
                    return ["ALLOCATE", name]
        return []

    def get_cleanup_route(self, state):
        edge = self.states[state].get("cleanup")
        return [edge, *self.get_cleanup_route(self.edges[edge]["to"])] if edge else []

    def get_effects(self, action):
        return self.edges.get(action, {}).get("effects", [])

    def build_decision(self, action, order_id="o", lane="mitte", **fields):
        if action not in self.edges:
            return build_decision(action, order_id, lane, **fields)
        required_fields = (
            {} if self.edges[action].get("from") else {**TERMS, "lifecycle": self.name}
        )
        for effect in self.get_effects(action):
            required_fields |= _FIELDS_BY_EFFECT.get(effect, {})
        return build_decision("", order_id, lane, **required_fields | fields) | {"action": action}

    def build_decisions(self, actions, order_id="o", lane="mitte"):
        return [self.build_decision(action, order_id, lane) for action in actions]
