"""Runs the real codec and rules with in-memory state instead of the database."""

import json
from collections import Counter
from datetime import UTC, datetime

from msgspec.structs import asdict

from orderlane.projector.storage.outcome_encoder import encode_outcome
from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.messages.control import LEDGER_RULES_VERSION, RULES_VERSION, Configuration
from orderlane.schemas.outcome import decode_outcome
from orderlane.schemas.times import to_micros
from orderlane.streams.testing.store import Store
from tests.support.decisions import HAPPY_PATH, build_decisions, set_courier
from tests.support.food import TRANSITIONS

NOW = datetime(2027, 1, 4, 12, tzinfo=UTC)
FOOD = (read_shipped_lifecycle("food"),)


def encode_avro_record(decision):
    return encode_decision(parse_decision(decision))


def encode_json_record(decision):
    return json.dumps(decision, ensure_ascii=False).encode()


def get_actions_to_state(state):
    """Returns the actions that bring a new order to `state`."""
    if state in _ROUTES:
        return _ROUTES[state]
    edge, source = next(pair for pair, target in TRANSITIONS.items() if target == state)
    return [*get_actions_to_state(source), edge]


_ROUTES = {
    None: [],
    "submitted": ["F-SUBMIT"],
    "courier_assigned": HAPPY_PATH[: HAPPY_PATH.index("F-ASSIGN") + 1],
}


class Rules(Store):
    """Takes raw records with any append time, without the validation of a client."""

    def __init__(self, rules_version=RULES_VERSION):
        super().__init__(Configuration(1, FOOD, rules_version))

    @classmethod
    def create_with_order(cls, state, **terms):
        """Creates order `o` in `state`, with `terms` as overrides, and a free courier `c`."""
        rules, decisions = cls(), build_decisions(get_actions_to_state(state))
        if terms:
            decisions[0].update(terms)
        rules.apply(set_courier(), *decisions)
        return rules

    def run(self, records, clock=None):
        """Processes one batch of (value, is_json, recorded_at) and returns its outcomes."""
        version = self.partition.configuration.rules_version
        entries = [
            decode_entry(value, is_json, offset, to_micros(recorded_at), None, version)[0]
            for offset, (value, is_json, recorded_at) in enumerate(
                records, self.partition.next_offset
            )
        ]
        outcomes = self.decide(entries, clock and to_micros(clock)).outcomes
        is_v1 = version < LEDGER_RULES_VERSION
        return [decode_outcome(encode_outcome(fact, is_v1)[1]) for fact in outcomes]

    def send(self, *decisions, recorded_at=NOW):
        return self.run(
            [(encode_json_record(decision), True, recorded_at) for decision in decisions]
        )

    def send_one(self, decision, recorded_at=NOW):
        [outcome] = self.send(decision, recorded_at=recorded_at)
        return outcome

    def apply(self, *decisions):
        """Sends setup decisions, and asserts that all are applied."""
        outcomes = self.send(*decisions)
        assert list(map(get_status_and_reason, outcomes)) == [("applied", None)] * len(decisions)
        return outcomes

    @property
    def lane(self):
        return self.partition.lanes["default", "mitte"]

    @property
    def order(self):
        return self.lane.orders["o"]

    def snapshot_state(self):
        """Returns all state that an operation could change."""
        return [
            asdict(entity)
            for lane in self.partition.lanes.values()
            for entities in (lane.orders, lane.merchants, lane.couriers)
            for entity in entities.values()
            if getattr(entity, "resource_key", True)
        ]


def get_fact_transfers(fact):
    """Returns the (source account, target account, amount) transfers of `fact`."""
    return [(item.source, item.target, item.amount) for item in fact.transfers or ()]


def sum_postings(*outcomes):
    """Returns the nonzero sum of each account's postings in `outcomes`."""
    sums = Counter()
    for outcome in outcomes:
        for posting in outcome.postings:
            sums[posting.account] += posting.amount
    return {account: amount for account, amount in sums.items() if amount}


def list_postings(outcome):
    return [(posting.account, posting.party, posting.amount) for posting in outcome.postings]


def get_status_and_reason(outcome):
    return outcome.status, outcome.reason
