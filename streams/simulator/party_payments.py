"""Tracks the simulated parties' balances from postings, and generates payouts and pay-ins."""

from collections import Counter
from collections.abc import Callable, Iterator, Set
from random import Random

from ...schemas.messages.decision import PAY_IN, PAYOUT, PAYOUT_FAILED
from ...schemas.messages.terms import COURIER, MERCHANT
from ...schemas.outcome import APPLIED, Outcome
from .order_money import CURRENCY, JsonDecision

type _PartyKey = tuple[str, str, str]
"""Lane, account and party id."""

# The probabilities per party of a finished order, and the probability that a payout fails.
_PAYOUT_PROBABILITY, _PAY_IN_PROBABILITY, _FAILURE_PROBABILITY = 0.08, 0.5, 0.15


class PartyPayments:
    def __init__(
        self,
        rng: Random,
        ledger_actions: Set[str],
        create_decision: Callable[[str, str], JsonDecision],
    ) -> None:
        self._rng, self._actions, self._create_decision = rng, ledger_actions, create_decision
        self._balances: Counter[_PartyKey] = Counter()
        self._unanswered_parties: dict[object, _PartyKey] = {}
        """Maps the operation id of each payout or pay-in that has no outcome yet to its party."""

    def handle_outcome(self, outcome: Outcome) -> Iterator[JsonDecision]:
        """Updates the balances from an outcome that is no duplicate. May yield a PAYOUT-FAILED."""
        for key, amount in _get_party_postings(outcome):
            self._balances[key] += amount
        party = self._unanswered_parties.pop(outcome.operation_id, None)
        can_fail = (outcome.action, outcome.status) == (PAYOUT, APPLIED)
        if party and can_fail and self._is_chosen(PAYOUT_FAILED, _FAILURE_PROBABILITY):
            yield self._create_decision(party[0], PAYOUT_FAILED) | {
                "payout_id": outcome.operation_id
            }

    def generate_payments(self, outcome: Outcome) -> Iterator[JsonDecision]:
        """Yields decisions that bring to zero the balances of some parties in `outcome`."""
        for key in dict(_get_party_postings(outcome)):
            balance, (lane, account, party) = self._balances[key], key
            action = PAYOUT if balance > 0 else PAY_IN
            probability = _PAYOUT_PROBABILITY if balance > 0 else _PAY_IN_PROBABILITY
            is_current = key not in self._unanswered_parties.values()
            if balance and is_current and self._is_chosen(action, probability):
                decision = self._create_decision(lane, action)
                self._unanswered_parties[decision["operation_id"]] = key
                fields = {f"{account}_id": party, "currency": CURRENCY, "amount": abs(balance)}
                yield decision | fields

    def _is_chosen(self, action: str, probability: float) -> bool:
        return action in self._actions and self._rng.random() < probability


def _get_party_postings(outcome: Outcome) -> Iterator[tuple[_PartyKey, int]]:
    for posting in outcome.postings or ():
        if posting.account in (MERCHANT, COURIER) and posting.party:
            yield (outcome.lane or "", posting.account, posting.party), posting.amount
