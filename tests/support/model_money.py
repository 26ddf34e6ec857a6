"""The reference model's money rules: each action's rejections, and then its ledger entries."""

from collections import Counter, namedtuple

from tests.support.food import RELEASES, ROOTS
from tests.support.model_terms import (
    SETTLED_ACCOUNTS,
    amend_terms,
    bill_charges,
    bill_terms,
    compute_goods,
    compute_net,
    compute_total,
    index_lines,
    reduce_to_fulfilled,
    resolve_fulfilled,
)

CLOSING_EDGES = (*RELEASES, "F-PAY-FAIL")
ORDER_AMOUNTS = ("goods", "total", "captured", "refunded", "adjusted")
LEGAL_PAYMENT_STATUSES = {
    "AMEND": ("authorized",),
    "ADJUST": ("captured", "settled", "released", "reversed_terminal"),
    "REFUND": ("captured", "settled"),
}
ORDER_ACTIONS = tuple(LEGAL_PAYMENT_STATUSES)
PARTY_ACTIONS = ("PAYOUT", "PAYOUT-FAILED", "PAY-IN")

Entry = namedtuple(
    "Entry",
    "tenant lane order_id operation_id ordinal account party currency amount at recorded_at "
    "posted_at kind historical",
)


class Ledger:
    """The entries of one partition."""

    def __init__(self):
        self.entries, self.settlements, self.payouts = [], [], {}
        self.balances = Counter()
        """The balances, keyed by (tenant, lane, account, party, currency)."""

    def add_entry(self, entry):
        self.entries.append(entry)
        if entry.account in ("merchant", "courier") and not entry.historical:
            self.balances[*entry[:2], entry.account, entry.party, entry.currency] += entry.amount

    def get_party_rejection_reason(self, scope, decision):
        """Returns the reason to reject `decision` in `scope`, which is (tenant, lane), or None."""
        if decision["action"] == "PAYOUT-FAILED":
            payout = self.payouts.get((*scope, decision["payout_id"]))
            if not payout:
                return "unknown_payout"
            return "already_failed" if payout["status"] == "failed" else None
        is_paid_already = decision.get("historical") and decision.get("external")
        if decision["action"] == "PAYOUT" and not is_paid_already:
            balance = self.balances[*scope, *_get_party(decision), decision["currency"]]
            if decision["amount"] > max(balance, 0):
                return "exceeds_balance"
        return None


def create_money_state(terms):
    """Returns the fields of a new order that the money rules read and write."""
    amounts = dict.fromkeys(("open_hold", *ORDER_AMOUNTS), 0)
    return {"terms": terms, "adjustments": [], "fulfilled": None, **amounts}


def get_money_rejection_reason(decision, order, courier):
    """Returns the reason to reject a legal `decision` on `order` for its amounts, or None."""
    action, terms = decision["action"], order["terms"]
    if action == "AMEND":
        total = compute_total(bill_terms(amend_terms(terms, decision)))
        return "negative_total" if total < 0 else None
    if action == "F-PAY-PARTIAL":
        return _get_partial_capture_rejection_reason(decision, order)
    bill = bill_charges(decision.get("charges", ()), compute_goods(terms))
    accounts = {decision.get("payer"), *(name for charge in bill for name in charge[1:3])}
    if "courier" in accounts and courier is None:
        return "no_courier"
    if action in CLOSING_EDGES and (reason := _check_total(bill, order["open_hold"])):
        return reason
    if action == "REFUND" and decision["amount"] > compute_refundable_amount(order):
        return "exceeds_order"
    if compute_net(bill, "wallet") > max(0, compute_wallet_payment(order)):
        return "exceeds_order"
    return None


def compute_refundable_amount(order):
    return order["captured"] + order["adjusted"] - order["refunded"]


def compute_wallet_payment(order):
    """Returns the net amount that the wallet has paid on `order`, once the hold is closed."""
    if order["payment_status"] in ("authorized", "capture_pending", "retryable"):
        return 0
    adjustments = [charge for _, charge in order["adjustments"]]
    return -compute_net(order["bill"] + adjustments, "wallet")


def _get_partial_capture_rejection_reason(decision, order):
    quantities = resolve_fulfilled(order["terms"], decision["fulfilled"])
    if quantities is None:
        return "invalid"
    lines = index_lines(order["terms"])
    if quantities - Counter({line_id: line["quantity"] for line_id, line in lines.items()}):
        return "exceeds_order"
    return _check_total(bill_terms(reduce_to_fulfilled(order["terms"], decision)), order["total"])


def _check_total(bill, max_total):
    total = compute_total(bill)
    return "negative_total" if total < 0 else "exceeds_order" if total > max_total else None


def _get_party(decision):
    account = "merchant" if "merchant_id" in decision else "courier"
    return account, decision[f"{account}_id"]


class Transaction:
    """Writes the entries of one applied operation, which a record at `log_time` caused."""

    def __init__(self, ledger, operation, at, log_time):
        self.ledger, self.decision, self.entries = ledger, operation["decision"], []
        self.scope = self.decision.get("tenant", "default"), self.decision["lane"]
        self.id, self.times = self.decision["operation_id"], (at, operation["recorded_at"])
        self.posted_at = max([log_time, *(entry.posted_at for entry in ledger.entries[-1:])])
        self.order = self.parties = self.currency = None

    def list_postings(self):
        return [(entry.account, entry.party, entry.amount) for entry in self.entries]

    def apply_party_action(self):
        action, terms = self.decision["action"], self.decision
        if action == "PAYOUT-FAILED":
            terms = self.ledger.payouts[*self.scope, terms["payout_id"]]
            terms["status"] = "failed"
        account, party = _get_party(terms)
        self.parties, self.currency = {account: party}, terms["currency"]
        if action != "PAYOUT":
            kind = "pay_in" if action == "PAY-IN" else "payout_failure"
            self._transfer(kind, terms["amount"], "payout", account)
        elif terms["amount"]:
            self._transfer("payout", terms["amount"], account, "payout")
            row = {"account": account, "party": party, "posted_at": self.posted_at}
            self.ledger.payouts[*self.scope, self.id] = terms | row | {"status": "paid"}

    def apply_order_action(self, order, courier):
        """Applies the action to `order`. `courier` is the party of the account `courier`."""
        action, terms = self.decision["action"], order["terms"]
        self.order, self.currency = order, terms["currency"]
        self.parties = dict.fromkeys(("customer", "wallet"), terms.get("customer_id"))
        self.parties |= {"merchant": terms["merchant_id"], "courier": courier}
        if action in ROOTS:
            self._authorize_terms(terms)
        elif action == "AMEND":
            self._authorize_terms(amend_terms(terms, self.decision))
        elif action in CLOSING_EDGES:
            self._close_order("reversed_terminal" if action == "F-PAY-FAIL" else "released")
        elif action in ("F-PAYABLE", "F-PAY-RETRY"):
            order["payment_status"] = "capture_pending" if action == "F-PAYABLE" else "retryable"
        elif action == "F-PAY-OK":
            self._capture_bill()
        elif action == "F-SETTLE":
            self._settle_bill()
        elif action == "F-PAY-PARTIAL":
            order["fulfilled"] = resolve_fulfilled(terms, self.decision["fulfilled"])
            self._collect_bill(bill_terms(reduce_to_fulfilled(terms, self.decision)))
        elif action in ("ADJUST", "REFUND"):
            self._adjust_order()

    def _authorize_terms(self, terms):
        bill = bill_terms(terms)
        total = compute_total(bill)
        self.order.update(terms=terms, bill=bill, billed_by=self.id, total=total)
        self.order.update(goods=compute_goods(terms), payment_status="authorized")
        self._move_hold(0 if terms.get("payment_method") == "cash" else total)

    def _close_order(self, uncaptured_status):
        if charges := self.decision.get("charges"):
            self._collect_bill(bill_charges(charges, self.order["goods"]))
        else:
            self.order["bill"] = []
            self._move_hold(0)
        if not self.order["captured"]:
            self.order["payment_status"] = uncaptured_status

    def _collect_bill(self, bill):
        self.order.update(bill=bill, billed_by=self.id)
        self._capture_bill()
        self._settle_bill()
        self._move_hold(0)

    def _capture_bill(self):
        total, is_cash = compute_total(self.order["bill"]), self._is_cash()
        self._transfer("capture", total, "courier" if is_cash else "hold", "clearing")
        self.order["open_hold"] -= 0 if is_cash else total
        self.order.update(payment_status="captured", captured=total)

    def _is_cash(self):
        return self.order["terms"].get("payment_method") == "cash"

    def _settle_bill(self):
        nets = [compute_net(self.order["bill"], account) for account in SETTLED_ACCOUNTS]
        for account, net in zip(SETTLED_ACCOUNTS, nets, strict=True):
            self._transfer("settlement", max(net, 0), "clearing", account)
            self._transfer("settlement", max(-net, 0), account, "clearing")
        self.order["payment_status"] = "settled"
        names = *self.scope, self.decision["order_id"], self.currency, self.parties["merchant"]
        posted_at = self.posted_at if any(nets) or self.order["open_hold"] else None
        self.ledger.settlements.append((*names, *nets, *self.times, posted_at))

    def _move_hold(self, new_hold):
        increase = new_hold - self.order["open_hold"]
        self._transfer("hold", max(increase, 0), "customer", "hold")
        self._transfer("release", max(-increase, 0), "hold", "customer")
        self.order["open_hold"] = new_hold

    def _adjust_order(self):
        amount, payer = self.decision.get("amount", 0), self.decision.get("payer", "platform")
        self._transfer("refund", amount, payer, "customer")
        self.order["refunded"] += amount
        bill = bill_charges(self.decision.get("charges", ()))
        for charge in bill:
            self._transfer("adjustment", charge.amount, charge.payer, charge.payee)
            self.order["adjustments"].append((self.id, charge))
        self.order["adjusted"] += compute_total(bill)

    def _transfer(self, kind, amount, source, target):
        is_historical = bool(self.order and self.order["terms"].get("historical"))
        for account, delta in ((source, -amount), (target, amount)) if amount else ():
            names = *self.scope, self.decision.get("order_id"), self.id, len(self.entries) + 1
            posting = account, self.parties.get(account), self.currency, delta
            entry = Entry(*names, *posting, *self.times, self.posted_at, kind, is_historical)
            self.entries.append(entry)
            self.ledger.add_entry(entry)
