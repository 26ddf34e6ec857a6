"""The actions that move money between a party and the `payout` account."""

from ....schemas.messages.decision import NO_DETAILS, PAY_IN, PAYOUT_FAILED, Decision
from ....schemas.messages.terms import COURIER, MERCHANT
from ..batch import Batch
from ..ledger import PAYOUT_ACCOUNT, TransferKind, add_transfer, post_transfers
from ..model import Fact, Lane, Payout


def extract_payout(decision: Decision) -> Payout:
    """Returns the party and the amount of a PAYOUT or a PAY-IN."""
    details = decision.details or NO_DETAILS
    account = MERCHANT if decision.courier_id is None else COURIER
    party = decision.courier_id or details.merchant_id or ""
    return Payout(account, party, details.currency or "", details.amount or 0)


def apply_party_action(batch: Batch, lane: Lane, fact: Fact, decision: Decision) -> None:
    if decision.action == PAYOUT_FAILED:
        fact.payout_id = (decision.details or NO_DETAILS).payout_id
        payout = batch.payouts[lane, fact.payout_id]
        payout.has_failed = True
        kind, change = TransferKind.PAYOUT_FAILURE, payout.amount
    elif decision.action == PAY_IN:
        payout = extract_payout(decision)
        kind, change = TransferKind.PAY_IN, payout.amount
    else:
        payout = extract_payout(decision)
        kind, change = TransferKind.PAYOUT, -payout.amount
        if payout.amount:
            fact.payout_id = decision.operation_id
            batch.payouts[lane, fact.payout_id] = payout
    fact.courier_id = payout.party if payout.account == COURIER else None
    add_transfer(fact, kind, PAYOUT_ACCOUNT, payout.account, change)
    if fact.transfers:
        fact.currency = payout.currency
        post_transfers(batch, lane, fact, payout.party, payout.party)
