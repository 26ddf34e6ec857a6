"""Does the work of Kafka, a processor and the policy workers, on a simulated clock."""

from collections.abc import Sequence

from ...projector.rules.errors import RuleExecutionError
from ...projector.rules.model import NEVER, Fact
from ...schemas.errors import OrderlaneError
from ...schemas.messages.decision import Decision
from ...schemas.messages.digests import compute_content_digest, compute_operation_key
from ...schemas.messages.entries import Entry, Operation
from ..policies.policy import Policy
from .scheduler import PolicyScheduler
from .store import Store

MAX_ROUNDS = 10_000
"""The maximum number of consecutive rounds of policies, or of handlers, at one instant."""


class Runner:
    def __init__(self, store: Store, policies: Sequence[Policy], start_time: int) -> None:
        self._store, self.now = store, start_time
        self._schedulers = [PolicyScheduler(policy, store) for policy in policies]
        self.outcome_facts: list[Fact] = []
        self.failure: OrderlaneError | None = None

    def process_decisions(self, decisions: Sequence[Decision]) -> list[Fact]:
        """Decides the valid `decisions` in one batch, and returns the first outcome of each."""
        now, first_offset = self.now, self._store.partition.next_offset
        entries: list[Entry] = [
            Operation(
                offset,
                now,
                decision,
                compute_operation_key(decision),
                compute_content_digest(decision),
            )
            for offset, decision in enumerate(decisions, first_offset)
        ]
        # A record's first outcome precedes every outcome of a later record.
        first_facts: list[Fact] = []
        for fact in self._decide(entries):
            if fact.kafka_offset == first_offset + len(first_facts):
                first_facts.append(fact)
        return first_facts

    def run_policies(self) -> None:
        """Runs rounds until no policy has anything to send at the current time."""
        now = self.now
        for _ in range(MAX_ROUNDS):
            for scheduler in self._schedulers:
                if scheduler.next_round_time <= now:
                    break
            else:
                return
            if decisions := scheduler.run_round(now):
                self.process_decisions(decisions)
        action = self.outcome_facts[-1].action
        raise OrderlaneError(f"the policies still send {action} after {MAX_ROUNDS:,} rounds")

    def schedule_sweeps(self, latest_time: int) -> None:
        for scheduler in self._schedulers:
            scheduler.schedule_sweep(self.now, latest_time)

    def advance_to_next_event(self, latest_time: int) -> None:
        """Moves the clock to the next due time or to `latest_time`, and processes what is due."""
        expiry_time = self._store.get_next_wait_expiry() or NEVER
        round_times = (scheduler.next_round_time for scheduler in self._schedulers)
        self.now = max(self.now, min(latest_time, expiry_time, *round_times))
        if expiry_time <= self.now:
            self._decide([], self.now)
        if self.now == latest_time:
            self.schedule_sweeps(latest_time)
        self.run_policies()

    def _decide(self, entries: list[Entry], clock: int | None = None) -> list[Fact]:
        if self.failure:
            raise OrderlaneError(f"the engine has stopped: {self.failure}") from self.failure
        try:
            outcomes = self._store.decide(entries, clock).outcomes
        except RuleExecutionError as error:
            self.failure = self._describe_failure(error, entries)
            raise self.failure from error
        self.outcome_facts += outcomes
        for scheduler in self._schedulers:
            scheduler.record_batch(outcomes, self.now)
        return outcomes

    def _describe_failure(self, error: RuleExecutionError, entries: list[Entry]) -> OrderlaneError:
        operations = [pending.operation for pending in self._store.pending.values()]
        operations += [entry for entry in entries if isinstance(entry, Operation)]
        decision = next(item.decision for item in operations if item.key == error.key)
        return OrderlaneError(
            f"operation {decision.operation_id!r} ({decision.action}) failed, and a processor "
            f"would park the operation. {error}"
        )
