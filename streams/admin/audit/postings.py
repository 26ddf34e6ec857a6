"""Checks the postings of one partition's facts against the postings of their outcomes."""

from collections import defaultdict

import msgspec
from msgspec.structs import replace

from ....projector.audit.verifier import StoredRow
from ....schemas.outcome import CONTROL, OutcomePrefix, Posting
from .findings import AuditResult

_POSTING_COLUMN_COUNT = 6
"""The number of trailing columns of a fact row that this module reads."""

_decode_transfers = msgspec.json.Decoder(list[tuple[str, str, str, int]]).decode


class PostingAudit:
    """Receives a partition's outcomes in sequence order.

    An outcome of schema version 1 has neither postings nor `posted_at`. `verify` checks those
    postings and the lower bound of `posted_at`, and this class checks the upper bound.
    """

    def __init__(self, audit: AuditResult, archived_time: int, *, has_full_history: bool) -> None:
        """`archived_time` is the last archived `posted_at`, which a later entry can inherit."""
        self._audit, self._has_full_history = audit, has_full_history
        self._log_time = archived_time
        self._late_facts: defaultdict[int, list[StoredRow]] = defaultdict(list)
        """The facts whose `posted_at` is later than every record so far, by `posted_at`."""

    def compare_fact(self, fact: StoredRow, outcome: OutcomePrefix, is_erased: bool) -> None:
        recorded_at, posted_at, postings, *parties = fact[-_POSTING_COLUMN_COUNT:]
        if outcome.postings is None:
            self._log_time = max(self._log_time, recorded_at)
            if self._has_full_history and posted_at is not None and posted_at > self._log_time:
                self._late_facts[posted_at].append(fact)
            return
        if posted_at != outcome.posted_at:
            self._report_fact(fact, f"differs from outcome {outcome.sequence} in posted_at")
        expected = _erase_customer(outcome.postings) if is_erased else outcome.postings
        if (postings or expected) and _list_postings(postings, *parties) != expected:
            self._report_fact(fact, f"differs from outcome {outcome.sequence} in postings")

    def add_factless_outcome(self, outcome: OutcomePrefix) -> None:
        # The outcome of a RESUME follows the outcomes that the RESUME caused.
        if outcome.status == CONTROL:
            self._log_time = max(self._log_time, outcome.at)
            self._late_facts.pop(outcome.at, None)

    def report_late_postings(self) -> None:
        for posted_at, facts in self._late_facts.items():
            for fact in facts:
                self._report_fact(fact, f"has posted_at {posted_at}, which is later than its cause")

    def _report_fact(self, fact: StoredRow, problem: str) -> None:
        self._audit.add_finding(f"the fact {problem}", fact.kafka_offset, fact.operation_id)


def _erase_customer(postings: list[Posting]) -> list[Posting]:
    return [
        replace(posting, party=None) if posting.account in ("customer", "wallet") else posting
        for posting in postings
    ]


def _list_postings(
    postings: str | None, merchant_id: str | None, courier_id: str | None, customer_id: str | None
) -> list[Posting] | None:
    """Returns the entries of a stored `postings` value, or None if the value is malformed."""
    try:
        transfers = _decode_transfers(postings or "[]")
    except msgspec.DecodeError:
        return None
    parties = {
        "merchant": merchant_id,
        "courier": courier_id,
        "customer": customer_id,
        "wallet": customer_id,
    }
    return [
        Posting(account, parties.get(account), change)
        for _, source, target, amount in transfers
        for account, change in ((source, -amount), (target, amount))
    ]
