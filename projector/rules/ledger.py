"""Records movements of money on a fact, and derives the fact's postings and balance changes."""

from ...schemas.messages.terms import COURIER, CUSTOMER, MERCHANT, WALLET
from ...schemas.outcome import Posting
from .batch import Batch
from .model import Fact, Lane, Transfer

HOLD_ACCOUNT = "hold"
CLEARING_ACCOUNT = "clearing"
PAYOUT_ACCOUNT = "payout"


class TransferKind:
    """The stored values of `Transfer.kind`."""

    HOLD = "hold"
    RELEASE = "release"
    CAPTURE = "capture"
    SETTLEMENT = "settlement"
    REFUND = "refund"
    ADJUSTMENT = "adjustment"
    PAYOUT = "payout"
    PAYOUT_FAILURE = "payout_failure"
    PAY_IN = "pay_in"


def add_transfer(fact: Fact, kind: str, source: str, target: str, amount: int) -> None:
    """Moves `amount` from `source` to `target`, or back if it is negative. Omits an amount of 0."""
    if amount < 0:
        source, target, amount = target, source, -amount
    if amount:
        if fact.transfers is None:
            fact.transfers = []
        fact.transfers.append(Transfer(kind, source, target, amount))


def post_transfers(
    batch: Batch, lane: Lane, fact: Fact, merchant_id: str | None, courier_id: str | None
) -> None:
    """Sets the posting time and parties of an applied fact, and updates the batch's balances."""
    log_time = batch.log_time if batch.rules_version > 1 else 0
    fact.posted_at = batch.last_posted_at = max(batch.last_posted_at, log_time, fact.recorded_at)
    order, changes = fact.order, batch.balance_changes
    currency, historical = (order.currency, order.historical) if order else (fact.currency, False)
    for transfer in fact.transfers or ():
        amount = transfer.amount
        for account, change in (transfer.source, -amount), (transfer.target, amount):
            party = None
            if account == MERCHANT:
                party = fact.posted_merchant = merchant_id
            elif account == COURIER:
                party = fact.posted_courier = courier_id
            elif account == WALLET and order:
                order.wallet_net += change
            key = lane, account, party, currency, historical
            if totals := changes.get(key):
                totals[0] += change
                totals[1] += 1
            else:
                changes[key] = [change, 1]


def list_postings(fact: Fact) -> list[Posting]:
    """Returns the fact's ledger entries in order: for each transfer, the source and the target."""
    customer_id = fact.order.customer_id if fact.order else None
    get_party = {
        CUSTOMER: customer_id,
        WALLET: customer_id,
        MERCHANT: fact.posted_merchant,
        COURIER: fact.posted_courier,
    }.get
    postings = []
    for transfer in fact.transfers or ():
        source, target, amount = transfer.source, transfer.target, transfer.amount
        postings.append(Posting(source, get_party(source), -amount))
        postings.append(Posting(target, get_party(target), amount))
    return postings
