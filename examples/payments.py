"""A payment service that makes each card payment and each payout of the ledger, once.

    python examples/provider.py &
    python examples/payments.py --start latest

It serves the `delivery`, `food` and `pickup` lifecycles. For another, add its edge names below.
Pass --start on the first run only. `earliest` also acts on every past outcome.

A payable order is captured first, and the result is submitted as a decision. Every other movement
is in the ledger first, and this service follows its postings. Outcome schema 1 has no postings, so
until `orderlane init --outcome-version 2` the service only captures payable orders.
"""

import argparse
import logging
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from hashlib import sha256
from threading import Event

import urllib3

from orderlane.schemas.errors import OrderlaneError
from orderlane.streams import Adjust, Charge, Client, Outcome, PayoutFailed, Transition, subscribe

CAPTURE_PREFIX = "capture-"
# Each edge that makes an order payable, with the edges that report a capture's success and failure.
RESULT_EDGES = {
    "HAND-OVER": ("CAPTURE-PAYMENT", "FAIL-PAYMENT"),  # delivery
    "F-PAYABLE": ("F-PAY-OK", "F-PAY-FAIL"),  # food
    "P-COLLECT": ("F-PAY-OK", "F-PAY-FAIL"),  # pickup
}
CAPTURE_EDGES = {success_edge for success_edge, _ in RESULT_EDGES.values()}
PARTIAL_CAPTURE_EDGES = {"CAPTURE-PARTIAL", "F-PAY-PARTIAL"}

log = logging.getLogger("payments")


def get_capture_key(outcome: Outcome) -> str:
    """Returns the key of the capture of an order's total, which any later outcome can derive."""
    name = outcome.namespace, outcome.tenant, outcome.lane, outcome.order_id
    return sha256(repr(name).encode()).hexdigest()[:32]


@dataclass
class PaymentService:
    """Handles outcomes. Every key and operation id derives from the outcome, so a retry is safe."""

    client: Client
    provider_url: str

    def process_outcome(self, outcome: Outcome) -> None:
        operation_id = outcome.operation_id or ""
        if outcome.action in CAPTURE_EDGES:  # This edge reports a capture that was already made.
            if outcome.status != "applied" and operation_id.startswith(CAPTURE_PREFIX):
                # The order ended after the card was charged, so the ledger has no such capture.
                self.send_request("reversals", get_capture_key(outcome), {})
        elif outcome.status != "applied" or outcome.external:
            return  # `external` money, such as a chargeback, has already moved.
        elif outcome.action in RESULT_EDGES:
            self.capture_total(outcome, *RESULT_EDGES[outcome.action])
        elif outcome.action == "PAYOUT":
            self.transfer_payout(outcome)
        else:
            if (
                outcome.action in PARTIAL_CAPTURE_EDGES
                and outcome.postings
                and outcome.payment_method != "cash"
            ):
                # This capture replaces the capture of the total, which must be reversed first.
                self.send_request("reversals", get_capture_key(outcome), {})
            self.follow_card_postings(outcome)

    def capture_total(self, outcome: Outcome, success_edge: str, failure_edge: str) -> None:
        assert outcome.lane and outcome.order_id  # Only a dead letter can lack them.
        # Cash was collected on delivery, and wallet credit can reduce the total to 0.
        card_amount = outcome.total if outcome.payment_method != "cash" else 0
        key = get_capture_key(outcome)
        is_paid = not card_amount or self.request_payment("captures", outcome, card_amount, key)
        self.client.submit(
            Transition(
                operation_id=(CAPTURE_PREFIX if card_amount else "paid-") + outcome.idempotency_key,
                action=success_edge if is_paid else failure_edge,
                tenant=outcome.tenant,
                lane=outcome.lane,
                order_id=outcome.order_id,
            )
        )

    def follow_card_postings(self, outcome: Outcome) -> None:
        nets = Counter[str]()
        for posting in outcome.postings or ():
            nets[posting.account] += posting.amount
        # Held money is still the customer's. `wallet` postings belong to the wallet's own service.
        amount = -(nets["customer"] + nets["hold"])
        if outcome.payment_method == "cash" and amount < 0:
            log.warning("cash order %s: settle %+d with the customer", outcome.order_id, amount)
        elif amount:
            # Closing charges and a partial capture use the hold. A late tip is a new charge.
            resource = "refunds" if amount < 0 else "captures" if nets["hold"] else "charges"
            has_card = outcome.payment_method != "cash" or outcome.payment_ref
            if not (has_card and self.request_payment(resource, outcome, abs(amount))):
                self.record_decline(outcome, amount)
        if nets["hold"] and outcome.from_state:  # The checkout authorised the first hold.
            new_hold = outcome.total if outcome.action == "AMEND" else 0
            self.request_payment("holds", outcome, new_hold or 0, f"{outcome.idempotency_key}-hold")

    def record_decline(self, outcome: Outcome, amount: int) -> None:
        """Reverses the customer's part of an ADJUST or a REFUND. The platform bears the rest."""
        assert outcome.lane and outcome.order_id
        charges = [Charge("write_off", "platform", "customer", amount)]
        if outcome.action in ("ADJUST", "REFUND"):
            charges = [
                Charge(charge.code, charge.payee, charge.payer, charge.amount)
                for charge in outcome.charges or ()
                if "customer" in (charge.payer, charge.payee) and charge.amount
            ]
        if outcome.payer:
            charges.append(Charge("refund_declined", "customer", outcome.payer, outcome.amount))
        parties = {posting.account: posting.party for posting in outcome.postings or ()}
        self.client.submit(
            Adjust(
                operation_id=f"declined-{outcome.idempotency_key}",
                tenant=outcome.tenant,
                lane=outcome.lane,
                order_id=outcome.order_id,
                courier_id=parties.get("courier"),
                charges=charges,
                external=True,  # The provider moved nothing, so there is nothing to undo.
            )
        )

    def transfer_payout(self, outcome: Outcome) -> None:
        assert outcome.lane and outcome.operation_id and outcome.postings
        payee, payout = outcome.postings
        # A production service would look up the bank account of this party.
        bank_account = f"{outcome.tenant}/{outcome.lane}/{payee.account}/{payee.party}"
        body = {"payment_ref": bank_account, "amount": payout.amount, "currency": outcome.currency}
        if not self.send_request("transfers", outcome.idempotency_key, body):
            self.client.submit(
                PayoutFailed(
                    operation_id=f"failed-{outcome.idempotency_key}",
                    tenant=outcome.tenant,
                    lane=outcome.lane,
                    payout_id=outcome.operation_id,
                )
            )

    def request_payment(
        self, resource: str, outcome: Outcome, amount: int, key: str | None = None
    ) -> bool:
        body = {
            "order_id": outcome.order_id,
            "payment_ref": outcome.payment_ref,
            "amount": amount,
            "currency": outcome.currency,
        }
        return self.send_request(resource, key or outcome.idempotency_key, body)

    def send_request(self, resource: str, idempotency_key: str, body: object) -> bool:
        """Returns False if the provider declines. Raises if the result is unknown, for a retry."""
        url, headers = f"{self.provider_url}/{resource}", {"Idempotency-Key": idempotency_key}
        response = urllib3.request(
            "POST", url, headers=headers, json=body, timeout=10, retries=False
        )
        if response.status == 402:
            log.warning("POST /%s was declined: %s", resource, body)
        elif response.status != 200:
            raise RuntimeError(f"POST {url} returned HTTP {response.status}")
        return response.status == 200


def main() -> None:
    parser = argparse.ArgumentParser(description="A payment service.")
    parser.add_argument("--provider", default="http://127.0.0.1:8001")
    parser.add_argument(
        "--start", choices=["earliest", "latest"], help="start offset of the first run"
    )
    options = parser.parse_args()

    stop = Event()
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, lambda *_: stop.set())
    with Client() as client:
        service = PaymentService(client, options.provider)

        def handle_outcome(outcome: Outcome) -> None:
            if client.failure:  # A failed client cannot recover, so exit to be restarted.
                sys.exit(str(client.failure))
            service.process_outcome(outcome)

        # `subscribe` skips duplicates, `order_archived`, and historical orders and payouts.
        statuses = "applied", "rejected", "stale"
        subscribe("payments", handle_outcome, start=options.start, statuses=statuses, stop=stop)


if __name__ == "__main__":
    try:
        main()
    except OrderlaneError as error:
        sys.exit(str(error))
